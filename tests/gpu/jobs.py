"""The seeded jobs. Each is a generator that takes one step. They need nothing but PyTorch."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.utils.deterministic
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

KeysAndValues = tuple[Tensor, Tensor]
HEAD_WIDTH = 64
CYCLES_PER_MS = 2_000_000


class Lacking(Exception):
    """The machine cannot run this."""


class Step(NamedTuple):
    loss: Tensor
    # What the job has computed so far.
    state: Sequence[Tensor] = ()
    early_starts: Tensor | None = None


Steps = Generator[Step, None, None]


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    tokens: int
    batch: int
    # How many lengths the inputs have.
    shapes: int


def make_deterministic() -> None:
    """It covers cuDNN's convolutions, the backward pass of flash attention, and Inductor's choice of reductions."""
    torch.use_deterministic_algorithms(True)
    # That would put a kernel behind every `torch.empty`, and so between two dependent launches.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def delay(about_ms: int) -> None:
    """Lets the host get ahead of the current stream."""
    torch.cuda._sleep(about_ms * CYCLES_PER_MS)  # type: ignore[no-untyped-call]


def new_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


def feed_forward(layers: nn.Module, x: Tensor) -> Tensor:
    result: Tensor = x + layers(x)
    return result


class Block(nn.Module):
    def __init__(self, width: int, finish: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge, self.finish = nn.Linear(width, width), finish
        self.wide = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, past: KeysAndValues | None) -> tuple[Tensor, KeysAndValues]:
        # A graph cannot be captured with the cache of cast weights.
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            queries, keys, values = self.project(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
            if past:
                keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
            attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=not past)
            return self.finish(self.wide, x + self.merge(attended.transpose(1, 2).flatten(2))), (keys, values)


class Transformer(nn.Module):
    def __init__(self, size: Size, finish: Callable[[nn.Module, Tensor], Tensor] = feed_forward) -> None:
        super().__init__()
        with torch.device("cuda"):
            self.blocks = nn.ModuleList(Block(size.width, finish) for _ in range(size.layers))

    def forward(self, inputs: Tensor) -> Tensor:
        """The loss of predicting each token's successor."""
        x = inputs
        for block in self.blocks:
            x, _ = block(x, None)
        return (x - inputs.roll(-1, 1)).square().mean()


def batch_of(size: Size, tokens: int) -> Tensor:
    return torch.randn(size.batch, tokens, size.width, device="cuda")


def changing_lengths(size: Size) -> Iterator[int]:
    """Each round has every length once, so that a warm-up of one round meets them all."""
    lengths = [size.tokens - size.tokens * 3 // 4 * index // size.shapes for index in range(size.shapes)]
    draw = random.Random(1)
    while True:
        yield from draw.sample(lengths, len(lengths))


def train(model: nn.Module, loss_of: Callable[[int], Tensor], lengths: Iterator[int]) -> Steps:
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-4)
    for tokens in lengths:
        loss = loss_of(tokens)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        yield Step(loss.detach(), weights)


def train_transformer(model: Transformer, size: Size, lengths: Iterator[int]) -> Steps:
    return train(model, lambda tokens: model(batch_of(size, tokens)), lengths)


def attention(size: Size) -> Steps:
    return train_transformer(Transformer(size), size, changing_lengths(size))


def fixed_shapes(size: Size) -> Steps:
    return train_transformer(Transformer(size), size, itertools.repeat(size.tokens))


def compiled(size: Size) -> Steps:
    """Half of each block, for all lengths at once, which makes one forward and one backward graph to compile."""
    finish = torch.compile(feed_forward, fullgraph=True, dynamic=True, options={"triton.autotune_pointwise": False})
    return train_transformer(Transformer(size, finish), size, changing_lengths(size))


def convolutions(size: Size) -> Steps:
    channels = [3, *[size.width // 8] * size.layers, 3]
    layers = (
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in itertools.pairwise(channels)
    )
    model = nn.Sequential(*layers).cuda()

    def loss_of(tokens: int) -> Tensor:
        images = torch.rand(2 * size.batch, 3, tokens // 8, size.tokens // 8, device="cuda")
        return nn.functional.mse_loss(model(images), images)

    return train(model, loss_of, changing_lengths(size))


def cudnn_attention(size: Size) -> Steps:
    """PyTorch's choice on Hopper. The deterministic mode rules it out for its backward pass, which this has not."""
    model = Transformer(size)
    for tokens in changing_lengths(size):
        torch.use_deterministic_algorithms(False)
        with torch.no_grad(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            loss = model(batch_of(size, tokens))
        yield Step(loss)


def generation(size: Size) -> Steps:
    """A step is one token, for which every layer's cache is copied to grow."""
    model = Transformer(size).requires_grad_(False)
    x, caches = batch_of(size, size.tokens), [None] * size.layers
    while True:
        for layer, block in enumerate(model.blocks):
            x, caches[layer] = block(x, caches[layer])
        x = x[:, -1:].tanh()
        yield Step(x.square().mean(), [x])


def descend(weights: Sequence[Tensor], flat_gradients: Tensor) -> None:
    updates = flat_gradients.split([weight.numel() for weight in weights])  # type: ignore[no-untyped-call]
    with torch.no_grad():
        for weight, update in zip(weights, updates, strict=True):
            weight.sub_(update.view_as(weight), alpha=0.01)


def streams(size: Size) -> Steps:
    """Batches come from one stream, with `record_stream`. Gradients come from another without it, as in FSDP2."""
    model, main = Transformer(size), torch.cuda.current_stream()
    weights, (loader, reducer, stranger) = list(model.parameters()), (new_stream() for _ in range(3))
    for tokens in changing_lengths(size):
        with torch.cuda.stream(loader):
            inputs = batch_of(size, tokens)
        main.wait_stream(loader)
        inputs.record_stream(main)
        loss = model(inputs)
        gradients = torch.autograd.grad(loss, weights)
        # Before the wait below, so that the next step's peak does not depend on how soon this free completes.
        del inputs
        # Only here does this stream wait for the readers of what it allocated in the last step.
        reducer.wait_stream(main)
        with torch.cuda.stream(reducer):
            reduced = torch.cat([gradient.flatten() for gradient in gradients])
        main.wait_stream(reducer)
        reducer.synchronize()
        delay(10)
        descend(weights, reduced)
        del gradients, reduced
        # It needs the other streams' pages. If it got them while the main stream sleeps, the weights would turn to NaN.
        with torch.cuda.stream(stranger):
            torch.full((size.batch, tokens, size.width, 6 * size.layers), torch.nan, device="cuda")
        yield Step(loss.detach(), weights)


def graph(size: Size) -> Steps:
    """A whole captured step is replayed, with eager work of changing shapes in between."""
    model, inputs = Transformer(size), batch_of(size, size.tokens // 2)
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, lr=0.01)

    def step() -> Tensor:
        loss: Tensor = model(inputs)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    side, captured = new_stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(captured, stream=side):
        loss = step()
    for tokens in changing_lengths(size):
        inputs.normal_()
        captured.replay()
        with torch.no_grad():
            evaluated = model(batch_of(size, tokens))
        yield Step(loss + evaluated, weights)


def nccl(size: Size) -> Steps:
    """With one rank, NCCL skips a sum in place. It does run a kernel for a scaled sum, and a copy for a gather."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device("cuda", 0))
    try:
        model = Transformer(size)
        weights = list(model.parameters())
        for tokens in changing_lengths(size):
            loss = model(batch_of(size, tokens))
            reduced = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])
            gathered = torch.empty_like(reduced)
            # Only asynchronous calls go to NCCL's own stream.
            halved = dist._make_nccl_premul_sum(0.5)  # type: ignore[attr-defined]
            dist.all_reduce(reduced, halved, async_op=True).wait()
            dist.all_gather_into_tensor(gathered, reduced, async_op=True).wait()
            descend(weights, gathered)
            del reduced, gathered
            yield Step(loss.detach(), weights)
    finally:
        dist.destroy_process_group()


def dependent_launch(size: Size) -> Steps:
    if torch.cuda.get_device_capability() < (9, 0):
        raise Lacking("a dependent launch needs compute capability 9.0")
    # Only this job needs Triton by name.
    from dependent_launch import Chain

    chain, count = Chain(), 2 * size.batch * size.tokens * size.width
    for tokens in changing_lengths(size):
        delay(10)
        chain.cross_moved_pages(count * (size.tokens + tokens) // (2 * size.tokens))
        yield Step(chain.state.sum(), [chain.state], chain.early_starts)


BY_NAME: dict[str, Callable[[Size], Steps]] = {
    "streams": streams,
    "cuDNN": convolutions,
    "attention": attention,
    "dependent launch": dependent_launch,
    "torch.compile": compiled,
    "cuDNN attention": cudnn_attention,
    "fixed shapes": fixed_shapes,
    "generation": generation,
    "graph": graph,
    "NCCL": nccl,
}
