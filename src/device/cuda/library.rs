//! Finding the driver, and knowing when it may no longer be called.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicU8, Ordering};

use cudarc::driver::sys;
use once_cell::sync::OnceCell;

use crate::device::error::{DeviceError, DeviceResult};

/// In the order in which cudarc tries them, so that both find the same library.
const FILE_NAMES: [&CStr; 2] = [c"libcuda.so", c"libcuda.so.1"];

/// What is called through cudarc, which would panic on a missing symbol.
const SYMBOLS: [&CStr; 26] = [
    c"cuInit",
    c"cuDeviceGetCount",
    c"cuDeviceGet",
    c"cuDeviceGetAttribute",
    c"cuDevicePrimaryCtxRetain",
    c"cuDevicePrimaryCtxRelease_v2",
    c"cuCtxGetCurrent",
    c"cuCtxPushCurrent_v2",
    c"cuCtxPopCurrent_v2",
    c"cuCtxSynchronize",
    c"cuThreadExchangeStreamCaptureMode",
    c"cuMemGetInfo_v2",
    c"cuMemGetAllocationGranularity",
    c"cuMemAddressReserve",
    c"cuMemAddressFree",
    c"cuMemCreate",
    c"cuMemRelease",
    c"cuMemMap",
    c"cuMemUnmap",
    c"cuMemSetAccess",
    c"cuEventCreate",
    c"cuEventDestroy_v2",
    c"cuEventRecord",
    c"cuEventQuery",
    c"cuEventSynchronize",
    c"cuStreamWaitEvent",
];

const NO_DEVICE: u32 = sys::CUresult::CUDA_ERROR_NO_DEVICE as u32;

const RUNNING: u8 = 0;
const FORKED: u8 = 1;
const EXITING: u8 = 2;
static PROCESS: AtomicU8 = AtomicU8::new(RUNNING);

type GetCaptureInfo =
    unsafe extern "C" fn(sys::CUstream, *mut u32, *mut u64, *mut c_void, *mut c_void, *mut c_void) -> u32;
type MemAlloc = unsafe extern "C" fn(*mut u64, usize) -> u32;
type MemFree = unsafe extern "C" fn(u64) -> u32;
type RecordContextEvent = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> u32;
type GetStreamId = unsafe extern "C" fn(sys::CUstream, *mut u64) -> u32;

/// The initialised driver. It holds the calls that cudarc binds for only some toolkit versions, though
/// every driver since CUDA 12.0 has them.
pub struct Library {
    pub get_capture_info: GetCaptureInfo,
    pub get_stream_id: GetStreamId,
    /// `None` before CUDA 12.5.
    pub record_context_event: Option<RecordContextEvent>,
    /// These two bypass the linker, which would lead the pool into its own interposer.
    pub mem_alloc: MemAlloc,
    pub mem_free: MemFree,
}

impl Library {
    pub fn get() -> DeviceResult<&'static Self> {
        static LIBRARY: OnceCell<DeviceResult<Library>> = OnceCell::new();
        check_process()?;
        LIBRARY.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> DeviceResult<Self> {
        SYMBOLS.into_iter().try_for_each(|name| driver_symbol(name).map(drop))?;
        // SAFETY: these are the signatures that cuda.h gives the symbols.
        let library = unsafe {
            Self {
                get_capture_info: std::mem::transmute::<*mut c_void, GetCaptureInfo>(driver_symbol(
                    c"cuStreamGetCaptureInfo_v2",
                )?),
                get_stream_id: std::mem::transmute::<*mut c_void, GetStreamId>(driver_symbol(
                    c"cuStreamGetId",
                )?),
                record_context_event: driver_symbol(c"cuCtxRecordEvent")
                    .ok()
                    .map(|symbol| std::mem::transmute::<*mut c_void, RecordContextEvent>(symbol)),
                mem_alloc: std::mem::transmute::<*mut c_void, MemAlloc>(driver_symbol(c"cuMemAlloc_v2")?),
                mem_free: std::mem::transmute::<*mut c_void, MemFree>(driver_symbol(c"cuMemFree_v2")?),
            }
        };
        // SAFETY: the symbol exists, and takes no pointer.
        match unsafe { sys::cuInit(0) } as u32 {
            0 => {}
            NO_DEVICE => {
                return Err(unavailable("cuInit found no GPU: is one visible to this process?".into()));
            }
            code => return Err(unavailable(format!("cuInit failed with CUDA error {code}"))),
        }
        // SAFETY: both handlers only store to an atomic. Exit handlers run newest first, so ours comes
        // before any that the driver registered in `cuInit`.
        unsafe {
            libc::pthread_atfork(None, None, Some(note_fork));
            libc::atexit(note_exit);
        }
        Ok(library)
    }
}

/// The driver's own function, whatever else in the process has the same name.
pub fn driver_symbol(name: &CStr) -> DeviceResult<*mut c_void> {
    // SAFETY: the names are C strings, and the driver may be loaded at any time. It is never closed.
    let mut attempts = FILE_NAMES.iter().map(|name| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) });
    let handle = attempts.find(|handle| !handle.is_null()).ok_or_else(|| {
        unavailable("libcuda.so.1 could not be loaded: is the NVIDIA driver installed?".into())
    })?;
    // SAFETY: the handle is open and the name is a C string.
    let symbol = unsafe { libc::dlsym(handle, name.as_ptr()) };
    let missing = || unavailable(format!("the driver lacks {name:?}: CUDA 12.0 or later is needed"));
    (!symbol.is_null()).then_some(symbol).ok_or_else(missing)
}

/// Fails if the driver must not be called any more.
#[inline]
pub fn check_process() -> DeviceResult<()> {
    match PROCESS.load(Ordering::Relaxed) {
        RUNNING => Ok(()),
        FORKED => Err(unavailable("this process was forked after CUDA had been initialised".into())),
        _ => Err(unavailable("the process is exiting".into())),
    }
}

/// Turns a `CUresult` into a result.
#[inline]
pub fn check(call: &'static str, code: u32) -> DeviceResult<()> {
    if code == sys::CUresult::CUDA_SUCCESS as u32 {
        return Ok(());
    }
    if code == sys::CUresult::CUDA_ERROR_DEINITIALIZED as u32 {
        note_exit();
    }
    Err(DeviceError::from_code(call, code))
}

#[cold]
pub fn unavailable(cause: String) -> DeviceError {
    DeviceError::Unavailable(cause.into())
}

extern "C" fn note_fork() {
    PROCESS.store(FORKED, Ordering::Relaxed);
}

extern "C" fn note_exit() {
    PROCESS.store(EXITING, Ordering::Relaxed);
}
