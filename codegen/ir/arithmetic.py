"""The language's operations as LLVM instructions, on scalars and vectors, with NumPy's meaning."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from metaschedule.codegen.ir.function import Function
from metaschedule.codegen.language.dtypes import BOOL, BYTES, FLOATS, INDEX, SAME_BITS
from metaschedule.codegen.language.gathers import LARGEST_REPORTED, SITE_BITS, Site
from metaschedule.codegen.language.words import DOTS, WORD, DotKind

ELEMENTS = {
    "float16": "half", "float32": "float", "float64": "double", "int8": "i8", "uint8": "i8",
    "int32": "i32", "int64": "i64", INDEX: "i64", BOOL: "i1",
}  # fmt: skip
_SUFFIXES = ELEMENTS | {"float16": "f16", "float32": "f32", "float64": "f64"}
_FLOAT_OPS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
_INTEGER_OPS = {
    "add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "shl": "shl", "shr": "ashr",
    "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne",
}  # fmt: skip
_UNSIGNED_OPS = _INTEGER_OPS | {"lt": "icmp ult", "le": "icmp ule"}


class Value(NamedTuple):
    """An LLVM value. `lanes` is 1 for a scalar, and for a value that is the same in every lane."""

    text: str
    dtype: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def typed(self) -> tuple[str, str]:
        return self.type, self.text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def type_of(dtype: str, lanes: int) -> str:
    return ELEMENTS[dtype] if lanes == 1 else f"<{lanes} x {ELEMENTS[dtype]}>"


def suffix_of(dtype: str, lanes: int) -> str:
    """Returns a type as the name of an LLVM intrinsic spells it, such as `v8f32`."""
    return _SUFFIXES[dtype] if lanes == 1 else f"v{lanes}{_SUFFIXES[dtype]}"


def literal(number: float, dtype: str) -> Value:
    if dtype == BOOL:
        return Value("true" if number else "false", BOOL)
    if dtype in FLOATS:
        return Value("0x" + struct.pack(">d", number).hex(), dtype)
    return Value(str(number - 256 if dtype == "uint8" and number > 127 else number), dtype)


def vector_literal(numbers: Sequence[float], dtype: str) -> Value:
    return Value(f"<{', '.join(str(literal(n, dtype)) for n in numbers)}>", dtype, len(numbers))


class Arithmetic:
    def __init__(self, function: Function, native_maximum: bool) -> None:
        self.f = function
        self.native_maximum = native_maximum  # whether one instruction propagates NaN

    def widen(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if not x.text.startswith("%"):
            return Value(f"splat ({x})", x.dtype, lanes)
        vector = type_of(x.dtype, lanes)
        first = self.f.value(f"insertelement {vector} poison, {x}, i32 0")
        spread = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return Value(self.f.value(spread), x.dtype, lanes)

    def shuffle(self, x: Value, picks: Sequence[int], y: Value | None = None) -> Value:
        """Picks lanes from the concatenation of `x` and `y`. `y` defaults to zeros."""
        if len(picks) == 1:
            return Value(self.f.value(f"extractelement {x}, i32 {picks[0]}"), x.dtype)
        second = y or f"{x.type} zeroinitializer"
        text = self.f.value(f"shufflevector {x}, {second}, {vector_literal(picks, 'int32')}")
        return Value(text, x.dtype, len(picks))

    def pack(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector that starts with `scalars`, and is 0 after them."""
        vector = Value("zeroinitializer", scalars[0].dtype, lanes)
        for lane, scalar in enumerate(scalars):
            text = self.f.value(f"insertelement {vector}, {scalar}, i32 {lane}")
            vector = vector._replace(text=text)
        return vector

    def operation(self, op: str, dtype: str, args: Sequence[Value]) -> Value:
        """Computes a node of type `dtype`. `and` and `or` emit nothing if one side is known."""
        for known, other in (args, args[::-1]) if op in ("and", "or") else ():
            if known.text in ("true", "false"):
                return other if (known.text == "true") == (op == "and") else known
        return self.cast(args[0], dtype) if op == "cast" else self.apply(op, *args)

    def apply(self, op: str, *operands: Value) -> Value:
        lanes = max([each.lanes for each in operands])
        if op == "select":
            test, a, b = operands[0], self.widen(operands[1], lanes), self.widen(operands[2], lanes)
            return Value(self.f.value(f"select {test}, {a}, {b}"), a.dtype, lanes)
        args = [self.widen(each, lanes) for each in operands]
        dtype = args[0].dtype
        if op == WORD:
            return self._word(args)
        if op in DOTS:
            a, b, total, *_ = *args, self.widen(literal(0, dtype), lanes)
            return self.dot(DOTS[op], a, b, total)
        if dtype == "float16" and op not in ("lt", "le", "eq", "ne"):
            return self.cast(self.apply(op, *(self.cast(a, "float32") for a in args)), dtype)
        integer_ops = _UNSIGNED_OPS if dtype == "uint8" else _INTEGER_OPS
        table = _FLOAT_OPS if dtype in FLOATS else integer_ops
        if op == "bits":
            return self.convert("bitcast", args[0], SAME_BITS[dtype])
        if op in table:
            text = self.f.value(f"{table[op]} {args[0]}, {args[1].text}")
            return Value(text, BOOL if "cmp" in table[op] else dtype, lanes)
        return self._float(op, *args) if dtype in FLOATS else self._integer(op, *args)

    def _word(self, parts: Sequence[Value]) -> Value:
        bits, word = 32 // len(parts), literal(0, "int32")
        for n, part in enumerate(parts):
            field = self.apply("and", self.cast(part, "int32"), literal(2**bits - 1, "int32"))
            word = self.apply("or", word, self.apply("shl", field, literal(n * bits, "int32")))
        return word

    def dot(self, kind: DotKind, a: Value, b: Value, total: Value) -> Value:
        """Adds the dot product of two words to `total`, in instructions that any processor has."""
        bits, number = 32 // kind.parts, partial(literal, dtype="int32")

        def part(word: Value, n: int, signed: bool) -> Value:
            top = self.apply("shl", word, number(32 - (n + 1) * bits))
            field = self.apply("shr", top, number(32 - bits))
            return field if signed else self.apply("and", field, number(2**bits - 1))

        for n in range(kind.parts):
            product = self.apply("mul", part(a, n, kind.signed[0]), part(b, n, kind.signed[1]))
            total = self.apply("add", total, product)
        return total

    def intrinsic(self, name: str, *args: Value) -> Value:
        first = args[0]
        full = f"llvm.{name}.{suffix_of(first.dtype, first.lanes)}"
        return first._replace(text=self.f.call(first.type, full, *(arg.typed for arg in args)))

    def _float(self, op: str, x: Value, *rest: Value) -> Value:
        match op:
            case "fma" | "sqrt" | "abs" | "rint":
                return self.intrinsic({"fma": "fmuladd", "abs": "fabs"}.get(op, op), x, *rest)
            case "neg":
                return x._replace(text=self.f.value(f"fneg {x}"))
            case "max" | "min":
                return self._extreme(op, x, rest[0])
            case "floordiv" | "mod":
                return self._float_division(op, x, rest[0])
        assert x.dtype == "float64", op  # the C library's, lane by lane
        results = []
        for n in range(x.lanes):
            args = [self.shuffle(each, [n]) if x.lanes > 1 else each for each in (x, *rest)]
            results.append(Value(self.f.call("double", op, *(e.typed for e in args)), x.dtype))
        return self.pack(results, x.lanes) if x.lanes > 1 else results[0]

    def _extreme(self, op: str, x: Value, y: Value) -> Value:
        if self.native_maximum:
            return self.intrinsic(f"{op}imum", x, y)
        if x.text.startswith("%"):
            x, y = y, x
        beats = self.apply("lt", y, x) if op == "max" else self.apply("lt", x, y)
        best = self.apply("select", beats, x, y)  # one instruction, which passes on a NaN in y
        return self.apply("select", self.apply("ne", x, x), x, best)  # folded away for a constant

    def _wraps(self, remainder: Value, divisor: Value) -> Value:
        """Tests whether a truncated remainder differs from the floored one."""
        zero = literal(0, divisor.dtype)
        signs = self.apply("lt", remainder, zero), self.apply("lt", divisor, zero)
        return self.apply("and", self.apply("ne", *signs), self.apply("ne", remainder, zero))

    def remainder(self, x: Value, y: Value) -> Value:
        """C's `fmod`."""
        return x._replace(text=self.f.value(f"frem {x}, {y.text}"))

    def _float_division(self, op: str, x: Value, y: Value) -> Value:
        apply, one = self.apply, literal(1, x.dtype)
        remainder = self.remainder(x, y)
        wraps = self._wraps(remainder, y)
        if op == "mod":
            floored = apply("select", wraps, apply("add", remainder, y), remainder)
            return self.intrinsic("copysign", floored, y)
        near = apply("div", apply("sub", x, remainder), y)
        near = apply("select", wraps, apply("sub", near, one), near)
        floor = self.intrinsic("floor", near)
        above = apply("lt", literal(0.5, x.dtype), apply("sub", near, floor))
        quotient = apply("select", above, apply("add", floor, one), floor)
        plain = apply("div", x, y)
        signed = self.intrinsic("copysign", quotient, plain)  # which matters for a zero
        return apply("select", apply("eq", y, literal(0, x.dtype)), plain, signed)

    def _integer(self, op: str, x: Value, *rest: Value) -> Value:
        apply, signed = self.apply, x.dtype != "uint8"
        zero, one = literal(0, x.dtype), literal(1, x.dtype)
        match op:
            case "not":
                return apply("ne", x, one)
            case "neg":
                return apply("sub", zero, x)
            case "abs":
                return apply("max", x, apply("neg", x)) if signed else x
            case "max" | "min":
                return self.intrinsic(("s" if signed else "u") + op, x, *rest)
        # Dividing by 0 gives 0, and the least integer by -1 wraps. The processor would trap.
        (y,) = rest
        by_zero = apply("eq", y, zero)
        flips = apply("eq", y, literal(-1, x.dtype)) if signed else literal(False, BOOL)
        y = apply("select", apply("or", by_zero, flips), one, y)
        quotient = x._replace(text=self.f.value(f"{'s' if signed else 'u'}div {x}, {y.text}"))
        remainder = apply("sub", x, apply("mul", quotient, y))
        wraps = self._wraps(remainder, y)
        if op == "mod":
            return apply("select", wraps, apply("add", remainder, y), remainder)
        quotient = apply("select", wraps, apply("sub", quotient, one), quotient)
        return apply("select", by_zero, zero, apply("select", flips, apply("neg", x), quotient))

    def convert(self, instruction: str, x: Value, dtype: str) -> Value:
        text = self.f.value(f"{instruction} {x} to {type_of(dtype, x.lanes)}")
        return Value(text, dtype, x.lanes)

    def _rounded_to_odd(self, x: Value) -> Value:
        """Narrows float64 to float32 with a sticky bit, so that rounding again is correct."""
        low, bits = 2**29 - 1, self.convert("bitcast", x, "int64")
        mask = literal(low, "int64")
        lost = self.apply("add", self.apply("and", bits, mask), mask)
        kept = self.apply("and", self.apply("or", bits, lost), literal(~low, "int64"))
        return self.cast(self.convert("bitcast", kept, "float64"), "float32")

    def cast(self, x: Value, dtype: str) -> Value:
        source = x.dtype
        if ELEMENTS[source] == ELEMENTS[dtype]:
            return x._replace(dtype=dtype)
        if "float16" in (source, dtype) and "float32" not in (source, dtype):
            single = self._rounded_to_odd(x) if source == "float64" else self.cast(x, "float32")
            return self.cast(single, dtype)
        unsigned = source in ("uint8", BOOL)
        grows = BYTES[dtype] > BYTES[source] or source == BOOL
        if dtype in FLOATS and source in FLOATS:
            return self.convert("fpext" if grows else "fptrunc", x, dtype)
        if dtype in FLOATS:
            return self.convert("uitofp" if unsigned else "sitofp", x, dtype)
        if source in FLOATS:  # out of range it is some integer, as in NumPy, and never poison
            whole = self.convert("fptosi", x, dtype if BYTES[dtype] == 8 else "int32")
            return self.cast(whole._replace(text=self.f.value(f"freeze {whole}")), dtype)
        return self.convert(("zext" if unsigned else "sext") if grows else "trunc", x, dtype)


def gather_position(
    a: Arithmetic,
    index: Value,
    site: Site,
    status: str,
    at_work: Callable[[Value], tuple[Value, Value]] = lambda test: (test, test),
) -> Value:
    """Returns a gather's `index` counted from the start, and reports a bad one at `status`.

    `at_work` maps a condition to the active lanes in which it holds, and to whether there are any.
    """

    number = partial(literal, dtype=INDEX)
    negative = a.apply("lt", index, number(0))
    found = a.apply("select", negative, a.apply("add", index, number(site.extent)), index)
    bad = a.apply("or", a.apply("lt", found, number(0)), a.apply("le", number(site.extent), found))
    lanes, any_bad = at_work(bad)

    def report() -> None:
        kept = a.apply("max", index, number(-LARGEST_REPORTED))
        kept = a.apply("min", kept, number(LARGEST_REPORTED))
        code = a.apply("or", a.apply("shl", kept, number(SITE_BITS)), number(site.number))
        code = a.apply("select", lanes, code, number(0))
        text = code.text
        if code.lanes > 1:
            name = f"llvm.vector.reduce.umax.{suffix_of(INDEX, code.lanes)}"
            text = a.f.call("i64", name, code.typed)
        a.f.line(f"store atomic i64 {text}, {status} monotonic, align 8")

    if a.f.is_new(f"{any_bad} {site}"):
        a.f.rarely(any_bad.text, report)
    return found
