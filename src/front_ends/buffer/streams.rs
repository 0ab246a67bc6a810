//! Keeps cudarc's streams alive for as long as the pool may record events on them.
//!
//! cudarc destroys a stream with its last `Arc` and tells nobody. So one `Arc` is kept here, and once it is the
//! only one, the pool is told first.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use once_cell::sync::Lazy;
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::allocators::error::Result;
use crate::device::Stream;
use crate::front_ends::global;

/// Several wrappers may borrow one stream.
static KEPT: Lazy<RwLock<FxHashMap<Stream, Vec<Arc<CudaStream>>>>> = Lazy::new(RwLock::default);

/// The stream's handle, which stays valid until the pool has been told otherwise.
pub fn keep(stream: &Arc<CudaStream>) -> Stream {
    let handle = Stream::from_handle(stream.cu_stream() as usize);
    let is_kept = |wrappers: &Vec<_>| wrappers.iter().any(|wrapper| Arc::ptr_eq(wrapper, stream));
    let is_built_in = handle == Stream::LEGACY || handle == Stream::PER_THREAD;
    if !is_built_in && !KEPT.read().get(&handle).is_some_and(is_kept) {
        let mut kept = KEPT.write();
        let wrappers = kept.entry(handle).or_default();
        if !is_kept(wrappers) {
            wrappers.push(stream.clone());
        }
        // A stream that cannot be retired stays here, which is safe.
        _ = sweep(&mut kept);
    }
    handle
}

/// Destroys the streams that only cudapool still holds, after telling the pool.
///
/// This also happens whenever a new stream is first used, so most programs never call it. Call it before the
/// owner of a stream from `CudaContext::wrap_borrowed_stream` destroys that stream, once the wrapper and its
/// buffers have been dropped.
///
/// # Errors
/// If the pool could not be told of one. That stream is kept.
pub fn release_dropped_streams() -> Result<()> {
    global::existing(0)?;
    sweep(&mut KEPT.write())
}

fn sweep(kept: &mut FxHashMap<Stream, Vec<Arc<CudaStream>>>) -> Result<()> {
    let mut outcome = Ok(());
    kept.retain(|&handle, wrappers| {
        // Unlike a look at the count, `get_mut` also rules out a `Weak` that is being upgraded.
        let mut unique = wrappers.iter_mut().map(|wrapper| Arc::get_mut(wrapper).is_some());
        if !unique.all(|is_unique| is_unique) {
            // A borrowed stream that is wrapped afresh for each use must not pile up wrappers. The first
            // may be the owner, so it stays.
            let mut is_first = true;
            wrappers.retain_mut(|wrapper| std::mem::take(&mut is_first) || Arc::get_mut(wrapper).is_none());
            return true;
        }
        let allocator = global::existing(wrappers[0].context().ordinal());
        let retired = allocator.and_then(|found| found.map_or(Ok(()), |pool| pool.retire_stream(handle)));
        retired.map_err(|error| outcome = Err(error)).is_err()
    });
    outcome
}
