//! The interposer's rules. `tests/outside/` shows that linking and `LD_PRELOAD` reach it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Barrier};

use cudapool::{MemoryAction, MemoryEvent, Observer, Stream};
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, result};

use crate::{ENDLESS_LAG, announce, live_bytes, standin};

const MIB: u64 = 1 << 20;
const SMALL_DEVICE: (&str, &str) = ("STANDIN_MEMORY_BYTES", "1073741824");
/// For a test that counts held memory or waits, however slowly it runs.
const KEEPS_CACHE: (&str, &str) = ("CUDAPOOL_ALLOC_CONF", "idle_release_s:off");
const INVALID_VALUE: u32 = CUresult::CUDA_ERROR_INVALID_VALUE as u32;

// cudarc loads the driver at run time here, so `sys::` reaches the driver, and these reach the interposer.
cudapool::interpose!(@hooks);
unsafe extern "C" {
    safe fn cuMemAlloc_v2(address: &mut u64, bytes: u64) -> u32;
    safe fn cuMemFree_v2(address: u64) -> u32;
    safe fn cuMemAllocAsync(address: &mut u64, bytes: u64, stream: *mut c_void) -> u32;
    safe fn cuMemAllocAsync_ptsz(address: &mut u64, bytes: u64, stream: *mut c_void) -> u32;
    safe fn cuMemFreeAsync(address: u64, stream: *mut c_void) -> u32;
    safe fn cuMemFreeAsync_ptsz(address: u64, stream: *mut c_void) -> u32;
    safe fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> u32;
    safe fn cuMemAllocFromPoolAsync(
        address: &mut u64,
        bytes: u64,
        pool: sys::CUmemoryPool,
        stream: *mut c_void,
    ) -> u32;
    safe fn cuStreamBeginCapture_v2(stream: *mut c_void, mode: u32) -> u32;
    safe fn cuStreamBeginCapture_v2_ptsz(stream: *mut c_void, mode: u32) -> u32;
    safe fn cuStreamBeginCaptureToGraph(
        stream: *mut c_void,
        graph: usize,
        nodes: usize,
        edges: usize,
        count: usize,
        mode: u32,
    ) -> u32;
    safe fn cuStreamEndCapture_ptsz(stream: *mut c_void, graph: &mut usize) -> u32;
    safe fn cuMemPoolTrimTo(pool: sys::CUmemoryPool, kept_bytes: u64) -> u32;
    safe fn cuStreamEndCapture(stream: *mut c_void, graph: &mut usize) -> u32;
    safe fn cuStreamDestroy_v2(stream: *mut c_void) -> u32;
    safe fn cuMemPoolSetAccess(pool: sys::CUmemoryPool, grant: &[i32; 3], count: usize) -> u32;
    safe fn cuMemPoolSetAttribute(pool: sys::CUmemoryPool, attribute: u32, value: &u64) -> u32;
    safe fn cuDeviceSetMemPool(device: i32, pool: sys::CUmemoryPool) -> u32;
    safe fn cuMemPoolGetAttribute(pool: sys::CUmemoryPool, attribute: u32, value: &mut u64) -> u32;
    safe fn cuMemGetAddressRange_v2(start: &mut u64, bytes: &mut u64, address: u64) -> u32;
}

fn raw(stream: &CudaStream) -> *mut c_void {
    stream.cu_stream().cast()
}

fn allocate_on(stream: *mut c_void, bytes: u64) -> u64 {
    let mut address = 0;
    assert_eq!(cuMemAllocAsync(&mut address, bytes, stream), 0);
    announce::acquire(address, bytes, stream as usize);
    address
}

fn free_on(stream: *mut c_void, address: u64) {
    announce::retire(address);
    assert_eq!(cuMemFreeAsync(address, stream), 0);
}

fn default_pool(device: i32) -> sys::CUmemoryPool {
    // SAFETY: each test asks for a device that it has.
    unsafe { result::device::get_default_mem_pool(device) }.unwrap()
}

#[test]
fn synchronous_memory_is_the_drivers_and_gets_the_cache_before_it_fails() {
    standin::run(&[SMALL_DEVICE], || {
        let (_context, mut address) = (CudaContext::new(0).unwrap(), 0);
        free_on(null_mut(), allocate_on(null_mut(), 700 * MIB));
        assert_eq!((cuMemAlloc_v2(&mut address, 700 * MIB), live_bytes(0)), (0, 0));
        assert_eq!((cuMemFree_v2(address), standin::counters().held), (0, 0));
    });
}

#[test]
fn a_synchronous_free_of_a_pooled_buffer_waits_for_nothing() {
    standin::run(&[KEEPS_CACHE], || {
        let _context = CudaContext::new(0).unwrap();
        let (address, syncs) = (allocate_on(null_mut(), MIB), standin::counters().syncs);
        assert_eq!((cuMemFree_v2(address), live_bytes(0), standin::counters().syncs), (0, 0, syncs));
    });
}

#[test]
fn questions_about_a_buffer_or_the_default_pool_are_answered_for_ours() {
    standin::run(&[KEEPS_CACHE], || {
        let (_context, mut start, mut bytes) = (CudaContext::new(0).unwrap(), 0, 0);
        let [_, second] = [(); 2].map(|()| allocate_on(null_mut(), 1000));
        assert_eq!(
            (cuMemGetAddressRange_v2(&mut start, &mut bytes, second + 999), start, bytes),
            (0, second, 1000)
        );
        for (attribute, expected_bytes) in [(5, 2 * MIB), (6, 2 * MIB), (7, 2048), (8, 2048)] {
            assert_eq!(
                (cuMemPoolGetAttribute(default_pool(0), attribute, &mut bytes), bytes),
                (0, expected_bytes)
            );
        }
    });
}

#[test]
fn a_dropped_model_goes_back_down_to_the_release_threshold() {
    standin::run(&[], || {
        let stream = CudaContext::new(0).unwrap().default_stream();
        for threshold_bytes in [100 * MIB, 0] {
            assert_eq!(cuMemPoolSetAttribute(default_pool(0), 4, &threshold_bytes), 0);
            free_on(null_mut(), allocate_on(null_mut(), 300 * MIB));
            stream.synchronize().unwrap();
            // The test's own time limit ends this if the memory stays.
            while cudapool::global(0).unwrap().stats().reserved_bytes.all.current == 300 * MIB {
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            // This waits for the turn of the release that has begun.
            cudapool::global(0).unwrap().outside_captures(&mut || ());
            assert_eq!(standin::counters().held, threshold_bytes);
        }
    });
}

#[test]
fn an_idle_release_holds_up_no_allocation_that_the_device_waits_for() {
    static STEPS: Barrier = Barrier::new(2);
    extern "C" fn await_the_program(_: *mut c_void) {
        STEPS.wait();
        STEPS.wait();
    }
    standin::run(&[ENDLESS_LAG], || {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        for is_fenced in [true, false] {
            let address = allocate_on(raw(&stream), 300 * MIB);
            // SAFETY: the function takes no data.
            unsafe {
                result::stream::launch_host_function(stream.cu_stream(), await_the_program, null_mut())
            }
            .unwrap();
            announce::retire(address);
            assert_eq!(
                if is_fenced { cuMemFreeAsync(address, raw(&stream)) } else { cuMemFree_v2(address) },
                0
            );
            // Here work begins only when somebody waits for it, which the idle release now does.
            STEPS.wait();
            let missed = allocate_on(raw(&stream), 400 * MIB);
            STEPS.wait();
            free_on(raw(&stream), missed);
            cudapool::global(0).unwrap().empty_cache().unwrap();
        }
    });
}

#[test]
fn a_capture_that_was_not_announced_is_spared_once_it_has_allocated() {
    standin::run(&[ENDLESS_LAG, KEEPS_CACHE], || {
        let (stream, mut captured) = (CudaContext::new(0).unwrap().new_stream().unwrap(), 0);
        assert_eq!(cuMemFree_v2(allocate_on(null_mut(), 40 * MIB)), 0);
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        assert_eq!(cuMemAllocAsync(&mut captured, MIB, raw(&stream)), 0);
        cudapool::global(0).unwrap().empty_cache().unwrap();
        stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();
    });
}

#[test]
fn leak_reports_and_recordings_name_the_programs_own_function() {
    standin::run(&[], || {
        let (stream, recorder) =
            (CudaContext::new(0).unwrap().default_stream(), cudapool::recorder(0).unwrap());
        recorder.start(10).unwrap();
        allocate_on(raw(&stream), 100);
        let report = recorder.leaks().to_string();
        assert!(report.contains("interposer::allocate_on"), "{report}");

        let file = tempfile::NamedTempFile::new().unwrap();
        recorder.write_snapshot(file.path()).unwrap();
        let trace = cudapool::simulator::trace::Trace::open(file.path()).unwrap();
        let site = trace.stacks.call_site(trace.devices[0].buffers[0].stack).unwrap();
        assert!(site.function.ends_with("interposer::allocate_on"), "{site}");
    });
}

#[test]
fn a_pool_that_the_program_chooses_is_the_drivers_to_serve() {
    standin::run(&[], || {
        let (_context, mut own) = (CudaContext::new(0).unwrap(), null_mut());
        let before = allocate_on(null_mut(), MIB);
        // SAFETY: this is the function's type, and the stand-in reads only the start of the properties.
        let create = unsafe {
            standin::function::<extern "C" fn(&mut sys::CUmemoryPool, &[i32; 4]) -> u32>(c"cuMemPoolCreate")
        };
        assert_eq!((create(&mut own, &[1, 0, 1, 0]), cuDeviceSetMemPool(0, own)), (0, 0));
        allocate_on(null_mut(), 2 * MIB);
        free_on(null_mut(), before);
        assert_eq!((live_bytes(0), cuDeviceSetMemPool(0, default_pool(0))), (0, 0));
        allocate_on(null_mut(), MIB);
        assert_eq!(live_bytes(0), MIB);
    });
}

/// A request on the calling thread's stream. It ends as a server's does: with a wait for its result, and then its frees.
fn serve_request(context: &Arc<CudaContext>) {
    let stream = context.per_thread_stream();
    context.bind_to_thread().unwrap();
    let blocks = [100, 40 * MIB, 200, 60 * MIB].map(|bytes| allocate_on(raw(&stream), bytes));
    stream.synchronize().unwrap();
    blocks.into_iter().for_each(|block| free_on(raw(&stream), block));
}

#[test]
fn requests_that_take_turns_on_many_threads_hold_what_one_thread_does() {
    standin::run(&[KEEPS_CACHE, ENDLESS_LAG], || {
        let (context, turn, all_done) =
            (CudaContext::new(0).unwrap(), std::sync::Mutex::new(()), Barrier::new(16));
        serve_request(&context);
        let warm = standin::counters();
        let worker = || {
            for _ in 0..2 {
                drop(turn.lock().inspect(|_| serve_request(&context)));
                all_done.wait();
            }
        };
        std::thread::scope(|scope| (0..16).for_each(|_| _ = scope.spawn(worker)));
        for _ in 0..16 {
            std::thread::scope(|scope| scope.spawn(|| serve_request(&context)).join().unwrap());
        }
        let (after, stats) = (standin::counters(), cudapool::global(0).unwrap().stats());
        assert_eq!((after.peak_held, after.memory_calls), (warm.peak_held, warm.memory_calls));
        assert_eq!((stats.host_waits, stats.stream_waits), (0, 0));
    });
}

#[test]
fn a_server_that_never_waits_holds_a_cache_for_each_request_on_the_device() {
    const RUNNING: usize = 3;
    standin::run(&[KEEPS_CACHE, ENDLESS_LAG], || {
        let (context, all_done, mut ends) = (CudaContext::new(0).unwrap(), Barrier::new(17), Vec::new());
        let (answer, answers) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            for request in 0..16_usize {
                scope.spawn(|| {
                    let stream = context.per_thread_stream();
                    context.bind_to_thread().unwrap();
                    free_on(raw(&stream), allocate_on(raw(&stream), 40 * MIB));
                    answer.send(stream.record_event(None).unwrap()).unwrap();
                    all_done.wait();
                });
                ends.push(answers.recv().unwrap());
                // The device's own progress.
                (request + 1).checked_sub(RUNNING).inspect(|&finished| ends[finished].synchronize().unwrap());
            }
            all_done.wait();
        });
        let stats = cudapool::global(0).unwrap().stats();
        let cost = (standin::counters().peak_held, stats.host_waits, stats.stream_waits);
        assert_eq!(cost, (RUNNING as u64 * 40 * MIB, 0, 0));
    });
}

#[test]
fn a_thread_whose_work_goes_on_keeps_its_memory_and_is_not_waited_for() {
    standin::run(&[KEEPS_CACHE, ENDLESS_LAG], || {
        let context = CudaContext::new(0).unwrap();
        let recorder = cudapool::recorder(0).unwrap();
        recorder.start(100).unwrap();
        let queue_work = || {
            context.bind_to_thread().unwrap();
            let per_thread = Stream::PER_THREAD.as_raw();
            let address = allocate_on(per_thread, 40 * MIB);
            free_on(per_thread, address);
            address
        };
        assert_ne!(queue_work(), std::thread::scope(|scope| scope.spawn(queue_work).join().unwrap()));
        let stats = cudapool::global(0).unwrap().stats();
        assert_eq!((stats.host_waits, stats.stream_waits), (0, 0));

        let events = recorder.recording().history.into_iter().map(|entry| entry.event);
        let streams: Vec<_> =
            events.filter(|it| it.action == MemoryAction::Alloc).map(|it| it.stream).collect();
        assert_ne!(streams[0], streams[1], "a recording tells the threads apart");
    });
}

#[test]
fn a_free_is_ordered_on_its_own_stream_and_the_host_never_waits() {
    standin::run(&[KEEPS_CACHE, ENDLESS_LAG], || {
        let context = CudaContext::new(0).unwrap();
        let [home, other] = [(); 2].map(|()| context.new_stream().unwrap());
        let syncs = standin::counters().syncs;
        let address = allocate_on(raw(&home), MIB);
        other.join(&home).unwrap();
        announce::use_on(address, raw(&other) as usize);
        free_on(raw(&other), address);
        allocate_on(raw(&home), MIB);
        assert_eq!(standin::counters().syncs, syncs);
    });
}

#[test]
fn a_free_on_another_contexts_default_stream_is_not_taken_for_one_at_home() {
    standin::run(&[KEEPS_CACHE, ENDLESS_LAG, ("STANDIN_DEVICES", "2")], || {
        let [home, other] = [0, 1].map(|device| CudaContext::new(device).unwrap());
        for stream in [null_mut(), Stream::PER_THREAD.as_raw()] {
            home.bind_to_thread().unwrap();
            let blocks = [100, 200, 40 * MIB].map(|bytes| allocate_on(stream, bytes));
            home.synchronize().unwrap();
            other.bind_to_thread().unwrap();
            for block in blocks {
                let syncs = standin::counters().syncs;
                free_on(stream, block);
                assert_eq!(standin::counters().syncs, syncs + 1);
            }
        }
    });
}

/// Its event must not stand for the work of the stream that had the handle.
#[test]
fn a_free_on_a_handle_that_has_changed_streams_unannounced_vouches_for_no_other_block() {
    let limit = ("CUDAPOOL_ALLOC_CONF", "idle_release_s:off,memory_limit_mb:100");
    standin::run(&[limit, ENDLESS_LAG, ("STANDIN_RECYCLE", "1")], || {
        let context = CudaContext::new(0).unwrap();
        // With no other stream alive, cudarc would wait for the device before it makes the new one.
        let [next, old] = [(); 2].map(|()| context.new_stream().unwrap());
        let (handle, outliving) = (raw(&old), allocate_on(raw(&old), 40 * MIB));
        old.synchronize().unwrap();
        free_on(handle, allocate_on(handle, 40 * MIB));
        drop(old);
        let new = context.new_stream().unwrap();
        assert_eq!(raw(&new), handle);
        free_on(handle, outliving);
        allocate_on(raw(&next), 80 * MIB);
    });
}

#[test]
fn null_is_the_per_thread_stream_in_the_ptsz_calls() {
    standin::run(&[], || {
        let (_context, mut address) = (CudaContext::new(0).unwrap(), 0);
        assert_eq!(cuMemAllocAsync_ptsz(&mut address, 100, null_mut()), 0);
        assert_eq!(cudapool::global(0).unwrap().snapshot().segments[0].stream, 2);
        assert_eq!((cuMemFreeAsync_ptsz(address, null_mut()), live_bytes(0)), (0, 0));
    });
}

#[test]
fn foreign_pointers_go_to_the_driver_and_double_frees_do_not() {
    standin::run(&[("CUDAPOOL_ALLOC_CONF", "idle_release_s:off,expandable_segments:False")], || {
        let _context = CudaContext::new(0).unwrap();
        let segment_start = allocate_on(null_mut(), MIB);
        let held = standin::counters().held;
        // SAFETY: a context is current.
        let foreign = [(); 2].map(|()| unsafe { result::malloc_sync(8 << 20) }.unwrap());
        assert_eq!((cuMemFree_v2(foreign[0]), cuMemFreeAsync(foreign[1], null_mut())), (0, 0));
        result::ctx::synchronize().unwrap();
        assert_eq!(standin::counters().held, held);

        free_on(null_mut(), segment_start);
        assert_eq!(
            [cuMemFree_v2(segment_start), cuMemFreeAsync(segment_start, null_mut())],
            [INVALID_VALUE; 2]
        );
        assert_eq!((cuMemFree_v2(0), cuMemFreeAsync(0, null_mut()), standin::counters().held), (0, 0, held));
    });
}

#[test]
fn a_capture_allocates_from_the_driver() {
    standin::run(&[], || {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (pooled, mut of_graph) = (allocate_on(raw(&stream), 100), 0);
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        assert_eq!(cuMemAllocAsync(&mut of_graph, 200, raw(&stream)), 0);
        assert_eq!(live_bytes(0), 100);
        assert_eq!(
            [of_graph, pooled].map(|address| cuMemFreeAsync(address, raw(&stream))),
            [0, INVALID_VALUE]
        );
        stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();
        free_on(raw(&stream), pooled);
    });
}

#[test]
fn destroyed_streams_are_retired_before_their_handles_return() {
    standin::run(&[ENDLESS_LAG, ("STANDIN_RECYCLE", "1")], || {
        let _context = CudaContext::new(0).unwrap();
        for _ in 0..4 {
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap().cast();
            free_on(stream, allocate_on(stream, 40 * MIB));
            assert_eq!(cuStreamDestroy_v2(stream), 0);
        }
        cudapool::global(0).unwrap().empty_cache().unwrap();
        assert_eq!(standin::counters().held, 0);
    });
}

#[test]
fn memory_comes_from_the_streams_device_and_peers_can_use_and_free_it() {
    standin::run(&[ENDLESS_LAG, ("STANDIN_DEVICES", "2")], || {
        let owner = CudaContext::new(1).unwrap().new_stream().unwrap();
        let peer = CudaContext::new(0).unwrap().new_stream().unwrap();
        let address = allocate_on(raw(&owner), MIB);
        assert_eq!((live_bytes(0), live_bytes(1)), (0, MIB));
        assert_eq!(cuMemPoolSetAccess(default_pool(1), &[1, 0, 3], 1), 0);
        announce::use_on(address, raw(&peer) as usize);
        free_on(raw(&peer), address);
        allocate_on(raw(&owner), MIB);
        assert_eq!(live_bytes(1), 0, "the driver serves a pool that peers can reach");
    });
}

#[test]
fn bad_settings_are_printed_once_and_fail_the_allocation() {
    let printed = standin::run_for_stderr(&[("CUDAPOOL_ALLOC_CONF", "max_wast:0.1")], || {
        let _context = CudaContext::new(0).unwrap();
        assert_eq!([(); 2].map(|()| cuMemAllocAsync(&mut 0, 8, null_mut())), [INVALID_VALUE; 2]);
    });
    assert!(printed.is_none_or(|printed| printed.matches("max_waste").count() == 1));
}

#[test]
fn the_idle_cache_counts_as_free_memory() {
    standin::run(&[KEEPS_CACHE, SMALL_DEVICE], || {
        let _context = CudaContext::new(0).unwrap();
        let free_mib = || {
            let (mut free, mut total) = (0, 0);
            assert_eq!((cuMemGetInfo_v2(&mut free, &mut total), total), (0, 1024 * MIB));
            free / MIB
        };
        assert_eq!(free_mib(), 1024);
        let address = allocate_on(null_mut(), 600 * MIB);
        assert_eq!(free_mib(), 424);
        free_on(null_mut(), address);
        assert!(standin::counters().held >= 600 * MIB);
        assert_eq!(free_mib(), 1024);
        allocate_on(null_mut(), 1000 * MIB);
    });
}

/// Each way to begin a capture, in the global mode.
const BEGINNINGS: [fn(*mut c_void) -> u32; 3] = [
    |stream| cuStreamBeginCapture_v2(stream, 0),
    |stream| cuStreamBeginCapture_v2_ptsz(stream, 0),
    |stream| cuStreamBeginCaptureToGraph(stream, 0, 0, 0, 0, 0),
];

#[test]
fn a_capture_fits_after_a_warm_up() {
    standin::run(&[SMALL_DEVICE], || {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        for begin in BEGINNINGS {
            let mut of_graph = 0;
            free_on(raw(&stream), allocate_on(raw(&stream), 700 * MIB));
            assert_eq!(begin(raw(&stream)), 0);
            assert_eq!(cuMemAllocAsync(&mut of_graph, 700 * MIB, raw(&stream)), 0);
            assert_eq!(cuStreamEndCapture(raw(&stream), &mut 0), 0);
            assert_eq!(cuMemFree_v2(of_graph), 0);
        }
    });
}

#[test]
fn a_capture_on_a_stream_that_never_allocated_is_not_spoilt() {
    standin::run(&[ENDLESS_LAG], || {
        let context = CudaContext::new(0).unwrap();
        let [worker, captured] = [(); 2].map(|()| context.new_stream().unwrap());
        // To the second, null is the per-thread stream.
        for (begin, captured) in BEGINNINGS.into_iter().zip([raw(&captured), null_mut(), raw(&captured)]) {
            free_on(raw(&worker), allocate_on(raw(&worker), 40 * MIB));
            assert_eq!(begin(captured), 0);
            cudapool::global(0).unwrap().empty_cache().unwrap();
            assert_eq!(cuStreamEndCapture_ptsz(captured, &mut 0), 0);
            cudapool::global(0).unwrap().empty_cache().unwrap();
            assert_eq!(standin::counters().held, 0);
        }
    });
}

#[test]
fn trimming_the_drivers_pool_gives_back_that_devices_cache() {
    standin::run(&[KEEPS_CACHE, ("STANDIN_DEVICES", "2")], || {
        let streams = [0, 1].map(|device| CudaContext::new(device).unwrap().new_stream().unwrap());
        streams.iter().for_each(|stream| free_on(raw(stream), allocate_on(raw(stream), 100 * MIB)));
        let held =
            || [0, 1].map(|device| cudapool::global(device).unwrap().stats().reserved_bytes.all.current);
        let (drivers_pool, before) = (default_pool(0), held());
        assert_eq!((cuMemPoolTrimTo(drivers_pool, before[0]), held()), (0, before));
        assert_eq!((cuMemPoolTrimTo(drivers_pool, 40 * MIB), held()), (0, [40 * MIB, before[1]]));
        assert_eq!((cuMemPoolTrimTo(drivers_pool, 0), held()), (0, [0, before[1]]));
    });
}

/// A free that names no device looks for the block's owner. Were that under each device's lock, this would hang.
#[test]
fn a_free_does_not_wait_for_another_devices_lock() {
    struct HoldsTheLock(Barrier);
    impl Observer for HoldsTheLock {
        fn observe(&self, event: MemoryEvent) {
            if event.action == MemoryAction::Alloc {
                (0..2).for_each(|_| _ = self.0.wait());
            }
        }
    }
    let free_beside_a_busy_device = || {
        let _context = CudaContext::new(1).unwrap();
        let (busy, observer) = (cudapool::global(0).unwrap(), Arc::new(HoldsTheLock(Barrier::new(2))));
        let block = cudapool::global(1).unwrap().allocate(MIB, Stream::LEGACY).unwrap();
        busy.add_observer(observer.clone()).unwrap();
        let holder = std::thread::spawn(|| busy.allocate(MIB, Stream::LEGACY).unwrap());
        observer.0.wait();
        assert_eq!((cuMemFree_v2(block.address()), live_bytes(1)), (0, 0));
        observer.0.wait();
        _ = holder.join().unwrap();
    };
    for variable in [
        ("CUDAPOOL_ALLOC_CONF", ""),
        ("CUDAPOOL_ALLOC_CONF", "debug:True,spill_mb:64"),
        ("CUDAPOOL_NO_CACHING", "1"),
    ] {
        if standin::run_for_stderr(&[("STANDIN_DEVICES", "2"), variable], free_beside_a_busy_device).is_none()
        {
            return;
        }
    }
}

#[test]
fn what_goes_to_the_driver_gets_the_cache_before_it_fails() {
    standin::run(&[SMALL_DEVICE], || {
        let (_context, drivers_pool) = (CudaContext::new(0).unwrap(), default_pool(0));
        free_on(null_mut(), allocate_on(null_mut(), 700 * MIB));
        let codes = [(); 2].map(|()| cuMemAllocFromPoolAsync(&mut 0, 700 * MIB, drivers_pool, null_mut()));
        assert_eq!(codes, [0, CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32]);
    });
}
