//! The driver's default pool, whose place ours takes. What a program tells that pool or asks of it counts for ours.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cudarc::driver::sys::CUmemPool_attribute::*;
use cudarc::driver::sys::{CUmemAccess_flags, CUmemoryPool};

use crate::allocators::error::Result;
use crate::allocators::interface::FrameworkAllocator;
use crate::device::cuda::location;
use crate::device::{CudaDevice, DeviceResult, driver};
use crate::front_ends::global::{self, global};
use crate::front_ends::{contexts, idle, room};
use crate::support::process::has_framework;

/// The driver's pool gives its cache back at each wait. Ours keeps it through the waits of a loop, but not a pause.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

/// A bit for each device that has been looked at, and for each of those that is left to the driver.
static KNOWN: AtomicU64 = AtomicU64::new(0);
static LEFT_ALONE: AtomicU64 = AtomicU64::new(0);

/// Whether ours serves a device's `cuMemAllocAsync`.
#[inline]
pub fn is_replaced(device: usize) -> Result<bool> {
    if KNOWN.load(Ordering::Acquire) & 1 << device == 0 {
        look_at(device)?;
    }
    Ok(LEFT_ALONE.load(Ordering::Relaxed) & 1 << device == 0)
}

/// After the program has chosen a pool, or let peers into one.
pub fn look_again() -> Result<Option<()>> {
    let known = KNOWN.load(Ordering::Acquire);
    global::devices().filter(|device| known & 1 << device != 0).try_for_each(look_at).map(Some)
}

/// A pool of the program's own may be for export or have a limit, and one that peers can reach promises more than
/// plain segments can. So the driver serves both.
#[cold]
fn look_at(device: usize) -> Result<()> {
    let (allocator, mut current) = (global(device)?, null_mut());
    // The driver's device handles are the ordinals. A device without pools has no `cuMemAllocAsync` either.
    let mut is_ours =
        driver!(cuDeviceGetMemPool(&mut current, device as i32)).is_ok() && current == default_pool(device)?;
    for peer in (0..CudaDevice::count()?).filter(|&peer| peer != device && !current.is_null()) {
        let (mut access, pool) = (CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE, default_pool(device)?);
        _ = driver!(cuMemPoolGetAccess(&mut access, pool, &mut location(peer as i32)));
        if access != CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE {
            is_ours = false;
            // Access covers the buffers that are live, too.
            allocator.enable_peer_access(peer)?;
        }
    }
    if is_ours {
        LEFT_ALONE.fetch_and(!(1 << device), Ordering::Relaxed);
    } else {
        LEFT_ALONE.fetch_or(1 << device, Ordering::Relaxed);
    }
    let is_first = KNOWN.fetch_or(1 << device, Ordering::Release) & 1 << device == 0;
    // A framework that shares the pool relies on its cache to hold its place.
    if is_first && global::config()?.idle_release.is_none() && !has_framework() {
        idle::release_when_idle(device, IDLE_PERIOD, move || release_threshold_bytes(device));
    }
    Ok(())
}

/// Asked each time, since the program may set it through the runtime.
fn release_threshold_bytes(device: usize) -> u64 {
    let mut bytes = 0_u64;
    let (attribute, out) = (CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut bytes).cast());
    let ask = || driver!(cuMemPoolGetAttribute(default_pool(device)?, attribute, out));
    // With no answer it has its default.
    _ = contexts::of_device(device).and_then(|primary| primary.device.in_relaxed_context(ask));
    bytes
}

/// After `cuMemPoolTrimTo`.
pub fn trim(pool: CUmemoryPool, kept_bytes: u64) -> Result<Option<()>> {
    let Some(allocator) = ours_for(pool)? else { return Ok(None) };
    let stats = allocator.stats();
    let has_excess = stats.reserved_bytes.all.current > kept_bytes && room::idle_bytes(&stats) > 0;
    has_excess.then(|| allocator.shrink_to(kept_bytes)).transpose()
}

/// What to add to the driver's answer to `cuMemPoolGetAttribute`.
pub fn our_share(pool: CUmemoryPool, attribute: u32) -> Result<Option<u64>> {
    Ok(ours_for(pool)?.and_then(|allocator| {
        let stats = allocator.stats();
        let (reserved, used) = (stats.reserved_bytes.all, stats.allocated_bytes.all);
        let figures = [
            (CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, reserved.current),
            (CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, reserved.peak),
            (CU_MEMPOOL_ATTR_USED_MEM_CURRENT, used.current),
            (CU_MEMPOOL_ATTR_USED_MEM_HIGH, used.peak),
        ];
        figures.into_iter().find(|&(name, _)| name as u32 == attribute).map(|(_, bytes)| bytes)
    }))
}

/// After `cuMemPoolSetAttribute`. Setting a high-water mark resets it.
pub fn note_attribute(pool: CUmemoryPool, attribute: u32) -> Result<Option<()>> {
    let is_mark = [CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, CU_MEMPOOL_ATTR_USED_MEM_HIGH]
        .map(|it| it as u32)
        .contains(&attribute);
    let Some(device) = device_of(pool)?.filter(|_| is_mark) else { return Ok(None) };
    #[cfg(target_os = "linux")]
    crate::front_ends::channel::job::note_peaks(device);
    global(device)?.reset_peaks();
    Ok(Some(()))
}

fn ours_for(pool: CUmemoryPool) -> Result<Option<&'static dyn FrameworkAllocator>> {
    device_of(pool)?.map(global).transpose()
}

/// Only where the interposer has allocated: PyTorch's or the buffers' memory is no part of the driver's pool.
fn device_of(pool: CUmemoryPool) -> Result<Option<usize>> {
    for device in global::devices().filter(|device| KNOWN.load(Ordering::Acquire) & 1 << device != 0) {
        if default_pool(device)? == pool {
            return Ok(Some(device));
        }
    }
    Ok(None)
}

fn default_pool(device: usize) -> DeviceResult<CUmemoryPool> {
    let mut pool = null_mut();
    driver!(cuDeviceGetDefaultMemPool(&mut pool, device as i32))?;
    Ok(pool)
}
