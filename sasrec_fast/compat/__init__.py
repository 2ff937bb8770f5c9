"""Stand-ins for pmixer/SASRec.pytorch's model and helpers, and the ways for a trained model in and out."""

from .helpers import WarpSampler, data_partition, evaluate, evaluate_valid
from .module import SASRec

__all__ = ["SASRec", "WarpSampler", "data_partition", "evaluate", "evaluate_valid"]
