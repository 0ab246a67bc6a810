//! Using a device at a moment that the program did not choose.
//!
//! Any library may then be capturing a graph, and no call tells whether one is. `cuCtxSynchronize` would spoil that
//! capture, and so might an event on its stream. `cuMemFree` in relaxed mode does not, and it waits for the device too.
//! The driver does not promise that wait, so each one is checked against work that was queued for the purpose.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cudarc::driver::sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;

use super::library::{driver, unavailable};
use super::{CudaDevice, raw_stream};
use crate::device::error::{DeviceError, DeviceResult};
use crate::device::stream::Stream;
use crate::support::units::MIB;

/// Smaller blocks share a page, and a free that releases no page has no reason to wait.
const DECOY_BYTES: u64 = 2 * MIB;
/// Far longer than a free that does not wait, which takes under a millisecond.
const WITNESS_TIME: Duration = Duration::from_millis(25);

thread_local!(static IS_UNANNOUNCED: Cell<bool> = const { Cell::new(false) });

/// Runs `calls` so that nothing they do with a GPU on this thread can spoil a capture. A wait for a device is made in
/// another way, and fails if that did not work. Recording an event fails.
pub fn sparing_captures<T>(calls: impl FnOnce() -> T) -> T {
    let before = IS_UNANNOUNCED.replace(true);
    let result = calls();
    IS_UNANNOUNCED.set(before);
    result
}

pub(super) fn is_unannounced() -> bool {
    IS_UNANNOUNCED.get()
}

pub(super) fn refuse_event() -> DeviceResult<()> {
    if is_unannounced() { Err(unavailable("an event could spoil a graph capture".into())) } else { Ok(()) }
}

impl CudaDevice {
    pub(super) fn wait_by_freeing(&self) -> DeviceResult<()> {
        let stream = self.create_stream()?;
        let has_waited = self.free_beside_witness(stream);
        let raw = raw_stream("cuStreamDestroy", stream)?;
        let destroyed =
            self.synchronize_stream(stream).and(self.in_relaxed_context(|| driver!(cuStreamDestroy_v2(raw))));
        let cause = "this driver gives no way to wait for the device that is sure to spare a graph capture; \
                     `cudapool trim --force` waits in the usual way";
        if has_waited? { destroyed } else { Err(unavailable(cause.into())) }
    }

    /// Whether a free waited for work on a stream that has nothing to do with it.
    fn free_beside_witness(&self, stream: Stream) -> DeviceResult<bool> {
        extern "C" fn witness(has_finished: *mut c_void) {
            std::thread::sleep(WITNESS_TIME);
            // SAFETY: it is the reference that was given up below, and the driver calls this once.
            unsafe { Arc::<AtomicBool>::from_raw(has_finished.cast()) }.store(true, Ordering::Release);
        }
        let (raw, has_finished) = (raw_stream("cuLaunchHostFunc", stream)?, Arc::new(AtomicBool::new(false)));
        let drivers = &self.library.segment_calls;
        let decoy = match self.allocate_with(drivers, DECOY_BYTES) {
            Err(DeviceError::OutOfMemory) => self.allocate_managed()?,
            decoy => decoy?,
        };
        let data = Arc::into_raw(has_finished.clone()).cast_mut().cast();
        let queued = self.in_relaxed_context(|| driver!(cuLaunchHostFunc(raw, Some(witness), data)));
        self.free_with(drivers, decoy).and(queued).map(|()| has_finished.load(Ordering::Acquire))
    }

    /// It takes no room on a full card until it is touched.
    fn allocate_managed(&self) -> DeviceResult<u64> {
        let mut address = 0;
        self.in_relaxed_context(|| {
            driver!(cuMemAllocManaged(&mut address, DECOY_BYTES as usize, CU_MEM_ATTACH_GLOBAL as u32))
        })?;
        Ok(address)
    }
}
