//! What a replay shows.

use crate::allocators::error::OutOfMemory;
use crate::allocators::interface::Allocator;
use crate::device::SimCounters;
use crate::simulator::pytorch::TieBreak;
use crate::simulator::trace::BufferId;
use crate::support::units::{Bytes, waste};

/// What a replay showed.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The request that did not fit, at which the replay stopped.
    pub failure: Option<Failure>,
    /// Where the setup checks buffers: the first rule that was broken, at which the replay stopped.
    pub broken_rule: Option<BrokenRule>,
    /// The peak of the whole trace's requested bytes, with the failed request if the setup retries it.
    pub peak_live_bytes: u64,
    /// The peak of the allocator's own statistic. Unlike the device's, it leaves out pages that are created
    /// for a request and given back because the rest did not fit.
    pub allocator_peak_reserved_bytes: u64,
    /// What the device saw.
    pub counters: SimCounters,
    /// How closely it matched the recording, if it followed one.
    pub agreement: Option<Agreement>,
}

impl Outcome {
    /// Whether every request was served.
    pub fn fits(&self) -> bool {
        self.failure.is_none() && self.broken_rule.is_none()
    }

    /// The most physical memory that was held.
    pub fn peak_reserved_bytes(&self) -> u64 {
        self.counters.peak_held_bytes
    }

    /// The driver's memory calls, a ranged one counted once for each mapping.
    pub fn driver_calls(&self) -> u64 {
        self.counters.memory_calls
    }

    /// The share by which `bytes` exceeds peak live memory.
    pub fn excess(&self, bytes: u64) -> f64 {
        waste(self.peak_live_bytes, bytes)
    }
}

/// How closely the model of PyTorch matched a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    /// The allocations that were replayed.
    pub allocations: u64,
    /// Those that the model put at their recorded addresses.
    pub allocations_matched: u64,
    /// The most that the recorded allocator held.
    pub recorded_peak_reserved_bytes: u64,
    /// The rule that was followed.
    pub tie_break: TieBreak,
}

/// A request that did not fit.
#[derive(Clone, Debug)]
pub struct Failure {
    /// How many operations came before it: allocations, those older than the history included, frees, stream
    /// records and `empty_cache` calls.
    pub operation: u64,
    /// Its index among the events; `None` for a buffer that is older than the history.
    pub event: Option<usize>,
    /// The allocator's figures.
    pub figures: OutOfMemory,
}

/// Something that an allocator did, which on a GPU would corrupt memory or fail.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("broke a rule of the device at operation {operation} ({request}) on a device of {}: {rule}", Bytes(*capacity_bytes))]
#[non_exhaustive]
pub struct BrokenRule {
    /// What the device reported, with the address concerned.
    pub rule: String,
    /// How many operations came before: allocations, frees, stream records and `empty_cache` calls.
    pub operation: u64,
    /// What the allocator had been asked to do.
    pub request: String,
    /// The size of the device. Some faults show only when memory is short.
    pub capacity_bytes: u64,
}

/// The state just after one allocation or free.
pub struct Step<'a> {
    /// The number of events replayed so far; 0 while older buffers are allocated.
    pub moment: usize,
    /// The buffer, or `NO_BUFFER` for the retry of a failed request.
    pub buffer: BufferId,
    /// Where the allocator put it.
    pub address: u64,
    /// Its requested size.
    pub bytes: u64,
    /// Whether it was allocated, and not freed.
    pub is_allocation: bool,
    /// The requested sizes of all live buffers.
    pub live_bytes: u64,
    /// The physical memory held.
    pub held_bytes: u64,
    /// The allocator, for a snapshot of its layout.
    pub allocator: &'a dyn Allocator,
}

pub(super) type Watcher<'a> = Option<&'a mut (dyn FnMut(Step) + 'a)>;
