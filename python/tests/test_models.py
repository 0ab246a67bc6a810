"""Real models, unchanged."""

import re
import sys

import pytest
import torch
from support import COMMAND, GIB, ROOT, run

hf = pytest.importorskip("transformers")


def workload(name, tmp_path, *launcher, capacity=80 * GIB, check=True):
    script = ROOT / "benches/pytorch/workloads.py"
    command = [*launcher, sys.executable, script, name, tmp_path / "trace.pickle.gz"]
    return run(*command, check=check, STANDIN_MEMORY_BYTES=capacity, STANDIN_DEVICES=1)


@pytest.mark.usefixtures("pool")
def test_from_pretrained_with_a_device_map(tmp_path):
    saved = hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
    )
    saved.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
    assert loaded.device.type == "cuda" and torch.cuda.memory_allocated() >= 4 * saved.num_parameters()
    assert all(torch.equal(a.cpu(), b) for a, b in zip(loaded.parameters(), saved.parameters(), strict=True))


@pytest.mark.parametrize("name", ["moe", "llama_generate"])
def test_a_workload_holds_little_more_than_it_uses(name, tmp_path):
    output = workload(name, tmp_path, COMMAND, "run", "--").stdout
    allocated, reserved = map(int, re.findall(r"(\d+) MiB", output))
    # PyTorch's own allocator holds 43% and 80% more.
    assert 10_000 < allocated <= reserved < 1.05 * allocated


def test_llama_sft_fits_27_gib_where_pytorch_alone_does_not(tmp_path):
    assert "OutOfMemoryError" in workload("llama_sft", tmp_path, capacity=27 * GIB, check=False).stderr
    assert (
        "llama_sft: peak allocated" in workload("llama_sft", tmp_path, COMMAND, "run", "--", capacity=27 * GIB).stdout
    )
