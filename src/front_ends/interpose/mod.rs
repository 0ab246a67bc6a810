//! The interposer: the driver's own allocation calls, served from the process-wide pools.
//!
//! Each call is either served or passed to the driver unchanged. The pools reach `cuMemAlloc` and `cuMemFree`
//! through the driver's own handle, so their calls never come back here.

mod contexts;
mod serve;

use std::ffi::{CStr, c_uint, c_void};

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use once_cell::sync::OnceCell;

use crate::allocators::error::{Error, Result};
use crate::device::{DeviceError, Stream, driver_symbol};
use crate::front_ends::ffi::{guard, print};

/// Rows are padded to this, which meets every device's rules for coalescing and for textures.
const PITCH_BYTES: usize = 512;

/// Makes this program's `cuMemAlloc`, `cuMemAllocAsync` and their frees use cudapool. Write it once, in the crate
/// that builds the executable.
///
/// It reaches code that links the driver dynamically, as candle does (cudarc's `dynamic-linking` feature). Code
/// that loads the driver at run time looks symbols up there, and is not affected.
///
/// ```
/// cudapool::interpose!();
///
/// fn main() {
///     // The rest of the program is unchanged.
/// }
/// ```
#[macro_export]
macro_rules! interpose {
    () => {
        $crate::interpose! { @define
            cuMemAlloc_v2 = mem_alloc(address: *mut u64, bytes: usize);
            cuMemAllocPitch_v2 = mem_alloc_pitch(address: *mut u64, pitch: *mut usize, width: usize, rows: usize, element: ::core::ffi::c_uint);
            cuMemFree_v2 = mem_free(address: u64);
            cuMemAllocAsync = mem_alloc_async(address: *mut u64, bytes: usize, stream: *mut ::core::ffi::c_void);
            cuMemFreeAsync = mem_free_async(address: u64, stream: *mut ::core::ffi::c_void);
            cuMemAllocAsync_ptsz = mem_alloc_async_ptsz(address: *mut u64, bytes: usize, stream: *mut ::core::ffi::c_void);
            cuMemFreeAsync_ptsz = mem_free_async_ptsz(address: u64, stream: *mut ::core::ffi::c_void);
            cuStreamDestroy_v2 = stream_destroy(stream: *mut ::core::ffi::c_void);
            cuCtxEnablePeerAccess = enable_peer_access(peer: *mut ::core::ffi::c_void, flags: ::core::ffi::c_uint);
        }
    };
    (@define $($symbol:ident = $hook:ident($($argument:ident: $type:ty),*);)*) => {
        const _: () = {$(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $symbol($($argument: $type),*) -> u32 {
                // SAFETY: the hook has the contract of the driver function that it stands in for.
                unsafe { $crate::internal::hooks::$hook($($argument),*) }
            }
        )*};
    };
}

/// Calls the driver's own function of this name.
macro_rules! forward {
    ($symbol:literal($($argument:ident: $type:ty),*)) => {{
        static ADDRESS: OnceCell<Option<usize>> = OnceCell::new();
        match *ADDRESS.get_or_init(|| find($symbol)) {
            // SAFETY: this is the signature that cuda.h gives the symbol, and the arguments are the caller's.
            Some(function) => unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> u32>(function)($($argument),*)
            },
            None => CUresult::CUDA_ERROR_NOT_FOUND as u32,
        }
    }};
}

fn find(symbol: &CStr) -> Option<usize> {
    driver_symbol(symbol).ok().map(|function| function as usize)
}

/// What [`interpose!`] exports. Each is unsafe exactly as the driver function of its name is.
#[allow(missing_docs, clippy::missing_safety_doc)]
pub mod hooks {
    use super::*;

    pub unsafe fn mem_alloc(address: *mut u64, bytes: usize) -> u32 {
        // SAFETY: the caller gives a place for the address.
        unsafe { allocated(address, bytes, serve::allocate) }
            .unwrap_or_else(|| forward!(c"cuMemAlloc_v2"(address: *mut u64, bytes: usize)))
    }

    pub unsafe fn mem_alloc_pitch(
        address: *mut u64,
        pitch: *mut usize,
        width: usize,
        rows: usize,
        element: c_uint,
    ) -> u32 {
        let row_bytes = width
            .checked_next_multiple_of(PITCH_BYTES)
            .filter(|_| matches!(element, 4 | 8 | 16) && !pitch.is_null());
        // SAFETY: the caller gives a place for each result.
        let served = row_bytes.and_then(|row_bytes| unsafe {
            allocated(address, row_bytes.checked_mul(rows)?, serve::allocate)
                .inspect(|_| pitch.write(row_bytes))
        });
        served.unwrap_or_else(|| forward!(c"cuMemAllocPitch_v2"(address: *mut u64, pitch: *mut usize, width: usize, rows: usize, element: c_uint)))
    }

    pub unsafe fn mem_free(address: u64) -> u32 {
        status(|| serve::free(address)).unwrap_or_else(|| forward!(c"cuMemFree_v2"(address: u64)))
    }

    pub unsafe fn mem_alloc_async(address: *mut u64, bytes: usize, stream: *mut c_void) -> u32 {
        // SAFETY: the caller gives a place for the address.
        unsafe { allocated(address, bytes, |bytes| serve::allocate_on(bytes, named(stream))) }.unwrap_or_else(
            || forward!(c"cuMemAllocAsync"(address: *mut u64, bytes: usize, stream: *mut c_void)),
        )
    }

    pub unsafe fn mem_free_async(address: u64, stream: *mut c_void) -> u32 {
        status(|| serve::free_on(address, named(stream)))
            .unwrap_or_else(|| forward!(c"cuMemFreeAsync"(address: u64, stream: *mut c_void)))
    }

    pub unsafe fn mem_alloc_async_ptsz(address: *mut u64, bytes: usize, stream: *mut c_void) -> u32 {
        // SAFETY: the same call, with the stream spelled out.
        unsafe { mem_alloc_async(address, bytes, per_thread_if_null(stream)) }
    }

    pub unsafe fn mem_free_async_ptsz(address: u64, stream: *mut c_void) -> u32 {
        // SAFETY: the same call, with the stream spelled out.
        unsafe { mem_free_async(address, per_thread_if_null(stream)) }
    }

    pub unsafe fn stream_destroy(stream: *mut c_void) -> u32 {
        // A stream that the pool still counts on must not go.
        status(|| serve::retire(named(stream)).map(|()| None))
            .unwrap_or_else(|| forward!(c"cuStreamDestroy_v2"(stream: *mut c_void)))
    }

    pub unsafe fn enable_peer_access(peer: *mut c_void, flags: c_uint) -> u32 {
        match forward!(c"cuCtxEnablePeerAccess"(peer: *mut c_void, flags: c_uint)) {
            0 => status(|| serve::open_to_current_device(peer.cast())).unwrap_or(0),
            failure => failure,
        }
    }
}

fn named(stream: *mut c_void) -> Stream {
    Stream::from_handle(stream as usize)
}

fn per_thread_if_null(stream: *mut c_void) -> *mut c_void {
    if stream.is_null() { Stream::PER_THREAD.as_raw() } else { stream }
}

/// # Safety
/// `address` must be null or writable.
unsafe fn allocated(
    address: *mut u64,
    bytes: usize,
    serve: impl FnOnce(u64) -> Result<Option<u64>>,
) -> Option<u32> {
    if address.is_null() || bytes == 0 {
        return None;
    }
    // SAFETY: the caller's promise.
    status(|| Ok(serve(bytes as u64)?.map(|block| unsafe { address.write(block) })))
}

/// The `CUresult` of a call, or `None` if it is for the driver.
fn status(serve: impl FnOnce() -> Result<Option<()>>) -> Option<u32> {
    match guard(|| serve().map(Ok), Err) {
        Ok(served) => served.map(|()| CUresult::CUDA_SUCCESS as u32),
        Err(Error::Device(DeviceError::Call { code, .. })) => Some(code),
        Err(error) => {
            // A code cannot carry the figures or the cause. At exit and after a fork there is nothing to say,
            // and the conversion reports a bad setting.
            if !matches!(error, Error::Device(DeviceError::Unavailable(_)) | Error::Config(_)) {
                print(&error);
            }
            Some(DriverError::from(error).0 as u32)
        }
    }
}
