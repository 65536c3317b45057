"""What each ONNX operator computes. Importing a module here registers its operators."""

from metaschedule.workloads.onnx.operators import (
    contractions,
    cumulative,
    elementwise,
    movement,
    normalizations,
    quantization,
    reductions,
    resizing,
    windows,
)
from metaschedule.workloads.onnx.operators.registry import OPERATORS, Kind, Operator, operator_of

__all__ = [
    "OPERATORS", "Kind", "Operator", "contractions", "cumulative", "elementwise", "movement",
    "normalizations", "operator_of", "quantization", "reductions", "resizing", "windows",
]  # fmt: skip
