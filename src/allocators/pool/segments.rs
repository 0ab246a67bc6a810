//! The plain backing: segments from `cuMemAlloc`, or from a private pool's own source.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::engine::Engine;
use super::heap::{ArenaId, BlockId};
use super::miss::{Demand, Shortage};
use super::streams::FINISHED;
use crate::allocators::interface::{MemoryAction, SegmentSource, segment_bytes};
use crate::device::{Device, DeviceError, DeviceResult, Stream};
use crate::support::units::MIB;

pub struct Segment {
    pub address: u64,
    pub bytes: u64,
    pub is_small: bool,
    pub pins: u64,
    source: Option<Arc<dyn SegmentSource>>,
}

impl Segment {
    /// May wait for the device, so it runs without the pool's lock.
    pub fn free(&self, device: &dyn Device) -> DeviceResult<()> {
        match &self.source {
            Some(source) => source.free(self.address, self.bytes),
            None => device.free(self.address)?,
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Segments {
    pub by_address: BTreeMap<u64, Segment>,
    /// Still held but serving nobody: the driver refused to take them back.
    pub orphans: Vec<Segment>,
}

impl Segments {
    pub fn containing(&mut self, addresses: &Range<u64>) -> Option<&mut Segment> {
        let (_, segment) = self.by_address.range_mut(..=addresses.start).next_back()?;
        (addresses.end <= segment.address + segment.bytes).then_some(segment)
    }
}

impl Engine {
    /// `None` if it would take more than the demand's room.
    pub fn add_segment(&mut self, demand: Demand) -> Result<Option<BlockId>, Shortage> {
        let lane = self.heap.lane(demand.lane);
        let (arena, is_small, handle) = (lane.arena, lane.is_small, lane.handle);
        let sizes = [segment_bytes(demand.bytes, &self.config), demand.bytes.next_multiple_of(2 * MIB)];
        let Some(bytes) = sizes.into_iter().find(|bytes| (demand.bytes..=demand.room_bytes).contains(bytes))
        else {
            return Ok(None);
        };
        let source = self.private_pools.source(self.heap.arenas[arena].pool);
        let address = match &source {
            Some(source) => source.allocate(bytes, handle).ok_or(DeviceError::OutOfMemory)?,
            None => self.device.allocate(bytes)?,
        };
        self.segments.by_address.insert(address, Segment { address, bytes, is_small, pins: 0, source });
        self.stats.segments.increase(is_small, 1);
        self.stats.reserved_bytes.increase(is_small, bytes);
        self.stats.device_allocations += 1;
        self.private_pools.add_held(self.heap.arenas[arena].pool, bytes);
        self.emit(MemoryAction::SegmentAlloc, address, bytes, handle);
        let id = self.heap.add_whole(address..address + bytes);
        Ok(Some(self.heap.make_free(id, demand.lane, FINISHED)))
    }

    /// Whether a free block is a whole segment that may go back to the driver.
    pub fn is_idle_segment(&self, id: BlockId) -> bool {
        let block = &self.heap.blocks[id];
        block.is_whole()
            && self.segments.by_address.get(&block.address).is_some_and(|segment| segment.pins == 0)
    }

    /// Takes an idle segment out of use. It counts as held until [`Self::note_segment_freed`].
    pub fn detach_segment(&mut self, id: BlockId, arena: ArenaId) -> Segment {
        let range = self.heap.blocks[id].range();
        self.heap.carve(id, arena, range.clone());
        self.heap.blocks.remove(id);
        self.private_pools.remove_held(self.heap.arenas[arena].pool, range.end - range.start);
        self.segments.by_address.remove(&range.start).expect("an idle segment")
    }

    pub fn note_segment_freed(&mut self, segment: &Segment) {
        self.stats.segments.decrease(segment.is_small, 1);
        self.stats.reserved_bytes.decrease(segment.is_small, segment.bytes);
        self.stats.device_frees += 1;
        self.emit(MemoryAction::SegmentFree, segment.address, segment.bytes, Stream::LEGACY);
    }
}
