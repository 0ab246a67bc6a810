//! Everything behind the pool's lock, and the calls that are served from it alone.
//!
//! Nothing here maps memory or waits for the device. Each part keeps its own invariants behind private fields;
//! this file ties them together.

use std::ops::Range;
use std::sync::Arc;

use super::announcer::Announcer;
use super::budget::Budget;
use super::heap::{ArenaId, ArenaKey, Backing, BlockId, Class, Fit, Heap, SLOT_UNIT_BYTES, State};
use super::moment::Moment;
use super::order::{Coverage, Order, StreamId, StreamKey};
use super::pages::PageTable;
use super::pending::PendingFrees;
use super::private::PrivatePools;
use super::ration::Ration;
use super::tally::Tally;
use super::windows::Windows;
use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    ALIGNMENT_BYTES, MemoryAction, PoolId, REQUEST_BYTES_MAX, SMALL_BYTES_MAX, Stats, rounded_bytes,
};
use crate::device::{Device, DeviceResult, Stream};

/// A smaller job could save too little by sharing between streams to be worth a single event.
const SHARING_JOB_BYTES_MIN: u64 = 4 << 30;
const FREES_PER_BARRIER: u64 = 64;
/// Regular barriers stop after this many frees with no sharing. The recordings' steps have up to 11,000.
const SHARING_FREES: u64 = 1 << 15;

/// An allocation, once its size is rounded and its arena is known.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub bytes: u64,
    pub request_bytes: u64,
    pub arena: ArenaId,
    pub key: ArenaKey,
    pub fit: Fit,
}

/// A plain segment that serves nobody any more, on its way back to the driver or its source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeavingSegment {
    pub addresses: Range<u64>,
    pub pool: PoolId,
    pub is_small: bool,
}

/// The general pool's arenas for a stream that allocated lately.
#[derive(Clone, Copy)]
struct Shortcut {
    handle: Stream,
    small: ArenaId,
    large: ArenaId,
}

pub struct Books {
    pub config: Config,
    pub device: Arc<dyn Device>,
    /// What pages must be multiples of; `None` if the device has none.
    pub page_unit_bytes: Option<u64>,
    pub heap: Heap,
    pub pages: PageTable,
    pub windows: Windows,
    pub leaving: Vec<LeavingSegment>,
    pub order: Order,
    pub pending: PendingFrees,
    pub private: PrivatePools,
    pub budget: Budget,
    pub ration: Ration,
    pub tally: Tally,
    /// The figures that only misses change.
    pub stats: Stats,
    pub announcer: Announcer,
    /// Newest first. Empty whenever an allocation has more to do than take a block.
    shortcuts: [Option<Shortcut>; 4],
    /// Requests up to this size are touched by neither `roundup_power2_divisions` nor `max_split_size_mb`.
    plain_request_bytes_max: u64,
    large_fit: Fit,
    /// While pages pass between streams: when the next barrier is due, and when to stop.
    barrier_due: Moment,
    barriers_end: Moment,
}

impl Books {
    pub fn new(device: Arc<dyn Device>, config: Config) -> DeviceResult<Self> {
        let (heap, pages, windows, leaving, pending, private, ration, tally, stats, announcer) =
            Default::default();
        let mut books = Self {
            page_unit_bytes: device.granularity_bytes().map(|bytes| SLOT_UNIT_BYTES.next_multiple_of(bytes)),
            order: Order::new(device.clone()),
            budget: Budget::new(device.memory_info()?.total_bytes),
            config: Config::default(),
            device,
            heap,
            pages,
            windows,
            leaving,
            pending,
            private,
            ration,
            tally,
            stats,
            announcer,
            shortcuts: [None; 4],
            plain_request_bytes_max: 0,
            large_fit: Fit::NO_SPLIT,
            barrier_due: Moment::MAX,
            barriers_end: 0,
        };
        books.configure(config);
        Ok(books)
    }

    pub fn configure(&mut self, config: Config) {
        // A peer's streams may read our blocks too, and no event of ours covers them.
        let coverage =
            match (config.share_streams && self.pages.peers().is_empty(), config.captures_are_announced) {
                (true, false) => Coverage::KnownStreams,
                (true, true) if self.device.has_context_events() => Coverage::Context,
                _ => Coverage::DeviceWait,
            };
        self.order.configure(coverage, config.check_streams);
        self.budget.configure(&self.config, &config);
        self.plain_request_bytes_max = match config.max_split_size_bytes {
            _ if config.roundup_divisions.iter().any(|&divisions| divisions > 1) => 0,
            Some(bytes) => bytes.saturating_sub(ALIGNMENT_BYTES).min(REQUEST_BYTES_MAX),
            None => REQUEST_BYTES_MAX,
        };
        self.config = config;
        self.large_fit = Fit::new(Class::Large, self.is_expandable(PoolId::GENERAL), &self.config);
        self.clear_shortcuts();
    }

    pub fn held_bytes(&self) -> u64 {
        self.stats.reserved_bytes.all.current
    }

    pub fn clear_shortcuts(&mut self) {
        self.shortcuts = [None; 4];
    }

    fn is_expandable(&self, pool: PoolId) -> bool {
        self.page_unit_bytes.is_some() && self.private.is_expandable(pool, self.config.expandable_segments)
    }

    pub fn fit(&self, key: ArenaKey) -> Fit {
        let may_split = key.is_expandable || !self.private.rules(key.pool).no_split;
        if may_split { Fit::new(key.class, key.is_expandable, &self.config) } else { Fit::NO_SPLIT }
    }

    /// Where the program sees a block.
    pub fn address_of(&self, id: BlockId) -> u64 {
        self.windows.address_of(id).unwrap_or(self.heap.blocks()[id].address)
    }

    pub fn find_live(&self, address: u64) -> Option<BlockId> {
        self.heap.find_live(address).or_else(|| self.windows.find_live(address))
    }
}

// Allocating.
impl Books {
    /// The warm allocation: no driver call and no heap allocation. `None` leaves everything as it was.
    // Not inlined: only as an argument is `self` known not to overlap the blocks, which spares many reloads.
    #[inline(never)]
    pub fn allocate_warm(&mut self, request_bytes: u64, handle: Stream) -> Option<u64> {
        let shortcut = *self.shortcuts.iter().flatten().find(|shortcut| shortcut.handle == handle)?;
        if !(1..=self.plain_request_bytes_max).contains(&request_bytes)
            || self.order.now() >= self.barrier_due
        {
            return None;
        }
        let bytes = (request_bytes + ALIGNMENT_BYTES - 1) & !(ALIGNMENT_BYTES - 1);
        let is_small = bytes <= SMALL_BYTES_MAX;
        let (arena, remainder_bytes_min) = if is_small {
            (shortcut.small, ALIGNMENT_BYTES)
        } else {
            (shortcut.large, self.large_fit.remainder_bytes_min)
        };
        let fit = Fit { remainder_bytes_min, excess_bytes_max: u64::MAX };
        let id = self.heap.take_ready(arena, bytes, request_bytes, fit)?;
        self.heap.publish(id);
        let block = &self.heap.blocks()[id];
        self.tally.allocate_warm(is_small, block.bytes, request_bytes);
        self.budget.add_active(block.bytes);
        Some(block.address)
    }

    /// Any other allocation of 1 to `REQUEST_BYTES_MAX` bytes that the cache can serve as it is.
    pub fn allocate_cached(&mut self, request_bytes: u64, handle: Stream) -> Option<u64> {
        self.complete_finished_frees();
        let request = self.request(request_bytes, handle, false);
        let Request { bytes, arena, key, fit, .. } = request;
        if self.order.now() >= self.barrier_due {
            self.add_barrier(Some(key.stream));
            self.order.poll_barriers();
        }
        let is_routine =
            self.pending.is_empty() && !self.private.has_scopes() && !self.announcer.watches_blocks();
        let is_new = self.shortcuts.iter().flatten().all(|shortcut| shortcut.handle != handle);
        if is_routine && is_new && self.order.is_ordinary(key.stream) {
            let [small, large] =
                [Class::Small, Class::Large].map(|class| self.open_arena(ArenaKey { class, ..key }));
            self.shortcuts.rotate_right(1);
            self.shortcuts[0] = Some(Shortcut { handle, small, large });
        }
        let id = self.heap.take_ready(arena, bytes, request_bytes, fit)?;
        Some(self.hand_out(id, None))
    }

    /// With `ask_driver`, it notices a capture that nobody announced.
    pub fn request(&mut self, request_bytes: u64, handle: Stream, ask_driver: bool) -> Request {
        let bytes = rounded_bytes(request_bytes, &self.config);
        let stream = self.resolve(self.order.key(handle));
        let ask_driver =
            ask_driver || (!self.order.is_ordinary(stream) && self.order.is_told_to_check(handle));
        let pool = self.private.route(stream, handle, ask_driver, &*self.device);
        if self.private.has_scopes() {
            self.clear_shortcuts();
        }
        let class = Class::of(bytes, &self.config);
        let key = ArenaKey { stream, pool, class, is_expandable: self.is_expandable(pool) };
        Request { bytes, request_bytes, arena: self.open_arena(key), key, fit: self.fit(key) }
    }

    fn open_arena(&mut self, key: ArenaKey) -> ArenaId {
        self.heap.open_arena(key, self.order.handle(key.stream), self.order.is_ordinary(key.stream))
    }

    /// Makes a block that was taken live, at its own address or at one in a window, and returns that.
    pub fn hand_out(&mut self, id: BlockId, window_address: Option<u64>) -> u64 {
        let block = self.heap.blocks()[id];
        match window_address {
            None => self.heap.publish(id),
            Some(address) => {
                self.heap.set_state(id, State::Special);
                self.windows.open(id, address);
                self.note_window(id, block.address, address, Moment::MAX);
            }
        }
        let (arena, address) = (self.heap.arena(block.arena), window_address.unwrap_or(block.address));
        self.tally.allocate(arena.is_small(), block.bytes, block.request_bytes);
        self.budget.add_active(block.bytes);
        self.announcer.note_block(MemoryAction::Alloc, address, block.request_bytes, arena);
        address
    }

    /// A block's memory passes into its window or out of it.
    fn note_window(&mut self, id: BlockId, from: u64, to: u64, last_use: Moment) {
        let block = &self.heap.blocks()[id];
        let arena = self.heap.arena(block.arena);
        self.announcer.note_memory(MemoryAction::SegmentUnmap, from..from + block.bytes, arena);
        self.announcer.note_memory(MemoryAction::SegmentMap, to..to + block.bytes, arena);
        let window = self.windows.containing(from).or(self.windows.containing(to)).expect("one is a window");
        self.pages.note_use(window, last_use);
    }

    /// Makes a range of a private pool's free block live. The rest of that block stays free.
    pub fn allocate_at(&mut self, address: u64, request_bytes: u64) -> Result<()> {
        self.complete_finished_frees();
        let bytes = rounded_bytes(request_bytes.clamp(1, REQUEST_BYTES_MAX), &self.config);
        let find = || {
            let segment = self.heap.segment(self.heap.segment_at(address)?);
            let key = self.heap.arena(segment.arena).key;
            let fit = self.fit(key);
            let id = self.heap.free_blocks(segment.arena, bytes).find(|&id| {
                let block = &self.heap.blocks()[id];
                let offset = address.wrapping_sub(block.address);
                let may_split = fit.remainder_bytes_min != u64::MAX && offset.is_multiple_of(ALIGNMENT_BYTES);
                offset == 0 || (may_split && offset <= block.bytes - bytes)
            })?;
            let is_usable = request_bytes > 0
                && self.private.users(key.pool) > 0
                && self.is_backed(address..address + bytes);
            is_usable.then_some((id, fit))
        };
        let (free, fit) = find().ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{request_bytes} bytes at {address:#x} are not idle in a private pool"
            ))
        })?;
        let id = self.heap.take_at(free, address, bytes, request_bytes, fit);
        self.hand_out(id, None);
        Ok(())
    }

    /// What the page table says of the slot at these addresses.
    pub fn backing_of(&self, slot: Range<u64>) -> Backing {
        if self.pages.homes_in(slot.clone()).next().is_none() {
            Backing::Nothing
        } else if self.is_backed(slot) {
            Backing::Ready
        } else {
            Backing::Incomplete
        }
    }

    /// Whether all of a range within one segment has its memory, mapped there. Unlike the slots' bits, this also
    /// knows of pages that fill only part of a slot.
    pub fn is_backed(&self, addresses: Range<u64>) -> bool {
        let is_plain = |id| self.heap.segment(id).slots.is_none();
        let covered_end =
            self.pages.homes_in(addresses.clone()).try_fold(addresses.start, |end, (home, page)| {
                (home <= end && self.pages.is_usable_at(page, home)).then(|| home + self.pages[page].bytes)
            });
        covered_end >= Some(addresses.end) || self.heap.segment_at(addresses.start).is_some_and(is_plain)
    }
}

// Freeing.
impl Books {
    /// Frees a live block, and returns whether there was one. `named` is a stream that the caller gave.
    ///
    /// On the block's own stream this makes no driver call and no heap allocation.
    #[inline(never)]
    pub fn free(&mut self, address: u64, named: Option<Stream>) -> bool {
        let id = self.heap.withdraw(address);
        if let Some(id) = id {
            let block = &self.heap.blocks()[id];
            let arena = self.heap.arena(block.arena);
            let is_own_stream = named.is_none_or(|handle| (handle == arena.handle) & arena.handle_is_certain);
            if is_own_stream & (block.state == State::Live) & !self.announcer.watches_blocks() {
                self.tally.free(arena.is_small(), block.bytes, block.request_bytes);
                self.budget.remove_active(block.bytes);
                self.heap.free(id, self.order.advance());
                return true;
            }
        }
        self.free_with_care(address, id, named)
    }

    #[inline(never)]
    fn free_with_care(&mut self, address: u64, id: Option<BlockId>, named: Option<Stream>) -> bool {
        let Some(id) = id.or_else(|| self.windows.withdraw(address)) else { return false };
        self.free_withdrawn(id, named.map(|handle| self.order.key(handle)), true);
        self.announcer.tell();
        true
    }

    /// Carries out a free whose caller could not wait for the lock, and has gone. So an unknown address is ignored.
    pub fn free_queued(&mut self, address: u64, named: Option<StreamKey>) {
        if let Some(id) = self.heap.withdraw(address).or_else(|| self.windows.withdraw(address)) {
            self.free_withdrawn(id, named, false);
        }
    }

    fn free_withdrawn(&mut self, id: BlockId, named: Option<StreamKey>, on_time: bool) {
        let block = self.heap.blocks()[id];
        let owner = self.heap.arena(block.arena).key.stream;
        if let Some(key) = named {
            let stream = self.order.resolve_at_free(key, owner, on_time);
            self.follow_streams();
            if on_time && self.order.may_be_named(stream) {
                self.private.forget_ended_captures(stream, &self.order);
            }
            self.record_use(id, stream);
        }
        self.order.advance();
        let (address, arena) = (self.address_of(id), self.heap.arena(block.arena));
        self.announcer.note_block(MemoryAction::FreeRequested, address, block.request_bytes, arena);
        self.tally.begin_pending(arena.is_small(), block.bytes, block.request_bytes);
        self.heap.set_state(id, State::Pending);
        if self.pending.begin(id, &mut self.order, on_time) {
            self.clear_shortcuts();
        } else {
            self.complete_free(id, self.order.now());
        }
    }

    fn complete_free(&mut self, id: BlockId, moment: Moment) {
        let (block, address) = (self.heap.blocks()[id], self.address_of(id));
        let arena = self.heap.arena(block.arena);
        self.announcer.note_block(MemoryAction::FreeCompleted, address, block.request_bytes, arena);
        self.tally.end_pending(arena.is_small(), block.bytes, block.request_bytes);
        self.budget.remove_active(block.bytes);
        // A slot's moment must not go back, and its neighbours may have been freed while this one was pending.
        let moment = moment.max(self.heap.segment(block.segment).last_free);
        if self.windows.close(id).is_some() {
            self.note_window(id, address, block.address, moment);
        }
        self.heap.free(id, moment);
    }

    #[inline]
    pub fn complete_finished_frees(&mut self) {
        if !self.pending.is_empty() {
            self.pending
                .take_finished(&mut self.order)
                .into_iter()
                .for_each(|(id, freed)| self.complete_free(id, freed));
        }
    }
}

// Streams.
impl Books {
    /// The stream behind a handle that the current call names.
    pub fn resolve(&mut self, key: StreamKey) -> StreamId {
        let id = self.order.resolve(key, |stream, finished| is_idle(&self.heap, stream, finished));
        // The next new stream can take over a retired one's arenas only behind a barrier.
        if self.order.has_changed() && self.order.has_retired() {
            self.add_barrier(Some(id));
        }
        self.follow_streams();
        self.private.forget_ended_captures(id, &self.order);
        id
    }

    /// Copies what the warm paths need to know about streams that have changed.
    #[inline]
    pub fn follow_streams(&mut self) {
        while let Some(id) = self.order.next_changed() {
            let handle = self.order.handle(id);
            self.heap.set_handle(id, handle, self.order.is_ordinary(id));
            self.shortcuts.iter_mut().for_each(|shortcut| _ = shortcut.take_if(|it| it.handle == handle));
        }
    }

    pub fn check_stream(&mut self, handle: Stream) {
        let id = self.order.check_handle(handle, |stream, finished| is_idle(&self.heap, stream, finished));
        self.follow_streams();
        self.private.forget_ended_captures(id, &self.order);
    }

    pub fn record_stream(&mut self, address: u64, key: StreamKey) -> Result<()> {
        let id = self.find_live(address).ok_or(Error::UnknownAddress(address))?;
        let stream = self.resolve(key);
        self.record_use(id, stream);
        Ok(())
    }

    fn record_use(&mut self, id: BlockId, stream: StreamId) {
        if stream != self.heap.arena(self.heap.blocks()[id].arena).key.stream {
            self.pending.record(id, stream, &mut self.order);
            self.heap.set_state(id, State::Special);
        }
    }

    /// Whether a wait for the whole device could spoil a graph capture.
    pub fn may_be_capturing(&self) -> bool {
        self.private.expects_capture(&self.order) || self.order.any_is_capturing()
    }

    /// A capturing stream cannot be waited for, so only an earlier fence lets its idle memory go during the
    /// capture. That is worth an event once the cache is large beside what the driver has left.
    pub fn expect_capture(&mut self, handle: Stream) {
        let held_bytes = self.held_bytes();
        let idle_bytes = held_bytes.saturating_sub(self.budget.active_bytes());
        if idle_bytes > self.budget.capacity_bytes().saturating_sub(held_bytes) / 2 {
            let stream = self.resolve(self.order.key(handle));
            self.order.has_passed(stream, self.order.now());
        }
    }

    pub fn add_barrier(&mut self, named: Option<StreamId>) {
        self.order.add_barrier(named, !self.private.expects_capture(&self.order));
        let now = self.order.now();
        self.barrier_due = if now < self.barriers_end { now + FREES_PER_BARRIER } else { Moment::MAX };
    }

    /// A page can pass to another stream only behind a barrier that was put up in good time, before the miss. So
    /// for a while after a large job with several streams has grown or passed a page on, they come regularly.
    pub fn expect_sharing(&mut self) {
        if self.order.has_several_streams() && self.held_bytes() >= SHARING_JOB_BYTES_MIN {
            self.barriers_end = self.order.now() + SHARING_FREES;
            self.barrier_due = self.barrier_due.min(self.order.now() + FREES_PER_BARRIER);
        }
    }
}

/// Whether another stream could have a stream's arenas. A graph may be replayed on any stream, so no event tells
/// when a private pool's blocks are idle.
fn is_idle(heap: &Heap, stream: StreamId, finished: Moment) -> bool {
    heap.arenas_of(stream).map(|id| heap.arena(id)).all(|arena| {
        let has_finished = arena.segments.iter().all(|&id| heap.segment(id).last_free <= finished);
        arena.key.pool == PoolId::GENERAL && arena.active_blocks == 0 && has_finished
    })
}
