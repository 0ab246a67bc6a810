"""The seeded jobs. Each is a generator that takes one step and yields its loss. They need nothing but PyTorch."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch import Tensor, nn

Steps = Iterator[Tensor]
KeysAndValues = tuple[Tensor, Tensor]
HEAD_WIDTH = 64
# About 10 ms, in which the host queues all the readers and gets well ahead of them.
LATE_CYCLES = 20_000_000


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    tokens: int
    batch: int


class Block(nn.Module):
    """Attention is spelled out, because the fused kernels are not deterministic on every GPU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, past: KeysAndValues | None) -> tuple[Tensor, KeysAndValues]:
        heads = self.project(self.norms[0](x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        queries, keys, values = heads.unbind()
        if past:
            keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
        attended = (queries @ keys.mT / HEAD_WIDTH**0.5).softmax(-1) @ values
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.norms[1](x)), (keys, values)


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        with torch.device("cuda"):
            self.blocks = nn.ModuleList(Block(size.width) for _ in range(size.layers))

    def forward(self, inputs: Tensor) -> Tensor:
        """The loss of predicting each token's successor."""
        x = inputs
        for block in self.blocks:
            x, _ = block(x, None)
        return (x - inputs.roll(-1, 1)).square().mean()


def batch_of(size: Size, tokens: int) -> Tensor:
    return torch.randn(size.batch, tokens, size.width, device="cuda")


def train(model: nn.Module, size: Size, lengths: Iterator[int]) -> Steps:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for tokens in lengths:
        loss = model(batch_of(size, tokens))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def changing_lengths(size: Size) -> Iterator[int]:
    """The longest comes after the cache has been cut up by shorter ones, and early enough for a short trial."""
    draw = random.Random(1)
    return (size.tokens if step == 3 else draw.randint(size.tokens // 4, size.tokens) for step in itertools.count())


def fixed_shapes(size: Size) -> Steps:
    return train(Transformer(size), size, itertools.repeat(size.tokens))


def changing_shapes(size: Size) -> Steps:
    return train(Transformer(size), size, changing_lengths(size))


@torch.no_grad()
def generation(size: Size) -> Steps:
    """A step is one token, for which every layer's cache is copied to grow."""
    model = Transformer(size)
    x, caches = batch_of(size, size.tokens // 2), [None] * size.layers
    while True:
        for layer, block in enumerate(model.blocks):
            x, caches[layer] = block(x, caches[layer])
        x = x[:, -1:].tanh()
        yield x.square().mean()


def side_stream(size: Size) -> Steps:
    """FSDP2's gradients: made on a side stream, read on the main one, and freed with no `record_stream`."""
    model, main = Transformer(size), torch.cuda.current_stream()
    side, third = torch.cuda.Stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    for tokens in changing_lengths(size):
        loss = model(batch_of(size, tokens))
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        # Only here does the side stream wait for the readers of what it allocated in the last step.
        side.wait_stream(main)
        with torch.cuda.stream(side):
            reduced = torch.cat([gradient.flatten() for gradient in gradients])
        main.wait_stream(side)
        side.synchronize()
        torch.cuda._sleep(LATE_CYCLES)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            updates = reduced.split([gradient.numel() for gradient in gradients])  # type: ignore[no-untyped-call]
            for parameter, update in zip(model.parameters(), updates, strict=True):
                parameter.sub_(update.view_as(parameter), alpha=0.01)
        count = reduced.numel()
        del gradients, reduced, updates, update
        # If this got the freed block while the main stream still sleeps, the weights would turn to NaN.
        with torch.cuda.stream(third):
            torch.full((count * tokens // size.tokens,), torch.nan, device="cuda")
        yield loss.detach()


def graph(size: Size) -> Steps:
    """A whole captured step is replayed, with eager work of changing shapes in between."""
    model, inputs = Transformer(size), batch_of(size, size.tokens // 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(inputs)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.detach()

    warm_up, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        step()
    torch.cuda.current_stream().wait_stream(warm_up)
    with torch.cuda.graph(captured):
        loss = step()
    for tokens in changing_lengths(size):
        inputs.normal_()
        captured.replay()
        with torch.no_grad():
            evaluated = model(batch_of(size, tokens))
        yield loss + evaluated


def another_process(size: Size, receiver: Connection) -> Steps:
    """Sends a tensor at each step. The receiver reads it with a copy, so this checks its bytes on any driver."""
    for step, tokens in enumerate(changing_lengths(size)):
        on_host = torch.arange(step, step + tokens * size.width * size.batch, dtype=torch.int32)
        sent = on_host.cuda()
        receiver.send(sent)
        found, expected = receiver.recv(), int(on_host.sum())
        if found != expected:
            raise RuntimeError(f"the other process found {found!r} where {expected} was sent")
        yield torch.tensor(float(found))


def receive(sender: Connection) -> None:
    while True:
        try:
            answer: int | str = int(sender.recv().cpu().sum())
        except EOFError:
            return
        except RuntimeError as error:
            answer = str(error)
        sender.send(answer)


def nccl(size: Size) -> Steps:
    """DistributedDataParallel with one rank, whose gradients still go through NCCL's stream."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device("cuda", 0))
    try:
        for loss in train(nn.parallel.DistributedDataParallel(Transformer(size)), size, changing_lengths(size)):
            dist.all_reduce(loss)
            yield loss
    finally:
        dist.destroy_process_group()
