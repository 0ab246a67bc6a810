"""Two worker processes, PyTorch's and cudapool's, that take turns so that a busy machine slows both alike."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection


def start_workers(serve: Callable[[bool, Connection], None]) -> list[Connection]:
    """`serve` is told whether it is cudapool's, and answers each message on its connection."""
    # The workers inherit one core: the cores of a shared machine can differ in speed by a factor of two.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    workers = []
    for is_ours in (False, True):
        near, far = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=(is_ours, far), daemon=True).start()
        far.close()
        workers.append(near)
    return workers


def print_times(workers: list[Connection], messages: Mapping[str, object], rounds: int) -> None:
    """A row for each message, with the median of the nanoseconds that each worker answers."""
    print(f"{'ns per call':<16}{'PyTorch':>10}{'cudapool':>10}{'ratio':>8}")
    for name, message in messages.items():
        times_ns = []
        for _ in range(rounds):
            for worker in workers:
                worker.send(message)
                times_ns.append(worker.recv())
        native, pooled = statistics.median(times_ns[0::2]), statistics.median(times_ns[1::2])
        print(f"{name:<16}{native:>10.0f}{pooled:>10.0f}{pooled / native:>8.2f}")
