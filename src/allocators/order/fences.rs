//! Fences: events by which the host learns that work has finished.

use std::sync::Arc;

use super::{Known, Moment, NEVER_USED, Named, Order, Standing, StreamId};
use crate::device::{Device, DeviceError, DeviceResult, EventHandle, Stream};

/// `CUDA_ERROR_INVALID_HANDLE`.
const INVALID_HANDLE: u32 = 400;

/// A stream that was destroyed without notice looks like one that is idle. When a new stream finds this many others
/// with nothing but freed memory, the program is taken to make a stream for each request. Programs that keep their
/// streams have a few: to compute, to copy each way, and to communicate.
pub const IDLE_STREAMS_MAX: usize = 8;

pub(super) struct Event {
    pub device: Arc<dyn Device>,
    pub handle: EventHandle,
}

impl Drop for Event {
    fn drop(&mut self) {
        // Nothing more can be done about an event that will not go.
        _ = self.device.destroy_event(self.handle);
    }
}

/// An event that follows all the work that a stream, or a whole context, had queued by a moment.
#[derive(Clone)]
pub(super) struct Fence {
    /// Shared with a thread that waits for it, so that it is not recorded anew meanwhile.
    pub event: Arc<Event>,
    pub moment: Moment,
}

impl Fence {
    fn has_finished(&self) -> bool {
        self.event.device.event_finished(self.event.handle) == Ok(true)
    }
}

pub(super) struct Gpu {
    pub device: Arc<dyn Device>,
    /// The host has seen all its streams finish what they had queued by this moment.
    pub finished: Moment,
    /// Stands for a stream that is unknown, or for all. It never gets a fence.
    pub any_stream: StreamId,
    context_fence: Option<Fence>,
    spare_events: Vec<Arc<Event>>,
}

impl Gpu {
    pub fn new(device: Arc<dyn Device>, any_stream: StreamId) -> Self {
        Self { device, finished: NEVER_USED, any_stream, context_fence: None, spare_events: Vec::new() }
    }

    #[inline]
    pub fn take_event(&mut self) -> Option<Arc<Event>> {
        let create = || Some(Event { handle: self.device.create_event().ok()?, device: self.device.clone() });
        self.spare_events.pop().or_else(|| create().map(Arc::new))
    }

    #[inline]
    pub fn put_back(&mut self, event: Arc<Event>) {
        self.spare_events.extend((Arc::strong_count(&event) == 1).then_some(event));
    }

    pub fn poll(&mut self) {
        if let Some(fence) = self.context_fence.take_if(|it| it.moment <= self.finished || it.has_finished())
        {
            self.finished = self.finished.max(fence.moment);
            self.put_back(fence.event);
        }
    }
}

/// The work that may still use some freed memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LastUse {
    pub moment: Moment,
    /// The stream whose fence covers that work. With none, any stream may be reading the memory.
    pub stream: Option<StreamId>,
}

impl Known {
    pub(super) fn fenced(&self) -> Moment {
        self.fences.back().map_or(self.passed, |fence| fence.moment)
    }

    /// Whether it has pending frees that are newer than its fences.
    pub(super) fn lacks_fence(&self) -> bool {
        self.pending.back().is_some_and(|&(moment, _)| self.fenced() < self.last_work(moment))
    }

    /// No work was queued after a last fence.
    pub(super) fn last_work(&self, moment: Moment) -> Moment {
        if let Standing::Gone(Some(last)) = self.standing { moment.min(last) } else { moment }
    }
}

impl Order {
    /// The last use of memory that a stream's block freed at `moment`. `unordered` is the last free, among the blocks
    /// that it may have merged with, that was not promised to follow every use.
    pub fn last_use(&self, id: StreamId, moment: Moment, unordered: Moment) -> LastUse {
        match self.streams[&id].standing {
            _ if !self.shares_behind_fences => LastUse { moment, stream: None },
            Standing::Gone(Some(last)) if moment <= last => LastUse { moment: last, stream: Some(id) },
            _ => LastUse { moment, stream: (unordered <= self.finished()).then_some(id) },
        }
    }

    /// The use by a graph's replay, or by other work that no free has followed.
    pub fn use_until_now(&self) -> LastUse {
        LastUse { moment: self.now + 1, stream: None }
    }

    /// Whether the host has seen that work finish. It makes no driver call: see [`Self::poll`].
    pub fn is_over(&self, last_use: LastUse) -> bool {
        let stream = last_use.stream.and_then(|id| self.streams.get(&id));
        last_use.moment <= self.finished().max(stream.map_or(NEVER_USED, |stream| stream.passed))
    }

    /// Whether that work can be waited for without a call that concerns the whole context.
    pub fn has_fence(&self, last_use: LastUse) -> bool {
        self.fence_for(last_use).is_some()
    }

    /// Orders a named stream behind work that [has a fence](Self::has_fence).
    pub fn make_wait(&self, waiter: Named, last_use: LastUse) -> DeviceResult<()> {
        let event = &self.fence_for(last_use).expect("the caller has found a fence").event;
        event.device.stream_wait_event(self.streams[&waiter.id].key.handle, event.handle)
    }

    /// Asks how far a stream has got. It stops at the first answer of "not yet", so it is never a spin.
    pub fn poll(&mut self, id: StreamId) {
        self.vet_fence(id);
        if !self.streams[&id].fences.is_empty() {
            self.pass(id, self.gpus[&self.streams[&id].key.device].finished);
        }
        while let Some(fence) = self.streams[&id].fences.front().filter(|fence| fence.has_finished()) {
            self.pass(id, fence.moment);
        }
    }

    pub fn poll_all(&mut self) {
        let fenced = self.streams.iter().filter(|(_, it)| !it.fences.is_empty() || it.unvetted.is_some());
        fenced.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.poll(id));
        self.poll_context();
    }

    /// The last fence of streams that may have gone without notice: one event for their whole context. It would spoil
    /// a capture, so it is recorded only when such streams have piled up, and never during a known one.
    /// An earlier one will do, if it covers the frees up to `oldest`.
    pub fn fence_own_context(&mut self, oldest: Moment) {
        self.fence_context(self.own_device, oldest);
    }

    pub(super) fn fence_context(&mut self, ordinal: usize, oldest: Moment) {
        self.gpu(ordinal).poll();
        let gpu = &self.gpus[&ordinal];
        let covered = gpu.context_fence.as_ref().map_or(gpu.finished, |fence| fence.moment);
        if oldest <= covered || !gpu.device.has_context_events() || self.may_capture_on(ordinal) {
            return;
        }
        let (moment, gpu) = (self.now, self.gpu(ordinal));
        let Some(event) = gpu.take_event() else { return };
        match gpu.device.record_context_event(event.handle) {
            Ok(()) => {
                if let Some(older) = gpu.context_fence.replace(Fence { event, moment }) {
                    gpu.put_back(older.event);
                }
            }
            Err(_) => gpu.put_back(event),
        }
        gpu.poll();
    }

    /// Asks whether the own device's [context fence](Self::fence_own_context) has finished.
    pub fn poll_context(&mut self) {
        self.gpu(self.own_device).poll();
    }

    /// Records the fence of a free that follows every use of its block, and returns whether it could.
    pub fn fence_free(&mut self, named: Named) -> bool {
        // One event for a stream is enough, however far the host runs ahead.
        if named.capture.is_none() && self.streams[&named.id].pending.is_empty() {
            self.drop_fences(named.id, Moment::MAX);
        }
        self.fence_named(named)
    }

    /// Records a fence behind all that a named stream has queued, unless it is capturing.
    pub fn fence_now(&mut self, named: Named) -> Option<LastUse> {
        let moment = self.advance();
        self.fence_free(named).then_some(LastUse { moment, stream: Some(named.id) })
    }

    pub(super) fn fence_named(&mut self, named: Named) -> bool {
        match self.streams[&named.id].standing {
            Standing::Trusted => self.fence_at_hand(named.id),
            _ => named.capture.is_none() && self.fence(named.id),
        }
    }

    /// Another thread may begin a capture of it at any time, and a captured event must never be queried.
    pub(super) fn fence_at_hand(&mut self, id: StreamId) -> bool {
        let (stream, now) = (&self.streams[&id], self.now);
        let may_race = stream.key.handle != Stream::LEGACY && stream.key.handle != Stream::PER_THREAD;
        if stream.fenced() < now
            && !self.is_capturing(id)
            && self.fence(id)
            && may_race
            && self.is_capturing(id)
            && let Some(fence) = self.known(id).fences.pop_back()
        {
            self.gpu(self.streams[&id].key.device).put_back(fence.event);
        }
        self.streams[&id].fenced() >= now
    }

    /// The handle must be usable, and the stream not capturing.
    pub(super) fn fence(&mut self, id: StreamId) -> bool {
        let (moment, key) = (self.now, self.streams[&id].key);
        let gpu = self.gpu(key.device);
        let Some(event) = gpu.take_event() else { return false };
        let outcome = gpu.device.record_event(event.handle, key.handle);
        match outcome {
            Ok(()) => self.known(id).fences.push_back(Fence { event, moment }),
            Err(DeviceError::Call { code: INVALID_HANDLE, .. }) => self.known(id).is_foreign = true,
            Err(_) => gpu.put_back(event),
        }
        outcome.is_ok()
    }

    pub(super) fn fence_for(&self, last_use: LastUse) -> Option<&Fence> {
        let covers = |fence: &&Fence| fence.moment >= last_use.moment;
        let stream = last_use.stream.and_then(|id| self.streams.get(&id));
        let of_stream = stream.and_then(|stream| stream.fences.iter().find(covers));
        of_stream.or(self.gpus[&self.own_device].context_fence.as_ref().filter(covers))
    }

    /// Notes that the host has seen a stream pass a moment.
    pub(super) fn pass(&mut self, id: StreamId, moment: Moment) {
        let stream = self.known(id);
        stream.passed = stream.passed.max(moment);
        self.drop_fences(id, moment);
    }

    pub(super) fn drop_fences(&mut self, id: StreamId, through: Moment) {
        while let Some(stream) = self.streams.get_mut(&id)
            && stream.fences.front().is_some_and(|fence| fence.moment <= through)
            && let Some(fence) = stream.fences.pop_front()
        {
            let ordinal = stream.key.device;
            self.gpu(ordinal).put_back(fence.event);
        }
    }

    pub(super) fn gpu(&mut self, ordinal: usize) -> &mut Gpu {
        self.gpus.get_mut(&ordinal).expect("a key's device is open")
    }

    fn finished(&self) -> Moment {
        self.gpus[&self.own_device].finished
    }
}
