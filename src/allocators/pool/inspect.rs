//! Reports on the pool's state.

use std::ops::Range;

use super::engine::Engine;
use super::heap::{Block, Class, State};
use crate::allocators::error::OutOfMemory;
use crate::allocators::interface::{
    BlockSnapshot, BlockState, MemoryAction, SegmentSnapshot, SizedGauge, Snapshot, Stats,
};
use crate::device::Stream;

/// Moves a gauge to a sampled value.
fn set_current(gauge: &mut SizedGauge, is_small: bool, value: u64) {
    let current = if is_small { gauge.small.current } else { gauge.large.current };
    gauge.decrease(is_small, current.saturating_sub(value));
    gauge.increase(is_small, value.saturating_sub(current));
}

impl Engine {
    pub fn stats(&mut self) -> Stats {
        for is_small in [false, true] {
            let arenas = self.heap.arenas.iter();
            let arenas =
                arenas.filter(|(_, arena)| !arena.has_pages && (arena.class == Class::Small) == is_small);
            let blocks = arenas.flat_map(|(arena, _)| self.heap.free_blocks_of_arena(arena, 0));
            let splits = blocks.map(|id| &self.heap.blocks[id]).filter(|block| !block.is_whole());
            let (count, bytes) =
                splits.fold((0, 0), |(count, bytes), block| (count + 1, bytes + block.bytes));
            set_current(&mut self.stats.inactive_split_blocks, is_small, count);
            set_current(&mut self.stats.inactive_split_bytes, is_small, bytes);
        }
        let mut stats = Stats {
            largest_free_block_bytes: self.heap.largest_free_bytes(),
            limit_bytes: self.budget.limit_bytes,
            stream_waits: self.streams.stream_waits,
            mappings: self.pages.mappings.len() as u64,
            ..self.stats.clone()
        };
        self.tally.write_into(&mut stats);
        stats
    }

    /// Counts and announces a failed request.
    pub fn out_of_memory(&mut self, request_bytes: u64, handle: Stream) -> OutOfMemory {
        let device_free_bytes = self.device.memory_info().map_or(0, |info| info.free_bytes);
        self.stats.out_of_memory_errors += 1;
        self.emit(MemoryAction::OutOfMemory, device_free_bytes, request_bytes, handle);
        OutOfMemory {
            device: self.device.ordinal(),
            request_bytes,
            live_bytes: self.tally.live_request_bytes(),
            held_bytes: self.held_bytes(),
            largest_free_block_bytes: self.heap.largest_free_bytes(),
            limit_bytes: self.budget.limit_bytes,
            device_free_bytes,
            device_total_bytes: self.budget.device_total_bytes,
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        let blocks = &self.heap.blocks;
        let is_backed = |block: &Block| !matches!(block.state, State::Unused | State::Vacant);
        let firsts = blocks.iter().filter(|(_, block)| is_backed(block) && !is_backed(&blocks[block.below]));
        let segment_from = |(_, first): (_, &Block)| {
            let run = std::iter::successors(Some(first), |block| {
                Some(&blocks[block.above]).filter(|above| is_backed(above))
            });
            let blocks: Vec<BlockSnapshot> = run.map(|block| self.block_snapshot(block)).collect();
            let arena = &self.heap.arenas[self.heap.lane(first.lane).arena];
            SegmentSnapshot {
                address: first.address,
                bytes: blocks.iter().map(|block| block.bytes).sum(),
                stream: blocks[0].stream,
                pool: arena.pool,
                is_small: arena.class == Class::Small,
                is_expandable: arena.has_pages,
                blocks,
            }
        };
        let mut segments: Vec<SegmentSnapshot> = firsts.map(segment_from).collect();
        segments.sort_by_key(|segment| segment.address);
        Snapshot { device: self.device.ordinal(), segments }
    }

    fn block_snapshot(&self, block: &Block) -> BlockSnapshot {
        let (state, requested_bytes) = match block.state {
            State::Free => (BlockState::Free, 0),
            State::Pending => (BlockState::PendingFree, block.request_bytes()),
            _ => (BlockState::Allocated, block.request_bytes()),
        };
        let stream = self.heap.lane(block.lane).handle.snapshot_id();
        BlockSnapshot { address: block.address, bytes: block.bytes, requested_bytes, stream, state }
    }

    pub fn segment_of(&mut self, address: u64) -> Option<Range<u64>> {
        let byte = address..address.checked_add(1)?;
        if let Some(segment) = self.segments.containing(&byte) {
            return Some(segment.address..segment.address + segment.bytes);
        }
        // The run of pages in use is what the vacant blocks leave of the range.
        let (&base, &range_bytes) = self.pages.ranges.range(..=address).next_back()?;
        let mut run = base..base + range_bytes;
        for (_, arena) in &self.heap.arenas {
            let below = arena.vacant.range(base..=address).next_back();
            run.start = run.start.max(below.map_or(0, |(_, &id)| self.heap.blocks[id].end()));
            run.end = run.end.min(arena.vacant.range(address..).next().map_or(u64::MAX, |(&start, _)| start));
        }
        run.contains(&address).then_some(run)
    }
}
