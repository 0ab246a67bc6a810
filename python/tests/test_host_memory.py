"""Regions, spill and the pinned pool."""

import ctypes
import gc
import os
import re

import pytest
import torch
from support import MIB, MOST, ROOT, block, calls_of, driver, in_own_process, interrupt_often, needs_torch, violations
from test_sharing import marked, reopened, send_and_check
from torch.multiprocessing.reductions import reduce_tensor

import cudapool

driver.standin_host_bytes.restype = ctypes.c_uint64
# Copies finish only when they are waited for.
with_host_pool = in_own_process(CUDAPOOL_ALLOC_CONF="host_pool:True", STANDIN_LAG="1000000000")


def run_example(heading):
    section = (ROOT / "docs/host-memory.md").read_text().partition(f"\n## {heading}\n")[2]
    names = {"torch": torch, "cudapool": cudapool}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)  # noqa: S102
    names.clear()


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def held_bytes():
    stats = torch.cuda.host_memory_stats()
    return stats.get("reserved_bytes.current", stats["allocated_bytes.current"])


def free_bytes():
    return torch.cuda.mem_get_info()[0]


@pytest.fixture
def regions(pool):
    yield
    gc.collect()
    cudapool.wake()
    torch._C._host_emptyCache()


@in_own_process()
def test_ctrl_c_never_leaves_a_thread_inside_a_region():
    def visit():
        with cudapool.region("visited"):
            pass

    block(1)
    visit()
    interrupt_often(visit)
    cudapool.sleep("visited")


def test_a_sleep_is_refused_during_a_capture(regions):
    with cudapool.region("idle"):
        weights = block(MIB)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="being captured"):
        cudapool.sleep("idle")
    del weights


def test_the_manuals_regions(regions):
    run_example("Regions that sleep")


def test_a_graph_sleeps_with_its_region_and_replays_afterwards(regions):
    graph = torch.cuda.CUDAGraph()
    with cudapool.region("engine", backup=True):
        source = torch.tensor([1, 2], dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph):
            output = block(100 * MIB)[:2].copy_(source)
    torch.cuda.empty_cache()  # What the capture left idle would be released, and not sleep.
    before = free_bytes()
    cudapool.sleep("engine")
    assert free_bytes() - before == cudapool.metrics()["sleeping_bytes"] > 100 * MIB
    cudapool.wake("engine")
    graph.replay()
    assert output.tolist() == [1, 2]


def sleeping_sizes():
    """Of the live blocks that have no memory behind them."""
    blocks = [it for segment in torch.cuda.memory_snapshot() for it in segment["blocks"]]
    is_asleep = lambda it: driver.cuMemGetAddressRange_v2(None, None, ctypes.c_size_t(it["address"]))
    return sorted(it["requested_size"] for it in blocks if it["state"] == "active_allocated" and is_asleep(it))


@in_own_process()
def test_nothing_of_pytorchs_own_sleeps():
    trainer, batch = torch.nn.Linear(256, 256, device="cuda"), torch.empty(8, 256, device="cuda")

    def step():
        return torch.nn.functional.dropout(trainer(batch) @ trainer.weight).sum()

    trainer.weight.grad, trainer.bias.grad = torch.empty_like(trainer.weight), torch.empty_like(trainer.bias)
    with cudapool.region("rollout"):
        step()
        with torch.cuda.graph(rollout := torch.cuda.CUDAGraph()):
            step().backward()
            output = torch.nn.functional.dropout(torch.empty(MIB, device="cuda"))
    cudapool.sleep("rollout")
    assert sleeping_sizes() == [output.nbytes]
    step().backward()
    with torch.cuda.graph(other := torch.cuda.CUDAGraph()):
        step().backward()
    other.replay()
    cudapool.wake("rollout")
    rollout.replay()
    trainer.cpu()
    del rollout, other, output
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} <= {(0, 0)}


@in_own_process()
def test_the_stand_in_refuses_a_workspace_that_sleeps():
    with cudapool.region("asleep"):
        workspace = block(4 * MIB)
    handle = ctypes.c_void_p()
    driver.cublasCreate_v2(ctypes.byref(handle))
    driver.cublasSetWorkspace_v2(handle, ctypes.c_void_p(workspace.data_ptr()), ctypes.c_size_t(4 * MIB))
    assert driver.cublasGemmEx(handle) == 0
    cudapool.sleep()
    assert driver.cublasGemmEx(handle) != 0 and len(violations()) == 1
    os._exit(0)


@in_own_process()
def test_the_graphs_of_torch_compile_stay_awake():
    rollout, trainer = (torch.compile(step, backend="cudagraphs") for step in (lambda x: x + 1, lambda x: x * 2))
    source = torch.empty(MIB, device="cuda")
    with cudapool.region("rollout"), torch.no_grad():
        for _ in range(3):
            rollout(source)
    cudapool.sleep("rollout")
    with torch.no_grad():
        results = [trainer(source)[:1].cpu() for _ in range(3)]
    assert len(results) == 3 and sleeping_sizes() == []


def test_a_capture_into_a_pool_that_sleeps_is_refused(regions):
    with cudapool.region("engine"), torch.cuda.graph(first := torch.cuda.CUDAGraph()):
        _output = block(MIB).zero_()
    cudapool.sleep("engine")
    with pytest.raises(RuntimeError, match="pool sleeps with a region"), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.CUDAGraph().capture_begin(first.pool())


def test_a_backup_is_pinned_once_and_goes_with_the_pinned_cache(regions):
    torch._C._host_emptyCache()
    with cudapool.region("policy"):
        weights = marked(40 * MIB)
    pinnings = calls_of("cuMemHostAlloc")
    for step in range(3):
        weights[:1] = torch.tensor([step], dtype=torch.uint8)
        cudapool.sleep("policy")
        cudapool.wake("policy")
        assert weights[:3].tolist() == [step, 2, 3]
    assert calls_of("cuMemHostAlloc") == pinnings + 1
    torch._C._host_emptyCache()
    assert driver.standin_host_bytes() == 0


@in_own_process(NCCL_GRAPH_REGISTER="1")
def test_a_sleep_is_refused_if_nccl_may_register_graphs():
    with cudapool.region("weights"):
        _weights = block(MIB)
    with pytest.raises(RuntimeError, match="NCCL_GRAPH_REGISTER=0"):
        cudapool.sleep()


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


def test_a_shared_tensor_keeps_its_region_awake(regions):
    with cudapool.region("weights", backup=True):
        tensors = [marked(size) for size in (100, 45 * MIB)]
    cudapool.sleep("weights")
    with pytest.raises(RuntimeError, match="cannot be shared while its region is asleep"):
        reduce_tensor(tensors[0])
    cudapool.wake("weights")
    send_and_check(tensors)
    with pytest.raises(RuntimeError, match='"weights" cannot sleep: part of it is shared with another process'):
        cudapool.sleep()
    del tensors
    gc.collect()
    torch.cuda.ipc_collect()
    cudapool.sleep()


@in_own_process()
def test_pages_of_several_sizes_go_only_to_receivers_that_have_cudapool():
    with cudapool.region("weights"):
        tensors = [marked(size * MIB) for size in (640, 12, 100)]
    with pytest.raises(RuntimeError, match="pages differ in size.* CUDAPOOL_IN_RECEIVERS=1"):
        reduce_tensor(tensors[2])
    os.environ["CUDAPOOL_IN_RECEIVERS"] = "1"
    assert reopened(tensors[2])()[-3:].tolist() == [4, 5, 6]


@in_own_process(CUDAPOOL_ALLOC_CONF="spill_mb:1024")
def test_the_manuals_spill():
    run_example("Spill")


@needs_torch(11)
@with_host_pool
def test_the_manuals_pinned_memory():
    run_example("Pinned host memory")


@in_own_process()
def test_the_pinned_pool_is_off_by_default():
    _batch = pinned(129 * MIB)
    assert driver.standin_host_bytes() == 256 * MIB


@in_own_process()
def test_the_pinned_pool_may_be_asked_for_after_the_switch():
    os.environ["CUDAPOOL_ALLOC_CONF"] = "host_pool:True"
    _batch = pinned(129 * MIB)
    assert driver.standin_host_bytes() == 132 * MIB


@with_host_pool
def test_reuse_waits_for_copies():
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


@with_host_pool
def test_the_data_loader_pins_from_the_pool():
    torch.cuda.init()
    rows = torch.arange(64.0).reshape(16, 4)
    for workers in (0, 1):
        batches = list(torch.utils.data.DataLoader(rows, batch_size=4, pin_memory=True, num_workers=workers))
        assert all(batch.is_pinned() for batch in batches) and held_bytes() == 2 * MIB
        assert torch.cat([batch.to("cuda", non_blocking=True).cpu() for batch in batches]).equal(rows)


@needs_torch(11)
@with_host_pool
def test_a_graph_keeps_its_pinned_memory():
    graph, target = torch.cuda.CUDAGraph(), block(2)
    with torch.cuda.graph(graph):
        target.copy_(pinned(8 * MIB)[:2].fill_(7), non_blocking=True)
    torch._C._host_emptyCache()
    pinned(8 * MIB).fill_(0)
    graph.replay()
    assert target.tolist() == [7, 7]
    del graph
    torch._C._host_emptyCache()
    assert driver.standin_host_bytes() == 0


@needs_torch(10)
@with_host_pool
def test_host_memory_stats_are_true():
    torch.cuda.init()
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    _kept = pinned(4 * MIB)
    pinned(8 * MIB)
    stats = torch.cuda.host_memory_stats()
    assert (stats["active_bytes.current"], stats["active_bytes.peak"]) == (4 * MIB, 12 * MIB)
    assert (stats["active_requests.current"], stats["allocations.current"]) == (1, 2)
    assert stats["num_host_alloc"] == stats["host_alloc_time.count"] == 2
    assert stats["allocated_bytes.current"] == driver.standin_host_bytes()


@needs_torch(16)
@with_host_pool
def test_a_host_mem_pool_stays_with_pytorch():
    host_pool = torch.cuda.HostMemPool()
    with torch.cuda.use_mem_pool(host_pool):
        inside = pinned(3 * MIB)
    inside.to("cuda", non_blocking=True)
    assert inside.is_pinned() and held_bytes() == 0
