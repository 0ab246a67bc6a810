"""Compares pinned host memory from PyTorch's allocator and from `host_pool:True`: how much is held, and how fast.

    tests/standin/run python benches/pytorch/pinned.py

Each allocator gets a process, and they take turns, so that a busy machine slows both alike. They are forked with torch
loaded, since the addresses of its code alone shift the times by some percent. Both run on cudapool's device allocator.
The stand-in pins for free, so the total that was pinned is shown too: a GPU's driver charges by it. So are the
driver's calls that pin memory, for each buffer, in the second half of a program.
"""

import collections
import os
import random
import time
from multiprocessing.connection import Connection

import torch

import cudapool.torch
from turns import print_times, start_workers

MIB = 2**20
ROUNDS = 200
CALLS = 500
# The matrices of one layer of Llama 3 8B, in 16 bits, and the same again for two states in 32.
LAYER_BYTES = [elements * width for elements in (4096**2, 1024 * 4096, 14336 * 4096) for width in (2, 4, 4)]


def random_sizes(least_mib: int, most_mib: int, count: int) -> list[int]:
    return [random.Random(step).randrange(least_mib * MIB, most_mib * MIB) for step in range(count)]


# The sizes in order, and how many of the newest stay alive.
PROGRAMS: dict[str, tuple[list[int], int]] = {
    "129 MiB buffers": ([129 * MIB] * 200, 8),
    "offloaded layers": (LAYER_BYTES * 80, 8 * len(LAYER_BYTES)),
    "a growing buffer": ([100 * MIB + step * MIB for step in range(500)], 1),
    "4 of 20 to 140 MiB": (random_sizes(20, 140, 2000), 4),
    "16 of 20 to 140 MiB": (random_sizes(20, 140, 2000), 16),
    "3 of 60 to 70 MiB": (random_sizes(60, 70, 2000), 3),
    "6 of 100 to 900 MiB": (random_sizes(100, 900, 500), 6),
    "64 of 2 to 30 MiB": (random_sizes(2, 30, 2000), 64),
}
# The sizes in turn, and whether a copy uses the block.
TIMED = {
    "4 KiB": ([4096] * CALLS, False),
    "129 MiB": ([129 * MIB] * CALLS, False),
    "4 KiB, copied": ([4096] * CALLS, True),
    "20 to 140 MiB": (random_sizes(20, 140, CALLS), False),
}


def pinning_calls() -> int:
    return int(torch.cuda.host_memory_stats()["num_host_alloc"])


def run_program(sizes: list[int], alive_max: int) -> tuple[float, float, float]:
    """The most held and the total pinned, each over peak live memory, and the late driver calls for each buffer."""
    torch.cuda.reset_accumulated_host_memory_stats()
    alive: collections.deque[torch.Tensor] = collections.deque()
    peak_bytes = held_bytes = early_calls = 0
    for step, size in enumerate(sizes):
        if step == len(sizes) // 2:
            early_calls = pinning_calls()
        if len(alive) == alive_max:
            alive.popleft()
        alive.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))
        peak_bytes = max(peak_bytes, sum(map(len, alive)))
        held_bytes = max(held_bytes, torch.cuda.host_memory_stats()["allocated_bytes.current"])
    pinned_bytes = torch.cuda.host_memory_stats()["allocated_bytes.allocated"]
    late_calls = pinning_calls() - early_calls
    alive.clear()
    torch._C._host_emptyCache()
    return held_bytes / peak_bytes, pinned_bytes / peak_bytes, late_calls / (len(sizes) // 2)


def time_calls(sizes: list[int], is_copied: bool) -> float:
    """Nanoseconds for an allocation and its free."""
    empty, byte, target = torch.empty, torch.uint8, torch.empty(sizes[0], dtype=torch.uint8, device="cuda")
    start = time.thread_time_ns()
    for size in sizes:
        block = empty(size, dtype=byte, pin_memory=True)
        if is_copied:
            target.copy_(block, non_blocking=True)
        del block
    return (time.thread_time_ns() - start) / CALLS


def serve(has_host_pool: bool, connection: Connection) -> None:
    os.environ["CUDAPOOL_ALLOC_CONF"] = f"host_pool:{has_host_pool}"
    cudapool.torch.install()
    torch.empty(1, device="cuda")
    while name := connection.recv():
        connection.send(run_program(*PROGRAMS[name]) if name in PROGRAMS else time_calls(*TIMED[name]))


def main() -> None:
    workers = start_workers(serve)
    print(f"{'':<26}{'PyTorch held':>14}{'pinned':>8}{'calls':>8}{'cudapool held':>14}{'pinned':>8}{'calls':>8}")
    for name in PROGRAMS:
        for worker in workers:
            worker.send(name)
        figures = (worker.recv() for worker in workers)
        print(
            f"{name:<26}"
            + "".join(f"{held - 1:>+14.1%}{pinned:>7.1f}x{calls:>8.2f}" for held, pinned, calls in figures)
        )

    print()
    print_times(workers, {name: name for name in TIMED}, ROUNDS)


if __name__ == "__main__":
    main()
