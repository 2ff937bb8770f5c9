"""From a model's name to its learner."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..errors import check_choice
from ..model.learner import Learner
from ..model.sasrec import SASRecLearner
from ..spec.settings import MODELS, SETTING_TYPES, Settings
from .hardware import check_device, settled
from .own_code import OwnCodeLearner
from .randomness import own_randomness, seed_generators


def learner_class(model: str) -> type[Learner]:
    check_choice("model", model, MODELS)
    if model == "sasrec":
        return SASRecLearner
    from ..baselines import LEARNERS

    return LEARNERS[model]


def settings_from(values: Mapping[str, Any]) -> Settings:
    """`Settings.from_dict`, with the named model's own settings allowed."""
    defaults = learner_class(values.get("model", Settings.model)).defaults
    return Settings.from_dict(values, {k: v for k, v in defaults.items() if k not in SETTING_TYPES})


def make_learner(settings: Settings, items: int, users: int) -> Learner:
    """With first weights that follow from `settings.seed`."""
    settings = settled(settings)
    check_device(settings.device)
    with own_randomness(), stock_modes():
        seed_generators(settings.seed)  # first weights are drawn on the CPU
        kind = OwnCodeLearner if settings.block or settings.own_loss else learner_class(settings.model)
        return kind(settings, items, users)


def on_cpu(learner: Learner) -> Learner:
    """A copy that holds nothing on a GPU."""
    other = make_learner(learner.settings.changed(device="cpu"), learner.items, learner.users)
    other.load_whole_state({name: tensor.cpu() for name, tensor in learner.whole_state().items()})
    other.network.eval()
    return other


def resized(learner: Learner, items: int) -> Learner:
    """A copy whose catalogue has gained or lost items with no events at its end. New rows are zero."""
    other = make_learner(learner.settings, items, learner.users)
    weights = learner.network.state_dict()
    for name, tensor in other.network.state_dict().items():
        shared = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, weights[name].shape, strict=True))
        tensor.zero_()[shared] = weights[name][shared]
    other.network.eval()
    other.signals = learner.signals and learner.signals.resized(items)
    if learner.warm is not None:
        other.warm = np.pad(learner.warm, (0, max(0, items - learner.items)))[: items + 1]
    return other


def all_finite(state: Mapping[str, torch.Tensor]) -> bool:
    """By each tensor's extremes, which needs no memory beside it."""
    tensors = (tensor for tensor in state.values() if tensor.is_floating_point() and tensor.numel())
    return all(bound.isfinite() for tensor in tensors for bound in tensor.aminmax())


@contextmanager
def stock_modes() -> Iterator[None]:
    """float32 and no inference mode, whatever the caller has set: a model follows from its settings alone."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False):
            yield
    finally:
        torch.set_default_dtype(before)
