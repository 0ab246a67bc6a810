"""Memory histories and snapshots."""

import json
import pickle

import pytest
import torch
from support import COMMAND, MIB, MOST, block, needs_torch, run, segment_of
from torch.cuda import _memory_viz, memory

pytestmark = pytest.mark.usefixtures("pool")


def events(device=0):
    return memory._snapshot()["device_traces"][device]


def make_activation():
    return block(5 * MIB)


def test_a_dump_has_python_stacks_and_opens_in_both_viewers(tmp_path):
    earlier = block(3 * MIB)
    memory._record_memory_history(stacks="python")
    kept = make_activation()
    block(40 * MIB)
    memory._dump_snapshot(path := tmp_path / "snapshot.pickle")

    snapshot = pickle.loads(path.read_bytes())
    blocks = {b["address"]: b for segment in snapshot["segments"] for b in segment["blocks"]}
    assert [frame["name"] for frame in blocks[kept.data_ptr()]["frames"][:2]] == ["block", "make_activation"]
    assert blocks[earlier.data_ptr()]["frames"] == []
    steps = [e for e in snapshot["device_traces"][0] if not e["action"].startswith("segment")]
    assert [(e["action"], e["size"] // MIB) for e in steps] == [
        ("alloc", 5),
        ("alloc", 40),
        ("free_requested", 40),
        ("free_completed", 40),
    ]
    assert all(e["frames"] and e["time_us"] > 1.7e15 for e in steps)

    assert "total_allocated: 8.0MiB" in _memory_viz.segsum(snapshot)
    assert "del" in _memory_viz.trace(snapshot)
    replay = json.loads(run(COMMAND, "simulate", path, "--json").stdout)
    assert replay["fits"] and replay["peak_live_bytes"] == 48 * MIB


@needs_torch(11)
def test_the_history_is_bounded_filtered_and_cleared():
    memory._record_memory_history(max_entries=6, context=None, skip_actions=["free_requested"])
    for size in range(1, 50):
        block(size)
    assert [(e["action"], e["size"]) for e in events()][-2:] == [("alloc", 49), ("free_completed", 49)]
    assert len(events()) <= 6 and not any(e.get("frames") for e in events())
    assert torch._C._cuda_isHistoryEnabled()
    memory._record_memory_history(None)
    block(1)
    assert events() == [] and not torch._C._cuda_isHistoryEnabled()


@needs_torch(10)
def test_metadata_failures_and_devices_are_recorded():
    memory._record_memory_history(context="alloc", stacks="python")
    memory._set_memory_metadata("forward")
    assert memory._get_memory_metadata() == "forward"
    block(MIB, "cuda:1")
    memory._set_memory_metadata("")
    with pytest.raises(torch.OutOfMemoryError):
        block(2 * MOST)
    by_action = {e["action"]: e for e in events(1)}
    assert by_action["alloc"]["user_metadata"] == "forward" and by_action["alloc"]["frames"]
    # As in PyTorch, a free with no stack of its own shows that of its allocation.
    assert by_action["free_requested"]["frames"] == by_action["alloc"]["frames"]
    [failure] = [e for e in events(0) if e["action"] == "oom"]
    assert (failure["size"], failure["device_free"]) == (2 * MOST, torch.cuda.mem_get_info()[0])


def test_backward_records_from_its_own_thread():
    memory._record_memory_history()
    weight = torch.empty(MIB, device="cuda", requires_grad=True)
    (weight * 2).sum().backward()
    assert weight.grad.data_ptr() in [e["addr"] for e in events() if e["action"] == "alloc"]


def names(item):
    return [frame["name"] for frame in item.get("frames", [])]


def test_a_segment_and_a_live_block_keep_their_stacks_between_recordings():
    memory._record_memory_history(stacks="python")
    kept, freed = make_activation(), make_activation()
    memory._record_memory_history(None)
    address = freed.data_ptr()
    del freed
    successor = block(5 * MIB)
    memory._record_memory_history(stacks="python")
    blocks = {each["address"]: each for each in segment_of(kept)["blocks"]}
    assert "make_activation" in names(segment_of(kept)) and "make_activation" in names(blocks[kept.data_ptr()])
    assert successor.data_ptr() == address and names(blocks[address]) == []


@pytest.mark.parametrize(("context", "culprit"), [("all", "empty_cache"), ("alloc", "make_activation")])
def test_memory_that_goes_back_has_a_stack(context, culprit):
    memory._record_memory_history(context=context, stacks="python")
    make_activation()
    torch.cuda.empty_cache()
    assert culprit in names(next(e for e in events() if e["action"] == "segment_unmap"))


def test_entries_keep_the_stacks_that_they_were_recorded_with():
    for context in ("alloc", "state"):
        memory._record_memory_history(context=context, stacks="python")
        make_activation()
    assert [bool(names(e)) for e in events() if e["action"] == "alloc"] == [True, False]


def test_record_function_leaves_annotations():
    memory._record_memory_history(global_record_annotations=True)
    with torch.profiler.record_function("## forward ##"):
        block(1)
    notes = memory._snapshot()["external_annotations"]
    assert [(note["stage"], note["name"]) for note in notes] == [("START", "## forward ##"), ("END", "## forward ##")]
    assert notes[0]["time_us"] <= events()[-1]["time_us"] <= notes[1]["time_us"]


@needs_torch(16)
def test_an_annotation_has_its_own_stack_and_a_block_can_be_asked_for_its():
    memory._record_memory_history(stacks="python")
    tensor = make_activation()
    memory._annotate_tensor(tensor[1:], "saved")
    entry = events()[-1]
    assert (entry["action"], entry["addr"], entry["user_metadata"]) == ("annotate", tensor.data_ptr(), "saved")
    assert entry["frames"][0]["name"] == "_annotate_tensor"
    assert "make_activation" in [frame["name"] for frame in memory._allocation_traceback(tensor.data_ptr())]
    assert memory._allocation_traceback(tensor.data_ptr() + 1) is None
