//! Devices, their primary contexts, and finding functions by name.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};

use crate::absent::is_lacking;
use crate::card::{CARD, visible_cards};
use crate::machine::{Status, code};
use crate::nvml::give_text;
use crate::process::{FABRIC, HAS_EXPORT, HAS_HOST_PAGES, HAS_RDMA, OPTIONS, with};
use crate::{TOKEN, callbacks, give, memory_pool};

pub const CUDA_VERSION: i32 = 13000;
const INVALID_CONTEXT: u32 = 201;
const NOT_FOUND: u32 = 500;

/// It has no destructor, so it outlives the thread's other locals.
struct ContextStack {
    devices: [usize; 16],
    depth: usize,
}

thread_local! {
    static STACK: RefCell<ContextStack> = const { RefCell::new(ContextStack { devices: [0; 16], depth: 0 }) };
}

/// The device of the current context. As with the real driver, a new thread has none.
pub fn current() -> Status<usize> {
    STACK.with_borrow(|stack| stack.devices[..stack.depth].last().copied().ok_or(INVALID_CONTEXT))
}

/// The device to count a call against, if the call needs no context.
pub fn current_or_first() -> usize {
    current().unwrap_or(0)
}

pub fn ordinal(device: i32) -> Status<usize> {
    usize::try_from(device).ok().filter(|&device| device < OPTIONS.devices).ok_or(code::INVALID_DEVICE)
}

pub fn context_of(device: usize) -> usize {
    TOKEN * (device + 1)
}

pub fn device_of(context: usize) -> Status<usize> {
    (0..OPTIONS.devices).find(|&device| context_of(device) == context).ok_or(INVALID_CONTEXT)
}

fn push(device: usize) {
    STACK.with_borrow_mut(|stack| {
        stack.devices[stack.depth] = device;
        stack.depth += 1;
    });
}

fn pop() -> Status<usize> {
    current().inspect(|_| STACK.with_borrow_mut(|stack| stack.depth -= 1))
}

pub fn make_current(device: usize) {
    _ = pop();
    push(device);
}

/// By `CUdevice_attribute`.
pub fn attribute(number: u32) -> i32 {
    let (threads, blocks, shared_bytes) = CARD.processor_limits();
    let reserved_bytes = if CARD.capability >= 80 { 1024 } else { 0 };
    match number {
        1..=3 => 1024,                        // threads in a block, and along its x and y
        4 => 64,                              // along its z
        5 => i32::MAX,                        // blocks along a grid's x
        6 | 7 => 65535,                       // along its y and z
        8 => 49152,                           // shared memory of a block
        10 => 32,                             // warp size
        12 | 82 => 65536,                     // registers of a block and of a multiprocessor
        13 | 36 => 1_400_000,                 // the clocks of processors and memory, in kHz
        16 => CARD.processors,                // multiprocessors
        37 => 4096,                           // bits of the memory bus
        38 => 40 << 20,                       // L2 cache
        39 => threads,                        // threads of a multiprocessor
        41 | 115 => 1,                        // unified addressing, memory pools
        75 => CARD.capability / 10,           // compute capability
        76 => CARD.capability % 10,           // and its minor number
        81 => shared_bytes,                   // shared memory of a multiprocessor
        97 => shared_bytes - reserved_bytes,  // and of a block on request
        102 => OPTIONS.virtual_memory.into(), // virtual memory management
        103 => (*HAS_EXPORT).into(),          // pages that another process can open
        106 => blocks,                        // blocks of a multiprocessor
        110 => (*HAS_RDMA).into(),            // pages that a network card can register
        128 => (*FABRIC > 0).into(),          // pages that another node can open
        134 => -1,                            // the host's NUMA node: there is no NUMA
        141 => (*HAS_HOST_PAGES).into(),      // pages on the host
        _ => 0,
    }
}

/// The newest version of an exported function, or null.
pub unsafe fn find_function(name: *const c_char) -> *mut c_void {
    let newer = CString::new([CStr::from_ptr(name).to_bytes(), b"_v2"].concat()).unwrap();
    let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
    let function = libc::dlsym(library, newer.as_ptr());
    let is_lacking_alone = is_lacking(newer.as_bytes()) && !is_lacking(CStr::from_ptr(name).to_bytes());
    if function.is_null() || is_lacking_alone && !libc::dlsym(library, name).is_null() {
        libc::dlsym(library, name)
    } else {
        function
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorName(error: u32, text: *mut *const c_char) -> u32 {
    *text = if error == code::OUT_OF_MEMORY { c"CUDA_ERROR_OUT_OF_MEMORY" } else { c"CUDA_ERROR" }.as_ptr();
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorString(error: u32, text: *mut *const c_char) -> u32 {
    *text = if error == code::OUT_OF_MEMORY { c"out of memory" } else { c"stand-in driver error" }.as_ptr();
    0
}

export! {
    fn cuInit(_flags: u32) { with(|_| Ok(())) }
    fn cuDriverGetVersion(version: *mut i32) { give(version, CUDA_VERSION) }
    fn cuGetProcAddress_v2(name: *const c_char, function: *mut *mut c_void, _: i32, _: u64, outcome: *mut u32) {
        *function = find_function(name);
        give(outcome, (*function).is_null().into())
    }
    fn cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, _: i32, _: u64) {
        *function = find_function(name);
        if (*function).is_null() { Err(NOT_FOUND) } else { Ok(()) }
    }

    fn cuDeviceGetCount(count: *mut i32) { give(count, OPTIONS.devices as i32) }
    fn cuDeviceGet(out: *mut i32, device: i32) { give(out, ordinal(device)? as i32) }
    fn cuDeviceGetName(name: *mut c_char, size: u32, _device: i32) { give_text(name, size, CARD.name.as_bytes()) }
    fn cuDeviceGetUuid_v2(id: *mut [u8; 16], device: i32) {
        let card = visible_cards()[ordinal(device)?] as u128 + 1;
        give(id, (card << 96 | u128::from(crate::shared_card::identity())).to_be_bytes())
    }
    fn cuDeviceGetPCIBusId(id: *mut c_char, size: u32, device: i32) {
        give_text(id, size, format!("0000:{:02x}:00.0", visible_cards()[ordinal(device)?] + 1))
    }
    fn cuDeviceTotalMem_v2(bytes: *mut u64, _device: i32) { give(bytes, CARD.total_bytes) }
    fn cuDeviceGetAttribute(value: *mut i32, number: u32, _device: i32) { give(value, attribute(number)) }
    fn cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) {
        give(can, (ordinal(device)? != ordinal(peer)?).into())
    }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) { give(context, context_of(ordinal(device)?)) }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) { ordinal(device).map(drop) }
    fn cuDevicePrimaryCtxGetState(_device: i32, flags: *mut u32, is_active: *mut i32) {
        give(flags, 0).and(give(is_active, 1))
    }
    // There are only primary contexts, which cannot be destroyed.
    fn cuCtxDestroy_v2(_context: usize) { crate::status(INVALID_CONTEXT) }
    fn cuCtxGetCurrent(context: *mut usize) { give(context, current().map_or(0, context_of)) }
    fn cuCtxPushCurrent_v2(context: usize) { device_of(context).map(push) }
    fn cuCtxPopCurrent_v2(context: *mut usize) { give(context, context_of(pop()?)) }
    fn cuCtxSetCurrent(context: usize) {
        if context == 0 { pop().map(drop).or(Ok(())) } else { device_of(context).map(make_current) }
    }
    fn cuCtxGetDevice(device: *mut i32) { give(device, current()? as i32) }
    fn cuCtxGetId(context: usize, id: *mut u64) {
        give(id, if context == 0 { current() } else { device_of(context) }? as u64 + 1)
    }
    fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) { give(least, 0).and(give(greatest, -3)) }
    fn cuCtxEnablePeerAccess(peer: usize, _flags: u32) {
        let (accessor, owner) = (current()?, device_of(peer)?);
        with(|machine| machine.enable_peer(accessor, owner));
        Ok(())
    }
    fn cuCtxSynchronize() {
        let device = current()?;
        with(|machine| machine.synchronize(device))?;
        callbacks::wait_for_due();
        memory_pool::trim_to_threshold(device)
    }
}
