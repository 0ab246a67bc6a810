//! Memory that nobody has vouched for.
//!
//! `SegmentSource` is a safe trait, so safe code can fill a private pool with any addresses it likes. That does no
//! harm while they stay numbers. But buffers and the interposer put addresses into slices that safe code reads and
//! writes, so they refuse these. Sources from C, from PyTorch and of our own come through `unsafe` code, not here.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;

use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::forward::forward_allocator;
use crate::allocators::interface::{
    Allocation, Allocator, MappedPage, Observer, PoolId, PoolMemory, PoolRules, PoolScope, SegmentSource,
    Snapshot, Stats,
};
use crate::device::{DeviceResult, Stream};

/// A list and no set: a source may give one range twice, and is then told to free it once.
static SEGMENTS: RwLock<Vec<Range<u64>>> = RwLock::new(Vec::new());
/// Keeps the lock off the path of every program that has no such source.
static HAS_SOURCES: AtomicBool = AtomicBool::new(false);

/// Allocates memory that is known to exist, and to be nobody else's.
#[inline]
pub fn allocate_vouched(allocator: &dyn Allocator, bytes: u64, stream: Stream) -> Result<Allocation> {
    let allocation = allocator.allocate(bytes, stream)?;
    let holds_it = |segment: &Range<u64>| segment.contains(&allocation.address());
    if bytes > 0 && HAS_SOURCES.load(Ordering::Acquire) && SEGMENTS.read().iter().any(holds_it) {
        allocator.free(allocation)?;
        return Err(Error::Unsupported(
            "buffers or interposed calls in the scope of a pool with a SegmentSource",
        ));
    }
    Ok(allocation)
}

/// A process-wide allocator as safe Rust gets it: the segments of its sources are noted.
pub struct ForSafeCode {
    pub inner: &'static dyn Allocator,
}

struct NotedSource(Arc<dyn SegmentSource>);

#[deny(clippy::missing_trait_methods)]
impl SegmentSource for NotedSource {
    fn allocate(&self, bytes: u64, stream: Stream) -> Option<u64> {
        self.0
            .allocate(bytes, stream)
            .inspect(|&address| SEGMENTS.write().push(address..address.saturating_add(bytes)))
    }

    fn free(&self, address: u64, bytes: u64) {
        let mut segments = SEGMENTS.write();
        if let Some(found) =
            segments.iter().position(|known| *known == (address..address.saturating_add(bytes)))
        {
            segments.swap_remove(found);
        }
        drop(segments);
        self.0.free(address, bytes);
    }

    fn add_peer(&self, peer: usize) -> DeviceResult<()> {
        self.0.add_peer(peer)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Allocator for ForSafeCode {
    fn retain_pool(&self, id: PoolId, mut memory: PoolMemory) -> Result<()> {
        if let PoolMemory::Custom(source) = &mut memory {
            HAS_SOURCES.store(true, Ordering::Release);
            *source = Arc::new(NotedSource(source.clone()));
        }
        self.inner.retain_pool(id, memory)
    }

    forward_allocator! { |it| it.inner;
        free, free_on, free_from_callback, record_stream, retire_stream, empty_cache, stats, check_stream,
        reset_peaks, reset_totals, snapshot, set_memory_fraction, allocate, begin_pool, end_pool,
        release_pool, pool_users, allocate_at, pin, unpin, enable_peer_access, block_bytes, segment_of,
        set_observer, add_observer, remove_observer, reconfigure, owns, record_peer_stream, change_pool_rules,
        empty_pool, pages_of, expect_capture,
    }
}
