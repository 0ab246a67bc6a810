//! cudarc's allocating methods, served by the pool.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DeviceRepr, HostSlice, ValidAsZeroBits, sys};

use super::capture::PoolCapture;
use super::pool_buffer::PoolBuffer;
use crate::allocators::error::Result;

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
/// They fail with [`Error::OutOfMemory`](crate::Error::OutOfMemory), for invalid settings, and on a stream that is not of its device's
/// primary context. `?` turns any of these into cudarc's [`DriverError`](cudarc::driver::DriverError).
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
        PoolBuffer::filled(self.0, len, "cuMemsetD8Async", |buffer| self.0.memset_zeros(buffer))
    }

    /// A buffer with a copy of host data.
    pub fn clone_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        self,
        source: &Src,
    ) -> Result<PoolBuffer<T>> {
        PoolBuffer::filled(self.0, source.len(), "cuMemcpyHtoDAsync", |buffer| {
            self.0.memcpy_htod(source, buffer)
        })
    }

    /// A buffer with a copy of device data.
    pub fn clone_dtod<T: DeviceRepr, Src: DevicePtr<T>>(self, source: &Src) -> Result<PoolBuffer<T>> {
        PoolBuffer::copy_of(self.0, source)
    }

    /// Begins a graph capture in which pooled buffers come from a private pool, on this stream and on those that
    /// join it. The cache is first given back, unless it is small beside the free memory.
    ///
    /// ```no_run
    /// # use cudapool::Pooled;
    /// # use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
    /// # let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// let capture = stream.pooled().begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    /// let output = stream.pooled().alloc_zeros::<f32>(1024)?;
    /// let graph = capture.end(CUgraphInstantiate_flags(0))?;
    /// graph.launch()?; // Each launch fills `output` again.
    /// # Ok::<(), cudarc::driver::DriverError>(())
    /// ```
    ///
    /// As with any of cudarc's graphs, older buffers that the capture uses must outlive the graph's launches.
    pub fn begin_capture(self, mode: sys::CUstreamCaptureMode) -> Result<PoolCapture> {
        PoolCapture::begin(self.0, mode)
    }
}
