"""Runs the tests in PyTorch's `test_cuda.py` on both allocators. `own-tests` installs that file and starts this.

The stand-in computes nothing, so comparisons of device tensors are skipped, and some tests still fail on both.
One that passes on PyTorch's allocator must pass on cudapool, unless `placement.toml` says which detail
of PyTorch's placement it asserts.
"""

import gc
import importlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import tomllib

ABOUT_MEMORY = r"mem|alloc|stream|event|graph|oom|TestBlockStateAbsorption|TestCudaMallocAsync"
# These compute for minutes on the host, start further interpreters, or need libraries that the stand-in lacks.
LEFT_OUT = (
    "Optims|Autocast|rng_distributions|leak_detection"
    "|_on_import|graph_error$|background_threads"
    "|nvml|amdsmi|cudnn|cpp_memory"
)
SECONDS_MAX = 120


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]


def refuse_downloads(event: str, _: object) -> None:
    if event == "urllib.Request":
        raise RuntimeError("these tests may not use the network")


def build_pool_allocator(cpp_sources: str, **_: object) -> str:
    """In place of `load_inline`, which takes a minute and a CUDA toolkit for two functions of three lines."""
    prelude = """
    #include <cstddef>
    extern "C" int cudaMalloc(void**, size_t), cudaFree(void*);
    #define cudaMallocManaged cudaMalloc
    #define C10_CUDA_CHECK
    #define C10_EXPORT
    """
    library = os.path.join(tempfile.mkdtemp(dir="built"), "allocator.so")
    source = prelude + re.sub(r"#include .*", "", cpp_sources)
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=source, text=True, check=True)
    return library


def load_tests() -> unittest.TestSuite:
    """Fits PyTorch's helpers to the stand-in, and to a test file of an older release."""
    import torch

    def unless_computed(check: Callable[..., None]) -> Callable[..., None]:
        def checked(test: object, *values: object, **options: object) -> None:
            if not any(isinstance(value, torch.Tensor) and value.is_cuda for value in values):
                check(test, *values, **options)

        return checked

    helpers: Any = importlib.import_module("torch.testing._internal.common_utils")
    for name in ("assertEqual", "assertNotEqual", "assertTrue"):
        setattr(helpers.TestCase, name, unless_computed(getattr(helpers.TestCase, name)))
    # The file uses this decorator with and without brackets, which newer releases refuse.
    helpers.serialTest = lambda test=None: test if callable(test) else lambda test: test
    vars(importlib.import_module("torch.utils.cpp_extension"))["load_inline"] = build_pool_allocator
    # Their default formatter downloads a script and runs it.
    sys.addaudithook(refuse_downloads)
    for draw in (torch.cuda._memory_viz.segments, torch.cuda._memory_viz.memory):
        draw.__defaults__ = (str,)
    module = importlib.import_module("test_cuda")
    del module.load_tests  # It is for PyTorch's own runner.
    return unittest.defaultTestLoader.loadTestsFromModule(module)


def turn(test: unittest.TestCase) -> int:
    if test.id().endswith("test_memory_plots"):
        return 0  # It fails if any segment still has a stack from an earlier test.
    # `expandable_segments` cannot be unset.
    return 2 if re.search("_expandable|raises_oom|_settings", test.id()) else 1


def work(uses_cudapool: bool, pattern: str, done: set[str], parent: Connection) -> None:
    """Sends each test's name, and then why it did not pass, or "" if it did."""
    import torch

    for output in (1, 2):
        os.dup2(os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), output)
    if uses_cudapool:
        importlib.import_module("cudapool.torch").install()
    tests = sorted(flatten(load_tests()), key=turn)
    gc.freeze()
    for test in tests:
        name = test.id().removeprefix("test_cuda.")
        if name not in done and re.search(pattern, name, re.IGNORECASE) and not re.search(LEFT_OUT, name):
            parent.send(name)
            signal.alarm(SECONDS_MAX)
            result = unittest.TestSuite([test]).run(unittest.TestResult())
            parent.send("".join(text for _, text in result.errors + result.failures + result.skipped))
            gc.collect()
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()


def outcomes(uses_cudapool: bool, pattern: str) -> dict[str, str]:
    """A crash fails its test, and a new process goes on with the rest."""
    found: dict[str, str] = {}
    while True:
        reader, writer = multiprocessing.Pipe(duplex=False)
        known = len(found)
        worker = multiprocessing.Process(target=work, args=(uses_cudapool, pattern, set(found), writer))
        worker.start()
        writer.close()
        try:
            while True:
                name = reader.recv()
                found[name] = "the process ended"
                found[name] = reader.recv()
        except EOFError:
            worker.join()
        if worker.exitcode == 0:
            return found
        if len(found) == known:
            sys.exit(f"The tests could not be run: see {Path('output.log').absolute()}")


def main() -> int:
    excused = tomllib.loads(Path(__file__).with_name("placement.toml").read_text())
    stock = outcomes(False, sys.argv[1] if len(sys.argv) > 1 else ABOUT_MEMORY)
    passing = [name for name, failure in stock.items() if not failure]
    ours = outcomes(True, "^(" + "|".join(map(re.escape, passing)) + ")$")
    faults = 0
    for name in passing:
        reason = excused.get(name.partition(".")[2])
        if ours[name] and reason:
            print(f"differs  {name}: {reason}")
        elif ours[name] or reason:
            print(f"FAILED   {name}\n{ours[name] or 'It passes now: take it out of placement.toml.'}")
            faults += 1
    same = sum(not ours[name] for name in passing)
    print(f"{len(passing)} of {len(stock)} pass on PyTorch's allocator, and {same} of those on cudapool")
    return int(faults > 0 or not passing)


if __name__ == "__main__":
    sys.exit(main())
