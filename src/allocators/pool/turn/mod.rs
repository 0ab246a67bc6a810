//! One thread's turn to call the driver for memory, or to wait for it: observe, plan, execute, commit.

mod release;

use super::books::{Books, Request};
use super::commit;
use super::execute::{Executed, execute};
use super::heap::ArenaId;
use super::locks::Shared;
use super::order::StreamId;
use super::plan::{ADDRESS_BYTES_MAX, Call, PagePlan, Release, SEGMENTS_SEARCHED, Step, Tried, next_step};
use super::private::PrivatePool;
use crate::allocators::error::{Error, Result};
use crate::allocators::source::segment_from;
use crate::device::{DeviceError, DeviceResult, MemoryInfo, Stream};
use crate::support::sync::MutexGuard;

type Guard<'a> = MutexGuard<'a, Books>;

pub struct Turn<'a> {
    shared: &'a Shared,
    /// Whether the whole device has been waited for. No capture can be announced before the turn ends.
    has_synchronized: bool,
    // Dropped in this order, so that their sources' destructors run with no lock held.
    _turn: MutexGuard<'a, ()>,
    forgotten_pools: Vec<PrivatePool>,
}

impl<'a> Turn<'a> {
    pub fn take(shared: &'a Shared) -> Self {
        Self { shared, has_synchronized: false, _turn: shared.take_turn(), forgotten_pools: Vec::new() }
    }

    /// Serves a request of 1 to `REQUEST_BYTES_MAX` bytes that the cache could not.
    #[cold]
    pub fn miss(&mut self, request_bytes: u64, handle: Stream) -> Result<u64> {
        let mut books = self.shared.books();
        let key = books.order.key(handle);
        let stream = books.resolve(key);
        // Another call may retire a checked stream meanwhile. No new stream must then take over its id.
        books.order.change_recorded_blocks(stream, 1);
        drop(books);
        let outcome = self.serve(request_bytes, stream, handle);
        self.shared.books_to_commit().order.change_recorded_blocks(stream, -1);
        outcome
    }

    fn serve(&mut self, request_bytes: u64, stream: StreamId, handle: Stream) -> Result<u64> {
        let (mut tried, mut is_out_of_addresses) = (Tried::default(), false);
        loop {
            let mut books = self.shared.books();
            // A miss costs driver calls anyway, so this is the time to notice an unannounced capture.
            let request = books.request(request_bytes, stream, true);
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
                self.collect(books, &what, request.key.is_expandable)?;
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
                // What was freed during the wait, as by a stream callback, is not covered by it.
                if self.has_synchronized && books.order.has_frees_since_wait() {
                    self.wait(books)?;
                    books = self.shared.books();
                }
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
            Some(source) => {
                let is_new = |addresses| !self.shared.extents.overlap(addresses);
                segment_from(&*source, &*self.shared.device, bytes, handle, is_new)?
            }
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

    pub fn out_of_memory(&self, request_bytes: u64, handle: Stream) -> Error {
        let device_free_bytes = self.shared.device.memory_info().map_or(0, |info| info.free_bytes);
        let mut books = self.shared.books();
        let figures = super::inspect::out_of_memory(&mut books, request_bytes, handle, device_free_bytes);
        books.announcer.tell();
        figures.into()
    }
}
