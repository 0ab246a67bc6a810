//! Frees.

use super::Books;
use crate::allocators::interface::MemoryAction;
use crate::allocators::pool::heap::{BlockId, State};
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::order::StreamKey;
use crate::device::Stream;

impl Books {
    /// Frees a live block, and returns whether there was one. `named` is a stream that the caller gave.
    ///
    /// On the block's own stream this makes no driver call and no heap allocation.
    #[inline(always)]
    pub fn free(&mut self, address: u64, named: Option<Stream>) -> bool {
        let id = self.heap.withdraw(address);
        if let Some(id) = id {
            let block = &self.heap.blocks()[id];
            let arena = self.heap.arena(block.arena);
            let is_own_stream = named.is_none_or(|handle| (handle == arena.handle) & arena.handle_is_certain);
            if is_own_stream & (block.state == State::Live) & !self.announcer.watches_blocks() {
                self.tally.free(arena.is_small(), block.bytes, block.request_bytes);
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
