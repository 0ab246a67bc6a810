//! Ordered frees on a block's own stream, whose questions to the driver are left to the front end.

use super::fences::Fence;
use super::{Moment, Order, Standing, StreamId};
use crate::allocators::interface::{Confirmed, Home, HomeFree};
use crate::device::Stream;

impl Order {
    /// The moment of the free, unless it may be on another stream than `id` or needs more care.
    #[inline]
    pub fn free_at_home(&mut self, id: StreamId, free: HomeFree, needs_fence: bool) -> Option<Moment> {
        let (key, has_scopes) = (self.key(free.stream), self.has_scopes());
        let stream = self.streams.get_mut(&id).filter(|stream| stream.key == key)?;
        let driver_id = match stream.standing {
            Standing::Checked(driver_id) => driver_id,
            // Another thread may begin a capture of it at any time.
            Standing::Trusted if !needs_fence || key.handle == Stream::LEGACY => None,
            _ => return None,
        };
        if !needs_fence {
            return (free.confirm)(Home { driver_id, fence: None }).map(|_| self.advance());
        }
        if has_scopes || !stream.pending.is_empty() {
            return None;
        }
        let gpu = self.gpus.get_mut(&key.device)?;
        let event = gpu.take_event()?;
        let Some(confirmed) = (free.confirm)(Home { driver_id, fence: Some(event.handle) }) else {
            gpu.put_back(event);
            return None;
        };
        // One event for a stream is enough, however far the host runs ahead.
        while let Some(older) = stream.unvetted.take().or_else(|| stream.fences.pop_front()) {
            gpu.put_back(older.event);
        }
        let fence = Fence { event, moment: self.now + 1 };
        match confirmed {
            Confirmed::Fully => stream.fences.push_back(fence),
            Confirmed::ButForCapture => stream.unvetted = Some(fence),
        }
        Some(self.advance())
    }

    /// Lets a fence count that may have been captured, which takes a free that the driver itself would refuse.
    /// The legacy stream tells whether such a capture may still go on. After it, the event can only give an error.
    pub(super) fn vet_fence(&mut self, id: StreamId) {
        let ordinal = self.streams[&id].key.device;
        if self.streams[&id].unvetted.is_some()
            && self.device(ordinal).capture_id(Stream::LEGACY) == Ok(None)
            && let Some(fence) = self.known(id).unvetted.take()
        {
            let is_newest = fence.moment > self.streams[&id].fenced();
            if is_newest && fence.event.device.event_finished(fence.event.handle).is_ok() {
                self.known(id).fences.push_back(fence);
            } else {
                self.gpu(ordinal).put_back(fence.event);
            }
        }
    }
}
