//! The three functions that ONNX Runtime's CUDA provider takes as an outside allocator.

use std::ffi::c_void;

use crate::front_ends::ffi::boundary::{guard, or_print, print, remember};
use crate::front_ends::streamless;

/// For ONNX Runtime's `gpu_external_alloc`. Allocates on the current device, for use on any stream at once.
///
/// Returns NULL for size 0 and on failure, which is also printed: ONNX Runtime never asks for the cause.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_onnxruntime_alloc(size: usize) -> *mut c_void {
    let failed = |error| {
        remember(&error);
        print(&error);
        0
    };
    guard(|| streamless::allocate(size as u64), failed) as *mut c_void
}

/// For `gpu_external_free`. Frees a block of cudapool_onnxruntime_alloc behind the work queued so far on every
/// stream of its device. Like cudaFree, it must not be called during a graph capture. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_onnxruntime_free(pointer: *mut c_void) {
    or_print(|| streamless::free(pointer as u64));
}

/// For `gpu_external_empty_cache`. Waits for those frees, and then does what cudapool_empty_cache does.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_onnxruntime_empty_cache() {
    or_print(streamless::empty_cache);
}
