"""The op contract. This class is the `torch` back end; the others override what they have kernels for."""

import torch
from torch import Tensor

from ..errors import BackendError
from ..spec.config import AdamSettings, Objective, SASRecConfig
from ..spec.packed import Batch, Packed, Ragged, pack
from .definition import losses, ranking, sampling
from .definition.adam import Adam
from .definition.counters import EMBEDDING_SITE, Dropout, block_site
from .definition.layers import FfnForm, FfnWeights, Layers, Sequences
from .step import Stepper, StepSettings
from .weights import Weights


class Backend(Layers):
    """Stateless. Callers have range-checked every id, and tensors are on one device."""

    name = "torch"
    precisions: tuple[str, ...] = ("fp32", "bf16")

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this back end cannot run on such tensors, with the remedy; None if it can."""
        return None

    def forgiving(self) -> "Backend":
        """What `auto` uses: where this back end would raise on a later failure, that one falls back."""
        return self

    def scoring_loss(
        self, hidden: Tensor, table: Tensor, batch: Batch, objective: Objective, cosine: bool
    ) -> Tensor:
        return losses.scoring_loss(hidden, table, batch, objective, cosine)

    def top_k(
        self,
        users: Tensor,
        table: Tensor,
        k: int,
        exclude: Ragged | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return ranking.top_k(users, table, k, exclude, allowed)

    def rank(self, users: Tensor, table: Tensor, targets: Tensor, exclude: Ragged | None = None) -> Tensor:
        return ranking.rank(users, table, targets, exclude)

    def pack(self, histories: Ragged, config: SASRecConfig, first_row: int = 0) -> Packed:
        return pack(histories, config, first_row)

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
        return sampling.negatives(packed, config, objective, key, seen=seen, pool=pool, first_row=first_row)

    def adam(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> Adam:
        return Adam(weights, config, settings)

    def stepper(
        self, weights: Weights, config: SASRecConfig, settings: StepSettings, events: Tensor
    ) -> Stepper:
        """The fastest way this back end has to train."""
        self.check_precision(settings.precision)
        return Stepper(self, weights, config, settings, events)

    def check_precision(self, precision: str) -> None:
        if precision not in self.precisions:
            raise BackendError(
                f"the {self.name} back end cannot train in {precision}; it has {', '.join(self.precisions)}"
            )

    def hidden(self, weights: Weights, config: SASRecConfig, packed: Packed, key: Tensor | None) -> Tensor:
        """Every token's state [T, D]. No key means no dropout."""
        return self.op_by_op(weights, config, packed, key)

    def op_by_op(self, weights: Weights, config: SASRecConfig, packed: Packed, key: Tensor | None) -> Tensor:
        """`hidden`, with no fusing across ops."""
        return self._network(weights, config, packed, key, last_only=False)

    def last_hidden(self, weights: Weights, config: SASRecConfig, packed: Packed) -> Tensor:
        """For inference: each sequence's last state [B, D], or zeros if it is empty."""
        filled = (packed.offsets[1:] > packed.offsets[:-1])[:, None]
        if not packed.items.shape[0]:
            return weights.items.new_zeros(filled.shape[0], config.dim)
        return torch.where(filled, self._network(weights, config, packed, None, last_only=True), 0)

    def searcher(self, weights: Weights, config: SASRecConfig, table: Tensor) -> "Searcher":
        """For a model that no longer changes: top-k for one history, with the least overhead there is."""
        return Searcher(self, weights, config, table)

    def loss(
        self, weights: Weights, config: SASRecConfig, batch: Batch, objective: Objective, key: Tensor | None
    ) -> Tensor:
        hidden = self.hidden(weights, config, batch.packed, key)
        return self.scoring_loss(hidden, weights.output_table, batch, objective, config.scores == "cosine")

    def _network(
        self, weights: Weights, config: SASRecConfig, packed: Packed, key: Tensor | None, last_only: bool
    ) -> Tensor:
        def dropout(letter: str, site: int) -> Dropout:
            rate = 0.0 if key is None else config.dropout_at(letter)
            return Dropout(rate, site, key if rate else None, packed.row_ids)

        def zero_pads(x: Tensor, items: Tensor) -> Tensor:
            return x * (items != 0)[:, None] if config.padding == "zeroed" else x

        sequences = Sequences(packed.offsets, packed.longest, packed.key_bias)
        form = FfnForm(config.wiring, config.activation, config.residuals, config.eps)
        last = (packed.offsets[1:] - 1).clamp(min=0) if last_only else None
        items = packed.items
        x = zero_pads(self.embed(weights, config, packed, dropout("e", EMBEDDING_SITE)), items)
        if last is not None and not weights.blocks:
            x = x[last]
        for index, block in enumerate(weights.blocks):
            probs, out, inner, outer = (dropout(letter, block_site(index, letter)) for letter in "pahf")
            *qkv, residual = self.qkv(x, block.attention_norm, block.qkv, config.wiring, config.eps)
            q, k, v = (part.unflatten(1, (config.heads, -1)) for part in qkv)
            if last is not None and index == len(weights.blocks) - 1:
                x = self.last_query_attention(q[last], k, v, sequences)
                residual, items = residual[last], items[last]
            else:
                x = self.causal_attention(q, k, v, sequences, probs)
            norm = block.attention_norm if config.wiring == "post" else None
            kept = residual if config.residuals else None
            x = self.attention_out(x.flatten(1), kept, block.out, norm, config.eps, out)
            x = self.ffn(x, FfnWeights(block.ffn_norm, block.up, block.down), form, inner, outer)
            x = zero_pads(x, items)
        return x if weights.final_norm is None else self.layer_norm(x, weights.final_norm, config.last_eps)


class Searcher:
    """`table` is the model's `item_vectors()`. Safe to call from several threads."""

    def __init__(self, backend: Backend, weights: Weights, config: SASRecConfig, table: Tensor) -> None:
        self.backend, self.weights, self.config, self.table = backend, weights, config, table.detach()

    @torch.no_grad()
    def __call__(
        self, history: list[int], k: int, exclude: list[int], allowed: Tensor | None = None
    ) -> tuple[list[float], list[int]]:
        """Scores and items as `top_k` gives them, less the filler."""
        device = self.table.device
        packed = self.backend.pack(Ragged.from_lists([history]).to(device), self.config)
        user = self.backend.last_hidden(self.weights, self.config, packed)
        if self.config.scores == "cosine":
            user = torch.nn.functional.normalize(user)
        scores, items = self.backend.top_k(
            user, self.table, k, Ragged.from_lists([exclude]).to(device), allowed
        )
        found = int(items.count_nonzero())
        return scores[0, :found].tolist(), items[0, :found].tolist()
