"""A block of your own: HSTU (Zhai et al., ICML 2024), without its bias for the time between events.

python examples/hstu.py paper-ml-1m
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from sasrec_fast import Recommender
from sasrec_fast.training.events import Epoch

RECIPE = {"dim": 64, "blocks": 2, "max_len": 50, "dropout": 0.1, "negatives": 512, "batch_size": 128}
RECIPE |= {"lr": 4e-3, "eval_every": 5}


class HstuBlock(nn.Module):
    """Gated attention with SiLU in place of the softmax, and no feed-forward layer."""

    def __init__(self, config):
        super().__init__()
        self.heads, self.max_len, self.span = config.heads, config.max_len, config.span
        self.uvqk = nn.Linear(config.dim, 4 * config.dim, bias=False)
        self.out, self.dropout = nn.Linear(config.dim, config.dim), nn.Dropout(config.dropout)
        self.by_distance = nn.Parameter(0.02 * torch.randn(config.max_len))
        nn.init.normal_(self.uvqk.weight, std=0.02)

    def forward(self, x, packed):
        """x is [tokens, dim]: all sequences end to end. Only attention needs them padded."""
        u, *vqk = F.silu(self.uvqk(F.layer_norm(x, x.shape[1:]))).chunk(4, 1)
        v, q, k = (packed.pad(part).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in vqk)
        places = torch.arange(packed.longest, device=x.device)
        weights = F.silu(q @ k.mT + self.by_distance[(places[:, None] - places).abs()])
        weights = weights.tril().triu(1 - self.span)
        mixed = packed.unpad((weights @ v).transpose(1, 2)).flatten(1) / self.max_len
        return x + self.out(self.dropout(u * F.layer_norm(mixed, x.shape[1:], eps=1e-6)))


def show(event):
    if isinstance(event, Epoch) and event.validation:
        score = event.validation["full"]["ndcg@10"]
        print(f"epoch {event.epoch}, {event.train_seconds:.0f} s: validation NDCG@10 {score:.4f}")


def main(data, epochs=20):
    model = Recommender("best-dense", block=HstuBlock, epochs=epochs, **RECIPE).fit(data, callbacks=[show])
    print("test, against the full catalogue:", model.report["test"]["full"])
    return model


if __name__ == "__main__":
    main(sys.argv[1])
