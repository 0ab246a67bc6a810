"""Makes cudapool CuPy's allocator, with the same pool as PyTorch."""

import ctypes
import functools
import gc
from typing import Any

import cupy

from cudapool import _frameworks, _library, _memory, _record

__all__ = ["install"]

_devices_in_use: set[int] = set()


def install() -> None:
    """Serves CuPy's later allocations from cudapool, and empties CuPy's own cache. Earlier arrays stay valid."""
    _library.check(_library.load().cudapool_internal_serve_cupy())
    cupy.cuda.set_allocator(_allocate)
    _memory.current_device_getters.append(_current_device)
    cupy.get_default_memory_pool().free_all_blocks()
    _frameworks.keep_nccl_from_registering_graphs()
    _follow_peer_access()


def _follow_peer_access() -> None:
    """The runtime's peer access covers plain segments only. Pages need it granted."""
    enable = cupy.cuda.runtime.deviceEnablePeerAccess

    @functools.wraps(enable)
    def enable_for_pages_too(owner: int) -> None:
        _grant_access(owner, _current_device())
        enable(owner)

    cupy.cuda.runtime.deviceEnablePeerAccess = enable_for_pages_too


@functools.cache
def _add_device(device: int) -> None:
    """CuPy's kernels also turn peer access on unasked, out of sight, when they get another device's array."""
    _record.finish_with_child()
    _devices_in_use.add(device)
    for other in tuple(_devices_in_use):
        _grant_access(device, other)
        _grant_access(other, device)


def _grant_access(owner: int, accessor: int) -> None:
    if owner != accessor and cupy.cuda.runtime.deviceCanAccessPeer(accessor, owner):
        _library.check(_library.load().cudapool_enable_peer_access(owner, accessor))


def _allocate(size: int) -> Any:
    device = _current_device()
    _add_device(device)
    stream = cupy.cuda.get_current_stream(device).ptr
    if (pointer := _try_allocate(size, device, stream)) is not None:
        return pointer
    # As CuPy's own pool does: arrays in unreachable cycles may hold the memory.
    gc.collect()
    if (pointer := _try_allocate(size, device, stream)) is not None:
        return pointer
    cause = MemoryError(_library.load().cudapool_last_error().decode())
    stats = _library.stats(device)
    raise cupy.cuda.memory.OutOfMemoryError(size, stats.reserved_bytes.all.current, stats.limit_bytes) from cause


def _try_allocate(size: int, device: int, stream: int) -> Any:
    """No Python code stands between a block and its owner, nor between the owner and the free, to be interrupted."""
    if stream != 0:
        # It may be one that PyTorch vouched for, and CuPy announces no graph capture.
        _library.check(_library.load().cudapool_stream_check(device, stream))
    # The owner starts empty. To fill it, CuPy would keep the interpreter's lock while the pool waits for the device.
    memory = cupy.cuda.memory.CFunctionAllocatorMemory(0, 0, 0, _address_of_free(), device)
    memory.size = size
    _library.store_result(memory, "ptr", _library.load().cudapool_malloc, size, device, stream)
    if memory.ptr or size == 0:
        return cupy.cuda.MemoryPointer(memory, 0)
    if (status := _library.load().cudapool_last_status()) != _library.OUT_OF_MEMORY:
        _library.check(status)
    return None


@functools.cache
def _address_of_free() -> int | None:
    return ctypes.cast(_library.load().cudapool_internal_free_for_cupy, ctypes.c_void_p).value


def _current_device() -> int:
    return int(cupy.cuda.Device().id)
