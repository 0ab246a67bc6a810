//! Making room for code that calls the driver itself, such as NCCL, cuBLAS, or vLLM when it wakes.
//!
//! Such code finds the driver's functions through the linker, `dlsym` or `cuGetProcAddress`, and all three start from
//! the loaded driver's table of symbols. So some entries of that table are pointed at wrappers here. The driver's code
//! and its file stay as they are, other processes are not concerned, and what was looked up earlier is out of reach.

use std::ffi::{CStr, c_char, c_void};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use cudarc::driver::sys::CUresult;
use once_cell::sync::OnceCell;

use super::foreign::guard;
use super::service::in_service;
use super::{awake, global, idle};
use crate::device::CudaDevice;
use crate::device::cuda::driver_symbol;
use crate::support::thread::spawn_without_signals;

/// `0` leaves the driver's symbols alone.
const SWITCH_VARIABLE: &str = "CUDAPOOL_MAKE_ROOM";
/// The release waits for the device and for the pool's locks, and either may be waiting for the caller.
const PATIENCE: Duration = Duration::from_secs(20);

const SUCCESS: u32 = CUresult::CUDA_SUCCESS as u32;
const OUT_OF_MEMORY: u32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;

/// Every version of the functions below takes at most six integers or pointers, which travel in registers. So one
/// signature can pass any of their calls on.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> u32;
type Arguments = [usize; 6];
/// Gets the arguments of a call, and the means to make it.
type Hook = fn(Arguments, &dyn Fn() -> u32) -> u32;

/// By the names that `cuGetProcAddress` takes.
const HOOKS: [(&str, Hook); 19] = [
    ("cuGetProcAddress", wrap_what_is_found),
    ("cuMemMap", note_mapping::<true>),
    ("cuMemUnmap", note_mapping::<false>),
    ("cuMemAlloc", with_room),
    ("cuMemAllocPitch", with_room),
    ("cuMemAllocAsync", with_room),
    ("cuMemAllocFromPoolAsync", with_room),
    ("cuMemCreate", with_room),
    ("cuArrayCreate", with_room),
    ("cuArray3DCreate", with_room),
    ("cuMipmappedArrayCreate", with_room),
    ("cuModuleLoad", with_room),
    ("cuModuleLoadData", with_room),
    ("cuModuleLoadDataEx", with_room),
    ("cuModuleLoadFatBinary", with_room),
    ("cuModuleGetFunction", with_room),
    ("cuGraphInstantiateWithFlags", with_room),
    ("cuGraphInstantiateWithParams", with_room),
    ("cuGraphUpload", with_room),
];
/// What a name may have after it in the table of symbols.
const SUFFIXES: [&str; 3] = ["", "_v2", "_ptsz"];

/// The driver's function behind each wrapper, or 0.
static WRAPPED: [[AtomicUsize; 4]; HOOKS.len()] = [const { [const { AtomicUsize::new(0) }; 4] }; HOOKS.len()];

macro_rules! wrappers {
    ($($hook:literal)*) => { [$([wrapper::<$hook, 0>, wrapper::<$hook, 1>, wrapper::<$hook, 2>, wrapper::<$hook, 3>]),*] };
}
/// A wrapper for each version of a function that is met.
static WRAPPERS: [[Function; 4]; HOOKS.len()] = wrappers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);

unsafe extern "C" fn wrapper<const HOOK: usize, const VERSION: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> u32 {
    let function = WRAPPED[HOOK][VERSION].load(Ordering::Acquire);
    // SAFETY: a wrapper is handed out only once its function is stored, and the arguments are the caller's.
    let call = || unsafe { std::mem::transmute::<usize, Function>(function)(a, b, c, d, e, f) };
    HOOKS[HOOK].1([a, b, c, d, e, f], &call)
}

/// The wrapper for one version of a hook's function; or the function itself, if it is one or none is left.
fn wrap(hook: usize, function: usize) -> usize {
    let wrappers = WRAPPERS[hook].map(|wrapper| wrapper as usize);
    let claim = |wrapped: &AtomicUsize| {
        wrapped
            .compare_exchange(0, function, Ordering::AcqRel, Ordering::Acquire)
            .map_or_else(|it| it == function, |_| true)
    };
    if function == 0 || wrappers.contains(&function) {
        return function;
    }
    WRAPPED[hook].iter().position(claim).map_or(function, |version| wrappers[version])
}

/// From now on, a call to the driver that fails for lack of memory gets the caches and a second try. It loads the driver
/// without starting it. Where there is none, or its table cannot be written, it does nothing.
pub fn make_room_for_outsiders() {
    static DONE: OnceCell<()> = OnceCell::new();
    DONE.get_or_init(|| {
        // As for a debugger, this file writes to pages that are mapped read-only.
        let memory = File::options().write(true).open("/proc/self/mem");
        let (Ok(memory), false) = (memory, std::env::var_os(SWITCH_VARIABLE).is_some_and(|it| it == "0"))
        else {
            return;
        };
        for (hook, (name, _)) in HOOKS.iter().enumerate() {
            SUFFIXES.iter().for_each(|suffix| _ = redirect(&memory, &format!("{name}{suffix}\0"), hook));
        }
    });
}

fn redirect(memory: &File, name: &str, hook: usize) -> Option<()> {
    const RTLD_DL_SYMENT: i32 = 1;
    let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
    let function = driver_symbol(name).ok()?;
    // SAFETY: the outputs are locals, for which all zeros is valid. What they then point to is the driver's, which is
    // never unloaded.
    let entry = unsafe {
        let (mut found, mut entry) = (std::mem::zeroed::<libc::Dl_info>(), std::ptr::null_mut::<c_void>());
        libc::dladdr1(function, &mut found, &mut entry, RTLD_DL_SYMENT);
        // Several names may share a function.
        let is_its_own = !found.dli_sname.is_null() && CStr::from_ptr(found.dli_sname) == name;
        entry
            .cast::<libc::Elf64_Sym>()
            .as_ref()
            .filter(|_| is_its_own)
            .map(|it| (&raw const it.st_value, it.st_value))?
    };
    // The value counts from the library's start, and the sum wraps around.
    let value = entry.1.wrapping_add(wrap(hook, function as usize).wrapping_sub(function as usize) as u64);
    memory.write_all_at(&value.to_ne_bytes(), entry.0 as u64).ok()
}

/// NVIDIA's runtime, which each of its libraries has a copy of, gets all its functions in this way.
fn wrap_what_is_found([name, found, ..]: Arguments, call: &dyn Fn() -> u32) -> u32 {
    let code = call();
    if code == SUCCESS {
        // SAFETY: the driver has just read the one, and written the other.
        let (name, found) = unsafe { (CStr::from_ptr(name as *const c_char), &mut *(found as *mut usize)) };
        if let Some(hook) = HOOKS.iter().position(|(known, _)| known.as_bytes() == name.to_bytes()) {
            *found = wrap(hook, *found);
        }
    }
    code
}

fn is_outsider() -> bool {
    in_service() && !CudaDevice::is_in_own_call()
}

fn note_mapping<const IS_MAPPED: bool>([address, bytes, ..]: Arguments, call: &dyn Fn() -> u32) -> u32 {
    let code = call();
    if code == SUCCESS && is_outsider() {
        let addresses = address as u64..(address + bytes) as u64;
        let note = || {
            awake::note_foreign_mapping(addresses, IS_MAPPED);
            Ok(())
        };
        guard(note, drop);
    }
    code
}

fn with_room(_: Arguments, call: &dyn Fn() -> u32) -> u32 {
    match call() {
        OUT_OF_MEMORY if is_outsider() && guard(|| Ok(give_caches_back()), |_| false) => call(),
        code => code,
    }
}

/// Whether any memory may have come back. The call may not name its device, and may come at any moment, as `cudapool trim` does.
fn give_caches_back() -> bool {
    let (done, is_done) = mpsc::channel();
    idle::hold_exit_for_background_work();
    _ = spawn_without_signals("cudapool-room", move || {
        _ = done.send(
            global::devices()
                .filter_map(|device| idle::give_back(device, idle::Release::Asked).ok())
                .sum::<u64>(),
        );
    });
    is_done.recv_timeout(PATIENCE) != Ok(0)
}
