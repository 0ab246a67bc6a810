//! Placement: which addresses are live, free or vacant. Nothing here calls the driver.

mod bins;
mod block;
mod lane;
mod live;

use std::ops::Range;

use slab::Slab;

use self::bins::Bins;
pub use self::block::{Block, BlockId, Blocks, State};
use self::lane::{Arena, Fit, Lane};
pub use self::lane::{ArenaId, Class, LaneId};
use self::live::LiveTable;
use super::streams::StreamId;
use crate::allocators::config::Config;
use crate::allocators::interface::PoolId;
use crate::device::Stream;

#[derive(Default)]
pub struct Heap {
    pub blocks: Blocks,
    pub arenas: Slab<Arena>,
    pub lanes: Slab<Lane>,
    live: LiveTable,
    births: u32,
}

impl Heap {
    pub fn add_arena(&mut self, pool: PoolId, class: Class, has_pages: bool) -> ArenaId {
        let (lanes, vacant) = Default::default();
        self.arenas.insert(Arena { pool, class, has_pages, lanes, vacant, may_have_seams: false })
    }

    /// Forgets an arena that has no block left.
    pub fn remove_arena(&mut self, arena: ArenaId) {
        for lane in self.arenas.remove(arena).lanes {
            self.lanes.remove(lane as usize);
        }
    }

    /// The lane of `stream` in `arena`, made on first use.
    pub fn lane_of(&mut self, arena: ArenaId, stream: StreamId, config: &Config) -> LaneId {
        let Arena { pool, class, has_pages, ref mut lanes, .. } = self.arenas[arena];
        if let Some(&lane) = lanes.iter().find(|&&lane| self.lanes[lane as usize].stream == stream) {
            return lane;
        }
        let lane = self.lanes.insert(Lane {
            arena,
            stream,
            handle: Stream::LEGACY,
            is_small: class == Class::Small,
            is_private: pool != PoolId::GENERAL,
            frees_need_care: true,
            active_blocks: 0,
            fit: Fit::new(class, has_pages, config),
            bins: Bins::default(),
        });
        lanes.push(lane as LaneId);
        lane as LaneId
    }

    #[inline]
    pub fn lane(&self, lane: LaneId) -> &Lane {
        &self.lanes[lane as usize]
    }

    #[inline]
    pub fn lane_mut(&mut self, lane: LaneId) -> &mut Lane {
        &mut self.lanes[lane as usize]
    }

    /// The stream that a block belongs to, unless it is vacant.
    pub fn stream_of(&self, id: BlockId) -> StreamId {
        self.lane(self.blocks[id].lane).stream
    }

    /// A free block for the request, in constant time. It may overlook one that [`Self::fitting`] finds.
    #[inline]
    pub fn best_fit(&self, lane: LaneId, bytes: u64) -> Option<BlockId> {
        let lane = self.lane(lane);
        let id = lane.bins.best_fit(&self.blocks, bytes, !lane.is_small)?;
        (self.blocks[id].bytes - bytes <= lane.fit.excess_bytes_max).then_some(id)
    }

    /// Every free block of the lane that may serve the request, roughly the smallest first.
    pub fn fitting(&self, lane: LaneId, bytes: u64) -> impl Iterator<Item = BlockId> {
        let excess_bytes_max = self.lane(lane).fit.excess_bytes_max;
        self.free_blocks(lane, bytes).filter(move |&id| self.blocks[id].bytes - bytes <= excess_bytes_max)
    }

    pub fn free_blocks(&self, lane: LaneId, bytes_min: u64) -> impl Iterator<Item = BlockId> {
        self.lane(lane).bins.at_least(&self.blocks, bytes_min)
    }

    pub fn free_blocks_of_arena(&self, arena: ArenaId, bytes_min: u64) -> impl Iterator<Item = BlockId> {
        self.arenas[arena].lanes.iter().flat_map(move |&lane| self.free_blocks(lane, bytes_min))
    }

    pub fn largest_free_bytes(&self) -> u64 {
        let general = self.lanes.iter().filter(|(_, lane)| !lane.is_private);
        general.map(|(_, lane)| lane.bins.largest_bytes(&self.blocks)).max().unwrap_or(0)
    }

    /// [`Self::best_fit`] and [`Self::take`] in one, for a lane that is not oversize.
    #[inline(always)]
    pub fn take_best_fit(
        &mut self,
        lane: LaneId,
        is_small: bool,
        bytes: u64,
        request_bytes: u64,
    ) -> Option<(u64, u64)> {
        let lane = &mut self.lanes[lane as usize];
        let id = lane.bins.best_fit(&self.blocks, bytes, !is_small)?;
        let taken = lane.cut(&mut self.blocks, id, is_small, bytes);
        Some(self.make_live(taken, request_bytes))
    }

    /// Makes one end of a free block live, and returns its address and size.
    pub fn take(&mut self, id: BlockId, bytes: u64, request_bytes: u64) -> (u64, u64) {
        let lane = &mut self.lanes[self.blocks[id].lane as usize];
        let taken = lane.cut(&mut self.blocks, id, lane.is_small, bytes);
        self.make_live(taken, request_bytes)
    }

    /// Makes the part of a free block at `address` live, and returns its size.
    pub fn take_at(&mut self, id: BlockId, address: u64, bytes: u64, request_bytes: u64) -> u64 {
        self.lane_mut(self.blocks[id].lane).active_blocks += 1;
        let taken = self.carve_fitting(id, address, bytes);
        self.make_live(taken, request_bytes).1
    }

    /// [Carves](Self::carve) `bytes` at `address` from a free block, with any rest too small to stand alone.
    pub fn carve_fitting(&mut self, id: BlockId, address: u64, bytes: u64) -> BlockId {
        let (end, lane) = (self.blocks[id].end(), self.lane(self.blocks[id].lane));
        let has_rest = (end - address).saturating_sub(bytes) >= lane.fit.remainder_bytes_min;
        self.carve(id, lane.arena, address..if has_rest { address + bytes } else { end })
    }

    #[inline(always)]
    fn make_live(&mut self, id: BlockId, request_bytes: u64) -> (u64, u64) {
        self.births = self.births.wrapping_add(1);
        let block = &mut self.blocks[id];
        (block.state, block.tick_or_request) = (State::Live, request_bytes);
        block.set_birth(self.births);
        let extent = (block.address, block.bytes);
        self.live.insert(&mut self.blocks, id);
        extent
    }

    pub fn find_live(&self, address: u64) -> Option<BlockId> {
        self.live.find(&self.blocks, address)
    }

    /// Takes a block out of the live table. The caller must make it free or pending.
    #[inline(always)]
    pub fn remove_live(&mut self, address: u64) -> Option<BlockId> {
        self.live.remove(&mut self.blocks, address)
    }

    /// Frees a block that is in no list into `lane`, merging it with that lane's blocks on either side.
    /// Returns the result.
    #[inline(always)]
    pub fn make_free(&mut self, id: BlockId, lane_id: LaneId, mut tick: u64) -> BlockId {
        let (lane, blocks) = (&mut self.lanes[lane_id as usize], &mut self.blocks);
        let Block { below, above, .. } = blocks[id];
        let mut merges = |neighbour: &Block| {
            if neighbour.state != State::Free {
                return false;
            }
            if neighbour.lane != lane_id {
                self.arenas[lane.arena].may_have_seams = true;
                return false;
            }
            tick = tick.max(neighbour.tick());
            true
        };
        let (merges_below, merges_above) = (merges(&blocks[below]), merges(&blocks[above]));
        // A neighbour that grows often stays in its bin, so it is the one to keep.
        let merged = if merges_above {
            blocks.absorb_below(above);
            if merges_below {
                lane.bins.remove(blocks, below);
                blocks.absorb_below(above);
            }
            above
        } else if merges_below {
            blocks.absorb_above(below);
            below
        } else {
            let block = &mut blocks[id];
            (block.state, block.lane, block.tick_or_request) = (State::Free, lane_id, tick);
            lane.bins.insert(blocks, id);
            return id;
        };
        blocks[merged].tick_or_request = tick;
        lane.bins.refile(blocks, merged);
        merged
    }

    /// Makes a block that is in no list vacant, merging it with vacant neighbours.
    pub fn make_vacant(&mut self, id: BlockId, arena: ArenaId) {
        let (vacant, blocks) = (&mut self.arenas[arena].vacant, &mut self.blocks);
        let Block { below, above, .. } = blocks[id];
        if blocks[above].state == State::Vacant {
            vacant.remove(&blocks[above].address);
            blocks.absorb_above(id);
        }
        if blocks[below].state == State::Vacant {
            blocks.absorb_below(id);
        }
        blocks[id].state = State::Vacant;
        vacant.insert(blocks[id].address, id);
    }

    /// A block in no list, for a new segment or address range.
    pub fn add_whole(&mut self, range: Range<u64>) -> BlockId {
        self.blocks.add(Block { address: range.start, bytes: range.end - range.start, ..Block::default() })
    }

    /// Cuts `range` out of a free or vacant block and returns it, in no list. What lies above keeps `id`.
    pub fn carve(&mut self, id: BlockId, arena: ArenaId, range: Range<u64>) -> BlockId {
        let Block { address, lane, state, .. } = self.blocks[id];
        let relist = |heap: &mut Self, id: BlockId| match state {
            State::Free => heap.lanes[lane as usize].bins.insert(&mut heap.blocks, id),
            _ => drop(heap.arenas[arena].vacant.insert(heap.blocks[id].address, id)),
        };
        match state {
            State::Free => self.lanes[lane as usize].bins.remove(&mut self.blocks, id),
            _ => drop(self.arenas[arena].vacant.remove(&address)),
        }
        if range.start > address {
            let low = self.blocks.split_off_low(id, range.start - address);
            relist(self, low);
        }
        if range.end == self.blocks[id].end() {
            return id;
        }
        let carved = self.blocks.split_off_low(id, range.end - range.start);
        relist(self, id);
        carved
    }

    /// Gives a vacant range to `lane` as free memory, and returns the merged block.
    pub fn fill(&mut self, range: Range<u64>, lane: LaneId, tick: u64) -> BlockId {
        let arena = self.lane(lane).arena;
        let (_, &gap) = self.arenas[arena].vacant.range(..=range.start).next_back().expect("a vacant range");
        let id = self.carve(gap, arena, range);
        self.make_free(id, lane, tick)
    }
}
