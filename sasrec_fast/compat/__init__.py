"""Stand-ins for pmixer/SASRec.pytorch's model and helpers, and the ways for a trained model in and out."""

from .helpers import WarpSampler, build_index, data_partition, evaluate, evaluate_valid
from .importing import import_checkpoint
from .module import SASRec
from .onnx import export_onnx

__all__ = [
    "SASRec",
    "WarpSampler",
    "build_index",
    "data_partition",
    "evaluate",
    "evaluate_valid",
    "export_onnx",
    "import_checkpoint",
]
