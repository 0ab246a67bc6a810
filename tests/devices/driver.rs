//! The CUDA device, through cudarc, on the stand-in.

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::sync::Arc;

use cudapool::units::MIB;
use cudapool::{
    Allocator, Config, DeviceError, Error, FrameworkAllocator, PassThrough, Pool, SimDevice, Stream,
};
use cudarc::driver::{CudaContext, CudaStream, result, sys};

use crate::standin;

pub fn pool(ordinal: usize, settings: &str) -> Pool {
    Pool::cuda(ordinal, settings.parse().unwrap()).unwrap()
}

/// The stream is never destroyed.
pub fn new_stream(ordinal: usize) -> (Arc<CudaStream>, Stream) {
    let stream = CudaContext::new(ordinal).unwrap().new_stream().unwrap();
    std::mem::forget(Arc::clone(&stream));
    // SAFETY: it belongs to the primary context, and lives for ever.
    (Arc::clone(&stream), unsafe { Stream::from_raw(stream.cu_stream().cast()) })
}

fn unavailable<T>(outcome: Result<T, Error>) -> String {
    match outcome {
        Err(Error::Device(DeviceError::Unavailable(cause))) => cause.into(),
        other => panic!("expected CUDA to be unavailable, not {:?}", other.err()),
    }
}

fn fail_next(function: &CStr, error: sys::CUresult) {
    // SAFETY: this is its type in `standin.h`.
    let fail = unsafe { standin::function::<extern "C" fn(*const c_char, u64, u32)>(c"standin_fail_call") };
    fail(function.as_ptr(), 0, error as u32);
}

fn use_and_give_back(allocator: &dyn FrameworkAllocator) {
    for stream in [Stream::LEGACY, Stream::PER_THREAD] {
        let block = allocator.allocate(30 * MIB, stream).unwrap();
        let last = (block.address() + 30 * MIB - 1) as *mut u8;
        // SAFETY: on the stand-in, a live block is host memory. It would fault if it were not accessible.
        unsafe { last.write_volatile(7) };
        allocator.free(block).unwrap();
    }
    allocator.empty_cache().unwrap();
}

#[test]
fn a_missing_driver_or_device_is_an_error() {
    let cause = unavailable(Pool::cuda(4096, Config::default()));
    assert!(
        ["NVIDIA driver installed", "no device 4096", "cuInit"].iter().any(|known| cause.contains(known)),
        "{cause}"
    );
}

/// A search path on which a library with no functions comes before the stand-in, under this name.
fn path_with_empty_library(name: &str) -> String {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("empty-{name}"));
    if !folder.join(name).exists() {
        std::fs::create_dir_all(&folder).unwrap();
        let mut compile = std::process::Command::new("cc");
        assert!(
            compile
                .args(["-shared", "-xc", "/dev/null", "-o"])
                .arg(folder.join(name))
                .status()
                .unwrap()
                .success()
        );
    }
    format!("{}:{}", folder.display(), standin::directory().display())
}

#[test]
fn a_missing_symbol_is_an_error() {
    if std::env::var("LD_LIBRARY_PATH").is_ok_and(|path| path.contains("empty-libcuda.so.1")) {
        return assert!(unavailable(Pool::cuda(0, Config::default())).contains("the driver lacks"));
    }
    // Not `standin::run`, whose last check needs the stand-in.
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact"]);
    let output = child.env("LD_LIBRARY_PATH", path_with_empty_library("libcuda.so.1")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
fn the_toolkits_stub_does_not_hide_the_driver() {
    standin::run(&[("LD_LIBRARY_PATH", &path_with_empty_library("libcuda.so"))], || {
        use_and_give_back(&pool(0, ""));
    });
}

#[test]
fn not_ready_from_set_access_is_a_shortage() {
    standin::run(&[], || {
        let pool = pool(0, "");
        for _ in 0..20 {
            fail_next(c"cuMemSetAccess", sys::CUresult::CUDA_ERROR_NOT_READY);
        }
        // Either the pool's own retry cures it, or the caller hears of a shortage and may try again.
        let mut outcomes = std::iter::repeat_with(|| pool.allocate(30 * MIB, Stream::LEGACY)).take(21);
        assert!(outcomes.find(|outcome| !matches!(outcome, Err(Error::OutOfMemory(_)))).unwrap().is_ok());
    });
}

#[test]
fn every_allocator_works_on_a_thread_with_no_context_and_leaves_it_none() {
    standin::run(&[], || {
        use_and_give_back(&pool(0, ""));
        use_and_give_back(&pool(0, "expandable_segments:False,check_streams:True"));
        use_and_give_back(&PassThrough::cuda(0, Config::default()).unwrap());
        assert_eq!(result::ctx::get_current(), Ok(None));
        assert_eq!((standin::counters().held, standin::counters().peak_held >= 30 * MIB), (0, true));
    });
}

#[test]
fn another_devices_context_is_put_back() {
    standin::run(&[("STANDIN_DEVICES", "2")], || {
        let first = CudaContext::new(0).unwrap();
        let second = pool(1, "");
        second.enable_peer_access(0).unwrap();
        use_and_give_back(&second);
        assert_eq!(result::ctx::get_current(), Ok(Some(first.cu_ctx())));
        assert_eq!(standin::counters().peak_held, 0, "the memory came from the wrong device");
        assert!(unavailable(Pool::cuda(2, Config::default())).contains("the driver sees 2"));
    });
}

#[test]
fn a_device_without_virtual_memory_gets_segments() {
    standin::run(&[("STANDIN_VMM", "0")], || {
        let pool = pool(0, "expandable_segments:True");
        use_and_give_back(&pool);
        assert!(pool.stats().segments.all.peak > 0);
    });
}

#[test]
fn so_does_one_that_claims_it_and_then_refuses() {
    standin::run(&[], || {
        fail_next(c"cuMemAddressReserve", sys::CUresult::CUDA_ERROR_NOT_SUPPORTED);
        let pool = pool(0, "");
        use_and_give_back(&pool);
        assert!(pool.stats().segments.all.peak > 0);
    });
}

/// How many pages a new pool creates, and how many of those a network card could register.
fn pages_and_rdma_pages() -> (u64, u64) {
    // SAFETY: this is its type in `standin.h`.
    let rdma_pages = unsafe { standin::function::<extern "C" fn() -> u64>(c"standin_rdma_pages") };
    let (pool, before) = (pool(0, ""), rdma_pages());
    use_and_give_back(&pool);
    assert!(pool.stats().address_space_bytes == 0 && standin::counters().held == 0);
    (pool.stats().device_allocations, rdma_pages() - before)
}

#[test]
fn pages_can_be_registered_for_rdma_unless_a_trial_page_fails() {
    standin::run(&[("STANDIN_RDMA", "1")], || {
        let (pages, rdma_pages) = pages_and_rdma_pages();
        assert!(pages > 1 && rdma_pages == pages, "{rdma_pages} of {pages}");
        for function in [c"cuMemAddressReserve", c"cuMemCreate", c"cuMemMap", c"cuMemSetAccess"] {
            fail_next(function, sys::CUresult::CUDA_ERROR_UNKNOWN);
            assert_eq!(pages_and_rdma_pages(), (pages, 0), "{function:?}");
        }
    });
}

/// Which of a file descriptor and a fabric handle a page can be exported as.
fn kinds_of_export() -> [bool; 2] {
    let pool = pool(0, "");
    let address = pool.allocate(64 * MIB, Stream::LEGACY).unwrap().address();
    let (page, mut handle) = (pool.pages_of(address..address + 1)[0].handle, [0_u8; 64]);
    type Export = extern "C" fn(*mut [u8; 64], u64, u32, u64) -> u32;
    // SAFETY: this is its type in cuda.h, where no handle has more than 64 bytes.
    let export = unsafe { standin::function::<Export>(c"cuMemExportToShareableHandle") };
    [1, 8].map(|kind| export(&mut handle, page.0, kind, 0) == 0)
}

#[test]
fn pages_have_fabric_handles_where_the_driver_grants_them() {
    standin::run(&[("STANDIN_EXPORT", "1"), ("STANDIN_FABRIC", "2")], || {
        assert_eq!(kinds_of_export(), [true, true])
    });
}

#[test]
fn a_device_that_only_claims_fabric_handles_still_has_descriptors() {
    standin::run(&[("STANDIN_EXPORT", "1"), ("STANDIN_FABRIC", "1")], || {
        assert_eq!(kinds_of_export(), [true, false])
    });
}

#[test]
fn a_capture_in_global_mode_does_not_stop_allocation_and_the_threads_mode_is_put_back() {
    standin::run(&[], || {
        let global = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        let (pool, (capturing, _)) = (pool(0, "expandable_segments:False"), new_stream(0));
        capturing.begin_capture(global).unwrap();
        let _live = pool.allocate(MIB, Stream::LEGACY).unwrap();
        let mut mode = global;
        // SAFETY: the argument is a local, and the stream is capturing.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
            result::stream::end_capture(capturing.cu_stream()).unwrap();
        }
        assert_eq!(mode, global);
    });
}

#[test]
fn a_simulated_stream_never_reaches_the_driver() {
    standin::run(&[], || {
        let simulated = SimDevice::new(MIB).create_stream();
        let refusal = PassThrough::cuda(0, Config::default()).unwrap().allocate(MIB, simulated);
        assert!(matches!(refusal, Err(Error::Device(DeviceError::Call { code: 400, .. }))));
        let pool = pool(0, "");
        assert!(matches!(
            pool.allocate(MIB, simulated),
            Err(Error::Device(DeviceError::Call { code: 400, .. }))
        ));
        pool.free_on(pool.allocate(MIB, Stream::LEGACY).unwrap(), simulated).unwrap();
        use_and_give_back(&pool);
    });
}

#[test]
fn the_stand_in_exports_nothing_of_the_library() {
    let library = std::fs::read(standin::directory().join("libcuda.so.1")).unwrap();
    let has = |name: &[u8]| library.windows(name.len()).any(|window| window == name);
    assert!(has(b"\0cuMemMap\0") && !has(b"\0cudapool_"));
}
