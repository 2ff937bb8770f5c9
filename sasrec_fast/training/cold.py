"""Cold items have no events. Their features say whom they suit, but not whether anybody wants them."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..model.learner import Learner, as_ragged
from ..signals.scores import Signals

COLD_SHARE = 0.015  # of the places in lists of ten
_PROBES, _LONGEST_PROBE, _PLACES = 256, 6, 10


@torch.no_grad()
def hold_back(learner: Learner, rows: np.ndarray, counts: np.ndarray) -> None:
    """Gives these items one bias: the highest, up to a usual item's, that keeps them to their share of lists.

    The more there are, the lower it is, so dead stock cannot crowd out the rest. Earlier cold items keep
    their bias, and leave less of a share.
    """
    if not len(rows):
        return
    signals = learner.signals or Signals.blank(learner.items, learner.device)
    chosen = np.isin(np.arange(len(counts)), rows)
    odds = counts if counts.any() else np.r_[0, ~chosen[1:]]  # an imported model has no counts
    margins = torch.cat(list(_margins(learner, signals, torch.from_numpy(chosen).to(learner.device), odds)))
    best = margins[margins.isfinite()].sort(descending=True).values.tolist()
    places = math.ceil(margins.numel() * COLD_SHARE * len(rows) / (len(rows) + len(signals.cold.rows)))
    learner.signals = signals.with_cold(rows, min(0.0, -best[places]) if places < len(best) else 0.0)


def _margins(learner: Learner, signals: Signals, cold: Tensor, odds: np.ndarray) -> Iterator[Tensor]:
    """By how much cold items would win their places. A model keeps no histories, so it makes some up."""
    backend, table, random = learner.backend, learner.item_vectors().detach(), np.random.default_rng(0)
    walks = random.choice(len(odds), (_PROBES, 1), p=odds / odds.sum())
    for length in range(1, _LONGEST_PROBE + 1):
        probes = Histories(walks.ravel(), np.arange(_PROBES + 1) * length).known()
        users, histories = learner.user_vectors(probes), as_ragged(probes).to(learner.device)
        seen = histories if learner.settings.exclude_seen else None
        scores, items = backend.top_k(users, table, _PLACES, seen, ~cold, signals.extras(backend, histories))
        # A list's second cold item has to beat its second worst item, and so on.
        yield backend.top_k(users, table, _PLACES, None, cold)[0] - scores.flip(1)
        walks = np.c_[walks, items.cpu().numpy()[np.arange(_PROBES), random.integers(_PLACES, size=_PROBES)]]
