"""The C++ kernels' Python side. Tensors are on the CPU, float32 or int32."""

from .layers import (
    attention_backward,
    attention_forward,
    attention_out_backward,
    attention_out_forward,
    embed_backward,
    embed_forward,
    ffn_backward,
    ffn_forward,
    layer_norm_backward,
    layer_norm_forward,
    qkv_backward,
    qkv_forward,
    sampled_scores_backward,
    sampled_scores_forward,
)

__all__ = [
    "attention_backward",
    "attention_forward",
    "attention_out_backward",
    "attention_out_forward",
    "embed_backward",
    "embed_forward",
    "ffn_backward",
    "ffn_forward",
    "layer_norm_backward",
    "layer_norm_forward",
    "qkv_backward",
    "qkv_forward",
    "sampled_scores_backward",
    "sampled_scores_forward",
]
