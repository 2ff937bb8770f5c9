"""Everything that a trained model is."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import HeldOut, Ids, ItemInfo, Log, Split
from ..data.footprint import Footprint
from ..errors import InputError
from ..features.catalogue import Features
from ..model.learner import Learner
from ..model.network import SASRec
from ..model.sasrec import SASRecLearner
from ..spec.settings import MACHINE_SETTINGS, NETWORK_SETTINGS, Settings
from ..training.models import make_learner, resized

State = dict[str, Tensor]
HELD_OUT = ("validation", "test")


@dataclass(frozen=True, eq=False)
class Measured:
    """What a run's figures were taken on, so that they can be taken again after the refit."""

    cases: State  # for each held-out set, the users, places and sizes as rows
    weights: State  # a learner's state; empty where that is the model's own
    footprint: Footprint | None  # of those weights. Only a log with a clock has other splits to try them on

    @classmethod
    def of(cls, split: Split, weights: State, footprint: Footprint | None) -> "Measured":
        def rows(cases: HeldOut) -> Tensor:
            sizes = np.ones_like(cases.users) if cases.sizes is None else cases.sizes
            return torch.from_numpy(np.stack([cases.users, cases.places, sizes]))

        return cls({name: rows(getattr(split, name)) for name in HELD_OUT}, weights, footprint)

    @classmethod
    def from_groups(cls, groups: Mapping[str, State]) -> "Measured | None":
        if "cases" not in groups:
            return None
        earlier = groups.get("measured_footprint")
        footprint = Footprint.from_arrays(earlier) if earlier else None
        return cls(groups["cases"], groups.get("measured_weights", {}), footprint)

    def to_groups(self) -> dict[str, State]:
        arrays = {} if self.footprint is None else self.footprint.arrays()
        footprint = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return {"cases": self.cases, "measured_weights": self.weights, "measured_footprint": footprint}

    def held_out(self, log: Log, on: str) -> HeldOut:
        return HeldOut(log.histories, *self.cases[on].numpy())


@dataclass(eq=False)
class Model:
    learner: Learner
    items: Ids
    counts: np.ndarray  # [items + 1]: training events, from which an empty history is answered
    users: Ids | None = None  # only for a learner that knows users
    titles: dict[str, str] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)  # of the run that made it
    epochs: list[dict[str, Any]] = field(default_factory=list)
    data_options: dict[str, Any] = field(default_factory=dict)  # how its log was read and split
    footprint: Footprint | None = None  # None if it was imported, or stored in format 1
    measured: Measured | None = None
    version: str = ""  # follows from its files, once it has some
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    available: dict[str, bool] = field(default_factory=dict)  # an item that is not listed is available
    features: Features | None = None
    added: int = 0  # how many items, at the end, joined after training

    @classmethod
    def around(cls, network: SASRec, items: Ids, counts: Any) -> "Model":
        config = network.config
        counts = np.zeros(len(items), np.int64) if counts is None else np.asarray(counts, np.int64)
        if len(items) != config.items or counts.shape != (config.items,):
            raise InputError(
                f"the network has {config.items:,} items, not {len(items):,} ids and {len(counts):,} counts"
            )
        if config.columns:
            raise InputError("a Recommender gives its network items alone, so the config can have no columns")
        settings = Settings(
            preset="imported",
            backend=network.requested_backend,
            device=str(network.device),
            **{name: getattr(config, name) for name in NETWORK_SETTINGS},
        )
        return cls(SASRecLearner(settings, config.items, 0, network), items, np.concatenate([[0], counts]))

    @property
    def trained_items(self) -> Ids:
        return self.items.take(np.arange(1, len(self.items) - self.added + 1)) if self.added else self.items

    @property
    def trained_with(self) -> dict[str, Any]:
        """The back end, device and precision of its run, wherever the model is now."""
        settings = self.report.get("settings", {})
        return {name: settings[name] for name in MACHINE_SETTINGS if name in settings}

    @property
    def item_info(self) -> ItemInfo:
        return ItemInfo(self.titles, self.categories, self.available)

    def describe(self, info: ItemInfo) -> None:
        """Overrides, item by item. The dicts are replaced, never edited, as copies of a model share them."""
        self.titles = self.titles | self.items.keyed(info.titles)
        self.categories = self.categories | self.items.keyed(info.categories)
        self.available = self.available | self.items.keyed(info.available)

    def weights_checksum(self) -> int:
        """Never 0."""
        tensors = self.learner.network.state_dict().values()
        return 1 + sum(
            zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data) for tensor in tensors
        )

    def user_rows(self, log: Log) -> np.ndarray:
        users = self.users
        return np.full(len(log.users), -1) if users is None else users.rows(log.users).astype(np.int64)

    def measured_learner(self, added: bool = True) -> Learner:
        """With the weights from before the refit. Without `added`, it has only the trained items."""
        learner, trained = self.learner, self.learner.items - self.added
        if self.measured is not None and self.measured.weights:
            learner = make_learner(learner.settings, trained, learner.users)
            learner.load_whole_state(self.measured.weights)
        items = self.learner.items if added else trained
        return learner if learner.items == items else resized(learner, items)
