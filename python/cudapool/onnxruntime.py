"""Makes cudapool the allocator of ONNX Runtime's CUDA provider, with the same pool as PyTorch."""

import ctypes

from cudapool import _library

__all__ = ["provider_options"]


def provider_options(**others: object) -> dict[str, object]:
    """The CUDA provider's options that replace its arena with cudapool, together with any others that are given.

    `InferenceSession(model, providers=[("CUDAExecutionProvider", provider_options(device_id=1))])`

    The allocator is chosen by `device_id`, so give that here, and do not change it in the result.
    """
    if str(others.get("enable_cuda_graph")).lower() in ("1", "true"):
        raise ValueError(
            "enable_cuda_graph needs ONNX Runtime's own arena: a graph keeps using addresses after they are freed"
        )
    library, device = _library.load(), str(others.get("device_id", 0))
    allocate = device.isdecimal() and len(device) < 3 and library.cudapool_onnxruntime_alloc_for(int(device))
    if not allocate:
        raise ValueError(f"device_id must be a number from 0 to 63, not {device}")
    functions = {
        "gpu_external_alloc": allocate,
        "gpu_external_free": library.cudapool_onnxruntime_free,
        "gpu_external_empty_cache": library.cudapool_onnxruntime_empty_cache,
    }
    if taken := sorted(functions.keys() & others.keys()):
        raise ValueError(f"{taken[0]} names another allocator")
    return others | {name: str(ctypes.cast(function, ctypes.c_void_p).value) for name, function in functions.items()}
