//! Waiting for the device, and giving memory back.

use super::{Guard, Turn};
use crate::allocators::pool::books::Books;
use crate::allocators::pool::commit;
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::plan::{Call, Release, plan_release, plan_unreserve};
use crate::device::DeviceResult;

impl<'a> Turn<'a> {
    /// Waits for the work queued so far, and completes the frees that were pending on it. The books are unlocked
    /// meanwhile, because the device may be running a stream callback that is freeing a block.
    pub(super) fn wait(&mut self, mut books: Guard<'a>) -> DeviceResult<()> {
        books.stats.host_waits += 1;
        let may_be_capturing = books.may_be_capturing();
        let wait = books.order.begin_wait(may_be_capturing);
        drop(books);
        let outcome = if wait.is_device_wide { self.shared.device.synchronize() } else { Ok(()) };
        let outcome = outcome.and_then(|()| {
            wait.events.iter().try_for_each(|(device, event)| device.synchronize_event(*event))
        });
        self.has_synchronized = wait.is_device_wide && outcome.is_ok();
        let mut books = self.shared.books_to_commit();
        books.order.end_wait(wait, outcome.is_ok());
        books.complete_finished_frees();
        books.announcer.tell();
        outcome
    }

    /// Gives back the idle memory that `what` covers, after a wait if there is any.
    pub fn empty(&mut self, what: &Release) -> DeviceResult<()> {
        let mut books = self.shared.books();
        books.complete_finished_frees();
        if (what.shared && !books.pending.is_empty()) || would_free_memory(&books, what) {
            self.wait(books)?;
            books = self.shared.books();
        }
        self.release_all(books, what)?;
        if what.shared {
            let books = &mut *self.shared.books();
            books.budget.start_stage(
                books.tally.active_bytes(),
                books.held_bytes(),
                books.heap.nominal_bytes(),
            );
        }
        Ok(())
    }

    /// `garbage_collection_threshold`. Pages go if they have finished already, and plain segments after a wait.
    pub(super) fn collect(
        &mut self,
        mut books: Guard<'a>,
        what: &Release,
        is_for_pages: bool,
    ) -> DeviceResult<()> {
        if !is_for_pages && would_free_memory(&books, what) && !books.may_be_capturing() {
            self.wait(books)?;
            books = self.shared.books();
        }
        let count = self.release(books, what)?;
        self.shared.books().ration.note_collected(count);
        Ok(())
    }

    pub(super) fn release_all(&mut self, mut books: Guard<'a>, what: &Release) -> DeviceResult<()> {
        commit::trim(&mut books, what);
        self.release(books, what)?;
        let mut books = self.shared.books();
        commit::claim_empty_segments(&mut books);
        self.unreserve(books)?;
        let books = &mut *self.shared.books();
        self.forgotten_pools.append(&mut commit::forget_unused(books));
        books.budget.note_released(books.held_bytes(), books.heap.nominal_bytes());
        Ok(())
    }

    /// Returns how many pages and segments went.
    pub(super) fn release(&self, mut books: Guard<'a>, what: &Release) -> DeviceResult<usize> {
        let plan = plan_release(
            &books,
            what,
            (books.order.finished(), books.order.synchronized()),
            self.has_synchronized,
        );
        commit::claim_release(&mut books, &plan);
        // Whoever has registered the memory must hear before it goes. If an observer panics, it goes next time.
        books.announcer.tell();
        let (mut books, executed) = self.execute(books, &plan.calls);
        commit::note_calls(&mut books, &plan.calls, &executed);
        executed.outcome?;
        while let Some(segment) = books.leaving.pop_if(|_| self.has_synchronized) {
            let (source, addresses) = (books.private.source(segment.pool), segment.addresses.clone());
            drop(books);
            self.shared.extents.remove(addresses.start);
            let outcome = match source {
                Some(source) => self
                    .shared
                    .device
                    .run_relaxed(&mut || source.free(addresses.start, addresses.end - addresses.start)),
                None => self.shared.device.free(addresses.start),
            };
            books = self.shared.books_to_commit();
            outcome.inspect_err(|_| books.leaving.push(segment.clone()))?;
            commit::note_segment_freed(&mut books, &segment);
        }
        Ok(plan.pages.len() + plan.segments.len())
    }

    pub(super) fn unreserve(&self, books: Guard<'a>) -> DeviceResult<()> {
        let calls = plan_unreserve(&books);
        let ranges =
            || calls.iter().filter_map(|call| if let Call::Unreserve(at) = call { Some(at) } else { None });
        ranges().for_each(|addresses| self.shared.extents.remove(addresses.start));
        let (mut books, executed) = self.execute(books, &calls);
        ranges().skip(executed.count).for_each(|addresses| self.shared.extents.add(addresses.clone()));
        commit::note_calls(&mut books, &calls, &executed);
        executed.outcome
    }

    /// Lets a peer reach all present and future pages.
    pub fn add_peer(&self, peer: usize) -> DeviceResult<()> {
        let books = self.shared.books();
        if books.pages.peers().contains(&peer) || peer == self.shared.device.ordinal() {
            return Ok(());
        }
        let mappings: Vec<_> =
            books.pages.mappings_in(0..u64::MAX).filter(|(_, it)| it.is_accessible).collect();
        let sources = books.private.sources();
        drop(books);
        mappings.iter().try_for_each(|(address, mapping)| {
            self.shared.device.grant_access(*address, mapping.bytes, peer)
        })?;
        sources.iter().try_for_each(|source| source.add_peer(peer))?;
        let books = &mut *self.shared.books_to_commit();
        books.pages.add_peer(peer);
        books.configure(books.config.clone());
        Ok(())
    }

    /// Gives back everything, live blocks included. It leaks instead if the device cannot be waited for.
    pub fn release_for_good(&mut self) {
        let mut books = self.shared.books_to_commit();
        // An observer that panicked would leak everything.
        books.announcer = Default::default();
        // Live blocks count as freed now, so that a peer's streams are fenced for them too.
        books.order.advance();
        if books.may_be_capturing() || self.wait(books).is_err() {
            return;
        }
        let (books, device) = (self.shared.books_to_commit(), &*self.shared.device);
        // There is nobody left to report a failure to.
        for (_, page) in books.pages.iter() {
            page.mapped_at.iter().for_each(|&address| _ = device.unmap(address, page.bytes));
            _ = device.release_page(page.handle);
        }
        let segments = || books.heap.segments().map(|(_, segment)| segment);
        let reserved =
            segments().filter(|segment| segment.slots.is_some()).map(|segment| segment.addresses.clone());
        reserved.chain(books.windows.iter()).for_each(|at| _ = device.unreserve(at.start, at.end - at.start));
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

/// Whether a wait for the device would let `what` give any memory back.
fn would_free_memory(books: &Books, what: &Release) -> bool {
    !books.leaving.is_empty()
        || plan_release(books, what, (Moment::MAX - 1, Moment::MAX), true).frees_memory()
}
