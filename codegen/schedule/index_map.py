"""The argument of `transform_layout`: a function of indices, kept as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from metaschedule.codegen.language.dtypes import INDEX
from metaschedule.codegen.language.expr import Axis, Expr, as_expr
from metaschedule.codegen.language.tensor import argument_names
from metaschedule.common.errors import InputError, as_tuple

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
_MAX_DEPTH = 12

# An index is a number, ("axis", position), or (operation, index, index).
Index = int | tuple[Any, ...]


@dataclass(frozen=True)
class IndexMap:
    """A map from old indices to new ones, as data, so that a trace can hold it."""

    rank: int
    indices: tuple[Index, ...]

    @staticmethod
    def of(function: Callable[..., Any], rank: int) -> IndexMap:
        axes = [Axis(name, 1) for name in argument_names(function, rank, "an index map")]
        result = function(*(Expr("axis", INDEX, value=axis) for axis in axes))

        def data(node: Expr) -> Index:
            if node.op == "axis" and node.value in axes:
                return ("axis", axes.index(node.value))
            if node.op == "const" and node.dtype == INDEX:
                return int(node.value)
            if node.op == "neg":
                return ("sub", 0, data(node.args[0]))
            if node.op not in _SYMBOLS or node.depth > _MAX_DEPTH:
                raise InputError("an index map may use only its arguments, integers and + - * // %")
            return (node.op, *map(data, node.args))

        return IndexMap(rank, tuple(data(as_expr(each)) for each in as_tuple(result)))

    def __call__(self, *point: Expr) -> list[Expr]:
        def value(index: Any) -> Expr:
            if isinstance(index, int):
                return as_expr(index)
            if index[0] == "axis":
                return point[int(index[1])]
            return Expr(index[0], INDEX, (value(index[1]), value(index[2])))

        return [value(index) for index in self.indices]

    def __repr__(self) -> str:
        def text(index: Any) -> str:
            if isinstance(index, int):
                return str(index)
            if index[0] == "axis":
                return f"i{index[1]}"
            return f"({text(index[1])} {_SYMBOLS[index[0]]} {text(index[2])})"

        results = [text(index) for index in self.indices]
        results = [each[1:-1] if each[0] == "(" else each for each in results]
        arguments = ", ".join(f"i{n}" for n in range(self.rank))
        return f"lambda {arguments}: ({', '.join(results)}{',' * (len(results) == 1)})"
