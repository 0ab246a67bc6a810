"""Makes cudapool the allocator of ONNX Runtime's CUDA provider, with the same pool as PyTorch."""

import ctypes

from cudapool import _library

__all__ = ["provider_options"]

_JOBS = ("alloc", "free", "empty_cache")


def provider_options(**others: object) -> dict[str, object]:
    """The CUDA provider's options that replace its arena with cudapool, together with any others that are given.

    `InferenceSession(model, providers=[("CUDAExecutionProvider", provider_options(device_id=1))])`
    """
    if str(others.get("enable_cuda_graph")).lower() in ("1", "true"):
        raise ValueError(
            "enable_cuda_graph needs ONNX Runtime's own arena: a graph keeps using addresses after they are freed"
        )
    options = dict(others)
    for job in _JOBS:
        if f"gpu_external_{job}" in options:
            raise ValueError(f"gpu_external_{job} names another allocator")
        function = getattr(_library.load(), f"cudapool_onnxruntime_{job}")
        options[f"gpu_external_{job}"] = str(ctypes.cast(function, ctypes.c_void_p).value)
    return options
