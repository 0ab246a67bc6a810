"""Scopes, metrics and the fastai callback."""

import pickle
import warnings

import pytest
import torch
from support import DEVICE_BYTES, MIB, block

import cudapool

pytestmark = pytest.mark.usefixtures("pool")


def test_a_scope_reports_its_stage_and_cleans_up(capsys):
    _earlier = block(200 * MIB)[:0].clone(), block(10 * MIB)
    with cudapool.scope("fine-tune") as stage:
        _kept, cycle = block(20 * MIB), [block(100 * MIB)]
        cycle.append(cycle)
        with cudapool.scope("inner", quiet=True) as inner:
            block(MIB)
        del cycle
    assert (stage.start_bytes, stage.peak_bytes, stage.end_bytes) == (10 * MIB, 131 * MIB, 30 * MIB)
    assert (stage.left_alive_bytes, stage.left_alive_blocks, inner.left_alive_bytes) == (20 * MIB, 1, 0)
    assert capsys.readouterr().out == f"{stage}\n" and str(stage).startswith("fine-tune: peak 131.00 MiB")
    assert torch.cuda.memory_reserved() < 100 * MIB and torch.cuda.max_memory_allocated() == 200 * MIB


def test_a_scope_reports_after_an_exception_and_passes_it_on():
    with pytest.raises(torch.OutOfMemoryError), cudapool.scope("too much", device=1) as stage:
        block(50 * MIB, "cuda:1")
        block(2 * DEVICE_BYTES, "cuda:1")
    assert stage.peak_bytes == 50 * MIB and torch.cuda.memory_reserved(1) == 0


def test_metrics_are_flat_numbers_that_agree_with_pytorch():
    _kept = block(1000)
    block(50 * MIB)
    metrics, stats = cudapool.metrics(), torch.cuda.memory_stats()
    assert all(type(value) in (int, float) for value in metrics.values())
    assert (metrics["live_bytes"], metrics["peak_live_bytes"], metrics["live_blocks"]) == (1000, 50 * MIB + 1000, 1)
    assert (metrics["reserved_bytes"], metrics["limit_bytes"]) == (stats["reserved_bytes.all.current"], DEVICE_BYTES)
    assert metrics["fragmentation"] == pytest.approx(1 - 1000 / metrics["reserved_bytes"])
    assert metrics["peak_fragmentation"] == pytest.approx(1 - (50 * MIB + 1000) / metrics["peak_reserved_bytes"])
    assert cudapool.metrics(1, prefix="gpu1/")["gpu1/live_bytes"] == 0


def fit(in_each_epoch, epochs=4):
    if not hasattr(torch.jit, "script"):
        pytest.skip("fastai 2.8 cannot be imported with this torch")
    pytest.importorskip("fastai")
    from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat

    from cudapool.fastai import CudapoolCallback

    rows = [(torch.randn(8), torch.randn(1)) for _ in range(16)]
    loaders = DataLoaders.from_dsets(rows, rows, bs=8, num_workers=0, device=torch.device("cuda"))
    learner = Learner(loaders, torch.nn.Linear(8, 1), loss_func=MSELossFlat(), cbs=CudapoolCallback())
    with warnings.catch_warnings(record=True) as caught, learner.no_logging():
        warnings.simplefilter("always")
        learner.fit(epochs, cbs=Callback(after_train=lambda callback: in_each_epoch()))
    return learner, [str(warning.message) for warning in caught if "cudapool" in str(warning.message)]


def test_a_steady_fit_is_recorded_without_a_warning():
    learner, findings = fit(lambda: block(8 * MIB))
    learner.validate()
    callback = learner.cudapool
    assert findings == [] and [report.name for report in callback.reports] == [f"epoch {i}" for i in range(4)]
    for report, metrics in zip(callback.reports, callback.memory_metrics, strict=True):
        assert report.peak_bytes > 8 * MIB and metrics["live_bytes"] == report.end_bytes > 0

    # As if the next fit had been interrupted, with its scope still open.
    callback.before_train()
    callback.learn = None
    assert pickle.loads(pickle.dumps(callback)).reports == callback.reports


def test_a_leak_draws_one_warning():
    kept = []
    [finding] = fit(lambda: kept.append(block(8 * MIB)))[1]
    assert "live memory rose by 16.0 MiB" in finding and "leak" in finding


def test_held_memory_that_climbs_alone_is_called_fragmentation():
    pools = []

    def strand_memory():
        pools.append(torch.cuda.MemPool())
        with torch.cuda.use_mem_pool(pools[-1]):
            block(32 * MIB)

    [finding] = fit(strand_memory)[1]
    assert "held memory rose by 64.0 MiB" in finding and "fragmentation" in finding
