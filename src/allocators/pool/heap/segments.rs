//! Arenas and segments, as they come and go.

use super::{Arena, ArenaId, ArenaKey, Backing, Block, BlockId, Heap, Segment, SegmentId, Slots, State};
use crate::allocators::pool::moment::NEVER_USED;
use crate::allocators::pool::order::StreamId;
use crate::device::Stream;
use std::ops::Range;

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
            pins: 0,
            slots: slot_bytes.map(|slot_bytes| Slots::new(address, slot_bytes)),
            is_listed: false,
            gaps: Default::default(),
        }) as SegmentId;
        self.segment_ids.insert(address, segment);
        self.arenas[arena as usize].segments.push(segment);
        let id = self.blocks.edit_to_add().add(Block { address, bytes, arena, segment, ..Block::default() });
        if slot_bytes.is_some() {
            self.make_vacant(id);
        } else {
            self.nominal_bytes += bytes;
            self.arenas[self.blocks[id].arena as usize].merge_free(&mut self.blocks.edit(), id);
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
            arena.bins.remove(self.blocks.edit().nodes, id);
            self.nominal_bytes -= bytes;
        }
        self.blocks.edit().remove(id);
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
    pub(super) fn list(&mut self, segment: SegmentId) {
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
