//! The process-wide allocators: one for each device, made on first use and never dropped, so that a free
//! still works while the process exits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::FrameworkAllocator;
use crate::allocators::pass_through::PassThrough;
use crate::allocators::pool::Pool;
use crate::device::Stream;
use crate::front_ends::diagnostics::{self, Diagnostics};
pub use crate::front_ends::service::{DEVICES_MAX, check_in_service};
use crate::front_ends::service::{in_service, watch_for_forks};
pub use crate::front_ends::setup::{ObserverMaker, Setup};
use crate::tools::debug::MemoryFault;
use crate::tools::record::Recorder;
use crate::tools::spill::Spill;

static ALLOCATORS: [OnceCell<&dyn FrameworkAllocator>; DEVICES_MAX] =
    [const { OnceCell::new() }; DEVICES_MAX];
/// The same, beneath their tools.
static PLAIN: [OnceCell<&dyn FrameworkAllocator>; DEVICES_MAX] = [const { OnceCell::new() }; DEVICES_MAX];
/// Held while an allocator is created, so that none misses a change.
static SETUP: Mutex<Setup> = Mutex::new(Setup::new());
/// Bit `i` is set before the allocator of device `i` hands out its first block.
static CREATED: AtomicU64 = AtomicU64::new(0);
/// See [`follow_devices`].
static FOLLOWER: OnceCell<Follower> = OnceCell::new();

type Follower = fn(usize, &'static dyn FrameworkAllocator) -> Result<()>;

/// The process-wide allocator of a device, shared with the C interface and with PyTorch.
///
/// The first call reads the settings from the environment ([`Config::from_env`]), unless [`configure`] gave some.
///
/// # Errors
/// If the settings are invalid, if there is no such device or no driver, and in a child that was forked after
/// the first call.
#[inline]
pub fn global(device: usize) -> Result<&'static dyn FrameworkAllocator> {
    match ALLOCATORS.get(device).and_then(OnceCell::get) {
        Some(allocator) if in_service() => Ok(*allocator),
        _ => first_use(device),
    }
}

/// Sets up the process-wide allocators of all devices from code. The environment's settings are then not read,
/// but `CUDAPOOL_NO_CACHING` still turns the cache off.
///
/// ```no_run
/// cudapool::configure(cudapool::Config::builder().memory_limit_mb(8192).build()?)?;
/// # Ok::<(), cudapool::Error>(())
/// ```
///
/// # Errors
/// [`Error::Config`] if an allocator is already in use with other settings. Nothing changes then.
pub fn configure(config: Config) -> Result<()> {
    check_in_service()?;
    let (config, mut setup) = (config.with_caching_as_in_env(), SETUP.lock());
    if devices().next().is_some() && setup.users_config()? != config {
        let cause = "configure must come before the first allocation, which has fixed other settings";
        return Err(Error::Config(cause.into()));
    }
    setup.choose(config);
    Ok(())
}

/// The recorder of a device's [process-wide allocator](crate::global()): scopes, leak reports and snapshots.
///
/// # Errors
/// Those of [`global`](crate::global()).
pub fn recorder(device: usize) -> Result<&'static Recorder<'static>> {
    Ok(&diagnostics_of(device)?.recorder)
}

/// Waits for a device, checks the guards and the poison of every block of its [process-wide allocator](crate::global()),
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
fn first_use(device: usize) -> Result<&'static dyn FrameworkAllocator> {
    check_in_service()?;
    let slot = ALLOCATORS.get(device).ok_or_else(|| {
        Error::InvalidArgument(format!("device {} is not between 0 and {}", device as isize, DEVICES_MAX - 1))
    })?;
    watch_for_forks();
    let mut setup = SETUP.lock();
    if let Some(allocator) = slot.get() {
        return Ok(*allocator);
    }
    let config = setup.fix()?;
    let plain: &Arc<dyn FrameworkAllocator> =
        Box::leak(Box::new(Arc::from(create(device, config.without_tools())?)));
    #[cfg(target_os = "linux")]
    super::channel::job::note_device(device, &**plain);
    plain.add_observer(super::awake::observer(device))?;
    let allocator = diagnostics::install(device, plain, &config)?;
    setup.observers_for(device).try_for_each(|observer| allocator.add_observer(observer))?;
    let followed = FOLLOWER.get().map_or(Ok(()), |follow| follow(device, allocator));
    PLAIN[device].get_or_init(|| &**plain);
    CREATED.fetch_or(1 << device, Ordering::Release);
    slot.get_or_init(|| allocator);
    if let Some(period) = config.idle_release.flatten() {
        super::idle::release_when_idle(device, period, || 0);
    }
    followed.map(|()| allocator)
}

/// For a thread of ours, which must not run the kernels of the guard bytes.
pub(super) fn beneath_tools(device: usize) -> Result<&'static dyn FrameworkAllocator> {
    global(device).map(|_| *PLAIN[device].wait())
}

/// For a capture whose allocations are left to the driver, or whose scope is about to end.
#[cold]
pub fn follow_capture(device: usize, stream: Stream) -> Result<()> {
    if existing(device)?.is_some() {
        beneath_tools(device)?.follow_capture(stream);
    }
    Ok(())
}

/// Shows `follower` each device's allocator: now, or before any thread gets a block from it. Regions are the only one.
pub(super) fn follow_devices(follower: Follower) -> Result<()> {
    let _setup = SETUP.lock();
    FOLLOWER.get_or_init(|| follower);
    devices().try_for_each(|device| follower(device, global(device)?))
}

fn create(device: usize, config: Config) -> Result<Box<dyn FrameworkAllocator>> {
    if config.no_caching() {
        with_spill(PassThrough::cuda(device, config.clone())?, device, &config)
    } else {
        with_spill(Pool::cuda(device, config.clone())?, device, &config)
    }
}

fn with_spill(
    plain: impl FrameworkAllocator + 'static,
    device: usize,
    config: &Config,
) -> Result<Box<dyn FrameworkAllocator>> {
    Ok(if config.spills() { Box::new(Spill::cuda(plain, device, config)?) } else { Box::new(plain) })
}

/// The settings of all devices, as they stand now.
pub fn config() -> Result<Config> {
    check_in_service()?;
    SETUP.lock().config()
}

/// Changes how the allocators are set up: those that exist, and those that are made later.
pub fn change_setup(change: impl FnOnce(&mut Setup) -> Result<()>) -> Result<()> {
    check_in_service()?;
    let mut setup = SETUP.lock();
    change(&mut setup)?;
    for_each(|allocator| allocator.reconfigure(&setup.config()?))
}

/// Gives each device's allocator an observer from `make`, now or when it is created.
pub fn observe_every_device(make: ObserverMaker) -> Result<()> {
    check_in_service()?;
    let mut setup = SETUP.lock();
    devices().try_for_each(|device| global(device)?.add_observer(make(device)))?;
    setup.add_observer_maker(make);
    Ok(())
}

/// The allocator of a device, if it was used. Unlike [`global`], this never creates a CUDA context.
pub fn existing(device: usize) -> Result<Option<&'static dyn FrameworkAllocator>> {
    check_in_service()?;
    Ok(ALLOCATORS.get(device).and_then(OnceCell::get).copied())
}

/// The devices that were used, in order.
pub fn devices() -> impl Iterator<Item = usize> {
    let mut left = CREATED.load(Ordering::Acquire);
    std::iter::from_fn(move || {
        let device = (left != 0).then(|| left.trailing_zeros() as usize)?;
        left &= left - 1;
        Some(device)
    })
}

/// Calls `action` on the allocator of every device that was used, even after a failure, and returns the
/// first failure.
pub fn for_each(action: impl Fn(&dyn FrameworkAllocator) -> Result<()>) -> Result<()> {
    devices().map(|device| action(global(device)?)).fold(Ok(()), Result::and)
}

/// The device and the allocator that a live block belongs to, for callers that have only its address. With one
/// device in use that is a guess, which the allocator's own answer to the address must confirm.
#[inline]
pub fn owner(address: u64) -> Result<(usize, &'static dyn FrameworkAllocator)> {
    let created = CREATED.load(Ordering::Acquire);
    let device =
        if created.is_power_of_two() { created.trailing_zeros() as usize } else { search_owner(address)? };
    Ok((device, global(device)?))
}

// Trying a free on each device would not do: a busy pool queues it without looking at the address.
fn search_owner(address: u64) -> Result<usize> {
    check_in_service()?;
    // A device whose allocator is still being published has no block yet.
    let owns = |&device: &usize| ALLOCATORS[device].get().is_some_and(|allocator| allocator.owns(address));
    devices().find(owns).ok_or(Error::UnknownAddress(address))
}
