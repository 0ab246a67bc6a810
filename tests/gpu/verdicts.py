"""What counts as passed, skipped and failed. Each function gives a status and its reason."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import mean
from typing import Any

from session import FAILED, OK, SKIPPED
from tasks import Result

Verdict = tuple[str, str]
# The aims in docs/dry-run.md.
_LIVE_ERROR_MAX, _HELD_ERROR_MAX = 0.001, 0.01
# Rounding in another order does not make one run differ this many times more than another.
_NOISE_FACTOR = 100


def mib(count_bytes: int) -> str:
    return f"{count_bytes / 2**20:.0f} MiB"


def of_error(result: Result) -> Verdict:
    return FAILED if result.was_run else SKIPPED, str(result.error)


def differ(one: Result, other: Result) -> bool:
    return (one.losses, one.checksum) != (other.losses, other.checksum)


def _gap(reference: Result, other: Result) -> float:
    """The largest relative difference between two runs' losses."""
    if len(other.losses) != len(reference.losses) or not all(map(math.isfinite, other.losses)):
        return math.inf
    return max(abs(a - b) / (max(abs(a), abs(b)) or 1) for a, b in zip(reference.losses, other.losses, strict=True))


def of_losses(reference: Result, ours: Result, repeat: Result | None = None) -> Verdict:
    """`repeat` is a second run under PyTorch, which shows whether the job is deterministic at all."""
    if ours.error:
        return of_error(ours)
    moves = f"{ours.page_moves} page moves within {mib(ours.limit_bytes)}"
    if reference.kernels_compute and not all(map(math.isfinite, reference.losses)):
        return SKIPPED, "it proved nothing: the losses are not finite under PyTorch's own allocator"
    if reference.kernels_compute and differ(reference, ours):
        gap = _gap(reference, ours)
        seen = f"the losses differ by up to {gap:.1e} of their size" if gap else "the final weights differ"
        if not repeat or repeat.error:
            return FAILED, f"{seen} after {moves}; PyTorch could not be run again"
        if not differ(reference, repeat):
            return FAILED, f"{seen} after {moves}, while PyTorch repeats its own exactly"
        noise = _gap(reference, repeat)
        if gap > _NOISE_FACTOR * max(noise, 2**-23):
            return FAILED, f"{seen} after {moves}, and those of two runs under PyTorch by only {noise:.1e}"
        return SKIPPED, f"it proved nothing: {seen}, but so do two runs under PyTorch, by {noise:.1e}"
    if not ours.page_moves:
        return FAILED, f"it proved nothing: no page moved within {mib(ours.limit_bytes)}"
    if not reference.kernels_compute:
        return SKIPPED, f"it ran with {moves}, but kernels compute nothing here, so no loss was compared"
    if ours.early_starts == 0:
        return SKIPPED, f"it proved nothing: the results agree after {moves}, but no kernel started early"
    early = f" and {ours.early_starts} early starts" if ours.early_starts else ""
    return OK, f"{len(ours.losses)} losses and the final state equal PyTorch's bit for bit, after {moves}{early}"


def of_speed(ours: Result, modes: Mapping[str, Result]) -> Verdict:
    """Times are reported, not judged. What fails is a limit that PyTorch fits and cudapool does not."""
    if ours.error:
        return SKIPPED, f"cudapool gave no result: {ours.error}"
    ran = {mode: result for mode, result in modes.items() if not result.error}
    if not ran:
        return SKIPPED, f"PyTorch gave no result: {next(iter(modes.values())).error}"
    for mode, result in ran.items():
        if result.limit_bytes < ours.limit_bytes:
            return FAILED, f"{mode} fits {mib(result.limit_bytes)}, and cudapool only {mib(ours.limit_bytes)}"
    if not ours.kernels_compute:
        return SKIPPED, "it fits wherever PyTorch does, but kernels take no time here"
    ratios = (
        f"{mean(ours.step_seconds) / mean(result.step_seconds):.3f} times that of {mode}"
        + (" (which needed a higher limit)" if result.limit_bytes > ours.limit_bytes else "")
        for mode, result in ran.items()
    )
    return OK, f"the mean step takes {' and '.join(ratios)}"


def of_dry_run(real: Result, answer: Mapping[str, Any]) -> Verdict:
    allowed_bytes = sum(unknown["allowed_bytes"] or 0 for unknown in answer["unknown"])
    status, seen = OK, []
    for name, real_bytes, told_bytes, error_max in (
        ("live", real.peak_live_bytes, answer["peak_live_bytes"], _LIVE_ERROR_MAX),
        ("held", real.peak_held_bytes, answer["peak_reserved_bytes"], _HELD_ERROR_MAX),
    ):
        seen.append(f"{name} {mib(told_bytes)} for a real {mib(real_bytes)} ({told_bytes / real_bytes - 1:+.2%})")
        if not -error_max * real_bytes <= real_bytes - told_bytes <= error_max * real_bytes + allowed_bytes:
            status = FAILED
    if answer["unknown"]:
        seen.append(f"{mib(allowed_bytes)} allowed for {' and '.join(it['kind'] for it in answer['unknown'])}")
    if status == OK and not real.kernels_compute:
        return SKIPPED, f"{', '.join(seen)}, but both ran on the stand-in"
    return status, ", ".join(seen)


def of_context(first_job: Result, allowed_bytes: int) -> Verdict:
    seen = f"{mib(first_job.context_bytes)} after the first job"
    if not first_job.kernels_compute:
        return SKIPPED, "the stand-in's is not a GPU's"
    if not allowed_bytes:
        return SKIPPED, f"{seen}; there is no allowance of dry-run's for this card to compare it with"
    return OK if first_job.context_bytes <= allowed_bytes else FAILED, f"{seen}; dry-run allows {mib(allowed_bytes)}"


def of_feature(result: Result) -> Verdict:
    if result.error:
        return of_error(result)
    if not result.kernels_compute:
        return SKIPPED, "it ran, and its copies were right, but kernels compute nothing here"
    return OK, result.seen
