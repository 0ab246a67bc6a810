"""SGLang on a small Llama with random weights: sglang_job.py [graphs] [sleep] [ranks]

Its workers import this file too, and so get the changes at its top.
"""

import sys
import time
from typing import Any
from unittest.mock import MagicMock

import sgl_kernel.elementwise
import torch
import torch_memory_saver
import tvm_ffi.cpp

from figures import MIB, MODEL, held_bytes, tell

WORDS = sys.argv[1:]

# Some kernels are compiled with nvcc at run time, and others link the CUDA runtime statically, out of the stand-in's
# reach. They would compute nothing here.
tvm_ffi.cpp.load_inline = tvm_ffi.cpp.load = MagicMock()
sgl_kernel.elementwise._has_flashinfer = False

pause = torch_memory_saver.TorchMemorySaver.pause


def pause_and_tell(saver: Any, tag: str | None = None) -> None:
    before = held_bytes()
    pause(saver, tag)
    if torch.distributed.get_rank() == 0:
        tell("allocator", torch.cuda.get_allocator_backend())
        tell("sleep MiB", [before // MIB, held_bytes() // MIB])


torch_memory_saver.TorchMemorySaver.pause = pause_and_tell


def main() -> None:
    import sglang

    engine = sglang.Engine(
        model_path=MODEL,
        load_format="dummy",
        skip_tokenizer_init=True,
        host="127.0.0.1",
        attention_backend="triton",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_cuda_graph="graphs" not in WORDS,
        disable_piecewise_cuda_graph=True,
        cuda_graph_max_bs=4,
        mem_fraction_static=0.8,
        context_length=4096,
        enable_memory_saver="sleep" in WORDS,
        disable_radix_cache=True,
        tp_size=2 if "ranks" in WORDS else 1,
    )

    def generate() -> None:
        sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
        tell("tokens", len(engine.generate(input_ids=[5] * 50, sampling_params=sampling)["output_ids"]))

    tell("cache blocks", engine.get_server_info()["max_total_num_tokens"])
    generate()
    if "sleep" in WORDS:
        # It refuses to sleep, as it does this, until its last batch has left the scheduler.
        while not engine.flush_cache().success:
            time.sleep(0.1)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        generate()
    engine.shutdown()


if __name__ == "__main__":
    main()
