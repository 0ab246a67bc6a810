//! The part of the CUDA 12 and 13 runtimes that PyTorch needs. Its error codes and handles are the driver's.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use crate::callbacks::*;
use crate::card::CARD;
use crate::contexts::*;
use crate::copies::*;
use crate::graphs::*;
use crate::machine::{Status, code};
use crate::memory::*;
use crate::memory_pool::*;
use crate::process::{OPTIONS, with};
use crate::sharing::*;
use crate::streams::*;
use crate::{give, status};

const DEVICE_PROPERTIES_BYTES: usize = 1008;
/// Offsets in `cudaDeviceProp`, each with the attribute that belongs there. All fit the low 32 bits.
#[rustfmt::skip]
const DEVICE_PROPERTIES: [(usize, u32); 19] = [
    (296, 8), (304, 12), (308, 10), (320, 1), (324, 2), (328, 3), (332, 4), (336, 5), (340, 6), (344, 7),
    (360, 75), (364, 76), (384, 16), (596, 38), (604, 39), (624, 81), (632, 82), (672, 97), (688, 106),
];
/// CUDA 12's structure has further fields between the last seven, which lie here instead.
const LAST_OFFSETS_IN_CUDA_12: [usize; 7] = [388, 616, 624, 640, 648, 696, 712];
const DEVICE_PROPERTIES_BYTES_IN_CUDA_12: usize = 1032;
const UUID_OFFSET: usize = 256;
const TOTAL_MEMORY_OFFSET: usize = 288;

/// NVIDIA's runtime is a library of its own, which opens the driver and gets each function from `cuGetProcAddress`.
static MEM_ALLOC: LazyLock<unsafe extern "C" fn(*mut u64, u64) -> u32> = LazyLock::new(|| {
    type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut *mut c_void, i32, u64, *mut u32) -> u32;
    let mut function = std::ptr::null_mut();
    // SAFETY: these are the signatures of the two functions, which this library has.
    unsafe {
        let find =
            std::mem::transmute::<*mut c_void, GetProcAddress>(find_function(c"cuGetProcAddress".as_ptr()));
        find(c"cuMemAlloc".as_ptr(), &mut function, CUDA_VERSION, 0, std::ptr::null_mut());
        std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut u64, u64) -> u32>(function)
    }
});

#[repr(C)]
pub struct Dimensions([u32; 3]);

/// Defines runtime functions that give the thread a context, as the real ones do, and call the driver.
macro_rules! forward {
    ($($name:ident($($argument:tt: $kind:ty),*) => $call:expr;)*) => {$(export! {
        fn $name($($argument: $kind),*) {
            if current().is_err() {
                make_current(0);
            }
            status($call)
        }
    })*};
}

forward! {
    cudaDeviceSynchronize() => cuCtxSynchronize();
    cudaDeviceGetAttribute(value: *mut i32, number: u32, device: i32) => cuDeviceGetAttribute(value, number, device);
    cudaDeviceGetStreamPriorityRange(least: *mut i32, most: *mut i32) => cuCtxGetStreamPriorityRange(least, most);
    cudaDeviceGetPCIBusId(id: *mut c_char, size: u32, device: i32) => cuDeviceGetPCIBusId(id, size, device);
    cudaDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) => cuDeviceCanAccessPeer(can, device, peer);
    cudaDeviceEnablePeerAccess(peer: i32, flags: u32) => cuCtxEnablePeerAccess(context_of(peer as usize), flags);

    cudaMemGetInfo(free: *mut u64, total: *mut u64) => cuMemGetInfo_v2(free, total);
    cudaMalloc(address: *mut u64, bytes: u64) => if bytes == 0 { *address = 0; 0 } else { MEM_ALLOC(address, bytes) };
    cudaFree(address: u64) => if with(|machine| machine.is_pinned(address)) { cuMemFreeHost(address) } else { cuMemFree_v2(address) };
    cudaMallocAsync(address: *mut u64, bytes: u64, stream: usize) => cuMemAllocAsync(address, bytes, stream);
    cudaFreeAsync(address: u64, stream: usize) => cuMemFreeAsync(address, stream);
    cudaDeviceGetDefaultMemPool(pool: *mut usize, device: i32) => cuDeviceGetDefaultMemPool(pool, device);
    cudaMemPoolSetAttribute(pool: usize, name: u32, value: *const u64) => cuMemPoolSetAttribute(pool, name, value);
    cudaMemPoolGetAttribute(pool: usize, name: u32, value: *mut u64) => cuMemPoolGetAttribute(pool, name, value);
    cudaMemPoolTrimTo(pool: usize, kept_bytes: u64) => cuMemPoolTrimTo(pool, kept_bytes);
    // Managed memory gives way to other allocations, so it does not count against the card.
    cudaMallocManaged(pointer: *mut u64, bytes: u64) => cuMemHostAlloc(pointer, bytes, 0);
    cudaMallocHost(pointer: *mut u64, bytes: u64) => cuMemHostAlloc(pointer, bytes, 0);
    cudaHostAlloc(pointer: *mut u64, bytes: u64, flags: u32) => cuMemHostAlloc(pointer, bytes, flags);
    cudaHostGetDevicePointer(address: *mut u64, pointer: u64) => cuMemHostGetDevicePointer_v2(address, pointer);
    cudaFreeHost(pointer: u64) => cuMemFreeHost(pointer);
    cudaMemcpy(to: u64, from: u64, bytes: u64) => cuMemcpy(to, from, bytes);
    cudaMemcpyAsync(to: u64, from: u64, bytes: u64, _: u32, stream: usize) => cuMemcpyAsync(to, from, bytes, stream);
    cudaMemcpyPeerAsync(to: u64, _: i32, from: u64, _: i32, bytes: u64, on: usize) => cuMemcpyAsync(to, from, bytes, on);
    cudaMemset(to: u64, value: i32, bytes: u64) => cuMemsetD8_v2(to, value as u8, bytes);
    cudaMemsetAsync(to: u64, value: i32, bytes: u64, stream: usize) => cuMemsetD8Async(to, value as u8, bytes, stream);

    cudaIpcGetMemHandle(handle: *mut IpcHandle, address: u64) => cuIpcGetMemHandle(handle, address);
    cudaIpcOpenMemHandle(address: *mut u64, handle: IpcHandle, flags: u32) => cuIpcOpenMemHandle_v2(address, handle, flags);
    cudaIpcCloseMemHandle(address: u64) => cuMemFree_v2(address);
    // Work runs when it is queued, so another process's event has always finished.
    cudaIpcGetEventHandle(handle: *mut IpcHandle) => { handle.write_bytes(0, 1); 0 };
    cudaIpcOpenEventHandle(event: *mut u64) => cuEventCreate(event, 0);

    cudaStreamCreate(stream: *mut usize) => cuStreamCreate(stream, 0);
    cudaStreamCreateWithFlags(stream: *mut usize, flags: u32) => cuStreamCreate(stream, flags);
    cudaStreamCreateWithPriority(stream: *mut usize, flags: u32, _: i32) => cuStreamCreate(stream, flags);
    cudaStreamDestroy(stream: usize) => cuStreamDestroy_v2(stream);
    cudaStreamGetPriority(stream: usize, priority: *mut i32) => cuStreamGetPriority(stream, priority);
    cudaStreamSynchronize(stream: usize) => cuStreamSynchronize(stream);
    cudaStreamQuery(stream: usize) => cuStreamQuery(stream);
    cudaStreamWaitEvent(stream: usize, event: u64, flags: u32) => cuStreamWaitEvent(stream, event, flags);
    cudaLaunchHostFunc(on: usize, run: unsafe extern "C" fn(usize), data: usize) => cuLaunchHostFunc(on, run, data);
    cudaStreamAddCallback(stream: usize, run: unsafe extern "C" fn(usize, u32, usize), data: usize) =>
        cuStreamAddCallback(stream, run, data, 0);

    cudaEventCreate(event: *mut u64) => cuEventCreate(event, 0);
    cudaEventCreateWithFlags(event: *mut u64, flags: u32) => cuEventCreate(event, flags);
    cudaEventDestroy(event: u64) => cuEventDestroy_v2(event);
    cudaEventRecord(event: u64, stream: usize) => cuEventRecord(event, stream);
    cudaEventRecordWithFlags(event: u64, on: usize, flags: u32) => cuEventRecordWithFlags(event, on, flags);
    cudaEventQuery(event: u64) => cuEventQuery(event);
    cudaEventSynchronize(event: u64) => cuEventSynchronize(event);
    cudaEventElapsedTime(millis: *mut f32, start: u64, end: u64) => cuEventElapsedTime_v2(millis, start, end);

    cudaThreadExchangeStreamCaptureMode(mode: *mut u32) => cuThreadExchangeStreamCaptureMode(mode);
    cudaStreamIsCapturing(stream: usize, state: *mut u32) => cuStreamIsCapturing(stream, state);
    cudaStreamGetCaptureInfo(on: usize, state: *mut u32, id: *mut u64, graph: usize) =>
        cuStreamGetCaptureInfo_v2(on, state, id, graph as _);
    cudaStreamGetCaptureInfo_v2(on: usize, state: *mut u32, id: *mut u64, graph: usize) =>
        cuStreamGetCaptureInfo_v2(on, state, id, graph as _);
    cudaUserObjectCreate(object: usize, data: usize, destroy: unsafe extern "C" fn(usize), count: u32) =>
        cuUserObjectCreate(object as _, data, destroy, count);
    cudaUserObjectRelease(object: usize, count: u32) => cuUserObjectRelease(object as _, count);
    cudaGraphRetainUserObject(graph: usize, object: usize, count: u32, flags: u32) =>
        cuGraphRetainUserObject(graph as _, object as _, count, flags);
    cudaStreamBeginCapture(stream: usize, mode: u32) => cuStreamBeginCapture_v2(stream, mode);
    cudaStreamEndCapture(stream: usize, graph: usize) => cuStreamEndCapture(stream, graph as _);
    cudaGraphGetNodes(graph: usize, nodes: usize, count: *mut usize) => cuGraphGetNodes(graph as _, nodes, count);
    cudaGraphInstantiateWithFlags(out: usize, graph: usize) => cuGraphInstantiateWithFlags(out as _, graph as _, 0);
    cudaGraphInstantiate(out: usize, graph: usize) => cuGraphInstantiateWithFlags(out as _, graph as _, 0);
    cudaGraphLaunch(runnable: usize, stream: usize) => cuGraphLaunch(runnable as _, stream);
    cudaGraphDestroy(graph: usize) => cuGraphDestroy(graph as _);
    cudaGraphExecDestroy(runnable: usize) => cuGraphExecDestroy(runnable as _);

    __cudaLaunchKernel(_: usize, _: Dimensions, _: Dimensions, _: usize, _: usize, stream: usize) => launch(stream);
    cudaLaunchKernel(_: usize, _: Dimensions, _: Dimensions, _: usize, _: usize, stream: usize) => launch(stream);
    cudaLaunchKernelExC(configuration: &[usize; 5]) => launch(configuration[4]);
}

fn launch(stream: usize) -> u32 {
    enqueue(stream, || Ok(())).err().unwrap_or(0)
}

unsafe fn describe_device(
    properties: *mut u8,
    bytes: usize,
    layout: [(usize, u32); 19],
    device: i32,
) -> Status {
    properties.write_bytes(0, bytes);
    for (offset, number) in layout {
        properties.add(offset).cast::<i32>().write(attribute(number));
    }
    give(properties.add(TOTAL_MEMORY_OFFSET).cast(), CARD.total_bytes)?;
    status(cuDeviceGetUuid_v2(properties.add(UUID_OFFSET).cast(), device))?;
    status(cuDeviceGetName(properties.cast(), 256, device))
}

extern "C" fn not_supported() -> u32 {
    code::NOT_SUPPORTED
}

thread_local!(static LAUNCH_STREAM: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

export! {
    fn cudaDriverGetVersion(version: *mut i32) { give(version, CUDA_VERSION) }
    fn cudaRuntimeGetVersion(version: *mut i32) { give(version, CUDA_VERSION) }
    fn cudaGetLastError() { Ok(()) }
    fn cudaPeekAtLastError() { Ok(()) }
    // PyTorch looks up a whole table of functions, most of which it never calls.
    fn cudaGetDriverEntryPointByVersion(name: *const c_char, out: *mut *mut c_void, _: u32, _: u64, outcome: *mut u32) {
        let function = find_function(name);
        give(out, if function.is_null() { not_supported as *mut c_void } else { function }).and(give(outcome, 0))
    }
    fn cudaGetDriverEntryPoint(name: *const c_char, out: *mut *mut c_void, flags: u64, outcome: *mut u32) {
        status(cudaGetDriverEntryPointByVersion(name, out, 0, flags, outcome))
    }

    fn cudaGetDeviceCount(count: *mut i32) { give(count, OPTIONS.devices as i32) }
    fn cudaGetDevice(device: *mut i32) { give(device, current_or_first() as i32) }
    fn cudaSetDevice(device: i32) { ordinal(device).map(make_current) }
    fn cudaGetDeviceProperties(properties: *mut u8, device: i32) {
        describe_device(properties, DEVICE_PROPERTIES_BYTES, DEVICE_PROPERTIES, device)
    }
    fn cudaGetDeviceProperties_v2(properties: *mut u8, device: i32) {
        let mut layout = DEVICE_PROPERTIES;
        layout.iter_mut().rev().zip(LAST_OFFSETS_IN_CUDA_12.iter().rev()).for_each(|(field, &offset)| field.0 = offset);
        describe_device(properties, DEVICE_PROPERTIES_BYTES_IN_CUDA_12, layout, device)
    }
    // `cudaPointerAttributes` starts with the kind of memory, 1 for pinned or 2 for a device's, and the device.
    fn cudaPointerGetAttributes(attributes: *mut [u32; 6], address: u64) {
        let owner = with(|machine| machine.mapping_at(address)).map(|(.., device)| device as u32);
        *attributes = [0; 6];
        let kind = if with(|machine| machine.is_pinned(address)) { 1 } else { 2 };
        give(attributes.cast(), owner.map_or([0, 0], |device| [kind, device]))
    }

    fn __cudaGetKernel(kernel: *mut usize, function: usize) { give(kernel, function) }
    fn __cudaPushCallConfiguration(_: Dimensions, _: Dimensions, _: usize, stream: usize) {
        LAUNCH_STREAM.set(stream);
        Ok(())
    }
    fn __cudaPopCallConfiguration(_: usize, _: usize, _: usize, stream: *mut usize) { give(stream, LAUNCH_STREAM.get()) }
    fn cudaFuncSetAttribute() { Ok(()) }
    // Words 6, 8 and 9 of `cudaFuncAttributes`: the most threads in a block, and the PTX and binary versions.
    fn cudaFuncGetAttributes(attributes: &mut [i32; 36]) {
        *attributes = [0; 36];
        (attributes[6], attributes[8], attributes[9]) = (1024, CARD.kernel_architecture(), CARD.kernel_architecture());
        Ok(())
    }
}

alike! {
    cudaOccupancyMaxActiveBlocksPerMultiprocessor cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxActiveClusters
    => (blocks: *mut i32) { give(blocks, 2) }
}

alike! {
    cudaHostRegister cudaHostUnregister cudaMemcpyToSymbol cudaMemcpyToSymbolAsync cudaProfilerStart cudaProfilerStop
    cudaLaunchCooperativeKernel cuLaunchCooperativeKernel cuTensorMapEncodeTiled cudaDeviceSetLimit cudaSetDeviceFlags
    cudaMemPrefetchAsync cudaMemPrefetchAsync_v2 cudaMemAdvise cudaMemAdvise_v2 cuLogsRegisterCallback
    cuLogsUnregisterCallback
    => () { Ok(()) }
}
