//! The pool's state, and the two paths that a warm program takes through it.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::budget::Budget;
use super::heap::{ArenaId, BlockId, Class, Heap, LaneId, State};
use super::miss::Shortage;
use super::pages::PageTable;
use super::private::PrivatePools;
use super::segments::Segments;
use super::sharing::PendingFree;
use super::streams::{StreamId, StreamKey, Streams};
use super::tally::Tally;
use crate::allocators::config::Config;
use crate::allocators::interface::{
    ALIGNMENT_BYTES, MemoryAction, MemoryEvent, Observers, PoolId, REQUEST_BYTES_MAX, SMALL_BYTES_MAX, Stats,
    rounded_bytes,
};
use crate::device::{Device, DeviceResult, Stream};

/// While the device owes an answer, one allocation in this many asks for it.
const ALLOCATIONS_PER_CHORE: u32 = 32;

/// The general lanes of the stream that allocated last.
#[derive(Clone, Copy)]
pub struct Shortcut {
    pub handle: Stream,
    pub lanes: [LaneId; 3],
}

/// Everything behind the pool's lock. No method waits for the device.
pub struct Engine {
    pub config: Config,
    pub device: Arc<dyn Device>,
    pub heap: Heap,
    pub streams: Streams,
    pub pages: PageTable,
    pub segments: Segments,
    pub budget: Budget,
    pub private_pools: PrivatePools,
    /// The general pool's arenas, by class.
    pub general: [ArenaId; 3],
    /// Each stream's lanes in those arenas.
    pub general_lanes: Vec<[LaneId; 3]>,
    /// `None` whenever an allocation has more to do than take a block.
    pub shortcut: Option<Shortcut>,
    /// Requests up to this size are touched by neither `roundup_power2_divisions` nor `max_split_size_mb`.
    plain_request_bytes_max: u64,
    /// What `check_stream` was told. It outlasts a stream's slot, which an idle stream may lose.
    pub checked_handles: FxHashSet<Stream>,
    /// The other streams of each `Shared` block.
    pub recorded_streams: FxHashMap<BlockId, Vec<StreamId>>,
    pub pending_frees: Vec<PendingFree>,
    /// Set while a garbage collection waits for work up to this tick to finish.
    pub collection_owed_tick: Option<u64>,
    allocations_since_chores: u32,
    pub tally: Tally,
    /// The figures that only slow paths change.
    pub stats: Stats,
    pub observers: Observers,
}

fn plain_request_bytes_max(config: &Config) -> u64 {
    if config.roundup_divisions.iter().any(|&divisions| divisions > 1) {
        return 0;
    }
    config
        .max_split_size_bytes
        .map_or(REQUEST_BYTES_MAX, |bytes| bytes.saturating_sub(ALIGNMENT_BYTES).min(REQUEST_BYTES_MAX))
}

impl Engine {
    pub fn new(device: Arc<dyn Device>, config: Config) -> DeviceResult<Self> {
        let granularity_bytes =
            device.granularity_bytes().filter(|_| config.expandable_segments != Some(false));
        let mut heap = Heap::default();
        let general =
            Class::ALL.map(|class| heap.add_arena(PoolId::GENERAL, class, granularity_bytes.is_some()));
        Ok(Self {
            heap,
            streams: Streams::new(device.clone()),
            pages: PageTable::new(device.clone(), granularity_bytes.unwrap_or(1)),
            segments: Segments::default(),
            budget: Budget::new(&config, device.memory_info()?.total_bytes),
            private_pools: PrivatePools::default(),
            general,
            general_lanes: Vec::new(),
            shortcut: None,
            plain_request_bytes_max: plain_request_bytes_max(&config),
            checked_handles: FxHashSet::default(),
            recorded_streams: FxHashMap::default(),
            pending_frees: Vec::new(),
            collection_owed_tick: None,
            allocations_since_chores: 0,
            tally: Tally::default(),
            stats: Stats::default(),
            observers: Observers::default(),
            config,
            device,
        })
    }

    /// The warm allocation: no driver call and no heap allocation. `None` leaves everything as it was.
    #[inline(always)]
    pub fn allocate_warm(&mut self, request_bytes: u64, handle: Stream) -> Option<u64> {
        let shortcut = self.shortcut.as_ref().filter(|shortcut| shortcut.handle == handle)?;
        if !(1..=self.plain_request_bytes_max).contains(&request_bytes) || self.budget.is_due_for_review() {
            return None;
        }
        let bytes = request_bytes.next_multiple_of(ALIGNMENT_BYTES);
        // Each arm is compiled for its own class.
        if bytes <= SMALL_BYTES_MAX {
            self.take_warm(shortcut.lanes[Class::Small as usize], true, bytes, request_bytes)
        } else {
            self.take_warm(shortcut.lanes[Class::Large as usize], false, bytes, request_bytes)
        }
    }

    #[inline(always)]
    fn take_warm(&mut self, lane: LaneId, is_small: bool, bytes: u64, request_bytes: u64) -> Option<u64> {
        let (address, bytes) = self.heap.take_best_fit(lane, is_small, bytes, request_bytes)?;
        self.tally.allocate_warm(is_small, bytes, request_bytes);
        self.budget.add_live(bytes);
        Some(address)
    }

    /// Any allocation of 1 to `REQUEST_BYTES_MAX` bytes that needs no wait for the device.
    pub fn allocate(
        &mut self,
        request_bytes: u64,
        handle: Stream,
        may_collect: bool,
    ) -> Result<u64, Shortage> {
        self.streams.start_round();
        self.do_chores();
        let bytes = rounded_bytes(request_bytes, &self.config);
        let class = Class::of(bytes, &self.config);
        let stream = self.resolve(StreamKey::here(handle));
        let mut lane = self.lane_for(stream, class, self.streams[stream].is_checked);
        let mut free = self.heap.best_fit(lane, bytes);
        if free.is_none() && handle != Stream::LEGACY && !self.heap.lane(lane).is_private {
            // A miss costs driver calls anyway, so this is the moment to notice an unannounced capture.
            lane = self.lane_for(stream, class, true);
            free = self.heap.best_fit(lane, bytes);
        }
        let free = free.map_or_else(|| self.serve_miss(lane, bytes, may_collect), Ok);
        if self.streams[stream].is_eager() {
            self.streams.fence_stamped(stream);
        }
        self.shortcut =
            self.allows_shortcut(stream).then(|| Shortcut { handle, lanes: self.general_lanes[stream] });

        let (address, bytes) = self.heap.take(free?, bytes, request_bytes);
        self.tally.allocate(class == Class::Small, bytes, request_bytes);
        if !self.heap.lane(lane).is_private {
            self.budget.add_live(bytes);
        }
        self.emit(MemoryAction::Alloc, address, request_bytes, handle);
        Ok(address)
    }

    fn allows_shortcut(&self, stream: StreamId) -> bool {
        !self.streams[stream].is_eager()
            && self.observers.is_empty()
            && !self.has_chores()
            && !self.has_scopes()
    }

    fn has_chores(&self) -> bool {
        !self.pending_frees.is_empty() || self.collection_owed_tick.is_some()
    }

    fn do_chores(&mut self) {
        if self.budget.is_due_for_review() {
            self.return_loans();
        }
        self.allocations_since_chores += u32::from(self.has_chores());
        if self.allocations_since_chores == ALLOCATIONS_PER_CHORE {
            self.allocations_since_chores = 0;
            self.complete_finished_frees();
            self.resume_collection();
        }
    }

    /// Frees a live block, and returns whether there was one. `named` is a stream that the caller gave.
    ///
    /// On the block's own stream this makes no driver call and no heap allocation.
    #[inline(always)]
    pub fn free(&mut self, address: u64, named: Option<Stream>) -> bool {
        let Some(id) = self.heap.remove_live(address) else { return false };
        let block = self.heap.blocks[id];
        let lane = self.heap.lane_mut(block.lane);
        let is_plain = block.state == State::Live && !lane.frees_need_care && self.observers.is_empty();
        if !is_plain || named.is_some_and(|handle| handle != lane.handle) {
            self.free_with_care(id, named.map(StreamKey::here), true);
            return true;
        }
        lane.active_blocks -= 1;
        self.tally.free(lane.is_small, block.bytes, block.request_bytes());
        self.budget.remove_live(block.bytes);
        self.heap.make_free(id, block.lane, self.streams.next_tick());
        true
    }

    pub fn held_bytes(&self) -> u64 {
        self.stats.reserved_bytes.all.current
    }

    pub fn emit(&self, action: MemoryAction, address: u64, bytes: u64, handle: Stream) {
        self.observers.tell(MemoryEvent {
            action,
            address,
            bytes,
            stream: handle.snapshot_id(),
            pool: PoolId::GENERAL,
        });
    }
}
