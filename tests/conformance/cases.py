"""The shapes and variants that the suite covers, and seeded inputs for them."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from sasrec_fast import Batch, Objective, SASRec, SASRecConfig
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.definition.counters import Dropout
from sasrec_fast.ops.step import Plan
from sasrec_fast.ops.weights import Affine
from sasrec_fast.spec.packed import Ragged, pack

# Cases of about 100 tokens at most: those that Triton's interpreter has time for.
small = pytest.mark.small

KEY = torch.tensor([-0x1234_5678_9ABC_DEF1])

LENGTHS = {
    "mixed": [0, 1, 66, 0, 3, 2, 33, 1, 0],
    "few": [3, 0, 18, 1, 7],
    "one": [1],
    "empty": [0, 0],
    "edges": [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 0, 31, 32, 33, 63, 64, 65],
    "tiles": [16, 16, 32, 64, 128, 127, 129, 48, 47, 49, 96],
    "near200": [191, 192, 193, 1, 199, 200, 201, 207, 208, 209],
    "near256": [255, 2, 256, 257],
    "long": [1000, 3, 513],
    "short": [(7 * index) % 11 % 6 for index in range(300)],
}

_RECBOLE = {"wiring": "post", "activation": "gelu", "ffn_dim": 37, "scale_embedding": False}
_RECBOLE |= {"position_order": "start", "embedding_norm": True, "final_norm": False}
_RECTOOLS = {"scale_embedding": False, "position_order": "reversed", "eps": 1e-5, "final_eps": 1e-8}

VARIANTS = {
    "default": {},
    "paper-code": {"output_projection": False},
    "pmixer-2020": {"padding": "zeroed"},
    "pmixer-2024": {"padding": "constant"},
    "pmixer-2025-post": {"padding": "constant", "wiring": "post"},
    "pmixer-2025-pre": {"padding": "constant", "wiring": "pre"},
    "recbole": {**_RECBOLE, "eps": 1e-12, "dropout_sites": "epaf", "heads": 2},
    "rectools": {**_RECTOOLS, "padding": "zeroed", "heads": 2},
    "rectools-masked": _RECTOOLS,
    "no-positions": {"positions": "none"},
    "sinusoidal": {"positions": "sinusoidal"},
    "untied": {"tied_output": False},
    "no-residuals": {"residuals": False},
    "no-dropout": {"dropout": 0.0},
    "0-blocks": {"blocks": 0},
    "1-block": {"blocks": 1},
    "3-blocks": {"blocks": 3},
    "2-heads": {"heads": 2},
    "span": {"attention_span": 5},
    "cosine": {"scores": "cosine"},
    "columns": {"columns": {"type": 4, "gap": 17}, "padding": "constant"},
    "normed-column": {"columns": {"type": 5}, "positions": "sinusoidal", "embedding_norm": True, "blocks": 1}
    | {"attention_span": 2},
    # Switches that no released model combines; the epsilons are large enough to show if they are swapped.
    "pre-everything": {"wiring": "pre", "dropout_sites": "epahf", "embedding_norm": True, "ffn_dim": 70}
    | {"eps": 0.1, "final_eps": 0.3, "tied_output": False, "scores": "cosine", "padding": "zeroed"},
    "post-bare": {"wiring": "post", "residuals": False, "output_projection": False, "dropout_sites": "ah"}
    | {"positions": "sinusoidal", "padding": "constant", "final_norm": False, "activation": "gelu"},
}

# Those that only the definition has so far. A head of 3 has a feature with no partner to turn with.
TORCH_ONLY = {
    "rotary": {"positions": "rotary", "heads": 2},
    "rotary-odd": {"positions": "rotary", "heads": 4, "padding": "constant", "position_order": "reversed"},
}

SAMPLED_LOSSES = ("bce", "gbce", "bpr", "sampled-softmax")
SHARINGS = ("position", "sequence", "batch")
SAMPLINGS = ("uniform", "popularity", "in-batch")


def cases(rows, small_rows=()):
    """Parameters for `parametrize`; `small_rows` also run under Triton's interpreter."""
    rows = [row for row in rows if row not in small_rows]
    marked = [(row, [small]) for row in small_rows] + [(row, []) for row in rows]
    return [pytest.param(*(row if isinstance(row, tuple) else (row,)), marks=marks) for row, marks in marked]


def learned(*shape, scale=1.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).requires_grad_()


def norm(dim):
    return Affine(learned(dim, scale=0.3, mean=1.0), learned(dim, scale=0.3))


def linear(inputs, outputs):
    return Affine(learned(outputs, inputs, scale=inputs**-0.5), learned(outputs, scale=0.3))


def epsilon(dim):
    """At width 1 or 2 a norm's variance can vanish, and 1/sqrt(eps) then magnifies pure rounding."""
    return 1e-8 if dim > 2 else 0.5


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def dropout(rate, site, tokens):
    """Row ids are not the tokens' indices, so a kernel that confuses the two fails."""
    row_ids = (torch.arange(tokens) * 7919 + 2**31 - 100_000).int()
    return Dropout(rate, site, KEY if rate else None, row_ids)


def config_of(variant="default", **sizes):
    form = (VARIANTS | TORCH_ONLY)[variant]
    return SASRecConfig(**{"items": 60, "dim": 12, "max_len": 20, "dropout": 0.3, **form, **sizes})


@torch.no_grad()
def randomised(model):
    """No parameter is left at 0 or 1, padding rows included, since those values hide faults."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(float("norm.weight" in name), 0.2)
        else:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
    return model


def weights_of(config):
    return randomised(SASRec(config, backend="torch")).weights()


def histories_of(lengths, items):
    return Ragged.from_offsets(torch.randint(1, items + 1, (sum(lengths),)), offsets_of(lengths))


def columns_of(items, config):
    """Values that follow from the items, so that padded and packed batches have the same, and pads 0."""
    return {name: items * 7 % rows for name, rows in config.columns}


def packed_of(histories, config, first_row=0):
    packed = pack(histories, config, first_row)
    return packed._replace(columns=columns_of(packed.items, config))


def as_lists(rows):
    return [rows.values[start:end].tolist() for start, end in zip(rows.starts, rows.ends, strict=True)]


def distinct(rows, most=None):
    return Ragged.from_lists([sorted(set(row[:most])) for row in as_lists(rows)])


def batch_of(lengths, config, objective, *, masks=False):
    """Some targets are 0, and some negatives are 0, the target, repeated or seen."""
    histories = histories_of(lengths, config.items)
    packed = packed_of(histories, config, first_row=3)
    tokens = packed.items.shape[0]
    targets = torch.randint(1, config.items + 1, (tokens,)) * (torch.arange(tokens) % 9 != 4)
    targets = (targets * (packed.items != 0)).int()
    negatives = log_q = None
    if objective.loss != "softmax":
        rows = {"position": tokens, "sequence": len(lengths), "batch": 1}[objective.sharing]
        negatives = torch.randint(0, config.items + 1, (rows, objective.negatives), dtype=torch.int32)
        if tokens > 1 and rows:
            negatives[min(1, rows - 1), -1] = targets[1]
        log_q = torch.randn(config.items + 1).log_softmax(0) if masks else None
    seen = distinct(histories, most=max(1, config.items // 3)) if masks else None
    return Batch(packed, targets, negatives, int(targets.count_nonzero()) + 5, seen, log_q)


def plan_of(lengths, config, batch_size, first_step=0):
    """One window a user, of `lengths` inputs. Also gives the training events."""
    users = histories_of([length + 3 for length in lengths], config.items)
    windows = Ragged(users.values, users.starts + 2, users.ends)
    rates = [0.01 - 0.0005 * (step % 10) for step in range(-(-len(lengths) // batch_size))]
    columns = columns_of(users.values, config)
    return Plan(windows, distinct(users), batch_size, first_step, rates, columns), users.values


def objective_of(loss="bce", negatives=1, sharing="position", sampling="uniform", **options):
    return Objective(loss, negatives, sharing=sharing, sampling=sampling, **options)


class GateWatcher(Backend):
    """The torch back end, noting how near any ReLU's input comes to zero.

    A gate that rounding flips changes a gradient by far more than rounding, in any correct implementation.
    With `steer`, each unit's bias is moved so that zero falls in the widest gap among the inputs near it.
    """

    def __init__(self, steer=False):
        self.steer, self.nearest = steer, torch.inf

    def ffn(self, x, weights, form, inner, outer):
        if form.activation == "relu" and x.shape[0]:
            with torch.no_grad():
                normed = x if form.wiring == "post" else F.layer_norm(x, x.shape[1:], *weights.norm, form.eps)
                if self.steer:
                    weights.up.bias.sub_(_widest_gap(F.linear(normed, *weights.up)))
                self.nearest = min(self.nearest, float(F.linear(normed, *weights.up).abs().min()))
        return super().ffn(x, weights, form, inner, outer)


def _widest_gap(inputs, reach=0.25):
    walls = inputs.new_tensor([[-reach], [reach]]).expand(2, inputs.shape[1])
    ordered = torch.cat([inputs.clamp(-reach, reach), walls]).sort(0).values
    widths, index = ordered.diff(dim=0).max(0)
    return ordered.gather(0, index[None])[0] + widths / 2
