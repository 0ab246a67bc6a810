"""cudapool's features as a PyTorch program meets them. Each check says what it saw, or raises."""

from __future__ import annotations

import ctypes
import os
import subprocess
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.multiprocessing
from torch import Tensor

from jobs import Lacking, delay, new_stream
from tasks import COMMAND_VARIABLE

MIB = 2**20


def pattern(size_mib: int) -> Tensor:
    return torch.arange(size_mib * MIB // 4, dtype=torch.int32)


def expect(found: Tensor, wanted: Tensor) -> None:
    assert torch.equal(found.cpu(), wanted), f"{int((found.cpu() != wanted).sum())} of {wanted.numel()} words are wrong"


def set_limit(size_mib: int) -> None:
    torch.cuda.set_per_process_memory_fraction(size_mib * MIB / torch.cuda.mem_get_info()[1])


def sleep(kernels_compute: bool) -> str:
    import cudapool

    on_host, graph = pattern(32), torch.cuda.CUDAGraph()
    with cudapool.region("weights"):
        weights = on_host.cuda()
    # A kernel is loaded before it is captured.
    doubled = weights * 2
    with torch.cuda.graph(graph):
        doubled = weights * 2
    free_bytes = torch.cuda.mem_get_info()[0]
    cudapool.sleep()
    returned_bytes = torch.cuda.mem_get_info()[0] - free_bytes
    # The backup takes a little of the device too, for its page tables.
    assert returned_bytes >= 0.9 * on_host.nbytes, f"only {returned_bytes} bytes came back"
    # So that the old contents cannot survive by chance.
    torch.full((returned_bytes,), -1, dtype=torch.int8, device="cuda")
    torch.cuda.empty_cache()
    cudapool.wake()
    graph.replay()
    expect(weights, on_host)
    if kernels_compute:
        expect(doubled, on_host * 2)
    return f"{returned_bytes // MIB} MiB came back, and after the wake a graph read the same weights"


def spill(kernels_compute: bool) -> str:
    import cudapool

    # Small whole numbers multiply exactly, in any order.
    on_host = (pattern(64) % 7).float().view(4096, 4096)
    on_device = on_host.cuda()
    wanted = (on_device @ on_device).relu().cpu()
    torch.cuda.empty_cache()
    set_limit(torch.cuda.memory_reserved() // MIB + 2)
    spilled = on_host.cuda()
    assert cudapool.metrics()["spilled_bytes"] == on_host.nbytes, "the tensor did not spill"
    expect(spilled, on_host)
    found = (spilled @ spilled).relu()
    if kernels_compute:
        expect(found, wanted)
    return "cuBLAS and an elementwise kernel read and wrote host pages"


def pinned(_: bool) -> str:
    on_host, copies = pattern(33), []
    for turn in range(4):
        batch = torch.empty_like(on_host, pin_memory=True).copy_(on_host + turn)
        if turn == 0:
            held_bytes = torch.cuda.host_memory_stats()["allocated_bytes.current"]
            assert on_host.nbytes <= held_bytes < 40 * MIB, f"{held_bytes} bytes are pinned, so the pool is not ours"
        # The copy is still to come when the host fills the next batch.
        delay(200)
        copies.append(batch.to("cuda", non_blocking=True))
        del batch
    for turn, copy in enumerate(copies):
        expect(copy, on_host + turn)
    return "no batch was reused under its copy"


def trim(_: bool) -> str:
    on_host, reader = pattern(24), new_stream()
    kept, freed = torch.empty_like(on_host, device="cuda"), on_host.cuda()
    torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    reader.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(reader):
        # Long enough for the command to start.
        delay(1000)
        kept.copy_(freed)
    del freed
    held_bytes, start = torch.cuda.memory_reserved(), time.perf_counter()
    command = [os.environ[COMMAND_VARIABLE], "trim", str(os.getpid())]
    answer = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    seconds, returned_bytes = time.perf_counter() - start, held_bytes - torch.cuda.memory_reserved()
    torch.cuda.synchronize()
    if answer.returncode == 1:
        raise Lacking(f"it declined: {' '.join(answer.stdout.split())}")
    assert answer.returncode == 0 and returned_bytes >= 512 * MIB, answer.stdout
    expect(kept, on_host)
    return f"the command took {returned_bytes // MIB} MiB back in {seconds:.2f} s, behind an unrecorded reader"


def room_for_others(_: bool) -> str:
    if os.environ.get("CUDAPOOL_MAKE_ROOM") == "0":
        raise Lacking("CUDAPOOL_MAKE_ROOM is 0")
    on_host, runtime, address = pattern(16), ctypes.CDLL(None), ctypes.c_void_p()
    kept = on_host.cuda()
    torch.empty(torch.cuda.mem_get_info()[0] - 1024 * MIB, dtype=torch.uint8, device="cuda")
    code = runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(2048 * MIB))
    assert code == 0, f"cudaMalloc gave error {code} while the cache filled the device"
    runtime.cudaFree(address)
    expect(kept, on_host)
    return "cudaMalloc succeeded while the cache filled the device"


def receive(sender: Connection) -> None:
    try:
        sender.send(int(sender.recv().cpu().sum()))
    except RuntimeError as error:
        sender.send(str(error))


def another_process(_: bool) -> str:
    on_host, processes = pattern(50), torch.multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    receiver = processes.Process(target=receive, args=(theirs,), daemon=True)
    receiver.start()
    theirs.close()
    sent = on_host.cuda()
    ours.send(sent)
    found = ours.recv()
    receiver.join()
    assert found == int(on_host.sum()), f"the other process found {found!r}"
    return "it read a tensor that spans several pages"


def replay_on_cupy(cupy: Any, disturb: Callable[[], object]) -> Tensor:
    """Captures kernels with a temporary between them, which is freed before the replay."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.asarray(pattern(64).numpy())
        result = source * 3 + 1
        del result
        stream.synchronize()
        stream.begin_capture()
        result = source * 3 + 1
        graph = stream.end_capture()
        disturb()
        graph.launch(stream)
        stream.synchronize()
        return torch.from_numpy(result.get())


def with_cupy(_: bool) -> str:
    wanted = pattern(64) * 3 + 1
    try:
        import cupy

        expect(replay_on_cupy(cupy, lambda: None), wanted)
    except Exception as error:
        raise Lacking(f"CuPy does not run here with its own pool: {' '.join(repr(error).split())[:200]}") from error
    import cudapool
    import cudapool.cupy

    cudapool.cupy.install()
    # The tensor and the arrays fit only by taking each other's pages.
    set_limit(torch.cuda.memory_reserved() // MIB + 600)
    torch.zeros(520 * MIB, dtype=torch.uint8, device="cuda")
    tensors = []

    def allocate_beside_the_graph() -> None:
        tensors.append(torch.zeros(200 * MIB, dtype=torch.uint8, device="cuda"))
        torch.cuda.synchronize()

    expect(replay_on_cupy(cupy, allocate_beside_the_graph), wanted)
    assert not tensors[0].cpu().any(), "the graph wrote into a tensor"
    moves = cudapool.metrics()["page_moves"]
    assert moves, "no page went from PyTorch to CuPy"
    return f"arrays took {moves} of PyTorch's pages, and a graph kept its own"


CHECKS: dict[str, Callable[[bool], str]] = {
    "sleep": sleep,
    "trim": trim,
    "making room": room_for_others,
    "another process": another_process,
    "CuPy": with_cupy,
    "spill": spill,
    "pinned": pinned,
}
