"""Where a run trains. With no device named a GPU is only borrowed, and the CPU stands in if need be."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..data import Split
from ..model.learner import Processes
from ..spec.settings import Settings
from ..training.capacity import free_memory, is_out_of_memory, memory_needed
from ..training.distributed import ProcessTeam
from ..training.hardware import auto_device, can_train, has_device, named_device
from ..training.models import on_cpu
from .model import Model
from .source import logger

Recipe = Callable[[dict[str, Any]], Settings]  # from overrides

_ROOM = 2  # times the memory estimate, which is a lower bound
# Compiling and tuning may add a minute, which whoever sets a short time limit will not want to wait.
_LEAST_SECONDS = 120
_DEVICE_FAULTS = ("CUDA error", "HIP error", "cuDNN error", "Triton Error")


class Placing:
    def __init__(self, overrides: dict[str, Any], team: Processes | None) -> None:
        self.overrides, self.device = overrides, named_device(overrides.get("device", "auto"))
        if self.device == "auto" and team is not None:
            self.device = str(team.device) if isinstance(team, ProcessTeam) else "cpu"
        self.borrows = False

    def settings(self, recipe: Recipe, split: Split, begun_on: str = "") -> Settings:
        """A run that has begun stays on its device, if that is here."""
        backend = self.overrides.get("backend", Settings.backend)
        if self.device != "auto":
            device = self.device
        elif begun_on and has_device(begun_on) and backend not in ("cpu", "triton"):
            device = begun_on
        else:
            device = auto_device(backend, self.overrides.get("model", Settings.model))
        settings = recipe(self.overrides | {"device": device})
        self.borrows = self.device == "auto" and device != "cpu" and settings.backend != "triton"
        if self.borrows and (fault := _shortcoming(settings, split)):
            logger.info(f"the GPU is left unused: {fault}")
            self.borrows = False
            return recipe(self.overrides | {"device": "cpu"})
        return settings

    def gives_way(self, error: RuntimeError) -> bool:
        """Whether a borrowed GPU ran out of memory or failed. If so, all further settings are for the CPU."""
        full, cause = is_out_of_memory(error), str(error).strip().partition("\n")[0]
        if not (self.borrows and (full or any(sign in cause for sign in _DEVICE_FAULTS))):
            return False
        fault = "ran out of memory" if full else f"failed ({cause})"
        warnings.warn(f"the GPU {fault}, so the CPU takes over", stacklevel=5)
        self.device, self.borrows = "cpu", False
        return True

    def give_back(self, model: Model | None) -> None:
        """Puts it on the CPU, where a loaded model is: what a program gets must not depend on its machine."""
        if model is None:
            return
        if "precision" not in self.overrides:  # the report keeps what `auto` took
            model.learner.settings = model.learner.settings.changed(precision=Settings.precision)
        if not self.borrows:
            return
        model.learner = on_cpu(model.learner)
        if model.measured:
            weights = {name: tensor.cpu() for name, tensor in model.measured.weights.items()}
            model.measured = replace(model.measured, weights=weights)
        torch.cuda.empty_cache()


def _shortcoming(settings: Settings, split: Split) -> str | None:
    if torch.are_deterministic_algorithms_enabled():
        return "this program asks PyTorch for deterministic algorithms, and a GPU adds in no fixed order"
    if 0 < settings.time_limit < _LEAST_SECONDS:
        return "compiling and tuning its kernels would add too much to so short a time limit"
    if not can_train(settings):
        return f"it cannot train in {settings.precision}"
    needed = _ROOM * sum(memory_needed(settings, len(split.log.items), split.train).values())
    free = free_memory(torch.device(settings.device))
    if free is not None and needed > free:
        return f"it has {free / 1e9:,.1f} GB free, and this job may need {needed / 1e9:,.1f} GB"
    return None
