//! Regions that sleep.

use std::ffi::{CStr, c_char};

use cudapool::front_ends::regions;
use cudapool::{Error, Result};

use super::types::cudapool_status;
use crate::boundary::{not_null, status};

/// Until cudapool_region_end, puts the blocks that this thread allocates, on any device, in the region `name`. So are
/// the private pools that it creates with cudapool_pool_begin_capture. With `backup`, now or at any other begin, the
/// region's contents survive a sleep. Regions nest, and one that is asleep cannot be entered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_region_begin(name: *const c_char, backup: bool) -> cudapool_status {
    // SAFETY: the caller gives a C string.
    status(|| regions::region(unsafe { text(name) }?, backup).map(std::mem::forget))
}

/// Ends this thread's newest cudapool_region_begin.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_region_end() -> cudapool_status {
    status(regions::leave)
}

/// Waits for the devices' work, then gives back the physical memory of `count` regions; with `count` 0, of all. Their
/// blocks keep their addresses and may be freed, but no work may use them until cudapool_wake.
///
/// None sleeps if a name is unknown, a thread is inside one, part of one is pinned with cudapool_pin, a graph is being
/// captured, the host has no room for a backup, or NCCL is loaded and NCCL_GRAPH_REGISTER is not 0. A backup stays
/// pinned for the next sleep, until cudapool_host_empty_cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_sleep(names: *const *const c_char, count: usize) -> cudapool_status {
    // SAFETY: the caller gives `count` C strings, and keeps off the blocks.
    status(|| unsafe { regions::sleep(&texts(names, count)?) })
}

/// Puts memory behind `count` regions again; with `count` 0, behind all. After CUDAPOOL_OUT_OF_MEMORY they are all
/// still asleep, with their backups, and a later call may succeed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_wake(names: *const *const c_char, count: usize) -> cudapool_status {
    // SAFETY: the caller gives `count` C strings.
    status(|| regions::wake(&unsafe { texts(names, count) }?))
}

/// # Safety
/// `name` is null, or a C string that outlives the result.
unsafe fn text<'a>(name: *const c_char) -> Result<&'a str> {
    not_null(name, "name")?;
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    name.to_str().map_err(|_| Error::InvalidArgument(format!("the region's name {name:?} is not UTF-8")))
}

/// # Safety
/// `names` is null, or holds `count` arguments for [`text`].
unsafe fn texts<'a>(names: *const *const c_char, count: usize) -> Result<Vec<&'a str>> {
    // SAFETY: the caller's promise.
    (0..count)
        .map(|index| not_null(names, "names").and_then(|()| unsafe { text(*names.add(index)) }))
        .collect()
}
