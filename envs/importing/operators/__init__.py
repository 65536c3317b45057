"""What each ONNX operator computes. Importing a module here registers its operators."""

from metaschedule.envs.importing.operators import (
    contractions,
    elementwise,
    movement,
    reductions,
    resizing,
    windows,
)
from metaschedule.envs.importing.operators.registry import OPERATORS, Kind, Operator, operator_of

__all__ = [
    "OPERATORS", "Kind", "Operator", "contractions", "elementwise", "movement", "operator_of",
    "reductions", "resizing", "windows",
]  # fmt: skip
