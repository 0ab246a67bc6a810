//! What a lane tries, in order, when it has no block for a request. Nothing here waits for the device.
//!
//! 1. Its own blocks again, after pending frees have completed.
//! 2. Other streams' finished blocks.
//! 3. New memory within the budget, or else idle pages moved to one place.
//! 4. The same behind a wait on other streams.
//! 5. New memory past the budget.

use super::engine::Engine;
use super::heap::{BlockId, LaneId};
use super::sharing::Reach;
use crate::device::DeviceError;

/// Why a miss was not served.
#[derive(Debug)]
pub enum Shortage {
    /// There is no room without waiting for the device.
    NoRoom,
    /// Garbage collection wants to free segments, down to this many held bytes, before the pool grows.
    Collect {
        held_bytes_max: u64,
    },
    Device(DeviceError),
}

impl From<DeviceError> for Shortage {
    fn from(error: DeviceError) -> Self {
        if error == DeviceError::OutOfMemory { Self::NoRoom } else { Self::Device(error) }
    }
}

/// A request on its way to new memory.
#[derive(Clone, Copy)]
pub struct Demand {
    pub lane: LaneId,
    pub bytes: u64,
    pub reach: Reach,
    /// How much may be newly taken from the driver while idle memory could serve instead.
    pub budget_room_bytes: u64,
    /// How much may be taken at all.
    pub room_bytes: u64,
}

impl Engine {
    /// Returns a free block of `lane` that holds `bytes`.
    #[cold]
    pub fn serve_miss(&mut self, lane: LaneId, bytes: u64, may_collect: bool) -> Result<BlockId, Shortage> {
        if bytes > self.budget.limit_bytes {
            return Err(Shortage::NoRoom);
        }
        self.complete_finished_frees();
        if let Some(id) = self.find_idle(lane, bytes, Reach::Ready) {
            return Ok(id);
        }
        if may_collect {
            self.collect_garbage(bytes)?;
        }
        // Other processes, and the driver itself, may leave less than the limit promises.
        let mut outcome = self.make_room(lane, bytes, u64::MAX);
        if matches!(outcome, Err(Shortage::NoRoom)) {
            let device_free_bytes = self.device.memory_info()?.free_bytes;
            outcome = self.make_room(lane, bytes, device_free_bytes);
        }
        if matches!(outcome, Err(Shortage::NoRoom)) {
            outcome = self.make_room(lane, bytes, 0);
        }
        outcome
    }

    fn find_idle(&mut self, lane: LaneId, bytes: u64, reach: Reach) -> Option<BlockId> {
        let own = |engine: &Self| engine.heap.fitting(lane, bytes).next();
        if self.heap.lane(lane).is_private {
            return own(self);
        }
        own(self).or_else(|| self.borrow(lane, bytes, reach)).or_else(|| {
            self.close_seams(lane, reach);
            own(self)
        })
    }

    fn make_room(&mut self, lane: LaneId, bytes: u64, device_free_bytes: u64) -> Result<BlockId, Shortage> {
        let room_bytes = self.budget.limit_bytes.saturating_sub(self.held_bytes()).min(device_free_bytes);
        let budget_room_bytes = self.budget_room_bytes(lane, bytes).min(room_bytes);
        let mut demand = Demand { lane, bytes, reach: Reach::Ready, budget_room_bytes, room_bytes };
        if self.may_wait(lane) {
            if let Some(id) = self.grow(Demand { room_bytes: budget_room_bytes, ..demand })? {
                return Ok(id);
            }
            demand.reach = Reach::Waiting;
            self.claim_pending_frees(self.heap.lane(lane).stream);
            if let Some(id) = self.find_idle(lane, bytes, demand.reach) {
                return Ok(id);
            }
        }
        self.grow(demand)?.ok_or(Shortage::NoRoom)
    }

    fn budget_room_bytes(&self, lane: LaneId, bytes: u64) -> u64 {
        let lane = self.heap.lane(lane);
        if lane.is_private {
            // A private pool feeds on the general pool's idle pages, but is never squeezed itself.
            return self.budget.held_bytes_max(0, false).saturating_sub(self.held_bytes());
        }
        let general_held_bytes = self.held_bytes().saturating_sub(self.private_pools.held_bytes);
        self.budget.held_bytes_max(bytes, lane.is_small).saturating_sub(general_held_bytes)
    }

    fn may_wait(&self, lane: LaneId) -> bool {
        let lane = self.heap.lane(lane);
        self.config.cross_stream_waits
            && self.streams.len() > 1
            && !lane.is_private
            && !self.streams.is_capturing(lane.handle)
    }

    /// `None` if it would take more than the demand's room.
    fn grow(&mut self, demand: Demand) -> Result<Option<BlockId>, Shortage> {
        if self.heap.arenas[self.heap.lane(demand.lane).arena].has_pages {
            self.map_pages(demand)
        } else {
            self.add_segment(demand)
        }
    }
}
