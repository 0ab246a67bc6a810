"""The script's own judgement: what it calls passed, skipped and failed. It needs no driver."""

import dataclasses
import io
import json
import math
import sys
import time

import pytest

import questions
import session
import verdicts
from session import FAILED, NO_TIME, OK, SKIPPED, Clock, Report
from tasks import CUDAPOOL, DEFAULT, JOBS, Result, Workers

MIB = 2**20


def ran(*losses, **figures):
    return dataclasses.replace(Result("job", losses=list(losses), step_seconds=[1.0], page_moves=3), **figures)


BROKEN = Result("job", error="it died of signal 11")
NOT_RUN = Result("job", error=NO_TIME, was_run=False)
STAND_IN = ran(kernels_compute=False)
NEXT_TO_1 = 1 + 2**-23


@pytest.mark.parametrize(
    ("reference", "ours", "repeat", "status", "words"),
    [
        (ran(2, 1), ran(2, 1), None, OK, "bit for bit"),
        (ran(2, 1), ran(2, 1, early_starts=5), None, OK, "5 early starts"),
        (ran(2, 1), ran(2, NEXT_TO_1), ran(2, 1), FAILED, "repeats its own exactly"),
        (ran(2, 1), ran(2, 1, checksum=1), ran(2, 1), FAILED, "weights differ"),
        (ran(2, 1), ran(2), ran(2, 1), FAILED, "differ"),
        (ran(2, 1), ran(2, 1.01), NOT_RUN, FAILED, "could not be run again"),
        (ran(2, 1), ran(2, 1.001), ran(2, 1.0001), SKIPPED, "proved nothing"),
        (ran(2, 1), ran(2, 1.5), ran(2, 1.0001), FAILED, "by only"),
        (ran(2, 1), ran(2, math.nan), ran(2, 1.0001), FAILED, "by only"),
        (ran(2, 1), ran(2, 1, page_moves=0), None, FAILED, "proved nothing"),
        (ran(2, 1), ran(2, 1, early_starts=0), None, SKIPPED, "proved nothing"),
        (ran(2, math.inf), ran(2, math.inf), None, SKIPPED, "proved nothing"),
        (ran(2, 1), BROKEN, None, FAILED, "signal 11"),
        (ran(2, 1), NOT_RUN, None, SKIPPED, NO_TIME),
        (STAND_IN, STAND_IN, None, SKIPPED, "no loss was compared"),
        (STAND_IN, ran(kernels_compute=False, page_moves=0), None, FAILED, "no page moved"),
    ],
)
def test_only_equal_results_after_page_moves_pass(reference, ours, repeat, status, words):
    verdict = verdicts.of_losses(reference, ours, repeat)
    assert verdict[0] == status and words in verdict[1]


@pytest.mark.parametrize(
    ("ours", "theirs", "status", "words"),
    [
        (ran(step_seconds=[1, 5]), ran(step_seconds=[2]), OK, "1.500 times"),
        (ran(limit_bytes=MIB), ran(limit_bytes=2 * MIB), OK, "higher limit"),
        (ran(limit_bytes=2 * MIB), ran(limit_bytes=MIB), FAILED, "fits 1 MiB"),
        (ran(), BROKEN, SKIPPED, "no result"),
        (STAND_IN, STAND_IN, SKIPPED, "no time"),
    ],
)
def test_a_limit_that_only_pytorch_fits_fails(ours, theirs, status, words):
    verdict = verdicts.of_speed(ours, {DEFAULT: theirs})
    assert verdict[0] == status and words in verdict[1]


@pytest.mark.parametrize(
    ("live_mib", "held_mib", "allowed_mib", "status"),
    [
        (1000, 1995, 0, OK),
        (998, 2000, 0, FAILED),
        (1000, 2030, 0, FAILED),
        (900, 1900, 100, OK),
        (800, 1900, 100, FAILED),
    ],
)
def test_a_dry_run_is_held_to_its_aims_and_allowances(live_mib, held_mib, allowed_mib, status):
    unknown = [{"kind": "cudnn", "allowed_bytes": allowed_mib * MIB}]
    answer = {"peak_live_bytes": live_mib * MIB, "peak_reserved_bytes": held_mib * MIB, "unknown": unknown}
    assert verdicts.of_dry_run(ran(peak_live_bytes=1000 * MIB, peak_held_bytes=2000 * MIB), answer)[0] == status


def test_a_context_above_its_allowance_fails():
    statuses = [verdicts.of_context(ran(context_bytes=700), allowed)[0] for allowed in (800, 600, 0)]
    assert statuses == [OK, FAILED, SKIPPED]


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The questions, with a shell script for the command, and for Python a worker that calls `act(job, backend)`."""
    monkeypatch.setattr(session, "_USEFUL_SECONDS_MIN", 0)
    monkeypatch.setattr(questions.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setenv("CUDAPOOL_MAKE_ROOM", "1")
    interpreter, text = sys.executable, io.StringIO()

    def make(act="return {}", command='shift 3; exec "$@"'):
        (tmp_path / "python").write_text(
            f"#!{interpreter} -S\nimport json, os, sys\ndef act(job, backend):\n    {act}\nprint('started: a test')\n"
            "for job in json.loads(sys.argv[-1]):\n"
            "    result = {'name': job, 'losses': [1], 'step_seconds': [1], 'page_moves': 1}\n"
            "    sys.stdout.flush()\n"
            "    print('result:', json.dumps(result | act(job, sys.argv[-2])))\n"
        )
        (tmp_path / "cudapool").write_text(f"#!/bin/sh\n{command}\n")
        for name in ("python", "cudapool"):
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
        gpu = questions.Gpu("A new card", 1024 * MIB, is_standin=False)
        return questions.Questions(Report(text), str(tmp_path / "cudapool"), True, gpu, tmp_path), text

    return make


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("{'losses': [1.5]}", "PyTorch repeats its own exactly"),
        ("os.kill(os.getpid(), 9)", "it died of signal 9"),
        ("sys.exit('Timeout (0:01:00)!')", "it hung"),
    ],
)
def test_a_fault_in_one_job_fails_that_job_alone(asked, fault, words):
    script, text = asked(f"return {fault} if (job, backend) == ('cuDNN', 'cudapool') else {{}}")
    script.results(Clock(60))
    assert script.report.counts == {OK: len(JOBS) - 1, FAILED: 1}
    assert any(line.startswith("# FAILED   cuDNN") and words in line for line in text.getvalue().splitlines())


def test_the_deadline_keeps_the_results_so_far(asked):
    script, _ = asked("return os.system('sleep 60') if job == 'second' else {}")
    results = script.workers.run(Clock(2), DEFAULT, dict.fromkeys(["first", "second", "third"], 0))
    assert [result.error for result in results.values()] == [None, NO_TIME, NO_TIME]


def test_a_hang_is_stopped_with_its_children(asked):
    heard, start = [], time.monotonic()
    assert Clock(0.5).run(["sh", "-c", "(sleep 1.5; echo late) & echo so far; wait"], {}, heard.append) == NO_TIME
    assert heard == ["so far"] and time.monotonic() - start < 30


@pytest.mark.parametrize(
    ("command", "status"),
    [("echo 'RuntimeError: cudapool needs a C++ compiler once'; exit 1", SKIPPED), ("kill -SEGV $$", FAILED)],
)
def test_a_missing_compiler_is_skipped_and_a_crash_at_the_start_is_not(asked, command, status):
    script, _ = asked(command=command)
    results = Workers(script.report, script.command, True).run(Clock(60), CUDAPOOL, dict.fromkeys(JOBS, 0))
    assert [verdicts.of_losses(ran(1), result)[0] for result in results.values()] == [status] * len(JOBS)


@pytest.mark.parametrize(
    ("command", "counts"),
    [
        ("echo '# ok       a: seen'; echo '# skipped  b: cause'", {OK: 1, SKIPPED: 1}),
        ("echo '# FAILED   a: cause'; exit 1", {FAILED: 1}),
        ("echo '# ok       a: seen'; kill -KILL $$", {OK: 1, FAILED: 1}),
        ("echo 'standin: a broken rule' >&2", {FAILED: 1}),
        ("sleep 60", {FAILED: 1}),
    ],
)
def test_the_end_of_gpu_check_is_counted(asked, command, counts):
    script, _ = asked(command=command)
    script.gpu_check(Clock(60), "a", [], seconds_max=1)
    assert script.report.counts == counts


def test_a_start_that_fails_with_the_wrappers_costs_no_answer(asked):
    script, _ = asked(command='[ "$CUDAPOOL_MAKE_ROOM" = 0 ] && shift 3 && exec "$@"')
    script.results(Clock(60))
    assert script.report.counts == {OK: len(JOBS), FAILED: 1}


def test_a_card_that_dry_run_does_not_know_is_given_by_its_size(asked):
    answer = json.dumps({"context_bytes": 0}, indent=2)
    script, _ = asked(
        command=f"""case "$*" in *"--capacity 1024MiB"*) echo 'result: {{"name": "job"}}'; echo '{answer}';;
        *) echo "invalid value for '--card <NAME>'"; exit 2;; esac"""
    )
    assert script.dry_run(Clock(60), "job") == {"context_bytes": 0}


def test_an_error_of_the_script_costs_one_part(asked, monkeypatch):
    script, text = asked(command="echo '# ok       a: seen'")
    monkeypatch.setattr(questions.Questions, "results", lambda *_: 1 / 0)
    script.answer_all(time.monotonic())
    assert script.report.counts[FAILED] == 1 and "ZeroDivisionError" in text.getvalue()
    assert script.report.counts[OK] > len(questions.FIRST_CHECKS)
