//! The pool's calls: which locks each takes, and for how long.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::books::Books;
use super::locks::Shared;
use super::miss::{Emptied, Turn, empty_aside};
use super::{inspect, invariants, pins};
use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    Allocation, Allocator, FrameworkAllocator, HomeFree, Issuer, MappedPage, Observable, Observer, Observers,
    PoolId, PoolMemory, PoolRules, PoolScope, REQUEST_BYTES_MAX, Snapshot, Stats,
};
use crate::device::{CudaDevice, Device, SimDevice, Stream};
use crate::support::sync::MutexGuard;

/// The caching allocator of one device. See [`Allocator`] and [`FrameworkAllocator`] for its methods.
///
/// A warm allocation or free on a block's own stream takes one lock and makes no heap allocation. On the legacy stream
/// and on [trusted](FrameworkAllocator::trust_stream) ones it makes no driver call; on others an allocation makes two.
/// Dropping the pool gives back all its memory, live blocks included.
pub struct Pool {
    shared: Arc<Shared>,
    issuer: Issuer,
}

impl Pool {
    /// A pool on the primary context of a GPU. Most programs want the process-wide one: see [`crate::global`].
    pub fn cuda(ordinal: usize, config: Config) -> Result<Self> {
        config.warn_of_tools();
        Self::new(Arc::new(CudaDevice::open(ordinal)?), config)
    }

    /// A pool on a simulated device.
    pub fn simulated(device: &SimDevice, config: Config) -> Result<Self> {
        config.warn_of_tools();
        Self::new(Arc::new(device.clone()), config)
    }

    /// A pool on any device.
    pub fn new(device: Arc<dyn Device>, config: Config) -> Result<Self> {
        Ok(Self { shared: Shared::new(device, config)?, issuer: Issuer::default() })
    }

    /// Checks the books against themselves, and says what is wrong. It is slow, and meant for tests.
    pub fn check_invariants(&self) -> Result<(), String> {
        let _turn = self.shared.take_turn();
        invariants::check(&mut self.shared.books())
    }

    #[inline(never)]
    fn allocate_slowly(&self, mut books: MutexGuard<'_, Books>, bytes: u64, stream: Stream) -> Result<u64> {
        let cached = match bytes {
            0 => Ok(Some(0)),
            1..=REQUEST_BYTES_MAX => books.allocate_cached(bytes, stream),
            _ => Ok(None),
        };
        books.announcer.tell();
        drop(books);
        match cached? {
            Some(address) => Ok(address),
            None if bytes <= REQUEST_BYTES_MAX => Turn::run(&self.shared, |turn| turn.miss(bytes, stream)),
            None => Err(Turn::run(&self.shared, |turn| turn.out_of_memory(bytes, stream))),
        }
    }

    /// What `change` returns is dropped with the lock let go, since an observer's destructor is foreign code.
    fn change_observers<T>(&self, change: impl FnOnce(&mut Observers) -> T) -> Result<()> {
        let _let_go = {
            let mut books = self.shared.books();
            books.clear_shortcuts();
            books.announcer.change_observers(change)
        };
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        Turn::run(&self.shared, Turn::release_for_good);
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("device", &self.shared.device.ordinal()).finish_non_exhaustive()
    }
}

impl Allocator for Pool {
    #[inline]
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        let mut books = self.shared.books();
        match books.allocate_warm(bytes, stream) {
            Some(address) => Ok(self.issuer.issue(address)),
            None => self.allocate_slowly(books, bytes, stream).map(|address| self.issuer.issue(address)),
        }
    }

    #[inline]
    fn free(&self, allocation: Allocation) -> Result<()> {
        let address = self.issuer.redeem(allocation)?;
        self.shared.free(address, None, |books| books.free(address, None))
    }

    fn record_stream(&self, address: u64, stream: Stream) -> Result<()> {
        self.record_peer_stream(address, self.shared.device.ordinal(), stream)
    }

    fn empty_cache(&self) -> Result<()> {
        self.shrink_to(0)
    }

    fn stats(&self) -> Stats {
        inspect::stats(&mut self.shared.books())
    }

    fn snapshot(&self) -> Snapshot {
        let mut books = self.shared.books();
        // A miss lets go of the books before it tells of its block, and a recorder pairs this with what it has heard.
        books.announcer.tell();
        inspect::snapshot(&books)
    }
}

impl Observable for Pool {
    fn add_observer(&self, observer: Arc<dyn Observer>) -> Result<()> {
        self.change_observers(|observers| observers.add(observer))
    }

    fn remove_observer(&self, observer: &Arc<dyn Observer>) -> Result<()> {
        self.change_observers(|observers| observers.remove(observer))
    }
}

impl FrameworkAllocator for Pool {
    #[inline]
    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        let address = self.issuer.redeem(allocation)?;
        self.shared.free(address, Some(stream), |books| books.free(address, Some(stream)))
    }

    fn free_ordered(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        let address = self.issuer.redeem(allocation)?;
        self.shared.free(address, Some(stream), |books| books.free_ordered(address, stream))
    }

    fn free_at_home(&self, free: HomeFree<'_>) -> bool {
        self.shared.books_for_free().is_some_and(|mut books| books.free_at_home(free, true))
    }

    fn free_from_callback(&self, allocation: Allocation) -> Result<()> {
        self.issuer.redeem(allocation).map(|address| self.shared.queue_free(address, None))
    }

    fn record_peer_stream(&self, address: u64, peer: usize, stream: Stream) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let mut books = self.shared.books();
        let key = books.order.peer_key(stream, peer)?;
        books.record_stream(address, Some(key))
    }

    fn record_any_stream(&self, address: u64) -> Result<()> {
        self.shared.books().record_stream(address, None)
    }

    fn trust_stream(&self, stream: Stream) -> Result<()> {
        let mut books = self.shared.books();
        if books.order.trust(stream) {
            books.clear_shortcuts();
        }
        Ok(())
    }

    fn retire_stream(&self, stream: Stream) -> Result<()> {
        let mut books = self.shared.books();
        books.order.retire(stream);
        books.clear_shortcuts();
        Ok(())
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        let mut books = self.shared.books();
        if books.order.distrust(stream) {
            books.clear_shortcuts();
        }
        Ok(())
    }

    fn shrink_to(&self, kept_bytes: u64) -> Result<()> {
        Turn::run(&self.shared, |turn| {
            let mut books = turn.books();
            books.begin_emptying();
            turn.empty(books, Emptied { kept_bytes, ..Emptied::SHARED })
        })
    }

    fn shrink_aside(&self, kept_bytes: u64) -> Result<()> {
        Turn::run(&self.shared, |turn| turn.books().begin_emptying());
        empty_aside(&self.shared, Emptied { kept_bytes, ..Emptied::SHARED })
    }

    fn follow_capture(&self, stream: Stream) {
        self.shared.books().order.follow(stream);
    }

    fn wait_for_device(&self) -> Result<bool> {
        Ok(Turn::run(&self.shared, |turn| turn.wait_for_device())?)
    }

    fn outside_captures(&self, work: &mut dyn FnMut()) {
        let _turn = self.shared.take_turn();
        if !{ self.shared.books().order.may_be_capturing() } {
            work();
        }
    }

    fn empty_pool(&self, id: PoolId) -> Result<()> {
        Turn::run(&self.shared, |turn| {
            turn.empty(turn.books(), Emptied { is_shared: false, pool: Some(id), kept_bytes: 0 })
        })
    }

    fn reset_peaks(&self) {
        let mut books = self.shared.books();
        books.tally.reset_peaks();
        inspect::reset(&mut books, Stats::reset_peaks);
    }

    fn reset_totals(&self) {
        let mut books = self.shared.books();
        books.tally.reset_totals();
        inspect::reset(&mut books, Stats::reset_totals);
    }

    fn set_memory_fraction(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::InvalidArgument(format!(
                "the memory fraction must be from 0 to 1, not {fraction}"
            )));
        }
        self.shared.books().budget.set_fraction(fraction);
        Ok(())
    }

    fn reconfigure(&self, config: &Config) -> Result<()> {
        self.shared.books().configure(config.clone());
        Ok(())
    }

    fn retain_pool(&self, id: PoolId, memory: PoolMemory) -> Result<()> {
        if let PoolMemory::Custom(source) = &memory {
            // With the turn, no peer can be added between this list and the pool's creation.
            let _turn = self.shared.take_turn();
            let peers = self.shared.books().pages.peers().to_vec();
            peers.into_iter().try_for_each(|peer| source.add_peer(peer))?;
            return self.shared.books().private.retain(id, &memory);
        }
        self.shared.books().private.retain(id, &memory)
    }

    fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()> {
        // A capture may follow at once, so any wait for the whole device must be over first.
        let _turn = self.shared.take_turn();
        let books = &mut *self.shared.books();
        books.private.retain(id, &PoolMemory::Default)?;
        books.private.begin(id, scope, &mut books.order);
        books.clear_shortcuts();
        Ok(())
    }

    fn end_pool(&self, id: PoolId) -> Result<()> {
        let ended = self.shared.books().order.end_scope(id);
        ended.map(drop)
    }

    fn release_pool(&self, id: PoolId) -> Result<()> {
        let ended = {
            let books = &mut *self.shared.books();
            books.private.release(id, &mut books.order)
        };
        ended.map(drop)
    }

    fn pool_users(&self, id: PoolId) -> usize {
        self.shared.books().private.users(id)
    }

    fn change_pool_rules(&self, id: PoolId, change: &dyn Fn(&mut PoolRules)) -> Result<()> {
        let mut books = self.shared.books();
        let mut rules = books.private.rules(id);
        change(&mut rules);
        books.private.set_rules(id, rules)
    }

    fn allocate_at(&self, address: u64, bytes: u64) -> Result<Allocation> {
        let mut books = self.shared.books();
        let outcome = books.allocate_at(address, bytes);
        books.announcer.tell();
        outcome.map(|()| self.issuer.issue(address))
    }

    fn pin(&self, addresses: Range<u64>) -> Result<()> {
        pins::change_pins(&mut self.shared.books(), addresses, 1)
    }

    fn unpin(&self, addresses: Range<u64>) -> Result<()> {
        pins::change_pins(&mut self.shared.books(), addresses, -1)
    }

    fn enable_peer_access(&self, peer: usize) -> Result<()> {
        Ok(Turn::run(&self.shared, |turn| turn.add_peer(peer))?)
    }

    fn owns(&self, address: u64) -> bool {
        self.shared.extents.overlap(address..address.saturating_add(1))
    }

    fn block_bytes(&self, address: u64) -> Option<u64> {
        let books = self.shared.books();
        books.heap.find_live(address).map(|id| books.heap.blocks()[id].bytes)
    }

    fn segment_of(&self, address: u64) -> Option<Range<u64>> {
        inspect::segment_of(&self.shared.books(), address)
    }

    fn pages_of(&self, addresses: Range<u64>) -> Vec<MappedPage> {
        inspect::pages_of(&self.shared.books(), addresses)
    }
}
