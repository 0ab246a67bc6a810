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

use std::collections::BTreeMap;

use slab::Slab;

pub use self::arena::{Arena, ArenaKey, Class, Fit, Segment, Splits};
pub use self::block::{ArenaId, Block, BlockId, Blocks, SegmentId, State};
use self::live::LiveTable;
pub use self::slots::{Backing, SLOT_UNIT_BYTES, Slots};
use crate::allocators::interface::PoolId;
use crate::allocators::order::{Moment, NEVER_USED};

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

    pub fn arenas_in(&self, pool: PoolId) -> impl Iterator<Item = (ArenaId, &Arena)> {
        let first = ArenaKey { pool, stream: 0, class: Class::Small, is_expandable: false };
        let ids = self.arena_ids.range(first..).take_while(move |(key, _)| key.pool == pool);
        ids.map(|(_, &id)| (id, self.arena(id)))
    }

    #[inline]
    pub fn arena_of(&self, id: BlockId) -> &Arena {
        self.arena(self.blocks[id].arena)
    }

    /// By address.
    pub fn segments(&self) -> impl Iterator<Item = (SegmentId, &Segment)> {
        self.segment_ids.values().map(|&id| (id, self.segment(id)))
    }

    pub fn segment_at(&self, address: u64) -> Option<SegmentId> {
        let (_, &id) = self.segment_ids.range(..=address).next_back()?;
        (address < self.segment(id).addresses.end).then_some(id)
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
        let general = self.arenas_in(PoolId::GENERAL);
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
        let block = &self.blocks[id];
        self.segment(block.segment).is_ready(block.address..block.address + bytes)
    }
}

// Taking and freeing.
impl Heap {
    /// Cuts `bytes` from the low end of a free block. The result is pending.
    pub fn take(&mut self, id: BlockId, bytes: u64, request_bytes: u64, fit: Fit) -> BlockId {
        let arena = self.blocks[id].arena;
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
        if arena.unready_slots > 0 && !self.segments[segment as usize].is_ready(address..address + bytes) {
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

    /// Makes a pending block live.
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

    pub fn set_recorded(&mut self, id: BlockId) {
        self.blocks[id].state = State::Recorded;
    }

    pub fn set_pending(&mut self, id: BlockId, is_ordered: bool) {
        (self.blocks[id].state, self.blocks[id].is_ordered) = (State::Pending, is_ordered);
    }

    /// Frees a block that is in no list, at the newest moment.
    #[inline(always)]
    pub fn free(&mut self, id: BlockId, now: Moment) {
        self.merge(id, now).last_unordered_free = now;
    }

    /// The same, for a free that follows every use of the block.
    #[inline(always)]
    pub fn free_ordered(&mut self, id: BlockId, now: Moment) {
        self.merge(id, now).last_ordered_free = now;
    }

    /// Frees a pending block. Its neighbours may have been freed meanwhile.
    pub fn complete(&mut self, id: BlockId, moment: Moment) {
        let is_ordered = self.blocks[id].is_ordered;
        let arena = self.merge(id, self.newest_beside(id).max(moment));
        let last = if is_ordered { &mut arena.last_ordered_free } else { &mut arena.last_unordered_free };
        *last = moment.max(*last);
    }

    /// Undoes [`Self::take`].
    pub fn put_back(&mut self, id: BlockId) {
        self.merge(id, self.newest_beside(id).max(self.blocks[id].last_free));
    }

    fn newest_beside(&self, id: BlockId) -> Moment {
        let neighbours = [self.blocks[id].below, self.blocks[id].above].map(|id| &self.blocks[id]);
        let free = neighbours.into_iter().filter(|block| block.state == State::Free);
        free.map(|block| block.last_free).max().unwrap_or(NEVER_USED)
    }

    #[inline(always)]
    fn merge(&mut self, id: BlockId, moment: Moment) -> &mut Arena {
        let mut editor = self.blocks.edit();
        let Block { address, bytes, arena: arena_id, .. } = editor.nodes[id];
        let arena = &mut self.arenas[arena_id as usize];
        arena.active_blocks -= 1;
        arena.merge_free(&mut editor, id, moment);
        let merged = &editor.nodes[id];
        let (below, above) = (merged.below, merged.above);
        if !arena.key.is_expandable {
            let sides = [address - merged.address, merged.end() - (address + bytes)];
            let split_bytes = if merged.is_whole() { 0 } else { merged.bytes };
            self.splits.change(arena.is_small(), sides, [split_bytes, 0]);
        } else if editor.nodes[below].is_measured | editor.nodes[above].is_measured {
            self.forget_lengths([below, above]);
        }
        &mut self.arenas[arena_id as usize]
    }
}
