//! The driver calls of a warm allocation or free. Each is made as the program would make it, in the thread's own context.

use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::sys::{CUcontext, CUevent};

use crate::allocators::interface::{Confirmed, Home};
use crate::device::{CudaDevice, DeviceResult, EventHandle, Stream, driver, raw_stream};

/// The legacy stream cannot be captured, but fails here while a blocking stream is.
#[inline]
pub fn is_capturing(stream: Stream) -> DeviceResult<bool> {
    let (raw, mut status) = (raw_stream("cuStreamIsCapturing", stream)?, CU_STREAM_CAPTURE_STATUS_NONE);
    driver!(cuStreamIsCapturing(raw, &mut status))?;
    Ok(status != CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Whether the program sees one GPU, so that its threads have hardly any context but that one's primary context.
#[inline]
pub fn has_one_device() -> bool {
    static HAS_ONE: LazyLock<bool> = LazyLock::new(|| CudaDevice::count() == Ok(1));
    *HAS_ONE
}

/// Whether a default stream's handle may be taken to mean that of `context`. The driver refuses an event on another
/// context's stream, so where that is unlikely, the fence will do for the question.
#[inline]
pub fn is_in_context(context: CUcontext, home: Home) -> bool {
    let mut current = null_mut();
    (home.fence.is_some() && has_one_device())
        || (driver!(cuCtxGetCurrent(&mut current)).is_ok() && current == context)
}

/// Records the fence that a free is to get, if any.
#[inline]
pub fn record_fence(stream: Stream, home: Home, confirmed: Confirmed) -> Option<Confirmed> {
    if let Some(EventHandle(event)) = home.fence {
        driver!(cuEventRecord(event as CUevent, raw_stream("cuEventRecord", stream).ok()?)).ok()?;
    }
    Some(confirmed)
}
