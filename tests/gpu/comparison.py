"""Runs `jobs.py` under each allocator in turn, and judges what comes back."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from session import FAILED, OK, SKIPPED, Clock, Report

JOBS = ("fixed shapes", "changing shapes", "generation", "side stream", "graph", "another process", "NCCL")
DEFAULT, EXPANDABLE, CUDAPOOL = "PyTorch", "PyTorch, expandable", "cudapool"
RESULT_MARK = "result: "
# The algorithms are deterministic, so the bits should agree. This allows for a library that picks its kernel by
# the memory that is free.
_LOSS_TOLERANCE = 1e-4
_OUTPUT_LINES_KEPT = 8


@dataclass
class Result:
    job: str
    error: str | None = None
    was_run: bool = True
    # Empty where kernels compute nothing.
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    largest_batch: int | None = None


def run_jobs(report: Report, clock: Clock, allocator: str, command: str, quick: bool) -> dict[str, Result]:
    """One process runs all the jobs. If a job kills it, another takes up the rest."""
    results: dict[str, Result] = {}
    output: list[str] = []

    def hear(line: str) -> None:
        if line.startswith(RESULT_MARK):
            result = Result(**json.loads(line[len(RESULT_MARK) :]))
            results[result.job] = result
            report.write(f"{allocator + ', ' + result.job:<38}{row(result)}")
        elif line.startswith("standin:"):
            report.verdict(FAILED, allocator, line)
        else:
            output.append(line)

    launcher = [command, "run", "--"] if allocator == CUDAPOOL else []
    program = [sys.executable, "-B", str(Path(__file__).with_name("jobs.py")), *(["--quick"] if quick else [])]
    # PyTorch reads several variables, and cudapool falls back on them.
    settings = "expandable_segments:True" if allocator == EXPANDABLE else ""
    variables = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), settings)
    backend = "cudapool" if allocator == CUDAPOOL else "native"
    while (left := [job for job in JOBS if job not in results]) and clock.has_time():
        output.clear()
        ending = clock.run([*launcher, *program, backend, *left], variables, hear)
        unreported = [job for job in left if job not in results]
        # The process leaves early, and with success, if a job's error has spoilt its CUDA context.
        if ending or unreported == left:
            report.write("\n".join(output[-_OUTPUT_LINES_KEPT:]))
            job = unreported[0] if unreported else left[-1]
            results[job] = Result(job, error=ending or "it gave no result")
    return {job: results.get(job) or Result(job, error="no time was left", was_run=False) for job in JOBS}


def percentile(samples: Sequence[float], rank: int) -> float:
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def row(result: Result) -> str:
    if result.error:
        return f"  {result.error}"
    median_ms, tail_ms = (1e3 * percentile(result.step_seconds, rank) for rank in (50, 99))
    batch = "" if result.largest_batch is None else result.largest_batch
    return f"{median_ms:>10.2f}{tail_ms:>10.2f}{result.peak_bytes >> 20:>10}{batch:>15}".rstrip()


def agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Over the steps that both took in their time."""
    return bool(ours and theirs) and all(
        math.isfinite(a) and math.isclose(a, b, rel_tol=_LOSS_TOLERANCE) for a, b in zip(ours, theirs, strict=False)
    )


def judge(default: Result, expandable: Result, ours: Result) -> tuple[str, str]:
    """PyTorch's default allocator is the reference. A failure of its expandable segments is not ours."""
    if not ours.was_run:
        return SKIPPED, "no time was left"
    if ours.error and not default.error:
        return FAILED, ours.error
    if default.error:
        return SKIPPED, f"PyTorch's own allocator gave no result: {default.error}"
    if not default.losses and not ours.losses:
        return SKIPPED, "it ran with no error, but kernels compute nothing here, so there are no losses to compare"
    if not agree(ours.losses, default.losses):
        return FAILED, f"the losses differ: they end {ours.losses[-3:]}, and under PyTorch {default.losses[-3:]}"
    count = min(len(ours.losses), len(default.losses))
    exactly = ", bit for bit" if ours.losses[:count] == default.losses[:count] else ""
    seen = f"{count} losses agree with PyTorch's{exactly}"
    if expandable.error:
        return OK, f"{seen}; expandable segments gave no result"
    if not agree(expandable.losses, default.losses):
        return OK, f"{seen}; those of expandable segments DO NOT"
    ratio = percentile(ours.step_seconds, 50) / percentile(expandable.step_seconds, 50)
    return OK, f"{seen}; the median step takes {ratio:.3f} times that of expandable segments"


def compare(report: Report, clock: Clock, command: str, quick: bool) -> None:
    report.write(f"{'':<38} median ms    99% ms  peak MiB  largest batch")
    allocators = (DEFAULT, EXPANDABLE, CUDAPOOL)
    results = [
        # cudapool gets a share more, since it may have to compile its class.
        run_jobs(report, clock.share(share), allocator, command, quick)
        for allocator, share in zip(allocators, (1 / 3.5, 1 / 2.5, 1), strict=True)
    ]
    report.write()
    for job in JOBS:
        status, detail = judge(*(by_job[job] for by_job in results))
        report.verdict(status, job, detail)
