"""libcudapool through ctypes.

The declarations mirror the two headers in `_native`, and `test_declarations.py` has a compiler check that they do.
They are not generated: cffi would be the package's only dependency, and ctypesgen writes untyped code around a
loader of its own.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

NATIVE_DIR = Path(__file__).absolute().parent / "_native"
OUT_OF_MEMORY = 1


class Gauge(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in ("current", "peak", "increased", "decreased")]


class SizedGauge(ctypes.Structure):
    _fields_ = [(name, Gauge) for name in ("all", "small", "large")]


class Stats(ctypes.Structure):
    _fields_ = [
        ("allocated_blocks", SizedGauge),
        ("allocated_bytes", SizedGauge),
        ("active_blocks", SizedGauge),
        ("active_bytes", SizedGauge),
        ("requested_bytes", SizedGauge),
        ("segments", SizedGauge),
        ("reserved_bytes", SizedGauge),
        ("inactive_split_blocks", SizedGauge),
        ("inactive_split_bytes", SizedGauge),
        ("largest_free_block_bytes", c_uint64),
        ("limit_bytes", c_uint64),
        ("retries", c_uint64),
        ("out_of_memory_errors", c_uint64),
        ("host_waits", c_uint64),
        ("stream_waits", c_uint64),
        ("device_allocations", c_uint64),
        ("device_frees", c_uint64),
        ("page_moves", c_uint64),
        ("fragmentation", c_double),
        ("peak_fragmentation", c_double),
        ("spilled_bytes", c_uint64),
        ("peak_spilled_bytes", c_uint64),
        ("sleeping_bytes", c_uint64),
    ]


class ScopeFigures(ctypes.Structure):
    _fields_ = [
        ("start_bytes", c_uint64),
        ("peak_bytes", c_uint64),
        ("end_bytes", c_uint64),
        ("peak_reserved_bytes", c_uint64),
        ("left_alive_bytes", c_uint64),
        ("left_alive_blocks", c_uint64),
    ]


class Settings(ctypes.Structure):
    _fields_ = [
        ("max_split_size", c_size_t),
        ("garbage_collection_threshold", c_double),
        ("expandable_segments", ctypes.c_bool),
        ("record_max_entries", c_uint64),
        ("roundup_power2_divisions", ctypes.c_uint32 * 16),
    ]


TextSink = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)
StackAdder = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cudapool_last_status": (c_int,),
    "cudapool_last_error": (c_char_p,),
    "cudapool_get_stats": (c_int, c_int, POINTER(Stats), c_size_t),
    "cudapool_stream_check": (c_int, c_int, c_void_p),
    "cudapool_region_begin": (c_int, c_char_p, ctypes.c_bool),
    "cudapool_region_end": (c_int,),
    "cudapool_sleep": (c_int, POINTER(c_char_p), c_size_t),
    "cudapool_wake": (c_int, POINTER(c_char_p), c_size_t),
    "cudapool_enable_peer_access": (c_int, c_int, c_int),
    "cudapool_onnxruntime_alloc_for": (c_void_p, c_int),
    "cudapool_internal_serve_cupy": (c_int,),
    "cudapool_internal_get_settings": (c_int, POINTER(Settings), TextSink, c_void_p),
    "cudapool_internal_apply_settings": (c_int, c_char_p),
    "cudapool_internal_set_stack_adder": (None, StackAdder),
    "cudapool_internal_give_snapshot": (None, c_void_p, c_char_p, c_size_t),
    "cudapool_internal_record_failure": (None,),
    "cudapool_internal_finish": (None, ctypes.c_bool),
    "cudapool_malloc": (c_size_t, c_size_t, c_int, c_void_p),
    "cudapool_internal_free_for_cupy": (None, c_void_p, c_void_p, c_int),
    "cudapool_empty_cache": (c_int,),
    "cudapool_host_empty_cache": (c_int,),
    "cudapool_internal_scope_open": (c_int, c_int, c_char_p, POINTER(c_void_p)),
    "cudapool_internal_scope_finish": (c_int, POINTER(c_void_p), POINTER(ScopeFigures), TextSink, c_void_p),
}


@functools.cache
def path() -> Path:
    """The library's file: the package's own, unless CUDAPOOL_LIBRARY names another."""
    return Path(os.environ.get("CUDAPOOL_LIBRARY") or NATIVE_DIR / "libcudapool.so").resolve()


@functools.cache
def load() -> ctypes.CDLL:
    """The library. Its calls release the interpreter's lock, since they may wait for the device."""
    try:
        library = ctypes.CDLL(str(path()))
    except OSError as error:
        raise RuntimeError(
            f"cudapool cannot load its library ({error}). "
            "Install the package with pip, or set CUDAPOOL_LIBRARY to a built libcudapool.so."
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def check(status: int) -> None:
    """Raises this thread's last error, unless `status` is success."""
    if status != 0:
        raise RuntimeError(f"cudapool: {load().cudapool_last_error().decode()}")


def store_result(owner: object, attribute: str, function: Callable[..., Any], *arguments: object) -> None:
    """`owner.attribute = function(*arguments)`, with no bytecode in between at which Ctrl-C could lose the result."""
    next(map(setattr, (owner,), (attribute,), itertools.starmap(function, (arguments,))))


def text_sink(texts: dict[None, bytes]) -> Any:
    """Puts the text that it gets in `texts`. A callback written in Python would swallow a Ctrl-C."""
    return TextSink(texts.__setitem__)


def stats(device: int) -> Stats:
    """A device's figures; all 0 if it was never used."""
    figures = Stats()
    check(load().cudapool_get_stats(device, figures, ctypes.sizeof(figures)))
    return figures
