//! Addresses: which are live, free or vacant. Nothing here calls the driver or knows of stream order.
//!
//! The choice of address is PyTorch's, to the byte, and takes no notice of which pages are mapped. So the pages
//! under our live blocks are among those that PyTorch would hold, and what fits there fits here.

mod arena;
mod bins;
mod block;
mod gaps;
mod live;
mod slots;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use slab::Slab;

pub use self::arena::{Arena, ArenaKey, Class, Fit, Segment};
pub use self::block::{ArenaId, Block, BlockId, Blocks, SegmentId, State};
use self::live::LiveTable;
pub use self::slots::{Backing, SLOT_UNIT_BYTES, Slots};
use super::moment::{Moment, NEVER_USED};
use super::order::StreamId;
use crate::allocators::interface::{PoolId, SizedGauge};
use crate::device::Stream;

/// Where a request would go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// At the start of this free block.
    Block(BlockId),
    /// At the start of a run of idle blocks, once this many of its vacant bytes are put to use.
    Gap { first: BlockId, growth_bytes: u64 },
    /// In a new segment.
    Nowhere,
}

/// The free blocks that share a plain segment with another block.
#[derive(Default)]
pub struct Splits {
    pub blocks: SizedGauge,
    pub bytes: SizedGauge,
}

#[derive(Default)]
pub struct Heap {
    blocks: Blocks,
    live: LiveTable,
    arenas: Slab<Arena>,
    arena_ids: BTreeMap<ArenaKey, ArenaId>,
    segments: Slab<Segment>,
    segment_ids: BTreeMap<u64, SegmentId>,
    /// Holds every expandable segment that has an idle page.
    listed: VecDeque<SegmentId>,
    /// All blocks but the vacant ones: what PyTorch would hold.
    nominal_bytes: u64,
    splits: Splits,
}

// Looking.
impl Heap {
    #[inline(always)]
    pub fn blocks(&self) -> &Blocks {
        &self.blocks
    }

    #[inline(always)]
    pub fn arena(&self, id: ArenaId) -> &Arena {
        &self.arenas[id as usize]
    }

    #[inline(always)]
    pub fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[id as usize]
    }

    pub fn arenas(&self) -> impl Iterator<Item = (ArenaId, &Arena)> {
        self.arenas.iter().map(|(id, arena)| (id as ArenaId, arena))
    }

    pub fn find_arena(&self, key: ArenaKey) -> Option<ArenaId> {
        self.arena_ids.get(&key).copied()
    }

    pub fn arenas_of(&self, stream: StreamId) -> impl Iterator<Item = ArenaId> {
        let first = ArenaKey { stream, pool: PoolId::GENERAL, class: Class::Small, is_expandable: false };
        self.arena_ids.range(first..).take_while(move |(key, _)| key.stream == stream).map(|(_, &id)| id)
    }

    /// By address.
    pub fn segments(&self) -> impl Iterator<Item = (SegmentId, &Segment)> {
        self.segment_ids.values().map(|&id| (id, self.segment(id)))
    }

    pub fn segment_at(&self, address: u64) -> Option<SegmentId> {
        let (_, &id) = self.segment_ids.range(..=address).next_back()?;
        (address < self.segment(id).addresses.end).then_some(id)
    }

    /// Every expandable segment that has an idle page, and some that have none. Those freed in lately come first.
    pub fn segments_with_idle_pages(&self) -> impl Iterator<Item = SegmentId> {
        self.listed.iter().rev().copied()
    }

    pub fn nominal_bytes(&self) -> u64 {
        self.nominal_bytes
    }

    pub fn splits(&mut self) -> &mut Splits {
        &mut self.splits
    }

    pub fn free_blocks(&self, arena: ArenaId, bytes_min: u64) -> impl Iterator<Item = BlockId> {
        self.arena(arena).bins.at_least(&self.blocks, bytes_min)
    }

    pub fn largest_free_bytes(&self) -> u64 {
        let general = self.arenas().filter(|(_, arena)| arena.key.pool == PoolId::GENERAL);
        general.map(|(_, arena)| arena.bins.largest_bytes(&self.blocks)).max().unwrap_or(0)
    }

    pub fn find_live(&self, address: u64) -> Option<BlockId> {
        self.live.find(&self.blocks, address)
    }

    /// The smallest free block that fits. One that ends at a vacant block counts together with it, so that the
    /// end of a segment, which can grow, is used last.
    #[inline(always)]
    pub fn best_fit(&self, arena: ArenaId, bytes: u64, fit: Fit) -> Option<BlockId> {
        let (bins, blocks) = (&self.arena(arena).bins, &self.blocks);
        let vacant_bytes_above = |id: BlockId| {
            let above = &blocks[blocks[id].above];
            if above.state == State::Vacant { above.bytes } else { 0 }
        };
        let mut best = bins.smallest(blocks, bytes)?;
        while vacant_bytes_above(best) > 0
            && let Some(next) = bins.after(blocks, best)
            && blocks[next].bytes + vacant_bytes_above(next) < blocks[best].bytes + vacant_bytes_above(best)
        {
            best = next;
        }
        (blocks[best].bytes - bytes <= fit.excess_bytes_max).then_some(best)
    }

    /// Whether memory is mapped under the first `bytes` of a free block.
    pub fn is_ready(&self, id: BlockId, bytes: u64) -> bool {
        let Block { address, segment, .. } = self.blocks[id];
        let slots = self.segment(segment).slots.as_ref();
        slots.is_none_or(|slots| slots.are_ready(slots.under(address..address + bytes)))
    }
}

// Taking and freeing.
impl Heap {
    /// Cuts `bytes` from the low end of a free block. The result is pending.
    pub fn take(&mut self, id: BlockId, bytes: u64, request_bytes: u64, fit: Fit) -> BlockId {
        let Block { address, segment, .. } = self.blocks[id];
        if let Some(slots) = &mut self.segments[segment as usize].slots {
            slots.set_busy(slots.under(address..address + bytes));
        }
        self.cut(id, self.blocks[id].arena, bytes, request_bytes, fit)
    }

    /// [`Self::take`] of the best fit, if memory is mapped under it.
    #[inline(always)]
    pub fn take_ready(
        &mut self,
        arena: ArenaId,
        bytes: u64,
        request_bytes: u64,
        fit: Fit,
    ) -> Option<BlockId> {
        let id = self.best_fit(arena, bytes, fit)?;
        let Block { address, segment, .. } = self.blocks[id];
        let slots = self.segments[segment as usize].slots.as_mut();
        if !slots.is_none_or(|slots| slots.set_busy_if_ready(slots.under(address..address + bytes))) {
            return None;
        }
        Some(self.cut(id, arena, bytes, request_bytes, fit))
    }

    #[inline(always)]
    fn cut(&mut self, id: BlockId, arena: ArenaId, bytes: u64, request_bytes: u64, fit: Fit) -> BlockId {
        let (arena, free) = (&mut self.arenas[arena as usize], &self.blocks[id]);
        let rest_bytes = free.bytes - bytes;
        let has_rest = rest_bytes >= fit.remainder_bytes_min;
        if !arena.key.is_expandable {
            let old_bytes = if free.is_whole() { 0 } else { free.bytes };
            self.splits.change(arena.is_small(), [old_bytes, 0], [if has_rest { rest_bytes } else { 0 }, 0]);
        }
        arena.active_blocks += 1;
        let taken = if has_rest {
            arena.bins.resize(
                &mut self.blocks,
                id,
                rest_bytes,
                #[inline(always)]
                |blocks| blocks.split_off_low(id, bytes),
            )
        } else {
            arena.bins.remove(&mut self.blocks, id);
            id
        };
        let block = &mut self.blocks[taken];
        (block.state, block.request_bytes) = (State::Pending, request_bytes);
        taken
    }

    /// [`Self::take`], from `address` within the free block.
    pub fn take_at(
        &mut self,
        id: BlockId,
        address: u64,
        bytes: u64,
        request_bytes: u64,
        fit: Fit,
    ) -> BlockId {
        let skipped_bytes = address - self.blocks[id].address;
        let any_rest = Fit { remainder_bytes_min: 1, ..fit };
        let skipped = (skipped_bytes > 0).then(|| self.take(id, skipped_bytes, 0, any_rest));
        let taken = self.take(id, bytes, request_bytes, fit);
        skipped.into_iter().for_each(|skipped| self.put_back(skipped));
        taken
    }

    /// Makes a pending block live at its own address.
    #[inline(always)]
    pub fn publish(&mut self, id: BlockId) {
        self.blocks[id].state = State::Live;
        self.live.insert(&mut self.blocks, id);
    }

    /// Takes a block out of the live table. The caller must free it or make it pending.
    #[inline(always)]
    pub fn withdraw(&mut self, address: u64) -> Option<BlockId> {
        self.live.remove(&mut self.blocks, address)
    }

    pub fn set_state(&mut self, id: BlockId, state: State) {
        debug_assert!(!self.blocks[id].is_idle() && matches!(state, State::Special | State::Pending));
        self.blocks[id].state = state;
    }

    /// Frees a block that is in no list.
    #[inline(always)]
    pub fn free(&mut self, id: BlockId, moment: Moment) {
        let freed = self.blocks[id];
        self.arenas[freed.arena as usize].active_blocks -= 1;
        let merged = self.merge_free(id);
        let merged = &self.blocks[merged];
        let (range, below, above) = (merged.range(), merged.below, merged.above);
        let segment = &mut self.segments[freed.segment as usize];
        (segment.last_free, segment.growth.bytes) = (moment, 0);
        let Some(slots) = &mut segment.slots else {
            let sides = [freed.address - range.start, range.end - freed.end()];
            let split_bytes = if merged.is_whole() { 0 } else { merged.bytes };
            return self.splits.change(self.arenas[freed.arena as usize].is_small(), sides, [split_bytes, 0]);
        };
        if merged.bytes >= slots.slot_bytes() {
            let (inside, under) = (slots.inside(range), slots.under(freed.range()));
            let emptied = inside.start.max(under.start)..inside.end.min(under.end);
            if !emptied.is_empty() {
                slots.set_idle(emptied, moment);
                if !segment.is_listed {
                    self.list(freed.segment);
                }
            }
        }
        if self.blocks[below].is_measured | self.blocks[above].is_measured {
            self.forget_lengths([below, above]);
        }
    }

    /// Undoes [`Self::take`].
    pub fn put_back(&mut self, id: BlockId) {
        // A neighbour's free may have gone unnoted in a slot that this block kept busy.
        self.free(id, self.segment(self.blocks[id].segment).last_free);
    }

    /// Makes a block that is in no list free, and returns what it has merged into.
    #[inline(always)]
    fn merge_free(&mut self, id: BlockId) -> BlockId {
        let Block { below, above, bytes, arena, .. } = self.blocks[id];
        let (bins, blocks) = (&mut self.arenas[arena as usize].bins, &mut self.blocks);
        let joins_below = blocks[below].state == State::Free;
        // A neighbour that grows often stays in its bin, so it is the one to keep.
        if blocks[above].state == State::Free {
            if joins_below {
                bins.remove(blocks, below);
                blocks.absorb_below(id);
            }
            bins.resize(blocks, above, blocks[above].bytes + blocks[id].bytes, |blocks| {
                blocks.absorb_below(above)
            });
            above
        } else if joins_below {
            bins.resize(blocks, below, blocks[below].bytes + bytes, |blocks| blocks.absorb_above(below));
            below
        } else {
            blocks[id].state = State::Free;
            bins.insert(blocks, id);
            id
        }
    }
}

// Vacant blocks.
impl Heap {
    /// PyTorch's choice: the best fit, or else the lowest run of idle blocks that is long enough.
    pub fn find_place(&mut self, arena: ArenaId, bytes: u64, fit: Fit) -> Place {
        if let Some(id) = self.best_fit(arena, bytes, fit) {
            return Place::Block(id);
        }
        let segments = if self.arena(arena).key.is_expandable { self.arena(arena).segments.len() } else { 0 };
        let mut gaps =
            (0..segments).filter_map(|index| self.find_gap(self.arena(arena).segments[index], bytes));
        let Some(first) = gaps.next() else { return Place::Nowhere };
        Place::Gap { first, growth_bytes: self.growth(first, bytes).map(|(_, bytes)| bytes).sum() }
    }

    fn find_gap(&mut self, segment: SegmentId, bytes: u64) -> Option<BlockId> {
        loop {
            let mut first = self.segment(segment).gaps.first_with(bytes)?;
            while self.blocks[self.blocks[first].below].is_idle() {
                first = self.blocks[first].below;
            }
            let (start, mut run) = (self.blocks[first].address, Vec::new());
            for id in self.blocks.idle_from(first) {
                if self.blocks[id].end() - start >= bytes {
                    return Some(first);
                }
                run.push(id);
            }
            let run_bytes = run.iter().map(|&id| self.blocks[id].bytes).sum();
            run.retain(|&id| self.blocks[id].state == State::Vacant);
            run.into_iter().for_each(|id| self.note_length(id, Some(run_bytes)));
        }
    }

    /// The vacant blocks under `bytes` from the start of `first`, and how much of each is needed.
    fn growth(&self, first: BlockId, bytes: u64) -> impl Iterator<Item = (BlockId, u64)> {
        let Block { address, segment, .. } = self.blocks[first];
        let slots = self.segment(segment).slots();
        let end = slots.address_of(slots.under(address..address + bytes).end);
        let run = self.blocks.idle_from(first).map(|id| (id, &self.blocks[id]));
        run.take_while(move |(_, block)| block.address < end)
            .filter(|(_, block)| block.state == State::Vacant)
            .map(move |(id, block)| (id, block.end().min(end) - block.address))
    }

    /// Turns a [`Place::Gap`] into a free block of at least `bytes`.
    pub fn grow(&mut self, first: BlockId, block_bytes: u64) {
        for (mut id, bytes) in self.growth(first, block_bytes).collect::<Vec<_>>() {
            self.remove_gap(id);
            if bytes < self.blocks[id].bytes {
                let rest = id;
                id = self.blocks.split_off_low(rest, bytes);
                self.note_length(rest, None);
            }
            let segment = &mut self.segments[self.blocks[id].segment as usize];
            segment.growth.note(bytes, block_bytes);
            let slots = segment.slots.as_mut().expect("only expandable segments have vacant blocks");
            slots.set_vacant(slots.under(self.blocks[id].range()), false);
            self.nominal_bytes += bytes;
            self.merge_free(id);
        }
    }

    /// Makes every whole slot in an arena's free blocks vacant, as PyTorch does when it empties its cache, and
    /// returns their number. Their pages stay.
    pub fn trim(&mut self, arena: ArenaId) -> usize {
        let mut trimmed_slots = 0;
        for id in self.free_blocks(arena, SLOT_UNIT_BYTES).collect::<Vec<_>>() {
            let block = self.blocks[id];
            let Some(slots) = &mut self.segments[block.segment as usize].slots else { break };
            let inside = slots.inside(block.range());
            if inside.is_empty() {
                continue;
            }
            let (start, end) = (slots.address_of(inside.start), slots.address_of(inside.end));
            trimmed_slots += inside.len();
            slots.set_vacant(inside, true);
            self.nominal_bytes -= end - start;
            let bins = &mut self.arenas[arena as usize].bins;
            bins.remove(&mut self.blocks, id);
            if start > block.address {
                let low = self.blocks.split_off_low(id, start - block.address);
                bins.insert(&mut self.blocks, low);
            }
            let vacant = if end < block.end() { self.blocks.split_off_low(id, end - start) } else { id };
            if vacant != id {
                bins.insert(&mut self.blocks, id);
            }
            self.make_vacant(vacant);
        }
        trimmed_slots
    }

    fn make_vacant(&mut self, id: BlockId) {
        let Block { below, above, .. } = self.blocks[id];
        if self.blocks[above].state == State::Vacant {
            self.remove_gap(above);
            self.blocks.absorb_above(id);
        }
        if self.blocks[below].state == State::Vacant {
            self.remove_gap(below);
            self.blocks.absorb_below(id);
        }
        self.blocks[id].state = State::Vacant;
        self.note_length(id, None);
    }

    fn note_length(&mut self, id: BlockId, run_bytes: Option<u64>) {
        let block = &mut self.blocks[id];
        block.is_measured = run_bytes.is_some();
        let segment = &mut self.segments[block.segment as usize];
        segment.gaps.set(segment.slots().slot_of(block.address), id, run_bytes.unwrap_or(u64::MAX));
    }

    fn remove_gap(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        block.is_measured = false;
        let segment = &mut self.segments[block.segment as usize];
        segment.gaps.remove(segment.slots().slot_of(block.address));
    }

    #[cold]
    fn forget_lengths(&mut self, ids: [BlockId; 2]) {
        for id in ids {
            if self.blocks[id].is_measured {
                self.note_length(id, None);
            }
        }
    }
}

// Arenas and segments.
impl Heap {
    /// The arena with this key, made on first use.
    pub fn open_arena(&mut self, key: ArenaKey, handle: Stream, handle_is_certain: bool) -> ArenaId {
        *self.arena_ids.entry(key).or_insert_with(|| {
            let (segments, bins) = Default::default();
            self.arenas.insert(Arena { key, handle, handle_is_certain, active_blocks: 0, segments, bins })
                as ArenaId
        })
    }

    pub fn set_handle(&mut self, stream: StreamId, handle: Stream, is_certain: bool) {
        for id in self.arenas_of(stream).collect::<Vec<_>>() {
            let arena = &mut self.arenas[id as usize];
            (arena.handle, arena.handle_is_certain) = (handle, is_certain);
        }
    }

    pub fn remove_empty_arenas(&mut self) {
        self.arenas
            .retain(|_, arena| !arena.segments.is_empty() || self.arena_ids.remove(&arena.key).is_none());
    }

    /// Adds a plain segment as a free block, or with `slot_bytes` an expandable one as a vacant block.
    pub fn add_segment(&mut self, arena: ArenaId, addresses: Range<u64>, slot_bytes: Option<u64>) {
        let (address, bytes) = (addresses.start, addresses.end - addresses.start);
        let segment = self.segments.insert(Segment {
            addresses,
            arena,
            last_free: NEVER_USED,
            growth: Default::default(),
            pins: 0,
            slots: slot_bytes.map(|slot_bytes| Slots::new(address, slot_bytes)),
            is_listed: false,
            gaps: Default::default(),
        }) as SegmentId;
        self.segment_ids.insert(address, segment);
        self.arenas[arena as usize].segments.push(segment);
        let id = self.blocks.add(Block { address, bytes, arena, segment, ..Block::default() });
        if slot_bytes.is_some() {
            self.make_vacant(id);
        } else {
            self.nominal_bytes += bytes;
            self.merge_free(id);
        }
    }

    /// The one block of an expandable segment that is wholly vacant.
    pub fn vacant_whole(&self, segment: SegmentId) -> Option<BlockId> {
        self.segment(segment).gaps.first_with(1).filter(|&id| self.blocks[id].is_whole())
    }

    /// Removes the segment that an idle block covers wholly.
    pub fn remove_segment(&mut self, id: BlockId) {
        let Block { address, bytes, arena, segment, state, .. } = self.blocks[id];
        let arena = &mut self.arenas[arena as usize];
        if state == State::Free {
            arena.bins.remove(&mut self.blocks, id);
            self.nominal_bytes -= bytes;
        }
        self.blocks.remove(id);
        // The newest go first, and there may be thousands.
        let index = arena.segments.iter().rposition(|&other| other == segment).expect("it is its arena's");
        arena.segments.remove(index);
        self.segment_ids.remove(&address);
        if self.segments.remove(segment as usize).is_listed {
            self.listed.retain(|&other| other != segment);
        }
    }

    pub fn set_pins(&mut self, segment: SegmentId, pins: u64) {
        self.segments[segment as usize].pins = pins;
    }

    pub fn set_backing(&mut self, segment: SegmentId, slot: usize, backing: Backing) {
        let target = &mut self.segments[segment as usize];
        let slots = target.slots.as_mut().expect("the segment is expandable");
        slots.set_backing(slot, backing);
        if !target.is_listed && backing > Backing::Nothing && slots.are_idle(slot..slot + 1) {
            self.list(segment);
        }
    }

    #[cold]
    fn list(&mut self, segment: SegmentId) {
        self.segments[segment as usize].is_listed = true;
        self.listed.push_back(segment);
    }

    /// Takes turns through a few of [`Self::segments_with_idle_pages`], and drops those that have none.
    pub fn review_listed(&mut self, count: usize) {
        for _ in 0..count.min(self.listed.len()) {
            let Some(id) = self.listed.pop_front() else { break };
            let segment = &mut self.segments[id as usize];
            let has_idle_pages = segment.slots().idle_with_memory().next().is_some();
            segment.is_listed = has_idle_pages;
            self.listed.extend(segment.is_listed.then_some(id));
        }
    }
}

impl Splits {
    /// Replaces blocks of the first sizes by blocks of the second, in one step. Size 0 is no block.
    #[inline(never)]
    fn change(&mut self, is_small: bool, old_bytes: [u64; 2], new_bytes: [u64; 2]) {
        let count = |sizes: [u64; 2]| u64::from(sizes[0] > 0) + u64::from(sizes[1] > 0);
        for (gauge, old, new) in [
            (&mut self.blocks, count(old_bytes), count(new_bytes)),
            (&mut self.bytes, old_bytes[0] + old_bytes[1], new_bytes[0] + new_bytes[1]),
        ] {
            if new > old { gauge.increase(is_small, new - old) } else { gauge.decrease(is_small, old - new) }
        }
    }
}
