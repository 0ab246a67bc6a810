//! The `debug` setting: an allocator that surrounds blocks with guards, poisons them, and holds freed ones back.
//!
//! A free waits for the block's own streams and for no other, so a missing `record_stream` is not hidden.

mod fault;
mod inspector;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

pub use fault::{FaultKind, MemoryFault};
use inspector::{Guarded, Inspector};

use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    Allocation, Allocator, MappedPage, Observer, PoolId, PoolMemory, PoolRules, PoolScope, Snapshot, Stats,
    forward_to_inner,
};
use crate::allocators::pool::StreamKey;
use crate::device::Stream;
use crate::device::kernels::{Kernels, Runner};
use crate::support::units::MIB;
use crate::tools::record::current_tag;

/// Freed blocks are held back up to these bounds, and the newest whatever its size.
const QUARANTINE_BYTES_MAX: u64 = 64 * MIB;
const QUARANTINE_BLOCKS_MAX: usize = 4096;

/// Finds overruns, underruns and writes after free in the blocks of the allocator that it wraps.
pub struct DebugAllocator {
    inner: Box<dyn Allocator>,
    runner: Arc<dyn Runner>,
    /// Never held while waiting for the device.
    live: Mutex<FxHashMap<u64, Live>>,
    /// Taken before `live`.
    quarantine: Mutex<Quarantine>,
    /// Private pools' blocks go unchecked: a graph may use them long after their free.
    open_pool_scopes: AtomicUsize,
    freed_in_callbacks: SegQueue<Allocation>,
    /// Streams that may be gone by the time of a free: these, or with `check_streams` all.
    checked_streams: Mutex<FxHashSet<Stream>>,
    checks_all_streams: bool,
}

struct Live {
    block: Guarded,
    /// Its own stream and those recorded, less the retired ones.
    streams: Vec<StreamKey>,
}

struct Quarantine {
    inspector: Inspector,
    /// Oldest first.
    blocks: VecDeque<Guarded>,
    bytes: u64,
}

impl DebugAllocator {
    /// `kernels` must be on the device that `inner` serves.
    pub fn new(inner: Box<dyn Allocator>, kernels: Kernels, config: &Config) -> Result<Self> {
        let runner: Arc<dyn Runner> = kernels.0.into();
        let quarantine =
            Quarantine { inspector: Inspector::new(runner.clone())?, blocks: VecDeque::new(), bytes: 0 };
        Ok(Self {
            inner,
            runner,
            live: Mutex::default(),
            quarantine: quarantine.into(),
            open_pool_scopes: AtomicUsize::new(0),
            freed_in_callbacks: SegQueue::new(),
            checked_streams: Mutex::default(),
            checks_all_streams: config.check_streams,
        })
    }

    /// Waits for the device, checks every live and held-back block, and returns the faults found since the
    /// last call.
    pub fn check(&self) -> Result<Vec<MemoryFault>> {
        self.settle_callbacks()?;
        // While this is held no block can reach the inner allocator, so the list stays safe to read.
        let Quarantine { inspector, blocks: freed, .. } = &mut *self.quarantine.lock();
        let live: Vec<_> = self.live.lock().values().map(|live| live.block.clone()).collect();
        self.runner.device().synchronize()?;
        live.iter().try_for_each(|block| inspector.check_live(block))?;
        freed.iter().try_for_each(|block| inspector.check_freed(block))?;
        Ok(mem::take(&mut inspector.faults))
    }

    fn is_exempt(&self, stream: Stream) -> Result<bool> {
        Ok(self.open_pool_scopes.load(Ordering::Relaxed) > 0
            || self.runner.device().capture_id(stream)?.is_some())
    }

    /// Returns false, without waiting, if a graph capture forbids it.
    fn wait_for(&self, streams: &[StreamKey]) -> Result<bool> {
        for &key in streams {
            let may_be_gone = self.checks_all_streams || self.checked_streams.lock().contains(&key.handle);
            if self.is_exempt(if may_be_gone { Stream::LEGACY } else { key.handle })? {
                return Ok(false);
            }
            if may_be_gone {
                self.runner.device().synchronize()?;
                break;
            }
            // Another thread's per-thread stream has no name here, but the legacy stream follows it.
            let is_here = key == StreamKey::here(key.handle);
            let (device, event) = (self.runner.device(), self.runner.device().create_event()?);
            let waited = device
                .record_event(event, if is_here { key.handle } else { Stream::LEGACY })
                .and_then(|()| device.synchronize_event(event));
            waited.and(device.destroy_event(event))?;
        }
        Ok(true)
    }

    fn settle_callbacks(&self) -> Result<()> {
        std::iter::from_fn(|| self.freed_in_callbacks.pop()).try_for_each(|allocation| self.free(allocation))
    }

    /// Checks and frees the oldest held-back blocks for as long as `is_too_full` holds.
    fn release_while(&self, quarantine: &mut Quarantine, is_too_full: fn(&Quarantine) -> bool) -> Result<()> {
        while is_too_full(quarantine)
            && let Some(block) = quarantine.blocks.pop_front()
        {
            quarantine.bytes -= block.bytes;
            let checked = quarantine.inspector.check_freed(&block);
            self.inner.free(Allocation::at(block.outer_address()))?;
            checked?;
        }
        Ok(())
    }

    fn release_all(&self) -> Result<()> {
        self.settle_callbacks()?;
        self.release_while(&mut self.quarantine.lock(), |_| true)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Allocator for DebugAllocator {
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        self.settle_callbacks()?;
        if bytes == 0 || self.is_exempt(stream)? {
            return self.inner.allocate(bytes, stream);
        }
        let attempt = || self.inner.allocate(Guarded::outer_bytes(bytes), stream);
        let outer = match attempt() {
            Err(Error::OutOfMemory(_)) if self.quarantine.lock().bytes > 0 => {
                self.release_all().and_then(|()| attempt())
            }
            outcome => outcome,
        }?;
        let block = Guarded::inside(outer.address(), bytes, current_tag());
        if let Err(error) = block.paint(&*self.runner, stream) {
            self.inner.free(outer)?;
            return Err(error.into());
        }
        let address = block.address;
        self.live.lock().insert(address, Live { block, streams: vec![StreamKey::here(stream)] });
        Ok(Allocation::at(address))
    }

    fn free(&self, allocation: Allocation) -> Result<()> {
        let Some(Live { block, streams }) = self.live.lock().remove(&allocation.address()) else {
            return self.inner.free(allocation);
        };
        let is_idle = self.wait_for(&streams);
        let mut quarantine = self.quarantine.lock();
        if is_idle != Ok(true) {
            // The inner allocator knows the same streams, and frees behind them.
            return self.inner.free(Allocation::at(block.outer_address())).and(is_idle.map(drop));
        }
        let checked = quarantine.inspector.check_and_poison(&block);
        quarantine.bytes += block.bytes;
        quarantine.blocks.push_back(block);
        checked?;
        self.release_while(&mut quarantine, |held| {
            held.blocks.len() > QUARANTINE_BLOCKS_MAX
                || (held.blocks.len() > 1 && held.bytes > QUARANTINE_BYTES_MAX)
        })
    }

    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        self.record_stream(allocation.address(), stream)?;
        self.free(allocation)
    }

    fn free_from_callback(&self, allocation: Allocation) -> Result<()> {
        self.freed_in_callbacks.push(allocation);
        Ok(())
    }

    fn record_stream(&self, address: u64, stream: Stream) -> Result<()> {
        let key = StreamKey::here(stream);
        let inner_address = self.live.lock().get_mut(&address).map_or(address, |live| {
            if !live.streams.contains(&key) {
                live.streams.push(key);
            }
            live.block.outer_address()
        });
        self.inner.record_stream(inner_address, stream)
    }

    fn block_bytes(&self, address: u64) -> Option<u64> {
        let inner_address = self.live.lock().get(&address).map_or(address, |live| live.block.outer_address());
        self.inner.block_bytes(inner_address)
    }

    fn retire_stream(&self, stream: Stream) -> Result<()> {
        let key = StreamKey::here(stream);
        self.runner.wait_for(stream)?;
        self.live.lock().values_mut().for_each(|live| live.streams.retain(|&other| other != key));
        self.inner.retire_stream(stream)
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        self.checked_streams.lock().insert(stream);
        self.inner.check_stream(stream)
    }

    fn empty_cache(&self) -> Result<()> {
        self.release_all().and(self.inner.empty_cache())
    }

    // Held-back blocks would look like leaks. A failure to check them will show in the next call that can fail.
    fn stats(&self) -> Stats {
        _ = self.release_all();
        self.inner.stats()
    }

    fn snapshot(&self) -> Snapshot {
        _ = self.release_all();
        self.inner.snapshot()
    }

    fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()> {
        self.inner
            .begin_pool(id, scope)
            .inspect(|()| _ = self.open_pool_scopes.fetch_add(1, Ordering::Relaxed))
    }

    fn end_pool(&self, id: PoolId) -> Result<()> {
        let close = |open: usize| open.checked_sub(1);
        self.inner.end_pool(id)?;
        _ = self.open_pool_scopes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, close);
        Ok(())
    }

    forward_to_inner! {
        fn reset_peaks();
        fn reset_totals();
        fn set_memory_fraction(fraction: f64) -> Result<()>;
        fn retain_pool(id: PoolId, memory: PoolMemory) -> Result<()>;
        fn release_pool(id: PoolId) -> Result<()>;
        fn pool_users(id: PoolId) -> usize;
        fn allocate_at(address: u64, bytes: u64) -> Result<Allocation>;
        fn pin(addresses: Range<u64>) -> Result<()>;
        fn unpin(addresses: Range<u64>) -> Result<()>;
        fn enable_peer_access(peer: usize) -> Result<()>;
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
    }
}
