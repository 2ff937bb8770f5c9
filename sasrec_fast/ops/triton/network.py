"""The fused step's pass through the network and back. It holds calls, not arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.gpu import ffn, layer_norm
from ...kernels.gpu.attention import Attention
from ...kernels.gpu.attention_out import AttentionOut, ValueBias
from ...kernels.gpu.copies import rounded
from ...kernels.gpu.embed import Embed, Tables
from ...kernels.gpu.fold import Fold
from ...kernels.gpu.launch import Drop, Run
from ...kernels.gpu.linear import Product, add_all_weight_gradients
from ...kernels.gpu.pack import Tokens
from ...kernels.gpu.qkv import Qkv
from ...kernels.gpu.workspace import Workspace
from ...spec.config import SASRecConfig
from ..definition.counters import EMBEDDING_SITE, block_site
from ..weights import Affine, BlockWeights, Weights
from .adam import TritonAdam, padded_width


class _Block:
    def __init__(
        self,
        run: Run,
        config: SASRecConfig,
        index: int,
        weights: BlockWeights,
        sums: BlockWeights,
        fold: Fold | None,
        tokens: Tokens,
        offsets: Tensor,
    ) -> None:
        probs, out, inner, outer = (
            Drop.at(block_site(index, site), config.dropout_at(site)) for site in "pahf"
        )
        masses = value_bias = None
        if fold is not None:
            weights = _folded(weights, fold.weights[index], fold.biases[index])
            sums = _folded(sums, fold.d_weights[index], fold.d_biases[index])
            masses = run.new(run.tokens, dtype=torch.float32), run.new(run.tokens, dtype=torch.float32)
            value_bias = ValueBias(masses[0], fold.biases[index, 1], masses[1], fold.d_biases[index, 1])
        self.sums, self.residuals = sums, config.residuals
        self.qkv = Qkv(run, weights.attention_norm, weights.qkv, config.wiring, config.eps)
        self.attention = Attention(
            run, config.heads, config.span, offsets, tokens.key_bias, probs, masses, isolates=False
        )
        norm = weights.attention_norm if config.wiring == "post" else None
        self.out = AttentionOut(run, weights.out, norm, config.eps, out, value_bias)
        form = ffn.Form(config.wiring, config.activation, config.residuals, config.eps, inner, outer)
        pads = tokens.items if config.padding == "zeroed" else None
        self.ffn = ffn.Ffn(run, ffn.Layers(*weights.ffn), form, pads)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v, residual = self.qkv.forward(x)
        x = self.out.forward(self.attention.forward(q, k, v), residual if self.residuals else None)
        return self.ffn.forward(x)

    def backward(self, dy: Tensor) -> tuple[Tensor, list[Product]]:
        sums = self.sums
        dy, of_ffn = self.ffn.backward(dy, ffn.Layers(*sums.ffn))
        dy, d_residual, of_out = self.out.backward(dy, sums.out, sums.attention_norm)
        dx, of_qkv = self.qkv.backward(
            self.attention.backward(dy), d_residual if self.residuals else None, sums.attention_norm, sums.qkv
        )
        return dx, of_ffn + of_out + of_qkv


class Pass:
    """Making one asks for the step's own copies of the weights, which must be launched before it is taken."""

    def __init__(self, space: Workspace, config: SASRecConfig, adam: TritonAdam) -> None:
        self.space, self.config, self.adam = space, config, adam
        state, blocks = adam.state, adam.padded.blocks
        matrices = rounded(space, state.dense[: state.decayed])
        self.blocks = [_with_matrices(block, matrices) for block in blocks]
        pairs = [(block.qkv, block.out.weight) for block in blocks if block.out is not None]
        self.fold = Fold(space, state.dense, pairs) if pairs and config.heads == 1 else None
        if self.fold is not None:
            self.fold.forward()

    def add_gradients(
        self, tokens: Tokens, columns: list[Tensor], offsets: Tensor, loss: Callable[[Tensor], Tensor]
    ) -> None:
        """`columns` index the small tables. `loss` takes the states and gives their gradient."""
        space, config, weights, sums = self.space, self.config, self.adam.padded, self.adam.sums
        drop, zeroed = Drop.at(EMBEDDING_SITE, config.dropout_at("e")), config.padding == "zeroed"
        embed = Embed(space, _tables(weights), config.embedding_scale, config.eps, drop, zeroed)
        blocks = [
            _Block(space, config, index, *both, self.fold, tokens, offsets)
            for index, both in enumerate(zip(self.blocks, sums.blocks, strict=True))
        ]
        x = embed.forward(tokens.items, columns, padded_width(config.dim))
        for block in blocks:
            x = block.forward(x)
        if weights.final_norm is None or sums.final_norm is None:
            dx = loss(x)
        else:
            dy = loss(layer_norm.forward(space, x, weights.final_norm, config.last_eps))
            dx = layer_norm.backward(space, dy, x, weights.final_norm, sums.final_norm, config.last_eps)
        products = []
        for block in reversed(blocks):
            dx, found = block.backward(dx)
            products += found
        embed.backward(dx, tokens.items, columns, _tables(sums))
        add_all_weight_gradients(space, products, space.memory, self.adam.state.d_dense)
        if self.fold is not None:
            self.fold.backward(self.adam.state.d_dense)


def _tables(weights: Weights) -> Tables:
    return Tables(weights.items.inputs, [*weights.columns.values()], weights.embedding_norm)


def _with_matrices(block: BlockWeights, flat: Tensor) -> BlockWeights:
    """Each matrix is taken from the same place in another flat buffer."""

    def moved(weight: Tensor) -> Tensor:
        return flat.narrow(0, weight.storage_offset(), weight.numel()).view(weight.shape)

    linear = {name: layer for name, layer in block._asdict().items() if layer and layer.weight.ndim == 2}
    return block._replace(**{name: Affine(moved(weight), bias) for name, (weight, bias) in linear.items()})


def _folded(block: BlockWeights, matrices: Tensor, biases: Tensor) -> BlockWeights:
    assert block.out is not None
    return block._replace(qkv=Affine(matrices[0], biases[0]), out=Affine(matrices[1], block.out.bias))
