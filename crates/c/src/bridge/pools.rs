//! What PyTorch's private pools need: callbacks, and blocks at given addresses.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use cudapool::front_ends::global;
use cudapool::{Error, PoolMemory, SegmentSource, Stream};

use super::cudapool_internal_object;
use crate::boundary::{allocator, allocator_if_used, or_print, status};
use crate::public::{CUstream_st, cudapool_pool_id, cudapool_status};

/// Supplies whole segments. The functions get `object.data`, and must not call the library.
#[repr(C)]
pub struct cudapool_internal_source {
    pub object: cudapool_internal_object,
    /// Returns NULL if there is no room.
    pub allocate:
        unsafe extern "C" fn(data: *mut c_void, size: usize, stream: *mut CUstream_st) -> *mut c_void,
    pub release: unsafe extern "C" fn(data: *mut c_void, pointer: *mut c_void),
}

// SAFETY: the caller promises the same of its functions.
unsafe impl SegmentSource for cudapool_internal_source {
    fn allocate(&self, bytes: u64, stream: Stream) -> Option<u64> {
        // SAFETY: the function came with this object, which is alive.
        let pointer = unsafe { (self.allocate)(self.object.data, bytes as usize, runtime_handle(stream)) };
        (!pointer.is_null()).then_some(pointer as u64)
    }

    fn free(&self, address: u64, _bytes: u64) {
        // SAFETY: as above, and the address came from `allocate`.
        unsafe { (self.release)(self.object.data, address as *mut c_void) };
    }
}

/// PyTorch compares handles, and spells the legacy stream as null.
pub(super) fn runtime_handle(stream: Stream) -> *mut CUstream_st {
    stream.snapshot_id() as *mut CUstream_st
}

/// cudapool_pool_retain, for a pool whose memory comes from `source`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_pool_retain_custom(
    device: c_int,
    id: cudapool_pool_id,
    source: cudapool_internal_source,
) -> cudapool_status {
    cudapool::front_ends::note_foreign_source(id.into());
    status(|| allocator(device)?.retain_pool(id.into(), PoolMemory::Custom(Arc::new(source))))
}

/// cudapool_pool_retain by PyTorch's rule: plain segments, which vLLM, SGLang and NCCL can export or register, unless
/// the user has set expandable_segments:True. A pool of graphs that no rank `may_export` gets pages.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_pool_retain(
    device: c_int,
    id: cudapool_pool_id,
    may_export: bool,
) -> cudapool_status {
    status(|| allocator(device)?.retain_pool(id.into(), PoolMemory::under_pytorch(may_export)))
}

/// Makes each block of a private pool a whole segment.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_pool_set_no_split(
    device: c_int,
    id: cudapool_pool_id,
) -> cudapool_status {
    status(|| allocator(device)?.change_pool_rules(id.into(), &|rules| rules.no_split = true))
}

/// Says whether a private pool's idle blocks serve other requests that would otherwise fail.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_pool_set_use_on_oom(
    device: c_int,
    id: cudapool_pool_id,
    use_on_oom: bool,
) -> cudapool_status {
    status(|| allocator(device)?.change_pool_rules(id.into(), &|rules| rules.use_on_oom = use_on_oom))
}

/// Gives back the idle memory of one private pool, on whichever devices have it. A failure is printed.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_pool_empty(id: cudapool_pool_id) {
    or_print(|| {
        global::for_each(|allocator| match allocator.empty_pool(id.into()) {
            Err(Error::UnknownPool(_)) => Ok(()),
            result => result,
        })
    });
}

/// The number of users of a private pool.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_pool_users(
    device: c_int,
    id: cudapool_pool_id,
    users: &mut usize,
) -> cudapool_status {
    status(|| {
        *users = allocator_if_used(device)?.map_or(0, |allocator| allocator.pool_users(id.into()));
        Ok(())
    })
}

/// Takes the idle memory of a private pool at `pointer`.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_malloc_at(
    device: c_int,
    pointer: *mut c_void,
    size: usize,
) -> cudapool_status {
    status(|| allocator(device)?.allocate_at(pointer as u64, size as u64).map(drop))
}
