//! Everything that waits for the device. It never does so under the pool's lock, because the device may be
//! running a stream callback that is freeing a block.

use super::Pool;
use super::miss::Shortage;
use crate::allocators::error::Result;
use crate::allocators::interface::REQUEST_BYTES_MAX;
use crate::device::{DeviceResult, Stream};

impl Pool {
    /// The last rungs of the ladder: wait for queued work, then give the cache back, then fail.
    pub(super) fn recover(&self, request_bytes: u64, stream: Stream, mut shortage: Shortage) -> Result<u64> {
        let _recovery = self.recovery.lock();
        let (mut has_waited, mut has_released) = (false, false);
        loop {
            match shortage {
                Shortage::Device(error) => return Err(error.into()),
                Shortage::Collect { held_bytes_max } => self.release_idle(held_bytes_max)?,
                Shortage::NoRoom
                    if has_released
                        || request_bytes > self.lock().budget.limit_bytes.min(REQUEST_BYTES_MAX) =>
                {
                    return Err(self.lock().out_of_memory(request_bytes, stream).into());
                }
                Shortage::NoRoom if has_waited => {
                    has_released = true;
                    self.release_idle(0)?;
                }
                Shortage::NoRoom => {
                    has_waited = true;
                    self.lock().stats.retries += 1;
                    self.wait_for_work()?;
                }
            }
            match self.lock().allocate(request_bytes, stream, false) {
                Ok(address) => return Ok(address),
                Err(next) => shortage = next,
            }
        }
    }

    /// Waits for the work queued so far: on the whole device if no graph is being captured, in which case
    /// it returns the tick that was waited for, and otherwise on the streams that may be asked.
    ///
    /// The caller holds `recovery`.
    fn wait_for_work(&self) -> DeviceResult<Option<u64>> {
        let mut engine = self.lock();
        engine.stats.host_waits += 1;
        let tick = engine.streams.now();
        if !engine.may_be_capturing() {
            drop(engine);
            self.device.synchronize()?;
            let streams = &mut self.lock().streams;
            (0..streams.len()).for_each(|id| streams.mark_finished(id, tick));
            streams.start_round();
            return Ok(Some(tick));
        }
        let events = engine.streams.lend_events();
        drop(engine);
        let outcomes: Vec<_> =
            events.iter().map(|&(_, event)| self.device.synchronize_event(event)).collect();
        let streams = &mut self.lock().streams;
        for ((id, event), outcome) in events.into_iter().zip(&outcomes) {
            streams.return_event(event);
            if outcome.is_ok() {
                streams.mark_finished(id, tick);
            }
        }
        streams.start_round();
        outcomes.into_iter().collect::<DeviceResult<()>>().map(|()| None)
    }

    /// Gives idle memory back until no more than `held_bytes_max` is held. The caller holds `recovery`.
    pub(super) fn release_idle(&self, held_bytes_max: u64) -> DeviceResult<()> {
        let synchronized_tick = self.wait_for_work()?;
        let mut detached = Vec::new();
        let mut outcome = self.lock().release_idle(held_bytes_max, synchronized_tick, &mut detached);
        for segment in detached {
            match segment.free(&*self.device) {
                Ok(()) => self.lock().note_segment_freed(&segment),
                Err(error) => {
                    self.lock().segments.orphans.push(segment);
                    outcome = Err(error);
                }
            }
        }
        outcome
    }
}

impl Drop for Pool {
    /// Gives back all memory, live blocks included. It leaks instead if the device cannot be waited for.
    fn drop(&mut self) {
        let engine = self.engine.get_mut();
        if engine.may_be_capturing() || self.device.synchronize().is_err() {
            return;
        }
        // There is nobody left to report a failure to.
        for segment in engine.segments.by_address.values().chain(&engine.segments.orphans) {
            _ = segment.free(&*self.device);
        }
        for id in engine.pages.pages.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            _ = engine.pages.destroy(id);
        }
        for (&address, &bytes) in &engine.pages.ranges {
            if engine.pages.overlapping(address..address + bytes).next().is_none() {
                _ = self.device.unreserve(address, bytes);
            }
        }
    }
}
