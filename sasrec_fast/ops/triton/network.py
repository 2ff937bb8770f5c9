"""The fused step's pass through the network and back. It holds calls, not arithmetic."""

from collections.abc import Callable

from torch import Tensor

from ...kernels.gpu import ffn, layer_norm
from ...kernels.gpu.attention import Attention
from ...kernels.gpu.attention_out import AttentionOut
from ...kernels.gpu.embed import Embed, Tables
from ...kernels.gpu.launch import Drop, Run
from ...kernels.gpu.linear import Product
from ...kernels.gpu.pack import Tokens
from ...kernels.gpu.qkv import Qkv
from ...spec.config import SASRecConfig
from ..definition.counters import EMBEDDING_SITE, block_site
from ..weights import BlockWeights, Weights
from .adam import padded_width


class _Block:
    def __init__(
        self,
        run: Run,
        config: SASRecConfig,
        index: int,
        weights: BlockWeights,
        tokens: Tokens,
        offsets: Tensor,
    ) -> None:
        probs, out, inner, outer = (
            Drop.at(block_site(index, site), config.dropout_at(site)) for site in "pahf"
        )
        self.post, self.residuals = config.wiring == "post", config.residuals
        self.qkv = Qkv(run, weights.attention_norm, weights.qkv, config.wiring, config.eps)
        self.attention = Attention(run, config.heads, offsets, tokens.key_bias, probs)
        self.out = AttentionOut(
            run, weights.out, weights.attention_norm if self.post else None, config.eps, out
        )
        form = ffn.Form(config.wiring, config.activation, config.residuals, config.eps, inner, outer)
        pads = tokens.items if config.padding == "zeroed" else None
        self.ffn = ffn.Ffn(run, ffn.Layers(*weights.ffn), form, pads)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v, residual = self.qkv.forward(x)
        x = self.out.forward(self.attention.forward(q, k, v), residual if self.residuals else None)
        return self.ffn.forward(x)

    def backward(self, dy: Tensor, sums: BlockWeights) -> tuple[Tensor, list[Product]]:
        dy, of_ffn = self.ffn.backward(dy, ffn.Layers(*sums.ffn))
        dy, d_residual, of_out = self.out.backward(dy, sums.out, sums.attention_norm)
        dx, of_qkv = self.qkv.backward(
            self.attention.backward(dy), d_residual if self.residuals else None, sums.attention_norm, sums.qkv
        )
        return dx, of_ffn + of_out + of_qkv


def _tables(weights: Weights) -> Tables:
    return Tables(weights.items.inputs, [*weights.columns.values()], weights.embedding_norm)


def forward_and_back(
    run: Run,
    config: SASRecConfig,
    weights: Weights,
    sums: Weights,
    tokens: Tokens,
    columns: list[Tensor],
    offsets: Tensor,
    loss: Callable[[Tensor], Tensor],
) -> list[Product]:
    """Adds every gradient to `sums`, but for the linear layers', whose products it gives.

    `columns` index the small tables. `loss` takes the states and gives their gradient.
    """
    drop = Drop.at(EMBEDDING_SITE, config.dropout_at("e"))
    embed = Embed(run, _tables(weights), config.embedding_scale, config.eps, drop, config.padding == "zeroed")
    blocks = [_Block(run, config, index, each, tokens, offsets) for index, each in enumerate(weights.blocks)]
    x = embed.forward(tokens.items, columns, padded_width(config.dim))
    for block in blocks:
        x = block.forward(x)
    if weights.final_norm is None or sums.final_norm is None:
        dx = loss(x)
    else:
        dy = loss(layer_norm.forward(run, x, weights.final_norm, config.last_eps))
        dx = layer_norm.backward(run, dy, x, weights.final_norm, sums.final_norm, config.last_eps)
    products = []
    for block, block_sums in zip(blocks[::-1], sums.blocks[::-1], strict=True):
        dx, found = block.backward(dx, block_sums)
        products += found
    embed.backward(dx, tokens.items, columns, _tables(sums))
    return products
