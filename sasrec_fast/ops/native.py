"""Ties a kernel package's forward and backward functions into autograd and torch.compile.

For each layer op the package has

    OP_forward(*tensors, **options) -> outputs
    OP_backward(output_gradients, saved, *tensors, **options) -> gradients

as `NativeBackend` calls them. Absent tensors are None. `gradients` are those of the op's tensors up to the
first of integers. `saved` is attention's outputs, and empty for the others, which recompute.
Every result is a new contiguous tensor: outputs have the first tensor's type, gradients their input's.
"""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..spec.config import SASRecConfig
from ..spec.packed import Packed
from ..spec.values import Implemented
from .backend import Backend
from .definition.counters import Dropout
from .definition.layers import FfnForm, Sequences
from .definition.losses import refuse_second_derivative
from .weights import Affine, FfnWeights, Weights

Options = dict[str, Any]
Tensors = list[Tensor | None]

# What both kernel packages implement. Choices are spelt out, so that a new one is declined until it is added.
IMPLEMENTED: Implemented = {
    **dict.fromkeys(["items", "dim", "heads", "blocks", "max_len", "ffn_dim", "dropout", "eps", "final_eps"]),
    **dict.fromkeys(["output_projection", "scale_embedding", "embedding_norm", "final_norm", "tied_output"]),
    **dict.fromkeys(["residuals", "dropout_sites", "negatives", "exclude_seen", "temperature", "columns"]),
    **dict.fromkeys(["calibration", "beta1", "beta2", "weight_decay", "clip", "lazy", "muon"]),
    "attention_span": None,
    "wiring": ("paper", "pre", "post"),
    "activation": ("relu", "gelu"),
    "positions": ("learned", "sinusoidal", "none"),
    "position_order": ("end", "start", "reversed"),
    "padding": ("masked", "zeroed", "constant"),
    "scores": ("dot", "cosine"),
    "loss": ("bce", "gbce", "bpr", "sampled-softmax", "softmax"),
    "sampling": ("uniform", "popularity", "in-batch"),
    "sharing": ("position", "sequence", "batch"),
}


class NativeBackend(Backend):
    package: str  # under kernels/
    implements = IMPLEMENTED

    def run(self, op: str, tensors: Tensors, **options: Any) -> tuple[Tensor, ...]:
        """Subclasses wrap this to cast the tensors to a type that their kernels take."""
        if torch.compiler.is_compiling():  # which cannot trace a node that is given one tensor twice
            tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        return _Node.apply(self.package, op, options, *tensors)

    def embed(self, weights: Weights, config: SASRecConfig, packed: Packed, dropout: Dropout) -> Tensor:
        tables = [weights.items.inputs, *weights.columns.values(), *_pair(weights.embedding_norm)]
        tensors = [*tables, *_counters(dropout), packed.items, *map(packed.column, weights.columns)]
        options = {"scale": config.embedding_scale, "eps": config.eps}
        return self.run("embed", tensors, **options, rate=dropout.rate, site=dropout.site)[0]

    def qkv(self, x: Tensor, norm: Affine, qkv: Affine, wiring: str, eps: float) -> tuple[Tensor, ...]:
        tensors = [x, *_pair(None if wiring == "post" else norm), *qkv]
        outputs = self.run("qkv", tensors, wiring=wiring, eps=eps)
        return outputs if wiring == "paper" else (*outputs, x)

    def causal_attention(
        self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        tensors = [q, k, v, sequences.offsets, sequences.key_bias, *_counters(dropout)]
        return self.run("attention", tensors, span=sequences.span, rate=dropout.rate, site=dropout.site)[0]

    def attention_out(
        self,
        x: Tensor,
        residual: Tensor | None,
        projection: Affine | None,
        norm: Affine | None,
        eps: float,
        dropout: Dropout,
    ) -> Tensor:
        tensors = [x, residual, *_pair(projection), *_pair(norm), *_counters(dropout)]
        return self.run("attention_out", tensors, eps=eps, rate=dropout.rate, site=dropout.site)[0]

    def ffn(self, x: Tensor, weights: FfnWeights, form: FfnForm, inner: Dropout, outer: Dropout) -> Tensor:
        tensors = [x, *weights.norm, *weights.up, *weights.down, *_counters(inner if inner.rate else outer)]
        return self.run(
            "ffn",
            tensors,
            **form._asdict(),
            inner_rate=inner.rate,
            outer_rate=outer.rate,
            site=inner.site,  # the outer dropout's is the next
        )[0]

    def layer_norm(self, x: Tensor, norm: Affine, eps: float) -> Tensor:
        return self.run("layer_norm", [x, *norm], eps=eps)[0]

    def sampled_scores(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        return self.run("sampled_scores", [hidden, table, ids])[0]


def kernels(package: str) -> ModuleType:
    return importlib.import_module(f"sasrec_fast.kernels.{package}")


def _pair(layer: Affine | None) -> Tensors:
    return [None, None] if layer is None else [layer.weight, layer.bias]


def _counters(dropout: Dropout) -> Tensors:
    return [dropout.row_ids, dropout.key] if dropout.rate else [None, None]


def _learned(tensors: Tensors) -> list[int]:
    """The places of those before the first of integers. PyTorch 2.11 cannot compile `takewhile`."""
    learned = []
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            if not tensor.is_floating_point():
                break
            learned.append(index)
    return learned


class _Node(torch.autograd.Function):
    """Calls kernels directly, and through a custom op only while compiling: that costs 30 us a call."""

    @staticmethod
    def forward(ctx: Any, package: str, op: str, options: Options, *tensors: Tensor | None) -> Any:
        if torch.compiler.is_compiling():
            outputs = _compiled_forward(package, op, *_flattened(options), list(tensors))
        else:
            outputs = _forward(package, op, options, list(tensors))
        ctx.call, ctx.inputs = (package, op, options), len(tensors)
        ctx.save_for_backward(*tensors, *(outputs if op == "attention" else ()))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        package, op, options = ctx.call
        everything = ctx.saved_tensors
        tensors, saved = list(everything[: ctx.inputs]), list(everything[ctx.inputs :])
        if torch.compiler.is_compiling():
            found = _compiled_backward(package, op, *_flattened(options), tensors, list(upstream), saved)
        else:
            refuse_second_derivative()
            found = _backward(package, op, options, tensors, list(upstream), saved)
        gradients = dict(zip(_learned(tensors), found, strict=True))
        return None, None, None, *(gradients.get(index) for index in range(len(tensors)))


def _forward(package: str, op: str, options: Options, tensors: Tensors) -> list[Tensor]:
    return list(getattr(kernels(package), f"{op}_forward")(*tensors, **options))


def _backward(
    package: str, op: str, options: Options, tensors: Tensors, upstream: list[Tensor], saved: list[Tensor]
) -> list[Tensor]:
    gradients = getattr(kernels(package), f"{op}_backward")(upstream, saved, *tensors, **options)
    return [gradient for gradient in gradients if gradient is not None]


def _flattened(options: Options) -> tuple[str, list[float]]:
    """Options in the types that a custom op's schema has: "name=text" or "name:type", and the numbers."""
    words, numbers = [], []
    for name, value in options.items():
        if isinstance(value, str):
            words.append(f"{name}={value}")
        else:
            words.append(f"{name}:{'float' if isinstance(value, float) else 'int'}")
            numbers.append(float(value))
    return " ".join(words), numbers


def _restored(words: str, numbers: list[float]) -> Options:
    options: Options = {}
    remaining = iter(numbers)
    for word in words.split():
        name, is_text, text = word.partition("=")
        name, _, kind = name.partition(":")
        options[name] = text if is_text else (float if kind == "float" else int)(next(remaining))
    return options


@torch.library.custom_op("sasrec_fast::forward", mutates_args=())
def _compiled_forward(
    package: str, op: str, words: str, numbers: list[float], tensors: list[Tensor | None]
) -> list[Tensor]:
    return _forward(package, op, _restored(words, numbers), tensors)


@torch.library.custom_op("sasrec_fast::backward", mutates_args=())
def _compiled_backward(
    package: str,
    op: str,
    words: str,
    numbers: list[float],
    tensors: list[Tensor | None],
    upstream: list[Tensor],
    saved: list[Tensor],
) -> list[Tensor]:
    return _backward(package, op, _restored(words, numbers), tensors, upstream, saved)


@_compiled_forward.register_fake
def _(package: str, op: str, words: str, numbers: list[float], tensors: list[Any]) -> list[Tensor]:
    first = tensors[0]
    if op == "embed":
        return [first.new_empty(tensors[-1].shape[0], first.shape[1])]
    if op == "sampled_scores":
        return [first.new_empty(first.shape[0], tensors[2].shape[-1])]
    if op == "qkv":
        return [first.new_empty(first.shape) for _ in range(4 if "wiring=paper" in words else 3)]
    if op == "attention" and package == "gpu":  # also each query's log-sum-exp
        return [first.new_empty(first.shape), first.new_empty(first.shape[:2], dtype=torch.float32)]
    return [first.new_empty(first.shape)]


@_compiled_backward.register_fake
def _(package: str, op: str, words: str, numbers: list[float], tensors: list[Any], *_: Any) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in _learned(tensors)]
