//! Between cudarc's errors and ours.

use cudarc::driver::{CudaStream, DriverError, sys};

use crate::allocators::error::{Error, Result};
use crate::device::DeviceError;
use crate::support::messages::warn_once;

pub fn check_primary(stream: &CudaStream) -> Result<()> {
    let cause = "cudapool serves only primary contexts, as made by CudaContext::new";
    if stream.context().is_primary() { Ok(()) } else { Err(Error::InvalidArgument(cause.into())) }
}

pub fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| DeviceError::from_code(call, error.0 as u32).into()
}

/// The nearest `CUresult`, so that `?` works in a function that returns cudarc's error. The figures are lost,
/// but a bad setting is reported once.
impl From<Error> for DriverError {
    fn from(error: Error) -> Self {
        use sys::CUresult::*;
        // What a program can act on, or what reports a fault in one of its earlier kernels.
        const KEPT: [sys::CUresult; 10] = [
            CUDA_ERROR_INVALID_VALUE,
            CUDA_ERROR_INVALID_CONTEXT,
            CUDA_ERROR_INVALID_HANDLE,
            CUDA_ERROR_ILLEGAL_ADDRESS,
            CUDA_ERROR_MISALIGNED_ADDRESS,
            CUDA_ERROR_ASSERT,
            CUDA_ERROR_LAUNCH_FAILED,
            CUDA_ERROR_ECC_UNCORRECTABLE,
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
        ];
        if let Error::Config(cause) = &error {
            warn_once!("{cause}. Allocations fail with CUDA_ERROR_INVALID_VALUE until that is corrected");
        }
        Self(match error {
            Error::OutOfMemory(_) | Error::HostOutOfMemory(_) | Error::Device(DeviceError::OutOfMemory) => {
                CUDA_ERROR_OUT_OF_MEMORY
            }
            Error::Device(DeviceError::Unavailable(_)) => CUDA_ERROR_DEINITIALIZED,
            Error::Device(DeviceError::Call { code, .. }) => {
                KEPT.into_iter().find(|&kept| kept as u32 == code).unwrap_or(CUDA_ERROR_UNKNOWN)
            }
            Error::Unsupported(_) => CUDA_ERROR_NOT_SUPPORTED,
            _ => CUDA_ERROR_INVALID_VALUE,
        })
    }
}
