//! Stream order: what is known to have finished, and what each stream is ordered after.
//!
//! Time is a *tick*, which rises at every free. A free block carries its tick, and a *fence* is an event
//! that covers all its stream's ticks up to the moment it was recorded. Fences are recorded late, when
//! another stream wants the memory, except on *eager* streams, which may be out of reach by then.
//!
//! A driver call that fails here only leaves work counted as unfinished, which is always safe.

mod timeline;

use std::collections::VecDeque;
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::timeline::{Fence, Timeline};
pub use self::timeline::{StreamKey, this_thread};
use crate::device::{Device, DeviceError, EventHandle, Stream};

pub type StreamId = usize;

/// The tick of memory that no queued work uses.
pub const FINISHED: u64 = 0;
/// Beyond this many unfinished fences on a stream, every other one is dropped.
const FENCES_MAX: usize = 32;
/// `CUDA_ERROR_INVALID_HANDLE`.
const INVALID_HANDLE: u32 = 400;

pub struct Streams {
    device: Arc<dyn Device>,
    timelines: Vec<Timeline>,
    /// Holds every stream that is not retired.
    ids: FxHashMap<StreamKey, StreamId>,
    spare_events: Vec<EventHandle>,
    tick: u64,
    /// A stream found busy is not polled again in the same round, so that no search can turn into a spin on the device.
    round: u64,
    pub stream_waits: u64,
}

impl Streams {
    pub fn new(device: Arc<dyn Device>) -> Self {
        let (timelines, ids, spare_events) = Default::default();
        Self { device, timelines, ids, spare_events, tick: FINISHED, round: 1, stream_waits: 0 }
    }

    pub fn len(&self) -> usize {
        self.timelines.len()
    }

    #[inline]
    pub fn find(&self, key: StreamKey) -> Option<StreamId> {
        self.ids.get(&key).copied()
    }

    pub fn get_mut(&mut self, id: StreamId) -> &mut Timeline {
        &mut self.timelines[id]
    }

    /// Starts following a stream, in a new slot or in one that [`Self::is_drained`].
    pub fn add(&mut self, key: StreamKey, is_checked: bool, slot: Option<StreamId>) -> StreamId {
        let timeline = Timeline {
            key,
            driver_id: None,
            is_checked,
            is_retired: false,
            is_unconfirmed: false,
            is_foreign: false,
            borrowed_blocks: 0,
            stamped_tick: FINISHED,
            // The ticks so far are on blocks that it inherits, whose work has finished.
            finished_tick: self.tick,
            fences: VecDeque::new(),
            waited_ticks: FxHashMap::default(),
            refused_round: 0,
        };
        let id = slot.unwrap_or(self.timelines.len());
        if slot.is_some() {
            let old = std::mem::replace(&mut self.timelines[id], timeline);
            if !old.is_retired {
                self.ids.remove(&old.key);
            }
            self.spare_events.extend(old.fences.iter().map(|fence| fence.event));
            self.timelines.iter_mut().for_each(|other| _ = other.waited_ticks.remove(&id));
        } else {
            self.timelines.push(timeline);
        }
        self.ids.insert(key, id);
        id
    }

    /// Whether all that was freed on an eager or retired stream has finished.
    pub fn is_drained(&mut self, id: StreamId) -> bool {
        self[id].borrowed_blocks == 0 && self.has_finished(id, self[id].stamped_tick)
    }

    /// Stops using a stream's handle. If the stream still exists, one last fence covers every later free.
    pub fn retire(&mut self, id: StreamId, still_exists: bool) {
        if still_exists {
            self.stamp(id);
            self.record_fence(id, u64::MAX);
        }
        self.timelines[id].is_retired = true;
        self.ids.remove(&self.timelines[id].key);
    }

    pub fn now(&self) -> u64 {
        self.tick
    }

    /// A tick that follows all work queued so far, for a stream that is neither eager nor retired.
    #[inline]
    pub fn next_tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    /// A tick that follows all work queued so far on any kind of stream.
    pub fn stamp(&mut self, id: StreamId) -> u64 {
        let tick = self.next_tick();
        self.restamp(id);
        tick
    }

    /// Notes that the newest tick applies to this stream too.
    pub fn restamp(&mut self, id: StreamId) {
        self.timelines[id].stamped_tick = self.tick;
    }

    /// Fences what has been stamped on a stream that the current call vouches for.
    pub fn fence_stamped(&mut self, id: StreamId) {
        if self[id].fenced_tick() < self[id].stamped_tick && self[id].is_on_this_thread() {
            self.record_fence(id, self.tick);
        }
    }

    /// Makes sure, if it can, that a fence covers `tick`.
    pub fn fence(&mut self, id: StreamId, tick: u64) -> bool {
        if self[id].fenced_tick() < tick && self[id].is_within_reach() {
            self.record_fence(id, self.tick);
        }
        self[id].fenced_tick() >= tick
    }

    fn record_fence(&mut self, id: StreamId, tick: u64) {
        let Some(event) = self.record_event(id) else { return };
        let fences = &mut self.timelines[id].fences;
        if fences.len() == FENCES_MAX {
            // A later fence covers an earlier one, so dropping some only coarsens what is known.
            let mut keep = true;
            fences.retain(|fence| {
                keep = !keep;
                if !keep {
                    self.spare_events.push(fence.event);
                }
                keep
            });
        }
        fences.push_back(Fence { event, tick });
    }

    fn record_event(&mut self, id: StreamId) -> Option<EventHandle> {
        let handle = self[id].key.handle;
        if self.is_capturing(handle) {
            return None;
        }
        let event = self.spare_events.pop().or_else(|| self.device.create_event().ok())?;
        // Another thread may begin a capture at any moment, and a captured event must never be queried.
        let may_race = handle != Stream::PER_THREAD && handle != Stream::LEGACY;
        let outcome = self.device.record_event(event, handle);
        self.timelines[id].is_foreign =
            matches!(outcome, Err(DeviceError::Call { code: INVALID_HANDLE, .. }));
        if outcome.is_ok() && !(may_race && self.is_capturing(handle)) {
            return Some(event);
        }
        self.spare_events.push(event);
        None
    }

    /// A stream whose status cannot be read counts as capturing.
    pub fn is_capturing(&self, handle: Stream) -> bool {
        self.device.capture_id(handle) != Ok(None)
    }

    pub fn any_is_capturing(&self) -> bool {
        self.timelines.iter().any(|line| line.is_within_reach() && self.is_capturing(line.key.handle))
    }

    /// Allows each stream to be polled again.
    pub fn start_round(&mut self) {
        self.round += 1;
    }

    pub fn is_known_finished(&self, id: StreamId, tick: u64) -> bool {
        tick <= self[id].finished_tick
    }

    /// Whether the host has seen the stream pass `tick`. It fences and polls as needed, and never waits.
    pub fn has_finished(&mut self, id: StreamId, tick: u64) -> bool {
        self.fence(id, tick);
        while !self.is_known_finished(id, tick) && self[id].refused_round != self.round {
            let Some(&Fence { event, tick: fenced_tick }) = self[id].fences.front() else { break };
            if self.device.event_finished(event) == Ok(true) {
                self.pass_fences(id, fenced_tick);
            } else {
                self.timelines[id].refused_round = self.round;
            }
        }
        self.is_known_finished(id, tick)
    }

    /// Whether work queued on `user` from now on is known to run after `owner` has passed `tick`.
    pub fn is_ordered(&self, user: StreamId, owner: StreamId, tick: u64) -> bool {
        user == owner
            || self.is_known_finished(owner, tick)
            || self[user].waited_ticks.get(&owner).is_some_and(|&waited| waited >= tick)
    }

    /// Orders `user`, which must not be capturing, after `owner`'s `tick`, with a device-side wait if need be.
    pub fn order(&mut self, user: StreamId, owner: StreamId, tick: u64) -> bool {
        if self.is_ordered(user, owner, tick) {
            return true;
        }
        self.fence(owner, tick);
        // The oldest fence that will do holds `user` back the least.
        let Some(&fence) = self[owner].fences.iter().find(|fence| fence.tick >= tick) else { return false };
        if self.device.stream_wait_event(self[user].key.handle, fence.event).is_err() {
            return false;
        }
        self.stream_waits += 1;
        self.timelines[user].waited_ticks.insert(owner, fence.tick);
        true
    }

    /// An event on each stream within reach, for a caller that waits without the lock and so must own them.
    pub fn lend_events(&mut self) -> Vec<(StreamId, EventHandle)> {
        let mut events = Vec::new();
        for id in 0..self.len() {
            if self[id].is_within_reach() && self[id].finished_tick < self.tick {
                events.extend(self.record_event(id).map(|event| (id, event)));
            }
        }
        events
    }

    pub fn return_event(&mut self, event: EventHandle) {
        self.spare_events.push(event);
    }

    /// Notes that a wait by the host has seen a stream pass `tick`.
    pub fn mark_finished(&mut self, id: StreamId, tick: u64) {
        if !self[id].is_foreign {
            self.pass_fences(id, tick);
        }
    }

    fn pass_fences(&mut self, id: StreamId, tick: u64) {
        let line = &mut self.timelines[id];
        line.finished_tick = line.finished_tick.max(tick);
        while let Some(&fence) = line.fences.front()
            && fence.tick <= tick
        {
            line.fences.pop_front();
            self.spare_events.push(fence.event);
        }
    }
}

impl Index<StreamId> for Streams {
    type Output = Timeline;

    fn index(&self, id: StreamId) -> &Timeline {
        &self.timelines[id]
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        let fences = self.timelines.iter().flat_map(|line| &line.fences).map(|fence| fence.event);
        for event in fences.chain(self.spare_events.drain(..)) {
            // Nothing more can be done about an event that will not go.
            _ = self.device.destroy_event(event);
        }
    }
}
