"""Fused ops for any model. Only these three are public; `backend.Backend` is the whole contract."""

from .public import causal_attention, ffn, sampled_scores
from .threads import keep_within_quota

__all__ = ["causal_attention", "ffn", "sampled_scores"]

keep_within_quota()
