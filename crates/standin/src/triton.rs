//! What Triton and `torch.compile` need in order to load and launch their kernels, which compute nothing here.

use crate::contexts::current;
use crate::graphs::enqueue;
use crate::{TOKEN, give};

const MAX_THREADS_PER_BLOCK: u32 = 0;

export! {
    fn cuModuleLoad(module: *mut usize) { current().and_then(|_| give(module, TOKEN)) }
    fn cuModuleLoadDataEx(module: *mut usize) { crate::status(cuModuleLoad(module)) }
    fn cuFuncGetAttribute(value: *mut i32, number: u32) {
        give(value, if number == MAX_THREADS_PER_BLOCK { 1024 } else { 0 })
    }
    fn cuFuncSetAttribute() { Ok(()) }
    fn cuFuncSetCacheConfig() { Ok(()) }
    fn cuCtxGetLimit(value: *mut usize) { give(value, 0) }
    fn cuCtxSetLimit() { Ok(()) }
    // The fifth word of `CUlaunchConfig` is the stream.
    fn cuLaunchKernelEx(configuration: &[usize; 5]) { enqueue(configuration[4], || Ok(())) }
}
