//! Stream order. One type, [`Order`], keeps the stream rule:
//!
//! > Before freed memory serves another stream, or its address is unmapped, everything that *any* stream had
//! > queued at the free must have finished, or be ordered before the new use.
//!
//! Programs read a block on a second stream without recording it, and PyTorch allows for that, so the block's own
//! stream is not enough. A *barrier* is a fence on every known stream, or one event for the whole context.

mod events;
mod stream;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use self::events::Events;
use self::stream::{KnownStream, Standing};
pub use self::stream::{StreamId, StreamKey, this_thread};
use super::moment::{Moment, NEVER_USED};
use crate::device::{Device, DeviceResult, EventHandle, Stream};

/// The stream that stands for the whole context.
const CONTEXT: StreamId = 0;
/// While this many barriers are unfinished, the host is far ahead and another would tell it nothing.
const BARRIERS_MAX: usize = 32;
/// Beyond this many streams, a barrier is put up only once in as many frees, so that its cost is shared.
const FEW_STREAMS: usize = 16;

/// Which streams a barrier has to cover, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Those that have allocated or been recorded, with a fence on each.
    KnownStreams,
    /// All, with one event for the context.
    Context,
    /// All, and nothing but a wait for the device covers them.
    DeviceWait,
}

/// What a stream may do with memory, by the moment of its free. Its own stream may reuse it at any time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Clearance {
    /// Up to here, anything: it may be unmapped, too.
    pub finished: Moment,
    /// Up to here, the stream may use it.
    pub usable: Moment,
    /// Up to here, the stream may use it after [`Order::make_wait`].
    pub usable_after_wait: Moment,
}

struct Barrier {
    moment: Moment,
    /// Not yet seen to pass it.
    streams: Vec<StreamId>,
}

/// How the host is to wait for the work queued by a moment.
pub struct HostWait {
    moment: Moment,
    /// Whether for the whole device, which no capture may be under way for.
    pub is_device_wide: bool,
    pub events: Vec<(Arc<dyn Device>, EventHandle)>,
    passed: Vec<(StreamId, Moment)>,
}

pub struct Order {
    coverage: Coverage,
    checks_all_streams: bool,
    now: Moment,
    /// All streams are known to have passed this.
    finished: Moment,
    /// The last wait for the whole device began at this moment.
    synchronized: Moment,
    events: Events,
    streams: Slab<KnownStream>,
    /// Holds every stream that is not retired.
    ids: FxHashMap<StreamKey, StreamId>,
    checked_handles: FxHashSet<Stream>,
    /// The streams of this device that are not gone.
    readers: Vec<StreamId>,
    /// Oldest first.
    retired: VecDeque<StreamId>,
    /// Oldest first.
    barriers: VecDeque<Barrier>,
    /// The streams whose kind has changed, for the caller to pick up.
    changed: Vec<StreamId>,
}

// Time, and what has finished.
impl Order {
    pub fn new(device: Arc<dyn Device>) -> Self {
        let mut streams = Slab::new();
        streams
            .insert(KnownStream::new(StreamKey::here(Stream::LEGACY, device.ordinal()), Standing::Context));
        let (ids, checked_handles, readers, retired, barriers, changed) = Default::default();
        Self {
            coverage: Coverage::DeviceWait,
            checks_all_streams: false,
            now: NEVER_USED,
            finished: NEVER_USED,
            synchronized: NEVER_USED,
            events: Events::new(device),
            streams,
            ids,
            checked_handles,
            readers,
            retired,
            barriers,
            changed,
        }
    }

    pub fn configure(&mut self, coverage: Coverage, checks_all_streams: bool) {
        if coverage != self.coverage {
            self.barriers.clear();
        }
        (self.coverage, self.checks_all_streams) = (coverage, checks_all_streams);
    }

    #[inline(always)]
    pub fn now(&self) -> Moment {
        self.now
    }

    /// The moment of a free that is happening.
    #[inline(always)]
    pub fn advance(&mut self) -> Moment {
        self.now += 1;
        self.now
    }

    pub fn finished(&self) -> Moment {
        self.finished
    }

    pub fn synchronized(&self) -> Moment {
        self.synchronized
    }

    /// Whether work is ever seen to finish without a wait for the device.
    pub fn has_barriers(&self) -> bool {
        self.coverage != Coverage::DeviceWait
    }

    pub fn has_several_streams(&self) -> bool {
        self.readers.len() > 1
    }

    pub fn clearance(&self, user: StreamId) -> Clearance {
        let usable = self.finished.max(self.streams[user].waited);
        Clearance { finished: self.finished, usable, usable_after_wait: usable }
    }

    /// [`Self::clearance`], for a caller that would make the stream wait.
    pub fn clearance_with_wait(&self, user: StreamId) -> Clearance {
        let clearance = self.clearance(user);
        let newest = self.barriers.back().filter(|_| !self.is_capturing(user));
        let fenced = newest.map_or(NEVER_USED, |barrier| {
            let others = self.barrier_streams().filter(|&id| id != user);
            others.map(|id| self.streams[id].fenced()).fold(barrier.moment, Moment::min)
        });
        Clearance { usable_after_wait: fenced.max(clearance.usable), ..clearance }
    }

    /// Orders `user` behind all other streams' work up to a moment, and returns how many waits that took.
    pub fn make_wait(&mut self, user: StreamId, moment: Moment) -> DeviceResult<u64> {
        let unfinished =
            self.barrier_streams().filter(|&id| id != user && self.streams[id].finished() < moment);
        let (mut waits, StreamKey { handle, device, .. }) = (0, self.streams[user].key);
        for id in unfinished {
            let fence = self.streams[id].fence_for(moment).expect("the clearance found a fence");
            self.events.device(device).stream_wait_event(handle, fence.event)?;
            waits += 1;
        }
        self.streams[user].waited = moment;
        Ok(waits)
    }

    fn barrier_streams(&self) -> impl Iterator<Item = StreamId> {
        let ids: &[StreamId] = if self.coverage == Coverage::Context { &[CONTEXT] } else { &self.readers };
        ids.iter().copied()
    }

    /// Puts up a barrier behind every free so far, if that is possible and worth it. `named` is a stream that the
    /// current call vouches for. An event for the context needs `no_capture_is_announced`.
    pub fn add_barrier(&mut self, named: Option<StreamId>, no_capture_is_announced: bool) {
        let newest = self.barriers.back().map_or(self.finished, |barrier| barrier.moment);
        let frees_min = if self.readers.len() > FEW_STREAMS { self.readers.len() as u64 } else { 1 };
        if !self.has_barriers() || self.now < newest + frees_min || self.barriers.len() == BARRIERS_MAX {
            return;
        }
        // Other code's streams may be captured without a word, and cannot be asked.
        let is_quiet = |id: &StreamId| {
            let stream = &self.streams[*id];
            stream.is_retired() || (stream.is_at_hand() && !stream.is_capturing(&self.events))
        };
        if self.coverage == Coverage::Context
            && !(no_capture_is_announced && self.readers.iter().all(is_quiet))
        {
            return;
        }
        self.readers.retain(|&id| {
            let stream = &mut self.streams[id];
            stream.is_reader = !stream.is_gone();
            stream.is_reader
        });
        let streams: Vec<StreamId> = self.barrier_streams().collect();
        for &id in &streams {
            if self.streams[id].is_at_hand() || named == Some(id) {
                self.fence(id);
            }
        }
        if self.coverage != Coverage::Context || self.streams[CONTEXT].fenced() == self.now {
            self.barriers.push_back(Barrier { moment: self.now, streams });
        }
    }

    /// Asks how far the barriers have got. It stops at the first answer of "not yet", so it is never a spin.
    pub fn poll_barriers(&mut self) {
        while let Some(barrier) = self.barriers.front() {
            let moment = barrier.moment;
            while let Some(&id) = self.barriers[0].streams.last() {
                if !self.has_passed(id, moment) {
                    return;
                }
                self.barriers[0].streams.pop();
            }
            self.finished = self.finished.max(moment);
            self.barriers.pop_front();
        }
    }

    /// Whether one stream has finished what it had queued by a moment. It fences and polls as needed.
    pub fn has_passed(&mut self, id: StreamId, moment: Moment) -> bool {
        if id != CONTEXT && self.streams[id].fenced() < moment && self.streams[id].is_at_hand() {
            self.fence(id);
        }
        self.streams[id].poll(moment, &mut self.events)
    }

    /// Records a fence on a stream that the current call vouches for.
    pub fn fence(&mut self, id: StreamId) {
        let stream = &mut self.streams[id];
        if id == CONTEXT || stream.may_be_named() {
            stream.fence(self.now, &mut self.events);
        }
    }

    /// Plans a wait by the host. While a capture may be under way, it covers only the streams that have fences.
    /// [`Self::end_wait`] must follow.
    pub fn begin_wait(&mut self, may_be_capturing: bool) -> HostWait {
        // A stream that is retired from here on may have been given work after the wait began.
        let moment = self.advance() - 1;
        let own = self.events.own_ordinal();
        let mut wait =
            HostWait { moment, is_device_wide: !may_be_capturing, events: Vec::new(), passed: Vec::new() };
        for (id, stream) in &mut self.streams {
            if stream.key.device == own && wait.is_device_wide {
                continue;
            }
            let is_needed = stream.recorded_blocks > 0
                || (stream.key.device == own && self.coverage == Coverage::KnownStreams);
            if id != CONTEXT && is_needed && stream.is_at_hand() {
                stream.fence(moment, &mut self.events);
            }
            if let Some(fence) = stream.fence_for(stream.fenced()).filter(|_| is_needed || id == CONTEXT) {
                wait.events.push((self.events.device(stream.key.device).clone(), fence.event));
                wait.passed.push((id, fence.moment));
            }
        }
        self.events.set_frozen(true);
        wait
    }

    pub fn end_wait(&mut self, wait: HostWait, has_succeeded: bool) {
        self.events.set_frozen(false);
        if !has_succeeded {
            return;
        }
        wait.passed.into_iter().for_each(|(id, moment)| self.streams[id].pass(moment, &mut self.events));
        if wait.is_device_wide {
            let own = self.events.own_ordinal();
            let covered = self
                .streams
                .iter_mut()
                .filter(|(_, stream)| stream.key.device == own && !stream.is_foreign());
            covered.for_each(|(_, stream)| stream.pass(wait.moment, &mut self.events));
            (self.finished, self.synchronized) = (wait.moment, wait.moment);
        } else if self.has_barriers() {
            let passed =
                self.barrier_streams().map(|id| self.streams[id].finished()).fold(wait.moment, Moment::min);
            self.finished = self.finished.max(passed);
        }
        self.barriers.retain(|barrier| barrier.moment > self.finished);
    }
}

// Streams, as they come and go.
impl Order {
    #[inline]
    pub fn key(&self, handle: Stream) -> StreamKey {
        StreamKey::here(handle, self.events.own_ordinal())
    }

    pub fn peer_key(&mut self, handle: Stream, peer: usize) -> DeviceResult<StreamKey> {
        self.events.open_peer(peer).map(|()| StreamKey::here(handle, peer))
    }

    pub fn handle(&self, id: StreamId) -> Stream {
        self.streams[id].key.handle
    }

    /// Whether its handle means this stream on every thread, until it is retired.
    pub fn is_ordinary(&self, id: StreamId) -> bool {
        self.streams[id].standing == Standing::Ordinary && self.handle(id) != Stream::PER_THREAD
    }

    pub fn may_be_named(&self, id: StreamId) -> bool {
        self.streams[id].may_be_named()
    }

    pub fn is_retired(&self, id: StreamId) -> bool {
        self.streams[id].is_retired()
    }

    pub fn is_at_hand(&self, id: StreamId) -> bool {
        self.streams[id].is_at_hand()
    }

    /// For a stream that is at hand, or that the current call names.
    pub fn is_capturing(&self, id: StreamId) -> bool {
        self.streams[id].is_capturing(&self.events)
    }

    pub fn any_is_capturing(&self) -> bool {
        self.readers.iter().any(|&id| self.is_at_hand(id) && self.is_capturing(id))
    }

    pub fn change_recorded_blocks(&mut self, id: StreamId, change: i64) {
        let count = &mut self.streams[id].recorded_blocks;
        *count = count.wrapping_add_signed(change);
    }

    /// The streams whose [handle](Self::handle) or [kind](Self::is_ordinary) has changed since the last call.
    pub fn next_changed(&mut self) -> Option<StreamId> {
        self.changed.pop()
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// The stream behind a handle that the current call names. A new stream takes over the id of one that is gone,
    /// and so its arenas, if `is_idle` says of that one that nothing is live or was freed after a moment.
    pub fn resolve(&mut self, key: StreamKey, is_idle: impl Fn(StreamId, Moment) -> bool) -> StreamId {
        let known = self.ids.get(&key).copied();
        let mut id = known.unwrap_or_else(|| self.add(key, &is_idle));
        if self.streams[id].standing == Standing::Unconfirmed {
            self.set_standing(id, self.first_standing(key));
        }
        // A checked handle may have passed to a new stream. During a capture its id cannot be asked for, but a
        // capture takes no block of the general pool and records no fence.
        if let Standing::Checked(old_id) = self.streams[id].standing
            && let Some(driver_id) = self.driver_id(key)
        {
            if known.is_some() && (driver_id.is_none() || driver_id != old_id) {
                self.streams[id].may_live_on = driver_id.and(old_id).is_none();
                self.retire(id, false);
                id = self.add(key, &is_idle);
            }
            self.streams[id].standing = Standing::Checked(driver_id);
        }
        // This may be the only chance to give the barriers that wait for this stream their fence.
        let is_awaited = self.coverage == Coverage::KnownStreams && !self.is_ordinary(id);
        if is_awaited
            && self.barriers.front().is_some_and(|barrier| self.streams[id].fenced() < barrier.moment)
        {
            self.fence(id);
        }
        id
    }

    /// The stream that a free names for a block of `owner`. A free that was queued is not `on_time`: the stream
    /// that its caller vouched for may have gone since.
    ///
    /// Callers name the block's own stream even after they have retired and destroyed it. The same handle may just
    /// as well be a new stream that has used the block, and asking the driver which could crash.
    pub fn resolve_at_free(&mut self, key: StreamKey, owner: StreamId, on_time: bool) -> StreamId {
        let known = self.ids.get(&key).copied();
        let is_confirmed = known.is_some_and(|id| self.streams[id].standing != Standing::Unconfirmed);
        let may_be_destroyed = self.streams[owner].key == key && !is_confirmed;
        if on_time && !may_be_destroyed {
            return self.resolve(key, |_, _| false);
        }
        let id = known.unwrap_or_else(|| self.add(key, &|_, _| false));
        if may_be_destroyed {
            self.set_standing(id, Standing::Unconfirmed);
        }
        id
    }

    /// `None` during a capture, and `Some(None)` if the driver fails to say.
    fn driver_id(&self, key: StreamKey) -> Option<Option<u64>> {
        let device = self.events.device(key.device);
        match device.capture_id(key.handle) {
            Ok(Some(_)) => None,
            Ok(None) => Some(device.stream_id(key.handle).ok()),
            Err(_) => Some(None),
        }
    }

    /// Whether allocations on a handle have to ask the driver about captures.
    pub fn is_told_to_check(&self, handle: Stream) -> bool {
        handle != Stream::LEGACY && (self.checks_all_streams || self.checked_handles.contains(&handle))
    }

    fn first_standing(&self, key: StreamKey) -> Standing {
        // Nobody can destroy a per-thread stream.
        let is_checked = self.is_told_to_check(key.handle) && key.handle != Stream::PER_THREAD;
        if is_checked { Standing::Checked(None) } else { Standing::Ordinary }
    }

    fn set_standing(&mut self, id: StreamId, standing: Standing) {
        self.streams[id].standing = standing;
        self.changed.push(id);
    }

    fn add(&mut self, key: StreamKey, is_idle: &impl Fn(StreamId, Moment) -> bool) -> StreamId {
        let mut stream = KnownStream::new(key, self.first_standing(key));
        // It was no reader of what was freed before it was known.
        stream.pass(self.now, &mut self.events);
        stream.is_reader = key.device == self.events.own_ordinal();
        let gone = if stream.is_reader { self.take_gone(is_idle) } else { None };
        let id = gone.unwrap_or(self.streams.vacant_key());
        if stream.is_reader && gone.is_none_or(|id| !self.streams[id].is_reader) {
            self.readers.push(id);
        }
        match gone {
            Some(id) => self.streams[id] = stream,
            None => _ = self.streams.insert(stream),
        }
        self.ids.insert(key, id);
        self.changed.push(id);
        id
    }

    /// Looks at the two that were retired first, or looked at least lately.
    fn take_gone(&mut self, is_idle: &impl Fn(StreamId, Moment) -> bool) -> Option<StreamId> {
        // A wait that is under way holds ids.
        for _ in 0..self.retired.len().min(2) * usize::from(!self.events.is_frozen()) {
            let id = self.retired.pop_front()?;
            let stream = &mut self.streams[id];
            if stream.recorded_blocks == 0 && stream.poll(Moment::MAX, &mut self.events) {
                self.poll_barriers();
                if is_idle(id, self.finished) {
                    return Some(id);
                }
            }
            self.retired.push_back(id);
        }
        None
    }

    /// Stops using a stream's handle. If the stream still exists, one last fence covers every later free.
    fn retire(&mut self, id: StreamId, still_exists: bool) {
        let last = self.advance();
        if still_exists {
            self.fence(id);
        }
        self.set_standing(id, Standing::Retired(last));
        self.ids.remove(&self.streams[id].key);
        self.retired.push_back(id);
    }

    pub fn retire_handle(&mut self, handle: Stream) {
        for device in self.events.ordinals().collect::<Vec<_>>() {
            let key = StreamKey::here(handle, device);
            if handle != Stream::LEGACY && self.ids.contains_key(&key) {
                let id = self.resolve(key, |_, _| false);
                self.retire(id, true);
            }
        }
        if handle != Stream::PER_THREAD {
            self.checked_handles.remove(&handle);
        }
    }

    pub fn check_handle(&mut self, handle: Stream, is_idle: impl Fn(StreamId, Moment) -> bool) -> StreamId {
        self.checked_handles.insert(handle);
        let key = self.key(handle);
        // Until now it could not have been destroyed without notice, so it is the same stream.
        if let Some(&id) = self.ids.get(&key)
            && self.is_ordinary(id)
            && handle != Stream::LEGACY
        {
            self.set_standing(id, Standing::Checked(self.driver_id(key).flatten()));
            return id;
        }
        self.resolve(key, is_idle)
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        self.streams.iter_mut().for_each(|(_, stream)| stream.pass(Moment::MAX, &mut self.events));
    }
}
