//! Typed device buffers for cudarc programs, drawn from the process-wide pool.

mod pool_buffer;
mod streams;

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DeviceRepr, DriverError, HostSlice, ValidAsZeroBits, sys};

pub use pool_buffer::PoolBuffer;
pub use streams::release_dropped_streams;

use crate::allocators::error::{Error, Result};
use crate::device::DeviceError;
use crate::support::messages::warn_once;

/// Adds [`pooled`](Self::pooled) to cudarc's streams.
///
/// ```no_run
/// use cudapool::Pooled;
/// use cudarc::driver::CudaContext;
///
/// let stream = CudaContext::new(0)?.default_stream();
/// let mut weights = stream.pooled().alloc_zeros::<f32>(1024)?; // was stream.alloc_zeros(1024)?
/// stream.memcpy_htod(&[1.0, 2.0], &mut weights.slice_mut(..2))?;
/// assert_eq!(stream.clone_dtoh(&weights)?[..3], [1.0, 2.0, 0.0]);
/// # Ok::<(), cudarc::driver::DriverError>(())
/// ```
pub trait Pooled {
    /// The stream's allocating methods, served by its device's [process-wide pool](crate::global()).
    fn pooled(&self) -> PooledStream<'_>;
}

impl Pooled for Arc<CudaStream> {
    fn pooled(&self) -> PooledStream<'_> {
        PooledStream(self)
    }
}

/// The methods of [`CudaStream`] that allocate, with the same names and arguments.
///
/// They fail with [`Error::OutOfMemory`], for invalid settings, and on a stream that is not of its device's
/// primary context. `?` turns any of these into cudarc's [`DriverError`].
#[derive(Clone, Copy, Debug)]
pub struct PooledStream<'a>(&'a Arc<CudaStream>);

impl PooledStream<'_> {
    /// A buffer of `len` uninitialised elements.
    ///
    /// # Safety
    /// The memory holds whatever its last user left. Write an element before reading it.
    pub unsafe fn alloc<T: DeviceRepr>(self, len: usize) -> Result<PoolBuffer<T>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { PoolBuffer::uninitialised(self.0, len) }
    }

    /// A buffer of `len` zeros.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(self, len: usize) -> Result<PoolBuffer<T>> {
        self.filled(len, "cuMemsetD8Async", |buffer| self.0.memset_zeros(buffer))
    }

    /// A buffer with a copy of host data.
    pub fn clone_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        self,
        source: &Src,
    ) -> Result<PoolBuffer<T>> {
        self.filled(source.len(), "cuMemcpyHtoDAsync", |buffer| self.0.memcpy_htod(source, buffer))
    }

    /// A buffer with a copy of device data.
    pub fn clone_dtod<T: DeviceRepr, Src: DevicePtr<T>>(self, source: &Src) -> Result<PoolBuffer<T>> {
        self.filled(source.len(), "cuMemcpyDtoDAsync", |buffer| self.0.memcpy_dtod(source, buffer))
    }

    fn filled<T: DeviceRepr>(
        self,
        len: usize,
        call: &'static str,
        fill: impl FnOnce(&mut PoolBuffer<T>) -> Result<(), DriverError>,
    ) -> Result<PoolBuffer<T>> {
        // SAFETY: `fill` writes every element before the buffer is returned.
        let mut buffer = unsafe { self.alloc(len) }?;
        if buffer.num_bytes() > 0 {
            fill(&mut buffer).map_err(failed(call))?;
        }
        Ok(buffer)
    }
}

fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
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
            Error::OutOfMemory(_) | Error::Device(DeviceError::OutOfMemory) => CUDA_ERROR_OUT_OF_MEMORY,
            Error::Device(DeviceError::Unavailable(_)) => CUDA_ERROR_DEINITIALIZED,
            Error::Device(DeviceError::Call { code, .. }) => {
                KEPT.into_iter().find(|&kept| kept as u32 == code).unwrap_or(CUDA_ERROR_UNKNOWN)
            }
            Error::Unsupported(_) => CUDA_ERROR_NOT_SUPPORTED,
            _ => CUDA_ERROR_INVALID_VALUE,
        })
    }
}
