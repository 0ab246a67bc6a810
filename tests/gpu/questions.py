"""Answers five questions on the first visible GPU, within ten minutes, and writes the report as it goes.

The exit code is 0 if nothing failed, 1 if something did, and 2 if nothing could run.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

import verdicts
from session import FAILED, NO_TIME, OK, SKIPPED, VIOLATION_MARK, Clock, Report
from tasks import CUDAPOOL, DEFAULT, EXPANDABLE, JOBS, Result, Workers, result_in, worker_command

ROOT = Path(__file__).resolve().parents[2]
# A job's limit over what it needs: room for partly used pages, and not for a second cache.
LIMIT_FACTOR, LIMIT_SLACK_BYTES = 1.1, 64 * 2**20
# The first run of the jobs compiles their kernels, and the second cudapool's class.
REFERENCE_SHARE = 0.55
# A check of `gpu-check` that takes longer has hung. Those of the fifth question take a second or two.
FIRST_CHECK_SECONDS_MAX, CHECK_SECONDS_MAX = 20, 90
# Those of `gpu-check` that the fifth question asks for. The others follow, for as long as there is time.
FIRST_CHECKS = (
    *("sleep and wake", "spill", "pinned pool", "trim beside a capture"),
    *(f"rule {number} beside a capture" for number in range(1, 6)),
)
# By the settings that they need.
FEATURES = {
    "host_pool:True": ("sleep", "pinned", "trim", "CuPy", "another process", "making room"),
    "spill_mb:512": ("spill",),
}
# They would change what is compared.
SETTINGS_VARIABLES = (
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("CUDAPOOL_ALLOC_CONF", "CUDAPOOL_NO_CACHING", "CUDAPOOL_LISTEN"),
)
_VERDICT = re.compile(rf"# ({OK}|{SKIPPED}|{FAILED})  ")
_HEADING_OR_SUM = re.compile(r"#$|# cudapool \S+ gpu-check|# device \d|# .* free of |# \d+ of \d+ checks|The report is")


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    is_standin: bool


@dataclass
class Questions:
    report: Report
    command: str
    quick: bool
    gpu: Gpu
    scratch: Path
    # The jobs that ran under PyTorch's default allocator with no limit, and the same under cudapool at their limits.
    references: dict[str, Result] = field(default_factory=dict)
    ours: dict[str, Result] = field(default_factory=dict)

    @property
    def workers(self) -> Workers:
        return Workers(self.report, self.command, self.quick)

    def limits_bytes(self) -> dict[str, int]:
        return {job: int(LIMIT_FACTOR * it.needed_bytes) + LIMIT_SLACK_BYTES for job, it in self.references.items()}

    def results(self, clock: Clock) -> None:
        """Are the results right when pages move?"""
        if not importlib.util.find_spec("torch"):
            return self.report.verdict("jobs", SKIPPED, f"{sys.executable} has no torch; PYTHON names another Python")

        def keep(reference: Result) -> None:
            if reference.error:
                self.report.verdict(
                    reference.name, SKIPPED, f"PyTorch's own allocator gave no result: {reference.error}"
                )
            else:
                self.references[reference.name] = reference

        self.workers.run(clock.at_most(REFERENCE_SHARE * clock.seconds_left()), DEFAULT, dict.fromkeys(JOBS, 0), keep)
        doubted = []

        def judge(ours: Result) -> None:
            self.ours[ours.name], reference = ours, self.references[ours.name]
            if not ours.error and reference.kernels_compute and verdicts.differ(reference, ours):
                doubted.append(ours.name)
                self.report.write(f"{ours.name}: the results differ, so PyTorch will run it again")
            else:
                self.report.verdict(ours.name, *verdicts.of_losses(reference, ours))

        def judge_again(repeat: Result) -> None:
            job = repeat.name
            self.report.verdict(job, *verdicts.of_losses(self.references[job], self.ours[job], repeat))

        self.workers.run(clock, CUDAPOOL, self.limits_bytes(), judge)
        self.workers.run(clock, DEFAULT, dict.fromkeys(doubted, 0), judge_again)

    def speed(self, clock: Clock) -> None:
        """How long does a step take at the same limit?"""
        if not self.ours:
            return self.report.verdict("jobs", SKIPPED, "none ran for the first question")

        def write_row(allocator: str, result: Result) -> None:
            figures = f"  {result.error}"
            if not result.error:
                times = "".join(f"{1e3 * of(result.step_seconds):>12.2f}" for of in (median, mean, max))
                figures = f"{result.limit_bytes >> 20:>10}{times}{result.retries:>9}{result.unforced_moves:>7}"
            self.report.write(f"{allocator + ', ' + result.name:<30}{figures}")

        self.report.write(f"{'':<30} limit MiB   median ms     mean ms  slowest ms  retries  moves")
        limits_bytes = dict(list(self.limits_bytes().items())[: 3 if self.quick else None])
        for job in limits_bytes:
            write_row(CUDAPOOL, self.ours[job])
        half = clock.at_most(clock.seconds_left() / 2)
        expandable = self.workers.run(half, EXPANDABLE, limits_bytes, lambda result: write_row(EXPANDABLE, result))
        default = self.workers.run(clock, DEFAULT, limits_bytes, lambda result: write_row(DEFAULT, result))
        for job in limits_bytes:
            modes = {DEFAULT: default[job], EXPANDABLE: expandable[job]}
            self.report.verdict(job, *verdicts.of_speed(self.ours[job], modes))

    def dry_runs(self, clock: Clock) -> None:
        """How close is dry-run to the real peak, and how large is the context?"""
        if not self.references:
            return self.report.verdict("jobs", SKIPPED, "none ran for the first question")
        sizes = ", ".join(f"{job} {real.context_bytes >> 20}" for job, real in self.references.items())
        self.report.write(f"MiB outside the allocator after each job, in one process: {sizes}")
        jobs, allowed_bytes = list(self.references)[: 1 if self.quick else None], 0
        # They need no GPU, so they run side by side.
        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as threads:
            for job, answer in zip(jobs, threads.map(lambda job: self.dry_run(clock, job), jobs), strict=True):
                if isinstance(answer, Result):
                    self.report.verdict(job, *verdicts.of_error(answer))
                else:
                    self.report.verdict(job, *verdicts.of_dry_run(self.references[job], answer))
                    allowed_bytes = answer["context_bytes"]
        self.report.verdict("context", *verdicts.of_context(self.references[jobs[0]], allowed_bytes))

    def dry_run(self, clock: Clock, job: str) -> dict[str, Any] | Result:
        """Its answer, or why there is none."""
        # Containers seldom have the namespaces, and these jobs write nothing but their compilers' caches. Those are
        # new, since a user with no GPU has none that a GPU has filled.
        options = ["dry-run", "--json", "--unprotected", "--steps", "all"]
        variables = compiler_caches(Path(tempfile.mkdtemp(dir=self.scratch)))
        lines: list[str] = []
        for card in (["--card", self.gpu.name], ["--capacity", f"{self.gpu.total_bytes >> 20}MiB"]):
            lines.clear()
            command = [self.command, *options, *card, "--", *worker_command(DEFAULT, {job: 0}, self.quick)]
            ending = clock.run(command, variables, lines.append)
            if not any("--card" in line for line in lines):
                break
        if ending == NO_TIME:
            return Result(job, NO_TIME, was_run=False)
        result = next(filter(None, map(result_in, lines)), None)
        if result and result.error:
            return result
        if not result or "{" not in lines:
            return Result(job, f"{ending}: {' '.join(' '.join(lines[-4:]).split())}")
        answer: dict[str, Any] = json.JSONDecoder().raw_decode("\n".join(lines[lines.index("{") :]))[0]
        return Result(job, answer["error"]) if "error" in answer else answer

    def interposer(self, clock: Clock) -> None:
        """How does the interposer compare with the driver's pool?"""
        traces = sorted(ROOT.glob("traces/rust/*.gz"))
        if not traces:
            self.report.verdict("traces", SKIPPED, f"there are none in {ROOT / 'traces/rust'}")
        for index, trace in enumerate(traces):
            share = clock.at_most(clock.seconds_left() / (len(traces) - index))
            self.gpu_check(share, trace.name, ["--trace", os.path.relpath(trace)], CHECK_SECONDS_MAX)

    def features(self, clock: Clock) -> None:
        """Do sleep, spill, the pinned pool, CuPy, trim and the safety rules work?"""
        for name in FIRST_CHECKS:
            self.gpu_check(clock, name, ["--only", name], FIRST_CHECK_SECONDS_MAX)

        def judge(result: Result) -> None:
            self.report.verdict(f"{result.name} with PyTorch", *verdicts.of_feature(result))

        for settings, names in FEATURES.items():
            if self.references:
                self.workers.run(clock, CUDAPOOL, dict.fromkeys(names, 0), judge, settings)
            else:
                self.report.verdict(", ".join(names), SKIPPED, "no PyTorch job ran for the first question")

    def other_checks(self, clock: Clock) -> None:
        """The rest of gpu-check"""
        for name in subprocess.check_output([self.command, "gpu-check", "--list"], text=True).splitlines():
            if name not in FIRST_CHECKS:
                self.gpu_check(clock, name, ["--only", name], CHECK_SECONDS_MAX)

    def gpu_check(self, clock: Clock, name: str, arguments: Sequence[str], seconds_max: float) -> None:
        """In a process of its own, since a kernel's fault spoils the context."""
        failures_before = self.report.counts[FAILED]

        def hear(line: str) -> None:
            if line.startswith(VIOLATION_MARK):
                self.report.verdict(name, FAILED, line)
            elif not _HEADING_OR_SUM.match(line):
                self.report.counts.update(_VERDICT.findall(line))
                self.report.write(line)

        # The stand-in runs cudapool's kernels on the host, where the full rounds would take hours.
        options = ["--report", os.devnull, *(["--quick"] if self.quick or self.gpu.is_standin else [])]
        has_its_time = clock.seconds_left() > seconds_max
        ending = clock.at_most(seconds_max).run([self.command, "gpu-check", *options, *arguments], {}, hear)
        if ending == NO_TIME and has_its_time:
            self.report.verdict(name, FAILED, f"it hung, and was stopped after {seconds_max} s")
        elif ending and self.report.counts[FAILED] == failures_before:
            self.report.verdict(name, SKIPPED if ending == NO_TIME else FAILED, ending)

    def answer_all(self, start: float) -> None:
        # Each ends by this second of the run, so what one leaves goes to the next. The last leaves time to unpack.
        parts = [(self.results, 260), (self.speed, 370), (self.dry_runs, 420), (self.interposer, 490)]
        parts += [(self.features, 570), (self.other_checks, 570)]
        for number, (part, end_seconds) in enumerate(parts, 1):
            seconds = time.monotonic() - start
            self.report.write(f"\n== {number}. {part.__doc__} (from second {seconds:.0f})")
            try:
                part(Clock(end_seconds - seconds))
            except Exception:  # noqa: BLE001 - There may be no second run, so the other parts must still have theirs.
                self.report.verdict("this script", FAILED, traceback.format_exc())


def compiler_caches(folder: Path) -> dict[str, str]:
    return {name: str(folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR")}


def find_command() -> str | None:
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "release", "cudapool")
    beside_python = Path(sys.executable).with_name("cudapool")
    return next(filter(None, map(shutil.which, (str(built), str(beside_python), "cudapool"))), None)


def find_gpu(report: Report) -> Gpu | None:
    """It makes no context, which would count as the jobs'."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        report.verdict("everything", SKIPPED, "there is no NVIDIA driver (libcuda.so.1)")
        return None
    name, total, version = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_int()
    if code := (
        driver.cuInit(0)
        or driver.cuDeviceGetName(name, len(name), 0)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    ):
        report.verdict("everything", SKIPPED, f"the driver finds no usable GPU (CUDA error {code})")
        return None
    gpu = Gpu(name.value.decode(), total.value, hasattr(driver, "standin_counters"))
    if gpu.is_standin:
        report.write("THIS IS THE STAND-IN DRIVER, NOT A GPU. The run shows that the script works, and nothing more.")
    cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
    report.write(f"{gpu.name}, {verdicts.mib(gpu.total_bytes)}, driver for CUDA {cuda}")
    return gpu


def prepare_environment(gpu: Gpu, scratch: Path) -> None:
    for name in SETTINGS_VARIABLES:
        os.environ.pop(name, None)
    # Every allocator's run then has the same compiled kernels.
    os.environ.update(compiler_caches(scratch))
    if gpu.is_standin:
        # As on a GPU under Linux, its pages can then go to another process.
        os.environ.setdefault("STANDIN_EXPORT", "1")


def unused_report_name() -> Path:
    """An earlier report may be from a GPU that is no longer at hand."""
    names = (Path(f"cudapool-gpu-report{f'-{number}' if number > 1 else ''}.txt") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def main() -> int:
    start = time.monotonic()
    # The children have sessions of their own, and are stopped on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="models of one layer, few steps and fewer comparisons")
    parser.add_argument("--report", type=Path, default=unused_report_name(), metavar="FILE")
    parser.add_argument("--command", default=find_command(), metavar="PATH", help="the cudapool command to test")
    options = parser.parse_args()
    command = options.command and shutil.which(options.command)
    if not command:
        parser.error("found no cudapool command: build it with `cargo build --release`, or name it with --command")
    try:
        file = options.report.open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")

    with file, tempfile.TemporaryDirectory(prefix="cudapool-", ignore_cleanup_errors=True) as scratch:
        report = Report(file)
        report.write(f"tests/gpu/run{' --quick' if options.quick else ''}, {time.strftime('%F %T %Z')}, with {command}")
        if not (gpu := find_gpu(report)):
            return 2
        prepare_environment(gpu, Path(scratch))
        Questions(report, command, options.quick, gpu, Path(scratch)).answer_all(start)
        counts = ", ".join(f"{report.counts[status]} {status}" for status in (OK, SKIPPED, FAILED))
        report.write(f"\n== In all: {counts}, in {time.monotonic() - start:.0f} s")
    print(f"The report is in {options.report}.")
    return 1 if report.counts[FAILED] else 0


if __name__ == "__main__":
    sys.exit(main())
