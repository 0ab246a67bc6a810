//! What is known of memory: pages, mappings, and the buffers that lie in them.

use rustc_hash::FxHashMap;

use super::addresses::GRANULE_BYTES;
use super::clock::Clock;
use super::ranges::RangeMap;

/// A run of physical bytes. Physical addresses are never used twice, and double as page handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first physical address.
    pub start: u64,
    /// The size.
    pub bytes: u64,
}

/// What exists now, on all the devices of a simulation. All zero means that nothing has leaked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// Pages and plain allocations.
    pub physical: usize,
    /// Page mappings and plain allocations.
    pub mappings: usize,
    /// Addresses reserved.
    pub reserved_address_bytes: u64,
    /// Events.
    pub events: usize,
}

/// The host's memory, as far as the driver hands it out.
pub struct Host {
    /// Whether `cuMemCreate` takes a host location.
    pub has_pages: bool,
    pub granule_bytes: u64,
    pub limit_bytes: u64,
    pub held_bytes: u64,
    pub peak_held_bytes: u64,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            has_pages: true,
            granule_bytes: GRANULE_BYTES,
            limit_bytes: u64::MAX,
            held_bytes: 0,
            peak_held_bytes: 0,
        }
    }
}

/// Where physical memory lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    Host,
}

/// What made a mapping: `cuMemMap`, `cuMemAlloc` or `cuMemHostAlloc`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Page,
    Plain,
    Pinned,
}

pub(super) struct Physical {
    /// For host memory, the device that asked for it.
    pub device: usize,
    pub place: Place,
    pub bytes: u64,
    pub charged_bytes: u64,
    /// Its mappings, plus one while `has_handle`.
    pub references: u32,
    pub has_handle: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub physical: u64,
    pub owner: usize,
    /// One bit for each device that may read and write.
    pub accessors: u64,
    pub kind: Kind,
}

#[derive(Default)]
pub(super) struct Memory {
    pub physical: FxHashMap<u64, Physical>,
    pub physical_end: u64,
    pub mappings: RangeMap<Mapping>,
    pub reservations: RangeMap<()>,
}

impl Memory {
    pub fn page(&mut self, handle: u64) -> Option<&mut Physical> {
        self.physical.get_mut(&handle).filter(|physical| physical.has_handle)
    }
}

pub(super) struct Buffer {
    pub device: usize,
    pub physical: Vec<Span>,
    pub work: Clock,
}

#[derive(Default)]
pub(super) struct Buffers {
    pub live: RangeMap<Buffer>,
    pub live_physical: RangeMap<()>,
    /// The last work of freed buffers, by physical and by virtual address.
    pub retired_physical: RangeMap<Clock>,
    pub retired_virtual: RangeMap<Clock>,
}

impl Buffers {
    pub fn forget(&mut self, physical: Span) {
        self.retired_physical.cut(physical.start, physical.bytes, |_| {});
    }
}
