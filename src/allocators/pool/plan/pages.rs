//! Which page goes behind each slot of a block that lacks some.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::calls::{Call, PageRef};
use crate::allocators::interface::PoolId;
use crate::allocators::pool::books::{Books, Request};
use crate::allocators::pool::budget::{Allowance, Need};
use crate::allocators::pool::heap::{Backing, BlockId, SegmentId, Slots};
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::order::Clearance;
use crate::allocators::pool::pages::PageId;

/// A miss that could create pages looks for idle ones in this many other segments, and this many spare slots.
pub const SEGMENTS_SEARCHED: usize = 16;
const SLOTS_SEARCHED: usize = 512;
/// The driver limits mappings. With this many windows still in use, the host waits for the device to catch up.
const WINDOWS_MAX: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The page's home is there already.
    Kept(PageId),
    /// An idle page, from this home.
    Moved(PageId, u64),
    New,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PagePlan {
    pub block: BlockId,
    /// The homes under the block that were not ready, by address.
    pub pages: Vec<(Range<u64>, Source)>,
    /// The block's stream has to wait for the others' work up to this moment.
    pub wait: Option<Moment>,
    /// Where the program is to see the block, if that is in a window.
    pub window_address: Option<u64>,
    pub calls: Vec<Call>,
}

/// How much may be created.
#[derive(Clone, Copy)]
pub struct Room {
    pub bytes: u64,
    /// Whether waiting would make no more.
    pub is_final: bool,
    /// Whether the last page may end with the block. Such a page cannot move, so it is a last resort.
    pub may_cut_short: bool,
}

pub enum Outcome {
    Plan(PagePlan),
    /// It needs a window of this size.
    Window(u64),
    /// An alias that may still be in use is in the way.
    Wait,
    NoRoom,
}

/// The first `request.bytes` of a free block.
struct Target<'a> {
    books: &'a Books,
    request: &'a Request,
    segment_id: SegmentId,
    slots: &'a Slots,
    addresses: Range<u64>,
    under: Range<usize>,
}

/// An idle page that could move.
#[derive(Clone, Copy)]
struct Donor {
    page: PageId,
    home: u64,
    last_free: Moment,
    is_same_stream: bool,
    /// PyTorch would have released it, so taking it brings no miss that PyTorch would not have.
    is_vacant: bool,
    /// It serves two slots in turn already, so a third would often find it busy.
    has_alias: bool,
}

/// Creates pages up to the budget, and takes idle ones beyond it, or beyond the room that there is.
pub fn plan_pages(books: &Books, request: &Request, block: BlockId, room: Room) -> Outcome {
    let free = &books.heap.blocks()[block];
    let (segment, addresses) = (books.heap.segment(free.segment), free.address..free.address + request.bytes);
    let (slots, under) = (segment.slots(), segment.slots().under(addresses.clone()));
    let target = Target { books, request, segment_id: free.segment, slots, addresses, under };

    let lacking = target.lacking(room.may_cut_short);
    let need = Need {
        active_bytes: books.tally.active_bytes(),
        held_bytes: books.held_bytes(),
        nominal_bytes: books.heap.nominal_bytes(),
        block_bytes: request.bytes,
        mean_block_bytes: books.tally.mean_large_bytes().unwrap_or(request.bytes),
        missing_bytes: new_bytes(&lacking),
        slot_bytes: slots.slot_bytes(),
        is_contested: lacking
            .iter()
            .any(|(home, source)| *source == Source::New && books.pages.mapping(home.start).is_some()),
    };
    // An alias goes only once its work is seen to finish, so without barriers a move could never be undone.
    let spare_calls =
        if books.order.has_barriers() { books.ration.spare_calls(books.order.now()) } else { 0.0 };
    let allowance = books.budget.allowance(need, spare_calls);
    let is_over_budget = need.missing_bytes > allowance.create_bytes;
    // Only a budget that the user has set is worth one stream's wait for another.
    let clearance = if allowance.insists && is_over_budget && books.config.cross_stream_waits {
        books.order.clearance_with_wait(request.key.stream)
    } else {
        books.order.clearance(request.key.stream)
    };

    let create_bytes = allowance.create_bytes.min(room.bytes);
    let last_resort = room.is_final.then_some(Allowance::insisting(create_bytes));
    let mut attempts = [Allowance { create_bytes, ..allowance }].into_iter().chain(last_resort);
    let fitting = attempts.find_map(|allowance| {
        let (pages, last_use) =
            target.fill(lacking.clone(), allowance, clearance, need.missing_bytes > room.bytes);
        (new_bytes(&pages) <= room.bytes).then_some((pages, last_use))
    });
    let Some((pages, last_use)) = fitting else { return Outcome::NoRoom };
    let wait = Some(last_use).filter(|&moment| moment > clearance.usable);
    // A loop may need the same window again and again, where one wait clears every alias.
    let is_too_dear = |window_bytes: u64| {
        let is_affordable =
            allowance.insists || books.ration.can_afford_window(window_bytes / need.slot_bytes);
        !is_affordable || books.windows.len() >= WINDOWS_MAX
    };
    match target.calls(&pages, clearance.finished) {
        Ok((calls, window_address)) => Outcome::Plan(PagePlan { block, pages, wait, window_address, calls }),
        Err(window_bytes) if !room.is_final && is_too_dear(window_bytes) => Outcome::Wait,
        Err(window_bytes) => Outcome::Window(window_bytes),
    }
}

fn bytes_of(addresses: &Range<u64>) -> u64 {
    addresses.end - addresses.start
}

fn new_bytes(pages: &[(Range<u64>, Source)]) -> u64 {
    pages.iter().filter(|(_, source)| *source == Source::New).map(|(home, _)| bytes_of(home)).sum()
}

impl<'a> Target<'a> {
    /// What is behind the slots that are not ready, and new pages for the rest of them.
    fn lacking(&self, may_cut_short: bool) -> Vec<(Range<u64>, Source)> {
        let mut pages: Vec<(Range<u64>, Source)> = Vec::new();
        for slot in self.under.clone().filter(|&slot| self.slots.backing(slot) != Backing::Ready) {
            let mut rest = self.slots.address_of(slot)..self.slots.address_of(slot + 1);
            if self.slots.backing(slot) == Backing::Incomplete {
                for (home, page) in self.books.pages.homes_in(rest.clone()) {
                    rest.start = home + self.books.pages[page].bytes;
                    if pages.last().is_none_or(|(last, _)| last.start != home) {
                        pages.push((home..rest.start, Source::Kept(page)));
                    }
                }
            }
            if let Some(unit_bytes) = self.books.page_unit_bytes.filter(|_| may_cut_short) {
                rest.end = rest.end.min(self.addresses.end.next_multiple_of(unit_bytes));
            }
            if rest.start < rest.end.min(self.addresses.end) {
                pages.push((rest, Source::New));
            }
        }
        pages
    }

    /// Replaces new pages by idle ones, and returns the last free among those of other streams.
    fn fill(
        &self,
        mut pages: Vec<(Range<u64>, Source)>,
        allowance: Allowance,
        clearance: Clearance,
        is_short_of_room: bool,
    ) -> (Vec<(Range<u64>, Source)>, Moment) {
        let (mut taken, mut last_use) = (FxHashSet::default(), clearance.usable);
        if !self.books.config.move_pages {
            return (pages, last_use);
        }
        // A graph is replayed on any stream, so the order of this one means nothing in a private pool.
        let is_general = self.request.key.pool == PoolId::GENERAL;
        let is_clear = |donor: &Donor, is_early: bool| {
            let is_ordered = donor.is_same_stream || donor.last_free <= clearance.usable_after_wait;
            donor.last_free <= clearance.finished || (is_early && is_general && is_ordered)
        };
        let mut take = |source: &mut Source, donor: Donor| {
            let is_free = taken.insert(donor.page);
            if is_free {
                *source = Source::Moved(donor.page, donor.home);
                last_use = if donor.is_same_stream { last_use } else { last_use.max(donor.last_free) };
            }
            is_free
        };
        let is_open = |(home, source): &(Range<u64>, Source)| {
            *source == Source::New && bytes_of(home) == self.slots.slot_bytes()
        };

        for (home, source) in pages.iter_mut().filter(|page| is_open(page)) {
            // A page that returns to a slot which still maps it costs no call.
            if let Some(donor) = self.aliased_at(home.start).filter(|donor| is_clear(donor, true)) {
                take(source, donor);
            }
        }

        let wanted = new_bytes(&pages)
            .saturating_sub(allowance.create_bytes)
            .div_ceil(self.slots.slot_bytes()) as usize;
        let open = pages.iter_mut().rev().filter(|page| is_open(page)).take(wanted);
        // A miss that could create pages instead gives up the search early.
        let is_thorough = is_short_of_room || allowance.insists;
        let (segments, tries) = if is_thorough {
            (usize::MAX, usize::MAX)
        } else {
            (SEGMENTS_SEARCHED, 4 * wanted + SLOTS_SEARCHED)
        };
        let vacant = || self.donors(segments, tries, Slots::vacant_with_memory);
        let idle = || {
            self.donors(segments, if allowance.moves_max > 0 { tries } else { 0 }, Slots::idle_with_memory)
        };
        let is_allowed = |donor: &Donor| allowance.moves_freely || !donor.is_same_stream;
        let may_be_early = |donor: &Donor| allowance.moves_freely && is_clear(donor, true);
        let mut donors = (vacant().filter(|donor| !donor.has_alias && is_clear(donor, false)))
            .chain(vacant().filter(|donor| is_clear(donor, false)))
            .chain(vacant().filter(|donor| is_clear(donor, is_thorough)))
            .chain(idle().filter(|donor| !donor.has_alias && is_allowed(donor) && is_clear(donor, false)))
            .chain(idle().filter(|donor| is_allowed(donor) && is_clear(donor, false)))
            .chain(idle().filter(|donor| donor.is_same_stream && may_be_early(donor)))
            .chain(idle().filter(may_be_early));
        let mut moves_left = allowance.moves_max;
        for (_, source) in open {
            let Some(donor) =
                donors.find(|&donor| (donor.is_vacant || moves_left > 0) && take(source, donor))
            else {
                break;
            };
            moves_left -= usize::from(!donor.is_vacant);
        }
        (pages, last_use)
    }

    /// The page that is still mapped at a slot, if it is idle at its home.
    fn aliased_at(&self, address: u64) -> Option<Donor> {
        let alias = self.books.pages.mapping(address).filter(|alias| alias.is_accessible)?;
        let home = self.books.pages[alias.page].home?;
        let id = self.books.heap.segment_at(home)?;
        let slots = self.books.heap.segment(id).slots();
        let slot = slots.slot_of(home);
        (self.may_give(id) && slots.are_idle(slot..slot + 1)).then(|| self.donor(id, slot))?
    }

    /// The pages in up to `tries` slots of the target's segment, and then of up to `count` others.
    fn donors<I: Iterator<Item = usize>>(
        &self,
        count: usize,
        tries: usize,
        slots_of: impl Fn(&'a Slots) -> I,
    ) -> impl Iterator<Item = Donor> {
        let heap = &self.books.heap;
        let others = heap.segments_with_idle_pages().take(count).filter(|&id| id != self.segment_id);
        let segments = [self.segment_id].into_iter().chain(others).filter(|&id| self.may_give(id));
        let slots =
            segments.flat_map(move |id| slots_of(heap.segment(id).slots()).map(move |slot| (id, slot)));
        slots.take(tries).filter_map(|(id, slot)| self.donor(id, slot))
    }

    fn may_give(&self, id: SegmentId) -> bool {
        let segment = self.books.heap.segment(id);
        self.books.heap.arena(segment.arena).key.pool == PoolId::GENERAL
            && segment.slots().slot_bytes() == self.slots.slot_bytes()
    }

    fn donor(&self, id: SegmentId, slot: usize) -> Option<Donor> {
        let (books, segment) = (self.books, self.books.heap.segment(id));
        let home = segment.slots().address_of(slot);
        let page =
            books.pages.at_home(home).filter(|_| id != self.segment_id || !self.under.contains(&slot))?;
        (books.pages[page].bytes == self.slots.slot_bytes() && books.pages[page].pins == 0).then(|| Donor {
            page,
            home,
            last_free: segment.slots().last_free(slot..slot + 1),
            is_vacant: segment.slots().is_vacant(slot),
            has_alias: books.pages[page].mapped_at.len() > 1,
            is_same_stream: books.heap.arena(segment.arena).key.stream == self.request.key.stream,
        })
    }

    /// The calls that map the pages at their homes or, if an alias that may be in use is in the way, the whole
    /// block in a window. Fails with the size of the window if there is none to spare.
    fn calls(
        &self,
        pages: &[(Range<u64>, Source)],
        finished: Moment,
    ) -> Result<(Vec<Call>, Option<u64>), u64> {
        let table = &self.books.pages;
        let old = |page| PageRef::Old(page, table[page].handle);
        let is_small = self.books.heap.arena(self.request.arena).is_small();
        let (mut calls, mut unmapped, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for (home, source) in pages {
            let page = match *source {
                Source::Kept(page) | Source::Moved(page, _) => old(page),
                Source::New => {
                    calls.push(Call::Create { bytes: bytes_of(home), is_small });
                    PageRef::New(calls.len() - 1)
                }
            };
            if !matches!(page, PageRef::Old(page, _) if table.is_usable_at(page, home.start)) {
                unmapped.push((home.clone(), page));
            }
            all.extend((!matches!(source, Source::Kept(_))).then(|| (home.clone(), page)));
        }
        let mut in_the_way: Vec<_> =
            unmapped.iter().flat_map(|(home, _)| table.mappings_in(home.clone())).collect();
        in_the_way.dedup_by_key(|(address, _)| *address);
        if in_the_way.iter().all(|(_, alias)| alias.last_use <= finished) {
            calls.extend(
                in_the_way.iter().map(|&(address, alias)| Call::Unmap(address..address + alias.bytes)),
            );
            push_maps(&mut calls, unmapped);
            return Ok((calls, None));
        }

        all.extend(
            table
                .homes_in(self.addresses.clone())
                .map(|(home, page)| (home..home + table[page].bytes, old(page))),
        );
        all.sort_unstable_by_key(|(home, _)| home.start);
        let (start, end) = (all[0].0.start, all[all.len() - 1].0.end);
        let is_spare = |window: &Range<u64>| {
            bytes_of(window) >= end - start && table.mappings_in(window.clone()).next().is_none()
        };
        let base = self.books.windows.iter().find(is_spare).ok_or(end - start)?.start;
        let shift = |address: u64| address - start + base;
        push_maps(
            &mut calls,
            all.into_iter().map(|(home, page)| (shift(home.start)..shift(home.end), page)).collect(),
        );
        Ok((calls, Some(shift(self.addresses.start))))
    }
}

fn push_maps(calls: &mut Vec<Call>, pages: Vec<(Range<u64>, PageRef)>) {
    calls.extend(pages.iter().map(|(addresses, page)| Call::Map(addresses.clone(), *page)));
    let runs = pages.chunk_by(|(low, _), (high, _)| low.end == high.start);
    calls.extend(runs.map(|run| Call::Grant(run[0].0.start..run[run.len() - 1].0.end)));
}
