"""Operators that work on each element alone."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from metaschedule.codegen.language.dtypes import BOOL, FLOATS
from metaschedule.codegen.language.expr import (
    Expr,
    as_expr,
    erf,
    exp,
    if_then_else,
    log,
    maximum,
    minimum,
    sqrt,
    tanh,
)
from metaschedule.envs.importing.graph import Node, Unsupported
from metaschedule.envs.importing.operators.registry import Kind, register
from metaschedule.envs.importing.views import View, mapped, truth, wide

WHOLE = 2.0**52  # every float from here on is an integer


def _divide(a: Expr, b: Expr) -> Expr:
    """Integers round towards zero."""
    if a.dtype in FLOATS:
        return a / b
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def _floor(x: Expr) -> Expr:
    near = x.astype("int64").astype(x.dtype)
    return if_then_else(abs(x) < WHOLE, if_then_else(near > x, near - 1, near), x)


def _sign(x: Expr) -> Expr:
    return if_then_else((x > 0) | (x < 0), (x > 0) - (x < 0), x)  # 0 and NaN stay


def _log_1p(x: Expr) -> Expr:
    """Accurate where `1 + x` rounds."""
    total = 1 + x
    return if_then_else(total == 1, x, log(total) * x / (total - 1))


def _gelu(node: Node, x: Expr) -> Expr:
    if node.get("approximate", "none") == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _ramp(x: Expr, slope: float, offset: float) -> Expr:
    return minimum(maximum(x * slope + offset, 0), 1)


def _is_inf(node: Node, x: Expr) -> Expr:
    signs = [s for s, name in ((1, "positive"), (-1, "negative")) if node.get(f"detect_{name}", 1)]
    return functools.reduce(operator.or_, [x == sign * math.inf for sign in signs] or [x < x])


def _mod(node: Node, a: Expr, b: Expr) -> Expr:
    if a.dtype in FLOATS:
        raise Unsupported("it is a remainder of floats")
    return a - _divide(a, b) * b if node.get("fmod") else a % b


def _cast(node: Node, x: Expr) -> Expr:
    return truth(x) if BOOL in (node.sources[0].dtype, node.output.dtype) else x


def _power(node: Node, x: Expr) -> Expr:
    powers = np.unique(node.get("exponent", position=1)).tolist()
    if len(powers) != 1 or node.sources[1].size > 1:
        raise Unsupported("its exponent is not one number")
    power = abs(powers[0])
    if x.dtype not in FLOATS and (powers[0] < 0 or power % 1):
        raise Unsupported("it takes a root or a reciprocal of an integer")
    if power % 1 > 0:
        result = sqrt(x) if power == 0.5 else exp(power * log(x))
    elif power <= 64:
        result = x ** int(power) if power else as_expr(1, x.dtype)
    else:
        raise Unsupported("its exponent is over 64")
    return 1 / result if powers[0] < 0 else result


def _any_number(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *each: functools.reduce(combine, each)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide,
    "Neg": operator.neg, "Abs": abs, "Sqrt": sqrt, "Exp": exp, "Log": log, "Tanh": tanh, "Erf": erf,
    "Min": _any_number(minimum), "Max": _any_number(maximum), "Sum": _any_number(operator.add),
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt,
    "GreaterOrEqual": operator.ge, "Floor": _floor, "Sign": _sign,
    "Ceil": lambda x: -_floor(-x),
    "Mean": lambda *each: functools.reduce(operator.add, each) / len(each),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: maximum(x, 0),
    "PRelu": lambda x, slope: if_then_else(x < 0, x * slope, x),
    "Sigmoid": lambda x: 1 / (1 + exp(-x)),
    "HardSwish": lambda x: x * _ramp(x, 1 / 6, 0.5),
    "Softplus": lambda x: maximum(x, 0) + _log_1p(exp(-abs(x))),
    "And": lambda a, b: truth(a) & truth(b),
    "Or": lambda a, b: truth(a) | truth(b),
    "Xor": lambda a, b: truth(a) != truth(b),
    "Not": lambda x: ~truth(x),
    "IsNaN": lambda x: x != x,
    "Where": lambda condition, a, b: if_then_else(truth(condition), a, b),
}  # fmt: skip
_WITH_SETTINGS: dict[str, tuple[int, Callable[..., Expr]]] = {
    "Gelu": (1, _gelu), "IsInf": (1, _is_inf), "Mod": (2, _mod), "Pow": (1, _power),
    "Cast": (1, _cast),
    "LeakyRelu": (1, lambda node, x: if_then_else(x < 0, x * node.get("alpha", 0.01), x)),
    "Elu": (1, lambda node, x: if_then_else(x < 0, (exp(x) - 1) * node.get("alpha", 1.0), x)),
    "HardSigmoid": (1, lambda node, x: _ramp(x, node.get("alpha", 0.2), node.get("beta", 0.5))),
}  # fmt: skip


def _each(node: Node, *operands: View) -> View:
    function = _FUNCTIONS.get(node.op) or functools.partial(_WITH_SETTINGS[node.op][1], node)
    dtype = node.output.dtype.replace(BOOL, "uint8")
    return mapped(
        node.op.lower(), lambda *each: function(*map(wide, each)).astype(dtype), *operands
    )


register(", ".join(_FUNCTIONS), Kind.ELEMENTWISE, None)(_each)
for _name, (_operands, _) in _WITH_SETTINGS.items():
    register(_name, Kind.ELEMENTWISE, _operands)(_each)


@register("Clip", Kind.ELEMENTWISE, 3)
def _clip(node: Node, x: View, low: View | None = None, high: View | None = None) -> View:
    for name, bound, limit in (("min", low, maximum), ("max", high, minimum)):
        if bound:
            x = mapped("clip", limit, x, bound.reshaped(()))
        elif (value := node.get(name)) is not None:
            x = mapped("clip", functools.partial(limit, b=value), x)
    return x


@register("BatchNormalization", Kind.ELEMENTWISE, 5)
def _batch_norm(node: Node, x: View, scale: View, bias: View, mean: View, variance: View) -> View:
    if node.get("training_mode") or not node.get("spatial", 1) or any(node.outputs[1:]):
        raise Unsupported("it is set up for training")
    epsilon, dtype = node.get("epsilon", 1e-5), node.output.dtype
    gain = mapped("gain", lambda s, v: s / sqrt(wide(v) + epsilon), scale, variance)
    channels = [each.per_channel(len(x.shape)) for each in (mean, gain, bias)]
    return mapped("normal", lambda x, m, g, b: ((wide(x) - m) * g + b).astype(dtype), x, *channels)
