"""Negatives that a whole batch shares, and SASRec's best loss over them, for Caser and GRU4Rec+."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Histories
from ..errors import InputError
from ..model.learner import as_ragged
from ..spec.settings import Settings

SOFTMAX = "sampled-softmax"
SOFTMAX_SETTINGS = ("loss", "scores", "temperature")
_POOL_SLOTS_PER_ITEM = 16
_MOST_SEEN_FLAGS = 1 << 26  # one byte for each user and item


class SharedSamples:
    """Draws by popularity to `power`. A batch's `targets` are candidates too, for all its rows."""

    def __init__(self, settings: Settings, train: Histories, items: int, power: float, targets: int) -> None:
        if not 0 <= power <= 1:
            raise InputError(f"sample_power must be from 0 to 1, not {power}")
        self.items, self.count, device = items, settings.objective().negatives, settings.device
        events = train.item_counts(items)
        # Items fill a pool in proportion to their odds, so that a draw is one lookup instead of a search.
        odds = events**power * (events > 0)
        slots = max(2**18, _POOL_SLOTS_PER_ITEM * items)
        pool = np.searchsorted(np.cumsum(odds), (np.arange(slots) + 0.5) * odds.sum() / slots)
        self.pool = torch.as_tensor(pool, device=device)
        absent = (1 - odds / odds.sum()) ** self.count * (1 - events / events.sum()) ** targets
        self.corrections = -torch.as_tensor(1 - absent, device=device).log().float()
        self.corrections[0] = -torch.inf
        self.seen = self.flags = None
        if settings.unseen_negatives and settings.loss == SOFTMAX:
            self.seen = as_ragged(train.distinct()).to(torch.device(device))
            if len(train) * items <= _MOST_SEEN_FLAGS:
                self.flags = torch.zeros(len(train), items + 1, dtype=torch.bool, device=device)
                self.flags[self.seen.entries()] = True

    def draw(self) -> Tensor:
        return self.pool.take(torch.randint(len(self.pool), (self.count,), device=self.pool.device))

    def softmax(self, scores: Tensor, rows: Tensor, targets: Tensor, users: Tensor) -> tuple[Tensor, Tensor]:
        """The mean cross-entropy and its gradient. Overwrites `scores` [B, N], of the distinct items `rows`.

        Each score loses the log of its item's chance of being a candidate. `targets` [B, T] are columns,
        and share a row's weight. Item 0 is neither a target nor a negative.
        """
        own = scores.add_(self.corrections[rows]).gather(1, targets)
        if self.seen is not None:
            # Arithmetic is several times quicker here than masked_fill.
            scores.sub_(self._seen_among(rows, users).view(torch.uint8), alpha=1e30).scatter_(1, targets, own)
        slopes = scores.softmax(1)
        weights = F.normalize((rows[targets] != 0).float(), p=1)
        loss = -torch.xlogy(weights, slopes.gather(1, targets).clamp(min=1e-37)).sum() / len(scores)
        return loss, slopes.scatter_add_(1, targets, -weights).div_(len(scores))

    def _seen_among(self, rows: Tensor, users: Tensor) -> Tensor:
        if self.flags is not None:
            return self.flags.index_select(0, users).gather(1, rows.expand(len(users), -1))
        assert self.seen is not None
        owners, members = self.seen.take(users).entries()
        columns = torch.bucketize(members, rows)
        columns = torch.where(F.pad(rows, (0, 1))[columns] == members, columns, len(rows))
        flags = torch.zeros(len(users), len(rows) + 1, dtype=torch.bool, device=rows.device)
        flags[owners, columns] = True
        return flags[:, :-1]


def distinct(ids: Tensor, items: int) -> tuple[Tensor, Tensor]:
    """As torch.unique with its inverse, without a sort where the catalogue is small enough to scan."""
    if items > 16 * ids.numel():
        return torch.unique(ids, return_inverse=True)
    present = torch.zeros(items + 1, dtype=torch.bool, device=ids.device).index_fill_(0, ids, True)
    return present.nonzero()[:, 0], present.cumsum(0).take(ids).sub_(1)


def user_side(states: Tensor, settings: Settings) -> Tensor:
    """What multiplies `item_side`, with a last column for the item's bias."""
    if settings.loss == SOFTMAX:
        states = (F.normalize(states) if settings.scores == "cosine" else states) / settings.temperature
    return F.pad(states, (0, 1), value=1)


def item_side(rows: Tensor, settings: Settings) -> Tensor:
    """A row's last column is its bias, which stays out of a cosine."""
    if settings.loss == SOFTMAX and settings.scores == "cosine":
        return torch.cat([F.normalize(rows[:, :-1]), rows[:, -1:]], 1)
    return rows
