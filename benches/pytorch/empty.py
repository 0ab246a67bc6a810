"""Times `torch.empty` plus its free on PyTorch's allocator and on cudapool.

    tests/standin/run python benches/pytorch/empty.py

Each allocator gets a process, and they take turns, so that a busy machine slows both alike.
"""

import random
import time
from multiprocessing.connection import Connection

from turns import print_times, start_workers

ROUNDS = 100
CALLS = 5000
LIVE_TENSORS = 1000
CASES = {
    "4 KiB": [4 << 10],
    "16 MiB": [16 << 20],
    "mixed": [random.Random(i).randrange(1, 1 << i) for i in range(9, 25)],
}


def serve(with_cudapool: bool, connection: Connection) -> None:
    import torch

    if with_cudapool:
        import cudapool.torch

        cudapool.torch.install()
    empty, byte, device = torch.empty, torch.uint8, torch.device("cuda")
    # As in a model: many live tensors, with holes between them.
    sizes = CASES["mixed"]
    live = [empty(sizes[i % len(sizes)], dtype=byte, device=device) for i in range(3 * LIVE_TENSORS // 2)]
    del live[::3]
    while sizes := connection.recv():
        requests = sizes * (CALLS // len(sizes))
        start = time.thread_time_ns()
        for size in requests:
            empty(size, dtype=byte, device=device)
        connection.send((time.thread_time_ns() - start) / len(requests))


def main() -> None:
    print_times(start_workers(serve), CASES, ROUNDS)


if __name__ == "__main__":
    main()
