//! Which page goes behind each slot of a block that lacks some.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::calls::{Call, PageRef};
use crate::allocators::interface::PoolId;
use crate::allocators::pool::books::{Books, Request};
use crate::allocators::pool::budget::{Allowance, Need};
use crate::allocators::pool::heap::{Backing, BlockId, Segment, SegmentId, Slots};
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::order::Clearance;
use crate::allocators::pool::pages::PageId;
use crate::allocators::pool::ration::tune;

/// A miss that could create pages looks for idle ones in this many other segments.
pub const SEGMENTS_SEARCHED: usize = 16;
/// Each window may hold a page's mapping, and the driver limits those. With this many, no page moves early.
const WINDOWS_MAX: usize = 256;
/// What grows this far with no free is weights or the like, which never move, and calls are paid by the page. So a
/// page may be this part of that growth, and up to this many slots. Both keep activations out of long pages, where
/// they would strand memory: no recording has 2.5 GiB of them without a free.
const GROWTH_PER_LONG_PAGE: u64 = 64;
const LONG_PAGE_SLOTS_MAX: u64 = 6;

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
    /// Whether the last page may end with the block. Such a page cannot move, so it is a last resort.
    pub may_cut_short: bool,
}

pub enum Outcome {
    Plan(PagePlan),
    /// It needs a window of this size.
    Window(u64),
    NoRoom,
}

/// The first `request.bytes` of a free block.
struct Target<'a> {
    books: &'a Books,
    request: &'a Request,
    segment_id: SegmentId,
    segment: &'a Segment,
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
}

/// Creates pages up to the budget and takes idle ones beyond it. If that needs more room than there is, it takes
/// all the idle pages that it must.
pub fn plan_pages(books: &Books, request: &Request, block: BlockId, room: Room) -> Outcome {
    let free = &books.heap.blocks()[block];
    let (segment, addresses) = (books.heap.segment(free.segment), free.address..free.address + request.bytes);
    let (slots, under) = (segment.slots(), segment.slots().under(addresses.clone()));
    let target = Target { books, request, segment_id: free.segment, segment, slots, addresses, under };

    let lacking = target.lacking(room.may_cut_short);
    let need = Need {
        block_bytes: request.bytes,
        missing_bytes: new_bytes(&lacking),
        slot_bytes: slots.slot_bytes(),
    };
    let spare_calls =
        if books.order.has_barriers() { books.ration.spare_calls(books.order.now()) } else { f64::MIN };
    let mut allowance = books.budget.allowance(books.held_bytes(), need, spare_calls);
    // Only a budget that the user has set is worth one stream's wait for another.
    let may_wait =
        allowance.insists && books.config.cross_stream_waits && need.missing_bytes > allowance.create_bytes;
    let stream = request.key.stream;
    let clearance =
        if may_wait { books.order.clearance_with_wait(stream) } else { books.order.clearance(stream) };

    let (mut pages, mut last_use) = target.fill(lacking.clone(), allowance, clearance);
    if new_bytes(&pages) > room.bytes {
        allowance = Allowance::insisting(allowance.create_bytes.min(room.bytes));
        (pages, last_use) = target.fill(lacking, allowance, clearance);
    }
    if new_bytes(&pages) > room.bytes {
        return Outcome::NoRoom;
    }
    let (pages, wait) = (target.lengthen(pages), Some(last_use).filter(|&moment| moment > clearance.usable));
    match target.calls(&pages, clearance.finished) {
        Ok((calls, window_address)) => Outcome::Plan(PagePlan { block, pages, wait, window_address, calls }),
        Err(window_bytes) => Outcome::Window(window_bytes),
    }
}

fn bytes_of(addresses: &Range<u64>) -> u64 {
    addresses.end - addresses.start
}

fn new_bytes(pages: &[(Range<u64>, Source)]) -> u64 {
    pages.iter().filter(|(_, source)| *source == Source::New).map(|(home, _)| bytes_of(home)).sum()
}

impl Target<'_> {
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
    ) -> (Vec<(Range<u64>, Source)>, Moment) {
        let (mut taken, mut last_use) = (FxHashSet::default(), clearance.usable);
        if !self.books.config.move_pages {
            return (pages, last_use);
        }
        // A graph is replayed on any stream, so the order of this one means nothing in a private pool.
        let may_be_early = self.request.key.pool == PoolId::GENERAL && self.books.windows.len() < WINDOWS_MAX;
        let is_clear = |donor: &Donor, is_early: bool| {
            let is_ordered = donor.is_same_stream || donor.last_free <= clearance.usable_after_wait;
            donor.last_free <= clearance.finished || (is_early && may_be_early && is_ordered)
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

        for (home, source) in pages.iter_mut().filter(|page| allowance.returns && is_open(page)) {
            if let Some(donor) =
                self.aliased_at(home.start).filter(|it| is_clear(it, allowance.returns_early))
            {
                take(source, donor);
            }
        }

        let wanted = new_bytes(&pages)
            .saturating_sub(allowance.create_bytes)
            .div_ceil(self.slots.slot_bytes()) as usize;
        if !allowance.moves || wanted == 0 {
            return (pages, last_use);
        }
        // A slot whose page was busy elsewhere when it was needed has shown that it wants one of its own.
        let is_fresh =
            |home: &Range<u64>| allowance.insists || self.books.pages.mapping(home.start).is_none();
        let open = pages.iter_mut().rev().filter(|page| is_open(page) && is_fresh(&page.0)).take(wanted);
        let (segments, tries) = (SEGMENTS_SEARCHED, 4 * wanted + 64);
        let is_worthwhile =
            |donor: &Donor| allowance.moves_early || !donor.is_same_stream || tune("SMALLOK", 0.0) > 0.0;
        let finished_first = allowance.insists || tune("FF", 0.0) > 0.0;
        let near = self
            .donors(segments)
            .take(tries)
            .filter(|it| is_worthwhile(it) && is_clear(it, allowance.moves_early && !finished_first));
        let own = self
            .donors(segments)
            .take(tries)
            .filter(|it| finished_first && it.is_same_stream && is_clear(it, allowance.moves_early));
        let any = self.donors(usize::MAX).take_while(|_| allowance.insists).filter(|it| is_clear(it, true));
        let mut donors = near.chain(own).chain(any);
        for (_, source) in open {
            if !donors.any(|donor| take(source, donor)) {
                break;
            }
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

    /// The idle pages of the target's segment, and then of up to `count` others.
    fn donors(&self, count: usize) -> impl Iterator<Item = Donor> {
        let heap = &self.books.heap;
        let others = heap.segments_with_idle_pages().take(count).filter(|&id| id != self.segment_id);
        let segments = [self.segment_id].into_iter().chain(others).filter(|&id| self.may_give(id));
        segments.flat_map(move |id| {
            heap.segment(id).slots().idle_with_memory().filter_map(move |slot| self.donor(id, slot))
        })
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
            is_same_stream: books.heap.arena(segment.arena).key.stream == self.request.key.stream,
        })
    }

    /// Joins new pages while the segment has been growing with no free.
    fn lengthen(&self, mut pages: Vec<(Range<u64>, Source)>) -> Vec<(Range<u64>, Source)> {
        let slot_bytes = self.slots.slot_bytes();
        let earlier_bytes = self.segment.bytes_since_free.saturating_sub(new_bytes(&pages));
        let bytes_max = (earlier_bytes / GROWTH_PER_LONG_PAGE).min(LONG_PAGE_SLOTS_MAX * slot_bytes);
        pages.dedup_by(|(high, high_source), (low, low_source)| {
            let joins = (*low_source, *high_source, low.end) == (Source::New, Source::New, high.start)
                && high.end - low.start <= bytes_max
                && [&*low, &*high].iter().all(|home| bytes_of(home).is_multiple_of(slot_bytes));
            low.end = if joins { high.end } else { low.end };
            joins
        });
        pages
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
