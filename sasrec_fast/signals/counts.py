"""All that is counted in a log."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..data.outliers import longest_ordinary
from ..ops.definition.signals import STRENGTHS, TRAITS, Tables
from .popularity import EVENTS, count_popularity, traits_of
from .transitions import Earlier, Followers, count_followers


@dataclass(frozen=True, eq=False)
class Counts:
    popularity: np.ndarray
    followers: Followers
    _tables: dict[torch.device, Tables] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, histories: Histories, items: int, before: "Counts | None" = None) -> "Counts":
        """Adds to `before`, if it is given. A bot's events are left out."""
        if (outliers := histories.lengths > longest_ordinary(histories.lengths)).any():
            histories = histories.select(~outliers)
        popularity = count_popularity(histories, items, before.popularity if before else None)
        earlier = Earlier(before.followers, before.popularity[:, EVENTS]) if before else None
        return cls(popularity, count_followers(histories, popularity[:, EVENTS], earlier))

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], items: int) -> "Counts":
        """Raises ValueError for tensors that do not fit each other or the catalogue."""
        popularity = state["popularity"].float().numpy()
        offsets, followers = state["offsets"].long().numpy(), state["followers"].int().numpy()
        strengths = state["strengths"].half().numpy()
        entries = Histories(followers[:-1], offsets)
        entries.check(items)
        shapes = popularity.shape, len(entries), strengths.shape, followers[-1:].tolist()
        if shapes != ((items + 1, TRAITS), items + 1, (len(followers), STRENGTHS), [0]):
            raise ValueError("its counts are of another catalogue")
        return cls(popularity, Followers(offsets, followers, strengths))

    def state(self) -> dict[str, Tensor]:
        names = ("popularity", "offsets", "followers", "strengths")
        return dict(zip(names, map(torch.from_numpy, (self.popularity, *self.followers)), strict=True))

    def resized(self, items: int) -> "Counts":
        more = max(0, items + 1 - len(self.popularity))
        offsets = np.pad(self.followers.offsets[: items + 2], (0, more), "edge")
        popularity = np.pad(self.popularity[: items + 1], ((0, more), (0, 0)))
        return Counts(popularity, self.followers._replace(offsets=offsets))

    def tables(self, device: torch.device) -> Tables:
        if device not in self._tables:
            offsets, items, strengths = (torch.from_numpy(part).to(device) for part in self.followers)
            traits = torch.from_numpy(traits_of(self.popularity)).to(device)
            most = max(1, int(np.diff(self.followers.offsets).max()))
            self._tables[device] = Tables(offsets, items, strengths.float(), traits, most)
        return self._tables[device]
