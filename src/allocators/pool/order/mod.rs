//! Stream order. One type, [`Order`], keeps the stream rule:
//!
//! > Before freed memory serves another stream, or its address is unmapped, everything that *any* stream had
//! > queued at the free must have finished, or be ordered before the new use.
//!
//! Programs read a block on a second stream without recording it, and PyTorch allows for that, so the block's own
//! stream is not enough. A *barrier* is a fence on every known stream, or one event for the whole context.

mod events;
mod identity;
mod stream;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use self::events::Events;
use self::stream::{KnownStream, Standing};
pub use self::stream::{StreamId, StreamKey};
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

    /// The wait itself takes one moment.
    pub fn has_frees_since_wait(&self) -> bool {
        self.now > self.synchronized + 1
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

impl Drop for Order {
    fn drop(&mut self) {
        self.streams.iter_mut().for_each(|(_, stream)| stream.pass(Moment::MAX, &mut self.events));
    }
}
