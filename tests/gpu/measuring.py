"""Runs one job at a limit: it warms up, is timed, and under cudapool ends with pages forced to move at every step."""

from __future__ import annotations

import contextlib
import gc
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import jobs
from tasks import Result

# A job that runs out of memory starts again with this much more, so that it still gives its losses and its times.
LOOSENING_FACTOR, TRIES_MAX = 1.15, 6


@dataclass(frozen=True)
class Scale:
    size: jobs.Size
    timed_steps: int
    stirred_steps: int


FULL = Scale(jobs.Size(width=1024, layers=8, tokens=1024, batch=16, shapes=8), timed_steps=32, stirred_steps=8)
QUICK = Scale(replace(FULL.size, layers=1, shapes=2), timed_steps=2, stirred_steps=1)


def start_afresh(limit_bytes: int) -> None:
    gc.collect()
    torch.cuda.synchronize()
    # They would keep an earlier job's segments, which this one could then use unseen.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / torch.cuda.mem_get_info()[1] or 1.0))
    torch.manual_seed(0)


def figure(name: str) -> int:
    return int(torch.cuda.memory_stats()[name])


def page_moves() -> int:
    if torch.cuda.get_allocator_backend() != "cudapool":
        return 0
    import cudapool

    return int(cudapool.metrics()["page_moves"])


def idle_bytes_of_graphs() -> int:
    """No tensor lies there, and yet nothing else may use them."""
    segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    return sum(it["total_size"] - it["allocated_size"] for it in segments if tuple(it["segment_pool_id"]) != (0, 0))


def stir(spare_bytes: int) -> list[tuple[int, Tensor]]:
    """Moves pages within the stream, where nothing but its order protects them, and leaves NaNs in them.

    Six blocks take most of the spare memory. Four are freed, and a block that fits neither gap needs their pages.
    Returns what was written to each block that stayed, with the least and the greatest value that a kernel read there.
    """
    count = spare_bytes // 8 // 4
    blocks = {-mark: torch.full((count,), -mark, dtype=torch.int32, device="cuda") for mark in range(1, 7)}
    blocks = {mark: block for mark, block in blocks.items() if mark % 3 == 0}
    blocks[-7] = torch.full((count * 7 // 2,), -7, dtype=torch.int32, device="cuda")
    return [(mark, end) for mark, block in blocks.items() for end in block.aminmax()]


@dataclass
class NeedsNewProcess(Exception):
    """A request was refused and the job went on. cuDNN then keeps a slower plan, which rounds differently."""

    limit_bytes: int


def measure(name: str, scale: Scale, limit_bytes: int, kernels_compute: bool) -> Result:
    jobs.make_deterministic()
    for _ in range(TRIES_MAX):
        start_afresh(limit_bytes)
        try:
            if result := attempt(name, scale, limit_bytes, kernels_compute):
                return result
            went_on = True
        except RuntimeError:
            # cuDNN turns the allocator's error into one of its own.
            if not limit_bytes or not figure("num_ooms"):
                raise
            went_on = figure("num_ooms") > 1
        limit_bytes = int(limit_bytes * LOOSENING_FACTOR)
        if went_on and 0 < limit_bytes < torch.cuda.mem_get_info()[1]:
            raise NeedsNewProcess(limit_bytes)
    raise RuntimeError(f"it ran out of memory at each of {TRIES_MAX} limits")


def attempt(name: str, scale: Scale, limit_bytes: int, kernels_compute: bool) -> Result | None:
    """None if a request was refused and the job went on."""
    result, losses, found, refused_stirs = Result(name, limit_bytes=limit_bytes), [], [], 0
    with contextlib.closing(jobs.BY_NAME[name](scale.size)) as steps:
        # The first step of each shape loads kernels and makes plans, so it is not timed.
        for index in range(scale.size.shapes + scale.timed_steps):
            start = time.perf_counter()
            losses.append(next(steps).loss)
            torch.cuda.synchronize()
            if index >= scale.size.shapes:
                result.step_seconds.append(time.perf_counter() - start)
        result.retries, result.unforced_moves = figure("num_alloc_retries"), page_moves()
        first_peaks = [figure(f"{kind}_bytes.all.peak") for kind in ("allocated", "requested", "reserved")]
        torch.cuda.reset_peak_memory_stats()

        # With no wait between these steps, the host runs ahead of the device.
        graphs_bytes = idle_bytes_of_graphs()
        for _ in range(scale.stirred_steps):
            if limit_bytes and torch.cuda.get_allocator_backend() == "cudapool":
                try:
                    found += stir(limit_bytes - graphs_bytes - torch.cuda.memory_allocated())
                except torch.OutOfMemoryError:
                    refused_stirs += 1
            losses.append(next(steps).loss)
        last = next(steps)
        torch.cuda.synchronize()

        result.needed_bytes = max(first_peaks[0], figure("allocated_bytes.all.peak") + graphs_bytes)
        result.peak_live_bytes = max(first_peaks[1], figure("requested_bytes.all.peak"))
        result.peak_held_bytes = max(first_peaks[2], figure("reserved_bytes.all.peak"))
        result.page_moves = page_moves()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        result.context_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()
        if kernels_compute:
            if damaged := [(mark, value) for mark, end in found if (value := end.item()) != mark]:
                raise AssertionError(f"blocks on moved pages were damaged; written and found: {damaged[:4]}")
            result.losses = [loss.item() for loss in (*losses, last.loss)]
            # A loss is a mean, in which a few wrong words can vanish.
            result.checksum = sum(int(it.detach().cpu().flatten().view(torch.int32).sum()) for it in last.state)
            result.early_starts = None if last.early_starts is None else int(last.early_starts.cpu().sum())
    return result if figure("num_ooms") == refused_stirs else None
