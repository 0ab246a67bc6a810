//! Model checks of the paths that leave the lock: queued frees, and waits for the device.

use std::sync::Arc;

use shuttle::sync::Mutex;
use shuttle::thread::scope;

use crate::device::{Call, Resources, SimOptions};
use crate::support::sync::scheduled::{explore, on_driver_call};
use crate::support::units::MIB;
use crate::{
    Allocation, Allocator, Error, FrameworkAllocator, PassThrough, Pool, PoolId, PoolScope, SimDevice, Stream,
};

const SETTINGS: [&str; 5] = [
    "max_waste:0.03",
    "",
    "expandable_segments:False",
    "expandable_segments:False,garbage_collection_threshold:0.3",
    "check_streams:True",
];

struct Rig {
    device: SimDevice,
    allocator: Box<dyn FrameworkAllocator>,
}

impl Rig {
    /// A tight device on which nothing finishes unless it is waited for.
    fn device() -> SimDevice {
        SimDevice::with_options(SimOptions {
            capacity_bytes: 100 * MIB,
            lag_ticks: u64::MAX,
            recycle_addresses: true,
            free_waits: false,
            ..SimOptions::default()
        })
    }

    /// The settings are part of the schedule.
    fn pool() -> Self {
        use shuttle::rand::RngCore;
        let settings = SETTINGS[shuttle::rand::thread_rng().next_u32() as usize % SETTINGS.len()];
        let device = Self::device();
        Self { allocator: Box::new(Pool::simulated(&device, settings.parse().unwrap()).unwrap()), device }
    }

    fn pass_through() -> Self {
        let device = Self::device();
        Self { allocator: Box::new(PassThrough::simulated(&device, Default::default()).unwrap()), device }
    }

    /// `None` if other threads hold the memory.
    fn take(&self, mib: u64, stream: Stream) -> Option<Allocation> {
        let block = match self.allocator.allocate(mib * MIB, stream) {
            Err(Error::OutOfMemory(_)) => return None,
            outcome => outcome.unwrap(),
        };
        self.device.acquire(block.address(), mib * MIB, stream);
        Some(block)
    }

    fn used(&self, block: Allocation, stream: Stream) -> Allocation {
        self.device.use_buffer(block.address(), stream);
        self.device.retire(block.address());
        block
    }

    fn churn(&self, sizes_mib: &[u64]) {
        let stream = self.device.create_stream();
        for block in sizes_mib.iter().filter_map(|&mib| self.take(mib, stream)) {
            self.allocator.free_on(self.used(block, stream), stream).unwrap();
        }
    }

    fn finish(self) {
        self.allocator.empty_cache().unwrap();
        assert_eq!(self.allocator.stats().active_blocks.all.current, 0, "a free was lost");
        assert_eq!(self.device.counters().held_bytes, 0);
        drop(self.allocator);
        assert_eq!(self.device.violations(), [""; 0]);
        assert_eq!(self.device.resources(), Resources::default());
    }
}

fn race_with_emptying(rig: Rig, empty: fn(&dyn FrameworkAllocator) -> Result<(), Error>) {
    let block = rig.take(12, Stream::LEGACY).unwrap();
    scope(|threads| {
        threads.spawn(|| rig.churn(&[40, 1, 70]));
        threads.spawn(|| rig.churn(&[60, 30]));
        threads.spawn(|| rig.allocator.free_from_callback(rig.used(block, Stream::LEGACY)).unwrap());
        empty(&*rig.allocator).unwrap();
    });
    rig.finish();
}

#[test]
fn frees_during_an_unlocked_wait_do_not_count_as_finished() {
    explore(|| {
        let rig = Rig::pool();
        let blocks = [(); 3].map(|()| rig.take(20, Stream::LEGACY).unwrap());
        scope(|threads| {
            threads.spawn(|| rig.allocator.wait_for_device().unwrap());
            blocks.into_iter().for_each(|block| rig.allocator.free(rig.used(block, Stream::LEGACY)).unwrap());
        });
        rig.finish();
    });
}

#[test]
fn misses_and_frees_race_with_emptying() {
    explore(|| race_with_emptying(Rig::pool(), |pool| pool.empty_cache()));
}

#[test]
fn misses_and_frees_race_with_an_idle_release() {
    explore(|| race_with_emptying(Rig::pool(), |pool| pool.shrink_aside(0)));
}

#[test]
fn the_pass_through_survives_the_same_races() {
    explore(|| race_with_emptying(Rig::pass_through(), |pool| pool.empty_cache()));
}

#[test]
fn a_queued_free_keeps_its_stream_and_survives_the_streams_end() {
    explore(|| {
        let rig = Rig::pool();
        let block = rig.take(40, Stream::LEGACY).unwrap();
        scope(|threads| {
            threads.spawn(|| {
                let stream = rig.device.create_stream();
                rig.allocator.free_on(rig.used(block, stream), stream).unwrap();
                rig.allocator.retire_stream(stream).unwrap();
                rig.device.destroy_stream(stream);
            });
            threads.spawn(|| rig.churn(&[30, 70]));
            let again = rig.take(40, Stream::LEGACY);
            again.into_iter().for_each(|block| rig.allocator.free(rig.used(block, Stream::LEGACY)).unwrap());
        });
        rig.finish();
    });
}

#[test]
fn an_announced_capture_is_never_spoiled_by_another_threads_recovery() {
    explore(|| {
        let rig = Rig::pool();
        let (stream, id) = (rig.device.create_stream(), PoolId(0, 1));
        let warm_up = rig.take(30, stream).unwrap();
        rig.allocator.free(rig.used(warm_up, stream)).unwrap();
        scope(|threads| {
            threads.spawn(|| rig.churn(&[50, 90]));
            threads.spawn(|| rig.allocator.empty_cache().unwrap());
            rig.allocator.begin_pool(id, PoolScope::Capture(stream)).unwrap();
            rig.device.begin_capture(stream);
            rig.take(20, stream)
                .into_iter()
                .for_each(|block| rig.allocator.free(rig.used(block, stream)).unwrap());
            rig.device.end_capture(stream);
            rig.allocator.end_pool(id).unwrap();
        });
        rig.allocator.release_pool(id).unwrap();
        rig.finish();
    });
}

/// Runs `callback` on a block while the calls that pass `waits` cannot return until it has.
fn race_with_callback(waits: fn(Call) -> bool, callback: fn(&dyn FrameworkAllocator, Allocation)) {
    let rig = Rig::pool();
    let block = rig.take(30, Stream::LEGACY).unwrap();
    rig.churn(&[40]);
    let running = Arc::new(Mutex::new(()));
    let is_running = running.lock().unwrap();
    let awaited = Arc::clone(&running);
    let is_held_up = move |name: &str| Call::ALL.into_iter().any(|call| call.name() == name && waits(call));
    on_driver_call(move |name| drop(is_held_up(name).then(|| awaited.lock().unwrap())));
    scope(|threads| {
        threads.spawn(|| rig.churn(&[50, 90]));
        threads.spawn(|| rig.allocator.empty_cache().unwrap());
        callback(&*rig.allocator, rig.used(block, Stream::LEGACY));
        drop(is_running);
    });
    rig.finish();
}

#[test]
fn the_device_is_never_waited_for_under_the_lock() {
    explore(|| {
        let waits = |call| matches!(call, Call::Synchronize | Call::SynchronizeEvent | Call::Free);
        race_with_callback(waits, |pool, block| {
            pool.free(block).unwrap();
            pool.stats();
        });
    });
}

#[test]
fn a_callback_can_free_even_if_every_driver_call_waits_for_it() {
    explore(|| race_with_callback(|_| true, |pool, block| pool.free(block).unwrap()));
}

#[test]
fn warm_calls_never_wait_for_a_call_that_maps_or_unmaps() {
    explore(|| {
        let waits = |call| {
            matches!(call, Call::CreatePage | Call::Map | Call::GrantAccess | Call::Unmap | Call::ReleasePage)
        };
        race_with_callback(waits, |pool, block| {
            assert!(pool.owns(block.address()) && pool.block_bytes(block.address()).is_some());
            pool.free(block).unwrap();
            pool.snapshot();
        });
    });
}
