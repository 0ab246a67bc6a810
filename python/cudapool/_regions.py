"""Regions: tensors that can give their physical memory back, and get it again at the same addresses."""

import contextlib
import ctypes
import functools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from cudapool import _library
from cudapool._memory import _device_or_current


def region(name: str, backup: bool = True) -> "_Region":
    """Puts what this thread allocates, on any device, in a region that can `sleep` and `wake`.

    So are the graphs that it captures into a new pool. The region's contents survive a sleep, unless every entry says
    `backup=False`. Regions nest, and one that is asleep cannot be entered.
    """
    return _Region(name, backup)


class _Region(contextlib.ContextDecorator):
    """Wherever a Ctrl-C falls, the thread is inside the region only within the `with` block."""

    def __init__(self, name: str, backup: bool) -> None:
        self._name, self._backup = name, backup

    def __enter__(self) -> None:
        # This fails if cudapool is not installed.
        _device_or_current(None)
        library, begun = _library.load(), types.SimpleNamespace(status=None)
        try:
            _library.store_result(begun, "status", library.cudapool_region_begin, _encoded(self._name), self._backup)
            _library.check(begun.status)
        except BaseException:
            if begun.status == 0:
                library.cudapool_region_end()
            raise

    @property
    def __exit__(self) -> Callable[..., None]:  # noqa: PYI036
        """Native code, since a Python function can be interrupted before its first line. It ignores its arguments."""
        ignored = [ctypes.py_object] * 3
        return ctypes.CFUNCTYPE(None, *ignored)(("cudapool_region_end", _library.load()))


def sleep(*names: str) -> None:
    """Waits for the devices, then gives back the physical memory of these regions; with no names, of all.

    Their tensors may be deleted, but any use before `wake` is an illegal access, which ends the process's use of CUDA.

    Raises:
        RuntimeError: if a name is unknown, a thread is inside one of the regions, part of one is shared or registered,
            a graph is being captured, or the host has no room for a backup. None of them sleeps then.
    """
    _library.check(_library.load().cudapool_sleep(_array(names), len(names)))


def wake(*names: str) -> None:
    """Puts memory behind these regions again; with no names, behind all.

    Without room it raises the framework's out-of-memory error. They are then all still asleep, and it can be retried.
    """
    status = _library.load().cudapool_wake(_array(names), len(names))
    if status == _library.OUT_OF_MEMORY:
        _raise_out_of_memory(_library.load().cudapool_last_error().decode())
    _library.check(status)


def follow_pytorch(compiled: ctypes.CDLL) -> None:
    """Keeps the graphs of torch.compile out of the regions, and lets PyTorch's pinned cache take backups with it."""
    import torch

    begin_capture = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin_capture)
    def begin_and_say_whose(*arguments: Any, **options: Any) -> None:
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        try:
            compiled.cudapool_torch_note_capture_for_pytorch("torch._inductor.cudagraph_trees" in modules)
            begin_capture(*arguments, **options)
        finally:
            compiled.cudapool_torch_note_capture_for_pytorch(False)

    torch.cuda.CUDAGraph.capture_begin = begin_and_say_whose  # type: ignore[method-assign]

    def empty_both(empty_pytorchs: Callable[[], None]) -> None:
        empty_pytorchs()
        _library.check(_library.load().cudapool_host_empty_cache())

    for name in ("_host_emptyCache", "_accelerator_emptyHostCache"):
        if hasattr(torch._C, name):
            setattr(torch._C, name, functools.partial(empty_both, getattr(torch._C, name)))


def _raise_out_of_memory(message: str) -> None:
    if (ours := sys.modules.get("cudapool.torch")) and ours.is_installed():
        raise sys.modules["torch"].OutOfMemoryError(message)
    stats = _library.stats(_device_or_current(None))
    figures = stats.sleeping_bytes, max(0, stats.reserved_bytes.all.current - stats.sleeping_bytes), stats.limit_bytes
    raise sys.modules["cupy"].cuda.memory.OutOfMemoryError(*figures) from MemoryError(message)


def _array(names: tuple[str, ...]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(names))(*map(_encoded, names))


def _encoded(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"cudapool: a region's name is a string, not {name!r}")
    if "\0" in name:
        raise ValueError(f"cudapool: the region's name {name!r} holds a null character")
    return name.encode()
