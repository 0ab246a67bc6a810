//! What the `record`, `report_leaks` and `debug` settings do to the process-wide allocators.

use std::ops::Range;
use std::sync::Arc;

use delegate::delegate;
use once_cell::sync::OnceCell;

use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    Allocation, Allocator, FrameworkAllocator, HomeFree, MappedPage, Observable, Observer, PoolId,
    PoolMemory, PoolRules, PoolScope, Snapshot, Stats,
};
use crate::device::Stream;
use crate::device::kernels::Kernels;
use crate::front_ends::recordings::{self, Stacks};
use crate::front_ends::service::{DEVICES_MAX, in_service};
use crate::support::messages::say;
use crate::support::process::has_framework;
use crate::tools::debug::DebugAllocator;
use crate::tools::record::Recorder;

static DEVICES: [OnceCell<Diagnostics>; DEVICES_MAX] = [const { OnceCell::new() }; DEVICES_MAX];

pub(super) struct Diagnostics {
    pub recorder: Recorder<'static>,
    pub debug: Option<&'static DebugAllocator>,
    reports_leaks: bool,
}

/// What [`install`] made for a device.
pub(super) fn installed(device: usize) -> &'static Diagnostics {
    DEVICES[device].wait()
}

/// Makes an allocator a device's for good. With none of the settings on, it is returned unwrapped.
pub(crate) fn install(
    device: usize,
    plain: &'static Arc<dyn FrameworkAllocator>,
    config: &Config,
) -> Result<&'static dyn FrameworkAllocator> {
    let (debug, allocator): (_, &'static dyn FrameworkAllocator) = if config.debug {
        let debug = &*Box::leak(Box::new(DebugAllocator::new(plain.clone(), Kernels::cuda(device)?)?));
        (Some(debug), debug)
    } else {
        (None, &**plain)
    };
    let recorder = Recorder::new(allocator);
    // Under Python they would show only the interpreter.
    if !has_framework() {
        recorder.take_stacks();
    }
    if config.record || config.report_leaks {
        recorder.start(if config.record { config.record_max_entries as usize } else { 0 })?;
    }
    DEVICES[device].get_or_init(|| Diagnostics { recorder, debug, reports_leaks: config.report_leaks });
    if config.record || config.report_leaks || config.debug {
        static AT_EXIT: OnceCell<i32> = OnceCell::new();
        // SAFETY: the handler is a plain function. Handlers run newest first, so the driver is still up for it.
        AT_EXIT.get_or_init(|| unsafe { libc::atexit(at_exit) });
    }
    if !config.record {
        return Ok(allocator);
    }
    recordings::choose_files();
    Ok(Box::leak(Box::new(SnapshotOnFailure { inner: allocator })))
}

/// Nothing in a forked child or after a panic, where a lock may be held for ever.
fn devices_in_service() -> impl Iterator<Item = (usize, &'static Diagnostics)> {
    DEVICES
        .iter()
        .enumerate()
        .filter(|_| in_service())
        .filter_map(|(device, slot)| Some((device, slot.get()?)))
}

pub(super) fn recorders() -> impl Iterator<Item = &'static Recorder<'static>> {
    devices_in_service().map(|(_, device)| &device.recorder)
}

extern "C" fn at_exit() {
    for (device, diagnostics) in devices_in_service() {
        if let Some(Err(error)) = diagnostics.debug.map(DebugAllocator::check) {
            say(format_args!("device {device}: the last memory check failed: {error}"));
        }
        if diagnostics.reports_leaks {
            say(format_args!("device {device} at exit: {}", diagnostics.recorder.leaks()));
        }
    }
    recordings::write_last(Stacks::Omit);
}

/// Writes the snapshot before the caller hears of a failure, and so before it unwinds and frees the evidence.
struct SnapshotOnFailure {
    inner: &'static dyn FrameworkAllocator,
}

impl Allocator for SnapshotOnFailure {
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        self.inner.allocate(bytes, stream).inspect_err(|error| {
            if let Error::OutOfMemory(_) = error {
                recordings::write_failure(Stacks::Omit);
            }
        })
    }

    delegate! {
        to self.inner {
            fn free(&self, allocation: Allocation) -> Result<()>;
            fn record_stream(&self, address: u64, stream: Stream) -> Result<()>;
            fn empty_cache(&self) -> Result<()>;
            fn stats(&self) -> Stats;
            fn snapshot(&self) -> Snapshot;
        }
    }
}

impl Observable for SnapshotOnFailure {
    delegate! {
        to self.inner {
            fn add_observer(&self, observer: Arc<dyn Observer>) -> Result<()>;
            fn remove_observer(&self, observer: &Arc<dyn Observer>) -> Result<()>;
        }
    }
}

impl FrameworkAllocator for SnapshotOnFailure {
    delegate! {
        to self.inner {
            fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()>;
            fn free_from_callback(&self, allocation: Allocation) -> Result<()>;
            fn retire_stream(&self, stream: Stream) -> Result<()>;
            fn check_stream(&self, stream: Stream) -> Result<()>;
            fn reset_peaks(&self);
            fn reset_totals(&self);
            fn set_memory_fraction(&self, fraction: f64) -> Result<()>;
            fn retain_pool(&self, id: PoolId, memory: PoolMemory) -> Result<()>;
            fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()>;
            fn end_pool(&self, id: PoolId) -> Result<()>;
            fn release_pool(&self, id: PoolId) -> Result<()>;
            fn pool_users(&self, id: PoolId) -> usize;
            fn allocate_at(&self, address: u64, bytes: u64) -> Result<Allocation>;
            fn pin(&self, addresses: Range<u64>) -> Result<()>;
            fn unpin(&self, addresses: Range<u64>) -> Result<()>;
            fn enable_peer_access(&self, peer: usize) -> Result<()>;
            fn block_bytes(&self, address: u64) -> Option<u64>;
            fn segment_of(&self, address: u64) -> Option<Range<u64>>;
            fn reconfigure(&self, config: &Config) -> Result<()>;
            fn owns(&self, address: u64) -> bool;
            fn record_peer_stream(&self, address: u64, peer: usize, stream: Stream) -> Result<()>;
            fn change_pool_rules(&self, id: PoolId, change: &dyn Fn(&mut PoolRules)) -> Result<()>;
            fn empty_pool(&self, id: PoolId) -> Result<()>;
            fn pages_of(&self, addresses: Range<u64>) -> Vec<MappedPage>;
            fn trust_stream(&self, stream: Stream) -> Result<()>;
            fn shrink_to(&self, kept_bytes: u64) -> Result<()>;
            fn wait_for_device(&self) -> Result<bool>;
            fn outside_captures(&self, work: &mut dyn FnMut());
            fn free_ordered(&self, allocation: Allocation, stream: Stream) -> Result<()>;
            fn free_at_home(&self, free: HomeFree<'_>) -> bool;
            fn record_any_stream(&self, address: u64) -> Result<()>;
        }
    }
}
