"""With `bare`, only the part that needs no values: it prints what that allocated."""

import os
import resource
import sys

import torch
from torch import nn

layers = [nn.Conv1d(8, 64, 3), nn.GroupNorm(2, 64), nn.TransformerEncoderLayer(64, 1, batch_first=True)]
model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
for _ in range(2):
    hidden = model(torch.ones(4, 8, 66, device="cuda", dtype=torch.bfloat16))
    (hidden * 2 + hidden.exp()).masked_fill(hidden > 0, 1).sum().backward()
figures = torch.cuda.memory_stats()
print("allocations", [figures[f"requested_bytes.all.{name}"] for name in ("allocated", "peak", "current")])
if "bare" in sys.argv:
    # torch 2.16 may abort if Python ends right after a backward pass.
    sys.stdout.flush()
    os._exit(0)

numbers = torch.arange(6, device="cuda")
assert (numbers * 2 % 4 + 1).tolist() == [1, 3, 1, 3, 1, 3] and (2**numbers).sum() == 63
assert numbers[numbers > 3].tolist() == [4, 5] and (numbers // 2).unique().tolist() == [0, 1, 2]
assert torch.isin(2, numbers) and torch.equal(numbers.flip(0).sort().values, numbers)

scores = torch.randn(512, 8, device="cuda")
assert scores.isfinite().all() and not scores.isnan().any() and 0 < scores.mean().item() < 1
experts = scores.topk(2).indices
assert [len(torch.where(experts == expert)[0]) for expert in range(8)] == [128] * 8
assert len(scores[scores < 0]) == scores.numel()
torch.distributions.Categorical(logits=scores).sample()

nn.LSTM(8, 16, 2, bidirectional=True).cuda()(scores)[0].sum().backward()
torch.fft.rfft(scores)
torch.eye(512).to_sparse().cuda() @ scores
for _ in range(3):
    assert 250 <= torch.randn(1000, device="cuda").argmax().item() < 750

quantised, floats = torch.zeros(2**22, dtype=torch.int8), torch.zeros(2**20)
weights = [source.cuda() for source in [quantised, floats] * 512] + [torch.zeros(2**34, device="cuda")]
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
# More than even the stand-in has.
torch.empty(2**50, dtype=torch.uint8, device="cuda")
