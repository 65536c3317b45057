"""What each of PTX's computing instructions means, as LLVM IR for the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

_FLOATS = {16: "half", 32: "float", 64: "double"}
_ROUNDINGS = {"rzi": "trunc", "rmi": "floor", "rpi": "ceil", "rni": "roundeven"}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_BINARY = ("add", "sub", "mul", "and", "or", "xor")
_MODIFIERS = {*_ROUNDINGS, "rn", "lo", "hi", "wide", "NaN", "l", "r", "wrap", "clamp", "to"}
_MODIFIERS |= {"global", "shared", "local"}


class Type(NamedTuple):
    kind: str  # PTX's letter: b, u, s or f
    bits: int

    @property
    def integer(self) -> str:
        return f"i{self.bits}"

    def __str__(self) -> str:
        return _FLOATS[self.bits] if self.kind == "f" else self.integer


PRED, U32, U64 = Type("b", 1), Type("u", 32), Type("u", 64)
TYPES = {"pred": PRED} | {f"{k}{n}": Type(k, n) for k in "busf" for n in (8, 16, 32, 64)}


class Operation:
    """One instruction. `write` adds a line and names its result; `read` gives an operand."""

    def __init__(
        self,
        words: Sequence[str],
        write: Callable[[str], str],
        read: Callable[[int, Type], str],
        declarations: dict[str, None],
    ) -> None:
        self.words, self.write, self.read, self.declarations = words, write, read, declarations
        self.type = TYPES[words[-1]]

    def _call(self, name: str, result: Type, *args: tuple[Type, str]) -> str:
        types = [result] if args[0][0] == result else [result, args[0][0]]
        full = ".".join(
            ["llvm", name, *[f"{'f' if t.kind == 'f' else 'i'}{t.bits}" for t in types]]
        )
        self.declarations[f"declare {result} @{full}({', '.join(str(t) for t, _ in args)})"] = None
        return self.write(f"call {result} @{full}({', '.join(f'{t} {x}' for t, x in args)})")

    def _intrinsic(self, name: str, *operands: int) -> str:
        return self._call(
            name, self.type, *[(self.type, self.read(n, self.type)) for n in operands]
        )

    def _resized(self, x: str, old: Type, bits: int) -> str:
        how = "trunc" if bits < old.bits else "sext" if old.kind == "s" else "zext"
        return x if bits == old.bits else self.write(f"{how} {old} {x} to i{bits}")

    def _shifted(self, x: str, dtype: Type, left: bool, by: str) -> str:
        """Shifts `x` by a 32-bit count, which saturates at the width of its type."""
        count = self._call("umin", U32, (U32, by), (U32, str(dtype.bits)))
        wide, how = 2 * dtype.bits, "shl" if left else "ashr"
        operands = self._resized(x, dtype, wide), self._resized(count, U32, wide)
        shifted = self.write(f"{how} i{wide} {operands[0]}, {operands[1]}")
        return self.write(f"trunc i{wide} {shifted} to {dtype}")

    def _joined(self) -> str:
        low, high = (self._resized(self.read(n, U32), U32, 64) for n in (0, 1))
        return self.write(f"or i64 {self.write(f'shl i64 {high}, 32')}, {low}")

    def _product(self) -> tuple[str, Type]:
        dtype, write = self.type, self.write
        wide = dtype._replace(bits=2 * dtype.bits)
        a, b = (self._resized(self.read(n, dtype), dtype, wide.bits) for n in (0, 1))
        value = write(f"mul {wide} {a}, {b}")
        if "hi" in self.words:
            value = write(f"lshr {wide} {value}, {dtype.bits}")
        dtype = wide if "wide" in self.words else dtype
        value = self._resized(value, wide, dtype.bits)
        if self.words[0] == "mad":
            value = write(f"add {dtype} {value}, {self.read(2, dtype)}")
        return value, dtype

    def _division(self) -> str:
        """In a GPU, dividing by 0 gives some number, and nothing traps."""
        dtype, write, sign = self.type, self.write, "s" if self.type.kind == "s" else "u"
        a, b = self.read(0, dtype), self.read(1, dtype)
        flips = write(f"icmp eq {dtype} {b}, -1") if sign == "s" else "false"
        unsafe = write(f"or i1 {flips}, {write(f'icmp eq {dtype} {b}, 0')}")
        a = write(f"select i1 {flips}, {dtype} {write(f'sub {dtype} 0, {a}')}, {dtype} {a}")
        b = write(f"select i1 {unsafe}, {dtype} 1, {dtype} {b}")
        return write(f"{sign}{self.words[0]} {dtype} {a}, {b}")

    def _comparison(self) -> str:
        how, dtype = self.words[1], self.type
        operands = f"{dtype} {self.read(0, dtype)}, {self.read(1, dtype)}"
        if dtype.kind == "f":
            ordered = f"{'u' if how.endswith('u') else 'o'}{how[:2]}"
            return self.write(f"fcmp {({'nan': 'uno', 'num': 'ord'}).get(how, ordered)} {operands}")
        sign = "" if how in ("eq", "ne") else "s" if dtype.kind == "s" else "u"
        return self.write(f"icmp {sign}{_UNSIGNED.get(how, how)} {operands}")

    def _conversion(self, to: Type) -> str:
        source, x = self.type, self.read(0, self.type)
        for word in self.words:
            x = self._call(_ROUNDINGS[word], source, (source, x)) if word in _ROUNDINGS else x
        if source.kind != "f":
            how = f"{'s' if source.kind == 's' else 'u'}itofp {source} {x} to {to}"
            return self.write(how) if to.kind == "f" else self._resized(x, source, to.bits)
        if to.kind != "f":
            return self._call(f"fpto{'s' if to.kind == 's' else 'u'}i.sat", to, (source, x))
        how = "fpext" if to.bits > source.bits else "fptrunc"
        return x if to == source else self.write(f"{how} {source} {x} to {to}")

    def _two_halves(self) -> str:
        """Packs two floats as halves. The first operand becomes the high half."""
        pair = "poison"
        for n in (0, 1):
            half = self.write(f"fptrunc float {self.read(n, self.type)} to half")
            pair = self.write(f"insertelement <2 x half> {pair}, half {half}, i32 {1 - n}")
        return self.write(f"bitcast <2 x half> {pair} to i32")

    def _permutation(self) -> str:
        write, both, result = self.write, self._joined(), "0"
        selector = self._resized(self.read(2, U32), U32, 64)
        for n in range(4):
            pick = write(f"lshr i64 {selector}, {4 * n}")
            start = write(f"shl i64 {write(f'and i64 {pick}, 7')}, 3")
            byte = write(f"trunc i64 {write(f'lshr i64 {both}, {start}')} to i8")
            signs = write(f"icmp ne i64 {write(f'and i64 {pick}, 8')}, 0")
            byte = write(f"select i1 {signs}, i8 {write(f'ashr i8 {byte}, 7')}, i8 {byte}")
            placed = write(f"shl i32 {write(f'zext i8 {byte} to i32')}, {8 * n}")
            result = write(f"or i32 {result}, {placed}")
        return result

    def _funnel(self) -> str:
        write, by = self.write, self.read(2, U32)
        wraps = "wrap" in self.words
        by = (
            write(f"and i32 {by}, 31") if wraps else self._call("umin", U32, (U32, by), (U32, "32"))
        )
        by = write(f"sub i32 32, {by}") if "l" in self.words else by
        shifted = write(f"lshr i64 {self._joined()}, {self._resized(by, U32, 64)}")
        return self._resized(shifted, U64, 32)

    def _field(self) -> str:
        dtype = self.type
        value = self._shifted(self.read(0, dtype), dtype, False, self.read(1, U32))
        spare = self._call("usub.sat", U32, (U32, str(dtype.bits)), (U32, self.read(2, U32)))
        return self._shifted(self._shifted(value, dtype, True, spare), dtype, False, spare)

    def _insertion(self) -> str:
        dtype, write, start = self.type, self.write, self.read(2, U32)
        ones = write(f"xor {dtype} {self._shifted('-1', dtype, True, self.read(3, U32))}, -1")
        mask, into = self._shifted(ones, dtype, True, start), self.read(1, dtype)
        changes = write(
            f"xor {dtype} {self._shifted(self.read(0, dtype), dtype, True, start)}, {into}"
        )
        return write(f"xor {dtype} {into}, {write(f'and {dtype} {changes}, {mask}')}")

    def _of_floats(self, op: str) -> str:
        dtype, read = self.type, self.read
        match op:
            case "add" | "sub" | "mul" | "div":
                return self.write(f"f{op} {dtype} {read(0, dtype)}, {read(1, dtype)}")
            case "neg":
                return self.write(f"fneg {dtype} {read(0, dtype)}")
            case "rcp":
                return self.write(f"fdiv {dtype} 1.0, {read(0, dtype)}")
            case "min" | "max":
                return self._intrinsic(f"{op}imum{'' if 'NaN' in self.words else 'num'}", 0, 1)
        name, operands = {
            "fma": ("fma", (0, 1, 2)), "sqrt": ("sqrt", (0,)), "abs": ("fabs", (0,)),
            "copysign": ("copysign", (1, 0)),
        }[op]  # fmt: skip
        return self._intrinsic(name, *operands)

    def _of_integers(self, op: str) -> str:
        dtype, read, write = self.type, self.read, self.write
        match op:
            case "not":
                return write(f"xor {dtype} {read(0, dtype)}, -1")
            case "neg" | "abs":
                opposite = write(f"sub {dtype} 0, {read(0, dtype)}")
                both = (dtype, opposite), (dtype, read(0, dtype))
                return opposite if op == "neg" else self._call("smax", dtype, *both)
            case "min" | "max":
                return self._intrinsic(f"{'s' if dtype.kind == 's' else 'u'}{op}", 0, 1)
            case "shl" | "shr":
                return self._shifted(read(0, dtype), dtype, op == "shl", read(1, U32))
            case _ if op in _BINARY:
                return write(f"{op} {dtype} {read(0, dtype)}, {read(1, dtype)}")
        return {
            "div": self._division, "rem": self._division, "prmt": self._permutation,
            "shf": self._funnel, "bfe": self._field, "bfi": self._insertion,
        }[op]()  # fmt: skip

    def result(self) -> tuple[str, Type]:
        """Raises `KeyError` for an instruction, or a form of one, that is not here."""
        (op, *rest), dtype = self.words, self.type
        if op == "setp" and len(rest) == 2:
            return self._comparison(), PRED
        if rest == ["rn", "f16x2", "f32"]:
            return self._two_halves(), U32
        if not all(word in _MODIFIERS or word in TYPES for word in rest):
            raise KeyError(op)
        if op in ("mov", "cvta"):
            return self.read(0, dtype), dtype
        if op == "cvt":
            return self._conversion(TYPES[rest[-2]]), TYPES[rest[-2]]
        if op == "selp":
            sides = ", ".join(f"{dtype} {self.read(n, dtype)}" for n in (0, 1))
            return self.write(f"select i1 {self.read(2, PRED)}, {sides}"), dtype
        if dtype.kind == "f":
            return self._of_floats(op), dtype
        return self._product() if op in ("mul", "mad") else (self._of_integers(op), dtype)
