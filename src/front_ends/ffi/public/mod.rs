//! The functions of `include/cudapool.h`. Each is a promise.

// The names and the comments are C's.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod diagnostics;
mod memory;
mod pools;
mod stats;

use std::ffi::c_char;

pub(super) use memory::record_stream;
pub use pools::cudapool_pool_id;

use super::boundary;

/// What `CUstream` and `cudaStream_t` point to.
pub struct CUstream_st;

/// The outcome of a call. Later releases may add values.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum cudapool_status {
    /// Success.
    CUDAPOOL_OK = 0,
    /// The request does not fit, even with the whole cache given back.
    CUDAPOOL_OUT_OF_MEMORY = 1,
    /// A bad argument or settings string, or a pointer that is not a live allocation.
    CUDAPOOL_INVALID_ARGUMENT = 2,
    /// The allocator that the settings chose cannot do this.
    CUDAPOOL_UNSUPPORTED = 3,
    /// A driver call failed.
    CUDAPOOL_DRIVER_ERROR = 4,
    /// The driver is missing or has shut down, this is a forked child, or cudapool has stopped itself.
    CUDAPOOL_UNAVAILABLE = 5,
}

/// The status of this thread's last failed call. A successful call leaves it alone.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_last_status() -> cudapool_status {
    boundary::last_failure().0
}

/// The message of this thread's last failed call, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_last_error() -> *const c_char {
    boundary::last_failure().1
}
