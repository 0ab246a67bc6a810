//! Private pools.

use std::ffi::c_int;

use cudapool::front_ends::regions;
use cudapool::{PoolMemory, PoolScope};

use super::{CUstream_st, cudapool_pool_id, cudapool_status};
use crate::boundary::{self, allocator, status};

/// Creates a private pool, or adds a user to it. While it has a user, its memory is never moved, shared with
/// other pools or given back. A new pool with `exportable` takes its memory from cuMemAlloc, for legacy IPC.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_pool_retain(
    device: c_int,
    id: cudapool_pool_id,
    exportable: bool,
) -> cudapool_status {
    let memory = if exportable { PoolMemory::Segments } else { PoolMemory::Default };
    status(|| allocator(device)?.retain_pool(id.into(), memory))
}

/// Until cudapool_pool_end, serves from a private pool the allocations on `stream` and on any stream that joins
/// its graph capture. This adds a user to the pool, creating it if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_pool_begin_capture(
    device: c_int,
    id: cudapool_pool_id,
    stream: *mut CUstream_st,
) -> cudapool_status {
    status(|| {
        regions::begin_capture(
            device as usize,
            id.into(),
            PoolMemory::Default,
            PoolScope::Capture(boundary::stream(stream)),
        )
        .map(drop)
    })
}

/// The same, for the allocations of the calling thread.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_pool_begin_thread(device: c_int, id: cudapool_pool_id) -> cudapool_status {
    status(|| allocator(device)?.begin_pool(id.into(), PoolScope::CurrentThread))
}

/// Ends the calling thread's newest begin of a private pool or, if it has none, the pool's newest. The user that it
/// added stays.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_pool_end(device: c_int, id: cudapool_pool_id) -> cudapool_status {
    status(|| allocator(device)?.end_pool(id.into()))
}

/// Removes a user, for instance when a graph is destroyed. With none left, idle memory can go back to the driver.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_pool_release(device: c_int, id: cudapool_pool_id) -> cudapool_status {
    status(|| allocator(device)?.release_pool(id.into()))
}
