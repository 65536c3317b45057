"""One immutable expression node, and the operators that build it.

| op | args | value |
| --- | --- | --- |
| `const` | | the number |
| `axis` | | its `Axis` |
| `load` | indices | the tensor (in a schedule its name, and once lowered its buffer) |
| `reduce` | the term | (`"add"`, `"max"`, `"min"` or a `Reducer`, the axes) |
| `tuple` | the fields of a record | |
| `field` | a record | its position |
| `operand` | | only in a `Reducer`: its position |
| `select` | condition, then, else | |
| `cast`, and the ops in the tables below | operands | |
| `index`, `test` | | only in a schedule: an affine form, and whether one is at least 0 |
| `position` | a gather's index, to be checked and counted from the start | its `gathers.Site` |

Expressions are graphs that share nodes, so everything that visits one goes through `walk` or
`rewrite`, which see each node once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

import numpy as np

from metaschedule.codegen.language import dtypes
from metaschedule.codegen.language.dtypes import BOOL, FLOATS, INDEX, identity
from metaschedule.common.errors import InputError, LimitError

ARITHMETIC = ("add", "sub", "mul", "div", "floordiv", "mod", "max", "min", "pow")
COMPARISONS = ("lt", "le", "eq", "ne")
LOGIC = ("and", "or")
FUNCTIONS = ("exp", "log", "tanh", "erf", "sin", "cos", "log1p", "expm1")
TRANSCENDENTAL = (*FUNCTIONS, "pow")
UNARY = ("neg", "abs", "not", "sqrt", *FUNCTIONS)
MAX_MULTIPLIED_POWER = 64
POSITION = "position"
MAX_DEPTH = 200

Operand: TypeAlias = "Expr | int | float | np.number[Any]"


@dataclass(frozen=True, eq=False)
class Axis:
    """A variable that runs over `range(start, start + extent)`."""

    name: str
    extent: int
    start: int = 0
    reduces: bool = False


def _operator(op: str, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    def apply(self: Expr, other: Operand) -> Expr:
        return binary(op, other, self) if swap else binary(op, self, other)

    return apply


class Expr:
    """A value at one point of a computation, made from axes, numbers and tensors' elements.

    It supports Python's arithmetic and comparisons. Combine conditions with `&`, `|` and `~`.
    """

    __slots__ = ("args", "depth", "dtype", "op", "value")
    __array_ufunc__ = None  # so that `np.float32(2) * expr` reaches `__rmul__`

    def __init__(self, op: str, dtype: str, args: tuple[Expr, ...] = (), value: Any = None) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.value = value
        self.depth: int = 1 + max([arg.depth for arg in args]) if args else 0

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __rpow__ = _operator("pow", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return binary("eq", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return binary("ne", self, other)

    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return unary("neg", self)

    def __abs__(self) -> Expr:
        return unary("abs", self)

    def __invert__(self) -> Expr:
        return unary("not", self)

    def __pow__(self, power: Operand) -> Expr:
        """Expands a small positive integer power to a product. Any other power is C's `pow`."""
        if not isinstance(power, int | np.integer) or not 1 <= power <= MAX_MULTIPLIED_POWER:
            return binary("pow", self, power)
        result = self
        for _ in range(power - 1):
            result = result * self
        return result

    def __bool__(self) -> NoReturn:
        raise InputError(
            "an expression has no truth value: write `&`, `|` and `if_then_else` for `and`, `or` "
            "and `if`, `(a <= i) & (i < b)` for `a <= i < b`, and `maximum` for `max`"
        )

    def astype(self, dtype: Any) -> Expr:
        """Returns the value converted to `dtype`, which is a string or a NumPy type."""
        return cast(as_expr(self), dtypes.element_type(dtype))

    def __repr__(self) -> str:
        return f"<{self.dtype} expression: {self.op}>"


def const(value: float, dtype: str) -> Expr:
    try:
        with np.errstate(over="ignore"):
            return Expr("const", dtype, value=dtypes.numpy_type(dtype).type(value).item())
    except OverflowError:
        raise InputError(f"the constant {value} does not fit {dtypes.numpy_type(dtype)}") from None


def as_expr(operand: object, beside: str = INDEX) -> Expr:
    """Converts an operand to an expression. A number takes the type `beside`, if that suits it."""
    if isinstance(operand, Expr):
        if operand.depth >= MAX_DEPTH:
            raise LimitError(f"an expression is nested more than {MAX_DEPTH} deep")
        if "," in operand.dtype:
            raise InputError(f"expected one value, got a record of {operand.dtype}")
        return operand
    if isinstance(operand, bool | np.bool_):
        return const(bool(operand), BOOL)
    if isinstance(operand, int | np.integer):
        return const(int(operand), INDEX if beside == BOOL else beside)
    if isinstance(operand, float | np.floating):
        return const(float(operand), beside if beside in FLOATS else "float32")
    raise InputError(
        f"expected an expression or a number, got {operand!r}; a tensor is read as in A[i, j]"
    )


def cast(operand: Expr, dtype: str) -> Expr:
    if operand.dtype == dtype:
        return operand
    if "," in dtype:
        return joined(list(map(cast, parts(operand), dtypes.fields(dtype))))
    return Expr("cast", dtype, (operand,))


def parts(value: Expr) -> tuple[Expr, ...]:
    """Returns the fields of a record. Any other value counts as a record of one field."""
    if "," not in value.dtype:
        return (value,)
    if value.op == "tuple":
        return value.args
    if value.op == "select":
        sides = zip(*map(parts, value.args[1:]), strict=True)
        return tuple([Expr("select", a.dtype, (value.args[0], a, b)) for a, b in sides])
    return tuple(
        [Expr("field", each, (value,), n) for n, each in enumerate(dtypes.fields(value.dtype))]
    )


def joined(values: Sequence[Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    return Expr("tuple", ",".join([each.dtype for each in values]), tuple(values))


@dataclass(frozen=True, eq=False)
class Reducer:
    """A user's reducer, traced for the accumulator types of one reduction.

    The `operand` nodes of `combine` number the fields of the first value, then those of the second.
    """

    name: str
    identity: Expr
    combine: Expr

    def __call__(self, a: Expr, b: Expr) -> Expr:
        operands = parts(a) + parts(b)
        return rewrite(self.combine, lambda e: operands[e.value] if e.op == "operand" else e)

    def __str__(self) -> str:
        return self.name


def start_of(reducer: str | Reducer, dtype: str) -> Expr:
    if isinstance(reducer, Reducer):
        return reducer.identity
    return const(identity(reducer, dtype), dtype)


def merged(reducer: str | Reducer, a: Expr, b: Expr) -> Expr:
    return reducer(a, b) if isinstance(reducer, Reducer) else Expr(reducer, a.dtype, (a, b))


def _unified(a: object, b: object) -> tuple[Expr, Expr]:
    left = as_expr(a, b.dtype if isinstance(b, Expr) else INDEX)
    right = as_expr(b, left.dtype)
    dtype = dtypes.common_type(left.dtype, right.dtype)
    return cast(left, dtype), cast(right, dtype)


def binary(op: str, a: object, b: object) -> Expr:
    left, right = _unified(a, b)
    dtype = left.dtype
    if op in LOGIC:
        if dtype in FLOATS:
            raise InputError("& and | need conditions or integers; write (a < b) & (c < d)")
    elif op == "pow" and dtype not in FLOATS:
        raise InputError(
            f"** of two integers takes a constant exponent from 1 to {MAX_MULTIPLIED_POWER}; for "
            'any other power make one side a float, as in 2.0 ** n or n.astype("float64") ** m'
        )
    elif op == "div" and dtype not in FLOATS:
        dtype = "float32"
    elif dtype == BOOL:
        dtype = "int32"
    return Expr(op, BOOL if op in COMPARISONS else dtype, (cast(left, dtype), cast(right, dtype)))


def unary(op: str, a: object) -> Expr:
    operand = as_expr(a)
    dtype = operand.dtype
    if op == "not":
        if dtype != BOOL:
            raise InputError(f"~ needs a condition, got {dtype}")
    elif op in ("neg", "abs"):
        dtype = "int32" if dtype == BOOL else dtype
    elif dtype not in FLOATS:
        dtype = "float32"
    return Expr(op, dtype, (cast(operand, dtype),))


def if_then_else(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    """Chooses between two values. Only the chosen side is read, so it can guard an index.

    Args:
        condition: A comparison, or several joined by `&`, `|` and `~`.
        then: The value where `condition` holds.
        otherwise: The value elsewhere.

    Returns:
        An expression in the common type of the two values.

    Raises:
        InputError: If `condition` is not a comparison.
    """
    test = as_expr(condition)
    if test.dtype != BOOL:
        raise InputError(f"if_then_else needs a comparison as its condition, got {test.dtype}")
    left, right = _unified(then, otherwise)
    return Expr("select", left.dtype, (test, left, right))


def maximum(a: Operand, b: Operand) -> Expr:
    """Returns the larger of the values `a` and `b`, or NaN if either is NaN."""
    return binary("max", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """Returns the smaller of the values `a` and `b`, or NaN if either is NaN."""
    return binary("min", a, b)


def exp(x: Operand) -> Expr:
    """Returns e to the power `x`. An integer `x` is converted to float32."""
    return unary("exp", x)


def log(x: Operand) -> Expr:
    """Returns the natural logarithm of `x`: minus infinity at 0, and NaN for a negative `x`."""
    return unary("log", x)


def sqrt(x: Operand) -> Expr:
    """Returns the square root of `x`, or NaN for a negative `x`."""
    return unary("sqrt", x)


def tanh(x: Operand) -> Expr:
    """Returns the hyperbolic tangent of `x`."""
    return unary("tanh", x)


def erf(x: Operand) -> Expr:
    """Returns the Gauss error function of `x`."""
    return unary("erf", x)


def sin(x: Operand) -> Expr:
    """Returns the sine of the angle `x`, in radians. It is accurate for angles of any size."""
    return unary("sin", x)


def cos(x: Operand) -> Expr:
    """Returns the cosine of the angle `x`, in radians. It is accurate for angles of any size."""
    return unary("cos", x)


def log1p(x: Operand) -> Expr:
    """Returns log(1 + x), accurately even where `1 + x` would round `x` away."""
    return unary("log1p", x)


def expm1(x: Operand) -> Expr:
    """Returns exp(x) - 1, accurately even where `x` is so small that the subtraction cancels."""
    return unary("expm1", x)


def walk(root: Expr) -> Iterator[Expr]:
    """Yields every node once, each after its operands."""
    seen: set[int] = set()
    stack = [(root, False)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack.extend([(arg, False) for arg in node.args[::-1]])


def rewrite(
    root: Expr, change: Callable[[Expr], Expr], memo: dict[int, Expr] | None = None
) -> Expr:
    """Returns `root` with `change` applied to every node, after that node's operands.

    Calls with the same `change` may share a `memo`, for as long as their roots are alive.
    """
    done = {} if memo is None else memo

    def visit(node: Expr) -> Expr:
        result = done.get(id(node))
        if result is None:
            result = node
            if node.args:
                args = tuple([visit(arg) for arg in node.args])
                for new, old in zip(args, node.args, strict=True):
                    if new is not old:
                        result = Expr(node.op, node.dtype, args, node.value)
                        break
            result = done[id(node)] = change(result)
        return result

    return visit(root)


def node_count(root: Expr) -> int:
    return sum(1 for _ in walk(root))


def axes_in(root: Expr) -> list[Axis]:
    return list(dict.fromkeys(node.value for node in walk(root) if node.op == "axis"))


@lru_cache(maxsize=64)
def in_float64(root: Expr) -> Expr:
    """Returns the same computation with every float32 node changed to float64."""
    return rewrite(
        root, lambda e: Expr(e.op, e.dtype.replace("float32", "float64"), e.args, e.value)
    )
