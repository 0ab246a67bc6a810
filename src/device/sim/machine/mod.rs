//! The state and the rules of a simulated computer with GPUs.
//!
//! Nothing here names the rest of the crate: the stand-in `libcuda` compiles this folder too. Streams run
//! nothing but keep order. Time is counted in ticks, one for each queued operation and each poll, and work
//! counts as finished only once the host has learned so from a wait or a successful query.

mod addresses;
mod buffers;
mod calls;
mod captures;
mod clock;
mod counters;
mod memory;
mod memory_state;
mod ranges;
mod stream_state;
mod streams;

pub use addresses::GRANULE_BYTES;
pub use clock::QueuedWork;
pub use counters::{Call, Counters};
pub use memory_state::{Resources, Span};
pub use stream_state::CaptureMode;

use addresses::AddressSpace;
use counters::Fault;
use memory_state::{Buffers, Host, Memory};
use stream_state::Streams;

/// Access rights are kept as one bit for each device.
pub const DEVICES_MAX: usize = 64;
/// Further violations are only counted.
const VIOLATIONS_KEPT: usize = 100;

/// A call's result. The error is a `CUresult`.
pub type Status<T = ()> = Result<T, u32>;

/// `CUresult` values.
pub mod code {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const DEINITIALIZED: u32 = 4;
    pub const INVALID_DEVICE: u32 = 101;
    pub const INVALID_HANDLE: u32 = 400;
    pub const ILLEGAL_STATE: u32 = 401;
    pub const ILLEGAL_ADDRESS: u32 = 700;
    pub const NOT_SUPPORTED: u32 = 801;
    pub const CAPTURE_UNSUPPORTED: u32 = 900;
    pub const CAPTURE_MERGE: u32 = 902;
    pub const CAPTURE_ISOLATION: u32 = 905;
    pub const CAPTURE_IMPLICIT: u32 = 906;
    pub const CAPTURED_EVENT: u32 = 907;
    pub const UNKNOWN: u32 = 999;
}

/// How a simulated computer is built.
#[derive(Clone, Debug)]
pub struct SimOptions {
    /// The size of each device.
    pub capacity_bytes: u64,
    /// The number of devices, from 1 to 64. They share one address space.
    pub devices: usize,
    /// Whether the devices have virtual memory management.
    pub virtual_memory: bool,
    /// Ticks until queued work finishes.
    pub lag_ticks: u64,
    /// Whether memory has contents.
    pub host_memory: bool,
    /// Whether a new stream gets the handle of the one destroyed last.
    pub recycle_streams: bool,
    /// Whether freed addresses come back at once, and not only when the space runs out.
    pub recycle_addresses: bool,
    /// Whether `cuMemFree` waits for the device, as it may but need not.
    pub free_waits: bool,
    /// Whether the driver has `cuCtxRecordEvent`.
    pub context_events: bool,
    /// The size of the address space; by default 32 TiB, or 32 times all the devices if that is more.
    pub address_space_bytes: Option<u64>,
}

impl Default for SimOptions {
    fn default() -> Self {
        Self {
            capacity_bytes: 80 << 30,
            devices: 1,
            virtual_memory: true,
            lag_ticks: 64,
            host_memory: false,
            recycle_streams: false,
            recycle_addresses: false,
            free_waits: true,
            context_events: true,
            address_space_bytes: None,
        }
    }
}

/// Keeps the contents of physical memory.
pub trait Store {
    /// These addresses have become usable, and lead to `physical`.
    fn attach(&mut self, _address: u64, _physical: Span) {}
    /// These addresses lead nowhere any more.
    fn detach(&mut self, _address: u64, _bytes: u64) {}
    /// The same two for pinned memory, which the host reads and writes itself.
    fn attach_pinned(&mut self, _address: u64, _bytes: u64) {}
    fn detach_pinned(&mut self, _address: u64, _bytes: u64) {}
    /// This memory has gone back to the device.
    fn discard(&mut self, physical: Span);
}

#[derive(Default)]
struct Gpu {
    counters: Counters,
    other_process_bytes: u64,
    /// The devices whose contexts may reach this one's plain allocations.
    peers: u64,
}

/// The computer. Methods that stand for a driver call take the ordinal of the calling context's device.
pub struct Machine<S> {
    pub store: S,
    pub options: SimOptions,
    pub host: Host,
    gpus: Vec<Gpu>,
    addresses: AddressSpace,
    memory: Memory,
    streams: Streams,
    buffers: Buffers,
    faults: Vec<Fault>,
    is_shut_down: bool,
    violations: Vec<String>,
    violation_count: u64,
}

impl<S: Store> Machine<S> {
    /// Addresses ascend from `first_address`, and stream handles from `first_stream` in steps of 16.
    pub fn new(options: SimOptions, store: S, first_address: u64, first_stream: usize) -> Self {
        assert!((1..=DEVICES_MAX).contains(&options.devices), "a simulation has 1 to {DEVICES_MAX} devices");
        let ample_bytes = options.capacity_bytes.saturating_mul(32 * options.devices as u64);
        let space_bytes = options.address_space_bytes.unwrap_or(ample_bytes.max(1 << 45)).min(1 << 62);
        Self {
            store,
            host: Host::default(),
            gpus: (0..options.devices).map(|_| Gpu::default()).collect(),
            addresses: AddressSpace::new(first_address, space_bytes, options.recycle_addresses),
            memory: Memory::default(),
            streams: Streams::new(options.devices, first_stream),
            buffers: Buffers::default(),
            faults: Vec::new(),
            is_shut_down: false,
            violations: Vec::new(),
            violation_count: 0,
            options,
        }
    }

    /// The first hundred broken rules, oldest first.
    pub fn violations(&self) -> &[String] {
        &self.violations
    }

    /// Notes a broken rule, and gives back `code` for the call to fail with.
    #[cold]
    pub fn violation(&mut self, code: u32, what: &str, subject: u64) -> u32 {
        self.violation_count += 1;
        if self.violations.len() < VIOLATIONS_KEPT {
            self.violations.push(format!("{what} ({subject:#x})"));
        }
        code
    }
}
