"""What NCCL's process groups and verl ask of the allocator."""

import ctypes
import os
import subprocess
from ctypes import c_int, c_size_t
from pathlib import Path

import pytest
import torch
from support import MIB, MOST, block, driver, has_ipc_handle, in_own_process, segment_of, set_settings

import cudapool
from cudapool import _compile

ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_ALLOC, SEGMENT_FREE, SEGMENT_MAP, SEGMENT_UNMAP = range(7)


@pytest.fixture(scope="module")
def as_nccl(installed, tmp_path_factory):
    library, source = tmp_path_factory.mktemp("nccl") / "as_nccl.so", Path(__file__).with_name("as_nccl.cpp")
    flags = [flag for flag in _compile._arguments() if flag.startswith(("-std", "-D", "-isystem", "-L", "-lc10"))]
    subprocess.run(["c++", "-shared", "-fPIC", source, *flags, "-o", library], check=True)
    return str(library)


def attach_tracker(as_nccl):
    """Returns a list that gains each entry, and whether its address had memory at that moment."""
    heard = []

    @ctypes.CFUNCTYPE(None, c_int, c_int, c_size_t, c_size_t, c_size_t)
    def hear(action, device, address, size, pool):
        heard.append(
            (action, device, address, size, pool, driver.cuMemGetAddressRange_v2(None, None, c_size_t(address)) == 0)
        )

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(hear))
    torch.cuda.init()
    ctypes.CDLL(as_nccl).attach(hear)
    return heard


def skips_ordinary_memory(as_nccl):
    function = ctypes.CDLL(as_nccl).skips_ordinary_memory
    function.restype = ctypes.c_bool
    return function()


@in_own_process()
def test_a_tracker_hears_of_a_pools_segment_once_and_while_it_has_memory(as_nccl):
    heard = attach_tracker(as_nccl)
    with torch.cuda.device(1), torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        address, number = block(32 * MIB).data_ptr(), pool.id[1]
    del pool
    actions = (SEGMENT_ALLOC, ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_FREE)
    assert heard == [(action, 1, address, 32 * MIB, number, True) for action in actions]


@in_own_process()
def test_pages_are_shown_so_that_nccl_skips_them_and_every_move_is_told(as_nccl):
    heard, mapped = attach_tracker(as_nccl), set()
    torch.cuda.set_per_process_memory_fraction(0.5)
    tensors = [block(size * MIB) for size in (100, 24) * 8][1::2]
    tensors.append(block(400 * MIB))
    for action, _, address, size, *_ in heard:
        assert action not in (SEGMENT_ALLOC, SEGMENT_FREE)
        mebibytes = set(range(address // MIB, (address + size) // MIB))
        if action in (SEGMENT_MAP, SEGMENT_UNMAP):
            assert mebibytes.isdisjoint(mapped) if action == SEGMENT_MAP else mebibytes <= mapped
            mapped ^= mebibytes
    assert len(mapped) * MIB == torch.cuda.memory_reserved() and skips_ordinary_memory(as_nccl)


@in_own_process(CUDAPOOL_ALLOC_CONF="expandable_segments:False")
def test_nccl_may_register_ordinary_memory_only_while_there_are_no_pages(as_nccl):
    block(MIB)
    assert not skips_ordinary_memory(as_nccl)
    set_settings("expandable_segments:True")
    _in_pages = block(64 * MIB)
    set_settings("expandable_segments:False")
    assert skips_ordinary_memory(as_nccl)


@in_own_process()
def test_a_pools_segments_are_numbered_in_the_order_of_their_making(as_nccl):
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        tensors = [block(size * MIB) for size in (32, 64, 16)]
    numbers = [ctypes.CDLL(as_nccl).registration_counter(c_size_t(tensor.data_ptr())) for tensor in tensors]
    assert 0 <= numbers[0] < numbers[1] < numbers[2] or (numbers == [-2] * 3 and torch.__version__ < "2.11")


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="this group starts NCCL itself at once, which takes a GPU")
@pytest.mark.parametrize("settings", ["", "expandable_segments:False"])
@in_own_process(TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1")
def test_an_nccl_group_that_comes_before_cuda_uses_its_registration_hook_only_without_pages(settings):
    os.environ["CUDAPOOL_ALLOC_CONF"] = settings
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    # The group starts CUDA if, and only if, it attaches the hook.
    assert torch._C._accelerator_isAllocatorInitialized() == bool(settings)
    block(64 * MIB)
    torch.cuda.empty_cache()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("at_start", ["", "expandable_segments:True"])
@in_own_process()
def test_expandable_segments_go_off_for_a_weight_sync_and_on_again(at_start):
    set_settings(at_start)
    for size in (256, 512):
        assert segment_of(block(size * MIB))["is_expandable"]
        set_settings("expandable_segments:False")
        assert has_ipc_handle(block(64 * MIB))
        set_settings("expandable_segments:True")


@in_own_process()
def test_nccl_is_shown_a_region_as_pages_and_so_does_not_register_it(as_nccl):
    heard = attach_tracker(as_nccl)
    with cudapool.region("weights"):
        segment = segment_of(block(32 * MIB))
    torch.cuda.empty_cache()
    assert [action for action, *_ in heard] == [SEGMENT_MAP, ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_UNMAP]
    assert segment["is_expandable"] and segment["segment_pool_id"] == (0, 0)


@pytest.mark.parametrize("settings", ["", "expandable_segments:False"])
@in_own_process()
def test_a_new_nccl_group_finds_nothing_that_sleeps(as_nccl, settings):
    set_settings(settings)
    outside = block(32 * MIB)
    with cudapool.region("engine"):
        weights = block(32 * MIB)
        with torch.cuda.graph(_graph := torch.cuda.CUDAGraph()):
            output = block(32 * MIB).zero_()
    find = ctypes.CDLL(as_nccl).registration_counter
    is_shown = [find(c_size_t(segment_of(it)["address"])) != -1 for it in (outside, weights, output)]
    assert is_shown == [True, False, False]


@in_own_process(CUDAPOOL_ALLOC_CONF="expandable_segments:False")
def test_a_tracker_hears_of_a_release_in_the_background_with_its_device_current(as_nccl):
    current = []

    @ctypes.CFUNCTYPE(None, c_int, c_int, c_size_t, c_size_t, c_size_t)
    def hear(action, *_):
        if action == SEGMENT_FREE:
            device = c_int(-1)
            driver.cuCtxGetDevice(ctypes.byref(device))
            current.append(device.value)

    torch.cuda.set_device(1)
    ctypes.CDLL(as_nccl).attach(hear)
    block(MOST)
    assert driver.cudaMalloc(ctypes.byref(c_size_t()), c_size_t(MOST)) == 0 and current == [1]
