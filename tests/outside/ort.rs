//! A session of `ort` whose device memory is cudapool's. Its argument is a model with one input of 1,024 columns.

use std::ffi::c_void;

use cudapool_c as _;
use ort::environment::Environment;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::sys::{OrtAllocator, OrtMemoryInfo};
use ort::{AsPointer, ep::CUDA, session::Session, value::Tensor};

unsafe extern "C" {
    safe fn cudapool_onnxruntime_alloc_for(device: i32) -> Option<extern "C" fn(usize) -> *mut c_void>;
    fn cudapool_onnxruntime_free(pointer: *mut c_void);
}

#[repr(C)]
struct Pool {
    calls: OrtAllocator,
    memory: MemoryInfo<'static>,
    allocate: extern "C" fn(usize) -> *mut c_void,
}

/// Lets the environment's sessions take a device's memory from cudapool.
fn register(environment: &Environment, device: i32) -> ort::Result<()> {
    // SAFETY, of all three: ONNX Runtime passes the `Pool` that it was given, and frees only what it has allocated.
    unsafe extern "system" fn allocate(pool: *mut OrtAllocator, bytes: usize) -> *mut c_void {
        unsafe { ((*pool.cast::<Pool>()).allocate)(bytes) }
    }
    unsafe extern "system" fn free(_: *mut OrtAllocator, pointer: *mut c_void) {
        unsafe { cudapool_onnxruntime_free(pointer) }
    }
    unsafe extern "system" fn describe(pool: *const OrtAllocator) -> *const OrtMemoryInfo {
        unsafe { (*pool.cast::<Pool>()).memory.ptr() }
    }
    // SAFETY: all zeros is no function. Version 17 is the last that has only these three.
    let rest = OrtAllocator { version: 17, ..unsafe { std::mem::zeroed() } };
    let pool = Box::into_raw(Box::new(Pool {
        calls: OrtAllocator { Alloc: Some(allocate), Free: Some(free), Info: Some(describe), ..rest },
        memory: MemoryInfo::new(AllocationDevice::CUDA, device, AllocatorType::Device, MemoryType::Default)?,
        allocate: cudapool_onnxruntime_alloc_for(device).expect("a device from 0 to 63"),
    }));
    // SAFETY: the pool is never dropped, and the status is this call's.
    unsafe {
        ort::Error::result_from_status((ort::api().RegisterAllocator)(
            environment.ptr().cast_mut(),
            pool.cast(),
        ))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let environment = ort::init().build()?;
    register(&environment, 0)?;
    let mut session = Session::builder(&environment)?
        .with_env_allocators()?
        .with_execution_providers([CUDA::default().build().error_on_failure()])?
        .commit_from_file(std::env::args().nth(1).ok_or("name a model")?)?;
    for rows in [8, 800, 80] {
        session.run(ort::inputs![Tensor::from_array(([rows, 1024], vec![1f32; rows * 1024]))?])?;
    }
    // So that a leak report shows its weights.
    std::mem::forget(session);
    Ok(())
}
