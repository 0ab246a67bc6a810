"""vLLM on a small Llama with random weights: vllm_job.py [graphs] [sleep] [ranks] [serve]"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch

from figures import MIB, MODEL, held_bytes, tell

WORDS = sys.argv[1:]
PATTERN = torch.arange(2048).bfloat16()


def options() -> dict[str, Any]:
    chosen: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4096}
    if "graphs" in WORDS:
        chosen["compilation_config"] = {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 8, 32],
        }
    else:
        chosen["enforce_eager"] = True
    if "sleep" in WORDS:
        chosen["enable_sleep_mode"] = True
    if "ranks" in WORDS:
        chosen["tensor_parallel_size"] = 2
    return chosen


def generate(llm: Any) -> None:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [5 + index] * (50 + 37 * index)} for index in range(32)]
    sampling = SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False, temperature=0)
    tell("tokens", sum(len(each.outputs[0].token_ids) for each in llm.generate(prompts, sampling, use_tqdm=False)))


def train_and_keep_the_cache(_worker: object) -> None:
    """What the trainer of a colocated loop leaves behind, without an `empty_cache`."""
    total_bytes = torch.cuda.mem_get_info()[1]
    _tensors = [torch.empty(total_bytes // 10, dtype=torch.uint8, device="cuda") for _ in range(8)]
    del _tensors
    if torch.cuda.get_allocator_backend() != "cudapool":
        # Stock PyTorch could not wake beside it.
        torch.cuda.empty_cache()


def sleep_and_wake(llm: Any) -> None:
    llm.collective_rpc(lambda worker: worker.get_model().model.norm.weight.data.copy_(PATTERN) is None)
    for level in (1, 2):
        # A sleep does this too, and would get the credit for however much was idle.
        llm.collective_rpc(lambda _: torch.cuda.empty_cache())
        before = llm.collective_rpc(lambda _: held_bytes())[0]
        llm.sleep(level)
        tell("sleep MiB", [before // MIB, llm.collective_rpc(lambda _: held_bytes())[0] // MIB])
        llm.collective_rpc(train_and_keep_the_cache)
        llm.wake_up()
        if level == 1:
            assert all(llm.collective_rpc(lambda worker: worker.get_model().model.norm.weight.cpu().equal(PATTERN)))
        generate(llm)


def uses_custom_all_reduce(_worker: object) -> bool:
    from vllm.distributed import get_tp_group

    communicator = get_tp_group().device_communicator.ca_comm
    return communicator is not None and not communicator.disabled


def run_in_process() -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_ALLOW_INSECURE_SERIALIZATION="1")
    from vllm import LLM

    llm = LLM(MODEL, **options())
    tell("allocator", llm.collective_rpc(lambda _: torch.cuda.get_allocator_backend())[0])
    tell("cache blocks", llm.llm_engine.vllm_config.cache_config.num_gpu_blocks)
    if "ranks" in WORDS:
        assert all(llm.collective_rpc(uses_custom_all_reduce))
    generate(llm)
    if "sleep" in WORDS:
        sleep_and_wake(llm)


def serve() -> None:
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm")), "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    for name, value in options().items():
        command.append(
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value).strip(chr(34))}")
        )
    opener, root = urllib.request.build_opener(urllib.request.ProxyHandler({})), f"http://127.0.0.1:{port}"
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    opener.open(f"{root}/health")
                    break
                time.sleep(1)
            question = json.dumps(
                {
                    "token_ids": [5] * 50,
                    "sampling_params": {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "detokenize": False},
                }
            )
            request = urllib.request.Request(
                f"{root}/inference/v1/generate", question.encode(), {"Content-Type": "application/json"}
            )
            tell("tokens", len(json.load(opener.open(request))["choices"][0]["token_ids"]))
            metrics = opener.open(f"{root}/metrics").read().decode()
            tell("cache blocks", int(metrics.split('num_gpu_blocks="')[1].split('"')[0]))
        finally:
            server.terminate()


if __name__ == "__main__":
    serve() if "serve" in WORDS else run_in_process()
