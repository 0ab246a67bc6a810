//! PyTorch's graph captures, and keeping PyTorch's own memory out of the regions.
//!
//! A cuBLAS workspace is allocated by whichever work comes first, and then serves all. Outside a capture it goes to the
//! general pool. Inside one it must live as long as the graph, so a pool that sleeps has a twin that does not.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudapool::front_ends::{global, regions};
use cudapool::{Error, PoolId, PoolMemory, PoolScope, Result, Stream};

use super::cudapool_internal_object;
use super::pools::runtime_handle;
use crate::boundary::{self, allocator, status};
use crate::public::{CUstream_st, cudapool_pool_id, cudapool_status};

/// How many twins have a scope open.
static OPEN_TWINS: AtomicUsize = AtomicUsize::new(0);
thread_local!(static IS_FOR_PYTORCH: Cell<bool> = const { Cell::new(false) });

/// PyTorch counts its pools from 1, and the library's own begin with all bits set.
fn twin_of(pool: PoolId) -> PoolId {
    PoolId(pool.0 | 1 << 62, pool.1)
}

/// Whether an allocation might now come to lie in a region.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_may_sleep() -> bool {
    regions::are_visited() || OPEN_TWINS.load(Ordering::Relaxed) > 0
}

/// Runs `call`, whose allocations and new graph pools are PyTorch's own, and so stay out of every region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_keep_awake(
    call: unsafe extern "C" fn(data: *mut c_void),
    data: *mut c_void,
) {
    let before = IS_FOR_PYTORCH.replace(true);
    // SAFETY: the function came with this data.
    regions::outside(|| unsafe { call(data) });
    IS_FOR_PYTORCH.set(before);
}

/// Until cudapool_internal_pool_end, serves from a private pool the allocations whose stream `accepts`. That counts
/// as a graph capture. A new pool is as from cudapool_internal_pool_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_pool_begin_filter(
    device: c_int,
    id: cudapool_pool_id,
    may_export: bool,
    filter: cudapool_internal_object,
    accepts: unsafe extern "C" fn(data: *mut c_void, stream: *mut CUstream_st) -> bool,
) -> cudapool_status {
    let accepts = Arc::new(move |stream: Stream| {
        // Borrowed whole, so that the closure owns the object and not just a copy of its pointer.
        let filter = &filter;
        // SAFETY: the function came with this object, which is alive.
        unsafe { accepts(filter.data, runtime_handle(stream)) }
    });
    let (pool, memory, twin_accepts) =
        (PoolId::from(id), PoolMemory::under_pytorch(may_export), accepts.clone());
    status(|| {
        let scope = PoolScope::Filter(Box::new(move |stream| accepts(stream)));
        if !regions::begin_capture(device as usize, pool, memory.clone(), scope)? {
            return Ok(());
        }
        // The twin keeps one user for as long as its pool has any.
        let (allocator, twin) = (allocator(device)?, twin_of(pool));
        if allocator.pool_users(twin) == 0 {
            allocator.retain_pool(twin, memory)?;
        }
        let scope = PoolScope::Filter(Box::new(move |stream| IS_FOR_PYTORCH.get() && twin_accepts(stream)));
        allocator.begin_pool(twin, scope)?;
        OPEN_TWINS.fetch_add(1, Ordering::Relaxed);
        allocator.release_pool(twin)
    })
}

/// Keeps the capture that `stream` may be in safe after its scope has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_follow_capture(
    device: c_int,
    stream: *mut CUstream_st,
) -> cudapool_status {
    let stream = boundary::stream(stream);
    status(|| allocator(device).and_then(|_| global::follow_capture(device as usize, stream)))
}

/// cudapool_pool_end, for a scope that may be cudapool_internal_pool_begin_filter's.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_pool_end(device: c_int, id: cudapool_pool_id) -> cudapool_status {
    status(|| allocator(device)?.end_pool(id.into()).and_then(|()| end_twin(device, id.into())))
}

fn end_twin(device: c_int, pool: PoolId) -> Result<()> {
    match allocator(device)?.end_pool(twin_of(pool)) {
        Err(Error::UnknownPool(_)) => Ok(()),
        ended => ended.map(|()| _ = OPEN_TWINS.fetch_sub(1, Ordering::Relaxed)),
    }
}

/// cudapool_pool_release, likewise.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_pool_release(device: c_int, id: cudapool_pool_id) -> cudapool_status {
    status(|| {
        let (allocator, pool) = (allocator(device)?, PoolId::from(id));
        allocator.release_pool(pool)?;
        if allocator.pool_users(pool) == 0 && allocator.pool_users(twin_of(pool)) > 0 {
            end_twin(device, pool).and(allocator.release_pool(twin_of(pool)))?;
        }
        Ok(())
    })
}
