"""The drop-in class in a loop of the original's kind, against the same model in padded PyTorch."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from sasrec_fast import ReferenceSASRec, compat

# NumPy batches, BCE computed by the caller, and torch.optim.Adam.
train_step = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "drop_in.py"))["train_step"]

PADDED = "padded PyTorch"
STEP_SPEEDUP = {"dense": 8, "sparse": 7}


class Padded(nn.Module):
    """The original's calls on `ReferenceSASRec`, with the weights of a drop-in model."""

    def __init__(self, model):
        super().__init__()
        self.network = ReferenceSASRec(model.config)
        imported = compat.import_checkpoint(model.state_dict(), "pmixer-2024", model.config.heads)
        self.network.load_state_dict(imported.network.state_dict())

    def forward(self, _, seqs, pos, neg):
        states = self.network(seqs)
        return tuple((states * self.network.items(torch.from_numpy(ids))).sum(2) for ids in (pos, neg))

    def predict(self, _, seqs, items):
        return self.network(seqs)[:, -1] @ self.network.items(torch.from_numpy(items)).T


@pytest.fixture
def script(dataset, tiny):
    """Both models, in evaluation mode, and the script's sampler."""
    np.random.seed(0)
    torch.manual_seed(0)
    config, train = dataset.config, dict(enumerate(dataset.split.train.tolist(), 1))
    args = SimpleNamespace(
        hidden_units=config.dim,
        num_heads=config.heads,
        num_blocks=config.blocks,
        maxlen=config.max_len,
        dropout_rate=config.dropout,
    )
    ours = compat.SASRec(len(train), config.items, args)
    for table in (ours.item_emb, ours.pos_emb):
        nn.init.xavier_normal_(table.weight).data[0] = 0
    sampler = compat.WarpSampler(train, len(train), config.items, 4 if tiny else 128, config.max_len)
    return ours.eval(), Padded(ours).eval(), sampler


def test_step(case, dataset, script):
    ours, padded, sampler = script
    batches = [sampler.next_batch() for _ in range(3 if dataset.kind == "dense" else 6)]
    with torch.no_grad():
        torch.testing.assert_close(ours(*batches[0]), padded(*batches[0]), rtol=1e-4, atol=1e-4)

    def steps(model):
        optimizer = torch.optim.Adam(model.train().parameters(), betas=(0.9, 0.98))
        return lambda: [train_step(model, optimizer, batch, l2_emb=0) for batch in batches]

    what, facts = "a step of the original's loop", {"data": dataset, "warmup": 1, "scale": 1 / len(batches)}
    case.time(what, steps(ours), rounds=21, **facts)
    case.time(what, steps(padded), rounds=3, who=PADDED, speedup_at_least=STEP_SPEEDUP[dataset.kind], **facts)


def test_predict(case, dataset, script):
    """As the original's evaluation calls it: one user, 101 items, outside no_grad."""
    ours, padded, sampler = script
    users, seqs, *_ = sampler.next_batch()
    items = np.random.randint(1, dataset.config.items + 1, (len(users), 101))
    calls = [(users[row, None], seqs[row, None], items[row]) for row in range(len(users))]
    torch.testing.assert_close(ours.predict(*calls[0]), padded.predict(*calls[0]), rtol=1e-4, atol=1e-4)

    def predictions(model):
        def run():
            for call in calls:
                model.predict(*call)

        return run

    what, facts = "predict for one user", {"data": dataset, "warmup": 1, "scale": 1 / len(calls)}
    case.time(what, predictions(ours), rounds=11, **facts)
    case.time(what, predictions(padded), rounds=5, who=PADDED, speedup_at_least=3, **facts)
