//! Addresses: which are live, free or vacant. Nothing here calls the driver or knows of stream order.
//!
//! The choice of address is PyTorch's, to the byte, and takes no notice of which pages are mapped. So the pages
//! under our live blocks are among those that PyTorch would hold, and what fits there fits here.

mod arena;
mod bins;
mod block;
mod gaps;
mod live;
mod segments;
mod slots;
mod vacant;

use std::collections::{BTreeMap, VecDeque};

use slab::Slab;

pub use self::arena::{Arena, ArenaKey, Class, Fit, Segment, Splits};
pub use self::block::{ArenaId, Block, BlockId, Blocks, SegmentId, State};
use self::live::LiveTable;
pub use self::slots::{Backing, SLOT_UNIT_BYTES, Slots};
use super::moment::Moment;
use super::order::StreamId;
use crate::allocators::interface::PoolId;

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
        self.arena(arena).bins.at_least(self.blocks.nodes(), bytes_min)
    }

    pub fn largest_free_bytes(&self) -> u64 {
        let general = self.arenas().filter(|(_, arena)| arena.key.pool == PoolId::GENERAL);
        general.map(|(_, arena)| arena.bins.largest_bytes(self.blocks.nodes())).max().unwrap_or(0)
    }

    pub fn find_live(&self, address: u64) -> Option<BlockId> {
        self.live.find(self.blocks.nodes(), address)
    }

    pub fn best_fit(&self, arena: ArenaId, bytes: u64, fit: Fit) -> Option<BlockId> {
        self.arena(arena).best_fit(self.blocks.nodes(), bytes, fit)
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
        let Block { address, segment, arena, .. } = self.blocks[id];
        if let Some(slots) = &mut self.segments[segment as usize].slots {
            slots.set_busy(slots.under(address..address + bytes));
        }
        let taken =
            self.arenas[arena as usize].cut(&mut self.blocks.edit_to_add(), id, bytes, fit, &mut self.splits);
        let block = &mut self.blocks[taken];
        (block.state, block.request_bytes) = (State::Pending, request_bytes);
        taken
    }

    /// Makes the start of the best fit live, if memory is mapped under it, and returns its address and size.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        arena: ArenaId,
        bytes: u64,
        request_bytes: u64,
        fit: Fit,
    ) -> Option<(u64, u64)> {
        let (arena, mut editor) = (&mut self.arenas[arena as usize], self.blocks.edit_to_add());
        let id = arena.best_fit(editor.nodes, bytes, fit)?;
        let Block { address, segment, .. } = editor.nodes[id];
        let slots = self.segments[segment as usize].slots.as_mut();
        if !slots.is_none_or(|slots| slots.set_busy_if_ready(slots.under(address..address + bytes))) {
            return None;
        }
        let taken = arena.cut(&mut editor, id, bytes, fit, &mut self.splits);
        let block = &mut editor.nodes[taken];
        (block.state, block.request_bytes) = (State::Live, request_bytes);
        let bytes = block.bytes;
        self.live.insert(editor.nodes, taken);
        Some((address, bytes))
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
        self.live.insert(self.blocks.edit().nodes, id);
    }

    /// Takes a block out of the live table. The caller must free it or make it pending.
    #[inline(always)]
    pub fn withdraw(&mut self, address: u64) -> Option<BlockId> {
        self.live.remove(self.blocks.edit().nodes, address)
    }

    pub fn set_state(&mut self, id: BlockId, state: State) {
        debug_assert!(!self.blocks[id].is_idle() && matches!(state, State::Special | State::Pending));
        self.blocks[id].state = state;
    }

    /// Frees a block that is in no list.
    #[inline(always)]
    pub fn free(&mut self, id: BlockId, moment: Moment) {
        let mut editor = self.blocks.edit();
        let Block { address, bytes, arena, segment: segment_id, .. } = editor.nodes[id];
        let arena = &mut self.arenas[arena as usize];
        arena.active_blocks -= 1;
        arena.merge_free(&mut editor, id);
        let merged = &editor.nodes[id];
        let (range, below, above) = (merged.range(), merged.below, merged.above);
        let segment = &mut self.segments[segment_id as usize];
        segment.last_free = moment;
        let Some(slots) = &mut segment.slots else {
            let sides = [address - range.start, range.end - (address + bytes)];
            let split_bytes = if merged.is_whole() { 0 } else { merged.bytes };
            return self.splits.change(arena.is_small(), sides, [split_bytes, 0]);
        };
        let is_measured = editor.nodes[below].is_measured | editor.nodes[above].is_measured;
        if merged.bytes >= slots.slot_bytes() {
            // A slot that the block shares is emptied only if the rest of it is free too.
            let under = slots.under(address..address + bytes);
            let first = under.start + usize::from(slots.address_of(under.start) < range.start);
            let end = under.end - usize::from(slots.address_of(under.end) > range.end);
            if first < end {
                slots.set_idle(first..end, moment);
                if !segment.is_listed {
                    self.list(segment_id);
                }
            }
        }
        if is_measured {
            self.forget_lengths([below, above]);
        }
    }

    /// Undoes [`Self::take`].
    pub fn put_back(&mut self, id: BlockId) {
        // A neighbour's free may have gone unnoted in a slot that this block kept busy.
        self.free(id, self.segment(self.blocks[id].segment).last_free);
    }
}
