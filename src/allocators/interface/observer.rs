//! Watching an allocator work.

/// Receives an allocator's events in order.
pub trait Observer: Send + Sync {
    /// Runs under the allocator's lock, so it must not call the allocator. `Alloc`, `OutOfMemory` and
    /// (unless the free was queued) `FreeRequested` arrive on the thread that made the call.
    fn observe(&self, event: MemoryEvent);
}

/// One entry of an allocator's history, with the meanings of PyTorch's snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryEvent {
    /// What happened.
    pub action: MemoryAction,
    /// The block's or segment's address; for `OutOfMemory`, the driver's free bytes.
    pub address: u64,
    /// The requested size of a block, or the size of a segment or page range.
    pub bytes: u64,
    /// The handle of the block's own stream; 0 for the legacy stream.
    pub stream: u64,
}

/// The kinds of [`MemoryEvent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryAction {
    /// A block was handed out.
    Alloc,
    /// Its user freed it.
    FreeRequested,
    /// It became reusable: at once, unless other streams were recorded for it.
    FreeCompleted,
    /// A plain segment came from the driver.
    SegmentAlloc,
    /// A plain segment went back.
    SegmentFree,
    /// A range of addresses gained pages. A page move is a `SegmentUnmap` and then this.
    SegmentMap,
    /// A range of addresses lost its pages.
    SegmentUnmap,
    /// A request failed.
    OutOfMemory,
}

impl MemoryAction {
    /// Its name in PyTorch's snapshots.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Alloc => "alloc",
            Self::FreeRequested => "free_requested",
            Self::FreeCompleted => "free_completed",
            Self::SegmentAlloc => "segment_alloc",
            Self::SegmentFree => "segment_free",
            Self::SegmentMap => "segment_map",
            Self::SegmentUnmap => "segment_unmap",
            Self::OutOfMemory => "oom",
        }
    }
}
