"""Gives tasks to `worker.py` under one allocator, and gathers the results. A crash or a hang costs one task."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from session import FAILED, NO_TIME, VIOLATION_MARK, Clock, Report

# What matters most comes first. NCCL comes last, because its buffers would count as the context's.
JOBS = (
    *("streams", "cuDNN", "attention", "dependent launch", "torch.compile"),
    *("cuDNN attention", "fixed shapes", "generation", "graph", "NCCL"),
)
DEFAULT, EXPANDABLE, CUDAPOOL = "PyTorch", "expandable", "cudapool"
RESULT_MARK, STARTED_MARK = "result: ", "started: "
COMMAND_VARIABLE = "CUDAPOOL_COMMAND_UNDER_TEST"
_MAKE_ROOM_VARIABLE = "CUDAPOOL_MAKE_ROOM"
# How faulthandler starts the stacks of a task that has run past its limit.
_HANG_MARK = "Timeout ("
_OUTPUT_LINES_KEPT = 20
# What the machine lacks, as against a fault of cudapool's.
_CANNOT_INSTALL = re.compile(
    r"needs a C\+\+ compiler|cudapool supports torch|needs the Python package|cannot write its|spill_mb"
)


@dataclass
class Result:
    name: str
    error: str | None = None
    # False if the error is only that the machine or the time did not allow the task.
    was_run: bool = True
    # What a check of a feature saw.
    seen: str = ""
    # False on the stand-in driver, where the next four say nothing.
    kernels_compute: bool = True
    losses: list[float] = field(default_factory=list)
    # Of every bit of the final weights.
    checksum: int = 0
    # How many blocks of a dependent kernel started before their predecessor had ended.
    early_starts: int | None = None
    step_seconds: list[float] = field(default_factory=list)
    peak_live_bytes: int = 0
    peak_held_bytes: int = 0
    # The least that any allocator could run the job in.
    needed_bytes: int = 0
    # What the driver had given to the process, beyond the allocator's memory.
    context_bytes: int = 0
    limit_bytes: int = 0
    # Both count only the job's own steps, up to the last that was timed.
    retries: int = 0
    unforced_moves: int = 0
    page_moves: int = 0


def worker_command(allocator: str, limits_bytes: Mapping[str, int], quick: bool) -> list[str]:
    backend = "cudapool" if allocator == CUDAPOOL else "native"
    program = [sys.executable, str(Path(__file__).with_name("worker.py"))]
    return [*program, *(["--quick"] if quick else []), backend, json.dumps(limits_bytes)]


def result_in(line: str) -> Result | None:
    return Result(**json.loads(line.removeprefix(RESULT_MARK))) if line.startswith(RESULT_MARK) else None


@dataclass(frozen=True)
class Workers:
    report: Report
    command: str
    quick: bool

    def run(
        self,
        clock: Clock,
        allocator: str,
        limits_bytes: Mapping[str, int],
        on_result: Callable[[Result], None] = lambda _: None,
        settings: str = "",
    ) -> dict[str, Result]:
        """Runs each task at its limit, or with none for 0. If one ends the process, another takes up the rest."""
        results: dict[str, Result] = {}
        output: list[str] = []

        def finish(result: Result) -> None:
            results[result.name] = result
            on_result(result)

        def hear(line: str) -> None:
            if result := result_in(line):
                finish(result)
            elif line.startswith(VIOLATION_MARK):
                self.report.verdict(allocator, FAILED, line)
            elif line:
                output.append(line)
                if line.startswith(STARTED_MARK):
                    self.report.write(f"{allocator} {line}")

        launcher = [self.command, "run", "--quiet", "--"] if allocator == CUDAPOOL else []
        variables = {"CUDAPOOL_ALLOC_CONF": settings, COMMAND_VARIABLE: self.command}
        if allocator == EXPANDABLE:
            variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        if set(limits_bytes) <= set(JOBS):
            # The stand-in would fill the host's memory with weights that mean nothing. A GPU's driver ignores this.
            variables["STANDIN_COPY_LIMIT"] = "4096"
        while left := {name: limit for name, limit in limits_bytes.items() if name not in results}:
            output.clear()
            ending = clock.run([*launcher, *worker_command(allocator, left, self.quick)], variables, hear)
            unreported = [name for name in left if name not in results]
            if ending == NO_TIME:
                lost = [Result(name, NO_TIME, was_run=False) for name in unreported]
            elif not any(line.startswith(STARTED_MARK) for line in output):
                self.report.write("\n".join(output[-_OUTPUT_LINES_KEPT:]))
                lack = next(filter(_CANNOT_INSTALL.search, reversed(output)), None)
                if allocator == CUDAPOOL and not lack and os.environ.get(_MAKE_ROOM_VARIABLE) != "0":
                    # Its wrappers around the driver are the likeliest cause, and no question depends on them.
                    self.report.verdict("start", FAILED, f"{ending}; from here on, {_MAKE_ROOM_VARIABLE}=0")
                    os.environ[_MAKE_ROOM_VARIABLE] = "0"
                    continue
                lost = [Result(name, f"it did not start: {lack or ending}", was_run=not lack) for name in unreported]
            # The process leaves early, and with success, after a task's error, which may have spoilt its context.
            elif ending or len(unreported) == len(left):
                hang = next((at for at, line in enumerate(output) if line.startswith(_HANG_MARK)), None)
                told = output[-_OUTPUT_LINES_KEPT:] if hang is None else output[hang:][:_OUTPUT_LINES_KEPT]
                self.report.write("\n".join(told))
                cause = (ending or "it gave no result") if hang is None else "it hung, and was stopped"
                lost = [Result(name, cause) for name in unreported[:1]]
                if not unreported:
                    self.report.verdict(f"{allocator} at exit", FAILED, cause)
            else:
                lost = []
            for result in lost:
                finish(result)
        return results
