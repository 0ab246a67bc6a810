"""Graphs and private pools."""

import ctypes
import threading
import types

import pytest
import torch
from support import (
    MIB,
    MOST,
    acquire,
    block,
    counters,
    driver,
    has_ipc_handle,
    in_own_process,
    needs_torch,
    retire,
    segment_of,
)

pytestmark = pytest.mark.usefixtures("pool")


def pool_of(tensor):
    return tuple(segment_of(tensor)["segment_pool_id"])


def test_a_graph_keeps_its_memory_until_it_is_destroyed():
    graph, source = torch.cuda.CUDAGraph(), block(64 * MIB)
    with torch.cuda.graph(graph):
        scratch = source + 1
        scratch_address, result = scratch.data_ptr(), scratch * 2
        del scratch
    assert pool_of(result) == graph.pool() != pool_of(source)

    torch.cuda.empty_cache()
    other = block(MOST)
    acquire(other.data_ptr(), MOST)
    # A replay writes here, so this must still be mapped, and no other tensor's memory.
    acquire(scratch_address, 64 * MIB)
    graph.replay()
    retire(scratch_address), retire(other.data_ptr())

    del graph, source, result, other
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


def test_graphs_share_a_pool_and_may_fork_streams():
    handle, side, graphs = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), []
    for _ in range(3):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=handle):
            main, large = torch.cuda.current_stream(), block(MOST)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                forked = block(MIB) + 1
            main.wait_stream(side)
            forked.record_stream(main)
            del large
        assert pool_of(forked) == handle


def test_make_graphed_callables():
    layer, batch = torch.nn.Linear(64, 64).cuda(), torch.empty(8, 64, device="cuda", requires_grad=True)
    torch.cuda.make_graphed_callables(layer, (batch,))(batch).sum().backward()
    assert layer.weight.grad.shape == (64, 64)


def test_torch_compile_records_a_branch_after_replaying_its_trunk():
    from torch._inductor import config, cudagraph_trees

    trunk = torch.compile(lambda x: ((x + 1) * 2, x.repeat(3)), backend="cudagraphs")
    branches = [torch.compile(step, backend="cudagraphs") for step in (lambda x: x * 3 + 1, lambda x: x.repeat(2))]
    source = torch.empty(MIB, device="cuda")
    # With this setting PyTorch compares the pool's live blocks with its own tensors at each step.
    with config.patch({"triton.slow_path_cudagraph_asserts": True}), torch.no_grad():
        for branch in branches:
            for _ in range(3):
                torch.compiler.cudagraph_mark_step_begin()
                first, second = trunk(source)
                result = branch(first)
                assert len({first.data_ptr(), second.data_ptr(), result.data_ptr()}) == 3
                del first, second, result
    assert cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter > 0
    torch.compiler.reset()


def test_a_mem_pool_serves_its_thread_and_keeps_its_memory():
    pool, from_thread = torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(pool):
        inside = block(32 * MIB)
        thread = threading.Thread(target=lambda: from_thread.append(block(MIB)))
        thread.start(), thread.join()
        assert pool.use_count() == 2
    assert (pool_of(inside), pool_of(from_thread.pop()), pool.use_count()) == (pool.id, (0, 0), 1)
    assert [segment["allocated_size"] for segment in pool.snapshot()] == [32 * MIB]
    del inside
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 32 * MIB
    del pool
    assert torch.cuda.memory_reserved() == 0


@pytest.fixture
def own_allocator():
    return python_allocator()


def python_allocator():
    """An allocator for a MemPool, with its live segments."""
    state = types.SimpleNamespace(live={}, meanwhile=lambda: None)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def allocate(size, _device, _stream):
        state.meanwhile()
        address = ctypes.c_void_p()
        if driver.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0:
            state.live[address.value] = size
        return address.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def free(address, *_):
        state.meanwhile()
        if state.live.pop(address, None):
            driver.cudaFree(ctypes.c_void_p(address))

    state.handle = torch._C._cuda_customAllocator(*(ctypes.cast(f, ctypes.c_void_p).value for f in (allocate, free)))
    state.functions = (allocate, free)
    return state


def test_a_mem_pool_with_its_own_allocator(own_allocator):
    pool = torch.cuda.MemPool(own_allocator.handle)
    with torch.cuda.use_mem_pool(pool):
        tensor = block(32 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(MOST), block(MOST)
    assert own_allocator.live[tensor.data_ptr()] == 32 * MIB
    del tensor, pool
    assert own_allocator.live == {}


@in_own_process()
def test_a_pools_allocator_may_drop_other_pools_and_empty_the_cache():
    """As the garbage collector may, in an allocator that is written in Python."""
    allocator, garbage = python_allocator(), []
    for _ in range(2):
        with torch.cuda.use_mem_pool(other := torch.cuda.MemPool()):
            garbage.append((block(32 * MIB), other))
    del other
    allocator.meanwhile = lambda: (garbage.pop(), torch.cuda.empty_cache())
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(allocator.handle)):
        block(32 * MIB)
    del pool
    torch.cuda.empty_cache()
    assert (garbage, allocator.live, torch.cuda.memory_reserved()) == ([], {}, 0)


@needs_torch(16)
def test_a_storage_can_be_put_back_at_its_address_in_a_pool():
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        storage = [block(3 * MIB).untyped_storage() for _ in range(2)][1]
        address = storage.data_ptr()
        storage.resize_(0)
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="of the current stream"):
            storage._resize_with_addr_(3 * MIB, address)
        storage._resize_with_addr_(3 * MIB, address)
        assert (storage.data_ptr(), torch.cuda.memory_allocated()) == (address, 3 * MIB)
        with pytest.raises(RuntimeError, match="not idle"):
            block(0).untyped_storage()._resize_with_addr_(3 * MIB, address)


def test_a_graph_can_be_captured_into_such_a_pool(own_allocator):
    pool, graph = torch.cuda.MemPool(own_allocator.handle), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool.id):
        output = block(32 * MIB).zero_()
    graph.replay()
    assert output.data_ptr() in own_allocator.live
    del output, graph, pool
    assert own_allocator.live == {}


def test_memory_that_a_pools_allocator_gave_up_unseen_is_room(own_allocator):
    """vLLM's sleep mode."""
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(own_allocator.handle)):
        weights = block(MOST)
    torch.cuda.synchronize()
    driver.cudaFree(ctypes.c_void_p(own_allocator.live.popitem()[0]))
    block(MOST)
    del weights, pool


def test_inside_a_mem_pool_every_kind_of_idle_memory_makes_room(own_allocator):
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool(own_allocator.handle)
    with torch.cuda.graph(graph):
        block(600 * MIB)
    block(600 * MIB)
    del graph
    with torch.cuda.use_mem_pool(pool):
        block(1500 * MIB)
        block(1800 * MIB)
    assert list(own_allocator.live.values()) == [1800 * MIB]
    del pool


def test_dropping_a_pool_releases_that_pool_only():
    block(512 * MIB)
    cached = counters().held
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        block(32 * MIB)
    del pool
    assert counters().held == cached


@needs_torch(11)
def test_with_no_split_each_tensor_is_a_segment():
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(no_split=True)):
        block(64 * MIB)
        tensors = [block(size) for size in (512, 512, 4 * MIB, 4 * MIB)]
    for tensor in tensors:
        segment = segment_of(tensor)
        assert (segment["address"], len(segment["blocks"]), pool_of(tensor)) == (tensor.data_ptr(), 1, pool.id)


def test_with_use_on_oom_a_pool_lends_its_memory_and_gets_it_back():
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(use_on_oom=True)):
        address = block(MOST).data_ptr()
    assert block(MOST).data_ptr() == address
    with torch.cuda.use_mem_pool(pool):
        assert block(MOST).data_ptr() == address


def tensors_of_a_graph_and_a_pool():
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    with torch.cuda.graph(graph):
        tensors = [block(size).zero_() for size in (4096, 8 * MIB)]
    with torch.cuda.use_mem_pool(pool):
        tensors.append(block(8 * MIB))
    return tensors, graph, pool


def test_graphs_that_are_captured_smallest_first_reuse_their_pool():
    handle, graphs = torch.cuda.graph_pool_handle(), []
    for mib in range(100, 1001, 100):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=handle):
            block(mib * MIB).zero_()
    assert torch.cuda.max_memory_reserved() < 1050 * MIB


@in_own_process(WORLD_SIZE="2")
def test_the_graphs_of_a_rank_can_be_exported():
    with torch.cuda.graph(_graph := torch.cuda.CUDAGraph()):
        tensors = [block(size * MIB).zero_() for size in (8, 8, 8, 300)]
    assert all(map(has_ipc_handle, tensors))


def test_private_memory_has_ipc_handles_by_default():
    tensors, *_owners = tensors_of_a_graph_and_a_pool()
    assert all(map(has_ipc_handle, tensors)) and not has_ipc_handle(block(MIB))


@in_own_process(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_private_memory_is_expandable_on_request():
    tensors, *_owners = tensors_of_a_graph_and_a_pool()
    assert all(segment_of(tensor)["is_expandable"] for tensor in tensors)
    assert "expandable_segments:True" in torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


@in_own_process(PYTORCH_NO_CUDA_MEMORY_CACHING="1")
def test_graphs_and_pools_work_with_caching_off():
    tensors, graph, pool = tensors_of_a_graph_and_a_pool()
    assert [pool_of(tensor) for tensor in tensors] == [graph.pool(), graph.pool(), pool.id]
    del tensors
    graph.replay()
    assert counters().held >= 8 * MIB
    del graph, pool
    assert counters().held < MIB
