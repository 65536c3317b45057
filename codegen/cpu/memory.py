"""Emits loads, stores and indices across the lanes of a vector, never touching outside a buffer.

Reading guide. `Memory.load` picks the cheapest access that the stride between lanes allows: a
scalar for stride 0, a plain or masked vector for stride 1, two shuffled vectors for stride 2, and
otherwise a gather or a load for each lane.
"""

from __future__ import annotations

from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.ir.arithmetic import (
    ELEMENTS,
    Arithmetic,
    Value,
    literal,
    suffix_of,
    type_of,
    vector_literal,
)
from metaschedule.codegen.language.dtypes import BOOL, BYTES, INDEX
from metaschedule.codegen.lowering.tree import ARGUMENT, Buffer
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.codegen.target import CpuTarget

MOST_LANES = 128
# A load whose condition fails is pointed here instead. It holds that many lanes of any type.
NOWHERE = f"@nowhere = internal constant [{8 * MOST_LANES} x i8] zeroinitializer, align 64"


class Lanes(NamedTuple):
    """The active lanes: the first `active` ones, where `mask` holds. Scalar code has one lane."""

    var: Var | None = None
    active: int = 1
    mask: Value | None = None

    @property
    def width(self) -> int:
        """The lane count, rounded up to a power of two."""
        return 1 << self.var.hi.bit_length() if self.var else 1

    def stride(self, form: Affine) -> int | None:
        return form.stride(self.var) if self.var else 0

    def at(self, form: Affine, lane: int) -> Affine:
        if self.var is None:
            return form
        stride = form.stride(self.var)
        if stride is None:
            return form.substitute({self.var: affine.constant(lane)})
        terms = {atom: k for atom, k in form.terms.items() if atom is not self.var}
        return Affine(terms, form.const + stride * lane)


def _all_readable(buffer: Buffer, form: Affine, lanes: Lanes) -> bool:
    """Whether every lane, active or not, stays inside the buffer and its padding."""
    stride = lanes.stride(form)
    if stride not in (0, 1):
        return False
    last = form.hi + (lanes.width - lanes.var.extent if lanes.var and stride else 0)
    return form.lo >= 0 and (last + 1) * BYTES[buffer.dtype] <= padded_bytes(buffer)


def padded_bytes(buffer: Buffer) -> int:
    """Returns a buffer's size. A temporary gets a spare cache line, for a vector that overhangs."""
    return buffer.nbytes if buffer.space == ARGUMENT else (-(-buffer.nbytes // LINE) + 1) * LINE


def can_transpose(buffer: Buffer, form: Affine, lanes: Lanes) -> bool:
    """Whether `Memory.load_transposed` applies, and would beat a load for each lane."""
    stride = lanes.stride(form)
    full = lanes.mask is None and lanes.active == lanes.width and lanes.width in (4, 8, 16)
    return full and BYTES[buffer.dtype] == 4 and stride is not None and abs(stride) >= 4


class Memory:
    def __init__(self, arithmetic: Arithmetic, target: CpuTarget) -> None:
        self.target = target
        self.masked_loads = "avx" in target.features
        self.a = arithmetic
        self.f = arithmetic.f
        self.bases: dict[Buffer, str] = {}
        self._stores: dict[Buffer, int] = {}

    def index(self, form: Affine, lanes: Lanes, dtype: str = INDEX) -> Value:
        def scalar(each: Affine) -> Value:
            return self.a.cast(Value(self.f.index(each).text, INDEX), dtype)

        if lanes.stride(form) == 0:
            return scalar(form)
        forms = [lanes.at(form, lane) for lane in range(lanes.width)]
        if any(each.terms != forms[0].terms for each in forms):
            return self.a.pack([scalar(each) for each in forms], lanes.width)
        steps = vector_literal([each.const for each in forms], dtype)
        shared = forms[0].terms
        return self.a.apply("add", scalar(Affine(shared)), steps) if shared else steps

    def test(self, form: Affine, lanes: Lanes) -> Value:
        if form.lo >= 0 or form.hi < 0:
            return literal(form.lo >= 0, BOOL)
        if lanes.stride(form) == 0:
            return Value(self.f.holds(form), BOOL)
        if form.vars == (lanes.var,):
            return vector_literal([lanes.at(form, n).const >= 0 for n in range(lanes.width)], BOOL)
        dtype = "int32" if max(-form.lo, form.hi, abs(form.const)) < 2**30 else INDEX
        return self.a.apply("le", literal(0, dtype), self.index(form, lanes, dtype))

    def masked(self, lanes: Lanes, test: Value) -> Lanes:
        return lanes._replace(mask=self.a.apply("and", lanes.mask, test) if lanes.mask else test)

    def divided(self, lanes: Lanes, var: Var, count: int) -> Lanes:
        """The lanes of `var`, which runs over `count` parts of each lane, or of one for all."""
        if var.extent == count:
            return Lanes(var, count, lanes.mask and self._any(lanes))
        mask = lanes.mask
        if mask and mask.lanes > 1:
            mask = self.a.shuffle(mask, [n // count for n in range(count * lanes.width)])
        return Lanes(var, count * lanes.active, mask)

    def _full_mask(self, lanes: Lanes) -> Value:
        prefix = vector_literal([n < lanes.active for n in range(lanes.width)], BOOL)
        if lanes.mask and lanes.active == lanes.width:
            return self.a.widen(lanes.mask, lanes.width)
        return self.a.apply("and", lanes.mask, prefix) if lanes.mask else prefix

    def _mask_for(self, buffer: Buffer, lanes: Lanes, writes: bool) -> Value:
        """On x86, LLVM 22 miscompiles two kinds of masked access where it can see into the mask:

        - A store of a truncated integer with one lane on is of the whole integer.
        - A load of several registers reads all of one that has no lane on.

        So those get their mask through an empty piece of assembly.
        """
        mask, kind, features = self._full_mask(lanes), f"i{lanes.width}", self.target.features
        narrows = writes and "avx512f" in features and buffer.dtype in ("int8", "uint8", "int32")
        wide = lanes.mask and lanes.width * BYTES[buffer.dtype] > self.target.vector_bytes
        if lanes.width == 1 or not (narrows or (wide and self.masked_loads)):
            return mask
        bits = self.f.value(f"bitcast {mask} to {kind}")
        bits = self.f.value(f'call {kind} asm "", "=r,0"({kind} {bits})')
        return mask._replace(text=self.f.value(f"bitcast {kind} {bits} to {mask.type}"))

    def _any(self, lanes: Lanes) -> Value:
        assert lanes.mask
        if lanes.mask.lanes == 1:
            return lanes.mask
        bits = self.f.value(f"bitcast {self._full_mask(lanes)} to i{lanes.width}")
        return Value(self.f.value(f"icmp ne i{lanes.width} {bits}, 0"), BOOL)

    def where(self, lanes: Lanes, test: Value) -> tuple[Value, Value]:
        """Returns the active lanes in which `test` holds, and whether there are any."""
        lanes = self.masked(lanes, test)
        assert lanes.mask
        return self._full_mask(lanes) if lanes.mask.lanes > 1 else lanes.mask, self._any(lanes)

    def address(self, buffer: Buffer, form: Affine, extra: Value | None = None) -> str:
        element = ELEMENTS[buffer.dtype]
        address = self.f.address(element, self.bases[buffer], form)
        return (
            self.f.value(f"getelementptr {element}, ptr {address}, {extra}") if extra else address
        )

    def _addresses(self, buffer: Buffer, offsets: Value) -> tuple[str, str]:
        text = f"getelementptr {ELEMENTS[buffer.dtype]}, ptr {self.bases[buffer]}, {offsets}"
        return f"<{offsets.lanes} x ptr>", f"align {BYTES[buffer.dtype]} {self.f.value(text)}"

    def _version(self, buffer: Buffer) -> str:
        return f";{self.f.stretch};{self._stores.get(buffer, 0)}"

    def _read(self, buffer: Buffer, address: str, count: int) -> Value:
        text = f"load {type_of(buffer.dtype, count)}, ptr {address}, align {BYTES[buffer.dtype]}"
        return Value(self.f.value(text, self._version(buffer)), buffer.dtype, count)

    def load(self, buffer: Buffer, form: Affine, extra: Value | None, lanes: Lanes) -> Value:
        """The element at `form`, plus `extra` for a gather."""
        width, dtype = lanes.width, buffer.dtype
        if extra is None and _all_readable(buffer, form, lanes):
            lanes = Lanes(lanes.var, width)
        stride = None if extra and extra.lanes > 1 else lanes.stride(form)
        first = lanes.at(form, 0)
        ragged = self.masked_loads and BYTES[dtype] >= 4 and lanes.active.bit_count() > 1
        plain = not ragged and (lanes.mask is None or lanes.mask.lanes == 1)
        if stride == 0 or (stride == 1 and plain):
            address = self.address(buffer, first, extra)
            if lanes.mask:
                address = self.f.value(f"select {self._any(lanes)}, ptr {address}, ptr @nowhere")
            value = self._read(buffer, address, lanes.active if stride else 1)
            if value.lanes in (1, width):
                return value
            return self.a.shuffle(value, [min(n, value.lanes) for n in range(width)])
        vector, suffix = type_of(dtype, width), suffix_of(dtype, width)
        if stride == 1:
            source = "ptr", f"align {BYTES[dtype]} {self.address(buffer, first, extra)}"
            name = f"llvm.masked.load.{suffix}.p0"
        elif lanes.mask or extra:
            offsets = self.a.widen(self.index(form, lanes), width)
            offsets = self.a.apply("add", offsets, extra) if extra else offsets
            source = self._addresses(buffer, offsets)
            name = f"llvm.masked.gather.{suffix}.v{width}p0"
        elif stride == 2 and lanes.active == width:  # two loads that overlap by one element
            low, high = (
                self._read(buffer, self.address(buffer, first + n), width) for n in (0, width - 1)
            )
            return self.a.shuffle(low, [2 * n + (2 * n >= width) for n in range(width)], high)
        else:
            addresses = [self.address(buffer, lanes.at(form, n)) for n in range(lanes.active)]
            return self.a.pack([self._read(buffer, each, 1) for each in addresses], width)
        mask = self._mask_for(buffer, lanes, writes=False)
        args = source, mask.typed, (vector, "zeroinitializer")
        return Value(self.f.call(vector, name, *args, version=self._version(buffer)), dtype, width)

    def load_transposed(self, buffer: Buffer, form: Affine, column: int, lanes: Lanes) -> Value:
        """The element at `form + column`, where each lane has four readable neighbours from `form`.

        The fours are loaded whole and transposed in registers. The other three columns repeat the
        same instructions, so they cost one shuffle each.
        """
        rows = []
        for row in range(4):
            starts = [lanes.at(form, lane) for lane in range(row, lanes.width, 4)]
            parts = [self._read(buffer, self.address(buffer, start), 4) for start in starts]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [self.a.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
            rows += parts

        def in_fours(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
            return self.a.shuffle(a, [n + p for n in range(0, a.lanes, 4) for p in picks], b)

        width, half, pair = lanes.width, column & 2, 2 * (column & 1)
        mix = (half, width + half, half + 1, width + half + 1)
        low, high = in_fours(rows[0], rows[1], mix), in_fours(rows[2], rows[3], mix)
        return in_fours(low, high, (pair, pair + 1, width + pair, width + pair + 1))

    def prefetch(self, buffer: Buffer, form: Affine, writes: bool) -> None:
        """Prefetches into all levels of the data cache. No address can make it fault."""
        options = [("i32", str(each)) for each in (int(writes), 3, 1)]
        self.f.call("void", "llvm.prefetch.p0", ("ptr", self.address(buffer, form)), *options)

    def forget(self, buffer: Buffer) -> None:
        """Prevents earlier loads of `buffer` from being reused."""
        self._stores[buffer] = self._stores.get(buffer, 0) + 1

    def store(self, buffer: Buffer, form: Affine, value: Value, lanes: Lanes) -> None:
        self.forget(buffer)
        width, align = lanes.width, f"align {BYTES[buffer.dtype]}"
        value = self.a.widen(value, width)
        contiguous = width == 1 or lanes.stride(form) == 1
        if lanes.mask:
            suffix = suffix_of(buffer.dtype, width)
            if contiguous:
                name = f"llvm.masked.store.{suffix}.p0"
                place = "ptr", f"{align} {self.address(buffer, lanes.at(form, 0))}"
            else:
                name = f"llvm.masked.scatter.{suffix}.v{width}p0"
                place = self._addresses(buffer, self.a.widen(self.index(form, lanes), width))
            mask = self._mask_for(buffer, lanes, writes=True)
            self.f.call("void", name, value.typed, place, mask.typed)
            return
        active = range(lanes.active)
        for run in [active] if contiguous else [range(n, n + 1) for n in active]:
            part = value if len(run) == width else self.a.shuffle(value, run)
            address = self.address(buffer, lanes.at(form, run[0]))
            self.f.line(f"store {part}, ptr {address}, {align}")
