//! A real GPU, through the CUDA driver.
//!
//! Its safe methods can take memory from under its users, so a program gets one only through `unsafe` code.

mod answers;
mod capture_watch;
mod host;
mod library;
mod probe;
mod segments;
mod unannounced;

use std::cell::Cell;
#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult};

pub(crate) use answers::Answers;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) use library::driver_symbol;
use library::{Library, check_process, unavailable};
pub(crate) use library::{Symbol, check, driver};
use probe::PageKind;
pub use segments::SegmentCalls;
pub use unannounced::sparing_captures;

use crate::device::error::{DeviceError, DeviceResult};
use crate::device::host::HostAccess;
use crate::device::interface::{CaptureWatch, Device, EventHandle, MemoryInfo, PageHandle};
use crate::device::stream::Stream;

const BY_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// By ordinal. Several `CudaDevice`s may stand for one GPU.
static NANOS_IN_DRIVER: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

thread_local!(static IS_IN_OWN_CALL: Cell<bool> = const { Cell::new(false) });

/// One GPU, with a reference to its primary context.
pub struct CudaDevice {
    library: &'static Library,
    ordinal: usize,
    device: sys::CUdevice,
    context: sys::CUcontext,
    granularity_bytes: Option<u64>,
    page_kind: PageKind,
}

// SAFETY: a context handle may be used from any thread, and the driver does its own locking.
unsafe impl Send for CudaDevice {}
// SAFETY: as above; no field changes once it is open.
unsafe impl Sync for CudaDevice {}

impl CudaDevice {
    /// The number of GPUs. Loads and initialises the driver.
    pub fn count() -> DeviceResult<usize> {
        Library::get()?;
        let mut count = 0;
        driver!(cuDeviceGetCount(&mut count))?;
        Ok(count as usize)
    }

    /// Loads the driver, and retains the primary context of a GPU.
    pub fn open(ordinal: usize) -> DeviceResult<Self> {
        let (library, count) = (Library::get()?, Self::count()?);
        if ordinal >= count {
            return Err(unavailable(format!("there is no device {ordinal}: the driver sees {count}")));
        }
        let (mut device, mut context) = (0, null_mut());
        driver!(cuDeviceGet(&mut device, ordinal as i32))?;
        relaxed(|| driver!(cuDevicePrimaryCtxRetain(&mut context, device)))?;
        let mut opened = Self {
            library,
            ordinal,
            device,
            context,
            granularity_bytes: None,
            page_kind: PageKind::default(),
        };
        for kind in probe::claimed_kinds(device)? {
            opened.page_kind = kind;
            let granule_bytes = match opened.ask_granularity() {
                Err(DeviceError::Call { code, .. }) if code == CUresult::CUDA_ERROR_NOT_SUPPORTED as u32 => {
                    continue;
                }
                Err(_) if kind != PageKind::default() => continue,
                answer => answer?,
            };
            opened.granularity_bytes = Some(granule_bytes);
            if probe::works(&opened, kind, granule_bytes)? {
                break;
            }
            opened.granularity_bytes = None;
        }
        Ok(opened)
    }

    /// Another reference to the same context.
    fn try_clone(&self) -> DeviceResult<Self> {
        let mut context = null_mut();
        relaxed(|| driver!(cuDevicePrimaryCtxRetain(&mut context, self.device)))?;
        Ok(Self { context, ..*self })
    }

    /// A GPU's UUID, as `nvidia-smi -L` shows it. Unlike its ordinal, it is the same in every process.
    pub fn uuid(ordinal: usize) -> DeviceResult<String> {
        let (mut device, mut uuid) = (0, [0_u8; 16]);
        driver!(cuDeviceGet(&mut device, ordinal as i32))?;
        // Bindings differ in which version of it they have. This one tells the instances of a divided card apart.
        let symbol = library::driver_symbol(c"cuDeviceGetUuid_v2")?;
        type GetUuid = unsafe extern "C" fn(*mut [u8; 16], sys::CUdevice) -> u32;
        // SAFETY: this is the signature that cuda.h gives the symbol, and the output is a local.
        check("cuDeviceGetUuid_v2", unsafe {
            std::mem::transmute::<*mut std::ffi::c_void, GetUuid>(symbol)(&mut uuid, device)
        })?;
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        Ok(format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]))
    }

    /// How long this library's driver calls for a GPU have taken so far, waits included.
    pub fn time_in_driver(ordinal: usize) -> Duration {
        Duration::from_nanos(NANOS_IN_DRIVER.get(ordinal).map_or(0, |nanos| nanos.load(Ordering::Relaxed)))
    }

    /// Runs driver calls with this device's context current, and puts the thread's own back.
    #[inline]
    pub fn in_context<T>(&self, calls: impl FnOnce() -> DeviceResult<T>) -> DeviceResult<T> {
        self.in_context_untimed(|| {
            let (start, result) = (Instant::now(), calls());
            if let Some(nanos) = NANOS_IN_DRIVER.get(self.ordinal) {
                nanos.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
            }
            result
        })
    }

    /// For the calls of a warm allocation or free, which take less time than reading the clock.
    #[inline]
    fn in_context_untimed<T>(&self, calls: impl FnOnce() -> DeviceResult<T>) -> DeviceResult<T> {
        check_process()?;
        if answers::is_current(self.context) {
            return calls();
        }
        let mut current = null_mut();
        driver!(cuCtxGetCurrent(&mut current))?;
        if current == self.context {
            return calls();
        }
        driver!(cuCtxPushCurrent_v2(self.context))?;
        let result = Answers::NONE.during(calls);
        // What `calls` did must be reported, or it would leak, and popping what was pushed cannot fail.
        _ = driver!(cuCtxPopCurrent_v2(&mut current));
        result
    }

    /// The same, for calls that another thread's graph capture would otherwise forbid.
    #[inline]
    pub fn in_relaxed_context<T>(&self, calls: impl FnOnce() -> DeviceResult<T>) -> DeviceResult<T> {
        let before = IS_IN_OWN_CALL.replace(true);
        let result = self.in_context(|| relaxed(calls));
        IS_IN_OWN_CALL.set(before);
        result
    }

    /// Whether this thread is inside [`in_relaxed_context`](Self::in_relaxed_context), as it is whenever the library, or
    /// a pool's source on its behalf, takes memory or gives it back.
    pub fn is_in_own_call() -> bool {
        IS_IN_OWN_CALL.get()
    }

    /// A stream that does not synchronise with the legacy stream.
    pub fn create_stream(&self) -> DeviceResult<Stream> {
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        self.in_relaxed_context(|| driver!(cuStreamCreate(&mut stream, flags)))?;
        Ok(Stream::from_handle(stream as usize))
    }

    /// `cuStreamSynchronize`.
    pub fn synchronize_stream(&self, stream: Stream) -> DeviceResult<()> {
        let stream = raw_stream("cuStreamSynchronize", stream)?;
        self.in_relaxed_context(|| driver!(cuStreamSynchronize(stream)))
    }

    /// A file descriptor through which another process can open the page. It keeps the memory alive.
    #[cfg(unix)]
    pub fn export_page(&self, page: PageHandle) -> DeviceResult<OwnedFd> {
        let mut descriptor: RawFd = -1;
        let out = (&raw mut descriptor).cast();
        self.in_relaxed_context(|| driver!(cuMemExportToShareableHandle(out, page.0, BY_DESCRIPTOR, 0)))?;
        // SAFETY: the driver has just opened it for this caller.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    /// Opens a page that another process has exported. Release it like any other.
    #[cfg(unix)]
    pub fn import_page(&self, descriptor: BorrowedFd<'_>) -> DeviceResult<PageHandle> {
        let (mut page, number) = (0, descriptor.as_raw_fd() as usize as *mut _);
        self.in_relaxed_context(|| {
            driver!(cuMemImportFromShareableHandle(&mut page, number, BY_DESCRIPTOR))
        })?;
        Ok(PageHandle(page))
    }

    fn ask_granularity(&self) -> DeviceResult<u64> {
        let (mut bytes, properties) = (0, self.page_properties());
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        self.in_context(|| {
            driver!(cuMemGetAllocationGranularity(&mut bytes, (&raw const properties).cast(), least))
        })?;
        Ok(bytes as u64)
    }

    fn page_properties(&self) -> PageProperties {
        let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, self.ordinal as i32];
        let (handle_types, is_for_rdma) = (self.page_kind.handle_types(), self.page_kind.is_for_rdma);
        PageProperties { handle_types, is_for_rdma, ..PageProperties::at(location) }
    }
}

/// `CUmemAllocationProp`, with values that the bindings' enumerations cannot hold.
#[repr(C)]
#[derive(Default)]
struct PageProperties {
    kind: u32,
    handle_types: u32,
    location: [i32; 2],
    windows_metadata: usize,
    compression: u8,
    is_for_rdma: bool,
    unused: [u8; 6],
}

const _: () = assert!(size_of::<PageProperties>() == size_of::<sys::CUmemAllocationProp>());

impl PageProperties {
    fn at(location: [i32; 2]) -> Self {
        Self {
            kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
            location,
            ..Self::default()
        }
    }
}

/// `cuDeviceGetAttribute`, for a number that older bindings lack.
fn attribute(device: sys::CUdevice, number: u32) -> DeviceResult<i32> {
    type GetAttribute = unsafe extern "C" fn(*mut i32, u32, sys::CUdevice) -> u32;
    let (symbol, mut value) = (library::driver_symbol(c"cuDeviceGetAttribute")?, 0);
    // SAFETY: this is the signature that cuda.h gives the symbol, and the output is a local.
    let code = unsafe {
        std::mem::transmute::<*mut std::ffi::c_void, GetAttribute>(symbol)(&mut value, number, device)
    };
    check("cuDeviceGetAttribute", code).map(|()| value)
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        _ = check_process().and_then(|()| driver!(cuDevicePrimaryCtxRelease_v2(self.device)));
    }
}

impl Device for CudaDevice {
    fn ordinal(&self) -> usize {
        self.ordinal
    }

    fn granularity_bytes(&self) -> Option<u64> {
        self.granularity_bytes
    }

    fn has_context_events(&self) -> bool {
        self.library.record_context_event.is_some()
    }

    fn peer(&self, ordinal: usize) -> DeviceResult<Arc<dyn Device>> {
        Ok(Arc::new(Self::open(ordinal)?))
    }

    fn run_relaxed(&self, calls: &mut dyn FnMut()) -> DeviceResult<()> {
        self.in_relaxed_context(|| {
            calls();
            Ok(())
        })
    }

    fn memory_info(&self) -> DeviceResult<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        self.in_relaxed_context(|| driver!(cuMemGetInfo_v2(&mut free, &mut total)))?;
        Ok(MemoryInfo { free_bytes: free as u64, total_bytes: total as u64 })
    }

    fn allocate(&self, bytes: u64) -> DeviceResult<u64> {
        self.allocate_with(SegmentCalls::chosen().unwrap_or(&self.library.segment_calls), bytes)
    }

    fn free(&self, address: u64) -> DeviceResult<()> {
        self.free_with(self.calls_to_free(address), address)
    }

    fn reserve(&self, bytes: u64) -> DeviceResult<u64> {
        self.reserve_aligned(bytes, self.granularity_bytes.unwrap_or(0))
    }

    fn unreserve(&self, address: u64, bytes: u64) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuMemAddressFree(address, bytes as usize)))
    }

    fn create_page(&self, bytes: u64) -> DeviceResult<PageHandle> {
        let (mut page, properties) = (0, self.page_properties());
        self.in_relaxed_context(|| {
            driver!(cuMemCreate(&mut page, bytes as usize, (&raw const properties).cast(), 0))
        })?;
        Ok(PageHandle(page))
    }

    fn release_page(&self, page: PageHandle) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuMemRelease(page.0)))
    }

    fn map(&self, address: u64, bytes: u64, page: PageHandle) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuMemMap(address, bytes as usize, 0, page.0, 0)))
    }

    fn unmap(&self, address: u64, bytes: u64) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuMemUnmap(address, bytes as usize)))
    }

    fn grant_access(&self, address: u64, bytes: u64, accessor: usize) -> DeviceResult<()> {
        let access = sys::CUmemAccessDesc {
            location: location(i32::try_from(accessor).unwrap_or(i32::MAX)),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        match self.in_relaxed_context(|| driver!(cuMemSetAccess(address, bytes as usize, &access, 1))) {
            // Under WSL and Windows, this is how a nearly full device answers.
            Err(DeviceError::Call { code, .. }) if code == CUresult::CUDA_ERROR_NOT_READY as u32 => {
                Err(DeviceError::OutOfMemory)
            }
            result => result,
        }
    }

    fn create_event(&self) -> DeviceResult<EventHandle> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        self.in_relaxed_context(|| driver!(cuEventCreate(&mut event, flags)))?;
        Ok(EventHandle(event as u64))
    }

    fn destroy_event(&self, event: EventHandle) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuEventDestroy_v2(event.0 as sys::CUevent)))
    }

    fn record_event(&self, event: EventHandle, stream: Stream) -> DeviceResult<()> {
        unannounced::refuse_event()?;
        let stream = raw_stream("cuEventRecord", stream)?;
        self.in_context_untimed(|| driver!(cuEventRecord(event.0 as sys::CUevent, stream)))
    }

    fn record_context_event(&self, event: EventHandle) -> DeviceResult<()> {
        unannounced::refuse_event()?;
        const CALL: &str = "cuCtxRecordEvent";
        let record = self
            .library
            .record_context_event
            .ok_or_else(|| unavailable(format!("the driver lacks {CALL}")))?;
        // SAFETY: the context and the event are the driver's own.
        self.in_context(|| check(CALL, unsafe { record(self.context, event.0 as sys::CUevent) }))
    }

    fn event_finished(&self, event: EventHandle) -> DeviceResult<bool> {
        match self.in_relaxed_context(|| driver!(cuEventQuery(event.0 as sys::CUevent))) {
            Err(DeviceError::Call { code, .. }) if code == CUresult::CUDA_ERROR_NOT_READY as u32 => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn stream_wait_event(&self, stream: Stream, event: EventHandle) -> DeviceResult<()> {
        let stream = raw_stream("cuStreamWaitEvent", stream)?;
        self.in_context(|| driver!(cuStreamWaitEvent(stream, event.0 as sys::CUevent, 0)))
    }

    fn synchronize_event(&self, event: EventHandle) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuEventSynchronize(event.0 as sys::CUevent)))
    }

    fn synchronize(&self) -> DeviceResult<()> {
        if unannounced::is_unannounced() {
            return self.wait_by_freeing();
        }
        self.in_relaxed_context(|| driver!(cuCtxSynchronize()))
    }

    fn capture_id(&self, stream: Stream) -> DeviceResult<Option<u64>> {
        const CALL: &str = "cuStreamGetCaptureInfo";
        if answers::take_is_uncaptured(stream) {
            return Ok(None);
        }
        let (stream, mut status, mut id) = (raw_stream(CALL, stream)?, 0, 0);
        self.in_context_untimed(|| {
            let unwanted = null_mut();
            // SAFETY: the stream is the driver's, and the outputs are locals or, where optional, null.
            let code = unsafe {
                (self.library.get_capture_info)(stream, &mut status, &mut id, unwanted, unwanted, unwanted)
            };
            if code == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as u32 {
                return Ok(Some(0));
            }
            // A spoiled capture has no valid id, but restricts the stream until it is ended.
            let is_active = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
            let is_capturing = status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
            check(CALL, code).map(|()| is_capturing.then_some(if is_active { id } else { 0 }))
        })
    }

    fn stream_id(&self, stream: Stream) -> DeviceResult<u64> {
        answers::stream_id(stream).map_or_else(|| self.in_context_untimed(|| stream_id(stream)), Ok)
    }

    fn watch_capture(&self, stream: Stream) -> DeviceResult<Box<dyn CaptureWatch>> {
        raw_stream("cuStreamGetCaptureInfo", stream)?;
        Ok(Box::new(capture_watch::CudaCaptureWatch::new(self, stream)?))
    }
}

/// `cuStreamGetId`, in the thread's own context. It would spoil a capture of the stream.
#[inline]
pub(crate) fn stream_id(stream: Stream) -> DeviceResult<u64> {
    const CALL: &str = "cuStreamGetId";
    let (ask, stream, mut id) = (Library::get()?.get_stream_id, raw_stream(CALL, stream)?, 0);
    // SAFETY: the stream is the driver's, and the output is a local.
    check(CALL, unsafe { ask(stream, &mut id) }).map(|()| id)
}

#[inline]
fn relaxed<T>(calls: impl FnOnce() -> DeviceResult<T>) -> DeviceResult<T> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    driver!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
    let result = calls();
    _ = driver!(cuThreadExchangeStreamCaptureMode(&mut mode));
    result
}

/// Safe code can make a simulated stream, whose handle the driver would follow as a pointer.
#[inline]
pub(crate) fn raw_stream(call: &'static str, stream: Stream) -> DeviceResult<sys::CUstream> {
    if stream.is_simulated() {
        return Err(DeviceError::Call { call, code: CUresult::CUDA_ERROR_INVALID_HANDLE as u32 });
    }
    Ok(stream.as_raw().cast())
}

pub(crate) fn location(ordinal: i32) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: the structure is a type and an id, 32 bits each. Newer bindings wrap the id in a union, so
    // naming the field would not compile with all of them.
    unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>([kind, ordinal]) }
}
