//! The regions of the process-wide allocators.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{FrameworkAllocator, PoolId, PoolMemory, PoolScope};
use crate::device::CudaDevice;
use crate::front_ends::awake;
use crate::front_ends::global::{self, global};
use crate::front_ends::service::{check_in_service, watch_for_forks};
use crate::support::thread::{on_behalf_of, scope_owner, this_thread};
use crate::tools::regions::{Export, RegionGuard, RegionMemory, Regions};

/// Unset until the first region, so that a program without any pays nothing.
static REGIONS: OnceCell<Regions<'static>> = OnceCell::new();
/// The pools of graphs that sleep with a region, by device.
static GRAPH_POOLS: Mutex<BTreeMap<(usize, PoolId), Arc<RegionMemory>>> = Mutex::new(BTreeMap::new());

/// Until the guard is dropped, puts the blocks that this thread takes from the [process-wide allocators](crate::global())
/// in a region, which can [`sleep`] and [`wake`]. With `backup`, now or at any other entry, its contents survive that.
///
/// Regions nest, and the innermost one counts.
///
/// # Errors
/// If the region is asleep, or a device has no virtual memory management.
pub fn region(name: &str, backup: bool) -> Result<RegionGuard<'static>> {
    let regions = regions()?;
    global::follow_devices(serve)?;
    regions.enter(name, backup)
}

/// Waits for the devices' work, then gives the physical memory of the named regions back; with no names, of all.
/// Their blocks keep their addresses, and may be freed. A region that is asleep stays so.
///
/// # Safety
/// No work may use a region's blocks until it has woken. Unless it has a backup, they are then uninitialised.
///
/// # Errors
/// If a name is unknown, a thread is inside one of the regions, a graph is being captured, part of one is [pinned](FrameworkAllocator::pin), or the
/// host has no room for a backup; or if NCCL is loaded and `NCCL_GRAPH_REGISTER` is not 0. None of them sleeps then.
pub unsafe fn sleep(names: &[&str]) -> Result<()> {
    check_nccl_registers_no_graphs()?;
    regions()?.sleep(names).map(|()| awake::recount_all())
}

/// Puts memory behind the named regions again; with no names, behind all. A region that is awake stays so.
///
/// # Errors
/// [`Error::OutOfMemory`] if there is no room even with the cache given back. They all
/// stay asleep then, with their backups, and a later call may succeed.
pub fn wake(names: &[&str]) -> Result<()> {
    regions()?.wake(names).map(|()| awake::recount_all()).map_err(super::with_neighbours)
}

/// The memory that the sleeping regions of a device have given back. Its [`Stats`](crate::Stats) still count it.
pub fn sleeping_bytes(device: usize) -> u64 {
    REGIONS.get().filter(|_| check_in_service().is_ok()).map_or(0, |regions| regions.sleeping_bytes(device))
}

/// Whether `address` is a region's. Its segment then lies in pages that may go away, though the pool takes it for plain.
pub fn holds(device: usize, address: u64) -> bool {
    REGIONS.get().is_some_and(|regions| regions.holds(device, address))
}

/// Whether `address` is a sleeping region's.
pub(super) fn sleeps_at(device: usize, address: u64) -> bool {
    REGIONS.get().is_some_and(|regions| regions.sleeps_at(device, address))
}

/// The pages behind a live block, if it is a region's.
pub fn export(device: usize, addresses: Range<u64>) -> Result<Option<Export>> {
    REGIONS.get().map_or(Ok(None), |regions| regions.export(device, addresses))
}

/// Leaves the region that this thread entered last, and whose guard it forgot.
pub fn leave() -> Result<()> {
    regions()?.leave()
}

/// [`FrameworkAllocator::begin_pool`] for a graph capture. A pool that is new, on a thread inside a region, sleeps with it.
/// Returns whether the pool is such a one.
pub fn begin_capture(device: usize, id: PoolId, otherwise: PoolMemory, scope: PoolScope) -> Result<bool> {
    let allocator = global(device)?;
    let of_region = REGIONS.get().and_then(|regions| {
        let current = regions.current_memory(device).filter(|_| scope_owner() == this_thread());
        let is_new = allocator.pool_users(id) == 0;
        let mut pools = GRAPH_POOLS.lock();
        pools.retain(|&(device, id), _| global(device).is_ok_and(|it| it.pool_users(id) > 0));
        pools.extend(current.filter(|_| is_new).map(|memory| ((device, id), memory)));
        pools.get(&(device, id)).cloned()
    });
    if of_region.as_ref().is_some_and(|memory| memory.lock().is_asleep()) {
        let cause = "this graph's pool sleeps with a region: wake that first, or capture into another pool";
        return Err(Error::InvalidArgument(cause.into()));
    }
    let sleeps = of_region.is_some();
    allocator.retain_pool(id, of_region.map_or(otherwise, |memory| PoolMemory::Custom(memory)))?;
    allocator.begin_pool(id, scope).and(allocator.release_pool(id)).map(|()| sleeps)
}

/// Runs `call` as a thread would that is in no region, nor in any other scope of its own.
pub fn outside<T>(call: impl FnOnce() -> T) -> T {
    const NOBODY: u64 = 0;
    on_behalf_of(NOBODY, call)
}

/// Whether some thread is inside a region.
#[inline]
pub fn are_visited() -> bool {
    REGIONS.get().is_some_and(Regions::are_visited)
}

pub(super) fn drop_spare_backups() -> Result<()> {
    REGIONS.get().map_or(Ok(()), Regions::drop_spare_backups)
}

/// NCCL registers the buffers of captured collectives by itself, and would go on using the memory from before a sleep.
fn check_nccl_registers_no_graphs() -> Result<()> {
    #[cfg(unix)]
    if crate::support::process::is_loaded(c"libnccl.so.2")
        && std::env::var_os("NCCL_GRAPH_REGISTER").is_none_or(|value| value != "0")
    {
        let cause = "no region can sleep, since NCCL may have registered its memory for a graph and would hang \
                     after a wake: start the program with NCCL_GRAPH_REGISTER=0";
        return Err(Error::InvalidArgument(cause.into()));
    }
    Ok(())
}

fn regions() -> Result<&'static Regions<'static>> {
    check_in_service()?;
    watch_for_forks();
    Ok(REGIONS.get_or_init(Regions::default))
}

fn serve(device: usize, allocator: &'static dyn FrameworkAllocator) -> Result<()> {
    regions()?.serve(device, allocator, || Ok(Arc::new(CudaDevice::open(device)?)))
}
