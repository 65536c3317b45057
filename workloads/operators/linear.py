"""Matrix products and other tensor contractions."""

from __future__ import annotations

import re
from collections.abc import Sequence

from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.language.tensor import compute, placeholder, reduce_axis, reduce_sum
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, one_of
from metaschedule.workloads.operators.elementwise import ACTIVATIONS, CLIPS, Function, mapped
from metaschedule.workloads.operators.precision import as_float, float_type, multiply, wide
from metaschedule.workloads.operators.registry import checked_flag, operator, require_positive


@operator
def einsum(subscripts: str, *shapes: Sequence[int], dtype: str = "float32") -> Workload:
    """Defines a tensor contraction in the notation of `numpy.einsum`.

    Args:
        subscripts: The operands' and the result's indices, such as `"ij,jk->ik"`, with no `...`.
        *shapes: The shape of each operand.
        dtype: The element type of the operands and of the result.

    Returns:
        A workload whose inputs are named A, B and so on.

    Raises:
        InputError: If the subscripts are malformed, or do not agree with the shapes.
    """
    text = "".join(subscripts.split()) if isinstance(subscripts, str) else ""
    if not re.fullmatch(r"[a-zA-Z]*(,[a-zA-Z]*){0,15}(->[a-zA-Z]*)?", text) or not text:
        raise InputError(
            f"malformed subscripts {subscripts!r:.200}; expected the like of 'ij,jk->ik'"
        )
    left, arrow, result = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise InputError(f"{text} has {len(terms)} operands, but {len(shapes)} shapes are given")
    inputs = [placeholder(shape, dtype, chr(ord("A") + n)) for n, shape in enumerate(shapes)]
    extents: dict[str, int] = {}
    for term, tensor in zip(terms, inputs, strict=True):
        if len(term) != len(tensor.shape):
            raise InputError(f"the subscripts {term!r} do not fit the shape {tensor.shape}")
        for letter, extent in zip(term, tensor.shape, strict=True):
            if extents.setdefault(letter, extent) != extent:
                raise InputError(f"the extent of {letter} is both {extents[letter]} and {extent}")
    if not arrow:
        result = "".join(sorted(letter for letter in extents if left.count(letter) == 1))
    if len(set(result)) < len(result) or not set(result) <= set(extents):
        raise InputError(
            f"each letter of the result {result!r} must be an operand's, and used once"
        )
    summed = {x: reduce_axis(extent, x) for x, extent in extents.items() if x not in result}

    def body(*point: Expr) -> Expr:
        axes = dict(zip(result, point, strict=True)) | summed
        reads = [t[tuple(axes[x] for x in term)] for t, term in zip(inputs, terms, strict=True)]
        product = multiply(*reads, unrounded=len(reads) > 2)
        total = reduce_sum(product, list(summed.values())) if summed else product
        return total.astype(inputs[0].dtype)

    name = chr(ord("A") + max(len(inputs), 2))
    output = compute([extents[letter] for letter in result], body, name, list(result))
    described = ", ".join([repr(text), *(str(tensor.shape) for tensor in inputs)])
    typed = f", dtype={output.dtype}" * (output.dtype != "float32")
    return Workload(inputs, output, f"einsum({described}{typed})")


@operator
def matmul(
    m: int,
    n: int,
    k: int,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: str = "float32",
) -> Workload:
    """C[i, j] = sum of A[i, k] * B[k, j]."""
    require_positive(m=m, n=n, k=k)
    a, a_shape = ("ki", (k, m)) if checked_flag("transpose_a", transpose_a) else ("ik", (m, k))
    b, b_shape = ("jk", (n, k)) if checked_flag("transpose_b", transpose_b) else ("kj", (k, n))
    return einsum(f"{a},{b}->ij", a_shape, b_shape, dtype=dtype)


@operator
def batch_matmul(b: int, m: int, n: int, k: int, dtype: str = "float32") -> Workload:
    """C[b, i, j] = sum of A[b, i, k] * B[b, k, j]."""
    require_positive(b=b, m=m, n=n, k=k)
    return einsum("bik,bkj->bij", (b, m, k), (b, k, n), dtype=dtype)


@operator
def attention_scores(b: int, length: int, heads: int, d: int, dtype: str = "float32") -> Workload:
    """C[b, h, i, j] = sum of A[b, i, h, d] * B[b, j, h, d]."""
    require_positive(b=b, length=length, heads=heads, d=d)
    shape = (b, length, heads, d)
    return einsum("bihd,bjhd->bhij", shape, shape, dtype=dtype)


@operator
def dense(
    m: int,
    n: int,
    k: int,
    bias: bool = True,
    activation: str | bool | None = "relu",
    dtype: str = "float32",
) -> Workload:
    """activation(A @ B + bias), with A of shape (m, k) and B of shape (k, n).

    Only the result is rounded to float16. Integers give float32, unless the activation is relu,
    relu6 or none.
    """
    require_positive(m=m, n=n, k=k)
    kind = one_of(
        "activation",
        "none" if activation is None or activation is False else activation,
        ["none", *ACTIVATIONS],
    )
    a, b = inputs = [placeholder((m, k), dtype, "A"), placeholder((k, n), dtype, "B")]
    fractional, bias = kind not in ("none", *CLIPS), checked_flag("bias", bias)
    result_type, depth = float_type(a.dtype) if fractional else a.dtype, reduce_axis(k, "k")
    factor: Function = as_float if fractional else wide if bias else lambda x: x

    value = product = compute(
        (m, n), lambda i, j: reduce_sum(factor(a[i, depth]) * factor(b[depth, j]), depth), "C"
    )
    if bias:
        inputs.append(placeholder(n, dtype, "bias"))
        kept = result_type if kind == "none" else product.dtype
        value = compute((m, n), lambda i, j: (product[i, j] + inputs[2][j]).astype(kept), "biased")
    if kind != "none":
        value = mapped(kind, lambda x: ACTIVATIONS[kind](x).astype(result_type), value)
    return Workload(inputs, value)
