//! An allocator without a cache, so that memory checkers see the bounds and the life of every block.

mod books;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use books::{Block, Books};

use crate::allocators::config::Config;
use crate::allocators::error::{Error, OutOfMemory, Result};
use crate::allocators::interface::{
    Allocation, Allocator, BlockState, FrameworkAllocator, Issuer, MappedPage, MemoryAction, MemoryEvent,
    Observable, Observer, PoolId, PoolMemory, PoolRules, PoolScope, REQUEST_BYTES_MAX, Snapshot, Stats,
};
use crate::allocators::order::Order;
use crate::allocators::private::{PrivatePool, PrivatePools};
use crate::allocators::source::segment_from;
use crate::device::{CudaDevice, Device, DeviceError, SimDevice, Stream};
use crate::support::sync::{Mutex, SegQueue};

/// Sends every request to the driver, and waits for the whole device before every free.
///
/// Frees made during a capture that it knows of are put off. A capture allocates from a private pool,
/// which reuses nothing and keeps its freed blocks until its last user and its graph have gone.
pub struct PassThrough {
    device: Arc<dyn Device>,
    issuer: Issuer,
    total_bytes: u64,
    /// Held for a wait, so that no capture is announced meanwhile. Taken before `state`.
    turn: Mutex<()>,
    state: Mutex<State>,
    /// The end of each block, by its start. Its own lock, which is never held across a driver call.
    ends: Mutex<BTreeMap<u64, u64>>,
    callback_frees: SegQueue<u64>,
}

struct State {
    books: Books,
    order: Order,
    pools: PrivatePools,
    config: Config,
    /// From the settings or a call, whichever came last.
    memory_fraction: f64,
    /// Freed blocks that no thread is giving back yet.
    unreleased: Vec<u64>,
    /// Freed blocks that a graph may still write to.
    kept: BTreeMap<u64, PoolId>,
    /// Freed blocks whose work has finished.
    finished: Vec<u64>,
}

impl PassThrough {
    /// An allocator for the GPU with this ordinal. Of the settings, only the memory limits and `check_streams` apply.
    pub fn cuda(ordinal: usize, config: Config) -> Result<Self> {
        config.warn_of_tools();
        Self::new(Arc::new(CudaDevice::open(ordinal)?), config)
    }

    /// An allocator for a simulated GPU.
    pub fn simulated(device: &SimDevice, config: Config) -> Result<Self> {
        config.warn_of_tools();
        Self::new(Arc::new(device.clone()), config)
    }

    /// A pass-through on any device.
    pub fn new(device: Arc<dyn Device>, config: Config) -> Result<Self> {
        let (books, pools, unreleased, kept, finished) = Default::default();
        let (order, memory_fraction) = (Order::new(device.clone(), None), 1.0);
        let state = State {
            books,
            order,
            pools,
            config: Config::default(),
            memory_fraction,
            unreleased,
            kept,
            finished,
        };
        let allocator = Self {
            total_bytes: device.memory_info()?.total_bytes,
            device,
            issuer: Issuer::default(),
            turn: Mutex::default(),
            state: Mutex::new(state),
            ends: Mutex::default(),
            callback_frees: SegQueue::new(),
        };
        allocator.reconfigure(&config)?;
        Ok(allocator)
    }

    /// Gives every freed block back, unless a capture forbids the wait that this takes.
    fn release_freed(&self) -> Result<()> {
        let _forgotten_pools;
        let mut state = self.state.lock();
        while let Some(address) = self.callback_frees.pop() {
            // The callback that named an unknown address is gone, and this caller is not at fault.
            _ = state.mark_freed(address);
        }
        _forgotten_pools = state.release_abandoned_pools();
        if state.unreleased.is_empty() && state.finished.is_empty() {
            return Ok(());
        }
        let addresses = std::mem::take(&mut state.unreleased);
        drop(state);

        let waited = self.wait_for_device();
        if waited != Ok(true) {
            self.state.lock().unreleased.extend(addresses);
            return waited.map(drop);
        }
        self.state.lock().finished.extend(addresses);
        while self.release_one()? {}
        Ok(())
    }

    /// Gives back a block whose work has finished, if there is one.
    fn release_one(&self) -> Result<bool> {
        let mut state = self.state.lock();
        let Some(address) = state.finished.pop() else { return Ok(false) };
        // First, because the driver may hand the address to another thread as soon as it is freed.
        let (block, source) = state.books.remove(address);
        self.ends.lock().remove(&address);
        drop(state);

        if let Some(source) = &source {
            source.free(address, block.bytes);
        } else if let Err(error) = self.device.free(address) {
            let mut state = self.state.lock();
            state.unreleased.push(address);
            self.ends.lock().insert(address, address + block.bytes);
            state.books.insert(address, block, None);
            return Err(error.into());
        }
        self.state.lock().books.stats.device_frees += 1;
        Ok(true)
    }

    /// Notes addresses as this allocator's, unless it has some of them already.
    fn claim(&self, addresses: Range<u64>) -> bool {
        let mut ends = self.ends.lock();
        let is_new = ends.range(..addresses.end).next_back().is_none_or(|(_, &end)| end <= addresses.start);
        if is_new {
            ends.insert(addresses.start, addresses.end);
        }
        is_new
    }

    /// For callers whose own job is done whether or not the driver takes the memory now.
    fn try_release_freed(&self) {
        _ = self.release_freed();
    }

    fn out_of_memory(&self, books: &mut Books, request: Block) -> Error {
        let device_free_bytes = self.device.memory_info().map_or(0, |info| info.free_bytes);
        books.stats.out_of_memory_errors += 1;
        books.announce(MemoryAction::OutOfMemory, device_free_bytes, request);
        Error::from(OutOfMemory {
            device: self.device.ordinal(),
            request_bytes: request.bytes,
            live_bytes: books.stats.allocated_bytes.all.current,
            held_bytes: books.stats.reserved_bytes.all.current,
            largest_free_block_bytes: 0,
            limit_bytes: books.stats.limit_bytes,
            device_free_bytes,
            device_total_bytes: self.total_bytes,
            neighbours: Vec::new(),
            holders: Default::default(),
        })
    }
}

impl Allocator for PassThrough {
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        if bytes == 0 {
            return Ok(Allocation::at(0));
        }
        let route = self.state.lock().order.route(stream)?;
        if !route.is_captured {
            self.try_release_freed();
        }
        // Declared before the lock, so dropped after it.
        let source;
        let mut state = self.state.lock();
        state.pools.note_route(route);
        source = state.pools.source(route.pool);
        let block = Block { bytes, stream, pool: route.pool, state: BlockState::Allocated };
        let Stats { limit_bytes, reserved_bytes, .. } = state.books.stats;
        // Without a limit the driver decides: a pool's own allocator may have unmapped some of what is held.
        let is_limited = limit_bytes < self.total_bytes;
        let room_bytes =
            if is_limited { limit_bytes.saturating_sub(reserved_bytes.all.current) } else { u64::MAX };
        let obtained = match &source {
            _ if bytes > room_bytes.min(REQUEST_BYTES_MAX) => Err(DeviceError::OutOfMemory.into()),
            None => self.device.allocate(bytes).map_err(Error::from),
            Some(source) => {
                drop(state);
                let address = segment_from(&**source, &*self.device, bytes, stream, |new| self.claim(new));
                state = self.state.lock();
                address
            }
        };
        match obtained {
            Ok(address) => {
                self.ends.lock().insert(address, address + bytes);
                state.books.stats.device_allocations += 1;
                state.books.insert(address, block, source.clone());
                Ok(self.issuer.issue(address))
            }
            Err(Error::Device(DeviceError::OutOfMemory)) => Err(self.out_of_memory(&mut state.books, block)),
            Err(error) => Err(error),
        }
    }

    fn free(&self, allocation: Allocation) -> Result<()> {
        let address = self.issuer.redeem(allocation)?;
        self.state.lock().mark_freed(address)?;
        self.try_release_freed();
        Ok(())
    }

    fn record_stream(&self, address: u64, stream: Stream) -> Result<()> {
        self.record_peer_stream(address, self.device.ordinal(), stream)
    }

    fn empty_cache(&self) -> Result<()> {
        self.state.lock().books.observers.tell(MemoryEvent::EMPTY_CACHE);
        self.release_freed()
    }

    fn stats(&self) -> Stats {
        self.state.lock().books.stats.clone()
    }

    fn snapshot(&self) -> Snapshot {
        let segments =
            self.state.lock().books.blocks().map(|(address, block)| block.segment(address)).collect();
        Snapshot {
            device: self.device.ordinal(),
            device_bytes: self.total_bytes,
            segments,
            ..Snapshot::default()
        }
    }
}

impl Observable for PassThrough {
    fn add_observer(&self, observer: Arc<dyn Observer>) -> Result<()> {
        self.state.lock().books.observers.add(observer);
        Ok(())
    }

    fn remove_observer(&self, observer: &Arc<dyn Observer>) -> Result<()> {
        let _removed = self.state.lock().books.observers.remove(observer);
        Ok(())
    }
}

impl FrameworkAllocator for PassThrough {
    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        let address = self.issuer.redeem(allocation)?;
        // The block's own stream may be gone by now.
        let own = self.state.lock().books.block(address, BlockState::Allocated).map(|block| block.stream);
        if own != Ok(stream) {
            self.record_stream(address, stream)?;
        }
        self.free(Allocation::at(address))
    }

    fn free_from_callback(&self, allocation: Allocation) -> Result<()> {
        self.callback_frees.push(self.issuer.redeem(allocation)?);
        Ok(())
    }

    fn free_ordered(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        self.record_stream(allocation.address(), stream)?;
        self.free(allocation)
    }

    /// A free waits for every device whose streams were named.
    fn record_peer_stream(&self, address: u64, peer: usize, stream: Stream) -> Result<()> {
        if address != 0 {
            let mut state = self.state.lock();
            state.books.block(address, BlockState::Allocated)?;
            let key = state.order.peer_key(stream, peer)?;
            state.order.meet(key);
        }
        Ok(())
    }

    fn record_any_stream(&self, address: u64) -> Result<()> {
        self.state.lock().books.block(address, BlockState::Allocated).map(drop)
    }

    fn block_bytes(&self, address: u64) -> Option<u64> {
        self.state.lock().books.block(address, BlockState::Allocated).ok().map(|block| block.bytes)
    }

    fn owns(&self, address: u64) -> bool {
        self.ends.lock().range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }

    fn trust_stream(&self, stream: Stream) -> Result<()> {
        self.state.lock().order.trust(stream);
        Ok(())
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        self.state.lock().order.distrust(stream);
        Ok(())
    }

    fn follow_capture(&self, stream: Stream) {
        self.state.lock().order.follow(stream);
    }

    fn retire_stream(&self, stream: Stream) -> Result<()> {
        self.state.lock().order.retire(stream);
        Ok(())
    }

    fn wait_for_device(&self) -> Result<bool> {
        let _turn = self.turn.lock();
        let mut state = self.state.lock();
        if state.order.may_capture_anywhere() {
            return Ok(false);
        }
        let devices: Vec<_> = state.order.devices().cloned().collect();
        state.books.stats.host_waits += 1;
        drop(state);
        devices.iter().try_for_each(|device| device.synchronize())?;
        Ok(true)
    }

    fn outside_captures(&self, work: &mut dyn FnMut()) {
        let _turn = self.turn.lock();
        if !{ self.state.lock().order.may_be_capturing() } {
            work();
        }
    }

    fn reset_peaks(&self) {
        self.state.lock().books.stats.reset_peaks();
    }

    fn reset_totals(&self) {
        self.state.lock().books.stats.reset_totals();
    }

    fn set_memory_fraction(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::InvalidArgument(format!("the memory fraction {fraction} is not from 0 to 1")));
        }
        let share_bytes = (self.total_bytes as f64 * fraction).round() as u64;
        let mut state = self.state.lock();
        state.memory_fraction = fraction;
        state.books.stats.limit_bytes = share_bytes.min(state.config.memory_limit_bytes.unwrap_or(u64::MAX));
        Ok(())
    }

    /// A fraction from a call outlasts settings that leave it as it was.
    fn reconfigure(&self, config: &Config) -> Result<()> {
        let mut state = self.state.lock();
        let is_new = config.memory_fraction != state.config.memory_fraction;
        let fraction = if is_new { config.memory_fraction } else { state.memory_fraction };
        state.config = config.clone();
        state.order.configure(config);
        drop(state);
        self.set_memory_fraction(fraction)
    }

    fn retain_pool(&self, id: PoolId, memory: PoolMemory) -> Result<()> {
        self.state.lock().pools.retain(id, &memory)
    }

    fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()> {
        let _turn = self.turn.lock();
        let state = &mut *self.state.lock();
        state.pools.retain(id, &PoolMemory::Default)?;
        state.pools.begin(id, scope, &mut state.order);
        Ok(())
    }

    fn end_pool(&self, id: PoolId) -> Result<()> {
        let _scope = self.state.lock().order.end_scope(id)?;
        Ok(())
    }

    fn release_pool(&self, id: PoolId) -> Result<()> {
        let _scopes = {
            let state = &mut *self.state.lock();
            state.pools.release(id, &mut state.order)?
        };
        self.try_release_freed();
        Ok(())
    }

    fn pool_users(&self, id: PoolId) -> usize {
        self.state.lock().pools.users(id)
    }

    /// No block is ever split, and none is idle unless a graph needs it.
    fn change_pool_rules(&self, id: PoolId, _change: &dyn Fn(&mut PoolRules)) -> Result<()> {
        if self.pool_users(id) > 0 { Ok(()) } else { Err(Error::UnknownPool(id)) }
    }

    fn empty_pool(&self, _id: PoolId) -> Result<()> {
        self.release_freed()
    }

    fn allocate_at(&self, address: u64, bytes: u64) -> Result<Allocation> {
        let mut state = self.state.lock();
        let block = state.books.block(address, BlockState::Free)?;
        if bytes > block.bytes || state.kept.remove(&address).is_none() {
            return Err(Error::UnknownAddress(address));
        }
        state.books.set_state(address, BlockState::Allocated);
        Ok(self.issuer.issue(address))
    }

    fn pin(&self, _addresses: Range<u64>) -> Result<()> {
        Err(Error::Unsupported("pinning"))
    }

    fn unpin(&self, _addresses: Range<u64>) -> Result<()> {
        Err(Error::Unsupported("pinning"))
    }

    /// It has no pages, and plain segments follow the peer's context.
    fn enable_peer_access(&self, _peer: usize) -> Result<()> {
        Ok(())
    }

    fn segment_of(&self, address: u64) -> Option<Range<u64>> {
        let mut segments = self.snapshot().segments.into_iter().map(|it| it.address..it.address + it.bytes);
        segments.find(|segment| segment.contains(&address))
    }

    fn pages_of(&self, _addresses: Range<u64>) -> Vec<MappedPage> {
        Vec::new()
    }
}

impl fmt::Debug for PassThrough {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PassThrough").field("device", &self.device.ordinal()).finish_non_exhaustive()
    }
}

impl Drop for PassThrough {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        (state.kept, state.finished) = Default::default();
        state.unreleased = state.books.blocks().map(|(address, _)| address).collect();
        self.try_release_freed();
    }
}

impl State {
    fn mark_freed(&mut self, address: u64) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let pool = self.books.block(address, BlockState::Allocated)?.pool;
        if self.pools.may_be_graph(pool) && !self.pools.is_abandoned(pool, &self.order) {
            self.kept.insert(address, pool);
            self.books.set_state(address, BlockState::Free);
        } else {
            self.unreleased.push(address);
            self.books.set_state(address, BlockState::PendingFree);
        }
        Ok(())
    }

    /// Returns the pools, whose sources must not be dropped under the lock.
    fn release_abandoned_pools(&mut self) -> Vec<PrivatePool> {
        self.pools.release_destroyed_graphs(&mut self.order);
        if self.pools.unused().next().is_some() {
            self.kept.retain(|&address, &mut pool| {
                let is_abandoned = self.pools.is_abandoned(pool, &self.order);
                self.unreleased.extend(is_abandoned.then_some(address));
                !is_abandoned
            });
        }
        self.pools.remove_unused(|id| self.order.has_graph_in(id))
    }
}
