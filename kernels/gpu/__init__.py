"""Triton kernels. Tensors and scalars in, tensors out.

Sizes and options are run-time arguments, so a kernel has few compiled variants: one for each type, and for
widths that are or are not multiples of 16.
"""

import triton

from .attention import attention_backward, attention_forward, last_query_attention
from .attention_out import attention_out_backward, attention_out_forward
from .embed import embed_backward, embed_forward
from .ffn import ffn_backward, ffn_forward
from .layer_norm import layer_norm_backward, layer_norm_forward
from .qkv import qkv_backward, qkv_forward
from .ranking import rank, top_k
from .sampled_scores import sampled_scores_backward, sampled_scores_forward

INTERPRETED = bool(triton.knobs.runtime.interpret)

__all__ = [
    "INTERPRETED",
    "attention_backward",
    "attention_forward",
    "attention_out_backward",
    "attention_out_forward",
    "embed_backward",
    "embed_forward",
    "ffn_backward",
    "ffn_forward",
    "last_query_attention",
    "layer_norm_backward",
    "layer_norm_forward",
    "qkv_backward",
    "qkv_forward",
    "rank",
    "sampled_scores_backward",
    "sampled_scores_forward",
    "top_k",
]
