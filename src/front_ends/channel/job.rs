//! The end that lies in a job: one thread, which sleeps until it is asked something. What may take time gets a
//! thread of its own.

use std::collections::BTreeMap;
use std::env;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::{Caller, DeviceStatus, Listener, Request, Role, Status, Trimmed, to_watcher};
use crate::allocators::interface::FrameworkAllocator;
use crate::device::CudaDevice;
use crate::front_ends::service::{DEVICES_MAX, in_service};
use crate::front_ends::{awake, idle, record_path, recordings};
use crate::support::messages::say;
use crate::support::thread::spawn_without_signals;

/// `1` asks any process that uses cudapool to listen, and `0` forbids it. `cudapool run` sets it.
pub const LISTEN_VARIABLE: &str = "CUDAPOOL_LISTEN";
/// Slow requests beyond these are refused, so that callers cannot fill the job with threads and snapshots.
const WORKERS_MAX: usize = 4;

static DEVICES: [OnceCell<Device>; DEVICES_MAX] = [const { OnceCell::new() }; DEVICES_MAX];
static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
/// `None` if listening failed.
static ADDRESS: OnceCell<Option<String>> = OnceCell::new();
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static RECORDINGS: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());

struct Device {
    ordinal: usize,
    card: OnceCell<Option<String>>,
    allocator: &'static dyn FrameworkAllocator,
    /// The highest that were seen, of live and of reserved memory.
    peak_bytes: Mutex<(u64, u64)>,
}

/// Says that a framework has switched to cudapool, which asks for the process to be reachable.
pub fn note_install() {
    IS_INSTALLED.store(true, Ordering::Relaxed);
    announce();
}

/// `allocator` must be beneath the guard bytes, whose statistics run kernels and let held-back blocks go.
pub(crate) fn note_device(ordinal: usize, allocator: &'static dyn FrameworkAllocator) {
    DEVICES[ordinal].get_or_init(|| Device {
        ordinal,
        card: OnceCell::new(),
        allocator,
        peak_bytes: Mutex::default(),
    });
    announce();
}

pub(crate) fn note_recording(path: &Path, shows_failure: bool) {
    RECORDINGS.lock().insert(path.to_string_lossy().into(), shows_failure);
    to_watcher::update();
}

/// Call it before a device's peaks are reset.
pub fn note_peaks(ordinal: usize) {
    if ADDRESS.get().is_some() || to_watcher::is_watched() {
        devices().filter(|device| device.ordinal == ordinal).for_each(|device| _ = device.status());
    }
}

fn announce() {
    let is_asked = match env::var_os(LISTEN_VARIABLE).filter(|value| !value.is_empty()) {
        Some(value) => value != "0",
        None => IS_INSTALLED.load(Ordering::Relaxed),
    };
    // Until a device is used, a forked child may still use one, and would lack the thread.
    if is_asked && devices().next().is_some() {
        let warn = |error: &_| say(format_args!("`cudapool top` will not see this process: {error}"));
        // Now, so that answering takes no driver call.
        devices().for_each(|device| _ = device.card.get_or_init(|| CudaDevice::uuid(device.ordinal).ok()));
        ADDRESS.get_or_init(|| listen().inspect_err(warn).ok());
    }
    to_watcher::update();
}

fn listen() -> std::io::Result<String> {
    /// Otherwise the address would outlive this process, with nobody to answer at it.
    extern "C" fn close_in_child() {
        // SAFETY: the descriptor is the listener's, whose thread does not exist here, or else it is -1.
        unsafe { libc::close(DESCRIPTOR.swap(-1, Ordering::Relaxed)) };
    }
    idle::hold_exit_for_background_work();
    let mut listener = Listener::open(Role::Job)?;
    let address = listener.address.clone();
    // Not on the new thread, since the program may fork before that runs.
    DESCRIPTOR.store(listener.as_raw_fd(), Ordering::Relaxed);
    // SAFETY: the handler does only what is allowed after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) };
    spawn_without_signals("cudapool", move || {
        while let Ok(next) = listener.next(None) {
            next.into_iter().for_each(|(request, caller)| answer(request, caller));
        }
        // The program has closed the descriptor, and may have given its number to another file.
        DESCRIPTOR.store(-1, Ordering::Relaxed);
        std::mem::forget(listener);
    })
    .inspect_err(|_| DESCRIPTOR.store(-1, Ordering::Relaxed))?;
    Ok(address)
}

fn answer(request: Request, caller: Caller) {
    match request {
        Request::Status => caller.reply(Ok(status())),
        Request::Trim { is_forced } => on_a_worker(caller, move |caller| {
            caller.reply(Ok(devices().map(|device| device.trim(is_forced)).collect::<Vec<_>>()));
        }),
        Request::Snapshot => on_a_worker(caller, |caller| match recordings::take() {
            Ok(snapshot) => _ = caller.attach(&snapshot),
            Err(error) => caller.reply::<()>(Err(error.to_string())),
        }),
    }
}

fn on_a_worker(caller: Caller, work: impl FnOnce(Caller) + Send + 'static) {
    static WORKERS: AtomicUsize = AtomicUsize::new(0);
    struct Place;
    impl Drop for Place {
        fn drop(&mut self) {
            WORKERS.fetch_sub(1, Ordering::Relaxed);
        }
    }
    let (others, place) = (WORKERS.fetch_add(1, Ordering::Relaxed), Place);
    if others >= WORKERS_MAX {
        return caller.reply::<()>(Err("it is busy with earlier requests".into()));
    }
    // If no thread can be had, the caller sees a hang-up.
    _ = spawn_without_signals("cudapool", move || {
        let _place = place;
        work(caller);
    });
}

/// Known only if this process was asked to listen.
pub(super) fn card_of(ordinal: usize) -> Option<&'static str> {
    DEVICES.get(ordinal)?.get()?.card.get()?.as_deref()
}

/// None in a forked child or after a panic, where a lock may be held for ever.
fn devices() -> impl Iterator<Item = &'static Device> {
    DEVICES.iter().filter(|_| in_service()).filter_map(OnceCell::get)
}

pub(super) fn status() -> Status {
    Status {
        address: ADDRESS.get().cloned().flatten(),
        rank: record_path::rank(),
        devices: devices().map(Device::status).collect(),
        recordings: RECORDINGS.lock().clone(),
    }
}

impl Device {
    fn trim(&self, is_forced: bool) -> Trimmed {
        let outcome = idle::give_back(
            self.ordinal,
            if is_forced { idle::Release::Forced } else { idle::Release::Asked },
        );
        Trimmed {
            device: self.ordinal,
            released_bytes: *outcome.as_ref().unwrap_or(&0),
            idle_bytes: idle::idle_bytes(&self.allocator.stats()),
            declined: outcome.err().map(|error| error.to_string()),
        }
    }

    fn status(&self) -> DeviceStatus {
        let stats = self.allocator.stats();
        let (live, reserved) = (stats.requested_bytes.all, stats.reserved_bytes.all);
        let mut peak_bytes = self.peak_bytes.lock();
        *peak_bytes = (peak_bytes.0.max(live.peak), peak_bytes.1.max(reserved.peak));
        let awake::Figures { sleeping_bytes, peak_sleeping_bytes, peak_awake_bytes } =
            awake::figures(self.ordinal);
        DeviceStatus {
            device: self.ordinal,
            card: card_of(self.ordinal).map(Into::into),
            live_bytes: live.current,
            reserved_bytes: reserved.current,
            idle_bytes: idle::idle_bytes(&stats),
            peak_live_bytes: peak_bytes.0,
            peak_reserved_bytes: peak_bytes.1,
            sleeping_bytes,
            peak_sleeping_bytes,
            peak_awake_bytes,
            spilled_bytes: stats.spilled_bytes,
            out_of_memory_errors: stats.out_of_memory_errors,
            spill_was_full: crate::front_ends::holders::spill_was_full(self.ordinal),
            time_in_driver_s: CudaDevice::time_in_driver(self.ordinal).as_secs_f64(),
        }
    }
}
