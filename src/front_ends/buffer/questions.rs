//! What a buffer asks the driver. It keeps its `CudaStream` alive, so the stream's identity is never in doubt.

use std::cell::RefCell;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{CudaContext, CudaStream, DriverError};
use rustc_hash::FxHashMap;

use crate::allocators::interface::{Confirmed, Home};
use crate::device::{Answers, Stream, stream_id};
use crate::front_ends::global::check_in_service;
use crate::front_ends::home_stream::{has_one_device, is_capturing, is_in_context, record_fence};

thread_local! {
    /// The driver's ids of the streams that this thread has allocated on. The `Weak` keeps the key from being reused.
    static IDS: RefCell<FxHashMap<*const CudaStream, (Weak<CudaStream>, u64)>> = RefCell::default();
}

/// `None` if the stream is capturing. As in cudarc, the thread ends up in the stream's context. Any error that cudarc
/// has parked comes out, since `upgrade_device_ptr` would unwrap it.
#[inline]
pub fn uncaptured(stream: &Arc<CudaStream>, handle: Stream) -> Result<Option<Answers>, DriverError> {
    let context = stream.context();
    let bound = Answers { context: context.cu_ctx(), stream: handle, stream_id: None };
    if handle == Stream::LEGACY {
        return context.bind_to_thread().map(|()| Some(bound));
    }
    let look_up = || IDS.try_with(|ids| ids.borrow().get(&Arc::as_ptr(stream)).map(|&(_, id)| id)).ok()?;
    let known_id = (handle != Stream::PER_THREAD).then(look_up).flatten();
    // The first allocation has bound the context. Creating the slice's events will do so again.
    if known_id.is_some() && (has_one_device() || context.is_event_tracking()) {
        context.check_err()?;
        if check_in_service().is_ok() && is_capturing(handle) == Ok(false) {
            return Ok(Some(Answers { context: null_mut(), stream_id: known_id, ..bound }));
        }
    }
    let is_uncaptured = stream.capture_status()? == CU_STREAM_CAPTURE_STATUS_NONE;
    Ok(is_uncaptured.then(|| Answers { stream_id: known_id.or_else(|| learn_id(stream, handle)), ..bound }))
}

fn learn_id(stream: &Arc<CudaStream>, handle: Stream) -> Option<u64> {
    let id = (handle != Stream::PER_THREAD).then(|| stream_id(handle).ok())??;
    _ = IDS.try_with(|ids| {
        let mut ids = ids.borrow_mut();
        if ids.len() == ids.capacity() {
            ids.retain(|_, (stream, _)| stream.strong_count() > 0);
        }
        ids.insert(Arc::as_ptr(stream), (Arc::downgrade(stream), id));
    });
    Some(id)
}

/// For a free on the buffer's own stream, and on the thread whose stream that is.
#[inline]
pub fn confirm_free(context: &CudaContext, handle: Stream, home: Home) -> Option<Confirmed> {
    // Destroying the slice's events has bound the context.
    let is_bound = || context.is_event_tracking() || is_in_context(context.cu_ctx(), home);
    match handle {
        _ if home.fence.is_none() => Some(Confirmed::Fully),
        Stream::PER_THREAD => is_bound().then(|| record_fence(handle, home, Confirmed::ButForCapture))?,
        Stream::LEGACY if !is_bound() => None,
        _ => (!is_capturing(handle).ok()?).then(|| record_fence(handle, home, Confirmed::Fully))?,
    }
}
