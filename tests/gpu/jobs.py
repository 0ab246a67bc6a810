"""Measures the named jobs under the allocator that this process has, and prints one result for each."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import dataclasses
import functools
import gc
import itertools
import json
import math
import os
import re
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing

import models
from comparison import JOBS, NO_TIME, RESULT_MARK, SEARCHES, STARTED_MARK, TASKS, Result
from models import Size, Steps

Job = Callable[[Size], Steps]
MIB = 2**20
# Enough to reach the longest input of `models.changing_lengths`.
TRIAL_STEPS = 5
# On a full device it may be cuBLAS that runs out, or the loading of a kernel.
LACK_OF_MEMORY = re.compile(
    r"out of memory|CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR)"
)
# Work is not begun this near the deadline: being stopped there counts as a hang.
MARGIN_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Scale:
    size: Size
    steps: int
    # A job takes fewer steps on a GPU that would need longer.
    seconds_max: float
    # What is left of the device while the largest batch is sought.
    room_bytes: int
    # The inputs' length meanwhile. Short ones make for large batches, and so for a fine comparison.
    trial_tokens: int


FULL = Scale(
    Size(width=768, layers=6, tokens=512, batch=4), steps=100, seconds_max=5, room_bytes=3072 * MIB, trial_tokens=128
)
QUICK = Scale(
    Size(width=64, layers=1, tokens=256, batch=1), steps=4, seconds_max=5, room_bytes=256 * MIB, trial_tokens=2048
)


class OutOfTime(Exception):
    pass


def check_time(deadline: float) -> None:
    if time.time() > deadline - MARGIN_SECONDS:
        raise OutOfTime


def start_afresh() -> None:
    gc.collect()
    torch.cuda.synchronize()
    # They would keep an earlier job's segments, which this one could then use unseen.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.manual_seed(0)


def is_usable() -> bool:
    """A kernel's fault, or a capture that was left open, spoils the context for every later job."""
    try:
        start_afresh()
    except RuntimeError:
        return False
    return True


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def measure(name: str, job: Job, scale: Scale) -> Result:
    start_afresh()
    result, free_before_bytes = Result(name), free_bytes()
    steps = job(scale.size)
    # The first step also builds the model and loads kernels, so it is not timed.
    result.losses.append(next(steps).item())
    while len(result.step_seconds) < scale.steps and sum(result.step_seconds) < scale.seconds_max:
        start = time.perf_counter()
        loss = next(steps)
        torch.cuda.synchronize()
        result.step_seconds.append(time.perf_counter() - start)
        result.losses.append(loss.item())
        # Each of the allocators keeps its cache, so what it holds after a step is its peak.
        result.peak_bytes = max(result.peak_bytes, free_before_bytes - free_bytes())
    return result


@contextlib.contextmanager
def all_taken_but(room_bytes: int) -> Iterator[None]:
    """Fills the device behind the allocator's back, so that it meets the driver's own refusals."""
    start_afresh()
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    spare_bytes = free_bytes() - room_bytes
    if spare_bytes > 0 and (code := driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(spare_bytes))):
        raise RuntimeError(f"cannot fill the device: CUDA error {code}")
    try:
        yield
    finally:
        if address.value:
            driver.cuMemFree_v2(address)


def largest_batch(job: Job, scale: Scale, deadline: float) -> int:
    def fits(batch: int) -> bool:
        check_time(deadline)
        start_afresh()
        try:
            for _ in itertools.islice(
                job(dataclasses.replace(scale.size, batch=batch, tokens=scale.trial_tokens)), TRIAL_STEPS
            ):
                pass
        except RuntimeError as error:
            if not LACK_OF_MEMORY.search(str(error)):
                raise
            return False
        return True

    with all_taken_but(scale.room_bytes):
        fitting, failing = 0, scale.size.batch
        while fits(failing):
            fitting, failing = failing, 2 * failing
        while failing - fitting > 1:
            middle = (fitting + failing) // 2
            fitting, failing = (middle, failing) if fits(middle) else (fitting, middle)
    return fitting


def start_receiver() -> Connection:
    """Forked before CUDA starts, which saves importing torch again. It ends when this process does."""
    ours, theirs = torch.multiprocessing.Pipe()
    if os.fork() == 0:
        try:
            ours.close()
            torch.set_num_threads(1)
            models.receive(theirs)
        finally:
            os._exit(0)
    theirs.close()
    return ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("backend", help="what torch.cuda.get_allocator_backend() has to say")
    parser.add_argument("--deadline", type=float, default=math.inf, help="in seconds since 1970")
    parser.add_argument("jobs", nargs="+", choices=TASKS)
    options = parser.parse_args()
    scale = QUICK if options.quick else FULL
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    sender = functools.partial(models.another_process, receiver=start_receiver())
    functions: list[Job] = [models.fixed_shapes, models.changing_shapes, models.generation]
    functions += [models.side_stream, models.graph, sender, models.nccl]
    jobs = dict(zip(JOBS, functions, strict=True))

    torch.backends.cuda.matmul.allow_tf32 = True
    computes = torch.ones(1).cuda().add_(1).item() == 2
    if torch.cuda.get_allocator_backend() != options.backend:
        raise SystemExit(f"the allocator is {torch.cuda.get_allocator_backend()}, not {options.backend}")
    # Each mark starts a line, whatever a library has left unfinished.
    print(f"\n{STARTED_MARK}", flush=True)
    for name in options.jobs:
        try:
            check_time(options.deadline)
            if name in SEARCHES:
                result = Result(name, largest_batch=largest_batch(jobs[SEARCHES[name]], scale, options.deadline))
            else:
                result = measure(name, jobs[name], scale)
                result.losses = result.losses if computes or jobs[name] is sender else []
        except OutOfTime:
            result = Result(name, error=NO_TIME, was_run=False)
        except Exception as error:  # noqa: BLE001 - whatever went wrong is the result
            result = Result(name, error=traceback.format_exception_only(error)[0].splitlines()[0])
        print(f"\n{RESULT_MARK}{json.dumps(dataclasses.asdict(result))}", flush=True)
        if result.error and not is_usable():
            os._exit(0)


if __name__ == "__main__":
    main()
