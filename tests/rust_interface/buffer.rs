use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use cudapool::{Error, PoolBuffer, PoolId, PoolMemory, PoolScope, Pooled, SegmentSource, Stream};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

use crate::{ENDLESS_LAG, announce, live_bytes, standin};

const MIB: usize = 1 << 20;

/// A buffer whose life the stand-in follows.
fn followed(stream: &Arc<CudaStream>, bytes: usize) -> (PoolBuffer<u8>, u64) {
    // SAFETY: it is never read.
    let buffer = unsafe { stream.pooled().alloc(bytes) }.unwrap();
    let address = buffer.device_ptr(stream).0;
    announce::acquire(address, bytes as u64, stream.cu_stream() as usize);
    (buffer, address)
}

fn read_on(buffer: &PoolBuffer<u8>, stream: &CudaStream) {
    let (address, _recorded_when_dropped) = buffer.device_ptr(stream);
    announce::use_on(address, stream.cu_stream() as usize);
}

fn release((buffer, address): (PoolBuffer<u8>, u64)) {
    announce::retire(address);
    drop(buffer);
}

#[test]
fn works_in_copies_views_and_kernel_arguments() {
    standin::run(&[], || {
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let mut values = stream.pooled().clone_htod(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
        let mut bias = stream.pooled().alloc_zeros::<f32>(3).unwrap();
        stream.memcpy_dtod(&values.slice(4..), &mut bias.slice_mut(1..)).unwrap();
        let before = values.clone();

        let module =
            context.load_module(Ptx::from_src(include_str!("../../examples/train/kernels.ptx"))).unwrap();
        let add_bias = module.load_function("add_bias").unwrap();
        let mut launch = stream.launch_builder(&add_bias);
        launch.arg(&6u64).arg(&mut values).arg(&bias).arg(&3u64);
        // SAFETY: these are the kernel's arguments.
        unsafe { launch.launch(LaunchConfig::for_num_elems(6)) }.unwrap();

        assert_eq!(stream.clone_dtoh(&values).unwrap(), [1.0, 7.0, 9.0, 4.0, 10.0, 12.0]);
        stream.memset_zeros(&mut values.split_at_mut(2).1).unwrap();
        assert_eq!(stream.clone_dtoh(&values.split_at(3).0).unwrap(), [1.0, 7.0, 0.0]);
        assert_eq!(stream.clone_dtoh(&before).unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        assert_eq!(live_bytes(0), 60);
        drop((values, bias, before));
        assert_eq!(live_bytes(0), 0);
        context.check_err().unwrap();
    });
}

#[test]
fn reused_memory_is_zeroed_and_costs_no_driver_memory_call() {
    standin::run(&[], || {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let address = stream.pooled().clone_htod(&[7u8; 100]).unwrap().device_ptr(&stream).0;
        let calls = standin::counters().memory_calls;
        let zeros = stream.pooled().alloc_zeros::<u8>(100).unwrap();
        assert_eq!(
            (zeros.device_ptr(&stream).0, stream.clone_dtoh(&zeros).unwrap()),
            (address, vec![0; 100])
        );
        assert_eq!(standin::counters().memory_calls, calls);
    });
}

#[test]
fn empty_huge_and_misplaced_requests_have_defined_results() {
    standin::run(&[("CUDAPOOL_ALLOC_CONF", "memory_limit_mb:64"), ("STANDIN_DEVICES", "2")], || {
        let context = CudaContext::new(0).unwrap();
        let stream = context.default_stream();
        let empty = stream.pooled().alloc_zeros::<f32>(0).unwrap();
        assert!(empty.try_clone().unwrap().is_empty());
        empty.record_stream(&context.new_stream().unwrap()).unwrap();
        assert!(empty.record_stream(&CudaContext::new(1).unwrap().default_stream()).is_err());

        assert!(matches!(
            stream.pooled().alloc_zeros::<u64>(usize::MAX / 8 + 2),
            Err(Error::InvalidArgument(_))
        ));
        let too_much = stream.pooled().alloc_zeros::<u8>(65 * MIB).unwrap_err();
        assert_eq!(DriverError::from(too_much).0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        // SAFETY: the handles are valid. cudarc counts a wrapped context as not primary.
        let wrapped =
            unsafe { CudaContext::from_raw_context(0, context.cu_device(), context.cu_ctx()) }.unwrap();
        let refusal = wrapped.default_stream().pooled().alloc_zeros::<u8>(1).unwrap_err();
        assert!(refusal.to_string().contains("primary"), "{refusal}");
        std::mem::forget(wrapped);
        drop(empty);
        context.check_err().unwrap();
    });
}

#[test]
fn use_on_other_streams_is_ordered_before_reuse() {
    standin::run(&[ENDLESS_LAG], || {
        let context = CudaContext::new(0).unwrap();
        let [home, first, second] = [(); 3].map(|()| context.new_stream().unwrap());
        // The stand-in fails the test if a later owner is not ordered after the readers.
        let buffer = followed(&home, MIB);
        read_on(&buffer.0, &first);
        let address = buffer.1;
        // An error from elsewhere neither skips the ordering nor gets lost.
        let parked = Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE));
        context.record_err(parked);
        release(buffer);
        assert_eq!(context.check_err(), parked);

        let buffer = followed(&home, MIB);
        assert_eq!(buffer.1, address);
        read_on(&buffer.0, &first);
        read_on(&buffer.0, &second);
        buffer.0.record_stream(&first).unwrap();
        release(buffer);
        release(followed(&home, MIB));
    });
}

#[test]
fn first_use_on_another_stream_waits_for_the_blocks_last_owner() {
    standin::run(&[ENDLESS_LAG], || {
        let context = CudaContext::new(0).unwrap();
        let [home, other] = [(); 2].map(|()| context.new_stream().unwrap());
        let first_uses: [fn(&mut PoolBuffer<u8>, &CudaStream) -> u64; 3] = [
            |buffer, stream| buffer.device_ptr(stream).0,
            |buffer, stream| buffer.device_ptr_mut(stream).0,
            |buffer, stream| buffer.as_view_mut().device_ptr_mut(stream).0,
        ];
        for first_use in first_uses {
            let last_owner = followed(&home, MIB);
            let old_address = last_owner.1;
            release(last_owner);
            // SAFETY: it is never read.
            let mut buffer = unsafe { home.pooled().alloc::<u8>(MIB) }.unwrap();
            let address = first_use(&mut buffer, &other);
            assert_eq!(address, old_address);
            announce::acquire(address, MIB as u64, other.cu_stream() as usize);
            home.join(&other).unwrap();
            release((buffer, address));
        }
    });
}

#[test]
fn a_threads_memory_serves_the_next_once_its_work_has_finished_and_no_sooner() {
    standin::run(&[ENDLESS_LAG], || {
        let stream = CudaContext::new(0).unwrap().per_thread_stream();
        let request = || {
            let buffer = followed(&stream, 40 * MIB);
            let address = buffer.1;
            release(buffer);
            address
        };
        let on_a_new_thread = || thread::scope(|scope| scope.spawn(request).join().unwrap());
        let own = request();
        assert_ne!(on_a_new_thread(), own);
        stream.synchronize().unwrap();
        assert_eq!(on_a_new_thread(), own);
    });
}

/// The driver would refuse this free. Its fence is captured, and any look at that would spoil the capture.
#[test]
fn an_older_buffer_may_be_dropped_in_a_capture_without_a_guard() {
    standin::run(&[], || {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: no buffer changes streams.
        unsafe { context.disable_event_tracking() };
        for stream in [context.per_thread_stream(), context.new_stream().unwrap()] {
            let older = followed(&stream, 40 * MIB);
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            release(older);
            thread::spawn(|| cudapool::global(0).unwrap().empty_cache().unwrap()).join().unwrap();
            stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();
            release(followed(&stream, 40 * MIB));
            cudapool::global(0).unwrap().empty_cache().unwrap();
            assert_eq!(standin::counters().held, 0);
        }
    });
}

#[test]
fn a_capture_without_a_guard_is_spared_once_it_has_allocated() {
    standin::run(&[ENDLESS_LAG], || {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: no buffer changes streams.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        // Dropped beside a live one, small buffers leave an idle page with no fence.
        let mut small: Vec<_> = (0..4).map(|_| followed(&stream, MIB)).collect();
        small.drain(1..).for_each(release);
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        drop(stream.pooled().alloc_zeros::<u8>(MIB).unwrap());
        thread::spawn(|| cudapool::global(0).unwrap().empty_cache().unwrap()).join().unwrap();
        stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();
    });
}

#[test]
fn a_dropped_streams_memory_serves_the_next_with_no_wait_by_the_host() {
    standin::run(
        &[ENDLESS_LAG, ("STANDIN_RECYCLE", "1"), ("CUDAPOOL_ALLOC_CONF", "memory_limit_mb:64")],
        || {
            let context = CudaContext::new(0).unwrap();
            for _ in 0..2 {
                release(followed(&context.new_stream().unwrap(), 40 * MIB));
            }
            assert_eq!(
                (Arc::strong_count(&context), cudapool::global(0).unwrap().stats().host_waits),
                (1, 0)
            );
            cudapool::global(0).unwrap().empty_cache().unwrap();
            assert_eq!(standin::counters().held, 0);
        },
    );
}

#[test]
fn a_borrowed_stream_may_be_destroyed_by_its_owner() {
    standin::run(&[], || {
        let context = CudaContext::new(0).unwrap();
        let owner = context.new_stream().unwrap();
        // SAFETY: the wrapper and its buffer are dropped before the owner.
        release(followed(&unsafe { context.wrap_borrowed_stream(owner.cu_stream()) }, 40 * MIB));
        drop(owner);
        release(followed(&context.new_stream().unwrap(), 40 * MIB));
        cudapool::global(0).unwrap().empty_cache().unwrap();
        assert_eq!(standin::counters().held, 0);
    });
}

#[test]
fn a_buffer_of_the_per_thread_stream_may_change_threads() {
    standin::run(&[ENDLESS_LAG], || {
        let context = CudaContext::new(0).unwrap();
        let stream = context.per_thread_stream();
        let buffer = followed(&stream, MIB);
        thread::scope(|scope| {
            scope.spawn(|| {
                context.bind_to_thread().unwrap();
                read_on(&buffer.0, &stream);
            });
        });
        release(buffer);

        let buffer = followed(&stream, MIB);
        thread::spawn(|| release(buffer)).join().unwrap();
        release(followed(&stream, MIB));
        context.check_err().unwrap();
    });
}

#[test]
fn in_a_capture_the_graph_gets_memory_that_the_pool_never_reuses() {
    standin::run(&[], || {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: there is one stream. Events from outside a capture cannot be waited for in it.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        let input = stream.pooled().clone_htod(&[1u8, 2]).unwrap();
        let mut output = stream.pooled().alloc_zeros::<u8>(2).unwrap();
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        stream.memcpy_dtod(&input.clone(), &mut output).unwrap();
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();

        let later = stream.pooled().alloc_zeros::<u8>(2).unwrap();
        graph.launch().unwrap();
        assert_eq!([&output, &later].map(|buffer| stream.clone_dtoh(buffer).unwrap()), [[1, 2], [0, 0]]);
    });
}

#[test]
fn a_buffer_may_come_from_a_segment_source() {
    struct FromTheDriver(AtomicU64);
    // SAFETY: each segment is a new allocation of the driver's.
    unsafe impl SegmentSource for FromTheDriver {
        fn allocate(&self, bytes: u64, _: Stream) -> Option<u64> {
            // SAFETY: the pool has made the context current.
            let address = unsafe { cudarc::driver::result::malloc_sync(bytes as usize) }.ok()?;
            self.0.store(address, Ordering::Relaxed);
            Some(address)
        }
        fn free(&self, _: u64, _: u64) {}
    }
    standin::run(&[], || {
        let (stream, pool) = (CudaContext::new(0).unwrap().default_stream(), cudapool::global(0).unwrap());
        let source = Arc::new(FromTheDriver(0.into()));
        pool.retain_pool(PoolId(0, 1), PoolMemory::Custom(source.clone())).unwrap();
        pool.begin_pool(PoolId(0, 1), PoolScope::CurrentThread).unwrap();
        let buffer = stream.pooled().clone_htod(&[1u8, 2]).unwrap();
        pool.end_pool(PoolId(0, 1)).unwrap();
        assert_eq!(buffer.device_ptr(&stream).0, source.0.load(Ordering::Relaxed));
        assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [1, 2]);
    });
}
