//! What the cache cannot serve. [`Turn::miss`] holds the order of a miss.

mod aside;
mod calls;
mod commit;
mod plan;
mod release;
mod turn;

pub use self::aside::empty_aside;
use self::plan::{Patience, Plan, Target};
pub use self::release::Emptied;
use self::turn::Guard;
pub use self::turn::Turn;
use super::books::{Books, Request};
use super::heap::{Class, Place, SLOT_UNIT_BYTES};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::segment_bytes;
use crate::device::{DeviceError, Stream};

/// How hard one attempt tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Effort {
    First,
    /// With what the first has learned of the room, or of the addresses.
    Second,
    /// With the whole cache given back. Only the driver's refusal counts, since its figure may be too low.
    Emptied,
    /// The last page ends with the block. Such a page cannot move, so it is the last resort.
    CutShort,
}

enum Outcome {
    Served(u64),
    TryHarder,
    Hopeless,
}

impl<'a> Turn<'a> {
    /// Serves a request of 1 to `REQUEST_BYTES_MAX` bytes that the cache could not.
    #[cold]
    pub fn miss(&mut self, request_bytes: u64, handle: Stream) -> Result<u64> {
        self.reclaim_orphans(request_bytes, handle)?;
        for effort in [Effort::First, Effort::Second, Effort::Emptied, Effort::CutShort] {
            if effort == Effort::Emptied {
                let mut books = self.books();
                let request = books.request(request_bytes, handle)?;
                if let Some(address) = books.borrow(&request) {
                    return Ok(address);
                }
                let pool = Some(request.key.pool).filter(|&pool| books.private.yields_to_itself(pool));
                self.count_retry(&mut books);
                self.empty(books, Emptied { pool, ..Emptied::SHARED })?;
            }
            match self.attempt(request_bytes, handle, effort) {
                Ok(Outcome::Served(address)) => return Ok(address),
                Ok(Outcome::TryHarder) | Err(Error::Device(DeviceError::OutOfMemory)) => {}
                Ok(Outcome::Hopeless) => break,
                Err(error) => return Err(error),
            }
        }
        Err(self.out_of_memory(request_bytes, handle))
    }

    /// The memory of streams, threads, graphs and pools that have gone comes before any new memory.
    fn reclaim_orphans(&mut self, request_bytes: u64, handle: Stream) -> Result<()> {
        let mut books = self.books();
        books.fence_abandoned_pools(false);
        if books.has_finished_orphans() {
            self.release_orphans(books)?;
            books = self.books();
        }
        let request = books.request(request_bytes, handle)?;
        Ok(books.inherit(&request)?)
    }

    fn attempt(&mut self, request_bytes: u64, handle: Stream, effort: Effort) -> Result<Outcome> {
        // 1. The cache may have it by now.
        let mut books = self.books();
        let request = books.request(request_bytes, handle)?;
        if let Some(address) = books.take_cached(&request) {
            return Ok(Outcome::Served(address));
        }

        // 2. Find the room. A block that only lacks pages which have moved needs no new figure.
        let is_growth = books.heap.best_fit(request.arena, request.bytes, request.fit).is_none();
        if (is_growth || effort > Effort::First) && !self.was_refused {
            books = self.ask_for_room(books)?;
        }
        let live_bytes = books.tally.live_bytes() + request.bytes;
        if live_bytes > books.budget.capacity_bytes() && effort <= Effort::Second {
            if effort == Effort::First && request.bytes <= books.budget.capacity_bytes() {
                // A stream callback may be about to free live blocks.
                self.count_retry(&mut books);
                return self.wait_for_all(books).map(|_| Outcome::TryHarder);
            }
            if self.is_hopeless(books, &request, live_bytes)? {
                return Ok(Outcome::Hopeless);
            }
            books = self.books();
        }
        let trusts_figure = request.key.is_expandable && effort <= Effort::Second && !self.doubts_figure;
        let room_bytes = if trusts_figure || (self.was_refused && effort <= Effort::Second) {
            books.budget.capacity_bytes()
        } else {
            books.budget.user_limit_bytes()
        };
        let mark_bytes = books.budget.wanted_mark_bytes(live_bytes).min(room_bytes);

        // 3. Pending frees are waited for where PyTorch would, and where they alone pass the mark.
        let runs_out = would_run_out(&mut books, &request, room_bytes);
        if books.order.has_pending() && (runs_out || books.tally.active_bytes() + request.bytes > mark_bytes)
        {
            if runs_out || mark_bytes == room_bytes {
                self.count_retry(&mut books);
            }
            books = self.wait_for_all(books)?;
        }

        // 4. The address is the one that PyTorch would choose. Where it would empty its cache, the same slots become
        // vacant here, but keep their pages.
        if runs_out {
            books.trim(Emptied::SHARED);
        }
        if let Some(address) = books.take_cached(&request) {
            return Ok(Outcome::Served(address));
        }
        let target = if request.key.is_expandable {
            let Some((locked, block)) = self.take_addresses(books, &request)? else {
                return Ok(Outcome::TryHarder);
            };
            books = locked;
            Target::Block { id: block, may_cut_short: effort == Effort::CutShort }
        } else if effort == Effort::CutShort {
            Target::Segment(request.bytes.next_multiple_of(SLOT_UNIT_BYTES))
        } else {
            Target::Segment(segment_bytes(request.bytes, &books.config))
        };

        // 5. Below the mark, memory is created. At it, idle memory is taken or given back: that which needs no wait
        // by the host if there is enough, and otherwise any.
        if books.held_bytes() + request.bytes > mark_bytes {
            books.order.poll_all();
        }
        let mut plan = Plan::for_request(&books, &request, target, mark_bytes, Patience::None);
        if plan.as_ref().is_none_or(|plan| plan.held_bytes > mark_bytes || plan.has_too_many_aliases) {
            let patience = books.patience(Some(&request));
            plan = Plan::for_request(&books, &request, target, mark_bytes, patience);
        }
        // Plain segments go all at once, as in PyTorch, so that the same ones are there afterwards.
        let fits = |plan: &Plan| match target {
            Target::Block { .. } => plan.held_bytes <= room_bytes.max(books.held_bytes()),
            Target::Segment(bytes) if mark_bytes == room_bytes => books.held_bytes() + bytes <= room_bytes,
            Target::Segment(_) => plan.held_bytes <= room_bytes,
        };
        let Some(plan) = plan.filter(fits) else {
            if let Target::Block { id, .. } = target {
                books.heap.put_back(id);
            }
            return Ok(Outcome::TryHarder);
        };
        if mark_bytes == room_bytes && !plan.host_waits.is_empty() {
            self.count_retry(&mut books);
        }

        // 6. Wait once if the plan must, and make its calls.
        let address = self.carry_out_for(books, &request, target, plan)?;
        self.books().budget.note_live(live_bytes);
        Ok(Outcome::Served(address))
    }

    /// Live memory and the request exceed the driver's figure. That may be too low, as where it counts the host's file
    /// cache as used, so one call confirms it. A failure then costs the program none of its cache.
    fn is_hopeless(&mut self, books: Guard<'a>, request: &Request, live_bytes: u64) -> Result<bool> {
        match books.page_unit_bytes {
            _ if live_bytes > books.budget.user_limit_bytes() => return Ok(true),
            // A pool's own source may have memory that the figure knows nothing of.
            _ if books.private.source(request.key.pool).is_some() || self.doubts_figure => {}
            None => return Ok(request.bytes > books.budget.device_bytes()),
            Some(unit_bytes) => {
                let bytes = live_bytes.saturating_sub(books.held_bytes()).max(1).next_multiple_of(unit_bytes);
                drop(books);
                self.doubts_figure = self.probe(bytes)?;
                return Ok(!self.doubts_figure);
            }
        }
        Ok(false)
    }
}

/// Whether PyTorch's expandable segments would have to empty their cache. They check a limit against the size of a
/// plain segment, whatever they map.
fn would_run_out(books: &mut Books, request: &Request, room_bytes: u64) -> bool {
    let growth_bytes = match books.heap.find_place(request.arena, request.bytes, request.fit) {
        Place::Gap { growth_bytes, .. } => growth_bytes,
        Place::Nowhere if request.key.is_expandable => {
            request.bytes.next_multiple_of(slot_bytes(books, request))
        }
        _ => return false,
    };
    let nominal_bytes = books.heap.nominal_bytes();
    nominal_bytes + growth_bytes > room_bytes
        || nominal_bytes + segment_bytes(request.bytes, &books.config) > books.budget.user_limit_bytes()
}

/// The size of the slots in a new segment.
fn slot_bytes(books: &Books, request: &Request) -> u64 {
    let bytes = match request.key.class {
        Class::Small => 1,
        _ => books.budget.slot_bytes(books.config.large_segment_bytes, books.pages.accessors()),
    };
    bytes.next_multiple_of(books.page_unit_bytes.unwrap_or(1))
}
