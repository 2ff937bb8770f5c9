"""The three fused ops in a model of your own: here, a SASRec with no position table and gated attention.

Sequences lie end to end, with no padding. `offsets` marks where each starts.

    python examples/own_model.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from sasrec_fast.ops import causal_attention, ffn, sampled_scores

ITEMS, DIM, HEADS, NEGATIVES = 200, 32, 2, 16


class GatedBlock(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.dropout = dropout
        self.attention_norm, self.ffn_norm = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.project = nn.Linear(DIM, 4 * DIM)
        self.up, self.down = nn.Linear(DIM, 2 * DIM), nn.Linear(2 * DIM, DIM)

    def forward(self, x, offsets):
        rate = self.dropout if self.training else 0.0
        q, k, v, gate = self.project(self.attention_norm(x)).view(-1, 4, HEADS, DIM // HEADS).unbind(1)
        x = x + (causal_attention(q, k, v, offsets, dropout=rate) * gate.sigmoid()).flatten(1)
        weights = (*self.ffn_norm.parameters(), *self.up.parameters(), *self.down.parameters())
        return ffn(x, *weights, wiring="pre", activation="gelu", dropout=rate)


class GatedRecommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, DIM)
        self.blocks = nn.ModuleList(GatedBlock() for _ in range(2))
        nn.init.normal_(self.items.weight, std=DIM**-0.5)

    def forward(self, items, offsets, candidates):
        """Scores [T, K] of each token's candidates [T, K]."""
        x = self.items(items)
        for block in self.blocks:
            x = block(x, offsets)
        return sampled_scores(x, self.items.weight, candidates)


def made_up_batch(sequences=32):
    """Users who walk through the catalogue seven items at a time."""
    lengths = torch.randint(1, 20, (sequences,))
    items = torch.cat([torch.randint(ITEMS, ()) + 7 * torch.arange(length) for length in lengths]) % ITEMS
    return items, F.pad(lengths.cumsum(0), (1, 0)), (items + 7) % ITEMS


def main(steps=100):
    torch.manual_seed(0)
    model = GatedRecommender()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for _ in range(steps):
        items, offsets, targets = made_up_batch()
        candidates = torch.cat([targets[:, None], torch.randint(ITEMS, (len(items), NEGATIVES))], 1)
        loss = F.cross_entropy(model(items, offsets, candidates), torch.zeros_like(targets))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
