"""`to_dot` and `widen`: give a product of narrow types operands that its instructions can take.

Reading guide. `to_dot` makes a sum of bytes' products a sum of dot products of words (see
`language.words`), which is then tiled and packed like any other contraction. `_signed_as` makes the
bytes as signed as the instruction wants them, by moving 128 into their factor's offset. `_words`
defines the stage that holds one factor's words. The offsets p and q then leave the sum, since

    Σ (a + p)(b + q) = Σ ab + p Σ b + q Σ a + n p q

holds exactly in wrapping arithmetic. The sums of a constant operand run ahead of time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BOOL, BYTE_TYPES, BYTES
from metaschedule.codegen.language.expr import Expr, cast, const, rewrite, walk
from metaschedule.codegen.language.tensor import MAX_RANK
from metaschedule.codegen.language.words import (
    KINDS,
    WORD,
    ByteProduct,
    DotKind,
    Factor,
    byte_product,
)
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.precompute import precomputed
from metaschedule.codegen.schedule.primitives.caching import cache_read, load_at, unused_name
from metaschedule.codegen.schedule.primitives.implicit_gemm import (
    expanded,
    require_unscheduled,
    zero_unless,
)
from metaschedule.codegen.schedule.stage import GLOBAL, Graph, Stage

WORD_COST = 64  # making a word may take as long as this many dot products in a register tile
PARTS = ("a", "b", "dot", "a.sum", "b.sum")  # the stages that `to_dot` may add


class Source(NamedTuple):
    """A tensor that the stage reads."""

    name: str
    shape: tuple[int, ...]
    is_constant: bool


class Words(NamedTuple):
    """The stage of one factor's words, and the indices at which the product reads it."""

    definition: Definition
    indices: tuple[Affine, ...]


def _forms(root: Expr) -> list[Affine]:
    """The indices of its loads, and then its other forms."""
    nodes = list(walk(root))
    indices = [arg for node in nodes if node.op == "load" for arg in node.args]
    return [each.value for each in indices + nodes if each.op in ("index", "test")]


def _is_constant(factor: Factor, sources: Sequence[Source]) -> bool:
    constants = {each.name for each in sources if each.is_constant}
    return all(node.value in constants for node in walk(factor.byte) if node.op == "load")


def _flipped(factor: Factor) -> Factor:
    """The same value, from a byte of the other signedness."""
    byte, is_signed = factor.byte, factor.byte.dtype == "int8"
    shift = const(-128 if is_signed else 128, byte.dtype)
    other = cast(Expr("add", byte.dtype, (byte, shift)), "uint8" if is_signed else "int8")
    return factor._replace(byte=other).shifted(const(shift.value, "int32"))


def _signed_as(
    kind: DotKind, factors: Sequence[Factor], sources: Sequence[Source]
) -> tuple[list[Factor], bool]:
    """Returns the factors with bytes that suit `kind`, and whether it takes them in reverse order.

    An offset of one factor calls for the sums of the other, which are free if that is constant.
    """

    def suited(signed: Sequence[bool]) -> list[Factor]:
        pairs = zip(factors, signed, strict=True)
        return [e if (e.byte.dtype == "int8") == sign else _flipped(e) for e, sign in pairs]

    def cost(pair: Sequence[Factor]) -> tuple[int, int]:
        summed = [b for a, b in (pair, pair[::-1]) if a.offset is not None]
        flips = sum(new is not old for new, old in zip(pair, factors, strict=True))
        return sum(not _is_constant(each, sources) for each in summed), flips

    straight, crossed = suited(kind.signed), suited(kind.signed[::-1])
    return (crossed, True) if cost(crossed) < cost(straight) else (straight, False)


def _within_bounds(byte: Expr, sources: Sequence[Source]) -> Expr:
    """Guards each load, since a stage of words also has points that the product never reads."""
    shapes = {each.name: each.shape for each in sources}

    def guarded(node: Expr) -> Expr:
        if node.op != "load":
            return node
        pairs = zip(node.args, shapes[node.value], strict=True)
        forms = [(arg.value, extent) for arg, extent in pairs if arg.op == "index"]
        tests = [normal.test(e) for at, n in forms for e in (at, affine.below(at, n))]
        inside = reduce(lambda a, b: normal.fold(Expr("and", BOOL, (a, b))), tests, normal.TRUE)
        return zero_unless(inside, node)

    return rewrite(byte, guarded)


def _words(byte: Expr, summed: Var, word: Var, parts: int, sources: Sequence[Source]) -> Words:
    """Packs `parts` steps of the axis `summed` into each step of `word`.

    Each distinct index of the factor, such as `h + rh` in a convolution, becomes one axis of the
    stage. So the words take no more room than the bytes, unless the index also holds `summed`.
    """
    axes: dict[Affine, Var] = {}  # by their values in the product
    renamed: dict[Affine, Affine] = {}
    own = Var("word", word.extent)
    for form in _forms(byte):
        step = form.terms.get(summed, 0)
        rest = Affine({atom: k for atom, k in form.terms.items() if atom is not summed and atom.hi})
        renamed[form] = affine.of(summed) * step + form.const + rest.lo
        if scale := math.gcd(*rest.terms.values()):
            value = (rest - rest.lo) // scale
            if (mirrored := -value + value.hi) in axes:
                value, scale = mirrored, -scale
                renamed[form] += rest.hi - rest.lo
            axis = axes.setdefault(value, Var(f"ax{len(axes)}", value.hi + 1))
            renamed[form] += affine.of(axis) * scale
        if step:
            axes.setdefault(affine.of(word), own)
    axes.setdefault(affine.of(word), own)

    def convert(node: Expr) -> Expr:
        if node.op == "index":
            return normal.index(renamed[node.value])
        return normal.test(renamed[node.value]) if node.op == "test" else normal.fold(node)

    element = _within_bounds(rewrite(byte, convert), sources)

    def packed(first: Affine, count: int) -> Expr:
        real = [normal.substitute(element, {summed: first + n}) for n in range(count)]
        return Expr(WORD, "int32", (*real, *[const(0, byte.dtype)] * (parts - count)))

    whole, left = divmod(summed.extent, parts)
    is_whole = normal.test(affine.below(affine.of(own), whole))
    sides = packed(affine.value_of(own) * parts, parts), packed(affine.ZERO + whole * parts, left)
    term = normal.fold(Expr("select", "int32", (is_whole, *sides)))
    return Words(Definition(tuple(axes.values()), "int32", term), tuple(axes))


def _cheapest_words(
    old: Definition, found: ByteProduct, parts: int, sources: Sequence[Source]
) -> tuple[tuple[Var, ...], list[Words]]:
    """Chooses the reduction axis to pack. Returns the new reduction axes, and the two operands."""
    forms = [form for factor in found.factors for form in _forms(factor.byte)]
    tested = {axis for condition in found.conditions for axis in normal.vars_in(condition)}
    options = []
    for axis in old.reduce_axes[::-1]:
        if axis.hi and axis not in tested and all(e.stride(axis) is not None for e in forms):
            word = Var(axis.name, -(-axis.extent // parts))
            words = [_words(each.byte, axis, word, parts, sources) for each in found.factors]
            pairs = zip(words, found.factors, strict=True)
            made = sum(e.definition.iterations for e, f in pairs if not _is_constant(f, sources))
            cost = old.iterations // axis.extent * word.extent + WORD_COST * made
            options.append((cost, tuple(word if e is axis else e for e in old.reduce_axes), words))
    if not options:
        raise Illegal("it needs a reduction axis that no index divides and no condition tests")
    return min(options, key=lambda option: option[0])[1:]


@lru_cache(maxsize=512)
def _definitions(
    old: Definition, kind: DotKind, sources: tuple[Source, ...], names: tuple[str, ...]
) -> tuple[dict[str, Definition], Definition]:
    """Returns the new stages by name, and what becomes of the old one."""
    if old.where or not (found := byte_product(old)):
        raise Illegal("it is not a sum of products of 8-bit integers")
    factors, is_crossed = list(found.factors), False
    # The lowest byte of a sum is the same whether the bytes are taken as signed or not.
    if kind.parts == 4 and old.term.dtype not in BYTE_TYPES:
        factors, is_crossed = _signed_as(kind, factors, sources)
    p, q = (each.offset for each in factors)
    if found.conditions and p is not None and q is not None:
        raise Illegal("under a condition, one factor must have the signedness that the kind has")
    suited = found._replace(factors=(factors[0], factors[1]))
    summed, words = _cheapest_words(old, suited, kind.parts, sources)
    if any(len(each.indices) > 2 * MAX_RANK for each in words):
        raise Illegal(f"an operand would have over {2 * MAX_RANK} dimensions")
    added = {name: each.definition for name, each in zip(names, words, strict=False)}
    a, b = (
        Expr("load", "int32", tuple(map(normal.index, each.indices)), name)
        for name, each in zip(names, words, strict=False)
    )

    def total(name: str, left: Expr, right: Expr, axes: Sequence[Var] | None = None) -> Expr:
        """Adds a stage that sums dot products, by default over only the axes that they use."""
        term = Expr(kind.op, "int32", (right, left) if is_crossed else (left, right))
        for condition in found.conditions[::-1]:
            term = zero_unless(condition, term)
        axes = axes or [axis for axis in old.axes if axis in normal.vars_in(term)]
        added[name] = Definition(tuple(axes), "int32", term, "add", summed)
        return load_at(name, "int32", axes)

    ones, corrections = const(0x01010101 if kind.parts == 4 else 0x00010001, "int32"), []
    if p is not None:
        of_b = total(names[4], ones, b)
        count = cast(const(math.prod(old.reduce_shape), "int64"), "int32")
        corrections.append(p * (of_b if q is None else of_b + count * q))
    if q is not None:
        corrections.append(q * total(names[3], a, ones))
    result = sum(corrections, total(names[2], a, b, old.axes))
    if not corrections and old.dtype == "int32":
        return added, added.pop(names[2])
    return added, Definition(old.axes, old.dtype, cast(cast(result, old.term.dtype), old.dtype))


def to_dot(graph: Graph, stage: Stage, kind: str) -> tuple[Graph, tuple[str, str, str]]:
    action = f"turn {stage.name} into dot products"
    require_unscheduled(graph, stage, action)
    known, names = precomputed(graph), [unused_name(graph, f"{stage.name}.{e}") for e in PARTS]
    sources = [Source(e, graph.tensor_type(e)[0], e in known) for e in stage.definition.sources]
    try:
        added, own = _definitions(stage.definition, KINDS[kind], tuple(sources), tuple(names))
    except Illegal as error:
        raise Illegal(f"cannot {action}: {error.reason}", stage.name) from None
    product = names[2] if names[2] in added else stage.name
    return expanded(graph, stage, added, own, action), (names[0], names[1], product)


def widened_type(reader: Definition, tensor: str) -> str | None:
    """The wider type to which `reader` converts each element of `tensor`, if there is just one."""
    uses = {
        node.dtype if node.op == "cast" and BYTES[node.dtype] > BYTES[arg.dtype] else None
        for node in reader.nodes
        for arg in node.args
        if arg.op == "load" and arg.value == tensor
    }
    return uses.pop() if len(uses) == 1 else None


@lru_cache(maxsize=512)
def _widened(copy: Definition, reader: Definition, name: str) -> tuple[Definition, Definition]:
    dtype = widened_type(reader, name)
    assert dtype

    def direct(node: Expr) -> Expr:
        if node.op == "load" and node.value == name:
            return Expr("load", dtype, node.args, name)
        return cast(node.args[0], node.dtype) if node.op == "cast" else node

    wide = replace(copy, dtype=dtype, term=cast(copy.term, dtype))
    return wide, replace(reader, term=rewrite(reader.term, direct))


def widen(graph: Graph, tensor: str, reader: Stage) -> tuple[Graph, str]:
    if not widened_type(reader.definition, tensor):
        reason = f"{reader.name} must read it, and convert every element to the same wider type"
        raise Illegal(f"cannot widen {tensor!r}: {reason}", reader.name)
    graph, name = cache_read(graph, tensor, GLOBAL, [reader])
    pair = graph.stages[name], graph.stages[reader.name]
    new = _widened(pair[0].definition, pair[1].definition, name)
    changed = {e.name: e._replace(definition=d) for e, d in zip(pair, new, strict=True)}
    return graph.with_stages(graph.stages | changed), name
