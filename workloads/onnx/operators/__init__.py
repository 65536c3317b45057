"""What each ONNX operator computes. Every module here is imported, and registers its operators."""

import importlib
import pkgutil

from metaschedule.workloads.onnx.operators.registry import OPERATORS, Kind, Operator, operator_of

__all__ = ["OPERATORS", "Kind", "Operator", "operator_of"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
