"""`cudapool dry-run` on real frameworks. The jobs are in `jobs/`."""

import json
import sys

import pytest
import torch
from support import COMMAND, GIB, MIB, ROOT, dry_run, run

JOBS = ROOT / "python/tests/jobs"


def answer_for(*options, job, **variables):
    """The JSON, and what the job printed."""
    result = dry_run("--json", *options, "--", sys.executable, *job, **variables)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    answer = json.loads(result.stdout)
    assert answer["fits"] == (result.returncode == 0)
    assert sum(answer["parts"].values()) == answer["peak_live_bytes"]
    return answer, result.stderr


def kinds(answer):
    return {unknown["kind"] for unknown in answer["unknown"]}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_job_that_fits_gets_pytorchs_own_figures_and_its_parts():
    answer, printed = answer_for("--card", "rtx4090", "--record", "run.pickle", job=[JOBS / "plain.py", 64])
    assert answer["fits"] and answer["steps"] == 3 and kinds(answer) == set()
    assert "step 2 " in printed and "step 3 tensor" not in printed
    assert f"NVIDIA GeForce RTX 4090 {answer['capacity_bytes'] + answer['context_bytes']}" in printed
    assert f"peak {answer['peak_live_bytes']} {answer['peak_reserved_bytes']}" in printed
    # One of four layers is frozen. cuBLAS has a workspace on the job's thread and one on the backward pass's,
    # which torch 2.16 does not keep.
    parts, workspace_bytes = answer["parts"], 2 * 8_519_680 if torch.__version__ < "2.16" else 0
    assert (parts["weights"], parts["gradients"], parts["other"]) == (256 * MIB, 192 * MIB, workspace_bytes)
    assert parts["optimizer"] == 384 * MIB
    assert {site["site"] for site in answer["sites"]["activations"]} >= {"jobs/plain.py:14 (<module>)"}
    replayed = json.loads(run(COMMAND, "simulate", "run.pickle", "--policy", "pytorch", "--json").stdout)
    assert replayed["peak_reserved_bytes"] == answer["peak_reserved_bytes"]
    assert "plain.py" in run(COMMAND, "explain", "run.pickle").stdout


def test_the_readmes_job_prints_what_the_manual_shows():
    result = dry_run("--card", "rtx4090", "--", sys.executable, ROOT / "examples/gpt.py", "--batch", 16)
    assert result.returncode == 0 and result.stdout.startswith("It fits"), result.stdout + result.stderr
    # The figures are those of one release of PyTorch.
    if torch.__version__.startswith("2.11."):
        shown = (ROOT / "docs/dry-run.md").read_text().split("```text\n")[1].split("At the peak")[0]
        assert result.stdout.startswith(shown)


def test_an_engines_key_value_cache_is_not_weights():
    parts = answer_for(job=[JOBS / "engine.py"])[0]["parts"]
    assert (parts["weights"], parts["activations"]) == (4 * MIB, GIB)


def test_a_job_far_past_the_card_gets_its_true_need_under_its_own_settings():
    settings = "expandable_segments:True"
    answer, _ = answer_for("--capacity", "2GiB", job=[JOBS / "plain.py", 4096], PYTORCH_CUDA_ALLOC_CONF=settings)
    own, expandable, _ = answer["allocators"]
    assert answer["verdict"] == "does_not_fit" and answer["peak_live_bytes"] > 7 * 16 * GIB
    assert own["conf"] == settings and own["needed_bytes"] == expandable["needed_bytes"]
    assert answer["spare_bytes"] == 2 * GIB - answer["needed_bytes"]


def test_it_does_not_say_fits_if_a_longer_batch_might_not():
    result = dry_run("--capacity", "4GiB", "--", sys.executable, JOBS / "plain.py", 64, "varying")
    assert result.returncode == 1 and result.stdout.startswith("It may not fit"), result.stdout + result.stderr
    assert "Batches differ in size" in result.stdout and "fits" not in result.stdout
    assert len(result.stdout.splitlines()) <= 24


def test_operators_give_the_values_that_jobs_branch_on_and_allocate_no_more_for_it():
    answer, printed = answer_for("--card", "h100", "--steps", "all", job=[JOBS / "operators.py"])
    assert kinds(answer) == {"cudnn", "cufft", "cusparse", "data", "generation", "cut_short"}
    assert answer["verdict"] == "does_not_fit" and answer["needed_bytes"] > 2**50
    bare = run(sys.executable, JOBS / "operators.py", "bare", STANDIN_CAPABILITY=90, STANDIN_PROCESSORS=132).stdout
    assert bare.startswith("allocations") and bare in printed


def test_generate_runs_to_its_limit_and_the_trainer_saves_nothing(tmp_path):
    answer, printed = answer_for("--card", "a100-40gb", job=[JOBS / "hugging_face.py"])
    assert printed.count("generated (2, 36)") == 2 and kinds(answer) == {"generation"}
    # Two moments of floats for two adapters, and a step counter for each of their four matrices.
    assert answer["parts"]["optimizer"] == 2 * 4 * 2 * (2 * 8 * 256) + 4 * 4
    assert answer["steps"] == 3 and list(tmp_path.iterdir()) == []


def test_lightning_with_convolutions(tmp_path):
    answer, _ = answer_for("--card", "t4", "--steps", "2", job=[JOBS / "lightning_convolutions.py"])
    assert answer["fits"] and answer["steps"] == 2 and list(tmp_path.iterdir()) == []
    # The allowance is the convolution's input, filter and output, in half precision.
    [unknown] = answer["unknown"]
    assert (unknown["kind"], unknown["allowed_bytes"]) == ("cudnn", 2 * (32 * 3 * 66**2 + 64 * 27 + 32 * 64**3))


def test_a_compiled_job_is_really_compiled():
    answer, _ = answer_for(job=[JOBS / "compiled.py"], TORCHINDUCTOR_COMPILE_THREADS=1)
    assert 192 * MIB <= answer["peak_live_bytes"] < 256 * MIB and kinds(answer) == set()


def test_each_rank_of_ddp_and_fsdp_gets_its_figure(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    answer, _ = answer_for("--capacity", "600MiB", "--record", "run.pickle", job=[*launcher, JOBS / "distributed.py"])
    assert [(rank["rank"], rank["device"], rank["verdict"]) for rank in answer["ranks"]] == [
        (0, 0, "uncertain"),
        (1, 1, "does_not_fit"),
    ]
    # All of the replicated model's moments, and half of the sharded one's.
    assert answer["rank"] == 1 and answer["parts"]["optimizer"] == 2 * (16 + 8) * MIB and kinds(answer) == {"nccl"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.rank0.pickle", "run.rank1.pickle"]
