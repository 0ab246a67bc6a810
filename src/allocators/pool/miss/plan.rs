//! Which pages a block gets, and which idle memory goes back. A plan is a pure function of the books.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::release::Emptied;
use crate::allocators::interface::PoolId;
use crate::allocators::order::{LastUse, Moment};
use crate::allocators::pool::books::{Books, Request};
use crate::allocators::pool::budget::ALIAS_MAPPINGS_MAX;
use crate::allocators::pool::heap::{Arena, ArenaId, ArenaKey, Backing, BlockId, Slots};
use crate::allocators::pool::pages::PageId;

/// What is to get memory.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// A block that was taken from an expandable segment.
    Block { id: BlockId, may_cut_short: bool },
    /// A new plain segment of this size.
    Segment(u64),
}

/// What the host may wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    None,
    /// Only for the driver's free of a plain segment, since the device has just been seen idle.
    Frees,
    /// For fences, since a capture may be under way. If the requesting stream has just got this one, it covers that
    /// stream's own memory: the program has made it wait for every reader before it allocates.
    Fences(Option<LastUse>),
    Device,
}

/// An idle page, with the slot that it leaves and the last free there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leaver {
    pub page: PageId,
    pub home: u64,
    pub last_free: Moment,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The addresses under the block that lack memory, in order, each with an idle page or else a new one.
    pub fills: Vec<(Range<u64>, Option<Leaver>)>,
    /// These go back to the driver: pages, and free blocks that are whole plain segments.
    pub pages: Vec<Leaver>,
    pub segments: Vec<BlockId>,
    /// Whether what failed calls have left behind goes too.
    pub has_leftovers: bool,
    /// These are unmapped.
    pub aliases: Vec<Range<u64>>,
    /// The work that the host has to see finish first, and that the block's stream has to wait for.
    pub host_waits: Vec<LastUse>,
    pub stream_waits: Vec<LastUse>,
    /// Once the plan has been carried out.
    pub held_bytes: u64,
    pub has_too_many_aliases: bool,
}

/// A slot that has memory, and no part in a busy block.
struct IdleSlot<'a> {
    arena: &'a Arena,
    addresses: Range<u64>,
    last_free: Moment,
}

struct Planner<'a> {
    books: &'a Books,
    patience: Patience,
    /// The requesting arena, if it is the general pool's. A graph is replayed on any stream, so in a private pool
    /// the order of this one means nothing.
    user: Option<ArenaKey>,
    /// The homes of the pages that the plan has.
    taken: FxHashSet<u64>,
    plan: Plan,
}

impl Plan {
    /// Comes as near to the mark as `patience` allows. `None` if an alias that may be in use is in the way.
    pub fn for_request(
        books: &Books,
        request: &Request,
        target: Target,
        mark_bytes: u64,
        patience: Patience,
    ) -> Option<Self> {
        let mut planner =
            Planner::new(books, patience, Some(request.key).filter(|it| it.pool == PoolId::GENERAL));
        match target {
            Target::Block { id, may_cut_short } => planner.fill(id, may_cut_short, mark_bytes)?,
            Target::Segment(bytes) => planner.plan.held_bytes += bytes,
        }
        if planner.plan.held_bytes > mark_bytes {
            planner.release(Emptied::SHARED, mark_bytes);
        }
        if books.pages.alias_count() * books.pages.accessors() > ALIAS_MAPPINGS_MAX {
            planner.plan.has_too_many_aliases = !planner.drop_aliases();
        }
        Some(planner.plan)
    }

    /// Gives back all the idle memory that `what` covers and `patience` allows.
    pub fn for_emptying(books: &Books, what: Emptied, patience: Patience) -> Self {
        let mut planner = Planner::new(books, patience, None);
        planner.release(what, what.kept_bytes);
        if what.is_shared {
            planner.drop_aliases();
        }
        planner.plan
    }
}

impl<'a> Planner<'a> {
    fn new(books: &'a Books, patience: Patience, user: Option<ArenaKey>) -> Self {
        let plan = Plan { held_bytes: books.held_bytes(), ..Plan::default() };
        Self { books, patience, user, taken: FxHashSet::default(), plan }
    }

    /// Finds memory for every part of a block that lacks it.
    fn fill(&mut self, id: BlockId, may_cut_short: bool, mark_bytes: u64) -> Option<()> {
        let (books, block) = (self.books, &self.books.heap.blocks()[id]);
        let (arena, slots) = (books.heap.arena(block.arena), books.heap.segment(block.segment).slots());
        let unit_bytes = books.page_unit_bytes.filter(|_| may_cut_short);
        let end = unit_bytes.map_or(u64::MAX, |unit_bytes| block.end().next_multiple_of(unit_bytes));
        let unready = slots.under(block.range()).filter(|&slot| slots.backing(slot) != Backing::Ready);
        let rests = unready
            .map(|slot| books.pages.filled_end(slots.addresses(slot))..slots.addresses(slot).end.min(end));
        let mut fills: Vec<_> =
            rests.filter(|rest| rest.start < block.end()).map(|rest| (rest, None)).collect();
        self.plan.held_bytes += fills.iter().map(|(rest, _)| rest.end - rest.start).sum::<u64>();

        let slot_bytes = slots.slot_bytes();
        let is_open = |(rest, page): &&mut (Range<u64>, Option<Leaver>)| {
            page.is_none() && rest.end - rest.start == slot_bytes && books.config.move_pages
        };
        // A page that returns to a slot which still maps it costs no call.
        let is_at_mark = self.plan.held_bytes > mark_bytes;
        for (rest, page) in fills.iter_mut().filter(is_open) {
            let home = books.pages.usable_at(rest.start).and_then(|page| books.pages[page].home);
            *page = home
                .and_then(|home| idle_slot_at(books, home, is_at_mark))
                .and_then(|it| self.take(&it, slot_bytes));
        }
        let general = books.heap.arenas_in(PoolId::GENERAL).take_while(|_| is_at_mark);
        let general: Vec<_> = general.map(|(id, _)| id).collect();
        let mut donors = idle_slots(books, &general);
        for (_, page) in fills.iter_mut().rev().filter(is_open) {
            if self.plan.held_bytes > mark_bytes {
                *page = donors.find_map(|slot| self.take(&slot, slot_bytes));
            }
        }

        for (rest, page) in &fills {
            if page.is_none_or(|it| books.pages.usable_at(rest.start) != Some(it.page)) {
                for (address, alias) in books.pages.mappings_in(rest.clone()) {
                    self.await_by_host(arena, alias.last_free).then_some(())?;
                    self.plan.aliases.push(address..address + alias.bytes);
                }
            }
        }
        self.plan.fills = fills;
        Some(())
    }

    /// Moves a slot's page, if it has the right size and the block's stream may use it.
    fn take(&mut self, slot: &IdleSlot, slot_bytes: u64) -> Option<Leaver> {
        let (books, home) = (self.books, slot.addresses.start);
        if slot.addresses.end - home != slot_bytes || slot.arena.key.pool != PoolId::GENERAL {
            return None;
        }
        let page = books.pages.at_home(home).filter(|&it| books.pages[it].bytes == slot_bytes)?;
        let is_free = books.pages[page].pins == 0 && !self.taken.contains(&home);
        (is_free && self.await_by_stream(slot.arena, slot.last_free)).then(|| {
            self.taken.insert(home);
            self.plan.held_bytes -= slot_bytes;
            Leaver { page, home, last_free: slot.last_free }
        })
    }

    /// Gives idle memory back until no more than `held_bytes` are held.
    fn release(&mut self, what: Emptied, held_bytes: u64) {
        let books = self.books;
        self.take_leftovers();
        let mut arenas: Vec<_> = books.heap.arenas().filter(|(_, it)| what.covers(books, it)).collect();
        // Nothing will ask for the memory of an abandoned pool again.
        arenas.sort_by_key(|(_, arena)| arena.key.pool == PoolId::GENERAL);
        let ids: Vec<_> = arenas.iter().map(|&(id, _)| id).collect();
        for slot in idle_slots(books, &ids) {
            if self.plan.held_bytes <= held_bytes {
                return;
            }
            // The pages of a slot fill it from its start, so one that stays keeps them all.
            let pages = || books.pages.homes_in(slot.addresses.clone());
            let is_free = !self.taken.contains(&slot.addresses.start)
                && pages().all(|(_, it)| books.pages[it].pins == 0);
            if is_free && self.await_by_host(slot.arena, slot.last_free) {
                self.taken.insert(slot.addresses.start);
                self.plan.held_bytes -= pages().map(|(_, page)| books.pages[page].bytes).sum::<u64>();
                self.plan.pages.extend(pages().map(|(home, page)| Leaver {
                    page,
                    home,
                    last_free: slot.last_free,
                }));
            }
        }

        // Freeing a plain segment may wait for the device. The longest idle goes first. As in PyTorch, the collector
        // does not pay that for small ones.
        let is_collection = held_bytes > 0
            && books.config.garbage_collection_threshold.is_some()
            && books.config.max_waste.is_none();
        let is_worth_it = |arena: &Arena| !(arena.key.is_expandable || is_collection && arena.is_small());
        let may_free = matches!(self.patience, Patience::Frees | Patience::Device);
        let plain = arenas.iter().filter(|(_, it)| is_worth_it(it) && may_free);
        let free =
            plain.flat_map(|&(id, _)| books.heap.free_blocks(id, 0)).map(|id| (id, &books.heap.blocks()[id]));
        let mut whole: Vec<_> =
            free.filter(|(_, it)| it.is_whole() && books.heap.segment(it.segment).pins == 0).collect();
        whole.sort_unstable_by_key(|(_, block)| (block.last_free, block.address));
        for (id, block) in whole {
            if self.plan.held_bytes > held_bytes
                && self.await_by_host(books.heap.arena(block.arena), block.last_free)
            {
                self.plan.held_bytes -= block.bytes;
                self.plan.segments.push(id);
            }
        }
    }

    /// Releases what failed calls have left behind. Its last use is unknown, so this needs a wait for the device.
    fn take_leftovers(&mut self) {
        let pages = self.books.pages.homeless().map(|page| self.books.pages[page].bytes);
        let bytes: u64 =
            pages.chain(self.books.leaving.iter().map(|it| it.addresses.end - it.addresses.start)).sum();
        if bytes > 0 && self.patience == Patience::Device {
            self.plan.host_waits.push(self.books.order.use_until_now());
            (self.plan.has_leftovers, self.plan.held_bytes) = (true, self.plan.held_bytes - bytes);
        }
    }

    /// Unmaps the aliases that the plan does not use, and returns whether it can for all.
    fn drop_aliases(&mut self) -> bool {
        let books = self.books;
        let filled = self
            .plan
            .fills
            .first()
            .zip(self.plan.fills.last())
            .map_or(0..0, |(low, high)| low.0.start..high.0.end);
        let mut has_all = true;
        for (address, alias) in books.pages.aliases().filter(|(address, _)| !filled.contains(address)) {
            let segment = books.heap.segment_at(address).expect("an alias lies in a segment");
            if self.await_by_host(books.heap.arena(books.heap.segment(segment).arena), alias.last_free) {
                self.plan.aliases.push(address..address + alias.bytes);
            } else {
                has_all = false;
            }
        }
        has_all
    }

    /// Orders the requesting stream behind the work on some freed memory, if that can be done.
    fn await_by_stream(&mut self, arena: &Arena, last_free: Moment) -> bool {
        let (order, last_use) = (&self.books.order, self.books.last_use(arena, last_free));
        match self.user {
            _ if order.is_over(last_use) => true,
            Some(user) if user.stream == arena.key.stream => true,
            Some(_) if self.books.config.cross_stream_waits && order.has_fence(last_use) => {
                add_wait(&mut self.plan.stream_waits, last_use);
                true
            }
            _ => self.await_by_host(arena, last_free),
        }
    }

    /// Has the host see that work finish, if it may.
    fn await_by_host(&mut self, arena: &Arena, last_free: Moment) -> bool {
        let (order, last_use) = (&self.books.order, self.books.last_use(arena, last_free));
        let awaited = match self.patience {
            _ if order.is_over(last_use) => return true,
            Patience::Device => last_use,
            Patience::Fences(_) if order.has_fence(last_use) => last_use,
            Patience::Fences(Some(own))
                if self.user.is_some_and(|it| (it.pool, it.stream) == (arena.key.pool, arena.key.stream)) =>
            {
                own
            }
            _ => return false,
        };
        add_wait(&mut self.plan.host_waits, awaited);
        true
    }
}

/// Keeps only the newest for each stream.
fn add_wait(waits: &mut Vec<LastUse>, new: LastUse) {
    match waits.iter_mut().find(|wait| wait.stream == new.stream) {
        Some(wait) => wait.moment = wait.moment.max(new.moment),
        None => waits.push(new),
    }
}

/// In the order in which they give up their pages. PyTorch would have released the vacant ones, so taking those
/// brings no miss that it would not have. Then best fit comes last to the high end of the largest free block.
fn idle_slots<'a>(books: &'a Books, arenas: &[ArenaId]) -> impl Iterator<Item = IdleSlot<'a>> {
    let heap = &books.heap;
    let expandable = || arenas.iter().map(|&id| (id, heap.arena(id))).filter(|(_, it)| it.key.is_expandable);
    let vacant = expandable().flat_map(move |(_, arena)| {
        arena.segments.iter().map(|&id| heap.segment(id).slots()).flat_map(move |slots| {
            slots
                .vacant_with_memory()
                .map(move |slot| idle_slot(arena, slots, slot, slots.last_free(slot..slot + 1)))
        })
    });
    let free = expandable().flat_map(move |(id, arena)| {
        let slot_bytes = arena.segments.iter().map(|&id| heap.segment(id).slots().slot_bytes()).min();
        let blocks: Vec<_> = heap.free_blocks(id, slot_bytes.unwrap_or(u64::MAX)).collect();
        blocks.into_iter().rev().map(|id| &heap.blocks()[id]).flat_map(move |block| {
            let slots = heap.segment(block.segment).slots();
            slots
                .with_memory(slots.inside(block.range()))
                .map(move |slot| idle_slot(arena, slots, slot, block.last_free))
        })
    });
    vacant.chain(free)
}

/// The slot that starts at `home`, if it is vacant, or with `or_free` wholly inside a free block.
fn idle_slot_at(books: &Books, home: u64, or_free: bool) -> Option<IdleSlot<'_>> {
    let segment = books.heap.segment(books.heap.segment_at(home)?);
    let (arena, slots) = (books.heap.arena(segment.arena), segment.slots());
    let slot = slots.slot_of(home);
    if slots.is_vacant(slot) {
        return Some(idle_slot(arena, slots, slot, slots.last_free(slot..slot + 1)));
    }
    let blocks = books.heap.free_blocks(segment.arena, slots.slot_bytes()).take_while(|_| or_free);
    let block = blocks.map(|id| &books.heap.blocks()[id]).find(|block| block.range().contains(&home))?;
    (slots.addresses(slot).end <= block.end()).then(|| idle_slot(arena, slots, slot, block.last_free))
}

fn idle_slot<'a>(arena: &'a Arena, slots: &Slots, slot: usize, last_free: Moment) -> IdleSlot<'a> {
    IdleSlot { arena, addresses: slots.addresses(slot), last_free }
}
