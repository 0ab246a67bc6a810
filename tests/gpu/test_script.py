"""The script's own judgement: what it calls passed, skipped and failed. It needs no driver."""

import io
import sys

import pytest

import comparison
import parts
from comparison import Result, judge
from session import FAILED, OK, SKIPPED, Clock, Report


def ran(*losses):
    return Result("job", losses=list(losses), step_seconds=[1.0])


def fitted(batch):
    return Result("batch, generation", largest_batch=batch)


BROKEN = Result("job", error="it died of signal 11")
NOT_RUN = Result("job", error="no time was left", was_run=False)
NAN = float("nan")


@pytest.mark.parametrize(
    ("default", "expandable", "ours", "status"),
    [
        (ran(2, 1), ran(2, 1), ran(2, 1), OK),
        (ran(2, 1), BROKEN, ran(2, 1), OK),
        # A slower allocator takes fewer steps in the time.
        (ran(2, 1, 0.5), ran(2, 1), ran(2, 1), OK),
        (ran(2, 1), ran(2, 1), ran(2, 1.01), FAILED),
        (ran(2, 1), ran(2, 1), ran(2, NAN), FAILED),
        (ran(2, 1), ran(2, 1), ran(), FAILED),
        (ran(2, 1), ran(2, 1), BROKEN, FAILED),
        (ran(), ran(), BROKEN, FAILED),
        (ran(), ran(), ran(), SKIPPED),
        (BROKEN, BROKEN, ran(2, 1), SKIPPED),
        (BROKEN, BROKEN, BROKEN, SKIPPED),
        (ran(2, 1), ran(2, 1), NOT_RUN, SKIPPED),
        (NOT_RUN, NOT_RUN, BROKEN, FAILED),
        (NOT_RUN, NOT_RUN, ran(2, 1), SKIPPED),
        (ran(2, NAN), ran(2, NAN), ran(2, NAN), SKIPPED),
        (fitted(90), fitted(100), fitted(99), OK),
        (fitted(90), fitted(100), fitted(95), FAILED),
        (fitted(100), BROKEN, fitted(95), FAILED),
        (fitted(0), fitted(0), fitted(0), SKIPPED),
    ],
)
def test_only_agreeing_losses_and_as_large_a_batch_pass(default, expandable, ours, status):
    assert judge(default, expandable, ours)[0] == status


def test_a_hang_is_stopped_with_its_children_and_keeps_its_output():
    heard = []
    ending = Clock(0.3).run(["sh", "-c", "echo so far; sleep 60 & sleep 60"], {}, heard.append)
    assert heard == ["so far"] and "limit" in ending


@pytest.mark.parametrize(
    ("script", "counts"),
    [
        ("echo '# ok       a: seen'; echo '# skipped  b: cause'", {OK: 1, SKIPPED: 1}),
        ("echo '# FAILED   a: cause'; exit 1", {FAILED: 1}),
        ("echo '# ok       a: seen'; kill -KILL $$", {OK: 1, FAILED: 1}),
        ("echo 'standin: a broken rule' >&2", {FAILED: 1}),
    ],
)
def test_the_end_of_gpu_check_is_counted(script, counts):
    report = Report(io.StringIO())
    parts.run_gpu_check(report, Clock(60), "gpu-check", ["sh", "-c", script, "sh"])
    assert report.counts == counts


def test_the_jobs_after_a_crash_still_run(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\nshift 5\necho started\nfor job; do\n  [ "$job" = graph ] && kill -KILL $$\n'
        '  echo "result: {\\"job\\": \\"$job\\", \\"step_seconds\\": [1]}"\ndone\n'
    )
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    results = comparison.run_jobs(Report(io.StringIO()), Clock(60), comparison.DEFAULT, "unused", quick=False)
    assert {job: result.error for job, result in results.items() if result.error} == {"graph": "it died of signal 9"}


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("echo 'RuntimeError: cudapool needs a C++ compiler once'; exit 1", SKIPPED),
        ("kill -SEGV $$", FAILED),
    ],
)
def test_a_missing_compiler_is_skipped_and_a_crash_at_the_start_is_not(tmp_path, script, status):
    command = tmp_path / "cudapool"
    command.write_text(f"#!/bin/sh\necho >> {tmp_path}/starts\n{script}\n")
    command.chmod(0o755)
    results = comparison.run_jobs(Report(io.StringIO()), Clock(60), comparison.CUDAPOOL, str(command), quick=False)
    assert {judge(ran(1), ran(1), result)[0] for result in results.values()} == {status}
    assert (tmp_path / "starts").read_text() == "\n"
