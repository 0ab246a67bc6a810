//! The `debug` setting: an allocator that surrounds blocks with guards, poisons them, and holds freed ones back.
//!
//! A correct program may still be reading a freed block on a stream that it never recorded. So a free waits for
//! the whole device before it poisons, and where it may not wait, it leaves the block to the inner allocator.

mod fault;
mod inspector;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use crossbeam::queue::SegQueue;
use delegate::delegate;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub use fault::{FaultKind, MemoryFault};
use inspector::{Guarded, Inspector};

use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    Allocation, Allocator, FrameworkAllocator, Issuer, MappedPage, Observable, Observer, PoolId, PoolMemory,
    PoolRules, PoolScope, Snapshot, Stats,
};
use crate::allocators::scopes::Scopes;
use crate::device::Stream;
use crate::device::kernels::{Kernels, Runner};
use crate::support::units::MIB;
use crate::tools::record::current_tag;

/// Freed blocks are held back up to these bounds, and the newest whatever its size.
const QUARANTINE_BYTES_MAX: u64 = 64 * MIB;
const QUARANTINE_BLOCKS_MAX: usize = 4096;

/// Finds overruns, underruns and writes after free in the blocks of the allocator that it wraps.
pub struct DebugAllocator {
    inner: Arc<dyn FrameworkAllocator>,
    runner: Arc<dyn Runner>,
    issuer: Issuer,
    /// While any is open, blocks get no guards.
    scopes: Mutex<Scopes<()>>,
    /// Never held while waiting for the device. Private pools' blocks are not here, and have no guards: a graph
    /// may use them long after their free.
    live: Mutex<FxHashMap<u64, Live>>,
    /// Taken before `live`.
    quarantine: Mutex<Quarantine>,
    freed_in_callbacks: SegQueue<u64>,
}

struct Live {
    block: Guarded,
    stream: Stream,
    /// No wait for this device covers a peer's work.
    is_used_by_peer: bool,
}

struct Quarantine {
    inspector: Inspector,
    /// Oldest first. No work is queued on any of them.
    blocks: VecDeque<Guarded>,
    bytes: u64,
}

impl DebugAllocator {
    /// `kernels` must be on the device that `inner` serves.
    pub fn new(inner: Arc<dyn FrameworkAllocator>, kernels: Kernels) -> Result<Self> {
        let runner: Arc<dyn Runner> = kernels.0.into();
        let quarantine =
            Quarantine { inspector: Inspector::new(runner.clone())?, blocks: VecDeque::new(), bytes: 0 };
        Ok(Self {
            inner,
            scopes: Mutex::default(),
            runner,
            issuer: Issuer::default(),
            live: Mutex::default(),
            quarantine: quarantine.into(),
            freed_in_callbacks: SegQueue::new(),
        })
    }

    /// Waits for the device, checks every live and held-back block, and returns the faults found since the
    /// last call.
    pub fn check(&self) -> Result<Vec<MemoryFault>> {
        self.settle_callbacks();
        // While this is held no block can reach the inner allocator, so the list stays safe to read.
        let Quarantine { inspector, blocks: freed, .. } = &mut *self.quarantine.lock();
        let live: Vec<_> = self.live.lock().values().map(|live| live.block.clone()).collect();
        if !self.inner.wait_for_device()? {
            return Err(Error::Unsupported("a memory check during a graph capture"));
        }
        live.iter().try_for_each(|block| inspector.check_live(block))?;
        freed.iter().try_for_each(|block| inspector.check_freed(block))?;
        Ok(mem::take(&mut inspector.faults))
    }

    fn issue(&self, inner: Allocation) -> Allocation {
        self.issuer.issue(inner.address())
    }

    /// Where the inner allocator has the block that the caller knows at `address`, once `note` has seen it.
    fn inner_address(&self, address: u64, note: impl FnOnce(&mut Live)) -> u64 {
        self.live.lock().get_mut(&address).map_or(address, |live| {
            note(live);
            live.block.outer_address()
        })
    }

    /// The inner allocator takes such a block to be live.
    fn is_held_back(&self, address: u64) -> bool {
        let holds = |block: &Guarded| (block.address..block.address + block.bytes).contains(&address);
        self.quarantine.lock().blocks.iter().any(holds)
    }

    /// Checks a block and holds it back, or frees it at once through `pass_on`.
    fn take_back(&self, address: u64, pass_on: impl FnOnce(Allocation) -> Result<()>) -> Result<()> {
        let Some(Live { block, is_used_by_peer, .. }) = self.live.lock().remove(&address) else {
            return pass_on(Allocation::at(address));
        };
        let is_idle = self.inner.wait_for_device();
        let mut quarantine = self.quarantine.lock();
        if is_idle != Ok(true) || is_used_by_peer {
            let checked =
                is_idle.and_then(
                    |is_idle| if is_idle { Ok(quarantine.inspector.check_live(&block)?) } else { Ok(()) },
                );
            pass_on(Allocation::at(block.outer_address()))?;
            return checked;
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

    /// The callback that made a free is gone, and this caller is not at fault if it fails.
    fn settle_callbacks(&self) {
        while let Some(address) = self.freed_in_callbacks.pop() {
            _ = self.take_back(address, |outer| self.inner.free_from_callback(outer));
        }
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
        self.settle_callbacks();
        self.release_while(&mut self.quarantine.lock(), |_| true)
    }
}

impl Allocator for DebugAllocator {
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        if bytes == 0 {
            return self.inner.allocate(0, stream);
        }
        let is_exempt = !self.scopes.lock().is_empty() || self.runner.device().capture_id(stream)?.is_some();
        // Settling waits for the device, unless the inner allocator knows of a capture.
        if is_exempt && !self.freed_in_callbacks.is_empty() {
            self.inner.follow_capture(stream);
        }
        self.settle_callbacks();
        let attempt =
            || self.inner.allocate(if is_exempt { bytes } else { Guarded::outer_bytes(bytes) }, stream);
        let outer = match attempt() {
            Err(Error::OutOfMemory(_)) if self.quarantine.lock().bytes > 0 => {
                self.release_all().and_then(|()| attempt())
            }
            outcome => outcome,
        }?;
        if is_exempt {
            return Ok(self.issue(outer));
        }
        let block = Guarded::inside(outer.address(), bytes, current_tag());
        if let Err(error) = block.paint(&*self.runner, stream) {
            self.inner.free(outer)?;
            return Err(error.into());
        }
        let address = block.address;
        self.live.lock().insert(address, Live { block, stream, is_used_by_peer: false });
        Ok(self.issuer.issue(address))
    }

    fn free(&self, allocation: Allocation) -> Result<()> {
        self.take_back(self.issuer.redeem(allocation)?, |outer| self.inner.free(outer))
    }

    fn record_stream(&self, address: u64, stream: Stream) -> Result<()> {
        self.inner.record_stream(self.inner_address(address, |_| {}), stream)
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
}

impl Observable for DebugAllocator {
    delegate! {
        to self.inner {
            fn add_observer(&self, observer: Arc<dyn Observer>) -> Result<()>;
            fn remove_observer(&self, observer: &Arc<dyn Observer>) -> Result<()>;
        }
    }
}

impl FrameworkAllocator for DebugAllocator {
    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        let address = self.issuer.redeem(allocation)?;
        // Recording would name a stream that may have gone, if it is the block's own.
        let own = self.live.lock().get(&address).map(|live| live.stream);
        if own.is_some_and(|own| own != stream) {
            self.record_stream(address, stream)?;
        }
        self.take_back(address, |outer| self.inner.free_on(outer, stream))
    }

    fn free_ordered(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        let address = self.issuer.redeem(allocation)?;
        self.record_stream(address, stream)?;
        self.take_back(address, |outer| self.inner.free_ordered(outer, stream))
    }

    fn record_any_stream(&self, address: u64) -> Result<()> {
        self.inner.record_any_stream(self.inner_address(address, |_| {}))
    }

    fn free_from_callback(&self, allocation: Allocation) -> Result<()> {
        self.freed_in_callbacks.push(self.issuer.redeem(allocation)?);
        Ok(())
    }

    fn record_peer_stream(&self, address: u64, peer: usize, stream: Stream) -> Result<()> {
        self.inner.record_peer_stream(
            self.inner_address(address, |live| live.is_used_by_peer = true),
            peer,
            stream,
        )
    }

    fn block_bytes(&self, address: u64) -> Option<u64> {
        self.inner.block_bytes(self.inner_address(address, |_| {}))
    }

    fn owns(&self, address: u64) -> bool {
        self.inner.owns(self.inner_address(address, |_| {}))
    }

    fn pin(&self, addresses: Range<u64>) -> Result<()> {
        if self.is_held_back(addresses.start) {
            return Err(Error::UnknownAddress(addresses.start));
        }
        self.inner.pin(addresses)
    }

    fn pages_of(&self, addresses: Range<u64>) -> Vec<MappedPage> {
        if self.is_held_back(addresses.start) { Vec::new() } else { self.inner.pages_of(addresses) }
    }

    fn allocate_at(&self, address: u64, bytes: u64) -> Result<Allocation> {
        self.settle_callbacks();
        self.inner.allocate_at(address, bytes).map(|inner| self.issue(inner))
    }

    fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()> {
        // First, so that no thread gets a guarded block from the pool.
        self.scopes.lock().begin(id, ());
        self.inner.begin_pool(id, scope).inspect_err(|_| _ = self.scopes.lock().end(id))
    }

    fn end_pool(&self, id: PoolId) -> Result<()> {
        self.inner.end_pool(id).inspect(|()| _ = self.scopes.lock().end(id))
    }

    fn release_pool(&self, id: PoolId) -> Result<()> {
        self.inner.release_pool(id)?;
        if self.inner.pool_users(id) == 0 {
            _ = self.scopes.lock().end_all(id);
        }
        Ok(())
    }

    delegate! {
        to self.inner {
            fn reset_peaks(&self);
            fn reset_totals(&self);
            fn set_memory_fraction(&self, fraction: f64) -> Result<()>;
            fn retain_pool(&self, id: PoolId, memory: PoolMemory) -> Result<()>;
            fn pool_users(&self, id: PoolId) -> usize;
            fn trust_stream(&self, stream: Stream) -> Result<()>;
            fn wait_for_device(&self) -> Result<bool>;
            fn outside_captures(&self, work: &mut dyn FnMut());
            fn retire_stream(&self, stream: Stream) -> Result<()>;
            fn check_stream(&self, stream: Stream) -> Result<()>;
            fn reconfigure(&self, config: &Config) -> Result<()>;
            fn unpin(&self, addresses: Range<u64>) -> Result<()>;
            fn enable_peer_access(&self, peer: usize) -> Result<()>;
            fn segment_of(&self, address: u64) -> Option<Range<u64>>;
            fn change_pool_rules(&self, id: PoolId, change: &dyn Fn(&mut PoolRules)) -> Result<()>;
            fn empty_pool(&self, id: PoolId) -> Result<()>;
        }
    }
}
