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
use crate::allocators::interface::{
    Allocation, Allocator, MappedPage, Observer, PoolId, PoolMemory, PoolRules, PoolScope, SegmentSource,
    Snapshot, Stats, forward_to_inner,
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

    forward_to_inner! {
        fn free(allocation: Allocation) -> Result<()>;
        fn free_on(allocation: Allocation, stream: Stream) -> Result<()>;
        fn free_from_callback(allocation: Allocation) -> Result<()>;
        fn record_stream(address: u64, stream: Stream) -> Result<()>;
        fn retire_stream(stream: Stream) -> Result<()>;
        fn empty_cache() -> Result<()>;
        fn stats() -> Stats;
        fn check_stream(stream: Stream) -> Result<()>;
        fn reset_peaks();
        fn reset_totals();
        fn snapshot() -> Snapshot;
        fn set_memory_fraction(fraction: f64) -> Result<()>;
        fn allocate(bytes: u64, stream: Stream) -> Result<Allocation>;
        fn begin_pool(id: PoolId, scope: PoolScope) -> Result<()>;
        fn end_pool(id: PoolId) -> Result<()>;
        fn release_pool(id: PoolId) -> Result<()>;
        fn pool_users(id: PoolId) -> usize;
        fn allocate_at(address: u64, bytes: u64) -> Result<Allocation>;
        fn pin(addresses: Range<u64>) -> Result<()>;
        fn unpin(addresses: Range<u64>) -> Result<()>;
        fn enable_peer_access(peer: usize) -> Result<()>;
        fn block_bytes(address: u64) -> Option<u64>;
        fn segment_of(address: u64) -> Option<Range<u64>>;
        fn set_observer(observer: Option<Arc<dyn Observer>>) -> Result<()>;
        fn add_observer(observer: Arc<dyn Observer>) -> Result<()>;
        fn remove_observer(observer: &Arc<dyn Observer>) -> Result<()>;
        fn reconfigure(config: &Config) -> Result<()>;
        fn owns(address: u64) -> bool;
        fn record_peer_stream(address: u64, peer: usize, stream: Stream) -> Result<()>;
        fn change_pool_rules(id: PoolId, change: &dyn Fn(&mut PoolRules)) -> Result<()>;
        fn empty_pool(id: PoolId) -> Result<()>;
        fn pages_of(addresses: Range<u64>) -> Vec<MappedPage>;
        fn expect_capture(stream: Stream);
    }
}
