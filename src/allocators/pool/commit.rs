//! Changes to the books around a plan's driver calls. None can fail, and none runs foreign code.
//!
//! The lock is let go during those calls, so a plan first *claims* what it needs, out of warm calls' reach.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::books::{Books, LeavingSegment, Request};
use super::execute::Executed;
use super::heap::{ArenaId, Backing, BlockId, SegmentId};
use super::moment::Moment;
use super::pages::PageId;
use super::plan::{Call, PagePlan, PageRef, Release, ReleasePlan, Source};
use super::private::PrivatePool;
use crate::allocators::interface::{MemoryAction, PoolId};

/// Takes the plan's block and its idle pages, and returns the block.
pub fn claim_pages(books: &mut Books, request: &Request, plan: &PagePlan) -> BlockId {
    for (_, source) in &plan.pages {
        if let Source::Moved(page, _) = *source {
            evict(books, page);
        }
    }
    books.heap.take(plan.block, request.bytes, request.request_bytes, request.fit)
}

/// Hands the claimed block out and returns its address or, if a call has failed, undoes the claim.
pub fn commit_pages(books: &mut Books, plan: &PagePlan, block: BlockId, executed: &Executed) -> Option<u64> {
    let mut created = note_calls(books, &plan.calls, executed).into_iter();
    if executed.outcome.is_err() {
        books.heap.put_back(block);
        for (_, source) in &plan.pages {
            if let Source::Moved(page, home) = *source {
                settle(books, page, home);
            }
        }
        return None;
    }
    if plan.window_address.is_some() {
        books.ration.note_window(plan.calls.iter().filter(|call| matches!(call, Call::Map(..))).count());
    }
    let stream_at = |books: &Books, address| {
        books.heap.arena(books.heap.segment(segment_at(books, address)).arena).key.stream
    };
    for (home, source) in &plan.pages {
        match *source {
            Source::Kept(_) => refresh_slots(books, segment_at(books, home.start), home.clone(), None),
            Source::New => settle(books, created.next().expect("every page was created"), home.start),
            Source::Moved(page, from) => {
                settle(books, page, home.start);
                if stream_at(books, from) != stream_at(books, home.start) {
                    books.expect_sharing();
                }
            }
        }
    }
    Some(books.hand_out(block, plan.window_address))
}

/// Brings the page table up to date with the calls that succeeded, and returns the new pages, which are homeless.
pub fn note_calls(books: &mut Books, calls: &[Call], executed: &Executed) -> Vec<PageId> {
    let (mut created, mut count) = (Vec::new(), 0);
    for call in &calls[..executed.count] {
        match *call {
            Call::Create { bytes, is_small } => {
                created.push(books.pages.add(executed.created[created.len()], bytes, is_small));
                books.stats.reserved_bytes.increase(is_small, bytes);
                books.stats.device_allocations += 1;
            }
            Call::Map(ref at, PageRef::New(index)) => books.pages.note_mapped(at.start, created[index]),
            Call::Map(ref at, PageRef::Old(page, _)) => {
                books.pages.note_mapped(at.start, page);
                books.stats.page_moves += u64::from(books.pages[page].home.is_none());
            }
            Call::Grant(ref at) => books.pages.note_accessible(at.clone()),
            Call::Unmap(ref at) => books.pages.note_unmapped(at.start),
            Call::Release(page, _) => {
                let page = books.pages.remove(page);
                books.stats.reserved_bytes.decrease(page.is_small, page.bytes);
                books.stats.device_frees += 1;
            }
            Call::Unreserve(ref at) => {
                books.windows.remove(at.start);
                books.stats.address_space_bytes -= at.end - at.start;
            }
        }
        // Access is set for a run at once, but paid for by the mapping.
        count += match call {
            Call::Map(..) => 2,
            Call::Grant(_) | Call::Unreserve(_) => 0,
            _ => 1,
        };
    }
    if count > 0 {
        books.ration.note_calls(count, books.order.now());
    }
    created
}

fn segment_at(books: &Books, address: u64) -> SegmentId {
    books.heap.segment_at(address).expect("a home lies in a segment")
}

fn settle(books: &mut Books, page: PageId, home: u64) {
    let id = segment_at(books, home);
    let arena = books.heap.arena(books.heap.segment(id).arena);
    let (bytes, is_small) = (books.pages[page].bytes, arena.is_small());
    if books.pages.settle(page, home, is_small) != is_small {
        books.stats.reserved_bytes.transfer(is_small, bytes);
    }
    books.announcer.note_memory(MemoryAction::SegmentMap, home..home + bytes, arena);
    let backing = if books.pages.is_usable_at(page, home) { Backing::Ready } else { Backing::Incomplete };
    refresh_slots(books, id, home..home + bytes, Some(backing));
}

fn evict(books: &mut Books, page: PageId) {
    let Some(home) = books.pages[page].home else { return };
    let id = segment_at(books, home);
    let (segment, addresses) = (books.heap.segment(id), home..home + books.pages[page].bytes);
    books.pages.evict(page, segment.slots().last_free(segment.slots().under(addresses.clone())));
    books.announcer.note_memory(
        MemoryAction::SegmentUnmap,
        addresses.clone(),
        books.heap.arena(segment.arena),
    );
    refresh_slots(books, id, addresses, Some(Backing::Nothing));
}

/// Tells the warm path what is behind the slots under a page: `known` for those that the page fills.
fn refresh_slots(books: &mut Books, id: SegmentId, page: Range<u64>, known: Option<Backing>) {
    for slot in books.heap.segment(id).slots().under(page.clone()) {
        let slots = books.heap.segment(id).slots();
        let addresses = slots.address_of(slot)..slots.address_of(slot + 1);
        let is_filled = page.start <= addresses.start && addresses.end <= page.end;
        let backing = known.filter(|_| is_filled).unwrap_or_else(|| books.backing_of(addresses));
        books.heap.set_backing(id, slot, backing);
    }
}

pub fn grow(books: &mut Books, first: BlockId, bytes: u64) {
    let (slot_bytes, before_bytes) = (
        books.heap.segment(books.heap.blocks()[first].segment).slots().slot_bytes(),
        books.heap.nominal_bytes(),
    );
    books.heap.grow(first, bytes);
    books.ration.note_pytorch_pages(((books.heap.nominal_bytes() - before_bytes) / slot_bytes) as usize, 0);
    books.expect_sharing();
    books.budget.note_nominal(books.heap.nominal_bytes());
}

/// Makes the idle slots vacant in the arenas that a release covers.
pub fn trim(books: &mut Books, what: &Release) {
    let is_covered = |arena| what.horizon(books, arena, Moment::MAX, Moment::MAX).is_some();
    let arenas = books.heap.arenas().filter(|(_, arena)| arena.key.is_expandable && is_covered(arena));
    for id in arenas.map(|(id, _)| id).collect::<Vec<_>>() {
        let slots = books.heap.trim(id);
        books.ration.note_pytorch_pages(0, slots);
    }
}

pub fn add_reserved(books: &mut Books, arena: ArenaId, addresses: Range<u64>, slot_bytes: Option<u64>) {
    books.stats.address_space_bytes += addresses.end - addresses.start;
    match slot_bytes {
        Some(_) => books.heap.add_segment(arena, addresses, slot_bytes),
        None => books.windows.add(addresses),
    }
}

pub fn add_plain_segment(books: &mut Books, arena: ArenaId, addresses: Range<u64>) {
    let is_small = books.heap.arena(arena).is_small();
    books.stats.segments.increase(is_small, 1);
    books.stats.reserved_bytes.increase(is_small, addresses.end - addresses.start);
    books.stats.device_allocations += 1;
    books.ration.note_calls(1, books.order.now());
    books.announcer.note_memory(MemoryAction::SegmentAlloc, addresses.clone(), books.heap.arena(arena));
    books.heap.add_segment(arena, addresses, None);
    books.budget.note_nominal(books.heap.nominal_bytes());
}

/// Takes the plan's pages and segments out of use. They count as held until the driver has them back.
pub fn claim_release(books: &mut Books, plan: &ReleasePlan) {
    plan.pages.iter().for_each(|&page| evict(books, page));
    for &id in plan.segments.iter().rev() {
        let block = books.heap.blocks()[id];
        let arena = books.heap.arena(block.arena);
        books.announcer.note_memory(MemoryAction::SegmentFree, block.range(), arena);
        books.leaving.push(LeavingSegment {
            addresses: block.range(),
            pool: arena.key.pool,
            is_small: arena.is_small(),
        });
        books.heap.remove_segment(id);
    }
}

pub fn note_segment_freed(books: &mut Books, segment: &LeavingSegment) {
    books.stats.segments.decrease(segment.is_small, 1);
    books.stats.reserved_bytes.decrease(segment.is_small, segment.addresses.end - segment.addresses.start);
    books.stats.device_frees += 1;
}

/// Takes the expandable segments that have nothing in them out of use, for their addresses to be given back.
pub fn claim_empty_segments(books: &mut Books) {
    let is_bare = |addresses: &Range<u64>| {
        books.pages.mappings_in(addresses.clone()).next().is_none()
            && books.pages.homes_in(addresses.clone()).next().is_none()
    };
    let bare =
        books.heap.segments().filter(|(_, segment)| segment.slots.is_some() && is_bare(&segment.addresses));
    let empty: Vec<BlockId> = bare.filter_map(|(id, _)| books.heap.vacant_whole(id)).collect();
    books.heap.review_listed(usize::MAX);
    for id in empty {
        books.windows.add(books.heap.blocks()[id].range());
        books.heap.remove_segment(id);
    }
}

/// Forgets the arenas and private pools that have nothing left, and returns the pools.
pub fn forget_unused(books: &mut Books) -> Vec<PrivatePool> {
    books.clear_shortcuts();
    books.heap.remove_empty_arenas();
    let of_arenas = books.heap.arenas().map(|(_, arena)| arena.key.pool);
    let used: FxHashSet<PoolId> = of_arenas.chain(books.leaving.iter().map(|segment| segment.pool)).collect();
    books.private.remove_unused(|id| used.contains(&id))
}
