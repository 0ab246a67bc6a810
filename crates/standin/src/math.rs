//! The handles of cuBLAS, cuRAND, cuFFT and cuSOLVER. Their calls that only compute are in `absent.rs`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::copies::check_mapped;
use crate::graphs::run_or_capture;
use crate::machine::Status;
use crate::{TOKEN, give, journal};

/// An argument that is not looked at.
type Any = usize;

/// PyTorch keeps a workspace for each handle, so no two may be equal.
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(TOKEN);

/// The stream and the workspace of each cuBLAS handle that was given one.
static WORKSPACES: Mutex<BTreeMap<usize, (usize, u64, u64)>> = Mutex::new(BTreeMap::new());

/// Any function of cuBLAS may write to all of its handle's workspace.
pub fn use_workspace_of(handle: usize) -> Status {
    let found = WORKSPACES.lock().unwrap().get(&handle).copied();
    found.map_or(Ok(()), |(stream, address, bytes)| use_workspace(stream, address, bytes))
}

fn use_workspace(stream: usize, address: u64, bytes: u64) -> Status {
    if address == 0 || bytes == 0 {
        Ok(())
    } else {
        run_or_capture(stream, move || check_mapped(address, bytes))
    }
}

alike! {
    cublasCreate_v2 cublasLtCreate cublasLtMatmulDescCreate cublasLtMatmulPreferenceCreate cublasLtMatrixLayoutCreate
    curandCreateGenerator cusolverDnCreate cusparseCreate
    => (handle: *mut usize) { give(handle, NEXT_HANDLE.fetch_add(TOKEN, Relaxed)) }
}

alike! {
    cublasLtDestroy cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
    cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute cublasLtMatrixLayoutDestroy
    cublasLtMatrixLayoutSetAttribute curandDestroyGenerator cusolverDnDestroy cusparseDestroy cufftDestroy
    cufftSetAutoAllocation cufftSetStream cufftSetWorkArea
    => () { Ok(()) }
}

alike! { cublasGetPointerMode_v2 cublasGetMathMode => (_: Any, mode: *mut u32) { give(mode, 0) } }

export! {
    // This also puts the handle's own workspace back.
    fn cublasSetStream_v2(handle: usize, stream: usize) {
        WORKSPACES.lock().unwrap().insert(handle, (stream, 0, 0));
        Ok(())
    }
    fn cublasSetWorkspace_v2(handle: usize, address: u64, bytes: u64) {
        let mut workspaces = WORKSPACES.lock().unwrap();
        let known = workspaces.entry(handle).or_default();
        (known.1, known.2) = (address, bytes);
        Ok(())
    }
    fn cublasDestroy_v2(handle: usize) {
        WORKSPACES.lock().unwrap().remove(&handle);
        Ok(())
    }
    fn cublasLtMatmul(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any,
        workspace: u64, bytes: u64, stream: usize,
    ) {
        use_workspace(stream, workspace, bytes)
    }
    fn cublasGetVersion_v2(_: Any, version: *mut i32) { give(version, 130_100) }
    fn cublasLtMatmulAlgoGetHeuristic(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, result: *mut [u8; 96], count: *mut i32,
    ) {
        give(result, [0; 96]).and(give(count, 1))
    }
    fn cufftCreate(plan: *mut u32) { give(plan, 1) }
    // cuFFT's manual expects a workspace of one copy of the signal, in complex numbers, for most sizes.
    fn cufftXtMakePlanMany(
        _: u32, rank: u32, sizes: *const u64, _: Any, _: Any, _: Any, _: u32, _: Any, _: Any, _: Any, _: u32,
        batch: u64, bytes: *mut u64,
    ) {
        journal::unknown("cufft", 8 * batch * (0..rank as usize).map(|axis| *sizes.add(axis)).product::<u64>());
        give(bytes, 0)
    }
}
