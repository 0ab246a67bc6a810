"""Carries out the named tasks under the allocator that this process has, and prints one result for each."""

from __future__ import annotations

import argparse
import dataclasses
import faulthandler
import gc
import json
import os
import sys
import traceback

import torch

import features
import measuring
from jobs import Lacking, make_deterministic
from tasks import JOBS, RESULT_MARK, STARTED_MARK, Result

# A task that takes longer has hung. Most take a few seconds, once their libraries have been read from the disk.
SECONDS_MAX = 60
COMPILING_SECONDS_MAX = {"torch.compile": 120}


def tell(mark: str, text: str) -> None:
    # Each mark starts a line, whatever a library has left unfinished.
    print(f"\n{mark}{text}", flush=True)


def describe_process() -> str:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    bare_mib = (total_bytes - free_bytes - torch.cuda.memory_reserved()) >> 20
    package = f", {os.path.dirname(str(sys.modules['cudapool'].__file__))}" if "cudapool" in sys.modules else ""
    return f"torch {torch.__version__}, a bare context of {bare_mib} MiB{package}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("backend", help="what torch.cuda.get_allocator_backend() has to say")
    parser.add_argument("limits_bytes", type=json.loads, help="a JSON object of each task's limit, or 0 for none")
    options = parser.parse_args()
    faulthandler.enable()
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", NCCL_SOCKET_IFNAME="lo", TORCHINDUCTOR_COMPILE_THREADS="1")
    faulthandler.dump_traceback_later(SECONDS_MAX, exit=True)
    kernels_compute = torch.ones(1).cuda().add_(1).item() == 2
    if torch.cuda.get_allocator_backend() != options.backend:
        raise SystemExit(f"the allocator is {torch.cuda.get_allocator_backend()}, not {options.backend}")
    tell(STARTED_MARK, describe_process())
    faulthandler.cancel_dump_traceback_later()
    if set(options.limits_bytes) <= set(JOBS):
        # It imports PyTorch's compiler, which from a cold disk could pass for a hang.
        make_deterministic()
    # The collector then has little to look through, each time that it is called.
    gc.freeze()

    for index, (name, limit_bytes) in enumerate(options.limits_bytes.items()):
        faulthandler.dump_traceback_later(COMPILING_SECONDS_MAX.get(name, SECONDS_MAX), exit=True)
        try:
            if name in JOBS:
                scale = measuring.QUICK if options.quick else measuring.FULL
                result = measuring.measure(name, scale, limit_bytes, kernels_compute)
            else:
                measuring.start_afresh(0)
                result = Result(name, seen=features.CHECKS[name](kernels_compute))
        except measuring.NeedsNewProcess as need:
            left = dict(list(options.limits_bytes.items())[index:]) | {name: need.limit_bytes}
            os.execv(sys.executable, [sys.executable, *sys.argv[:-1], json.dumps(left)])
        except Lacking as lack:
            result = Result(name, str(lack), was_run=False)
        except Exception as error:  # noqa: BLE001 - whatever went wrong is the result
            ours = [it for it in traceback.extract_tb(error.__traceback__) if it.filename.startswith(sys.path[0])]
            place = f"{os.path.basename(ours[-1].filename)}:{ours[-1].lineno}"
            result = Result(name, f"{type(error).__name__} at {place}: {' '.join(str(error).split())[:400]}")
        result.kernels_compute = kernels_compute
        tell(RESULT_MARK, json.dumps(dataclasses.asdict(result)))
        # A kernel's fault, or a capture that was left open, spoils the context for every later task.
        if result.error and result.was_run:
            os._exit(0)


if __name__ == "__main__":
    main()
