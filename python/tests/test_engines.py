"""Short forms of what vLLM, SGLang and Megatron do. `tests/engines/run` runs the first two whole."""

import copy
import ctypes
import os
import subprocess
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
import torch
from support import COMMAND, MIB, MOST, block, driver, has_ipc_handle, in_own_process, run, set_settings

OUT_OF_MEMORY = 2
VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"

SEEN_BY_A_HOOK = """
import ctypes, os, torch
seen = lambda name: ctypes.c_size_t.in_dll(ctypes.CDLL(None), name).value
large = lambda: torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
tensors, graph = [large()], torch.cuda.CUDAGraph()
with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
    tensors.append(large())
with torch.cuda.graph(graph):
    tensors += [large().zero_(), large()]
assert seen("hooked_bytes") == torch.cuda.memory_reserved() >= 256 << 20
assert "expandable_segments:True" not in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
del tensors, graph, pool
torch.cuda.empty_cache()
assert seen("hooked_frees") >= 4

# The hook holds its lock while it wakes, so the cache must go back without it.
torch.empty(1280 << 20, dtype=torch.uint8, device="cuda")
frees, address = seen("hooked_frees"), ctypes.c_void_p()
assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(address), ctypes.c_size_t(1280 << 20)) == 0
assert seen("hooked_frees") == frees
"""


def test_a_tool_that_hooks_cuda_malloc_sees_all_memory(installed, tmp_path):
    hook = tmp_path / "hook.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("counting_hook.c"), "-o", hook], check=True)
    run(COMMAND, "run", "--", sys.executable, "-c", SEEN_BY_A_HOOK, LD_PRELOAD=f"{hook}:{os.environ['LD_PRELOAD']}")


def is_told(module="guard"):
    """Asks as the guards of the frameworks do, from a module of that name."""
    return eval(f"'expandable_segments:True' in os.getenv('{VARIABLE}', '')", {"__name__": module, "os": os})


@in_own_process()
def test_a_guard_is_told_of_pages_and_the_variable_stays_the_users():
    assert is_told("vllm.config.vllm") and not is_told("torch_memory_saver.entrypoint")
    assert os.environ.get(VARIABLE) is None and VARIABLE not in os.environ.copy()
    os.environ.setdefault(VARIABLE, "max_split_size_mb:64")
    assert is_told() and os.getenv(VARIABLE) == "max_split_size_mb:64"
    os.environ[VARIABLE] = "expandable_segments:False"
    assert not is_told()
    copied = copy.deepcopy(os.environ)
    copied["ONLY_IN_THE_COPY"] = "1"
    assert copied.get("ONLY_IN_THE_COPY") == "1"


@in_own_process()
def test_compiled_code_can_still_read_the_environment():
    scaled = torch.compile(lambda x: x * int(os.environ.get("SCALE", "2")), backend="eager", fullgraph=True)
    assert scaled(torch.ones(1)).item() == 2


@in_own_process(WORLD_SIZE="2", CUDAPOOL_ALLOC_CONF="idle_release_s:600")
def test_a_framework_that_restores_the_settings_it_read_can_still_export_its_graphs():
    block(1)
    read = torch.cuda.memory._snapshot()["allocator_settings"][VARIABLE]
    assert read == "expandable_segments:True"
    set_settings("expandable_segments:False")
    assert has_ipc_handle(block(64 * MIB)) and not is_told()
    set_settings(read)
    with torch.cuda.graph(_graph := torch.cuda.CUDAGraph()):
        tensors = [block(size * MIB).zero_() for size in (8, 300)]
    assert all(map(has_ipc_handle, tensors)) and is_told()


def create_page(size):
    pinned_on_device_0, page = (ctypes.c_uint32 * 8)(1, 0, 1, 0), c_uint64()
    return driver.cuMemCreate(byref(page), c_size_t(size), pinned_on_device_0, c_uint64(0)), page


def allocate_outside(route):
    """Each of the ways in which a library finds the driver."""
    if route == "linker":
        return create_page(MOST)[0]
    function = driver.cudaMalloc if route == "runtime" else ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    if route == "cuGetProcAddress":
        found = c_void_p()
        assert driver.cuGetProcAddress_v2(b"cuMemAlloc", byref(found), 13000, c_uint64(0), None) == 0
        function = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_size_t)(found.value)
    return function(byref(c_void_p()), c_size_t(MOST))


@pytest.mark.parametrize("route", ["linker", "dlsym", "cuGetProcAddress", "runtime"])
@in_own_process()
def test_an_outside_allocation_gets_the_cache(route):
    _kept = block(100 * MIB)
    block(MOST)
    assert allocate_outside(route) == 0 and torch.cuda.memory_reserved() == 100 * MIB
    assert allocate_outside(route) == OUT_OF_MEMORY


@in_own_process(CUDAPOOL_MAKE_ROOM="0")
def test_making_room_can_be_turned_off():
    block(MOST)
    assert allocate_outside("dlsym") == OUT_OF_MEMORY


@in_own_process()
def test_no_room_is_made_during_a_capture():
    graph, target = torch.cuda.CUDAGraph(), block(8)
    block(MOST)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        target.zero_()
        assert allocate_outside("linker") == OUT_OF_MEMORY
        graph.capture_end()
    graph.replay()


SLEEPS_AS_VLLM_DOES = """
import ctypes, torch, cudapool
from ctypes import byref, c_size_t, c_uint64
from test_engines import create_page, driver
size, address = c_size_t(1200 << 20), c_uint64()

def wake():
    code, page = create_page(size.value)
    assert code == 0 == driver.cuMemMap(address, size, c_size_t(0), page, c_uint64(0)) == driver.cuMemRelease(page)

@ctypes.CFUNCTYPE(ctypes.c_void_p, c_size_t, ctypes.c_int, ctypes.c_void_p)
def allocate(*_):
    driver.cuMemAddressReserve(byref(address), size, c_size_t(0), c_uint64(0), c_uint64(0))
    wake()
    return address.value

source = torch._C._cuda_customAllocator(ctypes.cast(allocate, ctypes.c_void_p).value, 0)
with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(source)):
    cache = torch.empty(size.value, dtype=torch.uint8, device="cuda")
with cudapool.region("more"):
    more = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
driver.cuMemUnmap(address, size)
cudapool.sleep()
torch.empty(1600 << 20, dtype=torch.uint8, device="cuda")
wake()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
"""


def test_an_engine_wakes_beside_the_cache_and_the_summary_leaves_out_what_slept(installed):
    said = run(COMMAND, "run", "--", sys.executable, "-c", SLEEPS_AS_VLLM_DOES, PYTHONPATH=Path(__file__).parent).stderr
    assert "peak held 1.56 GiB, not counting up to 1.37 GiB asleep" in said
