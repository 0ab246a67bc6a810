//! A simulated GPU that is stricter than a real one: what would corrupt memory there is reported here.

mod contents;
mod controls;
mod costs;
mod driver;
mod host;
// The stand-in `libcuda` uses the rest of it.
#[allow(dead_code)]
mod machine;

use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

pub use costs::CallCosts;
pub use machine::{Call, Counters as SimCounters, QueuedWork, Resources, SimOptions, Span};

use contents::Contents;
use machine::{CaptureMode, Machine, Status};

use crate::device::error::{DeviceError, DeviceResult};
use crate::device::stream::Stream;

const FIRST_ADDRESS: u64 = 0x1000_0000_0000;
/// Odd, unlike any pointer to a real stream, so that the CUDA device can refuse simulated streams.
const FIRST_STREAM: usize = 0x1001;

/// A simulated GPU, for running an allocator where there is none. Clones are handles to the same device.
///
/// Its addresses cannot be dereferenced: use [`read`](Self::read) and [`write`](Self::write).
#[derive(Clone)]
pub struct SimDevice {
    machine: Arc<Mutex<Machine<Contents>>>,
    ordinal: usize,
}

impl SimDevice {
    /// A device of the given size. Only the bytes that are written take room on the host.
    pub fn new(capacity_bytes: u64) -> Self {
        Self::with_options(SimOptions { capacity_bytes, host_memory: true, ..SimOptions::default() })
    }

    /// A new stream. Allocators on a real device refuse it.
    pub fn create_stream(&self) -> Stream {
        Stream::from_handle(self.machine().create_stream(self.ordinal, false))
    }

    /// Copies device memory to `out`. Fails unless all of it is mapped.
    pub fn read(&self, address: u64, out: &mut [u8]) -> Result<(), DeviceError> {
        self.access("cuMemcpyDtoH", address, out.len() as u64, |contents, spans| contents.read(spans, out))
    }

    /// Copies `data` to device memory. Fails unless all of it is mapped.
    pub fn write(&self, address: u64, mut data: &[u8]) -> Result<(), DeviceError> {
        self.access("cuMemcpyHtoD", address, data.len() as u64, |contents, spans| {
            contents.write(spans, |piece| {
                let (head, rest) = data.split_at(piece.len());
                piece.copy_from_slice(head);
                data = rest;
            });
        })
    }

    /// Sets a range of device memory to one byte. Fails unless all of it is mapped.
    pub fn fill(&self, address: u64, bytes: u64, value: u8) -> Result<(), DeviceError> {
        self.access("cuMemsetD8", address, bytes, |contents, spans| {
            contents.write(spans, |piece| piece.fill(value));
        })
    }

    /// What the device has seen so far.
    pub fn counters(&self) -> SimCounters {
        self.machine().counters(self.ordinal)
    }

    #[inline]
    fn machine(&self) -> MutexGuard<'_, Machine<Contents>> {
        self.machine.lock()
    }

    fn access(
        &self,
        call: &'static str,
        address: u64,
        bytes: u64,
        act: impl FnOnce(&mut Contents, &[Span]),
    ) -> DeviceResult<()> {
        let mut machine = self.machine();
        if !machine.options.host_memory {
            return Err(DeviceError::Unavailable(
                "this simulated device has addresses but no contents".into(),
            ));
        }
        let spans = named(call, machine.translate(self.ordinal, address, bytes))?;
        act(&mut machine.store, &spans);
        Ok(())
    }
}

impl fmt::Debug for SimDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimDevice").field("ordinal", &self.ordinal).finish_non_exhaustive()
    }
}

#[inline]
fn named<T>(call: &'static str, status: Status<T>) -> DeviceResult<T> {
    status.map_err(|code| DeviceError::from_code(call, code))
}
