"""What NVPTX lacks, or has only roughly: functions of float64, `fmod`, and shuffles of any type.

There is no libdevice, and LLVM ends the process on an intrinsic that it cannot select. The series
are Taylor's, except for the tail of `erf`. Each function is within 3 units in the last place.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

import numpy as np

from metaschedule.codegen.ir.arithmetic import Arithmetic, Value, literal
from metaschedule.codegen.language.dtypes import BYTES, FLOATS
from metaschedule.codegen.language.expr import Expr, if_then_else
from metaschedule.codegen.lowering import elementary
from metaschedule.codegen.lowering.floats import F64, at_most, fma, polynomial, with_sign
from metaschedule.codegen.lowering.powers import exp64, log64


@cache
def _tanh_series() -> list[float]:
    """Of x³, x⁵ and so on, from tanh' = 1 - tanh²."""
    terms = [Fraction(1)]
    for n in range(1, 22):
        terms.append(
            -sum((terms[k] * terms[n - 1 - k] for k in range(n)), Fraction()) / (2 * n + 1)
        )
    return [float(each) for each in terms[1:]]


def _tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = fma(polynomial(_tanh_series(), square) * square, size, size)
    return with_sign(if_then_else(size < 0.625, near, 1.0 - 2.0 / (exp64(size + size) + 1.0)), x)


@cache
def _erfc_series() -> list[float]:
    """erfc(x) e^(x²) from 1 to 6, in t = (x - 2.5) / (x + 2.5), by least squares."""
    t = 0.43 * np.cos(np.linspace(0, math.pi, 4000))
    scaled = [math.erfc(x) * math.exp(x * x) for x in (2.5 * (1 + t) / (1 - t)).tolist()]
    fit = np.polynomial.Chebyshev.fit(t, scaled, 15)
    fit += np.polynomial.Chebyshev.fit(t, scaled - fit(t), 15)
    return [float(each) for each in fit.convert(kind=np.polynomial.Polynomial).coef]


def _erf(x: Expr) -> Expr:
    size, scale = abs(x), 2 / math.sqrt(math.pi)
    series = [scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(19)]
    near = fma(polynomial([scale - 1, *series[1:]], x * x), size, size)
    y = at_most(size, 6.0)
    far = fma(-exp64(-(y * y)), polynomial(_erfc_series(), (y - 2.5) / (y + 2.5)), 1.0)
    return with_sign(if_then_else(size < 1.0, near, far), x)


_DOUBLES = elementary.EXPANSIONS | {"exp": exp64, "log": log64, "tanh": _tanh, "erf": _erf}


@cache
def expansion(op: str, dtype: str) -> elementary.Expansion | None:
    if op in _DOUBLES and dtype == F64:
        operands = elementary.operands_of(op, F64)
        return elementary.Expansion(operands, _DOUBLES[op](*operands))
    return elementary.expansion(op, dtype)


class CudaArithmetic(Arithmetic):
    def remainder(self, x: Value, y: Value) -> Value:
        """Long division in binary, which is exact. NVPTX's `frem` rounds the quotient."""
        f, apply, dtype = self.f, self.apply, x.dtype
        size, unit = apply("abs", x), apply("abs", y)
        finite = apply("lt", size, literal(math.inf, dtype))
        defined = apply("and", finite, apply("lt", literal(0, dtype), unit))
        work = apply("and", defined, apply("le", unit, size))
        entry, (up, down, done) = f.block, (f.fresh(name) for name in ("up", "down", "done"))
        step, part, rest, result = (Value(f.fresh(), dtype) for _ in range(4))
        f.line(f"br {work}, label %{up}, label %{done}")
        with f.branch():
            phis, doubled = f.label(up), apply("add", step, step)
            phis.append(
                f"{step.text} = phi {x.type} [{unit.text}, %{entry}], [{doubled.text}, %{up}]"
            )
            f.line(f"br {apply('le', doubled, size)}, label %{up}, label %{down}")
            phis, halved = f.label(down), apply("mul", part, literal(0.5, dtype))
            less = apply("select", apply("le", part, rest), apply("sub", rest, part), rest)
            for value, first, following in ((part, step, halved), (rest, size, less)):
                sources = f"[{first.text}, %{up}], [{following.text}, %{down}]"
                phis.append(f"{value.text} = phi {x.type} {sources}")
            f.line(f"br {apply('lt', unit, part)}, label %{down}, label %{done}")
        f.label(done)
        f.line(f"{result.text} = phi {x.type} [{size.text}, %{entry}], [{less.text}, %{down}]")
        signed = self.intrinsic("copysign", result, x)
        return apply("select", defined, signed, literal(math.nan, dtype))

    def from_lane(self, x: Value, mode: str, by: int, members: str) -> Value:
        """`x` as another lane has it. `members` is the mask of the warp's lanes."""
        if x.dtype in FLOATS:
            return self.apply("bits", self.from_lane(self.apply("bits", x), mode, by, members))
        if BYTES[x.dtype] == 8:
            bits = literal(32, x.dtype)
            low, high = (
                self.from_lane(self.cast(half, "int32"), mode, by, members)
                for half in (x, self.apply("shr", x, bits))
            )
            joined = self.apply("shl", self.cast(high, x.dtype), bits)
            return self.apply("or", joined, self.convert("zext", low, x.dtype))
        args = ("i32", members), self.cast(x, "int32").typed, ("i32", str(by)), ("i32", "31")
        text = self.f.call("i32", f"llvm.nvvm.shfl.sync.{mode}.i32", *args, version=self.f.fresh())
        return self.cast(Value(text, "int32"), x.dtype)
