"""Tensors that go to another process."""

import contextlib
import os
import resource

import pytest
import torch
from support import MIB, MOST, block, counters, finish, in_own_process, processes, start_process
from torch.multiprocessing.reductions import reduce_tensor

pytestmark = pytest.mark.usefixtures("pool")


def marked(size):
    tensor = block(size)
    tensor[:3], tensor[-3:] = torch.tensor([1, 2, 3], dtype=torch.uint8), torch.tensor([4, 5, 6], dtype=torch.uint8)
    return tensor


def read_and_answer(requests):
    tensors = requests.get(timeout=20)
    for tensor in tensors:
        assert tensor[:3].tolist() + tensor[-3:].tolist() == [1, 2, 3, 4, 5, 6]
        tensor[-3:] = torch.tensor([7, 8, 9], dtype=torch.uint8)
    del tensors, tensor
    torch.cuda.synchronize()
    assert counters().held == 0, "the receiver still has the memory open"


def send_and_check(tensors, **receiver):
    requests = processes.Queue()
    requests.put(tensors)
    finish(start_process(read_and_answer, requests, **receiver))
    assert all(tensor[-3:].tolist() == [7, 8, 9] for tensor in tensors)
    requests.close(), requests.join_thread()


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("uses_cudapool", [True, False], ids=["to cudapool", "to stock PyTorch"])
@pytest.mark.parametrize("memory", ["pages", "segments", "uncached"])
def test_another_process_reads_and_writes_the_same_bytes(memory, uses_cudapool):
    pool = torch.cuda.MemPool()
    torch.cuda.caching_allocator_enable(memory != "uncached")
    with torch.cuda.use_mem_pool(pool) if memory == "segments" else contextlib.nullcontext():
        tensors = [marked(size) for size in (100, 4096, 3 * MIB, 45 * MIB)]
    torch.cuda.caching_allocator_enable(True)
    send_and_check(tensors, uses_cudapool=uses_cudapool)
    del tensors
    torch.cuda.ipc_collect()
    del pool
    torch.cuda.empty_cache()
    assert counters().held == 0


def send_from_stock(requests, done):
    requests.put([marked(4096), marked(30 * MIB)])
    done.wait(60)


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_a_tensor_comes_from_stock_pytorch(settings):
    if settings and torch.__version__ >= "2.12":
        pytest.skip("to export pages, PyTorch needs NVML, which the stand-in lacks")
    requests, done = processes.Queue(), processes.Event()
    sender = start_process(send_from_stock, requests, done, uses_cudapool=False, PYTORCH_CUDA_ALLOC_CONF=settings)
    finish(start_process(read_and_answer, requests))
    done.set()
    finish(sender)


def reopened(tensor):
    rebuild, description = reduce_tensor(tensor)
    # The sender's own storage would be found in PyTorch's cache, and nothing opened.
    torch.multiprocessing.reductions.shared_cache.clear()
    return lambda: rebuild(*description)


def test_small_tensors_open_their_page_once_and_descriptors_close_with_their_blocks():
    reopened(marked(100))()
    torch.cuda.ipc_collect()
    descriptors, tensors = open_descriptors(), [marked(100) for _ in range(50)]
    held = counters().held
    opened = [reopened(tensor)() for tensor in tensors]
    assert counters().held - held == 2 * MIB and opened[-1][:3].tolist() == [1, 2, 3]
    del opened, tensors
    torch.cuda.ipc_collect()
    assert open_descriptors() <= descriptors and torch.cuda.memory_allocated() == 0


@pytest.mark.parametrize("size", [500 * MIB, MOST])
@in_own_process()
def test_a_sent_tensor_that_its_receiver_has_dropped_is_reused_before_the_pool_grows(size):
    _, (*_, counter_file, counter_offset, _event, _must_wait) = reduce_tensor(block(size))
    assert torch.cuda.memory_allocated() == size, "PyTorch should keep it for the receiver"
    torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)
    block(size)
    assert torch.cuda.max_memory_reserved() < 1.1 * size and torch.cuda.memory_stats()["num_ooms"] == 0


def test_a_tensor_of_more_pages_than_the_soft_limit_on_files_reaches_stock_pytorch():
    requests, done = processes.Queue(), processes.Event()
    sender = start_process(send_beyond_the_soft_limit, requests, done)
    finish(start_process(read_and_answer, requests, uses_cudapool=False))
    done.set()
    finish(sender)


def send_beyond_the_soft_limit(requests, done):
    tensor = marked(MOST)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 40, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    requests.put([tensor])
    done.wait(60)


@in_own_process()
def test_beyond_the_hard_limit_on_files_the_sender_is_told_the_cure():
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 40,) * 2)
    with pytest.raises(RuntimeError, match="ulimit -Hn.* use_mem_pool"):
        reduce_tensor(marked(MOST))


@in_own_process(CUDAPOOL_IN_RECEIVERS="1")
def test_more_pages_can_be_shared_than_files_can_be_open():
    tensors = [marked(MIB) for _ in range(300)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 100,) * 2)
    openers = [reopened(tensor) for tensor in tensors]
    assert all(open_it()[-3:].tolist() == [4, 5, 6] for open_it in openers)


@in_own_process()
def test_a_handle_to_a_freed_tensor_is_a_clear_error():
    tensor = marked(MIB)
    open_it = reopened(tensor)
    open_it()
    del tensor
    torch.cuda.ipc_collect()
    with pytest.raises(RuntimeError, match="its sender has freed it"):
        open_it()


@in_own_process(STANDIN_EXPORT="0")
def test_a_driver_that_cannot_export_pages_is_a_clear_error():
    with pytest.raises(RuntimeError, match="cannot share pages .* expandable_segments:False"):
        reduce_tensor(block(MIB))
