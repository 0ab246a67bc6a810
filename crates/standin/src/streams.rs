//! Streams and events.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use crate::contexts::{context_of, current, current_or_first};
use crate::graphs::refuse_in_capture;
use crate::machine::{Status, code};
use crate::process::with;
use crate::{callbacks, give, memory_pool};

const PER_THREAD: usize = 2;
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const NOT_READY: u32 = 600;

/// When each event with timing was last recorded.
static TIMES: Mutex<BTreeMap<u64, Option<Instant>>> = Mutex::new(BTreeMap::new());

/// The device that a handle is to be looked up on. Only the default streams need a context.
pub fn caller(stream: usize) -> Status<usize> {
    if stream <= PER_THREAD { current() } else { Ok(current_or_first()) }
}

pub fn device_of(stream: usize) -> Status<usize> {
    let device = caller(stream)?;
    with(|machine| machine.device_of_stream(device, stream))
}

pub fn submit(stream: usize) -> Status<(usize, u64)> {
    let device = caller(stream)?;
    with(|machine| machine.submit(device, stream))
}

fn readiness(is_finished: bool) -> Status {
    if is_finished && callbacks::start_due() { Ok(()) } else { Err(NOT_READY) }
}

export! {
    fn cuStreamCreate(stream: *mut usize, flags: u32) {
        let device = current()?;
        give(stream, with(|machine| machine.create_stream(device, flags & NON_BLOCKING == 0)))
    }
    fn cuStreamCreateWithPriority(stream: *mut usize, flags: u32, _priority: i32) {
        crate::status(cuStreamCreate(stream, flags))
    }
    fn cuStreamDestroy_v2(stream: usize) { with(|machine| machine.destroy_stream(stream)) }
    fn cuStreamGetPriority(_stream: usize, priority: *mut i32) { give(priority, 0) }
    fn cuStreamGetCtx(stream: usize, context: *mut usize) { give(context, context_of(device_of(stream)?)) }
    fn cuStreamGetId(stream: usize, id: *mut u64) {
        let device = caller(stream)?;
        give(id, with(|machine| machine.stream_id(device, stream))?)
    }
    fn cuStreamSynchronize(stream: usize) {
        let device = device_of(stream)?;
        with(|machine| machine.synchronize_stream(device, stream))?;
        callbacks::wait_for_due();
        memory_pool::trim_to_threshold(device)
    }
    fn cuStreamQuery(stream: usize) {
        let device = caller(stream)?;
        readiness(with(|machine| machine.query_stream(device, stream))?)
    }
    fn cuStreamWaitEvent(stream: usize, event: u64, _flags: u32) {
        let device = caller(stream)?;
        with(|machine| machine.stream_wait_event(device, stream, event))
    }

    fn cuEventCreate(event: *mut u64, flags: u32) {
        let device = current()?;
        *event = with(|machine| machine.create_event(device))?;
        if flags & DISABLE_TIMING == 0 {
            TIMES.lock().unwrap().insert(*event, None);
        }
        Ok(())
    }
    fn cuEventDestroy_v2(event: u64) {
        TIMES.lock().unwrap().remove(&event);
        with(|machine| machine.destroy_event(current_or_first(), event))
    }
    fn cuEventRecord(event: u64, stream: usize) {
        let device = caller(stream)?;
        TIMES.lock().unwrap().entry(event).and_modify(|time| *time = Some(Instant::now()));
        with(|machine| machine.record_event(device, event, stream))
    }
    // In a capture, an external record is a node of the graph, and the event is not captured. Replays leave it alone.
    fn cuEventRecordWithFlags(event: u64, stream: usize, flags: u32) {
        const EXTERNAL: u32 = 1;
        if flags & EXTERNAL == 0 || crate::graphs::capture_id(stream)?.is_none() {
            return crate::status(cuEventRecord(event, stream));
        }
        TIMES.lock().unwrap().entry(event).and_modify(|time| *time = Some(Instant::now()));
        Ok(())
    }
    fn cuCtxRecordEvent(context: usize, event: u64) {
        let device = crate::contexts::device_of(context)?;
        with(|machine| machine.record_context_event(device, event))
    }
    fn cuEventQuery(event: u64) {
        refuse_in_capture()?;
        readiness(with(|machine| machine.query_event(current_or_first(), event))?)
    }
    fn cuEventSynchronize(event: u64) {
        refuse_in_capture()?;
        with(|machine| machine.synchronize_event(current_or_first(), event))?;
        callbacks::wait_for_due();
        Ok(())
    }
    fn cuEventElapsedTime_v2(millis: *mut f32, start: u64, end: u64) {
        let time = |event| TIMES.lock().unwrap().get(&event).copied().flatten().ok_or(code::INVALID_HANDLE);
        give(millis, 1e3 * (time(end)? - time(start)?).as_secs_f32())
    }
    fn cuEventElapsedTime(millis: *mut f32, start: u64, end: u64) {
        crate::status(cuEventElapsedTime_v2(millis, start, end))
    }
}
