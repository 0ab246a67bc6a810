"""Runs `jobs.py` under each allocator in turn, and judges what comes back."""

from __future__ import annotations

import json
import math
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from session import FAILED, OK, SKIPPED, Clock, Report

JOBS = ("fixed shapes", "changing shapes", "generation", "side stream", "graph", "another process", "NCCL")
# They fill the device and take longest, so they come last, where a failure costs no other result.
SEARCHES = {f"batch, {job}": job for job in JOBS[:3]}
TASKS = (*JOBS, *SEARCHES)
DEFAULT, EXPANDABLE, CUDAPOOL = "PyTorch", "PyTorch, expandable", "cudapool"
RESULT_MARK, STARTED_MARK = "result: ", "started"
NO_TIME = "no time was left"
# The algorithms are deterministic, so the bits should agree. This allows for a library that picks its kernel by
# the memory that is free.
_LOSS_TOLERANCE = 1e-4
# Kernels that load while the device is full take a little of the room, and not the same in each process.
_BATCH_TOLERANCE = 0.02
_OUTPUT_LINES_KEPT = 8
# What the machine lacks, as against a fault of cudapool's.
_CANNOT_INSTALL = re.compile(
    r"needs a C\+\+ compiler|cudapool supports torch|needs the Python package|cannot write its"
)


@dataclass
class Result:
    job: str
    error: str | None = None
    was_run: bool = True
    # Empty where kernels compute nothing.
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    largest_batch: int = 0


def run_jobs(report: Report, clock: Clock, allocator: str, command: str, quick: bool) -> dict[str, Result]:
    """One process runs all the jobs. If a job kills it, another takes up the rest."""
    results: dict[str, Result] = {}
    output: list[str] = []

    def hear(line: str) -> None:
        if line.startswith(RESULT_MARK):
            result = Result(**json.loads(line[len(RESULT_MARK) :]))
            results[result.job] = result
            report.write(f"{allocator + ', ' + result.job:<44}{row(result)}")
        elif line.startswith("standin:"):
            report.verdict(FAILED, allocator, line)
        elif line:
            output.append(line)

    def give_up(cause: str, was_run: bool) -> dict[str, Result]:
        return {task: results.get(task) or Result(task, error=cause, was_run=was_run) for task in TASKS}

    launcher = [command, "run", "--"] if allocator == CUDAPOOL else []
    program = [sys.executable, "-B", str(Path(__file__).with_name("jobs.py")), *(["--quick"] if quick else [])]
    # PyTorch reads several variables, and cudapool falls back on them.
    settings = "expandable_segments:True" if allocator == EXPANDABLE else ""
    variables = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), settings)
    backend = "cudapool" if allocator == CUDAPOOL else "native"
    while (left := [job for job in TASKS if job not in results]) and clock.has_time():
        output.clear()
        deadline = ["--deadline", str(time.time() + clock.seconds_left())]
        ending = clock.run([*launcher, *program, backend, *deadline, *left], variables, hear)
        if STARTED_MARK not in output:
            report.write("\n".join(output[-_OUTPUT_LINES_KEPT:]))
            lack = next(filter(_CANNOT_INSTALL.search, output), None)
            return give_up(f"it did not start: {lack or ending}", was_run=allocator == CUDAPOOL and not lack)
        unreported = [job for job in left if job not in results]
        # The process leaves early, and with success, if a job's error has spoilt its CUDA context.
        if ending or unreported == left:
            report.write("\n".join(output[-_OUTPUT_LINES_KEPT:]))
            job = unreported[0] if unreported else left[-1]
            results[job] = Result(job, error=ending or "it gave no result")
    return give_up(NO_TIME, was_run=False)


def percentile(samples: Sequence[float], rank: int) -> float:
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def row(result: Result) -> str:
    if result.error:
        return f"  {result.error}"
    if result.job in SEARCHES:
        return f"{result.largest_batch:>45}"
    median_ms, tail_ms = (1e3 * percentile(result.step_seconds, rank) for rank in (50, 99))
    return f"{median_ms:>10.2f}{tail_ms:>10.2f}{result.peak_bytes >> 20:>10}"


def agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Over the steps that both took in their time."""
    return bool(ours and theirs) and all(
        math.isfinite(a) and math.isclose(a, b, rel_tol=_LOSS_TOLERANCE) for a, b in zip(ours, theirs, strict=False)
    )


def judge(default: Result, expandable: Result, ours: Result) -> tuple[str, str]:
    """PyTorch's default allocator is the reference. A failure of its expandable segments is not ours."""
    if not ours.was_run:
        return SKIPPED, str(ours.error)
    # An error is excused only if PyTorch's own allocator has met one too.
    if ours.error and not (default.error and default.was_run):
        return FAILED, ours.error
    if default.error:
        return SKIPPED, f"PyTorch's own allocator gave no result: {default.error}"
    return (judge_batch if ours.job in SEARCHES else judge_losses)(default, expandable, ours)


def judge_batch(default: Result, expandable: Result, ours: Result) -> tuple[str, str]:
    best = max(default.largest_batch, expandable.largest_batch)
    if not best:
        return SKIPPED, "no batch fits under PyTorch"
    status = OK if ours.largest_batch >= (1 - _BATCH_TOLERANCE) * best else FAILED
    return status, f"{ours.largest_batch} fit, and {best} in the better of PyTorch's modes"


def judge_losses(default: Result, expandable: Result, ours: Result) -> tuple[str, str]:
    if not default.losses and not ours.losses:
        return SKIPPED, "it ran with no error, but kernels compute nothing here, so there are no losses to compare"
    if not all(map(math.isfinite, default.losses)):
        return SKIPPED, "the losses are not finite under PyTorch's own allocator"
    count = min(len(ours.losses), len(default.losses))
    modes_differ = not expandable.error and not agree(expandable.losses, default.losses)
    if not agree(ours.losses, default.losses):
        ends = f"they end {ours.losses[:count][-3:]}, and under PyTorch {default.losses[:count][-3:]}"
        doubt = "; those of its two modes differ too, so the job may not be deterministic here" if modes_differ else ""
        return FAILED, f"the losses differ: {ends}{doubt}"
    exactly = ", bit for bit" if ours.losses[:count] == default.losses[:count] else ""
    seen = f"{count} losses agree with PyTorch's{exactly}"
    if expandable.error:
        return OK, f"{seen}; expandable segments gave no result"
    if modes_differ:
        return OK, f"{seen}; those of expandable segments DO NOT"
    ratio = percentile(ours.step_seconds, 50) / percentile(expandable.step_seconds, 50)
    return OK, f"{seen}; the median step takes {ratio:.3f} times that of expandable segments"


def compare(report: Report, clock: Clock, command: str, quick: bool) -> None:
    report.write(f"{'':<44} median ms    99% ms  peak MiB  largest batch")
    allocators = (DEFAULT, EXPANDABLE, CUDAPOOL)
    results = [
        # cudapool gets a share more, since it may have to compile its class.
        run_jobs(report, clock.share(share), allocator, command, quick)
        for allocator, share in zip(allocators, (1 / 3.5, 1 / 2.5, 1), strict=True)
    ]
    report.write()
    for job in TASKS:
        status, detail = judge(*(by_job[job] for by_job in results))
        report.verdict(status, job, detail)
