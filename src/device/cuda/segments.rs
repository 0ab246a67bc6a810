//! Whose functions make plain segments: the driver's, or those that a framework would have called.

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
use once_cell::sync::OnceCell;

use super::CudaDevice;
use super::library::{check, driver};
use super::unannounced::is_unannounced;
use crate::device::error::DeviceResult;

static CHOSEN: OnceCell<SegmentCalls> = OnceCell::new();

/// A pair with the signatures and the codes of `cuMemAlloc` and `cuMemFree`.
pub struct SegmentCalls {
    /// Of both, for errors.
    pub names: [&'static str; 2],
    /// Gets the place for the address, and the size.
    pub allocate: unsafe extern "C" fn(*mut u64, usize) -> u32,
    /// It must take the driver's own allocations too.
    pub free: unsafe extern "C" fn(u64) -> u32,
}

impl SegmentCalls {
    /// Makes every later plain segment of the process with these, so that a tool which hooks them sees it. Only the
    /// first choice counts.
    ///
    /// # Safety
    /// They must keep the contracts of the driver's pair, on any thread, for as long as the process lives.
    pub unsafe fn choose(self) {
        _ = CHOSEN.set(self);
    }

    pub(super) fn chosen() -> Option<&'static Self> {
        CHOSEN.get()
    }
}

impl CudaDevice {
    /// The calls to free a segment with. A tool's hook may wait for a lock that the program holds while it waits for a
    /// thread of ours, as torch_memory_saver does in a wake. So those threads pass the hook by, for memory that is not its own.
    pub(super) fn calls_to_free(&self, address: u64) -> &SegmentCalls {
        let is_drivers = || {
            let (mut answer, question) = (0_u64, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
            let out = (&raw mut answer).cast();
            self.in_relaxed_context(|| driver!(cuPointerGetAttribute(out, question, address))).is_ok()
                && answer != 0
        };
        SegmentCalls::chosen()
            .filter(|_| !(is_unannounced() && is_drivers()))
            .unwrap_or(&self.library.segment_calls)
    }

    pub(super) fn allocate_with(&self, calls: &SegmentCalls, bytes: u64) -> DeviceResult<u64> {
        let mut address = 0;
        self.in_relaxed_context(|| {
            // SAFETY: the output is a local.
            check(calls.names[0], unsafe { (calls.allocate)(&mut address, bytes as usize) })
        })?;
        Ok(address)
    }

    pub(super) fn free_with(&self, calls: &SegmentCalls, address: u64) -> DeviceResult<()> {
        // SAFETY: the function looks the address up, and follows no pointer.
        self.in_relaxed_context(|| check(calls.names[1], unsafe { (calls.free)(address) }))
    }
}
