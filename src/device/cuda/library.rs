//! Finding the driver, and knowing when it may no longer be called.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, AtomicU8, Ordering};

use cudarc::driver::sys;
use once_cell::sync::OnceCell;

use super::SegmentCalls;
use crate::device::error::{DeviceError, DeviceResult};

/// `cudapool run` gives the driver the first name, since it may take the others. The last is often the toolkit's stub, in
/// which every call fails.
const FILE_NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcudapool_driver.so", "libcuda.so.1", "libcuda.so"] };
const INSTALLED_NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Makes one driver call, and names it in the error.
///
/// cudarc only lends the signature: it would load `libcuda.so` first, and panic on a missing symbol.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        $crate::device::cuda::driver!(@name $function [] $($argument,)*)
    };
    // Each round makes a new variable, since names in macros are hygienic.
    (@name $function:ident [$($named:tt)*] $next:expr, $($rest:expr,)*) => {
        $crate::device::cuda::driver!(@name $function [$($named)* (parameter $next)] $($rest,)*)
    };
    (@inferred $parameter:ident) => { _ };
    (@name $function:ident [$(($parameter:ident $argument:expr))*]) => {{
        static SYMBOL: $crate::device::cuda::Symbol =
            $crate::device::cuda::Symbol::new(concat!(stringify!($function), "\0"));
        // SAFETY: the branch that never runs gives the parameters cudarc's types for this symbol. Pointer
        // arguments are to locals, and handles are the driver's own: they come from other calls to it, and
        // streams pass `raw_stream`.
        let call = |symbol: *mut std::ffi::c_void, $($parameter),*| unsafe {
            if false {
                return cudarc::driver::sys::$function($($parameter),*) as u32;
            }
            std::mem::transmute::<
                *mut std::ffi::c_void,
                unsafe extern "C" fn($($crate::device::cuda::driver!(@inferred $parameter)),*) -> u32,
            >(symbol)($($parameter),*)
        };
        match SYMBOL.address() {
            Ok(symbol) => $crate::device::cuda::check(stringify!($function), call(symbol, $($argument),*)),
            Err(error) => Err(error),
        }
    }};
}
pub(crate) use driver;

/// A function of the driver, looked up at its first call.
pub struct Symbol {
    /// Ends with a NUL.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline]
    pub fn address(&self) -> DeviceResult<*mut c_void> {
        let known = self.address.load(Ordering::Acquire);
        if known.is_null() { self.look_up() } else { Ok(known) }
    }

    #[cold]
    fn look_up(&self) -> DeviceResult<*mut c_void> {
        let name = CStr::from_bytes_with_nul(self.name.as_bytes()).expect("`driver!` ends the name");
        driver_symbol(name).inspect(|&address| self.address.store(address, Ordering::Release))
    }
}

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
    /// The driver's own.
    pub segment_calls: SegmentCalls,
}

impl Library {
    #[inline]
    pub fn get() -> DeviceResult<&'static Self> {
        static LIBRARY: OnceCell<DeviceResult<Library>> = OnceCell::new();
        check_process()?;
        LIBRARY.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> DeviceResult<Self> {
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
                segment_calls: SegmentCalls {
                    names: ["cuMemAlloc_v2", "cuMemFree_v2"],
                    allocate: std::mem::transmute::<*mut c_void, MemAlloc>(driver_symbol(c"cuMemAlloc_v2")?),
                    free: std::mem::transmute::<*mut c_void, MemFree>(driver_symbol(c"cuMemFree_v2")?),
                },
            }
        };
        driver!(cuInit(0)).map_err(|error| match error {
            DeviceError::Call { code: NO_DEVICE, .. } => {
                unavailable("cuInit found no GPU: is one visible to this process?".into())
            }
            DeviceError::Unavailable(_) => error,
            _ => unavailable(error.to_string()),
        })?;
        // SAFETY: both handlers only store to an atomic. Exit handlers run newest first, so ours comes
        // before any that the driver registered in `cuInit`.
        unsafe {
            #[cfg(unix)]
            libc::pthread_atfork(None, None, Some(note_fork));
            libc::atexit(note_exit);
        }
        Ok(library)
    }
}

/// The driver's own function, whatever else in the process has the same name.
pub fn driver_symbol(name: &CStr) -> DeviceResult<*mut c_void> {
    static DRIVER: OnceCell<libloading::Library> = OnceCell::new();
    let driver = DRIVER.get_or_try_init(|| {
        // SAFETY: the driver may be loaded at any time, and it is never closed.
        FILE_NAMES.iter().find_map(|&name| unsafe { libloading::Library::new(name) }.ok()).ok_or_else(|| {
            unavailable(format!("{INSTALLED_NAME} could not be loaded: is the NVIDIA driver installed?"))
        })
    })?;
    // SAFETY: the address is not used here.
    let symbol = unsafe { driver.get::<*mut c_void>(name) };
    symbol
        .map(|address| *address)
        .map_err(|_| unavailable(format!("the driver lacks {name:?}: CUDA 12.0 or later is needed")))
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
