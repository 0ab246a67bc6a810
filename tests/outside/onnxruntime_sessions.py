"""Real sessions of ONNX Runtime's CUDA provider, on two stand-in devices of 1 GiB. `onnxruntime` here runs them."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from cudapool import _library
from cudapool.onnxruntime import provider_options

WIDTH = 1024


def model():
    """`y` takes a matrix product and two kernels. `same` is the input after a copy on the device."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Add", ["a", "b"], ["y"]),
        helper.make_node("Flatten", ["x"], ["same"]),
    ]
    x, *outputs = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", WIDTH]) for name in ("x", "y", "same"))
    graph = helper.make_graph(nodes, "layer", [x], outputs, [numpy_helper.from_array(batch(WIDTH), "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def session_on(device, mode=onnxruntime.ExecutionMode.ORT_SEQUENTIAL):
    options = onnxruntime.SessionOptions()
    options.execution_mode = mode
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [("CUDAExecutionProvider", provider_options(device_id=device))]
    return onnxruntime.InferenceSession(model(), options, providers, enable_fallback=False)


def batch(rows):
    return np.random.default_rng(rows).random((rows, WIDTH), np.float32)


def run(session, rows):
    assert np.array_equal(session.run(None, {"x": batch(rows)})[1], batch(rows))


def devices_that_serve(action, *arguments):
    def counts():
        return [_library.stats(device).allocated_blocks.all.increased for device in range(2)]

    before = counts()
    action(*arguments)
    return [device for device, count in enumerate(counts()) if count > before[device]]


@pytest.fixture(autouse=True)
def nothing_leaks_and_no_rule_is_broken():
    yield
    gc.collect()
    # Their frees stay pending until the device has been seen to finish.
    assert _library.load().cudapool_empty_cache() == 0
    assert [_library.stats(device).requested_bytes.all.current for device in range(2)] == [0, 0]
    assert not ctypes.CDLL(None).standin_violation(ctypes.c_size_t(0), ctypes.create_string_buffer(500), 500)


def test_warm_runs_reuse_the_cache():
    session, mapped = session_on(0), []
    for _ in range(3):
        assert all(devices_that_serve(run, session, rows) == [0] for rows in (10, 4000, 300))
        mapped.append(_library.stats(0).device_allocations)
    assert mapped[1] == mapped[2]


@pytest.mark.parametrize("mode", [onnxruntime.ExecutionMode.ORT_SEQUENTIAL, onnxruntime.ExecutionMode.ORT_PARALLEL])
def test_each_session_keeps_to_its_device_on_any_thread(mode):
    sessions = [session_on(device, mode) for device in range(2)]
    for device in (0, 1, 0, 1):
        assert devices_that_serve(run, sessions[device], 100) == [device]
        with ThreadPoolExecutor() as fresh:
            assert fresh.submit(devices_that_serve, run, sessions[device], 100).result() == [device]


def test_a_session_works_after_running_out_of_memory(capfd):
    session = session_on(0)
    with pytest.raises(Exception, match="CUDAExternalAllocator"):
        session.run(None, {"x": np.zeros((100_000, WIDTH), np.float32)})
    assert "cudapool: CUDA out of memory" in capfd.readouterr().err
    run(session, 100)
