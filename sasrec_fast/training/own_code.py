"""Trains with the user's own block or loss. Batches, negatives and the update are SASRec's."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Histories
from ..data.histories import blocks_of, offsets_of
from ..errors import InputError
from ..model.own_blocks import OwnBlocks
from ..model.sasrec import SASRecLearner
from ..ops.backend import Backend
from ..ops.definition.adam import Gradients
from ..ops.definition.losses import contains
from ..ops.step import Plan, Share, Stepper, StepSettings
from ..spec.packed import Batch, locate
from ..spec.settings import Settings
from ..spec.values import Code
from .randomness import seed_generators

_PADDED_ELEMENTS = 1 << 21  # of one activation or attention map, in evaluation


class OwnCodeLearner(SASRecLearner):
    def __init__(self, settings: Settings, items: int, users: int) -> None:
        block, network = settings.block, None
        if isinstance(block, Code):
            network = OwnBlocks(settings.config(items), block.call, settings.backend)
        elif block:
            raise InputError(
                f"this model's blocks are your own {block}, and loading runs no code. "
                f"Pass it in from Python, as in Recommender.load(path, block={block})"
            )
        super().__init__(settings, items, users, network)

    def make_stepper(self, settings: StepSettings, events: Tensor) -> Stepper:
        loss = self.settings.own_loss
        if loss and not isinstance(loss, Code):
            raise InputError(
                f"this model trains with your own {loss}: pass loss={loss} again, or name a loss"
            )
        return _OwnStepper(self, settings, events)

    def blocks(self, histories: Histories) -> Iterable[tuple[int, int]]:
        if not self.settings.block:
            return super().blocks(histories)
        config = self.network.config
        longest = max(1, min(config.max_len, int(histories.lengths.max())))
        size = longest * max(config.hidden_dim, config.heads * longest)
        return blocks_of(offsets_of(np.full(len(histories), size)), _PADDED_ELEMENTS)


class _OwnStepper(Stepper):
    def __init__(self, learner: OwnCodeLearner, settings: StepSettings, events: Tensor) -> None:
        self.network, self.own_loss = learner.network, learner.settings.own_loss
        if isinstance(network := learner.network, OwnBlocks):
            # The update treats a block's parameters as it does the small tables.
            own = {
                f"own:{name}": each
                for name, each in network.own_blocks.named_parameters()
                if each.requires_grad
            }
            weights = network.outer_weights()
            weights = weights._replace(columns=weights.columns | own)
        else:
            weights = network.weights()
        super().__init__(Backend(), weights, network.config, settings, events)  # whose Adam takes any tensor
        self.backend = learner.backend

    def gradients(self, plan: Plan, share: Share, key: Tensor) -> Gradients:
        # For torch's own dropout, so that a run which resumes in the middle of an epoch draws the same.
        seed_generators((int(key) + share.first_row) % 2**63, self.device)
        return super().gradients(plan, share, key)

    def loss(self, batch: Batch, key: Tensor) -> Tensor:
        table, cosine = self.weights.items.scored, self.config.scores == "cosine"
        if isinstance(self.network, OwnBlocks):
            states = self.network.states(batch.packed, key)
        else:
            states = self.backend.hidden(self.weights, self.config, batch.packed, key)
        if not isinstance(self.own_loss, Code):
            return self.backend.scoring_loss(states, table, batch, self.objective, cosine)
        if cosine:
            states, table = F.normalize(states), F.normalize(table)
        table = torch.cat([table[:1].detach(), table[1:]])  # padding's row learns nothing
        real = batch.targets != 0
        states, targets, negatives = (
            states / self.objective.temperature,
            batch.targets.long(),
            self._by_token(batch),
        )
        losses = self.own_loss.call(states[real], table, targets[real], negatives[real])
        if not isinstance(losses, Tensor) or losses.shape != (int(real.sum()),):
            raise InputError(f"{self.own_loss} must return one loss for each position, and not their mean")
        return losses.sum() / max(1, batch.target_count)

    def _by_token(self, batch: Batch) -> Tensor:
        """The negatives as [T, K], with 0 for those that do not count."""
        tokens, negatives = len(batch.targets), batch.negatives
        if negatives is None:
            raise InputError("a loss of your own needs drawn negatives, and the softmax setting has none")
        sequences = locate(batch.packed.offsets, tokens)[0]
        negatives = negatives[sequences] if self.objective.sharing == "sequence" else negatives
        counted = negatives != batch.targets[:, None]
        if batch.seen is not None:
            counted &= ~contains(batch.seen, sequences[:, None], negatives)
        return negatives.long() * counted
