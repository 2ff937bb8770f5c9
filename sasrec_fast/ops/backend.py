"""The op contract. This class is the `torch` back end; the others override what they have kernels for."""

import warnings
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..errors import BackendError
from ..spec.config import SASRecConfig, Spec
from ..spec.packed import Ragged
from ..spec.values import Implemented, first_lacking
from .definition import ranking, signals
from .definition.network import Network
from .definition.ranking import Extras
from .definition.signals import Mix
from .step import Stepper, StepSettings
from .weights import Weights


class FallbackWarning(UserWarning):
    """`auto` took a slower back end than it wanted."""


class Backend(Network):
    """Stateless. Callers have range-checked every id, and tensors are on one device."""

    implements: Implemented | None = None  # the definition has everything

    top_k = staticmethod(ranking.top_k)
    rank = staticmethod(ranking.rank)
    evidence = staticmethod(signals.evidence)
    bonuses = staticmethod(signals.bonuses)
    followers: Callable | None = None  # counts transitions, where a back end beats signals/transitions.py

    def rank_and_top(
        self,
        users: Tensor,
        table: Tensor,
        targets: Tensor,
        k: int,
        exclude: Ragged | None = None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`rank`, and the items of `top_k`. A back end may score the catalogue once for both."""
        ranks = self.rank(users, table, targets, exclude, extras)
        return ranks, self.top_k(users, table, k, exclude, extras=extras)[1]

    def declined(self, *specs: Spec) -> str | None:
        return None if self.implements is None else first_lacking(self.implements, *specs)

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this back end cannot run on such tensors, with the remedy; None if it can."""
        return None

    def fast_precision(self, device: torch.device) -> str:
        """What `precision="auto"` trains in: the quickest there that keeps a model's quality."""
        return "fp32"

    def first_use_seconds(self) -> float:
        """What this process has spent so far on compiling, checking and tuning its kernels."""
        return 0.0

    def forgiving(self) -> "Backend":
        """What `auto` uses: where this back end would raise on a later failure, that one falls back."""
        return self

    def stepper(
        self, weights: Weights, config: SASRecConfig, settings: StepSettings, events: Tensor
    ) -> Stepper:
        """The fastest way this back end has to train."""
        return Stepper(self, weights, config, settings, events)

    def searcher(
        self, weights: Weights, config: SASRecConfig, table: Tensor, mix: Mix | None = None
    ) -> "Searcher":
        """For a model that no longer changes: top-k for a few histories, with the least overhead there is."""
        return Searcher(self, weights, config, table, mix)


def has_bf16(gpu: torch.device) -> bool:
    """In its tensor cores. Cards before Ampere, such as the T4, have only fp16 there."""
    return torch.version.hip is not None or torch.cuda.get_device_capability(gpu) >= (8, 0)


def fall_back(lenient: bool, backend: str, cause: str, instead: str = "using slower PyTorch code") -> None:
    """Warns under `auto`, which is lenient, and raises for a back end that was asked for by name."""
    if not lenient:
        raise BackendError(f"the {backend} back end cannot run {cause}. Use the auto or torch back end")
    warnings.warn(f"{instead}, as the {backend} back end cannot run {cause}", FallbackWarning, stacklevel=2)


class Searcher:
    """`table` is the model's `item_vectors()`. Safe to call from several threads."""

    def __init__(
        self, backend: Backend, weights: Weights, config: SASRecConfig, table: Tensor, mix: Mix | None = None
    ) -> None:
        self.backend, self.weights, self.config, self.table = backend, weights, config, table.detach()
        self.mix = mix

    def __call__(
        self, history: list[int], k: int, exclude: list[int], allowed: Tensor | None = None
    ) -> tuple[list[float], list[int]]:
        """Scores and items as `top_k` gives them, less the filler."""
        scores, items = self.many([np.array(history, np.int32)], k, [np.array(exclude, np.int32)], allowed)
        found = np.count_nonzero(items)
        return scores[0, :found].tolist(), items[0, :found].tolist()

    @torch.no_grad()
    def many(
        self, histories: list[np.ndarray], k: int, exclude: list[np.ndarray], allowed: Tensor | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and items [B, at most k] for a few histories of int32, with `top_k`'s filler."""
        device, mix = self.table.device, self.mix
        events, excluded = (
            Ragged(*map(torch.from_numpy, end_to_end(rows))).to(device) for rows in (histories, exclude)
        )
        users = self.backend.last_hidden(self.weights, self.config, self.backend.pack(events, self.config))
        if self.config.scores == "cosine":
            users = torch.nn.functional.normalize(users)
        extras = mix and Extras(mix.bias, *self.backend.bonuses(events, mix.tables, mix.mixer))
        scores, items = self.backend.top_k(users, self.table, k, excluded, allowed, extras)
        return scores.cpu().double().numpy(), items.cpu().numpy()


def end_to_end(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Values, starts and ends."""
    if len(rows) == 1:  # one history's top 10 is so quick that joining would show
        return np.ascontiguousarray(rows[0]), np.zeros(1, np.int64), np.array([len(rows[0])], np.int64)
    bounds = np.array([0, *accumulate(map(len, rows))], np.int64)
    return np.concatenate(rows), bounds[:-1], bounds[1:]
