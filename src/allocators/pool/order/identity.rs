//! Which stream a handle means, as streams come and go.

use super::stream::{KnownStream, Standing};
use super::{Coverage, Order, StreamId, StreamKey};
use crate::allocators::pool::moment::Moment;
use crate::device::{DeviceResult, Stream};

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
