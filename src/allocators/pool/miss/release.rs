//! Emptying the cache, and the other work of a turn that serves no request.

use rustc_hash::FxHashSet;

use super::plan::{Patience, Plan};
use super::turn::{Guard, Turn};
use crate::allocators::error::Result;
use crate::allocators::interface::{MemoryEvent, PoolId};
use crate::allocators::pool::books::Books;
use crate::allocators::pool::heap::{Arena, BlockId};
use crate::device::DeviceResult;

/// Whose idle memory goes back.
#[derive(Clone, Copy, Debug)]
pub struct Emptied {
    /// The general pool's, and that of the private pools which have neither a user nor a graph.
    pub is_shared: bool,
    /// This private pool's, unless a graph may still use it.
    pub pool: Option<PoolId>,
    /// Nothing more goes once this little is held.
    pub kept_bytes: u64,
}

impl Emptied {
    pub const SHARED: Self = Self { is_shared: true, pool: None, kept_bytes: 0 };
    /// Only those private pools'.
    const ABANDONED: Self = Self { is_shared: false, ..Self::SHARED };

    pub(super) fn covers(self, books: &Books, arena: &Arena) -> bool {
        let is_abandoned = |pool| books.private.is_abandoned(pool, &books.order);
        match arena.key.pool {
            PoolId::GENERAL => self.is_shared,
            pool if self.pool == Some(pool) => is_abandoned(pool) || !books.private.may_be_graph(pool),
            pool => (self.is_shared || self.pool.is_none()) && is_abandoned(pool),
        }
    }
}

impl Books {
    pub fn begin_emptying(&mut self) {
        self.announcer.note(MemoryEvent::EMPTY_CACHE);
        self.budget.forget_peak();
        self.set_has_addresses(true);
    }

    /// Makes the idle slots vacant. Their pages stay.
    pub(super) fn trim(&mut self, what: Emptied) {
        let arenas =
            self.heap.arenas().filter(|(_, arena)| arena.key.is_expandable && what.covers(self, arena));
        arenas.map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.heap.trim(id));
    }
}

impl<'a> Turn<'a> {
    /// Gives back the idle memory that `what` covers, after a wait if there is any.
    pub fn empty(&mut self, mut books: Guard<'a>, what: Emptied) -> Result<()> {
        books.release_destroyed_graphs();
        books.complete_finished_frees();
        if what.is_shared && books.order.has_pending() {
            books = self.wait_for_all(books)?;
        }
        books.order.poll_all();
        let patience = books.patience(None);
        Ok(self.give_back(books, what, patience)?)
    }

    pub(super) fn release_orphans(&mut self, books: Guard<'a>) -> DeviceResult<()> {
        self.give_back(books, Emptied::ABANDONED, Patience::None)
    }

    pub(super) fn give_back(
        &mut self,
        mut books: Guard<'a>,
        what: Emptied,
        patience: Patience,
    ) -> DeviceResult<()> {
        books.trim(what);
        let plan = Plan::for_emptying(&books, what, patience);
        let (mut books, outcome) = self.release(books, &plan);
        outcome?;

        let bare = books
            .heap
            .segments()
            .filter(|(_, it)| books.pages.mappings_in(it.addresses.clone()).next().is_none());
        let vacant: Vec<BlockId> = bare.filter_map(|(id, _)| books.heap.vacant_whole(id)).collect();
        for id in vacant {
            // Only a miss puts vacant addresses to use, so the segment stays empty while the books are unlocked.
            let addresses = books.heap.blocks()[id].range();
            drop(books);
            self.shared.extents.remove(addresses.start);
            let outcome = self.shared.device.unreserve(addresses.start, addresses.end - addresses.start);
            outcome.inspect_err(|_| self.shared.extents.add(addresses.clone()))?;
            books = self.books();
            books.stats.address_space_bytes -= addresses.end - addresses.start;
            books.heap.remove_segment(id);
        }

        let books = &mut *books;
        books.forget_empty_arenas(|_, _| true);
        let of_arenas = books.heap.arenas().map(|(_, arena)| arena.key.pool);
        let used: FxHashSet<PoolId> =
            of_arenas.chain(books.leaving.iter().map(|segment| segment.pool)).collect();
        self.forgotten_pools.append(&mut books.private.remove_unused(|id| used.contains(&id)));
        Ok(())
    }

    /// Lets a peer reach all present and future pages.
    pub fn add_peer(&self, peer: usize) -> DeviceResult<()> {
        let books = self.books();
        if books.pages.peers().contains(&peer) || peer == self.shared.device.ordinal() {
            return Ok(());
        }
        let mappings: Vec<_> =
            books.pages.mappings_in(0..u64::MAX).filter(|(_, it)| it.is_accessible).collect();
        let sources = books.private.sources();
        drop(books);
        mappings
            .iter()
            .try_for_each(|(address, it)| self.shared.device.grant_access(*address, it.bytes, peer))?;
        sources.iter().try_for_each(|source| source.add_peer(peer))?;
        self.books().pages.add_peer(peer);
        Ok(())
    }

    /// Gives back everything, live blocks included. It leaks instead if the device cannot be waited for.
    pub fn release_for_good(&mut self) {
        // Observers are not told.
        self.books().announcer = Default::default();
        if self.wait_for_device() != Ok(true) {
            return;
        }
        let (books, device) = (self.books(), &*self.shared.device);
        // There is nobody left to report a failure to.
        for (_, page) in books.pages.iter() {
            page.mapped_at.iter().for_each(|&address| _ = device.unmap(address, page.bytes));
            _ = device.release_page(page.handle);
        }
        let segments = || books.heap.segments().map(|(_, segment)| segment);
        let reserved = segments().filter(|segment| segment.slots.is_some());
        reserved.for_each(|segment| _ = device.unreserve(segment.addresses.start, segment.bytes()));
        let plain = segments().filter(|segment| segment.slots.is_none());
        let plain = plain.map(|segment| (&segment.addresses, books.heap.arena(segment.arena).key.pool));
        for (addresses, pool) in
            plain.chain(books.leaving.iter().map(|segment| (&segment.addresses, segment.pool)))
        {
            match books.private.source(pool) {
                Some(source) => source.free(addresses.start, addresses.end - addresses.start),
                None => _ = device.free(addresses.start),
            }
        }
    }
}
