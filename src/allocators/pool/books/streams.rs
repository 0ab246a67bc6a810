//! Keeps the heap and the scopes in step with the streams.

use super::Books;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::PoolId;
use crate::allocators::pool::heap::{BlockId, Heap, State};
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::order::{StreamId, StreamKey};
use crate::device::Stream;

/// A smaller job could save too little by sharing between streams to be worth a single event.
const SHARING_JOB_BYTES_MIN: u64 = 4 << 30;
const FREES_PER_BARRIER: u64 = 64;
/// Regular barriers stop after this many frees with no sharing. The recordings' steps have up to 11,000.
const SHARING_FREES: u64 = 1 << 15;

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

    pub(super) fn record_use(&mut self, id: BlockId, stream: StreamId) {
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
        let idle_bytes = held_bytes.saturating_sub(self.tally.active_bytes());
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
