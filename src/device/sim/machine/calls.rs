//! Counting driver calls, and making them fail.

use super::{Machine, Status, Store, code};

macro_rules! calls {
    ($($kind:ident $name:literal,)*) => {
        /// A kind of driver call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Call {
            $(#[doc = $name] $kind,)*
        }

        impl Call {
            /// Every kind, in the order of their discriminants.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$kind),*];

            /// The driver function.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

calls! {
    MemoryInfo "cuMemGetInfo",
    Allocate "cuMemAlloc",
    Free "cuMemFree",
    Reserve "cuMemAddressReserve",
    Unreserve "cuMemAddressFree",
    CreatePage "cuMemCreate",
    ReleasePage "cuMemRelease",
    Map "cuMemMap",
    Unmap "cuMemUnmap",
    GrantAccess "cuMemSetAccess",
    CreateEvent "cuEventCreate",
    DestroyEvent "cuEventDestroy",
    RecordEvent "cuEventRecord",
    QueryEvent "cuEventQuery",
    StreamWaitEvent "cuStreamWaitEvent",
    SynchronizeEvent "cuEventSynchronize",
    Synchronize "cuCtxSynchronize",
    CaptureId "cuStreamGetCaptureInfo",
    StreamId "cuStreamGetId",
    RecordContextEvent "cuCtxRecordEvent",
}

impl Call {
    fn is_memory_call(self) -> bool {
        use Call::*;
        matches!(self, Allocate | Free | CreatePage | ReleasePage | Map | Unmap | GrantAccess)
    }
}

/// What a simulated device saw, whatever an allocator reports of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Physical memory that this process holds.
    pub held_bytes: u64,
    /// The most that it ever held.
    pub peak_held_bytes: u64,
    /// Calls that allocate, free, create, release, map, unmap or set access. A call over several mappings
    /// counts once for each.
    pub memory_calls: u64,
    /// Times the host waited for the device, by blocking or by spinning.
    pub syncs: u64,
    /// Times one stream was made to wait for unfinished work of another.
    pub waits: u64,
    /// Rules broken, on all the devices of the simulation.
    pub violations: u64,
    calls: [u64; Call::ALL.len()],
}

impl Counters {
    /// The calls of one kind, failed ones included.
    #[doc(hidden)]
    pub fn calls(&self, call: Call) -> u64 {
        self.calls[call as usize]
    }

    /// The calls of every kind.
    #[doc(hidden)]
    pub fn all_calls(&self) -> u64 {
        self.calls.iter().sum()
    }

    pub(super) fn count(&mut self, call: Call, times: u64) {
        self.calls[call as usize] += times;
        self.memory_calls += if call.is_memory_call() { times } else { 0 };
    }
}

pub(super) struct Fault {
    device: usize,
    call: Call,
    calls_to_spare: u64,
    code: u32,
}

impl<S: Store> Machine<S> {
    pub fn counters(&self, device: usize) -> Counters {
        Counters { violations: self.violation_count, ..self.gpus[device].counters }
    }

    /// Lets `calls_to_spare` calls of a kind pass, then fails one, which has no other effect.
    pub fn inject_fault(&mut self, device: usize, call: Call, calls_to_spare: u64, code: u32) {
        self.faults.push(Fault { device, call, calls_to_spare, code });
    }

    /// Withdraws the faults that have not struck, and says how many there were.
    pub fn clear_faults(&mut self) -> usize {
        self.faults.drain(..).count()
    }

    /// From now on every call fails as it does once the process is exiting.
    pub fn shut_down(&mut self) {
        self.is_shut_down = true;
    }

    pub(super) fn enter(&mut self, device: usize, call: Call) -> Status {
        self.gpus[device].counters.count(call, 1);
        let mut status = if self.is_shut_down { Err(code::DEINITIALIZED) } else { Ok(()) };
        self.faults.retain_mut(|fault| {
            if (fault.device, fault.call) != (device, call) {
                return true;
            }
            if fault.calls_to_spare == 0 {
                status = Err(fault.code);
                return false;
            }
            fault.calls_to_spare -= 1;
            true
        });
        status
    }
}
