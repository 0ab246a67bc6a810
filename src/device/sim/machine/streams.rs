//! Streams, events and the order of work.

use super::clock::{Clock, QueuedWork, StreamIndex};
use super::stream_state::{Event, thread_number};
use super::{Call, Machine, Status, Store, code};

const LEGACY_HANDLE: usize = 1;
const PER_THREAD_HANDLE: usize = 2;
/// This many refused polls in a row, with nothing queued between them, count as a wait.
const SPIN_POLLS: u32 = 3;

impl<S: Store> Machine<S> {
    pub fn create_stream(&mut self, device: usize, is_blocking: bool) -> usize {
        let streams = &mut self.streams;
        let handle = streams.spare_handles.pop().unwrap_or_else(|| {
            streams.next_handle += 16;
            streams.next_handle
        });
        let stream = streams.add(device, is_blocking);
        streams.by_handle.insert(handle, stream);
        handle
    }

    /// Returns at once, with the stream's work still pending.
    pub fn destroy_stream(&mut self, handle: usize) -> Status {
        let stream = self.streams.by_handle.remove(&handle).ok_or_else(|| self.unknown_stream(handle))?;
        self.streams.all[stream].is_destroyed = true;
        self.streams.spare_handles.extend(self.options.recycle_streams.then_some(handle));
        Ok(())
    }

    pub fn stream_id(&mut self, device: usize, handle: usize) -> Status<u64> {
        self.enter(device, Call::StreamId)?;
        let stream = self.stream(device, handle)?;
        if self.streams.all[stream].capture.is_some() {
            return Err(self.violation(code::CAPTURE_UNSUPPORTED, "id of a capturing stream", handle as u64));
        }
        Ok(stream as u64 + 1)
    }

    pub fn device_of_stream(&mut self, device: usize, handle: usize) -> Status<usize> {
        self.stream(device, handle).map(|stream| self.streams.all[stream].device)
    }

    /// Queues one operation, and names it for [`has_finished`](Self::has_finished).
    #[inline]
    pub fn submit(&mut self, device: usize, handle: usize) -> Status<(StreamIndex, u64)> {
        let stream = self.usable_stream(device, handle)?;
        Ok((stream, self.streams.queue_work(stream)))
    }

    pub fn has_finished(&self, (stream, tick): (StreamIndex, u64)) -> bool {
        tick <= self.streams.all[stream].finished
    }

    pub fn pass_time(&mut self, ticks: u64) {
        self.streams.now += ticks;
    }

    pub fn synchronize(&mut self, device: usize) -> Status {
        self.enter(device, Call::Synchronize)?;
        self.refuse_device_wait_in_capture(device)?;
        self.finish_device(device);
        Ok(())
    }

    pub fn synchronize_stream(&mut self, device: usize, handle: usize) -> Status {
        self.stream_work(device, handle).map(|work| self.block_on(device, &work))
    }

    pub fn query_stream(&mut self, device: usize, handle: usize) -> Status<bool> {
        self.stream_work(device, handle).map(|work| self.poll(device, work))
    }

    pub fn create_event(&mut self, device: usize) -> Status<u64> {
        self.enter(device, Call::CreateEvent)?;
        self.streams.last_event += 16;
        self.streams.events.insert(self.streams.last_event, Event { device, ..Event::default() });
        Ok(self.streams.last_event)
    }

    pub fn destroy_event(&mut self, device: usize, event: u64) -> Status {
        self.enter(device, Call::DestroyEvent)?;
        self.streams.events.remove(&event).map(drop).ok_or_else(|| self.unknown_event(event))
    }

    pub fn record_event(&mut self, device: usize, event: u64, handle: usize) -> Status {
        self.enter(device, Call::RecordEvent)?;
        let stream = self.usable_stream(device, handle)?;
        let stream = &self.streams.all[stream];
        let Some(recorded) = self.streams.events.get_mut(&event) else {
            return Err(self.unknown_event(event));
        };
        if recorded.device != stream.device {
            let what = "event recorded on a stream of another device";
            return Err(self.violation(code::INVALID_HANDLE, what, handle as u64));
        }
        recorded.after.clone_from(&stream.ordered_after);
        recorded.capture = stream.capture;
        Ok(())
    }

    pub fn record_context_event(&mut self, device: usize, event: u64) -> Status {
        self.enter(device, Call::RecordContextEvent)?;
        if !self.options.context_events {
            return Err(self.violation(
                code::NOT_SUPPORTED,
                "context event on a driver that has none",
                event,
            ));
        }
        self.refuse_device_wait_in_capture(device)?;
        let mut after = Clock::default();
        for stream in self.streams.all.iter().filter(|stream| stream.device == device) {
            after.merge(&stream.ordered_after);
        }
        after.retain(|stream, tick| !self.has_finished((stream, tick)));
        let Some(recorded) = self.streams.events.get_mut(&event) else {
            return Err(self.unknown_event(event));
        };
        if recorded.device != device {
            return Err(self.violation(code::INVALID_HANDLE, "context event of another device", event));
        }
        (recorded.after, recorded.capture) = (after, None);
        Ok(())
    }

    pub fn query_event(&mut self, device: usize, event: u64) -> Status<bool> {
        self.enter(device, Call::QueryEvent)?;
        self.event_work(event).map(|work| self.poll(device, work))
    }

    pub fn synchronize_event(&mut self, device: usize, event: u64) -> Status {
        self.enter(device, Call::SynchronizeEvent)?;
        self.event_work(event).map(|work| self.block_on(device, &work))
    }

    pub fn stream_wait_event(&mut self, device: usize, handle: usize, event: u64) -> Status {
        self.enter(device, Call::StreamWaitEvent)?;
        let stream = self.usable_stream(device, handle)?;
        let Some(awaited) = self.streams.events.get(&event) else { return Err(self.unknown_event(event)) };
        let (work, capture) = (awaited.after.clone(), awaited.capture);
        self.order_after(device, stream, &work, capture)
    }

    /// The program's own wait of one stream for another. It uses no event, and no fault strikes it.
    pub fn wait_stream(&mut self, device: usize, handle: usize, other_handle: usize) -> Status {
        let (stream, other) =
            (self.usable_stream(device, handle)?, self.usable_stream(device, other_handle)?);
        let (work, capture) =
            (self.streams.all[other].ordered_after.clone(), self.streams.all[other].capture);
        self.order_after(device, stream, &work, capture)
    }

    /// What an event on the stream would cover, for the program's own use. No fault strikes it.
    pub fn queued_work(&mut self, device: usize, handle: usize) -> Status<QueuedWork> {
        self.stream_work(device, handle).map(QueuedWork)
    }

    pub fn wait_for_work(&mut self, device: usize, handle: usize, work: &QueuedWork) -> Status {
        let stream = self.usable_stream(device, handle)?;
        self.order_after(device, stream, &work.0, None)
    }

    fn order_after(
        &mut self,
        device: usize,
        stream: StreamIndex,
        work: &Clock,
        capture: Option<u64>,
    ) -> Status {
        self.join_capture(stream, capture)?;
        let mut order = std::mem::take(&mut self.streams.all[stream].ordered_after);
        let stalls =
            work.entries().any(|(other, tick)| self.is_running(other, tick) && tick > order.tick(other));
        self.gpus[device].counters.waits += u64::from(stalls);
        order.merge(work);
        // Clocks would otherwise grow with every stream that ever existed.
        let all = &mut self.streams.all;
        order.retain(|other, tick| !all[other].is_destroyed || tick > all[other].finished);
        all[stream].ordered_after = order;
        Ok(())
    }

    pub(super) fn finish_device(&mut self, device: usize) {
        let mut work = Clock::default();
        for stream in self.streams.all.iter_mut().filter(|stream| stream.device == device) {
            work.merge(&stream.ordered_after);
            if stream.is_destroyed {
                stream.ordered_after = Clock::default();
            }
        }
        self.block_on(device, &work);
    }

    #[inline]
    pub(super) fn stream(&mut self, device: usize, handle: usize) -> Status<StreamIndex> {
        match handle {
            0 | LEGACY_HANDLE => Ok(device),
            PER_THREAD_HANDLE => Ok(self.per_thread_stream(device)),
            _ => self.streams.by_handle.get(&handle).copied().ok_or_else(|| self.unknown_stream(handle)),
        }
    }

    #[inline]
    pub(super) fn usable_stream(&mut self, device: usize, handle: usize) -> Status<StreamIndex> {
        let stream = self.stream(device, handle)?;
        if self.is_barred_legacy_stream(stream) {
            let what = "use of the legacy stream while a blocking stream captures";
            return Err(self.violation(code::CAPTURE_IMPLICIT, what, handle as u64));
        }
        Ok(stream)
    }

    fn per_thread_stream(&mut self, device: usize) -> StreamIndex {
        let key = (device, thread_number());
        self.streams.by_device_and_thread.get(&key).copied().unwrap_or_else(|| {
            let stream = self.streams.add(device, true);
            self.streams.by_device_and_thread.insert(key, stream);
            stream
        })
    }

    fn stream_work(&mut self, device: usize, handle: usize) -> Status<Clock> {
        let stream = self.usable_stream(device, handle)?;
        if self.streams.all[stream].capture.is_some() {
            let what = "wait on or query of a capturing stream";
            return Err(self.violation(code::CAPTURE_UNSUPPORTED, what, handle as u64));
        }
        Ok(self.streams.all[stream].ordered_after.clone())
    }

    fn event_work(&mut self, event: u64) -> Status<Clock> {
        match self.streams.events.get(&event) {
            Some(Event { after, capture: None, .. }) => Ok(after.clone()),
            Some(_) => {
                let what = "wait on or query of an event recorded in a capture";
                Err(self.violation(code::CAPTURED_EVENT, what, event))
            }
            None => Err(self.unknown_event(event)),
        }
    }

    fn is_running(&self, stream: StreamIndex, tick: u64) -> bool {
        !self.has_finished((stream, tick)) && tick.saturating_add(self.options.lag_ticks) > self.streams.now
    }

    fn block_on(&mut self, device: usize, work: &Clock) {
        self.gpus[device].counters.syncs += 1;
        self.streams.finish(work);
    }

    fn poll(&mut self, device: usize, work: Clock) -> bool {
        self.streams.now += 1;
        let is_running = work.entries().any(|(stream, tick)| self.is_running(stream, tick));
        let refused = &mut self.streams.refused_polls;
        let earlier = refused.iter().position(|(polled, _)| *polled == work);
        let refusals = earlier.map_or(0, |found| refused.swap_remove(found).1);
        if is_running {
            refused.push((work, refusals.saturating_add(1)));
        } else {
            self.gpus[device].counters.syncs += u64::from(refusals >= SPIN_POLLS);
            self.streams.finish(&work);
        }
        !is_running
    }

    fn unknown_stream(&mut self, handle: usize) -> u32 {
        self.violation(code::INVALID_HANDLE, "use of a destroyed or unknown stream", handle as u64)
    }

    fn unknown_event(&mut self, event: u64) -> u32 {
        self.violation(code::INVALID_HANDLE, "use of a destroyed or unknown event", event)
    }
}
