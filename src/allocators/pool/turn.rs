//! One thread's turn to call the driver for memory, or to wait for it: observe, plan, execute, commit.

use super::books::{Books, Request};
use super::commit;
use super::execute::{Executed, execute};
use super::heap::ArenaId;
use super::locks::Shared;
use super::moment::Moment;
use super::plan::{
    ADDRESS_BYTES_MAX, Call, PagePlan, Release, SEGMENTS_SEARCHED, Step, Tried, next_step, plan_release,
    plan_unreserve,
};
use super::private::PrivatePool;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::SegmentSource;
use crate::device::{DeviceError, DeviceResult, MemoryInfo, Stream};
use crate::support::sync::MutexGuard;

type Guard<'a> = MutexGuard<'a, Books>;

/// What a segment's address must be a multiple of.
const SEGMENT_ALIGNMENT_BYTES: u64 = 256;

pub struct Turn<'a> {
    shared: &'a Shared,
    /// Whether the whole device has been waited for. No capture can be announced before the turn ends.
    has_synchronized: bool,
    // Dropped in this order, so that their sources' destructors run with no lock held.
    _turn: MutexGuard<'a, ()>,
    forgotten_pools: Vec<PrivatePool>,
}

// Misses.
impl<'a> Turn<'a> {
    pub fn take(shared: &'a Shared) -> Self {
        Self { shared, has_synchronized: false, _turn: shared.take_turn(), forgotten_pools: Vec::new() }
    }

    /// Serves a request of 1 to `REQUEST_BYTES_MAX` bytes that the cache could not.
    #[cold]
    pub fn miss(&mut self, request_bytes: u64, handle: Stream) -> Result<u64> {
        let (mut tried, mut is_out_of_addresses) = (Tried::default(), false);
        loop {
            let mut books = self.shared.books();
            // A miss costs driver calls anyway, so this is the time to notice an unannounced capture.
            let request = books.request(request_bytes, handle, true);
            let place = books.heap.find_place(request.arena, request.bytes, request.fit);
            let outcome = match next_step(&books, &request, place, &tried) {
                Step::Fail if is_out_of_addresses => {
                    return Err(Error::Unsupported(
                        "more than 16 TiB of reserved addresses: release some private pools",
                    ));
                }
                Step::Fail => {
                    drop(books);
                    return Err(self.out_of_memory(request_bytes, handle));
                }
                Step::Reserve { bytes_min, .. }
                    if books.stats.address_space_bytes + bytes_min > ADDRESS_BYTES_MAX =>
                {
                    is_out_of_addresses = true;
                    Err(DeviceError::OutOfMemory.into())
                }
                step => {
                    is_out_of_addresses &= !matches!(step, Step::Reserve { .. });
                    self.carry_out(books, step, &request, &mut tried)
                }
            };
            match outcome {
                Ok(Some(address)) => return Ok(address),
                Ok(None) => {}
                Err(Error::Device(DeviceError::OutOfMemory)) => {
                    (tried.refusals, tried.ask_for_room) = (tried.refusals + 1, false);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the block's address if the step ends the miss.
    fn carry_out(
        &mut self,
        mut books: Guard<'a>,
        step: Step,
        request: &Request,
        tried: &mut Tried,
    ) -> Result<Option<u64>> {
        match step {
            Step::Take(free, fit) => {
                let id = books.heap.take(free, request.bytes, request.request_bytes, fit);
                let address = books.hand_out(id, None);
                books.announcer.tell();
                return Ok(Some(address));
            }
            Step::Back(plan) => return self.back(books, request, &plan, tried).map(Some),
            Step::Observe => {
                tried.observe = true;
                books.heap.review_listed(SEGMENTS_SEARCHED);
                books.add_barrier(Some(request.key.stream));
                books.order.poll_barriers();
            }
            Step::AskForRoom => {
                tried.ask_for_room = true;
                drop(books);
                self.ask_for_room()?;
            }
            Step::Grow(first) => commit::grow(&mut books, first, request.bytes),
            Step::Trim => {
                tried.trim = true;
                if !books.pending.is_empty() && !books.may_be_capturing() {
                    tried.wait = true;
                    self.wait(books)?;
                    books = self.shared.books();
                }
                commit::trim(&mut books, &Release::IDLE);
            }
            Step::Reserve { bytes, bytes_min, slot_bytes } => {
                let bytes = bytes.min(ADDRESS_BYTES_MAX - books.stats.address_space_bytes);
                drop(books);
                self.reserve(request.arena, bytes, bytes_min, slot_bytes)?;
            }
            Step::AddPlainSegment(bytes) => self.add_plain_segment(books, request, bytes)?,
            Step::ClearWindows => {
                tried.clear_windows = true;
                self.release(books, &Release::WINDOWS)?;
                self.unreserve(self.shared.books())?;
            }
            Step::Collect(what) => {
                tried.collect = true;
                if !request.key.is_expandable && would_free_memory(&books, &what) && !books.may_be_capturing()
                {
                    self.wait(books)?;
                    books = self.shared.books();
                }
                let count = self.release(books, &what)?;
                self.shared.books().ration.note_collected(count);
            }
            Step::ReleaseFinished(what) => {
                tried.release_finished = true;
                if self.release(books, &what)? > 0 {
                    (tried.refusals, tried.ask_for_room) = (0, false);
                }
            }
            Step::Wait => {
                (tried.wait, tried.refusals, tried.ask_for_room) = (true, 0, false);
                tried.clear_windows = false;
                books.stats.retries += 1;
                self.wait(books)?;
            }
            Step::ReleaseAll(what) => {
                (tried.release_all, tried.refusals, tried.ask_for_room) = (true, 0, false);
                self.release_all(books, &what)?;
            }
            Step::Probe(bytes) => {
                let bytes = bytes.max(1).next_multiple_of(books.page_unit_bytes.unwrap_or(1));
                tried.probe = true;
                tried.distrusts_figure = self.probe(books, bytes)?;
            }
            Step::Fail => {}
        }
        Ok(None)
    }

    fn back(
        &mut self,
        mut books: Guard<'a>,
        request: &Request,
        plan: &PagePlan,
        tried: &mut Tried,
    ) -> Result<u64> {
        if let Some(moment) = plan.wait {
            books.stats.stream_waits += books.order.make_wait(request.key.stream, moment)?;
        }
        let block = commit::claim_pages(&mut books, request, plan);
        let (mut books, executed) = self.execute(books, &plan.calls);
        let address = commit::commit_pages(&mut books, plan, block, &executed);
        if let Err(error) = executed.outcome {
            let sizes = plan.calls[..executed.count].iter();
            tried.granted_bytes =
                sizes.map(|call| if let Call::Create { bytes, .. } = call { *bytes } else { 0 }).sum();
            // What will not go now counts as held, and goes with the next release.
            _ = self.release(books, &Release::LEFTOVERS);
            return Err(error.into());
        }
        books.announcer.tell();
        Ok(address.expect("every call succeeded"))
    }

    /// Makes the calls with the books unlocked.
    fn execute(&self, books: Guard<'a>, calls: &[Call]) -> (Guard<'a>, Executed) {
        let peers = books.pages.peers().to_vec();
        if calls.is_empty() {
            return (books, execute(&*self.shared.device, &peers, calls));
        }
        drop(books);
        let executed = execute(&*self.shared.device, &peers, calls);
        (self.shared.books_to_commit(), executed)
    }

    fn ask_for_room(&self) -> DeviceResult<MemoryInfo> {
        let info = self.shared.device.memory_info()?;
        let books = &mut *self.shared.books_to_commit();
        books.budget.note_memory(info, books.held_bytes());
        Ok(info)
    }

    /// One call tells whether the driver has `bytes` to give.
    fn probe(&mut self, books: Guard<'a>, bytes: u64) -> Result<bool> {
        let calls = [Call::Create { bytes, is_small: false }];
        let (mut books, executed) = self.execute(books, &calls);
        commit::note_calls(&mut books, &calls, &executed);
        self.release(books, &Release::LEFTOVERS)?;
        Ok(executed.outcome.is_ok())
    }

    /// Some platforms grant less address space than others, so it asks for less and less.
    fn reserve(
        &self,
        arena: ArenaId,
        mut bytes: u64,
        bytes_min: u64,
        slot_bytes: Option<u64>,
    ) -> DeviceResult<()> {
        loop {
            bytes = (bytes - bytes % slot_bytes.unwrap_or(1)).max(bytes_min);
            match self.shared.device.reserve(bytes) {
                Ok(address) => {
                    self.shared.extents.add(address..address + bytes);
                    commit::add_reserved(
                        &mut self.shared.books_to_commit(),
                        arena,
                        address..address + bytes,
                        slot_bytes,
                    );
                    return Ok(());
                }
                Err(DeviceError::OutOfMemory) if bytes > bytes_min => bytes /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    fn add_plain_segment(&self, books: Guard<'a>, request: &Request, bytes: u64) -> Result<()> {
        let (source, handle) =
            (books.private.source(request.key.pool), books.heap.arena(request.arena).handle);
        drop(books);
        let address = match source {
            Some(source) => self.segment_from(&*source, bytes, handle)?,
            None => self.shared.device.allocate(bytes)?,
        };
        self.shared.extents.add(address..address + bytes);
        commit::add_plain_segment(
            &mut self.shared.books_to_commit(),
            request.arena,
            address..address + bytes,
        );
        Ok(())
    }

    /// Safe code can write a source, so the pool refuses the answers that it can tell to be wrong.
    fn segment_from(&self, source: &dyn SegmentSource, bytes: u64, handle: Stream) -> Result<u64> {
        let mut answer = None;
        self.shared.device.run_relaxed(&mut || answer = source.allocate(bytes, handle))?;
        let address = answer.ok_or(DeviceError::OutOfMemory)?;
        let fault = match address.checked_add(bytes) {
            None => "which runs past the last address",
            _ if address == 0 || !address.is_multiple_of(SEGMENT_ALIGNMENT_BYTES) => {
                "which is not aligned to 256 bytes"
            }
            Some(end) if self.shared.extents.overlap(address..end) => "which the allocator has already",
            Some(_) => return Ok(address),
        };
        Err(Error::InvalidArgument(format!(
            "a private pool's source gave {bytes} bytes at {address:#x}, {fault}"
        )))
    }

    pub fn out_of_memory(&self, request_bytes: u64, handle: Stream) -> Error {
        let device_free_bytes = self.shared.device.memory_info().map_or(0, |info| info.free_bytes);
        let mut books = self.shared.books();
        let figures = super::inspect::out_of_memory(&mut books, request_bytes, handle, device_free_bytes);
        books.announcer.tell();
        figures.into()
    }
}

// Waiting, and giving memory back.
impl<'a> Turn<'a> {
    /// Waits for the work queued so far, and completes the frees that were pending on it. The books are unlocked
    /// meanwhile, because the device may be running a stream callback that is freeing a block.
    fn wait(&mut self, mut books: Guard<'a>) -> DeviceResult<()> {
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
            books.budget.start_stage(books.held_bytes(), books.heap.nominal_bytes());
        }
        Ok(())
    }

    fn release_all(&mut self, mut books: Guard<'a>, what: &Release) -> DeviceResult<()> {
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
    fn release(&self, mut books: Guard<'a>, what: &Release) -> DeviceResult<usize> {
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
        Ok(plan.count.max(plan.pages.len()))
    }

    fn unreserve(&self, books: Guard<'a>) -> DeviceResult<()> {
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
