"""Fused ops for any model. Only these three are public; `backend.Backend` is the whole contract."""

from .public import causal_attention, ffn, sampled_scores

__all__ = ["causal_attention", "ffn", "sampled_scores"]
