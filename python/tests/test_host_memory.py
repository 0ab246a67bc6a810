"""Regions, spill and the pinned pool. The last two are settings, so their cases share a process of their own."""

import ctypes
import gc
import os
import re
import sys

import pytest
import torch
from support import MIB, MOST, ROOT, block, driver, run

import cudapool

driver.standin_host_bytes.restype = ctypes.c_uint64
SETTINGS = "spill_mb:1024,host_pool:True"


def run_example(heading):
    section = (ROOT / "docs/host-memory.md").read_text().partition(f"\n## {heading}\n")[2]
    names = {"torch": torch, "cudapool": cudapool}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)  # noqa: S102
    names.clear()


def free_bytes():
    return torch.cuda.mem_get_info()[0]


@pytest.fixture
def regions(pool):
    yield
    gc.collect()
    cudapool.wake()


def test_the_manuals_regions(regions):
    run_example("Regions that sleep")


def test_a_graph_sleeps_with_its_region_and_replays_afterwards(regions):
    graph = torch.cuda.CUDAGraph()
    with cudapool.region("engine", backup=True):
        source = torch.tensor([1, 2], dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph):
            output = block(100 * MIB)[:2].copy_(source)
    before = free_bytes()
    cudapool.sleep("engine")
    assert free_bytes() - before == cudapool.metrics()["sleeping_bytes"] > 100 * MIB
    cudapool.wake("engine")
    graph.replay()
    assert output.tolist() == [1, 2]


def test_a_wake_without_room_is_the_usual_error_and_can_be_retried(regions):
    with cudapool.region("rollout"):
        cache = block(MOST)
    address = cache.data_ptr()
    cudapool.sleep("rollout")
    trainer = block(MOST)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 1.25 GiB"):
        cudapool.wake()
    del trainer
    cudapool.wake()
    assert cache.data_ptr() == address and cache[-2:].copy_(torch.tensor([1, 2], dtype=torch.uint8)).tolist() == [1, 2]


def test_a_region_spans_devices_and_ends_with_an_exception(regions):
    with pytest.raises(KeyError), cudapool.region("shards"):
        _shards = [block(20 * MIB, f"cuda:{device}") for device in range(2)]
        raise KeyError
    _outside = block(40 * MIB)
    cudapool.sleep("shards")
    assert [cudapool.metrics(device)["sleeping_bytes"] for device in range(2)] == [20 * MIB] * 2


def test_mistakes_with_regions_are_named(regions):
    with pytest.raises(RuntimeError, match='no region "wieghts"'):
        cudapool.sleep("wieghts")
    with pytest.raises(TypeError, match="name is a string"):
        cudapool.sleep(["weights"])
    with cudapool.region("modèle"), pytest.raises(RuntimeError, match="still inside"):
        cudapool.sleep("modèle")
    cudapool.sleep("modèle")
    with pytest.raises(RuntimeError, match='"modèle" is asleep'), cudapool.region("modèle"):
        pass


def test_spill_and_the_pinned_pool():
    result = run(sys.executable, __file__, CUDAPOOL_ALLOC_CONF=SETTINGS, STANDIN_LAG=10**9)
    assert result.stderr.count("spilled to host memory") == 1


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def held_bytes():
    stats = torch.cuda.host_memory_stats()
    return stats.get("reserved_bytes.current", stats["allocated_bytes.current"])


def check_that_reuse_waits_for_copies():
    for device, stream in ((0, torch.cuda.default_stream(0)), (1, torch.cuda.Stream(1))):
        torch._C._host_emptyCache()
        batch = pinned(8 * MIB)
        address = batch.data_ptr()
        with torch.cuda.stream(stream):
            batch[4096:8192].to(f"cuda:{device}", non_blocking=True)
        del batch
        other = pinned(8 * MIB)
        assert other.data_ptr() != address
        stream.synchronize()
        assert pinned(8 * MIB).data_ptr() == address
        del other


def check_the_data_loader():
    rows = torch.arange(64.0).reshape(16, 4)
    for workers in (0, 1):
        batches = list(torch.utils.data.DataLoader(rows, batch_size=4, pin_memory=True, num_workers=workers))
        assert all(batch.is_pinned() for batch in batches) and held_bytes() == 2 * MIB
        assert torch.cat([batch.to("cuda", non_blocking=True).cpu() for batch in batches]).equal(rows)


def check_that_a_graph_keeps_its_pinned_memory():
    graph, target = torch.cuda.CUDAGraph(), block(2)
    with torch.cuda.graph(graph):
        target.copy_(pinned(8 * MIB)[:2].fill_(7), non_blocking=True)
    torch._C._host_emptyCache()
    pinned(8 * MIB).fill_(0)
    graph.replay()
    assert target.tolist() == [7, 7]


def check_the_statistics():
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    _kept = pinned(4 * MIB)
    pinned(8 * MIB)
    stats = torch.cuda.host_memory_stats()
    assert (stats["active_bytes.current"], stats["active_bytes.peak"]) == (4 * MIB, 12 * MIB)
    assert (stats["active_requests.current"], stats["allocations.current"]) == (1, 2)
    assert stats["num_host_alloc"] == stats["host_alloc_time.count"] == 2
    assert stats["allocated_bytes.current"] == driver.standin_host_bytes()


def check_that_a_host_mem_pool_works():
    host_pool = torch.cuda.HostMemPool()
    with torch.cuda.use_mem_pool(host_pool):
        inside = pinned(3 * MIB)
    inside.to("cuda", non_blocking=True)
    assert inside.is_pinned() and held_bytes() == 0


if __name__ == "__main__":
    import cudapool.torch

    # As scripts do: the settings come after the switch.
    del os.environ["CUDAPOOL_ALLOC_CONF"]
    cudapool.torch.install()
    os.environ["CUDAPOOL_ALLOC_CONF"] = SETTINGS
    torch.cuda.init()
    checks = [lambda: run_example("Spill"), check_that_reuse_waits_for_copies, check_the_data_loader]
    if torch.__version__ >= "2.11":
        checks += [
            lambda: run_example("Pinned host memory"),
            check_that_a_graph_keeps_its_pinned_memory,
            check_the_statistics,
        ]
    if hasattr(torch.cuda, "HostMemPool"):
        checks.append(check_that_a_host_mem_pool_works)
    for check in checks:
        check()
        gc.collect()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
        assert driver.standin_host_bytes() == 0, check
