//! Memory that passes between streams: frees that wait on other streams, and claims on their idle blocks.

use super::engine::Engine;
use super::heap::{BlockId, LaneId, State};
use super::streams::{FINISHED, StreamId, StreamKey};
use crate::allocators::interface::MemoryAction;
use crate::device::Stream;
use crate::support::units::MIB;

/// How many of another stream's blocks are tried before giving up on that stream.
const BORROW_TRIES_MAX: usize = 16;
/// A stream takes at least this much at a time, so that a run of small requests makes one miss.
const BORROW_BYTES_MIN: u64 = 2 * MIB;

/// A freed block that other streams may still use.
pub struct PendingFree {
    block: BlockId,
    tick: u64,
    streams: Vec<StreamId>,
}

/// How far a lane will go to get another stream's idle memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Only what is safe as things stand.
    Ready,
    /// Also what a device-side wait makes safe.
    Waiting,
    /// Whatever has finished, for a caller that is about to give it back to the driver.
    Releasing,
}

impl Engine {
    /// Returns whether there is a live block at `address`.
    pub fn record_stream(&mut self, address: u64, handle: Stream) -> bool {
        let Some(id) = self.heap.find_live(address) else { return false };
        let stream = self.resolve(StreamKey::here(handle));
        self.record_use(id, stream);
        true
    }

    fn record_use(&mut self, id: BlockId, stream: StreamId) {
        if stream == self.heap.stream_of(id) {
            return;
        }
        let streams = self.recorded_streams.entry(id).or_default();
        if !streams.contains(&stream) {
            streams.push(stream);
            self.streams.get_mut(stream).borrowed_blocks += 1;
            self.heap.blocks[id].state = State::Shared;
        }
    }

    /// Frees a block that has left the live table. A free that was queued is not `on_time`: the streams
    /// that its caller vouched for may have gone since, so it touches none.
    #[inline(never)]
    pub fn free_with_care(&mut self, id: BlockId, named: Option<StreamKey>, on_time: bool) {
        let owner = self.heap.stream_of(id);
        let named = named.map(|key| self.resolve_at_free(key, owner, on_time));
        if let Some(stream) = named {
            self.record_use(id, stream);
        }

        let block = self.heap.blocks[id];
        let lane = self.heap.lane(block.lane);
        let (is_small, handle) = (lane.is_small, lane.handle);
        if !lane.is_private {
            self.budget.remove_live(block.bytes);
        }
        self.emit(MemoryAction::FreeRequested, block.address, block.request_bytes(), handle);
        let tick = self.streams.stamp(owner);
        if on_time && self.streams[owner].is_eager() && (named == Some(owner) || handle == Stream::PER_THREAD)
        {
            self.streams.fence_stamped(owner);
        }
        if block.state == State::Live {
            self.tally.free(is_small, block.bytes, block.request_bytes());
            self.complete_free(id, block.lane, tick);
            return;
        }

        let streams = self.recorded_streams.remove(&id).unwrap_or_default();
        for &stream in &streams {
            self.streams.restamp(stream);
            if on_time {
                self.streams.fence_stamped(stream);
            }
        }
        self.heap.blocks[id].state = State::Pending;
        self.tally.begin_pending(is_small, block.bytes, block.request_bytes());
        self.pending_frees.push(PendingFree { block: id, tick, streams });
        self.shortcut = None;
    }

    fn complete_free(&mut self, id: BlockId, lane: LaneId, tick: u64) {
        let block = self.heap.blocks[id];
        let home = self.heap.lane_mut(block.lane);
        home.active_blocks -= 1;
        let handle = home.handle;
        self.emit(MemoryAction::FreeCompleted, block.address, block.request_bytes(), handle);
        self.heap.make_free(id, lane, tick);
    }

    /// Completes each pending free for which `settle` gives a lane and a tick.
    fn settle_pending_frees(
        &mut self,
        mut settle: impl FnMut(&mut Self, &PendingFree) -> Option<(LaneId, u64)>,
    ) {
        let mut pending_frees = std::mem::take(&mut self.pending_frees);
        pending_frees.retain(|pending| {
            let Some((lane, tick)) = settle(self, pending) else { return true };
            for &stream in &pending.streams {
                self.streams.get_mut(stream).borrowed_blocks -= 1;
            }
            let block = self.heap.blocks[pending.block];
            self.tally.end_pending(self.heap.lane(block.lane).is_small, block.bytes, block.request_bytes());
            self.complete_free(pending.block, lane, tick);
            false
        });
        self.pending_frees = pending_frees;
    }

    pub fn complete_finished_frees(&mut self) {
        self.settle_pending_frees(|engine, pending| {
            let is_finished =
                pending.streams.iter().all(|&stream| engine.streams.has_finished(stream, pending.tick));
            is_finished.then(|| (engine.heap.blocks[pending.block].lane, pending.tick))
        });
    }

    /// Gives `user` the general pool's pending blocks, behind waits for the streams that still use them.
    pub fn claim_pending_frees(&mut self, user: StreamId) {
        self.settle_pending_frees(|engine, pending| {
            let home = engine.heap.lane(engine.heap.blocks[pending.block].lane);
            let (class, owner) = (engine.heap.arenas[home.arena].class, home.stream);
            let mut streams = pending.streams.iter().chain([&owner]);
            let is_ordered =
                !home.is_private && streams.all(|&other| engine.streams.order(user, other, pending.tick));
            is_ordered.then(|| (engine.general_lanes[user][class as usize], engine.streams.stamp(user)))
        });
    }

    /// Whether `lane` could have the memory of a free block.
    pub fn is_claimable(&mut self, id: BlockId, lane: LaneId, reach: Reach) -> bool {
        let block = &self.heap.blocks[id];
        if block.state != State::Free {
            return false;
        }
        let (user, owner, tick) = (self.heap.lane(lane), self.heap.lane(block.lane), block.tick());
        if reach == Reach::Releasing {
            return self.streams.has_finished(owner.stream, tick);
        }
        if block.lane == lane {
            return true;
        }
        // A graph is replayed on any stream, so order between streams says nothing about a private pool.
        if user.is_private || owner.is_private {
            return !owner.is_private && self.streams.has_finished(owner.stream, tick);
        }
        self.streams.is_ordered(user.stream, owner.stream, tick)
            || self.streams.has_finished(owner.stream, tick)
            || (reach == Reach::Waiting && self.streams.fence(owner.stream, tick))
    }

    /// Orders `lane` after the work on a claimable block, and returns the tick that its memory has there.
    pub fn order_after(&mut self, id: BlockId, lane: LaneId) -> Option<u64> {
        let (user, owner) = (self.heap.lane(lane).stream, self.heap.stream_of(id));
        let tick = self.heap.blocks[id].tick();
        if user == owner {
            Some(tick)
        } else if self.streams.is_known_finished(owner, tick) {
            Some(FINISHED)
        } else {
            self.streams.order(user, owner, tick).then(|| self.streams.stamp(user))
        }
    }

    /// Moves the first `bytes` of a claimable block of the same arena to `lane`. Returns the merged block.
    pub fn claim(&mut self, id: BlockId, lane: LaneId, bytes: u64) -> Option<BlockId> {
        let tick = self.order_after(id, lane)?;
        let claimed = self.heap.carve_fitting(id, self.heap.blocks[id].address, bytes);
        Some(self.heap.make_free(claimed, lane, tick))
    }

    /// Takes room for a request from the best-fitting claimable block of another stream.
    pub fn borrow(&mut self, lane: LaneId, bytes: u64, reach: Reach) -> Option<BlockId> {
        let others =
            self.heap.arenas[self.heap.lane(lane).arena].lanes.iter().filter(|&&other| other != lane);
        let mut candidates: Vec<BlockId> =
            others.flat_map(|&other| self.heap.fitting(other, bytes).take(BORROW_TRIES_MAX)).collect();
        candidates.sort_by_key(|&id| self.heap.blocks[id].bytes);
        let id = candidates.into_iter().find(|&id| self.is_claimable(id, lane, reach))?;
        self.claim(id, lane, bytes.max(BORROW_BYTES_MIN))
    }

    /// Merges into `lane` the claimable blocks of its arena that touch but belong to different streams.
    pub fn close_seams(&mut self, lane: LaneId, reach: Reach) {
        let arena = self.heap.lane(lane).arena;
        if !std::mem::take(&mut self.heap.arenas[arena].may_have_seams) {
            return;
        }
        let has_seam_above = |engine: &Self, id: BlockId| {
            let blocks = &engine.heap.blocks;
            blocks[id].state == State::Free && blocks[blocks[id].above].state == State::Free
        };
        let lows: Vec<BlockId> =
            self.heap.free_blocks_of_arena(arena, 0).filter(|&id| has_seam_above(self, id)).collect();
        // Whole blocks are claimed, so no node is made here: an id that was merged away stays `Unused`.
        for mut low in lows {
            while has_seam_above(self, low) {
                let high = self.heap.blocks[low].above;
                let foreign = if self.heap.blocks[low].lane == lane { high } else { low };
                let may_merge = self.is_claimable(low, lane, reach) && self.is_claimable(high, lane, reach);
                let Some(merged) = may_merge.then(|| self.claim(foreign, lane, u64::MAX)).flatten() else {
                    self.heap.arenas[arena].may_have_seams = true;
                    break;
                };
                low = merged;
            }
        }
    }
}
