//! Turns stream handles into the streams that the pool follows, as streams come and go.

use super::engine::Engine;
use super::heap::{ArenaId, LaneId};
use super::streams::{StreamId, StreamKey};
use crate::device::Stream;

/// Nothing says when a thread or a checked stream has gone. From this many streams on, idle ones make way.
const STREAMS_KEPT: usize = 32;

impl Engine {
    /// The stream behind a handle that the current call names.
    pub fn resolve(&mut self, key: StreamKey) -> StreamId {
        self.identify(key, false)
    }

    /// A checked handle may have passed to a new stream since the last call. So unless the caller is certain,
    /// it is the same stream only if the driver gave the same id both times.
    fn identify(&mut self, key: StreamKey, is_certain: bool) -> StreamId {
        let known = self.streams.find(key);
        let is_certain = is_certain || known.is_none();
        let mut id = known.unwrap_or_else(|| self.find_or_add(key));
        self.streams.get_mut(id).is_unconfirmed = false;
        self.forget_ended_captures(id);
        if !self.streams[id].is_checked || key.handle == Stream::PER_THREAD {
            return id;
        }
        let driver_id = match self.device.capture_id(key.handle) {
            // The id cannot be asked for, but a capture takes no general block and records no fence.
            Ok(Some(_)) => return id,
            Ok(None) => self.device.stream_id(key.handle).ok(),
            Err(_) => None,
        };
        if !is_certain && (driver_id.is_none() || driver_id != self.streams[id].driver_id) {
            self.retire(id, false);
            id = self.add_stream(key, true);
        }
        self.streams.get_mut(id).driver_id = driver_id;
        id
    }

    /// The stream that a free names for a block of `owner`.
    ///
    /// Callers name the allocation's stream even after they have retired and destroyed it. The same handle may
    /// just as well be a new stream that has used the block, and asking the driver which could crash. So the
    /// block waits until another call shows that the handle exists, or the whole device has been waited for.
    pub fn resolve_at_free(&mut self, key: StreamKey, owner: StreamId, on_time: bool) -> StreamId {
        let is_known = self.streams.find(key).is_some_and(|id| !self.streams[id].is_unconfirmed);
        let may_be_destroyed = self.streams[owner].key == key && !is_known;
        if on_time && !may_be_destroyed {
            return self.resolve(key);
        }
        let id = self.find_or_add(key);
        self.streams.get_mut(id).is_unconfirmed = may_be_destroyed;
        id
    }

    /// The stream behind a handle, without a word to the driver about it.
    fn find_or_add(&mut self, key: StreamKey) -> StreamId {
        self.streams.find(key).unwrap_or_else(|| {
            self.add_stream(key, self.config.check_streams || self.checked_handles.contains(&key.handle))
        })
    }

    fn add_stream(&mut self, key: StreamKey, is_checked: bool) -> StreamId {
        let slot = (0..self.streams.len()).find(|&id| self.is_replaceable(id));
        let id = self.streams.add(key, is_checked && key.handle != Stream::LEGACY, slot);
        if slot.is_none() {
            let lanes = self.general.map(|arena| self.heap.lane_of(arena, id, &self.config));
            self.general_lanes.push(lanes);
        }
        self.refresh_lanes(id);
        id
    }

    /// Whether a new stream may take over this one's slot, and with it its free blocks.
    fn is_replaceable(&mut self, id: StreamId) -> bool {
        let line = &self.streams[id];
        let may_be_gone =
            line.is_retired || line.is_unconfirmed || (line.is_eager() && self.streams.len() >= STREAMS_KEPT);
        // A graph may be replayed on any stream, so no event tells when a private lane's blocks are idle.
        let mut lanes = self.heap.lanes.iter().filter(|(_, lane)| lane.stream == id);
        may_be_gone
            && lanes.all(|(_, lane)| lane.active_blocks == 0 && !lane.is_private)
            && self.streams.is_drained(id)
    }

    /// The lane of a stream in a private pool's arena.
    pub fn private_lane(&mut self, arena: ArenaId, stream: StreamId) -> LaneId {
        let lane = self.heap.lane_of(arena, stream, &self.config);
        self.heap.lane_mut(lane).handle = self.streams[stream].key.handle;
        lane
    }

    /// Copies what the warm paths need to know about a stream into its lanes.
    fn refresh_lanes(&mut self, id: StreamId) {
        let line = &self.streams[id];
        for lane in self.general_lanes[id] {
            let lane = self.heap.lane_mut(lane);
            (lane.handle, lane.frees_need_care) = (line.key.handle, line.is_eager() || line.is_retired);
        }
        self.shortcut = None;
    }

    pub fn retire_stream(&mut self, handle: Stream) {
        let key = StreamKey::here(handle);
        if handle != Stream::PER_THREAD {
            self.checked_handles.remove(&handle);
        }
        if handle != Stream::LEGACY && self.streams.find(key).is_some() {
            let id = self.resolve(key);
            self.retire(id, true);
        }
    }

    fn retire(&mut self, id: StreamId, still_exists: bool) {
        self.streams.retire(id, still_exists);
        self.refresh_lanes(id);
    }

    pub fn check_stream(&mut self, handle: Stream) {
        self.checked_handles.insert(handle);
        let key = StreamKey::here(handle);
        let unchecked =
            self.streams.find(key).filter(|&id| handle != Stream::LEGACY && !self.streams[id].is_checked);
        if let Some(id) = unchecked {
            self.streams.get_mut(id).is_checked = true;
            // Its earlier frees were left unfenced.
            self.streams.stamp(id);
            self.refresh_lanes(id);
        }
        // Until now it could not have been destroyed without notice.
        self.identify(key, unchecked.is_some());
    }
}
