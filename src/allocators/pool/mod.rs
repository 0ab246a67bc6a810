//! The caching allocator. `docs/architecture.md` walks through it.
#![forbid(unsafe_code)]

mod budget;
mod engine;
mod heap;
mod inspect;
mod invariants;
mod miss;
mod pages;
mod pins;
mod private;
mod reclaim;
mod recovery;
mod roster;
mod segments;
mod sharing;
mod streams;
mod tally;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use self::engine::Engine;
use self::miss::Shortage;
pub(crate) use self::streams::StreamKey;
use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    Allocation, Allocator, Observer, PoolId, PoolMemory, PoolScope, REQUEST_BYTES_MAX, Snapshot, Stats,
};
use crate::device::{CudaDevice, Device, SimDevice, Stream};
use crate::support::sync::{Mutex, MutexGuard, SegQueue};

/// How long a free waits for the lock before it is queued instead. The holder may be inside a driver call
/// that waits for the very stream callback that is freeing.
const FREE_PATIENCE: Duration = Duration::from_millis(1);

struct QueuedFree {
    address: u64,
    named: Option<StreamKey>,
}

/// The caching allocator of one device. See [`Allocator`] for its methods.
///
/// A warm allocation or free on a block's own stream takes one lock, and makes no driver call and no heap
/// allocation. Dropping the pool gives back all its memory, live blocks included.
pub struct Pool {
    engine: Mutex<Engine>,
    /// Held while waiting for the device or freeing segments, and taken before `engine`. Frees never take it.
    recovery: Mutex<()>,
    queued_frees: SegQueue<QueuedFree>,
    device: Arc<dyn Device>,
}

impl Pool {
    /// A pool on the primary context of a GPU. Most programs want the process-wide one: see [`crate::global`].
    pub fn cuda(ordinal: usize, config: Config) -> Result<Self> {
        Self::new(Arc::new(CudaDevice::open(ordinal)?), config)
    }

    /// A pool on a simulated device.
    pub fn simulated(device: &SimDevice, config: Config) -> Result<Self> {
        Self::new(Arc::new(device.clone()), config)
    }

    #[doc(hidden)]
    pub fn new(device: Arc<dyn Device>, config: Config) -> Result<Self> {
        let engine = Mutex::new(Engine::new(device.clone(), config)?);
        Ok(Self { engine, recovery: Mutex::new(()), queued_frees: SegQueue::new(), device })
    }

    #[doc(hidden)]
    pub fn check_invariants(&self) -> Result<(), String> {
        self.lock().check_invariants()
    }

    /// Takes the lock, and carries out the frees that could not get it.
    #[inline(always)]
    fn lock(&self) -> MutexGuard<'_, Engine> {
        let mut engine = self.engine.lock();
        if !self.queued_frees.is_empty() {
            self.drain_queued_frees(&mut engine);
        }
        engine
    }

    #[cold]
    fn drain_queued_frees(&self, engine: &mut Engine) {
        while let Some(QueuedFree { address, named }) = self.queued_frees.pop() {
            // An unknown address is ignored: its caller has gone.
            if let Some(id) = engine.heap.remove_live(address) {
                engine.free_with_care(id, named, false);
            }
        }
    }

    #[inline(never)]
    fn allocate_slowly(&self, mut engine: MutexGuard<'_, Engine>, bytes: u64, stream: Stream) -> Result<u64> {
        let outcome = match bytes {
            0 => Ok(0),
            1..=REQUEST_BYTES_MAX => engine.allocate(bytes, stream, true),
            _ => Err(Shortage::NoRoom),
        };
        drop(engine);
        outcome.or_else(|shortage| self.recover(bytes, stream, shortage))
    }

    #[inline(always)]
    fn free_address(&self, address: u64, named: Option<Stream>) -> Result<()> {
        let Some(mut engine) = self.engine.try_lock_for(FREE_PATIENCE) else {
            self.queued_frees.push(QueuedFree { address, named: named.map(StreamKey::here) });
            return Ok(());
        };
        // Were this block's free in the queue, it could otherwise come to hit the block's next owner.
        if !self.queued_frees.is_empty() {
            self.drain_queued_frees(&mut engine);
        }
        if engine.free(address, named) || address == 0 { Ok(()) } else { Err(Error::UnknownAddress(address)) }
    }
}

impl Allocator for Pool {
    #[inline]
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        let mut engine = self.lock();
        match engine.allocate_warm(bytes, stream) {
            Some(address) => Ok(Allocation::at(address)),
            None => self.allocate_slowly(engine, bytes, stream).map(Allocation::at),
        }
    }

    #[inline]
    fn free(&self, allocation: Allocation) -> Result<()> {
        self.free_address(allocation.address(), None)
    }

    #[inline]
    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        self.free_address(allocation.address(), Some(stream))
    }

    fn free_from_callback(&self, allocation: Allocation) -> Result<()> {
        self.queued_frees.push(QueuedFree { address: allocation.address(), named: None });
        Ok(())
    }

    fn record_stream(&self, address: u64, stream: Stream) -> Result<()> {
        let is_known = address == 0 || self.lock().record_stream(address, stream);
        if is_known { Ok(()) } else { Err(Error::UnknownAddress(address)) }
    }

    fn retire_stream(&self, stream: Stream) -> Result<()> {
        self.lock().retire_stream(stream);
        Ok(())
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        self.lock().check_stream(stream);
        Ok(())
    }

    fn empty_cache(&self) -> Result<()> {
        let _recovery = self.recovery.lock();
        Ok(self.release_idle(0)?)
    }

    fn stats(&self) -> Stats {
        self.lock().stats()
    }

    fn reset_peaks(&self) {
        let mut engine = self.lock();
        engine.tally.reset_peaks();
        engine.stats.reset_peaks();
    }

    fn reset_totals(&self) {
        let mut engine = self.lock();
        engine.tally.reset_totals();
        engine.stats.reset_totals();
        engine.streams.stream_waits = 0;
    }

    fn snapshot(&self) -> Snapshot {
        self.lock().snapshot()
    }

    fn set_memory_fraction(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::InvalidArgument(format!(
                "the memory fraction must be from 0 to 1, not {fraction}"
            )));
        }
        let engine = &mut *self.lock();
        engine.config.memory_fraction = fraction;
        engine.budget.set_limit(&engine.config);
        Ok(())
    }

    fn retain_pool(&self, id: PoolId, memory: PoolMemory) -> Result<()> {
        self.lock().retain_pool(id, memory)
    }

    fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()> {
        // A capture may follow at once, so any device-wide wait must be over first.
        let _recovery = self.recovery.lock();
        self.lock().begin_pool(id, scope)
    }

    fn end_pool(&self, id: PoolId) -> Result<()> {
        self.lock().end_pool(id)
    }

    fn release_pool(&self, id: PoolId) -> Result<()> {
        self.lock().release_pool(id)
    }

    fn pool_users(&self, id: PoolId) -> usize {
        self.lock().private_pools.users(id)
    }

    fn allocate_at(&self, address: u64, bytes: u64) -> Result<Allocation> {
        self.lock().allocate_at(address, bytes).map(|()| Allocation::at(address))
    }

    fn pin(&self, addresses: Range<u64>) -> Result<()> {
        self.lock().change_pins(addresses, 1)
    }

    fn unpin(&self, addresses: Range<u64>) -> Result<()> {
        self.lock().change_pins(addresses, -1)
    }

    fn enable_peer_access(&self, peer: usize) -> Result<()> {
        Ok(self.lock().pages.add_peer(peer)?)
    }

    fn block_bytes(&self, address: u64) -> Option<u64> {
        let engine = self.lock();
        engine.heap.find_live(address).map(|id| engine.heap.blocks[id].bytes)
    }

    fn segment_of(&self, address: u64) -> Option<Range<u64>> {
        self.lock().segment_of(address)
    }

    fn add_observer(&self, observer: Arc<dyn Observer>) -> Result<()> {
        let mut engine = self.lock();
        engine.shortcut = None;
        engine.observers.add(observer);
        Ok(())
    }

    fn remove_observer(&self, observer: &Arc<dyn Observer>) -> Result<()> {
        let _removed = self.lock().observers.remove(observer);
        Ok(())
    }

    fn set_observer(&self, observer: Option<Arc<dyn Observer>>) -> Result<()> {
        let mut engine = self.lock();
        engine.shortcut = None;
        let previous = engine.observers.set(observer);
        // An observer's destructor is foreign code.
        drop(engine);
        drop(previous);
        Ok(())
    }
}
