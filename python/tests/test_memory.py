"""Allocation, running out of memory, and the figures."""

import pytest
import torch
from support import DEVICE_BYTES, MIB, MOST, block, counters, in_own_process, set_settings

import cudapool

pytestmark = pytest.mark.usefixtures("pool")


def test_the_backend_is_cudapool_and_installing_again_does_nothing():
    kept = block(100)
    cudapool.torch.install()
    assert torch.cuda.get_allocator_backend() == "cudapool" and cudapool.torch.is_installed()
    assert cudapool.metrics()["live_bytes"] == kept.numel()


def test_an_empty_tensor_takes_nothing():
    assert block(0).data_ptr() == 0 and torch.cuda.memory_stats()["allocation.all.allocated"] == 0


@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_figures_peaks_and_resets(api):
    small, large = block(1000), block(30 * MIB)
    assert api.memory_allocated() == 30 * MIB + 1024 <= api.memory_reserved()
    del large
    assert (api.memory_allocated(), api.max_memory_allocated()) == (1024, 30 * MIB + 1024)
    assert api.memory_reserved() == api.max_memory_reserved() > 30 * MIB
    stats = api.memory_stats()
    assert stats["requested_bytes.small_pool.current"] == small.numel()
    assert (stats["allocated_bytes.large_pool.freed"], stats["allocation.all.allocated"]) == (30 * MIB, 2)
    assert stats["max_split_size"] == -1

    api.empty_cache()
    api.reset_peak_memory_stats()
    api.reset_accumulated_memory_stats()
    assert api.max_memory_allocated() == 1024
    assert api.max_memory_reserved() == DEVICE_BYTES - torch.cuda.mem_get_info()[0] == 2 * MIB
    assert api.memory_stats()["allocation.all.allocated"] == 0


def test_the_summary_has_our_figures():
    _kept = block(30 * MIB)
    assert "30720 KiB" in torch.cuda.memory_summary()


def test_a_device_that_does_not_exist_is_an_error():
    with pytest.raises(RuntimeError, match="Invalid device"):
        torch.cuda.memory_stats(5)


def test_out_of_memory_has_our_figures_and_the_next_allocation_succeeds():
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: seen.append(figures))
    _kept = block(MOST)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        block(MOST)
    message = str(caught.value)
    assert message.startswith("CUDA out of memory. Tried to allocate 1.25 GiB.")
    assert "1.25 GiB is allocated by cudapool" in message
    assert message.splitlines()[0].endswith("`cudapool run --record run.pickle`.")
    assert seen == [(0, MOST, DEVICE_BYTES, torch.cuda.mem_get_info()[0])]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert block(100 * MIB).data_ptr() != 0


def test_a_size_beyond_any_device_is_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
        block(2**62)


def test_accelerate_finds_a_batch_size():
    @pytest.importorskip("accelerate.utils").find_executable_batch_size(starting_batch_size=16)
    def train(batch_size):
        block(batch_size * 200 * MIB)
        return batch_size

    assert 8 <= train() <= 10


def test_the_memory_fraction_caps_one_device():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert torch.cuda.get_per_process_memory_fraction() == 0.25
    with pytest.raises(torch.OutOfMemoryError, match="512.00 MiB allowed"):
        block(600 * MIB)
    block(400 * MIB), block(600 * MIB, "cuda:1")


def test_data_is_intact_after_page_moves_and_empty_cache():
    # The filler below then fits only in the spacers' pages.
    torch.cuda.set_per_process_memory_fraction(0.5)
    originals = [torch.randint(256, (24 * MIB + i,), dtype=torch.uint8) for i in range(8)]
    kept, spacers = [], []
    for original in originals:
        kept.append(original.cuda())
        spacers.append(block(90 * MIB))
    spacers.clear()
    filler = torch.full((300 * MIB,), 7, dtype=torch.uint8).cuda()
    assert cudapool.metrics()["page_moves"] > 0
    for _ in ("after the moves", "after empty_cache"):
        assert all(torch.equal(tensor.cpu(), original) for tensor, original in zip(kept, originals, strict=True))
        assert filler.cpu().aminmax() == (7, 7)
        torch.cuda.empty_cache()


def test_raw_allocations():
    for stream in (None, torch.cuda.Stream()):
        address = torch.cuda.caching_allocator_alloc(4096, stream=stream)
        assert torch.cuda.memory_allocated() == 4096
        torch.cuda.caching_allocator_delete(address)
        assert torch.cuda.memory_allocated() == 0


def test_a_lazy_clone_is_copied_on_write():
    original = torch.arange(10).cuda()
    clone = original._lazy_clone()
    assert clone.data_ptr() != original.data_ptr() and clone.cpu().tolist() == list(range(10))


def test_cudnn_benchmark():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        output = torch.nn.Conv2d(3, 8, 3).cuda()(torch.empty(2, 3, 16, 16, device="cuda"))
        output.sum().backward()
    assert output.shape == (2, 8, 14, 14)


def test_the_profiler_sees_allocations_and_frees():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        block(3 * MIB)
    changes = [event.self_device_memory_usage for event in profile.events()]
    assert sorted(filter(None, changes)) == [-3 * MIB, 3 * MIB]


def test_a_bad_free_raises_and_changes_nothing():
    freed, kept = torch.cuda.caching_allocator_alloc(1024), block(4096)
    torch.cuda.caching_allocator_delete(freed)
    for address in (freed, kept.data_ptr() + 512, 0x1000):
        with pytest.raises(RuntimeError, match="not a live allocation"):
            torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == 4096


def test_the_active_peak_leaves_out_frees_that_have_finished():
    side = torch.cuda.Stream()
    block(MOST)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(16):
        block(64 * MIB).record_stream(side)
        torch.cuda.synchronize()
    stats = torch.cuda.memory_stats()
    assert stats["active_bytes.all.peak"] == stats["requested_bytes.all.peak"] == 64 * MIB


@in_own_process(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False")
def test_the_peak_of_split_memory_is_a_running_figure():
    block(512 * MIB)
    block(2 * MIB)
    stats = torch.cuda.memory_stats()
    assert (stats["inactive_split_bytes.all.peak"], stats["inactive_split_bytes.all.current"]) == (510 * MIB, 0)


def test_empty_cache_with_nothing_to_release_does_not_wait():
    _kept = block(64 * MIB)
    torch.cuda.empty_cache()
    torch.cuda.Event().record()
    before = counters().syncs
    torch.cuda.empty_cache()
    assert counters().syncs == before


@in_own_process(STANDIN_MEMORY_BYTES="25386352640")
def test_a_fraction_that_means_n_mib_admits_n_mib():
    for size in range(20 * MIB, 420 * MIB, 2 * MIB):
        torch.cuda.set_per_process_memory_fraction(size / 25386352640)
        block(size)
        torch.cuda.empty_cache()


@in_own_process()
def test_placement_settings_change_while_running_and_a_bad_string_changes_nothing():
    def rounded(size):
        _kept = block(size)
        return torch.cuda.memory_allocated()

    torch.cuda.set_per_process_memory_fraction(0.5)
    set_settings("roundup_power2_divisions:4")
    with pytest.raises((RuntimeError, ValueError), match="no_such_key"):
        set_settings("no_such_key:1")
    assert rounded(70 * MIB) == 80 * MIB
    set_settings("")
    assert (rounded(70 * MIB), torch.cuda.get_per_process_memory_fraction()) == (70 * MIB, 0.5)


def test_caching_can_be_turned_off_and_on_while_running():
    cached, graph = block(MIB), torch.cuda.CUDAGraph()
    cached_raw, held = torch.cuda.caching_allocator_alloc(512), counters().held
    torch.cuda.caching_allocator_enable(False)
    try:
        tensor, raw = block(64 * MIB), torch.cuda.caching_allocator_alloc(2 * MIB)
        assert (counters().held - held, torch.cuda.memory_allocated()) == (66 * MIB, MIB + 512)
        tensor.record_stream(torch.cuda.Stream())
        torch.cuda.caching_allocator_delete(cached_raw)
        with pytest.raises(torch.OutOfMemoryError):
            block(2 * MOST)
        with torch.cuda.graph(graph):
            del tensor
            _output = cached + 1
        held = counters().held
    finally:
        torch.cuda.caching_allocator_enable(True)
    torch.cuda.caching_allocator_delete(raw)
    assert counters().held == held - 2 * MIB < 64 * MIB
