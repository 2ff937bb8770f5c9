"""Kernels read a layer's parameters and never call it. This notices when that stops being the same thing."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Kernels take a table's size from its tensor, and the mode from the model.
_FREE = ("num_embeddings", "training")


class _Layer(NamedTuple):
    path: str
    parent: int  # its place among the layers, counting the model as 0
    name: str
    kind: type
    settings: dict[str, Any]
    lacks_bias: bool


class StockLayers:
    """A model's layers as they were built. The attributes named in `free` may change."""

    def __init__(self, model: nn.Module, free: Collection[str] = ()) -> None:
        self._layers, self._lengths, places = [], {}, {"": 0}
        for path, layer in list(model.named_modules())[1:]:
            parent, _, name = path.rpartition(".")
            public = {k: v for k, v in vars(layer).items() if k[0] != "_" and k not in (*_FREE, *free)}
            settings: dict[str, Any] = public | {hooks: {} for hooks in _HOOKS}
            lacks_bias = layer._parameters.get("bias", 0) is None
            self._layers.append(_Layer(path, places[parent], name, type(layer), settings, lacks_bias))
            places[path] = len(places)
            if isinstance(layer, nn.ModuleList):
                self._lengths[places[path]] = len(layer)

    def changed(self, model: nn.Module) -> str | None:
        """The first layer that has a hook, or another kind or setting. New weights are no change."""
        found: list[Any] = [model]
        for path, parent, name, kind, settings, lacks_bias in self._layers:
            # Straight from the dicts, as this runs at every call and nn.Module's own look-up is slow.
            layer = found[parent]._modules.get(name)
            if type(layer) is not kind and (layer is None or type_before_parametrizations(layer) is not kind):
                return path
            own = layer.__dict__
            if "forward" in own or not settings.items() <= own.items():
                return path
            if (own["_parameters"].get("bias", 0) is None) != lacks_bias:
                return path
            found.append(layer)
        for place, length in self._lengths.items():
            if len(found[place]._modules) != length:
                return self._layers[place - 1].path
        return None
