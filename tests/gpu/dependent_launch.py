"""Kernels that start before their predecessors end, on pages that move between them. It needs Hopper or later.

NVIDIA promises such a kernel no coherence between two addresses of one page. If an old write lands after a new one,
or a read is served from a stale cache, the state differs from that of a run in which no page moves.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

BLOCK = 4096


# Triton takes an annotation for a promise about the argument, so there are none but its own.
@triton.jit(do_not_specialize=["turn"])  # type: ignore[untyped-decorator]
def _link(buffer, count, state, turns, early_starts, turn, WRITES: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    gdc_launch_dependents()
    finished_turn = tl.load(turns + program, volatile=True)
    gdc_wait()
    own = state + program * BLOCK + lanes
    values = tl.load(own)
    for start in range(program * BLOCK, count, tl.num_programs(0) * BLOCK):
        if WRITES:
            tl.store(buffer + start + lanes, values + start + lanes)
        else:
            values = values * 31 + tl.load(buffer + start + lanes)
    tl.store(own, values * 5 + turn)
    # Relaxed, because a fence here could hide what the job looks for.
    tl.atomic_add(early_starts + program, (finished_turn != turn - 1).to(tl.int32), sem="relaxed")
    tl.store(turns + program, turn)


class Chain:
    """Each kernel fills a buffer from the state, or folds every word of one into it."""

    def __init__(self) -> None:
        # One block for each multiprocessor leaves room for the next kernels to be resident too.
        self._programs = torch.cuda.get_device_properties().multi_processor_count
        self.state = torch.arange(self._programs * BLOCK, dtype=torch.int32, device="cuda")
        # Of the kernel that first writes the moved pages.
        self.early_starts = torch.zeros(self._programs, dtype=torch.int32, device="cuda")
        self._other_early_starts = torch.zeros_like(self.early_starts)
        self._turns, self._turn = torch.zeros_like(self.early_starts), 0

    def cross_moved_pages(self, count: int) -> None:
        """Of six buffers, four are freed under the kernels that write them. The seventh fits neither gap."""
        count -= count % (2 * BLOCK)
        buffers = [torch.empty(count, dtype=torch.int32, device="cuda") for _ in range(6)]
        for index in (2, 5, 0, 1, 3, 4):
            self._launch(buffers[index], writes=True)
        buffers = [buffers[2], buffers[5]]
        buffers.insert(0, torch.empty(count * 7 // 2, dtype=torch.int32, device="cuda"))
        self._launch(buffers[0], writes=True, is_counted=True)
        for buffer in buffers:
            self._launch(buffer, writes=False)

    def _launch(self, buffer: Tensor, writes: bool, is_counted: bool = False) -> None:
        self._turn += 1
        early_starts = self.early_starts if is_counted else self._other_early_starts
        arguments = (buffer, buffer.numel(), self.state, self._turns, early_starts, self._turn)
        _link[(self._programs,)](*arguments, WRITES=writes, BLOCK=BLOCK, launch_pdl=True)
