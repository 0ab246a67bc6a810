//! The buffer: a `CudaSlice` that the driver never gets to free.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError,
    LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::capture;
use super::errors::{check_primary, failed};
use super::questions::{confirm_free, uncaptured};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{Allocation, HomeFree};
use crate::device::Stream;
use crate::front_ends::global::{self, global};
use crate::front_ends::room::{begin_driver_capture, end_driver_capture};
use crate::front_ends::with_neighbours;
use crate::support::messages::warn_once;
use crate::support::thread::this_thread;

/// What [`Allocation::address`] promises.
const ALIGNMENT_BYTES: usize = 256;

/// Device memory for `[T]` that goes back to the pool when dropped. Make one with [`pooled`](crate::Pooled::pooled).
///
/// It works wherever cudarc takes device memory, and has [`CudaSlice`]'s methods. It never lends out a
/// `&mut CudaSlice`, through which safe code could swap the slice out and have the driver free the pool's block:
///
/// ```compile_fail,E0596
/// fn swap(buffer: &mut cudapool::PoolBuffer<f32>, slice: &mut cudarc::driver::CudaSlice<f32>) {
///     std::mem::swap(&mut **buffer, slice);
/// }
/// ```
pub struct PoolBuffer<T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    /// `None` if the slice owns its memory: in a capture without a guard the driver allocates, for the graph.
    block: Option<Block>,
}

struct Block {
    address: u64,
    home: Stream,
    /// For the per-thread stream, the thread whose stream that was.
    home_thread: Option<u64>,
    /// New events order nothing, so until its first use no other stream would wait for the block's last user.
    is_unordered: AtomicBool,
}

impl<T: DeviceRepr> PoolBuffer<T> {
    /// # Safety
    /// No element may be read before it is written.
    pub(super) unsafe fn uninitialised(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        let mut buffer = unsafe { Self::unordered(stream, len) }?;
        if let Some(block) = &mut buffer.block {
            *block.is_unordered.get_mut() = stream.context().is_managing_stream_synchronization();
        }
        Ok(buffer)
    }

    /// # Safety
    /// The first use must be a write on `stream`.
    unsafe fn unordered(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= ALIGNMENT_BYTES, "device memory is aligned to 256 bytes only") };
        let overflow = || Error::InvalidArgument("the buffer's size overflows".into());
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(overflow)?;
        check_primary(stream)?;
        let home = Stream::from_handle(stream.cu_stream() as usize);
        let answers = uncaptured(stream, home).map_err(failed("cuStreamIsCapturing"))?;
        if answers.is_none() && !capture::is_guarded(stream)? {
            global::follow_capture(stream.context().ordinal(), home)?;
            // SAFETY: the caller's promise is passed on.
            let slice = from_driver(stream, || unsafe { stream.alloc(len) })?;
            return Ok(Self { slice: ManuallyDrop::new(slice), block: None });
        }
        let allocator = global(stream.context().ordinal())?;
        let allocate = || allocator.allocate(bytes as u64, home);
        let address =
            answers.map_or_else(allocate, |it| it.during(allocate)).map_err(with_neighbours)?.address();
        // SAFETY: the block is this buffer's alone, large enough and aligned, and `drop` leaks the slice.
        let slice = ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) });
        let home_thread = (home == Stream::PER_THREAD).then(this_thread);
        Ok(Self { slice, block: Some(Block { address, home, home_thread, is_unordered: false.into() }) })
    }

    /// A pooled copy, on the same stream.
    pub fn try_clone(&self) -> Result<Self> {
        Self::copy_of(self.stream(), self)
    }

    pub(super) fn copy_of(stream: &Arc<CudaStream>, source: &impl DevicePtr<T>) -> Result<Self> {
        Self::filled(stream, source.len(), "cuMemcpyDtoDAsync", |buffer| stream.memcpy_dtod(source, buffer))
    }

    /// `fill` must write every element.
    pub(super) fn filled(
        stream: &Arc<CudaStream>,
        len: usize,
        call: &'static str,
        fill: impl FnOnce(&mut Self) -> Result<(), DriverError>,
    ) -> Result<Self> {
        // SAFETY: `fill` writes every element on the stream, before the buffer is returned.
        let mut buffer = unsafe { Self::unordered(stream, len) }?;
        if buffer.num_bytes() > 0 {
            fill(&mut buffer).map_err(failed(call))?;
        }
        Ok(buffer)
    }
}

/// Makes an allocation of the driver's, with as much of the cache given back as the capture allows if need be.
fn from_driver<T>(stream: &CudaStream, allocate: impl Fn() -> Result<T, DriverError>) -> Result<T> {
    const FULL: DriverError = DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    let mut outcome = allocate();
    if let (Err(FULL), Some(allocator)) = (&outcome, global::existing(stream.context().ordinal())?) {
        begin_driver_capture(allocator)?;
        allocator.empty_cache().and(end_driver_capture(allocator))?;
        outcome = allocate();
        if let Err(FULL) = outcome {
            warn_once!(
                "a graph capture ran out of memory, and the cache cannot all be given back during one: begin it \
                 with `stream.pooled().begin_capture`, which makes room first"
            );
        }
    }
    outcome.map_err(failed("cuMemAllocAsync"))
}

impl<T> PoolBuffer<T> {
    /// Keeps the memory from reuse until the work that `stream` has queued by the time of the drop is done.
    ///
    /// cudarc's events do this unasked, unless event tracking is off, or the buffer is read on two streams
    /// with no write between: cudarc remembers only the later reader.
    ///
    /// # Errors
    /// If the stream is not of the buffer's context.
    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        if stream.context() != self.context() {
            return Err(Error::InvalidArgument("the stream is of another context than the buffer".into()));
        }
        self.record(Stream::from_handle(stream.cu_stream() as usize))
    }

    /// [`CudaSlice::as_view_mut`].
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.used_mut().as_view_mut()
    }

    /// [`CudaSlice::slice_mut`].
    pub fn slice_mut(&mut self, bounds: impl RangeBounds<usize>) -> CudaViewMut<'_, T> {
        self.used_mut().slice_mut(bounds)
    }

    /// [`CudaSlice::try_slice_mut`].
    pub fn try_slice_mut(&mut self, bounds: impl RangeBounds<usize>) -> Option<CudaViewMut<'_, T>> {
        self.used_mut().try_slice_mut(bounds)
    }

    /// [`CudaSlice::split_at_mut`].
    pub fn split_at_mut(&mut self, mid: usize) -> (CudaViewMut<'_, T>, CudaViewMut<'_, T>) {
        self.used_mut().split_at_mut(mid)
    }

    /// [`CudaSlice::try_split_at_mut`].
    pub fn try_split_at_mut(&mut self, mid: usize) -> Option<(CudaViewMut<'_, T>, CudaViewMut<'_, T>)> {
        self.used_mut().try_split_at_mut(mid)
    }

    /// [`CudaSlice::transmute_mut`].
    ///
    /// # Safety
    /// Whatever is read as either type must be a valid value of it.
    pub unsafe fn transmute_mut<S>(&mut self, len: usize) -> Option<CudaViewMut<'_, S>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.used_mut().transmute_mut(len) }
    }

    fn record(&self, stream: Stream) -> Result<()> {
        match self.block {
            Some(Block { address: address @ 1.., .. }) => {
                global(self.slice.ordinal())?.record_stream(address, stream)
            }
            _ => Ok(()),
        }
    }

    /// To cudarc the per-thread stream is one stream, so it sees no need for events when a buffer changes
    /// threads. Every access therefore passes here.
    fn note_thread(&self) {
        if let Some(Block { home_thread: Some(home_thread), .. }) = self.block
            && home_thread != this_thread()
        {
            self.slice.context().record_err(self.record(Stream::PER_THREAD).map_err(Into::into));
        }
    }

    fn used_mut(&mut self) -> &mut CudaSlice<T> {
        self.note_thread();
        if self.take_is_unordered() {
            // A write on any stream waits for the last read.
            drop(self.slice.device_ptr(self.slice.stream()));
        }
        &mut self.slice
    }

    fn take_is_unordered(&self) -> bool {
        self.block
            .as_ref()
            .is_some_and(|it| it.is_unordered.load(Relaxed) && it.is_unordered.swap(false, Relaxed))
    }

    /// Before a use on a stream that is known, which costs nothing if that is the buffer's own.
    fn order_first_use(&self, stream: &CudaStream) {
        let home = self.slice.stream();
        if self.take_is_unordered() && stream.cu_stream() != home.cu_stream() {
            home.context().record_err(stream.join(home));
        }
    }
}

impl<T> Deref for PoolBuffer<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        self.note_thread();
        &self.slice
    }
}

impl<T> Drop for PoolBuffer<T> {
    fn drop(&mut self) {
        // The waits that `leak` queues go to this thread's stream.
        self.note_thread();
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let Some(block) = &self.block else { return };
        // After a fork, even destroying the slice's events would be a driver call too many.
        let Ok(allocator) = global(slice.ordinal()) else { return std::mem::forget(slice) };
        let stream = slice.stream().clone();
        let context = stream.context();
        // `leak` orders the buffer's stream after its use on others, but skips that if an error is parked.
        let parked = context.check_err();
        slice.leak();
        // On another thread, the per-thread stream is not ordered behind the block's own.
        let is_at_home = block.home_thread.is_none_or(|home_thread| home_thread == this_thread());
        let (address, home) = (block.address, block.home);
        let free = || {
            let confirm = &|to_do| confirm_free(context, home, to_do);
            if !is_at_home {
                allocator.free(Allocation::at(address))
            } else if allocator.free_at_home(HomeFree { address, stream: home, confirm }) {
                Ok(())
            } else {
                allocator.free_ordered(Allocation::at(address), home)
            }
        };
        // A block that could not be ordered is lost, which is better than reused too soon.
        let freed = context.check_err().and_then(|()| Ok(free()?));
        context.record_err(parked.and(freed));
    }
}

/// Panics where [`try_clone`](PoolBuffer::try_clone) fails, as `CudaSlice` does.
impl<T: DeviceRepr> Clone for PoolBuffer<T> {
    fn clone(&self) -> Self {
        self.try_clone().unwrap_or_else(|error| panic!("cannot clone a device buffer: {error}"))
    }
}

impl<T> fmt::Debug for PoolBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuffer").field("len", &self.slice.len()).finish_non_exhaustive()
    }
}

impl<T> DeviceSlice<T> for PoolBuffer<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for PoolBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.order_first_use(stream);
        CudaSlice::device_ptr(self, stream)
    }
}

impl<T> DevicePtrMut<T> for PoolBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.order_first_use(stream);
        self.used_mut().device_ptr_mut(stream)
    }
}

// SAFETY: it forwards to cudarc's implementation for `&CudaSlice`.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b PoolBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b PoolBuffer<T>) -> &mut Self {
        self.arg(&**buffer)
    }
}

// SAFETY: it forwards to cudarc's implementation for `&mut CudaSlice`, which only reads the slice's fields.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut PoolBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut PoolBuffer<T>) -> &mut Self {
        self.arg(buffer.used_mut())
    }
}
