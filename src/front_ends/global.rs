//! The process-wide allocators: one for each device, made on first use and never dropped, so that a free
//! still works while the process exits.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use once_cell::sync::OnceCell;

use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::Allocator;
use crate::allocators::pass_through::PassThrough;
use crate::allocators::pool::Pool;
use crate::front_ends::diagnostics::{self, Diagnostics};
pub(crate) use crate::front_ends::service::{DEVICES_MAX, Shutdown, check_in_service, shut_down};
use crate::front_ends::service::{in_service, watch_for_forks};
use crate::tools::debug::MemoryFault;
use crate::tools::record::Recorder;

static ALLOCATORS: [OnceCell<&dyn Allocator>; DEVICES_MAX] = [const { OnceCell::new() }; DEVICES_MAX];
/// Bit `i` is set before the allocator of device `i` hands out its first block.
static CREATED: AtomicU64 = AtomicU64::new(0);

/// The process-wide allocator of a device, shared with the C interface and with PyTorch.
///
/// The first call reads the settings from the environment; see [`Config::from_env`].
///
/// # Errors
/// If the settings are invalid, if there is no such device or no driver, and in a child that was forked after
/// the first call.
#[inline]
pub fn global(device: usize) -> Result<&'static dyn Allocator> {
    match ALLOCATORS.get(device).and_then(OnceCell::get) {
        Some(allocator) if in_service() => Ok(*allocator),
        _ => create_once(device),
    }
}

/// The recorder of a device's [process-wide allocator](global): scopes, leak reports and snapshots.
///
/// # Errors
/// Those of [`global`].
pub fn recorder(device: usize) -> Result<&'static Recorder<'static>> {
    Ok(&diagnostics_of(device)?.recorder)
}

/// Waits for a device, checks the guards and the poison of every block of its [process-wide allocator](global),
/// and returns the first 1,000 faults found since the last call. Each was also printed when it was found.
///
/// # Errors
/// If the `debug` setting is off, or the driver fails. It must not be called during a graph capture.
pub fn check_memory(device: usize) -> Result<Vec<MemoryFault>> {
    diagnostics_of(device)?
        .debug
        .ok_or(Error::Unsupported("memory checks without the setting debug:True"))?
        .check()
}

fn diagnostics_of(device: usize) -> Result<&'static Diagnostics> {
    global(device).map(|_| diagnostics::installed(device))
}

#[cold]
fn create_once(device: usize) -> Result<&'static dyn Allocator> {
    check_in_service()?;
    let slot = ALLOCATORS.get(device).ok_or_else(|| {
        Error::InvalidArgument(format!("device {} is not between 0 and {}", device as isize, DEVICES_MAX - 1))
    })?;
    watch_for_forks();
    let allocator = slot.get_or_try_init(|| {
        diagnostics::install(device, create(device)?, config()?)
            .inspect(|_| _ = CREATED.fetch_or(1 << device, Ordering::Release))
    })?;
    Ok(*allocator)
}

fn create(device: usize) -> Result<Box<dyn Allocator>> {
    let config = config()?.clone();
    Ok(if config.no_caching() {
        Box::new(PassThrough::cuda(device, config)?)
    } else {
        Box::new(Pool::cuda(device, config)?)
    })
}

/// The settings of all devices. They are read as late as possible, since scripts set variables after imports.
pub(crate) fn config() -> Result<&'static Config> {
    static CONFIG: OnceCell<Config> = OnceCell::new();
    CONFIG.get_or_try_init(Config::from_env)
}

/// The allocator of a device, if it was used. Unlike [`global`], this never creates a CUDA context.
pub(crate) fn existing(device: usize) -> Result<Option<&'static dyn Allocator>> {
    check_in_service()?;
    Ok(ALLOCATORS.get(device).and_then(OnceCell::get).copied())
}

/// The devices that were used, in order.
pub(crate) fn devices() -> impl Iterator<Item = usize> {
    let mut left = CREATED.load(Ordering::Acquire);
    std::iter::from_fn(move || {
        let device = (left != 0).then(|| left.trailing_zeros() as usize)?;
        left &= left - 1;
        Some(device)
    })
}

/// Calls `action` on the allocator of every device that was used, even after a failure, and returns the
/// first failure.
pub(crate) fn for_each(action: impl Fn(&dyn Allocator) -> Result<()>) -> Result<()> {
    devices().map(|device| action(global(device)?)).fold(Ok(()), Result::and)
}

/// The device and the allocator that a live block belongs to, for callers that have only its address. With one
/// device in use that is a guess, which the allocator's own answer to the address must confirm.
#[inline]
pub(crate) fn owner(address: u64) -> Result<(usize, &'static dyn Allocator)> {
    let created = CREATED.load(Ordering::Acquire);
    let device =
        if created.is_power_of_two() { created.trailing_zeros() as usize } else { search_owner(address)? };
    Ok((device, global(device)?))
}

// Trying a free on each device would not do: a busy pool queues it without looking at the address.
fn search_owner(address: u64) -> Result<usize> {
    thread_local! {
        static LAST_OWNER: Cell<usize> = const { Cell::new(0) };
    }
    // A thread mostly works on one device. Asking that one first keeps it off the other devices' locks.
    let last = LAST_OWNER.get();
    for device in devices().filter(|&d| d >= last).chain(devices().filter(|&d| d < last)) {
        if global(device)?.block_bytes(address).is_some() {
            LAST_OWNER.set(device);
            return Ok(device);
        }
    }
    Err(Error::UnknownAddress(address))
}
