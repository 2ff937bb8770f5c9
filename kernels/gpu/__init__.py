"""Triton kernels. Tensors and scalars in, tensors out.

Sizes are run-time arguments, so a kernel has few compiled variants: one for each type and tile, and for
widths that are or are not multiples of 16. So are a single op's options. A step has its options compiled in.
"""

from .attention import attention_backward, attention_forward, last_query_attention
from .attention_out import attention_out_backward, attention_out_forward
from .embed import embed_backward, embed_forward
from .ffn import ffn_backward, ffn_forward
from .fusion import INTERPRETED
from .layer_norm import layer_norm_backward, layer_norm_forward
from .qkv import qkv_backward, qkv_forward
from .ranking import kept_for, rank, top_k
from .sampled_scores import sampled_scores_backward, sampled_scores_forward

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
    "kept_for",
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
