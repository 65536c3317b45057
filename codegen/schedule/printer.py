"""Prints a schedule's loop nest, for people."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.expr import POSITION, Expr, start_of, walk
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.bounds import LoopNest, Nest
from metaschedule.codegen.schedule.precompute import precomputed
from metaschedule.codegen.schedule.stage import SERIAL, TAGS, Graph

_INFIX = {
    "or": ("|", 1), "and": ("&", 1), "lt": ("<", 0), "le": ("<=", 0), "eq": ("==", 0),
    "ne": ("!=", 0), "add": ("+", 2), "sub": ("-", 2), "mul": ("*", 3), "div": ("/", 3),
    "floordiv": ("//", 3), "mod": ("%", 3),
}  # fmt: skip
_ATOM = 4
_NAME_SHARED_OVER = 120  # characters; keeps the text of a graph of shared nodes linear


def _condition(form: Affine) -> str:
    if all(k < 0 for k in form.terms.values()):
        return f"{-form + form.const} < {form.const + 1}"
    return f"{form - form.const} >= {-form.const}"


def _expression(root: Expr, labels: dict[str, str]) -> tuple[list[str], str]:
    """Returns assignments that name long shared subexpressions, and the expression's text."""
    nodes = list(walk(root))
    uses = Counter(id(arg) for node in nodes for arg in node.args)
    texts: dict[int, tuple[str, int]] = {}
    lines: list[str] = []

    def operand(node: Expr, least: int = 0) -> str:
        text, level = texts[id(node)]
        return text if level >= least else f"({text})"

    for node in nodes:
        args = ", ".join(operand(arg) for arg in node.args)
        level = _ATOM
        if node.op in _INFIX:
            symbol, level = _INFIX[node.op]
            text = f"{operand(node.args[0], level)} {symbol} {operand(node.args[1], level + 1)}"
        elif node.op == "const":
            text = f"{node.value:.7g}" if isinstance(node.value, float) else str(node.value)
        elif node.op == "index":
            text, level = str(node.value), _ATOM if node.value.as_var() else 2
        elif node.op == "test":
            text, level = _condition(node.value), 0
        elif node.op == POSITION:  # show a gather's index without its range check
            (index,) = node.args
            text, level = texts[id(index.args[0] if index.op == "cast" else index)]
        elif node.op == "field":
            text = f"{args}.v{node.value}"
        elif node.op == "load":
            text = f"{labels.get(node.value, node.value)}[{args}]"
        else:
            name = {"cast": node.dtype, "select": "if_then_else", "tuple": ""}.get(node.op, node.op)
            text = f"{name}({args})"
        if uses[id(node)] > 1 and len(text) > _NAME_SHARED_OVER:
            lines.append(f"t{len(lines)} = {text}")
            text, level = f"t{len(lines) - 1}", _ATOM
        texts[id(node)] = text, level
    return lines, texts[id(root)][0]


def _settings(nest: Nest) -> Iterator[str]:
    alignments, buffers, threads, storers, separators, rolls, intrinsic = nest.stage.settings
    definition = nest.stage.definition
    dims = [f"dimension {n}" for n in range(len(definition.stored_shape))]
    names = dims if definition.scatter else definition.axis_names
    yield from (f"separate rows from {names[dim]}" for dim in separators)
    if rolls:
        yield "rolling"
    if intrinsic:
        yield f"by {intrinsic.name}"
    for dim, factor, offset in alignments:
        yield f"stride of {names[dim]} % {factor} == {offset}"
    if buffers > 1:
        yield f"{buffers} buffers"
    yield from (f"{extent} of {tag}" for tag, extent in threads)
    yield from (f"stored by {tag} == {index}" for tag, index in storers)


class _Printer:
    def __init__(self, nests: LoopNest, mark: tuple[str | None, str | None]) -> None:
        self.nests = nests
        self.graph = graph = nests.graph
        self.mark = mark
        on_gpu = any(loop.kind in TAGS for stage in graph.stages.values() for loop in stage.loops)
        self.precomputed = frozenset() if on_gpu else precomputed(graph)
        outputs = (graph.workload.names[tensor] for tensor in graph.workload.outputs)
        self.labels = dict(zip(graph.outputs, outputs, strict=True))
        for name, stage in graph.stages.items():
            states = stage.definition.states
            for n, state in enumerate(states):
                self.labels[state] = f"{name}.v{n}" if len(states) > 1 else name

    def stage(self, name: str) -> Iterator[str]:
        nest = self.nests[name]
        heading = f"# {name}"
        if name not in self.graph.outputs:
            extents = self.nests.storage(name).box.extents
            size = " × ".join(str(n) for n in extents if n > 1) if math.prod(extents) > 1 else "1"
            heading += f": {nest.stage.scope} buffer of {size} {nest.stage.definition.dtype}"
        heading += "".join(f", {each}" for each in _settings(nest))
        heading += ", ahead of time" * (name in self.precomputed and not nest.host)
        yield heading + ("  <<<" if self.mark == (name, None) else "")
        yield from self.loops(nest, 0)

    def loops(self, nest: Nest, depth: int) -> Iterator[str]:
        stage, definition = nest.stage, nest.stage.definition
        if depth == len(stage.loops):
            yield from self.statement(nest)
            return
        loop = stage.loops[depth]
        if definition.reducer and loop.name == stage.init_before:
            _, start = _expression(start_of(definition.reducer, definition.term.dtype), {})
            yield f"{self.labels.get(stage.name, stage.name)}[...] = {start}"
        kind = "range" if loop.kind == SERIAL else loop.kind
        factor = f", factor={loop.unroll_factor}" if loop.unroll_factor else ""
        mark = "  # <<<" if self.mark == (stage.name, loop.name) else ""
        yield f"for {loop.name} in {kind}({nest.vars[depth].extent}{factor}):{mark}"
        yield from (f"  pragma({key}={value})" for key, value in loop.pragmas)
        for tensor, offset in loop.prefetches:
            yield f"  prefetch({self.labels.get(tensor, tensor)}, {loop.name} + {offset})"
        guests = [each.stage for each in self.nests.guests_at(stage.name, depth)]
        body = [self.stage(g.name) for g in guests if g.computed_at]
        body.append(self.loops(nest, depth + 1))
        body += [self.stage(g.name) for g in guests if not g.computed_at]
        yield from ("  " + line for lines in body for line in lines)

    def statement(self, nest: Nest) -> Iterator[str]:
        definition = nest.stage.definition
        shared, value = _expression(normal.substitute(definition.term, nest.point), self.labels)
        at = ", ".join(map(str, nest.stored_at))
        sign = "+=" if definition.reducer == "add" else f"{definition.reducer or ''}="
        label = self.labels.get(nest.stage.name, nest.stage.name)
        lines = [*shared, f"{label}[{at}] {sign} {value}"]
        if nest.guards:
            yield f"if {' and '.join(_condition(guard) for guard in nest.guards)}:"
        yield from ("  " * bool(nest.guards) + line for line in lines)


def definitions(graph: Graph) -> Iterator[str]:
    """A line for each input of a graph, and a formula for each stage."""
    workload, labels = graph.workload, _Printer(LoopNest(graph), (None, None)).labels
    for name, tensor in zip(graph.inputs, workload.inputs, strict=True):
        role = "constant" if tensor.constant else "input"
        yield f"{role} {name}: {tensor.dtype}{[*tensor.shape]}"
    for name, stage in graph.stages.items():
        own = stage.definition
        shared, value = _expression(own.term, labels)
        if own.reducer:
            ranges = " ".join(f"for {axis} in range({axis.extent})" for axis in own.reduce_axes)
            value = f"{'sum' if own.reducer == 'add' else own.reducer}({value} {ranges})"
        yield (
            f"{'output' if name in graph.outputs else 'stage'} {name}: {own.dtype}{[*own.shape]}, "
            f"{name}[{', '.join(map(str, own.axes))}] = {value}"
            + "".join(f", if {_condition(each)}" for each in own.where)
        )
        yield from (f"  where {each}" for each in shared)


def render(nests: LoopNest, stage: str | None = None, loop: str | None = None) -> str:
    """The nest as text, with a stage or one of its loops marked."""
    printer = _Printer(nests, (stage, loop))
    nests.all()
    roots = sorted(legality.root_order(nests.graph), key=lambda e: e not in printer.precomputed)
    return "\n".join(line for root in roots for line in printer.stage(root))
