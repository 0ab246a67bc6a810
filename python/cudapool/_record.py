"""Python stacks for the files of the `record` setting.

The library writes those files, but only PyTorch can read the stacks that it gathers, and only while the interpreter
runs. So each file gets its stacks here, right after it is written.
"""

import atexit
import ctypes
import multiprocessing.util
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cudapool import _library

_Snapshot = dict[str, Any]


def start(compiled: ctypes.CDLL) -> None:
    """Call it as CUDA starts."""
    import torch

    library, settings = _library.load(), _library.Settings()
    # Bad settings are for the first allocation to report.
    library.cudapool_internal_get_settings(settings, _library.TextSink(lambda *_: None), None)
    if settings.record_max_entries:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=settings.record_max_entries)
        compiled.cudapool_torch_keep_history()
        failure_path = library.cudapool_internal_get_failure_snapshot
        attach_observer = torch._C._cuda_attach_out_of_memory_observer  # type: ignore[attr-defined]
        attach_observer(lambda *_: _add_stacks_to_file_from(failure_path))
    atexit.register(_add_stacks_to_file_from, library.cudapool_internal_finish)
    # The forked children of multiprocessing run these, and no exit handler.
    multiprocessing.util.Finalize(None, _add_stacks_to_file_from, [library.cudapool_internal_finish], exitpriority=0)


def _add_stacks_to_file_from(send_path: Callable[[Any, None], None]) -> None:
    paths: list[Path] = []
    send_path(_library.TextSink(lambda _, path: paths.append(Path(os.fsdecode(path)))), None)
    for path in paths:
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            partial.write_bytes(pickle.dumps(_with_stacks(path), protocol=4))
            partial.replace(path)
        except (OSError, RuntimeError, MemoryError, pickle.UnpicklingError) as error:
            # The file is of use without them, and the job's own error must not be hidden.
            partial.unlink(missing_ok=True)
            print(f"cudapool: cannot add stacks to {path}: {error}", file=sys.stderr)


class _DataOnly(pickle.Unpickler):
    """Others may be able to write where the file lies."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _with_stacks(path: Path) -> _Snapshot:
    import torch

    with path.open("rb") as file:
        snapshot: _Snapshot = _DataOnly(file).load()
    stacks = {key: item.get("frames") for key, item in _items(torch.cuda.memory._snapshot())}
    # Equal stacks become one object, which the file then holds once. PyTorch has done that for frames.
    distinct: dict[tuple[int, ...], Any] = {}
    for key, item in _items(snapshot):
        if frames := stacks.get(key):
            item["frames"] = distinct.setdefault(tuple(map(id, frames)), frames)
    return snapshot


def _items(snapshot: _Snapshot) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Everything that may have a stack, each with a key that finds it in another snapshot of the same moment."""
    for segment in snapshot["segments"]:
        yield ("segment", segment["address"]), segment
        for block in segment["blocks"]:
            yield ("block", block["address"], block["requested_size"]), block
    for trace in snapshot["device_traces"]:
        for entry in trace:
            yield (entry["action"], entry.get("addr"), entry["size"], entry["time_us"]), entry
