"""Streams and several devices."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    DEVICE_BYTES,
    MIB,
    MOST,
    acquire,
    block,
    calls_of,
    driver,
    in_own_process,
    retire,
    set_settings,
    use,
    use_and_free_most,
)

pytestmark = pytest.mark.usefixtures("pool")


def test_streams_share_memory_in_order():
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream(priority=-1)) * 2:
        use_and_free_most(stream)
    stats = torch.cuda.memory_stats()
    assert stats["num_device_free"] == 0 and stats["reserved_bytes.all.peak"] <= DEVICE_BYTES


@in_own_process(STANDIN_RECYCLE="1")
def test_a_stream_for_each_request_holds_what_a_few_do():
    for _ in range(100):
        handle = ctypes.c_void_p()
        assert driver.cudaStreamCreateWithFlags(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            block(4 * MIB).zero_()
        assert driver.cudaStreamSynchronize(handle) == 0 and driver.cudaStreamDestroy(handle) == 0
    assert torch.cuda.max_memory_reserved() <= 10 * 20 * MIB


def test_an_allocation_does_not_spoil_the_capture_of_another_library(foreign_stream):
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            block(MOST // 2)
    graph = ctypes.c_void_p()
    assert driver.cudaStreamBeginCapture(foreign_stream, 2) == 0
    block(300 * MIB)
    assert driver.cudaStreamEndCapture(foreign_stream, ctypes.byref(graph)) == 0
    assert driver.cudaGraphDestroy(graph) == 0 and driver.cudaStreamDestroy(foreign_stream) == 0


def test_record_stream_holds_a_block_until_that_work_is_done():
    side, tensor = torch.cuda.Stream(), block(MOST)
    acquire(tensor.data_ptr(), MOST)
    side.wait_stream(torch.cuda.current_stream())
    tensor.record_stream(side)
    use(tensor.data_ptr(), side.cuda_stream)
    retire(tensor.data_ptr())
    del tensor
    stats = torch.cuda.memory_stats()
    assert (stats["allocated_bytes.all.current"], stats["active_bytes.all.current"]) == (0, MOST)
    use_and_free_most(torch.cuda.current_stream())


def test_record_stream_ignores_empty_and_foreign_tensors():
    owner = block(MIB)
    for tensor in (block(0), torch.from_dlpack(owner)):
        tensor.record_stream(torch.cuda.Stream())
    del owner, tensor
    assert torch.cuda.memory_stats()["active.all.current"] == 0


def test_an_external_stream_may_be_destroyed_without_notice(foreign_stream):
    use_and_free_most(torch.cuda.ExternalStream(foreign_stream.value))
    assert driver.cudaStreamDestroy(foreign_stream) == 0
    use_and_free_most(torch.cuda.current_stream())


@pytest.mark.parametrize("settings", ["", "expandable_segments:False"])
@in_own_process(STANDIN_LAG="5000")
def test_a_reader_that_neither_allocates_nor_is_recorded_is_waited_for(settings):
    """As FSDP2 and vLLM do: the owner would wait for the reader only before its own next allocation."""
    set_settings(settings)
    owner, reader, other = (torch.cuda.Stream() for _ in range(3))
    for then in (lambda: use_and_free_most(other), torch.cuda.empty_cache) * 2:
        with torch.cuda.stream(owner):
            tensor = block(MOST)
        acquire(tensor.data_ptr(), MOST, owner.cuda_stream)
        reader.wait_stream(owner)
        use(tensor.data_ptr(), reader.cuda_stream)
        retire(tensor.data_ptr())
        del tensor
        owner.synchronize()
        then()


def take_turns(size, *streams):
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            block(size)


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
@in_own_process()
def test_no_capture_is_spoilt_by_streams_that_share_memory_meanwhile(mode):
    first, second, graph = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    take_turns(MOST, first, second)
    waits_before = calls_of("cuCtxSynchronize")
    assert waits_before > 0, "these streams should have shared memory"
    with torch.cuda.graph(graph, capture_error_mode=mode), ThreadPoolExecutor(1) as elsewhere:
        waits_before = calls_of("cuCtxSynchronize")
        block(64 * MIB).zero_()
        elsewhere.submit(take_turns, 300 * MIB, first, second).result()
        # Not even to avoid failing.
        with contextlib.suppress(torch.OutOfMemoryError):
            elsewhere.submit(take_turns, MOST, first, second).result()
        block(128 * MIB).zero_()
    assert calls_of("cuCtxSynchronize") == waits_before
    graph.replay()


@pytest.mark.parametrize("is_external", [False, True])
@in_own_process()
def test_no_capture_is_spoilt_between_two_scopes_of_its_pool(is_external):
    """PyTorch ends one and begins another as a capture enters a conditional node."""
    first, second, graph = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    stream = torch.cuda.ExternalStream(stream.cuda_stream) if is_external else stream
    with torch.cuda.graph(graph, pool, stream, "thread_local"), ThreadPoolExecutor(1) as elsewhere:
        waits_before = calls_of("cuCtxSynchronize")
        torch._C._cuda_endAllocateToPool(0, pool)
        with contextlib.suppress(torch.OutOfMemoryError):
            elsewhere.submit(take_turns, MOST, first, second).result()
        assert calls_of("cuCtxSynchronize") == waits_before
        torch._C._cuda_beginAllocateCurrentStreamToPool(0, pool)
    take_turns(MOST, first, second)
    assert calls_of("cuCtxSynchronize") > waits_before


def test_external_events_time_a_graph():
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        start.record()
        block(MIB).zero_()
        end.record()
    graph.replay()
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_record_stream_with_a_stream_of_another_device():
    reader, tensor = torch.cuda.Stream(1), block(MOST)
    with torch.cuda.stream(reader):
        block(1, "cuda:1").zero_()
    tensor.record_stream(reader)
    del tensor
    assert not reader.query()
    block(MOST)
    torch.cuda.current_stream(0).synchronize()
    assert reader.query()


def test_copies_between_devices():
    original = torch.arange(MIB)
    near = original.to("cuda:0")
    far = near.to("cuda:1")
    assert torch.equal(far.to("cuda:0").cpu(), original)
    assert [torch.cuda.memory_allocated(device) for device in (0, 1)] == [8 * MIB, 8 * MIB]
    del far
    assert [torch.cuda.memory_allocated(device) for device in (0, 1)] == [8 * MIB, 0]


def test_peer_access_covers_present_and_future_pages():
    present = block(MIB, "cuda:1")
    block(1).copy_(present[:1]), present[:1].copy_(block(1))
    for tensor in (present, block(MOST, "cuda:1")):
        # Device 0 is current, so this is a use from there.
        torch.cuda.synchronize(1)
        acquire(tensor.data_ptr(), tensor.numel())
        retire(tensor.data_ptr())
        torch.cuda.synchronize(0)
