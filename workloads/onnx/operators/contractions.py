"""Matrix products and other tensor contractions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence

from metaschedule.codegen import affine
from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.codegen.language.expr import Expr
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators.quantization import centered
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import Point, View, mapped, reduced
from metaschedule.workloads.operators.precision import wide

Labels = Sequence[Hashable]


def _contracted(
    operands: Sequence[View],
    labels: Sequence[Labels],
    result: Labels,
    factor: Callable[[Expr], Expr] = lambda x: x,
) -> View:
    """As `numpy.einsum`, with a label for each dimension. An extent of 1 is broadcast.

    `factor` casts each element to the type in which the products are summed.
    """
    dims = [
        list(zip(own, x.shared().shape, strict=True))
        for x, own in zip(operands, labels, strict=True)
    ]
    extents: dict[Hashable, int] = {}
    for label, extent in (each for own in dims for each in own):
        if extent != 1 and extents.get(label, 1) not in (1, extent):
            raise Unsupported("the shapes of its operands do not agree")
        extents[label] = max(extent, extents.get(label, 1))
    summed = [label for label in extents if label not in result]

    def term(at: Point, inner: Point) -> Expr:
        index = dict(zip([*result, *summed], [*at, *inner], strict=True))
        points = ([index[label] if n > 1 else affine.ZERO for label, n in own] for own in dims)
        return functools.reduce(operator.mul, map(factor, map(View.__getitem__, operands, points)))

    return reduced("product", [extents[e] for e in result], [extents[e] for e in summed], term)


@register("MatMul", Kind.CONTRACTION, 2)
def _matmul(node: Node, a: View, b: View) -> View:
    left: Labels = [*range(-len(a.shape), -2), "i", "k"][-len(a.shape) :]
    right: Labels = [*range(-len(b.shape), -2), "k", "j"] if len(b.shape) > 1 else ["k"]
    batch = range(-max(len(a.shape), len(b.shape)), -2)
    return _contracted([a, b], [left, right], [*batch, *(e for e in "ij" if e in (*left, *right))])


@register("MatMulInteger", Kind.CONTRACTION, 4)
def _matmul_integer(
    node: Node, a: View, b: View, a_zero: View | None = None, b_zero: View | None = None
) -> View:
    """A vector of zero points has one for each row of `a`, or for each column of `b`."""
    if a_zero and len(a_zero.shape) == 1:
        a_zero = a_zero.reshaped([*a_zero.shape, 1])
    return _matmul(node, centered(node, 0, a, a_zero), centered(node, 1, b, b_zero))


@register("Gemm", Kind.CONTRACTION, 3)
def _gemm(node: Node, a: View, b: View, c: View | None = None) -> View:
    """From opset 29, `a` may be a vector or a batch of matrices."""
    dtype, alpha, beta = node.output.dtype, node.get("alpha", 1.0), node.get("beta", 1.0)
    c = c if beta else None
    # Integers stay exact under whole factors. Under others, the sum must not wrap before scaling.
    exact = dtype not in FLOATS and alpha % 1 == 0 and (c is None or beta % 1 == 0)

    def times(factor: float, x: Expr) -> Expr:
        if exact:
            return x if factor == 1 else x.astype("int64") * int(factor)
        real = wide(x) if dtype in FLOATS else x.astype("float64")
        return real if factor == 1 else real * factor

    def finished(*terms: Expr) -> Expr:
        return functools.reduce(operator.add, map(times, (alpha, beta), terms)).astype(dtype)

    batch, rows = list(range(len(a.shape) - 2)), "i" * (len(a.shape) > 1)
    left = [*batch, *(f"k{rows}" if node.get("transA") else f"{rows}k")]
    labels: list[Labels] = [left, "jk" if node.get("transB") else "kj"]
    if alpha == 1 and c is None:
        return _contracted([a, b], labels, [*batch, *rows, "j"])
    factor = wide if exact or dtype in FLOATS else lambda x: x.astype("int64")
    product = _contracted([a, b], labels, [*batch, *rows, "j"], factor)
    return mapped("biased", finished, product, *[c] if c else [])


@register("Einsum", Kind.CONTRACTION, None)
def _einsum(node: Node, *operands: View) -> View:
    def labels(term: str, rank: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    if len(operands) > 2:
        raise Unsupported("it has more than two operands")
    left, arrow, result = "".join(node.get("equation").split()).partition("->")
    if not arrow:
        result = "..." + "".join(sorted(e for e in left if e.isalpha() and left.count(e) == 1))
    terms = [labels(e, len(x.shape)) for e, x in zip(left.split(","), operands, strict=True)]
    return _contracted(operands, terms, labels(result, len(node.output.shape)))
