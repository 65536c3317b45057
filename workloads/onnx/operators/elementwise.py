"""Operators that work on each element alone."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from metaschedule.codegen.language import expr
from metaschedule.codegen.language.dtypes import BOOL, FLOATS
from metaschedule.codegen.language.expr import Expr, exp, if_then_else, maximum, minimum, sqrt, tanh
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators import functions
from metaschedule.workloads.onnx.operators.registry import CONSTANT_POWER, Kind, register
from metaschedule.workloads.onnx.views import View, mapped, truth
from metaschedule.workloads.operators.elementwise import ACTIVATIONS
from metaschedule.workloads.operators.precision import wide


def _gelu(node: Node, x: Expr) -> Expr:
    if node.get("approximate", "none") == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return ACTIVATIONS["gelu"](x)


def _ramp(x: Expr, slope: float, offset: float) -> Expr:
    return minimum(maximum(x * slope + offset, 0), 1)


def _is_inf(node: Node, x: Expr) -> Expr:
    signs = [s for s, name in ((1, "positive"), (-1, "negative")) if node.get(f"detect_{name}", 1)]
    return functools.reduce(operator.or_, [x == sign * math.inf for sign in signs] or [x < x])


def _exponential_unit(x: Expr, alpha: float, width: float = 1.0) -> Expr:
    return if_then_else(x < 0, expr.expm1(x if width == 1 else x / width) * alpha, x)


def _selu(node: Node, x: Expr) -> Expr:
    alpha, gamma = node.get("alpha", 1.6732631921768188), node.get("gamma", 1.0507010221481323)
    return _exponential_unit(x, alpha) * float(gamma)


def _shrink(node: Node, x: Expr) -> Expr:
    limit, bias = node.get("lambd", 0.5), node.get("bias", 0.0)
    real = x if x.dtype in FLOATS else x.astype("float64")
    return if_then_else(real < -limit, real + bias, if_then_else(real > limit, real - bias, 0))


def _cast(node: Node, x: Expr) -> Expr:
    return truth(x) if BOOL in (node.sources[0].dtype, node.output.dtype) else x


def _any_number(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *each: functools.reduce(combine, each)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": functions.divide,
    "Neg": operator.neg, "Abs": abs, "Sqrt": sqrt, "Exp": exp, "Log": expr.log, "Tanh": tanh,
    "Min": _any_number(minimum), "Max": _any_number(maximum), "Sum": _any_number(operator.add),
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt,
    "GreaterOrEqual": operator.ge, "Floor": functions.floor, "Sign": functions.sign,
    "Round": functions.round_to_even, "Pow": functions.power, "Erf": expr.erf,
    "Log1p": expr.log1p, "Expm1": expr.expm1, "Sin": expr.sin, "Cos": expr.cos,
    "Asin": functions.asin, "Acos": functions.acos, "Atan": functions.atan,
    "Sinh": functions.sinh, "Cosh": functions.cosh, "Asinh": functions.asinh,
    "Acosh": functions.acosh, "Atanh": functions.atanh, "Softplus": functions.softplus,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_,
    "BitwiseXor": lambda a, b: (a | b) - (a & b),
    "BitwiseNot": lambda x: -x - 1,
    "Tan": lambda x: expr.sin(x) / expr.cos(x),
    "Ceil": lambda x: -functions.floor(-x),
    "Mean": lambda *each: functools.reduce(operator.add, each) / len(each),
    "Reciprocal": lambda x: 1 / x,
    "Relu": ACTIVATIONS["relu"],
    "PRelu": lambda x, slope: if_then_else(x < 0, x * slope, x),
    "Sigmoid": ACTIVATIONS["sigmoid"],
    "HardSwish": lambda x: x * _ramp(x, 1 / 6, 0.5),
    "Mish": lambda x: x * tanh(functions.softplus(x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "And": lambda a, b: truth(a) & truth(b),
    "Or": lambda a, b: truth(a) | truth(b),
    "Xor": lambda a, b: truth(a) != truth(b),
    "Not": lambda x: ~truth(x),
    "IsNaN": lambda x: x != x,
    "Where": lambda condition, a, b: if_then_else(truth(condition), a, b),
}  # fmt: skip
_WITH_SETTINGS: dict[str, tuple[int, Callable[..., Expr]]] = {
    "Gelu": (1, _gelu), "IsInf": (1, _is_inf), "Cast": (1, _cast), "Selu": (1, _selu),
    "Shrink": (1, _shrink),
    "Mod": (2, lambda node, a, b: functions.fmod(a, b) if node.get("fmod") else a % b),
    "ThresholdedRelu": (1, lambda node, x: if_then_else(x > node.get("alpha", 1.0), x, 0)),
    "LeakyRelu": (1, lambda node, x: if_then_else(x < 0, x * node.get("alpha", 0.01), x)),
    "Elu": (1, lambda node, x: _exponential_unit(x, node.get("alpha", 1.0))),
    "Celu": (1, lambda node, x: _exponential_unit(x, *[node.get("alpha", 1.0)] * 2)),
    "HardSigmoid": (1, lambda node, x: _ramp(x, node.get("alpha", 0.2), node.get("beta", 0.5))),
}  # fmt: skip


def _each(node: Node, *operands: View) -> View:
    function = _FUNCTIONS.get(node.op) or functools.partial(_WITH_SETTINGS[node.op][1], node)
    dtype = node.output.element_type
    return mapped(
        node.op.lower(), lambda *each: function(*map(wide, each)).astype(dtype), *operands
    )


register(", ".join(_FUNCTIONS), Kind.ELEMENTWISE, None)(_each)
for _name, (_operands, _) in _WITH_SETTINGS.items():
    register(_name, Kind.ELEMENTWISE, _operands)(_each)


@register(CONSTANT_POWER, Kind.ELEMENTWISE)
def _power(node: Node, x: View) -> View:
    exponent = np.ravel(node.get("exponent", position=1))[0].item()
    result = mapped("pow", lambda e: functions.constant_power(wide(e), exponent), x)
    return result.astype(node.output.dtype).reshaped(node.output.shape)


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
