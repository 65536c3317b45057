"""The operations for which a CPU has instructions that LLVM does not find by itself."""

from __future__ import annotations

from metaschedule.codegen.ir.arithmetic import Arithmetic, Value, type_of
from metaschedule.codegen.ir.function import Function
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.words import KINDS, DotKind
from metaschedule.codegen.target import CpuTarget

LEAST_LANES = 4  # of int32, in the shortest vector
_ARM_DOTS = {"dot_s8s8": "sdot", "dot_u8u8": "udot", "dot_u8s8": "usdot"}
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


class CpuArithmetic(Arithmetic):
    def __init__(self, function: Function, target: CpuTarget) -> None:
        super().__init__(function, native_maximum=target.arch == "aarch64")
        self.target = target

    def words(self, parts: Value, count: int) -> Value:
        """Views each `count` neighbouring lanes of bytes as one word."""
        kind, text = parts.typed
        if count == 2:
            kind, extension = f"<{parts.lanes} x i16>", "sext" if parts.dtype == "int8" else "zext"
            text = self.f.value(f"{extension} {parts} to {kind}")
        lanes = parts.lanes // count
        text = self.f.value(f"bitcast {kind} {text} to {type_of('int32', lanes)}")
        return Value(text, "int32", lanes)

    def ldexp(self, x: Value, n: Value) -> Value | None:
        """Returns `x` * 2^n for a whole float `n`, or None unless one AVX-512 instruction does."""
        bits = 8 * BYTES[x.dtype] * x.lanes
        if "avx512vl" not in self.target.features or bits not in (128, 256, 512):
            return None
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == 'float32' else 'pd'}.{bits}"
        every_lane, rounding = (f"i{max(x.lanes, 8)}", "-1"), [("i32", "4")] * (bits == 512)
        text = self.f.call(x.type, name, x.typed, n.typed, x.typed, every_lane, *rounding)
        return x._replace(text=text)

    def _opaque(self, x: Value) -> Value:
        """Hides how an x86 vector was made, behind an empty piece of assembly.

        LLVM would regroup a run of integer additions, and spill a register tile's accumulators.
        """
        return x._replace(text=self.f.value(f'call {x.type} asm "", "=v,0"({x})'))

    def dot(self, kind: DotKind, a: Value, b: Value, total: Value) -> Value:
        """Uses the target's instruction if it has one, on as many lanes at a time as that takes."""
        if kind not in [KINDS[name] for name in self.target.dot_kinds]:
            return super().dot(kind, a, b, total)
        features, lanes, args = self.target.features, a.lanes, (a, b, total)
        most = 16 if "avx512bw" in features else 8 if "avx2" in features else LEAST_LANES
        if lanes > min(most, self.target.lanes("int32")):
            halves = range(lanes // 2), range(lanes // 2, lanes)
            low, high = (self.dot(kind, *(self.shuffle(e, half) for e in args)) for half in halves)
            return self.shuffle(low, range(lanes), high)
        if lanes < LEAST_LANES:
            picks = [n % lanes for n in range(LEAST_LANES)]
            long = [
                self.shuffle(e, picks) if lanes > 1 else self.widen(e, len(picks)) for e in args
            ]
            return self.shuffle(self.dot(kind, *long), range(lanes))
        element = f"<{lanes * kind.parts} x i{32 // kind.parts}>"
        factors = [(element, self.f.value(f"bitcast {each} to {element}")) for each in (a, b)]
        if kind.parts == 2:
            pairs = self.f.call(total.type, f"llvm.x86.{_PMADDWD[lanes]}", *factors)
            return self._opaque(self.apply("add", total, total._replace(text=pairs)))
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"  # also AVX-VNNI's
        if self.target.arch == "aarch64":
            name = f"llvm.aarch64.neon.{_ARM_DOTS[kind.op]}.v4i32.v16i8"
        return total._replace(text=self.f.call(total.type, name, total.typed, *factors))
