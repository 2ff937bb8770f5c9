"""The ops on the GPU kernels, unchecked: between the contract's types and the kernels' plain arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import gpu
from ...kernels.gpu import pack as packing
from ...kernels.gpu.launch import Run, tidy
from ...kernels.gpu.loss_terms import Examples, Loss
from ...kernels.gpu.losses import summed_loss
from ...kernels.gpu.negatives import Pool, draw_negatives
from ...kernels.gpu.ranking import Bonuses
from ...spec.config import Objective, SASRecConfig
from ...spec.packed import Batch, Packed, Ragged, spread
from ..definition.layers import Sequences
from ..definition.losses import WithGradients
from ..definition.ranking import Extras
from ..native import NativeBackend


def loss_of(objective: Objective, items: int, cosine: bool) -> Loss:
    beta = objective.beta(items)
    return Loss(objective.loss, objective.sharing, objective.negatives, beta, objective.temperature, cosine)


def token_counts(lengths: Tensor, config: SASRecConfig) -> Tensor:
    """Where padding is attended, a history that is not full has one token more."""
    return lengths + (lengths < config.max_len) * (config.padding != "masked")


def flat_pool(events: Tensor) -> Pool:
    bounds = torch.arange(2, device=events.device) * len(events)
    return Pool(tidy(events.int()), bounds[:1], bounds)


def sorted_bonuses(extras: Extras | None) -> Bonuses | None:
    if extras is None:
        return None
    users, within = spread(extras.items.lengths)
    entries = extras.items.starts[users] + within
    entries = entries[((users.long() << 32) + extras.items.values[entries]).argsort(stable=True)]
    bounds = F.pad(extras.items.lengths.cumsum(0), (1, 0))
    return Bonuses(
        extras.bias.float(), extras.items.values[entries].int(), extras.bonuses[entries].float(), bounds
    )


class Kernels(NativeBackend):
    package = "gpu"

    def last_query_attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> Tensor:
        return gpu.last_query_attention(q, k, v, sequences.offsets, sequences.key_bias, sequences.span)

    def scoring_loss(
        self, hidden: Tensor, table: Tensor, batch: Batch, objective: Objective, cosine: bool
    ) -> Tensor:
        log_q = batch.log_q if objective.loss == "sampled-softmax" else None
        examples = Examples(batch.packed.offsets, batch.targets, batch.negatives, batch.seen, log_q)
        loss = loss_of(objective, len(table) - 1, cosine)
        total, *gradients = summed_loss(hidden.detach(), table.detach(), examples, loss)
        # Divided afterwards, so that float16 gradients do not vanish before a loss scale reaches them.
        return WithGradients.apply(total, gradients, hidden, table) / max(1, batch.target_count)

    def pack(self, histories: Ragged, config: SASRecConfig, first_row: int = 0) -> Packed:
        lengths = histories.lengths.clamp(max=config.max_len).int()
        counts = torch.cat([lengths.new_zeros(1), token_counts(lengths, config)])
        offsets = counts.cumsum(0, dtype=torch.int32)
        tokens, longest = torch.stack([offsets[-1], counts.max()]).tolist()
        run = Run(offsets, tokens, 0)
        key_bias = None if config.padding == "masked" else run.new(tokens, dtype=torch.float32)
        out = packing.Tokens(run.new(tokens), run.new(tokens), run.new(tokens), key_bias, None)
        first = offsets.new_full((1,), first_row)
        source = packing.Source(tidy(histories.values), tidy(histories.ends), lengths, offsets, first)
        packing.pack(run, source, out, config.max_len, config.position_order, config.first_position)
        return Packed(out.items, out.positions, out.row_ids, offsets, longest, key_bias)

    def negatives(
        self,
        packed: Packed,
        config: SASRecConfig,
        objective: Objective,
        key: Tensor,
        *,
        seen: Ragged | None = None,
        pool: Tensor | None = None,
        first_row: int = 0,
    ) -> Tensor:
        offsets = tidy(packed.offsets)
        run = Run(offsets, len(packed.items), 0, tidy(packed.row_ids), tidy(key))
        out = run.new(objective.negative_rows(run.tokens, len(offsets) - 1), objective.negatives)
        sources = offsets.new_full((1,), first_row), tidy(seen), None if pool is None else flat_pool(pool)
        draw_negatives(run, out, offsets, *sources, sharing=objective.sharing, items=config.items)
        return out


KERNELS = Kernels()
