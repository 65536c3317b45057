"""What NVPTX lacks, or has only roughly: `fmod`, and shuffles of any type."""

from __future__ import annotations

import math

from metaschedule.codegen.ir.arithmetic import Arithmetic, Value, literal
from metaschedule.codegen.ir.function import phi
from metaschedule.codegen.language.dtypes import BYTES, FLOATS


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
            phis.append(phi(step.text, x.type, (unit.text, entry), (doubled.text, up)))
            f.line(f"br {apply('le', doubled, size)}, label %{up}, label %{down}")
            phis, halved = f.label(down), apply("mul", part, literal(0.5, dtype))
            less = apply("select", apply("le", part, rest), apply("sub", rest, part), rest)
            for value, first, following in ((part, step, halved), (rest, size, less)):
                phis.append(phi(value.text, x.type, (first.text, up), (following.text, down)))
            f.line(f"br {apply('lt', unit, part)}, label %{down}, label %{done}")
        f.label(done)
        f.line(phi(result.text, x.type, (size.text, entry), (less.text, down)))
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
