"""These tests use the installed package and real PyTorch on the stand-in driver: tests/standin/run pytest"""

import ctypes
import gc
import os

import pytest
from support import DEVICE_BYTES, driver, violations

if "libcuda" not in os.environ.get("LD_PRELOAD", ""):
    pytest.exit("These tests need the stand-in driver: tests/standin/run pytest", returncode=2)
os.environ.update(STANDIN_DEVICES="2", STANDIN_MEMORY_BYTES=str(DEVICE_BYTES), STANDIN_EXPORT="1")
for name in ("CUDAPOOL_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "RANK"):
    os.environ.pop(name, None)
# Otherwise transformers looks for GPU kernels on the network.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")


@pytest.fixture(scope="session")
def installed():
    import cudapool.torch

    cudapool.torch.install()


@pytest.fixture
def pool(installed):
    """PyTorch on cudapool with nothing held and no limit, and a check afterwards that no device rule was broken."""
    import torch

    torch.cuda.init()
    known = violations()
    yield
    torch.cuda.memory._record_memory_history(None)
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    for device in range(2):
        torch.cuda.set_per_process_memory_fraction(1.0, device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)
    assert violations() == known


@pytest.fixture
def foreign_stream(pool):
    """The handle of a stream that neither framework owns. The test destroys it."""
    handle = ctypes.c_void_p()
    assert driver.cudaStreamCreateWithFlags(ctypes.byref(handle), 1) == 0
    return handle
