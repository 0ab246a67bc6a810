//! Frees, and the uses on other streams that delay them.

use super::Books;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{Confirmed, HomeFree, MemoryAction, PoolId};
use crate::allocators::order::{Moment, NEVER_USED, Named, StreamKey};
use crate::allocators::pool::heap::{BlockId, State};
use crate::device::Stream;

impl Books {
    /// Frees a live block, and returns whether there was one. `named` is a stream that the caller gave.
    ///
    /// On the block's own stream this makes no driver call and no heap allocation.
    #[inline(always)]
    pub fn free(&mut self, address: u64, named: Option<Stream>) -> bool {
        let Some(id) = self.heap.withdraw(address) else { return false };
        let block = &self.heap.blocks()[id];
        let arena = self.heap.arena(block.arena);
        let is_own_stream = named.is_none_or(|handle| handle == arena.handle);
        if is_own_stream
            & arena.has_plain_frees
            & (block.state == State::Live)
            & !self.announcer.watches_blocks()
        {
            self.tally.free(arena.is_small(), block.bytes, block.request_bytes);
            self.heap.free(id, self.order.advance());
        } else {
            self.free_with_care(id, named);
        }
        true
    }

    #[inline(never)]
    fn free_with_care(&mut self, id: BlockId, named: Option<Stream>) {
        // The block's own stream may have gone. If a new one has its handle, that gets nothing of its arena.
        let other = named.filter(|&handle| handle == Stream::PER_THREAD || handle != self.handle_of(id));
        let named = other.and_then(|handle| self.record(id, self.order.key(handle)));
        self.free_on_time(id, named, false);
    }

    /// [`Self::free`], where all uses of the block are ordered before this point of the stream.
    pub fn free_ordered(&mut self, address: u64, stream: Stream) -> bool {
        // If the handle has passed to a new stream, the old one gets no further fence, which is safe.
        let confirm = &|_| Some(Confirmed::Fully);
        if !self.free_at_home(HomeFree { address, stream, confirm }, false) {
            let Some(id) = self.heap.withdraw(address) else { return false };
            let named = self.record(id, self.order.key(stream));
            self.free_on_time(id, named, true);
        }
        true
    }

    /// The warm form of that, with no heap allocation. False leaves everything as it was.
    #[inline]
    pub fn free_at_home(&mut self, free: HomeFree, can_fence: bool) -> bool {
        let Some(id) = self.heap.find_live(free.address) else { return false };
        let (block, arena) = (&self.heap.blocks()[id], self.heap.arena_of(id));
        // Another stream can do little with a small block among live ones, so the next fence is soon enough for it.
        let needs_fence = !arena.is_small() || arena.active_blocks == 1;
        if block.state != State::Live || arena.key.pool != PoolId::GENERAL || (needs_fence && !can_fence) {
            return false;
        }
        let Some(now) = self.order.free_at_home(arena.key.stream, free, needs_fence) else { return false };
        for action in [MemoryAction::FreeRequested, MemoryAction::FreeCompleted] {
            self.announcer.note_block(action, block.address, block.request_bytes, arena);
        }
        self.tally.free(arena.is_small(), block.bytes, block.request_bytes);
        self.heap.withdraw(free.address);
        self.heap.free_ordered(id, now);
        self.announcer.tell();
        true
    }

    /// Carries out a free whose caller could not wait for the lock, and has gone. So an unknown address is ignored.
    pub fn free_queued(&mut self, address: u64, named: Option<StreamKey>) {
        let Some(id) = self.heap.withdraw(address) else { return };
        if let Some(key) =
            named.filter(|key| key.handle == Stream::PER_THREAD || key.handle != self.handle_of(id))
        {
            self.order.record_late(address, key, self.heap.arena_of(id).key.stream);
        }
        self.begin_free(id, None, false);
    }

    /// `None` stands for any stream of the device.
    pub fn record_stream(&mut self, address: u64, key: Option<StreamKey>) -> Result<()> {
        let id = self.heap.find_live(address).ok_or(Error::UnknownAddress(address))?;
        match key {
            Some(key) => _ = self.record(id, key),
            None => self.order.record_any_stream(address, self.order.own_device()),
        }
        if self.order.is_recorded(address) {
            self.heap.set_recorded(id);
        }
        Ok(())
    }

    fn record(&mut self, id: BlockId, key: StreamKey) -> Option<Named> {
        self.order.record(self.heap.blocks()[id].address, key, Some(self.heap.arena_of(id).key.stream))
    }

    fn handle_of(&self, id: BlockId) -> Stream {
        self.heap.arena_of(id).handle
    }

    fn free_on_time(&mut self, id: BlockId, named: Option<Named>, is_ordered: bool) {
        let address = self.heap.blocks()[id].address;
        self.begin_free(id, named, is_ordered);
        if self.order.is_recorded(address) {
            self.order.fence_peers(address);
        }
        self.announcer.tell();
    }

    fn begin_free(&mut self, id: BlockId, named: Option<Named>, is_ordered: bool) {
        let (block, arena, now) = (self.heap.blocks()[id], self.heap.arena_of(id), self.order.advance());
        self.announcer.note_block(MemoryAction::FreeRequested, block.address, block.request_bytes, arena);
        self.tally.begin_pending(arena.is_small(), block.bytes, block.request_bytes);
        let key = arena.key;
        let own = named.filter(|named| is_ordered && named.id == key.stream);
        let is_ordered = own.map_or(is_ordered && named.is_some(), |own| self.order.fence_free(own));
        self.heap.set_pending(id, is_ordered);
        if self.order.is_recorded(block.address) {
            self.order.begin_free(block.address, named);
            // An ordered free on another stream follows the work of the block's own.
            self.pending
                .insert(block.address, (id, if is_ordered && own.is_none() { NEVER_USED } else { now }));
            self.clear_shortcuts();
        } else if !key.pool.is_for_capture() {
            self.complete_free(id, now);
        } else if self.order.is_open(key.pool) {
            // Only the graph uses it, and that says when it has finished.
            self.complete_free(id, NEVER_USED);
        } else {
            self.complete_free(id, now);
            // The next miss may be in a capture again, where no fence for the context can be recorded.
            self.fence_abandoned_pools(true);
        }
    }

    fn complete_free(&mut self, id: BlockId, moment: Moment) {
        let (block, arena) = (self.heap.blocks()[id], self.heap.arena_of(id));
        self.announcer.note_block(MemoryAction::FreeCompleted, block.address, block.request_bytes, arena);
        self.tally.end_pending(arena.is_small(), block.bytes, block.request_bytes);
        self.heap.complete(id, moment);
    }

    #[inline]
    pub fn complete_finished_frees(&mut self) {
        if self.order.has_pending() {
            for address in self.order.take_finished() {
                let (id, moment) = self.pending.remove(&address).expect("it was pending");
                self.complete_free(id, moment);
            }
        }
    }
}
