//! Which idle memory goes back to the driver.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::calls::Call;
use crate::allocators::interface::PoolId;
use crate::allocators::pool::books::Books;
use crate::allocators::pool::heap::{Arena, BlockId};
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::pages::PageId;

/// What is to go, of the memory that may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    /// Whether from the general pool and the private pools that have no user.
    pub shared: bool,
    /// A private pool to take from, user or not.
    pub pool: Option<PoolId>,
    /// The longest idle goes first, until there is this much, or this many pages and segments.
    pub bytes_max: u64,
    pub count_max: usize,
    /// Whole slots of this size stay, and so do those at these addresses: a request can use them.
    pub kept_page_bytes: Option<u64>,
    pub kept_addresses: Range<u64>,
    pub aliases: bool,
    pub windows: bool,
}

impl Release {
    /// Only what failed driver calls have left behind.
    pub const LEFTOVERS: Self = Self {
        shared: false,
        pool: None,
        bytes_max: u64::MAX,
        count_max: usize::MAX,
        kept_page_bytes: None,
        kept_addresses: 0..0,
        aliases: false,
        windows: false,
    };
    pub const WINDOWS: Self = Self { windows: true, ..Self::LEFTOVERS };
    pub const IDLE: Self = Self { shared: true, ..Self::LEFTOVERS };
    pub const EVERYTHING: Self = Self { aliases: true, windows: true, ..Self::IDLE };

    /// The last free whose memory may go from an arena, given what has finished and when the device was last
    /// waited for. A graph can be replayed on any stream, so only such a wait counts for a private pool.
    pub fn horizon(
        &self,
        books: &Books,
        arena: &Arena,
        finished: Moment,
        synchronized: Moment,
    ) -> Option<Moment> {
        let (pool, is_named) = (arena.key.pool, self.pool == Some(arena.key.pool));
        if pool == PoolId::GENERAL {
            return self.shared.then_some(finished);
        }
        let is_abandoned = (self.shared || is_named) && books.private.is_abandoned(pool, synchronized);
        (is_abandoned || (is_named && books.private.holds_no_graph(pool))).then_some(synchronized)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ReleasePlan {
    /// By address.
    pub pages: Vec<PageId>,
    /// Free blocks that are whole plain segments.
    pub segments: Vec<BlockId>,
    /// For the pages and the aliases.
    pub calls: Vec<Call>,
}

impl ReleasePlan {
    pub fn frees_memory(&self) -> bool {
        !self.pages.is_empty() || !self.segments.is_empty()
    }
}

enum Idle {
    Page(PageId),
    Segment(BlockId),
}

/// Freeing a plain segment may wait for the device, so those go only if a wait for it `has_just_ended`. With
/// `Moment::MAX` for both moments, this is what such a wait would let go.
pub fn plan_release(
    books: &Books,
    what: &Release,
    (finished, synchronized): (Moment, Moment),
    has_just_ended: bool,
) -> ReleasePlan {
    let (heap, table) = (&books.heap, &books.pages);
    let mut idle: Vec<(Moment, u64, u64, Idle)> = Vec::new();
    let arenas = heap.arenas().take_while(|_| what.shared || what.pool.is_some());
    for (id, arena) in arenas {
        let Some(horizon) = what.horizon(books, arena, finished, synchronized) else { continue };
        if arena.key.is_expandable {
            for slots in arena.segments.iter().map(|&id| heap.segment(id).slots()) {
                let stays = |(home, page): (u64, PageId)| {
                    let (page, kept) = (&table[page], &what.kept_addresses);
                    page.pins > 0
                        || (what.kept_page_bytes == Some(page.bytes) && page.bytes == slots.slot_bytes())
                        || (home < kept.end && kept.start < home + page.bytes)
                };
                let homes = slots.idle_with_memory().flat_map(|slot| {
                    let start = slots.address_of(slot);
                    table.homes_in(start..slots.address_of(slot + 1)).filter(move |&(home, _)| home >= start)
                });
                for (home, page) in homes {
                    let bytes = table[page].bytes;
                    let under = slots.under(home..home + bytes);
                    // The pages of a slot fill it from its start, so one that stays keeps them all.
                    let mut sharers =
                        table.homes_in(slots.address_of(under.start)..slots.address_of(under.end));
                    if slots.are_idle(under.clone()) && !sharers.any(stays) {
                        idle.push((slots.last_free(under), home, bytes, Idle::Page(page)));
                        idle.pop_if(|(last_free, ..)| *last_free > horizon);
                    }
                }
            }
        } else if has_just_ended {
            for free in heap.free_blocks(id, 0) {
                let (block, segment) = (&heap.blocks()[free], heap.segment(heap.blocks()[free].segment));
                if block.is_whole() && segment.pins == 0 && segment.last_free <= horizon {
                    idle.push((segment.last_free, block.address, block.bytes, Idle::Segment(free)));
                }
            }
        }
    }
    // From the top, so that what is left of a slot still fills it from its start.
    idle.sort_unstable_by_key(|&(last_free, address, ..)| (last_free, !address));
    let mut bytes_left = what.bytes_max;
    idle.retain(|(_, _, bytes, _)| {
        let is_needed = bytes_left > 0;
        bytes_left = bytes_left.saturating_sub(*bytes);
        is_needed
    });
    idle.truncate(what.count_max);
    idle.sort_unstable_by_key(|&(_, address, ..)| address);

    let mut plan = ReleasePlan { pages: table.homeless().collect(), ..ReleasePlan::default() };
    for (.., item) in idle {
        match item {
            Idle::Page(page) => plan.pages.push(page),
            Idle::Segment(block) => plan.segments.push(block),
        }
    }
    // A page's last free follows all work through its aliases, so those may go with it.
    for &id in &plan.pages {
        let page = &table[id];
        plan.calls.extend(page.mapped_at.iter().map(|&address| Call::Unmap(address..address + page.bytes)));
        plan.calls.push(Call::Release(id, page.handle));
    }
    let going: FxHashSet<PageId> = plan.pages.iter().copied().collect();
    let windows = books.windows.iter().filter(|_| what.windows && !what.aliases);
    for (address, alias) in
        windows.chain(what.aliases.then_some(0..u64::MAX)).flat_map(|range| table.mappings_in(range))
    {
        if table.may_unmap(address, &alias, finished) && !going.contains(&alias.page) {
            plan.calls.push(Call::Unmap(address..address + alias.bytes));
        }
    }
    plan
}

/// Gives back the addresses outside the segments that have nothing mapped.
pub fn plan_unreserve(books: &Books) -> Vec<Call> {
    let is_empty = |window: &Range<u64>| books.pages.mappings_in(window.clone()).next().is_none();
    books.windows.iter().filter(is_empty).map(Call::Unreserve).collect()
}
