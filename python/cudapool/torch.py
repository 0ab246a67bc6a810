"""Makes cudapool PyTorch's CUDA allocator."""

import ctypes
import warnings

from cudapool import _compile, _frameworks, _library, _memory, _record, _regions

__all__ = ["install", "is_installed"]

_OLDEST_RELEASE, _NEWEST_RELEASE = (2, 9), (2, 16)


def install() -> None:
    """Switches PyTorch to cudapool. Call it before the first use of CUDA; a second call does nothing.

    The first call for a PyTorch installation compiles a small C++ class, which takes some seconds.

    Raises:
        RuntimeError: if CUDA is in use already, PyTorch is unsupported or lacks CUDA, or the class cannot be compiled.
    """
    # Imported here: under `cudapool run`, importing torch calls this function.
    import torch

    if torch.version.cuda is None:
        raise RuntimeError(f"cudapool needs a CUDA build of PyTorch, and torch {torch.__version__} is not one.")
    if is_installed():
        return
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        raise RuntimeError(
            "It is too late to install cudapool: PyTorch has already started CUDA with its own allocator. Call "
            "cudapool.torch.install() before anything uses the GPU (in a notebook, restart the kernel first), "
            "or start the job with `cudapool run`."
        )
    _check_release(torch.__version__)
    _library.load()
    compiled = _compile.load_class()
    switch = compiled.cudapool_torch_install
    switch.restype = ctypes.c_char_p
    if failure := switch():
        raise RuntimeError(f"PyTorch refused cudapool as its allocator: {failure.decode()}")
    _memory.current_device_getters.append(torch.cuda.current_device)
    _frameworks.install(compiled)
    _regions.follow_pytorch(compiled)
    # Not now: the settings are read when CUDA starts.
    torch.cuda._lazy_call(lambda: _record.start(compiled))  # type: ignore[no-untyped-call]


def _check_release(version: str) -> None:
    release = _compile.release(version)
    supported = "torch {}.{} to {}.{}".format(*_OLDEST_RELEASE, *_NEWEST_RELEASE)
    if release < _OLDEST_RELEASE or release[0] > _NEWEST_RELEASE[0]:
        raise RuntimeError(f"cudapool supports {supported}, and this is torch {version}.")
    if release > _NEWEST_RELEASE:
        warnings.warn(f"cudapool has not been tested with torch {version}, only with {supported}.", stacklevel=3)


def is_installed() -> bool:
    """Whether cudapool is PyTorch's CUDA allocator."""
    import torch

    return torch.version.cuda is not None and torch.cuda.get_allocator_backend() == "cudapool"
