"""Trains a model under `torch.compile(mode="reduce-overhead")`, with Inductor, Triton and CUDA graphs.

    tests/standin/run python tests/pytorch/compiled.py

Kernels are really compiled, which takes about a minute. The stand-in launches them, but they compute nothing.
"""

import ctypes
import os

import torch
from torch._inductor import cudagraph_trees

import cudapool.torch


def main() -> None:
    # Triton links against the driver, and would look for that in the system's folders only.
    os.environ["TRITON_LIBCUDA_PATH"] = os.path.dirname(os.environ["LD_PRELOAD"].split(":")[-1])
    cudapool.torch.install()
    model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 64)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # With the first setting, PyTorch compares the pool's live blocks with its own tensors at each step.
    checks = {"triton.slow_path_cudagraph_asserts": True, "triton.cudagraph_or_error": True, "compile_threads": 1}
    compiled, held_bytes = torch.compile(model, mode="reduce-overhead", dynamic=False), []
    with torch._inductor.config.patch(checks):
        # A second batch size makes a second branch, for which the pool is put back to a checkpoint.
        for batch_size in (512, 2048) * 6:
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            compiled(torch.empty(batch_size, 64, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            held_bytes.append(torch.cuda.memory_reserved())

    manager = cudagraph_trees.get_container(0).tree_manager
    assert manager is not None, "no graph was recorded"
    graphs = sum(1 + root.num_descendants() for root in manager.get_roots())
    assert graphs == 4, f"{graphs} graphs, not a forward and a backward one for each size"
    assert len(set(held_bytes[-6:])) == 1, f"replays must not take memory: {held_bytes}"
    assert ctypes.CDLL(None).standin_violation(0, None, 0) == 0, "a rule of the device was broken"
    print(f"{graphs} graphs recorded and replayed, with {held_bytes[-1] >> 20} MiB held")


if __name__ == "__main__":
    main()
