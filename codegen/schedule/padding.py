"""Finds the terms of a sum of products that are zero, because they read a padded border.

Zero times an infinity or a NaN is not zero. So the other factor must be a constant, of a workload
that promises that its constants are finite.
"""

from __future__ import annotations

from collections.abc import Iterator

from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.dtypes import BYTES, FLOATS
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.schedule.stage import Graph


def _copied_from(graph: Graph, node: Expr) -> Iterator[Expr]:
    """Yields `node`, and then whatever it is an exact copy of, through stages and wider types."""
    while True:
        yield node
        stage = graph.stages.get(node.value) if node.op == "load" else None
        source = node.args[0].dtype if node.op == "cast" else None
        if source in FLOATS and node.dtype in FLOATS and BYTES[source] <= BYTES[node.dtype]:
            node = node.args[0]
        elif stage and all(index.op == "index" for index in node.args):
            definition = stage.definition
            if definition.reducer or definition.scatter or definition.states:
                return
            node = normal.applied(definition.term, definition.axes, node.args)
        else:
            return


def _is_finite(graph: Graph, factor: Expr) -> bool:
    *_, source = _copied_from(graph, factor)
    workload = graph.workload
    return source.op == "load" and any(
        workload.names[e] == source.value for e in workload.constants
    )


def _inside(graph: Graph, factor: Expr) -> list[Affine]:
    *_, source = _copied_from(graph, factor)
    if source.op != "select" or source.args[2].op != "const" or source.args[2].value != 0:
        return []
    return [each.value for each in normal.conjuncts(source.args[0]) if each.op == "test"]


def inside_border(graph: Graph, name: str) -> list[Affine]:
    """Conditions on a stage's axes. Where one of them fails, the stage adds a zero to its sum."""
    definition = graph.stages[name].definition
    if graph.workload.finite_constants and definition.reducer == "add":
        factors = definition.term.args if definition.term.op == "mul" else ()
        for padded, other in zip(factors, factors[::-1], strict=True):
            if (tests := _inside(graph, padded)) and _is_finite(graph, other):
                return tests
    return []
