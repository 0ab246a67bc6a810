//! The process-wide pool of pinned host memory. One serves all devices.

use std::collections::BTreeSet;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::allocators::error::{Error, Result};
use crate::device::{CudaDevice, Stream};
use crate::front_ends::global;
use crate::front_ends::service::{check_in_service, watch_for_forks};
use crate::tools::host::HostPool;

static POOL: OnceCell<HostPool> = OnceCell::new();
/// For a pool that is made later.
static TRUSTED: Mutex<BTreeSet<Stream>> = Mutex::new(BTreeSet::new());

/// The pool. The first call makes it, with the context of `device` to pin through.
#[inline]
pub fn pool(device: usize) -> Result<&'static HostPool> {
    check_in_service()?;
    POOL.get_or_try_init(|| {
        watch_for_forks();
        let pool = HostPool::guarded(
            Arc::new(CudaDevice::open(device)?),
            Box::new(|work| outside_captures(0, work)),
        );
        TRUSTED.lock().iter().for_each(|&stream| pool.set_trusted(stream, true));
        Ok(pool)
    })
}

/// Runs `work` unless the allocator of a device from `first` on knows of a capture.
fn outside_captures(first: usize, work: &mut dyn FnMut()) {
    match global::devices().find(|&device| device >= first).map(|device| (device, global::global(device))) {
        None => work(),
        Some((device, Ok(allocator))) => {
            allocator.outside_captures(&mut || outside_captures(device + 1, work))
        }
        Some((_, Err(_))) => {}
    }
}

/// Passes on a stream owner's promise, or its withdrawal.
pub fn set_trusted(stream: Stream, is_trusted: bool) -> Result<()> {
    check_in_service()?;
    let mut trusted = TRUSTED.lock();
    if is_trusted {
        trusted.insert(stream)
    } else {
        trusted.remove(&stream)
    };
    POOL.get().inspect(|pool| pool.set_trusted(stream, is_trusted));
    Ok(())
}

/// Passes on a stream's end.
pub fn retire_stream(stream: Stream) -> Result<()> {
    existing()?.inspect(|pool| pool.retire_stream(stream));
    set_trusted(stream, false)
}

/// The pool, if it was used. This never creates a CUDA context.
#[inline]
pub fn existing() -> Result<Option<&'static HostPool>> {
    check_in_service().map(|()| POOL.get())
}

/// The pool that a block at `address` would have come from.
#[inline]
pub fn owner(address: u64) -> Result<&'static HostPool> {
    existing()?.ok_or(Error::UnknownAddress(address))
}

/// Gives the idle memory of the pool behind [`PinnedBuffer`](crate::PinnedBuffer) back, waiting for copies if need be.
/// The backups of [regions](crate::region) that are awake go too.
///
/// # Errors
/// If the driver fails.
pub fn empty_pinned_cache() -> Result<()> {
    existing()?.map_or(Ok(()), HostPool::empty_cache).and(super::regions::drop_spare_backups())
}
