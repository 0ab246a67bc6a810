//! The one machine of this process, its settings, and who may call it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use crate::callbacks;
use crate::card::{CARD, visible_cards};
use crate::host_pages::HostPages;
use crate::machine::{Machine, SimOptions, Status, code};

const NOT_INITIALIZED: u32 = 3;
pub const NOT_PERMITTED: u32 = 800;
const VIOLATIONS_PRINTED: usize = 5;

pub static NANOS_IN_MEMORY_CALLS: AtomicU64 = AtomicU64::new(0);
pub static IS_SHUT_DOWN: AtomicBool = AtomicBool::new(false);
/// Calls made in a forked child or after the shutdown.
pub static REFUSED_CALLS: AtomicU64 = AtomicU64::new(0);
pub static HAS_RDMA: LazyLock<bool> = LazyLock::new(|| setting("STANDIN_RDMA", 0) != 0);
pub static HAS_HOST_PAGES: LazyLock<bool> = LazyLock::new(|| setting("STANDIN_HOST_PAGES", 1) != 0);
pub static HAS_EXPORT: LazyLock<bool> = LazyLock::new(|| setting("STANDIN_EXPORT", 0) != 0);
/// 1: the device claims fabric handles, as an H100 does. 2: it also has the IMEX channel that they need.
pub static FABRIC: LazyLock<u64> = LazyLock::new(|| setting("STANDIN_FABRIC", 0));
/// Pages created with `gpuDirectRDMACapable`.
pub static RDMA_PAGES: AtomicU64 = AtomicU64::new(0);
static IS_STARTED: AtomicBool = AtomicBool::new(false);
static IS_FORKED: AtomicBool = AtomicBool::new(false);

pub static OPTIONS: LazyLock<SimOptions> = LazyLock::new(|| SimOptions {
    capacity_bytes: CARD.capacity_bytes(),
    devices: visible_cards().len(),
    virtual_memory: setting("STANDIN_VMM", 1) != 0,
    lag_ticks: setting("STANDIN_LAG", 64),
    host_memory: setting("STANDIN_BACKED", 1) != 0,
    recycle_streams: setting("STANDIN_RECYCLE", 0) != 0,
    recycle_addresses: setting("STANDIN_RECYCLE", 0) != 0,
    free_waits: setting("STANDIN_FREE_WAITS", 1) != 0,
    context_events: true,
    address_space_bytes: Some(HostPages::SPACE_BYTES),
});

static MACHINE: LazyLock<Mutex<Machine<HostPages>>> = LazyLock::new(|| {
    extern "C" fn note_fork() {
        IS_FORKED.store(true, Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
    let pages = HostPages::new(OPTIONS.host_memory);
    let first_address = pages.base;
    let mut machine = Machine::new(OPTIONS.clone(), pages, first_address, 0x1000);
    machine.host.has_pages = *HAS_HOST_PAGES;
    machine.host.limit_bytes = setting("STANDIN_HOST_BYTES", u64::MAX);
    IS_STARTED.store(true, Relaxed);
    Mutex::new(machine)
});

/// Whether this process has a machine that it may use.
pub fn is_started() -> bool {
    IS_STARTED.load(Relaxed) && !IS_FORKED.load(Relaxed)
}

pub fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name}={text} is not a whole number"));
    std::env::var(name).map_or(default, parse)
}

/// Runs `act` on the machine, and prints the first few rules that get broken.
pub fn with<T>(act: impl FnOnce(&mut Machine<HostPages>) -> T) -> T {
    let mut machine = MACHINE.lock().unwrap();
    let known = machine.violations().len();
    let result = act(&mut machine);
    machine.violations().iter().take(VIOLATIONS_PRINTED).skip(known).for_each(|v| eprintln!("standin: {v}"));
    result
}

/// The same, with the time noted so that a benchmark can leave it out.
pub fn memory_call<T>(act: impl FnOnce(&mut Machine<HostPages>) -> T) -> T {
    let start = Instant::now();
    let result = with(|machine| crate::shared_card::taking_turns(machine, act));
    NANOS_IN_MEMORY_CALLS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    result
}

/// Every exported driver function starts here.
#[inline]
pub fn admit() -> Status {
    if IS_FORKED.load(Relaxed) || IS_SHUT_DOWN.load(Relaxed) {
        REFUSED_CALLS.fetch_add(1, Relaxed);
        return Err(if IS_FORKED.load(Relaxed) { NOT_INITIALIZED } else { code::DEINITIALIZED });
    }
    if callbacks::is_inside() {
        return Err(with(|machine| {
            machine.violation(NOT_PERMITTED, "driver call from a stream callback", 0)
        }));
    }
    Ok(())
}
