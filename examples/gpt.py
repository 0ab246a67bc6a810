"""Trains a model like GPT-2 on random tokens: a job on which to try `cudapool dry-run` and `cudapool run`."""

import argparse

import torch
from torch import nn

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 50_304, 768, 12, 12, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    with torch.device("cuda"):
        embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        layers = nn.TransformerEncoder(layer, LAYERS)
        head = nn.Linear(WIDTH, VOCABULARY)
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
    optimizer = torch.optim.AdamW(nn.ModuleList([embedding, layers, head]).parameters())

    for _ in range(arguments.steps):
        tokens = torch.randint(VOCABULARY, (arguments.batch, LENGTH + 1), device="cuda")
        hidden = layers(embedding(tokens[:, :-1]), mask, is_causal=True)
        loss = nn.functional.cross_entropy(head(hidden).flatten(0, 1), tokens[:, 1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
