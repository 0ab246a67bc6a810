//! One stream: who it is, and how far it is known to have got.

use std::collections::VecDeque;

use super::events::Events;
use crate::allocators::pool::moment::{Moment, NEVER_USED};
use crate::device::{DeviceError, EventHandle, Stream};
use crate::support::thread::this_thread;

/// `CUDA_ERROR_INVALID_HANDLE`.
const INVALID_HANDLE: u32 = 400;

pub type StreamId = usize;

/// What tells one stream from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamKey {
    pub handle: Stream,
    pub device: usize,
    /// The thread of a per-thread stream; otherwise 0.
    thread: u64,
}

impl StreamKey {
    /// The stream that `handle` means on the calling thread.
    #[inline]
    pub fn here(handle: Stream, device: usize) -> Self {
        Self { handle, device, thread: if handle == Stream::PER_THREAD { this_thread() } else { 0 } }
    }
}

/// When a stream's handle may be given to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// At any time: it will be retired before it is destroyed.
    Ordinary,
    /// During calls that name it: it may be destroyed without notice. This is `cuStreamGetId`, if known.
    Checked(Option<u64>),
    /// Not until a call confirms it: it is known only from a free, which may have named a destroyed stream.
    Unconfirmed,
    /// Never again. It got no work after this moment.
    Retired(Moment),
    /// It is no stream, but stands for all those of the context.
    Context,
}

/// An event that follows all the work that its stream had queued by a moment.
#[derive(Clone, Copy)]
pub struct Fence {
    pub event: EventHandle,
    pub moment: Moment,
}

/// A driver call that fails here only leaves work counted as unfinished, which is always safe.
pub struct KnownStream {
    pub key: StreamKey,
    pub standing: Standing,
    /// Live and pending blocks of other streams that were recorded on this one, and its misses under way.
    pub recorded_blocks: u64,
    /// It has been made to wait for all streams' work up to this moment.
    pub waited: Moment,
    /// Whether it is among those that barriers wait for.
    pub is_reader: bool,
    /// It was retired only because its id was unknown, so it may still get work on the blocks recorded for it.
    pub may_live_on: bool,
    finished: Moment,
    /// Unfinished as far as is known, oldest first.
    fences: VecDeque<Fence>,
    /// The driver refuses our events on it, so it is another context's, and no wait of ours covers it.
    is_foreign: bool,
}

impl KnownStream {
    pub fn new(key: StreamKey, standing: Standing) -> Self {
        let (waited, finished) = (NEVER_USED, NEVER_USED);
        Self {
            key,
            standing,
            recorded_blocks: 0,
            waited,
            is_reader: false,
            may_live_on: false,
            finished,
            fences: VecDeque::new(),
            is_foreign: false,
        }
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.standing, Standing::Retired(_))
    }

    /// Whether it is retired, and all its work is known to have finished.
    pub fn is_gone(&self) -> bool {
        self.finished == Moment::MAX
    }

    pub fn is_foreign(&self) -> bool {
        self.is_foreign
    }

    /// Whether the handle may be used in a call that names it.
    pub fn may_be_named(&self) -> bool {
        matches!(self.standing, Standing::Ordinary | Standing::Checked(_))
            && self.key == StreamKey::here(self.key.handle, self.key.device)
    }

    /// Whether the handle may be used now, whatever the call.
    pub fn is_at_hand(&self) -> bool {
        self.standing == Standing::Context || (self.standing == Standing::Ordinary && self.may_be_named())
    }

    pub fn finished(&self) -> Moment {
        self.finished
    }

    pub fn fenced(&self) -> Moment {
        self.fences.back().map_or(self.finished, |fence| fence.moment)
    }

    /// The oldest unfinished fence that covers a moment.
    pub fn fence_for(&self, moment: Moment) -> Option<Fence> {
        self.fences.get(self.fences.partition_point(|fence| fence.moment < moment)).copied()
    }

    /// A stream whose status cannot be read counts as capturing.
    pub fn is_capturing(&self, events: &Events) -> bool {
        events.device(self.key.device).capture_id(self.key.handle) != Ok(None)
    }

    /// Records a fence, unless the stream is capturing. The handle must be usable.
    pub fn fence(&mut self, moment: Moment, events: &mut Events) {
        let is_stream = self.standing != Standing::Context;
        if self.fenced() >= moment || (is_stream && self.is_capturing(events)) {
            return;
        }
        let StreamKey { handle, device: ordinal, .. } = self.key;
        let Some(event) = events.take(ordinal) else { return };
        let device = events.device(ordinal);
        let outcome =
            if is_stream { device.record_event(event, handle) } else { device.record_context_event(event) };
        self.is_foreign = is_stream && matches!(outcome, Err(DeviceError::Call { code: INVALID_HANDLE, .. }));
        // Another thread may begin a capture at any time, and a captured event must never be queried.
        let may_race = handle != Stream::PER_THREAD && handle != Stream::LEGACY;
        if outcome.is_ok() && !(may_race && self.is_capturing(events)) {
            self.fences.push_back(Fence { event, moment });
        } else {
            events.put_back(ordinal, event);
        }
    }

    /// Whether the host has seen it pass a moment. It stops asking at the first unfinished fence.
    pub fn poll(&mut self, moment: Moment, events: &mut Events) -> bool {
        while self.finished < moment
            && let Some(&fence) = self.fences.front()
            && events.device(self.key.device).event_finished(fence.event) == Ok(true)
        {
            self.pass(fence.moment, events);
        }
        self.finished >= moment
    }

    /// Notes that the host has seen it pass a moment.
    pub fn pass(&mut self, moment: Moment, events: &mut Events) {
        let is_last = matches!(self.standing, Standing::Retired(last) if moment >= last)
            && !(self.may_live_on && self.recorded_blocks > 0);
        self.finished = if is_last { Moment::MAX } else { self.finished.max(moment) };
        while let Some(&fence) = self.fences.front()
            && fence.moment <= self.finished
        {
            self.fences.pop_front();
            events.put_back(self.key.device, fence.event);
        }
    }
}
