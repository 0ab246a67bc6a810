//! Regions that sleep: on the simulated device, and through the process-wide allocators.

use std::sync::Arc;

use cudapool::device::{Call, SimOptions};
use cudapool::tools::Regions;
use cudapool::units::{GIB, MIB};
use cudapool::{
    Allocation, Allocator, Config, Error, FrameworkAllocator, Pool, PoolId, PoolScope, Pooled, SimDevice,
    Stream,
};
use cudarc::driver::CudaContext;

use crate::standin;

struct Rig<'a> {
    device: &'a SimDevice,
    pool: &'a Pool,
    regions: &'a Regions<'a>,
}

fn with_rig(capacity_bytes: u64, test: impl FnOnce(Rig)) {
    let options = SimOptions { capacity_bytes, devices: 2, host_memory: true, ..SimOptions::default() };
    let device = SimDevice::with_options(options);
    let (pool, regions) = (Pool::simulated(&device, Config::default()).unwrap(), Regions::default());
    regions.serve(0, &pool, || Ok(Arc::new(device.clone()))).unwrap();
    test(Rig { device: &device, pool: &pool, regions: &regions });
    assert_eq!(device.violations(), [""; 0]);
}

impl Rig<'_> {
    /// A block that starts with `name`.
    fn block(&self, name: &str, has_backup: bool, bytes: u64) -> Allocation {
        let _inside = self.regions.enter(name, has_backup).unwrap();
        let block = self.pool.allocate(bytes, Stream::LEGACY).unwrap();
        self.device.write(block.address(), name.as_bytes()).unwrap();
        block
    }

    fn holds(&self, block: &Allocation, name: &str) -> bool {
        let mut found = vec![0; name.len()];
        self.device.read(block.address(), &mut found).unwrap();
        found == name.as_bytes()
    }

    fn held_bytes(&self) -> u64 {
        self.device.counters().held_bytes
    }
}

fn complaint<T>(result: Result<T, Error>) -> String {
    let Err(Error::InvalidArgument(text)) = result else { panic!("it was not refused") };
    text
}

#[test]
fn memory_goes_and_comes_back_with_the_contents_that_were_backed_up() {
    with_rig(GIB, |rig| {
        let (weights, cache) = (rig.block("weights", true, 300 * MIB), rig.block("cache", false, 400 * MIB));
        rig.regions.sleep(&["cache"]).unwrap();
        assert_eq!((rig.held_bytes(), rig.regions.sleeping_bytes(0)), (300 * MIB, 400 * MIB));
        for _twice in 0..2 {
            rig.regions.sleep(&[]).unwrap();
            assert_eq!((rig.held_bytes(), rig.device.counters().host_bytes), (0, 300 * MIB));
        }
        // It stays in the cache, from where the wake must take it.
        rig.pool.free(rig.pool.allocate(900 * MIB, Stream::LEGACY).unwrap()).unwrap();
        for _twice in 0..2 {
            rig.regions.wake(&[]).unwrap();
            assert_eq!((rig.regions.sleeping_bytes(0), rig.device.counters().host_bytes), (0, 300 * MIB));
        }
        rig.regions.drop_spare_backups().unwrap();
        assert_eq!(rig.device.counters().host_bytes, 0);
        assert!(rig.holds(&weights, "weights") && !rig.holds(&cache, "cache"));
    });
}

#[test]
fn a_kept_backup_grows_with_its_region_and_gives_way_to_another() {
    with_rig(GIB, |rig| {
        rig.device.set_host_limit(300 * MIB);
        let mut blocks = Vec::new();
        for (name, mib, pinned_mib) in [("first", 100, 100), ("first", 150, 250), ("second", 200, 200)] {
            blocks.push((rig.block(name, true, mib * MIB), name));
            rig.regions.sleep(&[name]).and(rig.regions.wake(&[name])).unwrap();
            assert_eq!(rig.device.counters().host_bytes, pinned_mib * MIB);
        }
        assert!(blocks.iter().all(|(block, name)| rig.holds(block, name)));
    });
}

#[test]
fn a_wake_without_room_leaves_all_asleep_and_can_be_retried() {
    with_rig(GIB, |rig| {
        let blocks = ["first", "second"].map(|name| (rig.block(name, true, 300 * MIB), name));
        rig.regions.sleep(&[]).unwrap();
        let intruder = rig.pool.allocate(600 * MIB, Stream::LEGACY).unwrap();
        let held_bytes = rig.held_bytes();
        let Err(Error::OutOfMemory(figures)) = rig.regions.wake(&[]) else { panic!("there is no room") };
        assert_eq!((figures.request_bytes, figures.live_bytes), (600 * MIB, 600 * MIB));
        assert_eq!((rig.held_bytes(), rig.regions.sleeping_bytes(0)), (held_bytes, 600 * MIB));
        rig.pool.free(intruder).unwrap();
        rig.regions.wake(&[]).unwrap();
        assert!(blocks.iter().all(|(block, name)| rig.holds(block, name)));
    });
}

#[test]
fn what_is_freed_asleep_needs_no_room_to_wake() {
    with_rig(GIB, |rig| {
        let (gone, kept) = (rig.block("model", true, 800 * MIB), rig.block("model", true, 100 * MIB));
        rig.regions.sleep(&[]).unwrap();
        rig.pool.free(gone).unwrap();
        let _intruder = rig.pool.allocate(800 * MIB, Stream::LEGACY).unwrap();
        rig.regions.wake(&[]).unwrap();
        assert!(rig.holds(&kept, "model"));
    });
}

#[test]
fn idle_memory_is_neither_backed_up_nor_woken() {
    with_rig(GIB, |rig| {
        let (scratch, _kept) = (rig.block("model", true, 800 * MIB), rig.block("model", true, 100 * MIB));
        rig.pool.free(scratch).unwrap();
        rig.regions.sleep(&[]).unwrap();
        assert_eq!((rig.regions.sleeping_bytes(0), rig.device.counters().host_bytes), (100 * MIB, 100 * MIB));
    });
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    with_rig(GIB, |rig| {
        let (weights, buffers) = (rig.block("weights", true, 20 * MIB), rig.block("buffers", true, 20 * MIB));
        for call in [Regions::sleep, Regions::wake] {
            let text = complaint(call(rig.regions, &["weights", "wieghts"]));
            assert_eq!(text, r#"there is no region "wieghts"; the regions are ["weights", "buffers"]"#);
        }
        let inside = rig.regions.enter("buffers", false).unwrap();
        assert!(
            complaint(rig.regions.sleep(&[])).contains(r#""buffers" cannot sleep: a thread is still inside"#)
        );
        drop(inside);

        let registered = buffers.address()..buffers.address() + 512;
        rig.pool.pin(registered.clone()).unwrap();
        assert!(
            complaint(rig.regions.sleep(&[])).contains(r#""buffers" cannot sleep: part of it is pinned"#)
        );
        rig.pool.unpin(registered).unwrap();

        rig.device.set_host_limit(30 * MIB);
        assert_eq!(rig.regions.sleep(&[]), Err(Error::HostOutOfMemory(20 * MIB)));
        assert_eq!((rig.held_bytes(), rig.device.counters().host_bytes), (40 * MIB, 0));
        assert!(rig.holds(&weights, "weights"));

        rig.regions.sleep(&["buffers"]).unwrap();
        assert!(complaint(rig.regions.enter("buffers", false)).contains("is asleep"));
        assert!(complaint(rig.regions.leave()).contains("in no region"));
    });
}

#[test]
fn a_region_is_one_threads_and_the_innermost_counts() {
    with_rig(GIB, |rig| {
        let allocate = |mib| drop(rig.pool.allocate(mib * MIB, Stream::LEGACY).unwrap());
        let outer = rig.regions.enter("outer", false).unwrap();
        let _inner = rig.block("inner", false, 20 * MIB);
        allocate(40);
        std::thread::scope(|scope| _ = scope.spawn(|| allocate(80)));
        drop(outer);
        allocate(160);
        rig.regions.sleep(&["outer"]).unwrap();
        assert_eq!(rig.regions.sleeping_bytes(0), 40 * MIB);
    });
}

#[test]
fn a_capture_keeps_its_blocks_even_if_a_region_is_entered_during_it() {
    for is_announced in [true, false] {
        with_rig(GIB, |rig| {
            let stream = rig.device.create_stream();
            rig.pool.check_stream(stream).unwrap();
            if is_announced {
                rig.pool.begin_pool(PoolId(0, 1), PoolScope::Capture(stream)).unwrap();
            }
            rig.device.begin_capture(stream);
            let inside = rig.regions.enter("engine", false).unwrap();
            let scratch = rig.pool.allocate(30 * MIB, stream).unwrap();
            let address = scratch.address();
            rig.pool.free(scratch).unwrap();
            drop(inside);
            rig.device.end_capture(stream);
            if is_announced {
                rig.pool.end_pool(PoolId(0, 1)).unwrap();
            }
            rig.pool.empty_cache().unwrap();
            rig.device.write(address, b"a replay").unwrap();
        });
    }
}

#[test]
fn peers_reach_a_region_before_and_after_a_sleep_that_waits_for_them() {
    for is_enabled_first in [true, false] {
        with_rig(GIB, |rig| {
            if is_enabled_first {
                rig.pool.enable_peer_access(1).unwrap();
            }
            let (block, peer) = (rig.block("shard", true, 20 * MIB), rig.device.sibling(1));
            if !is_enabled_first {
                rig.pool.enable_peer_access(1).unwrap();
            }
            rig.device.acquire(block.address(), 20 * MIB, Stream::LEGACY);
            peer.use_buffer(block.address(), peer.create_stream());
            rig.device.retire(block.address());
            rig.regions.sleep(&[]).unwrap();
            rig.regions.wake(&[]).unwrap();
            let mut found = [0; 5];
            peer.read(block.address(), &mut found).unwrap();
            assert_eq!(&found, b"shard");
        });
    }
}

#[test]
fn a_sleep_and_wake_of_16_gib_take_few_calls_whatever_the_sizes() {
    for block_bytes in [MIB, 5 * MIB, 33 * MIB, 112 * MIB, 4 * GIB] {
        with_rig(24 * GIB, |rig| {
            let count = (16 * GIB).div_ceil(block_bytes);
            let inside = rig.regions.enter("model", true).unwrap();
            (0..count).for_each(|_| drop(rig.pool.allocate(block_bytes, Stream::LEGACY).unwrap()));
            drop(inside);
            let before = rig.device.counters();
            assert!(before.held_bytes <= rig.pool.stats().reserved_bytes.all.current + 128 * MIB);
            rig.regions.sleep(&[]).unwrap();
            assert_eq!(rig.held_bytes(), 0);
            rig.regions.wake(&[]).unwrap();
            let after = rig.device.counters();
            let calls = after.all_calls() - before.all_calls() - after.calls(Call::Copy);
            println!("{count} blocks: {calls} calls, and {} copies", after.calls(Call::Copy));
            assert!(calls <= 1500 && after.held_bytes == before.held_bytes);
        });
    }
}

#[test]
fn a_region_covers_devices_that_are_first_used_inside_it() {
    standin::run(&[("STANDIN_DEVICES", "2")], || {
        let inside = cudapool::region("model", true).unwrap();
        let streams = [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap().default_stream());
        let shards = streams.each_ref().map(|stream| stream.pooled().clone_htod(&[1_u32, 2, 3]).unwrap());
        drop(inside);
        // SAFETY: the shards have a backup, and are left alone until they have woken.
        unsafe { cudapool::sleep(&[]) }.unwrap();
        assert_eq!(
            ([0, 1, 2].map(cudapool::sleeping_bytes), standin::counters().held),
            ([2 * MIB, 2 * MIB, 0], 0)
        );
        cudapool::wake(&["model"]).unwrap();
        for (stream, shard) in streams.iter().zip(&shards) {
            assert_eq!(stream.clone_dtoh(shard).unwrap(), [1, 2, 3]);
        }
    });
}

#[test]
fn a_region_covers_a_device_that_another_thread_used_first() {
    standin::run(&[("STANDIN_DEVICES", "2"), ("CUDAPOOL_ALLOC_CONF", "spill_mb:64")], || {
        let allocate = |bytes| cudapool::global(1).unwrap().allocate(bytes, Stream::LEGACY).unwrap();
        let inside = cudapool::region("model", false).unwrap();
        let _outside = std::thread::spawn(move || allocate(40 * MIB)).join().unwrap();
        let _weights = allocate(100 * MIB);
        drop(inside);
        let _after = allocate(60 * MIB);
        // SAFETY: no work uses the block.
        unsafe { cudapool::sleep(&[]) }.unwrap();
        assert_eq!(cudapool::sleeping_bytes(1), 100 * MIB);
    });
}

#[test]
fn a_device_without_pages_has_no_regions_and_goes_on_working() {
    standin::run(&[("STANDIN_VMM", "0")], || {
        let pool = cudapool::global(0).unwrap();
        let error = cudapool::region("model", false).unwrap_err();
        assert!(error.to_string().contains("without virtual memory management"), "{error}");
        pool.free(pool.allocate(MIB, Stream::LEGACY).unwrap()).unwrap();
    });
}
