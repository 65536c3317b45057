"""Loads, stores and copies in a GPU's address spaces, as wide as their alignment allows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.cuda.lower import Entry
from metaschedule.codegen.cuda.plan import LANES, VECTOR_BYTES
from metaschedule.codegen.cuda.tensor_cores import MATRIX_LOADS, ROW_HALVES
from metaschedule.codegen.ir.arithmetic import ELEMENTS, Arithmetic, Value, type_of
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import LDMATRIX_TRANSPOSED, Buffer, Call, Store
from metaschedule.codegen.schedule.stage import GLOBAL, LOCAL, SHARED

POINTERS = {GLOBAL: "ptr addrspace(1)", SHARED: "ptr addrspace(3)", LOCAL: "ptr"}
_PAIR = "<2 x half>"
PIECES_IN_LINE = 8  # which is one word of each bank


class Swizzle(NamedTuple):
    """Permutes the 16-byte pieces of a shared tile's rows, so `ldmatrix` has no bank conflict.

    An offset `x` becomes `x ^ (x >> shift & mask)`. Adding `period` commutes with that. Padded rows
    have no conflict either, but then each copy straddles two lines, and asks L2 twice.
    """

    shift: int
    mask: int
    period: int


def for_pitch(pitch: int) -> Swizzle | None:
    """The swizzle for rows that are `pitch` halves apart. An odd number of pieces needs none."""
    pieces = pitch // ROW_HALVES
    even = pieces & -pieces
    ways, line = min(even, PIECES_IN_LINE), max(even, PIECES_IN_LINE)
    if ways < 2:
        return None
    return Swizzle(line.bit_length() - 1, (ways - 1) * ROW_HALVES, line * ways * ROW_HALVES)


def swizzles(entry: Entry) -> dict[Buffer, Swizzle]:
    """The swizzle of each buffer that `ldmatrix` reads, unless something gathers from it."""
    pitches: dict[Buffer, int] = {}
    gathered = set[Buffer]()
    for each in tree.statements(entry.body):
        if isinstance(each, Store):
            gathered |= {e.value for e in walk(each.value) if e.op == "load" and len(e.args) > 1}
        elif isinstance(each, Call) and each.op in MATRIX_LOADS:
            buffer, offset = each.places[1]
            origin = dict.fromkeys(offset.vars, affine.ZERO)
            second = origin | {entry.indices[LANES]: affine.constant(1)}
            pitch = offset.substitute(second).const - offset.substitute(origin).const
            pitches[buffer] = math.gcd(pitches.get(buffer, buffer.size), pitch)
    found = {each: for_pitch(pitch) for each, pitch in pitches.items() if each not in gathered}
    return {buffer: swizzle for buffer, swizzle in found.items() if swizzle}


def run_length(buffer: Buffer, offsets: Sequence[Affine]) -> int:
    """How many of `offsets` at a time are one aligned vector. Registers have no vectors."""
    length = affine.alignment(offsets[0], VECTOR_BYTES // BYTES[buffer.dtype])
    while length > 1 and buffer.space != LOCAL:
        if not len(offsets) % length and all(
            at == offsets[n - n % length] + n % length
            and affine.alignment(offsets[n - n % length], length) == length
            for n, at in enumerate(offsets)
        ):
            return length
        length //= 2
    return 1


class Memory:
    def __init__(
        self, arithmetic: Arithmetic, written: set[Buffer], swizzles: dict[Buffer, Swizzle]
    ) -> None:
        self.a, self.f = arithmetic, arithmetic.f
        self.written, self.swizzles = written, swizzles
        self.bases: dict[Buffer, str] = {}
        self._versions: dict[Buffer, int] = {}

    def forget(self, buffers: Iterable[Buffer]) -> None:
        """Makes sure that no earlier load of these buffers is used again."""
        for buffer in buffers:
            self._versions[buffer] = self._versions.get(buffer, 0) + 1

    def _swizzled(self, form: Affine, swizzle: Swizzle) -> tuple[str, Affine]:
        """The part of an offset that is permuted, and the rest. Loops seldom change the first."""
        f, (shift, mask, period) = self.f, swizzle
        within = Affine({a: k for a, k in form.terms.items() if k % period}, form.const % period)
        offset, depth = f.index(within)
        row = f.hoist(f"lshr {f.integer} {offset}, {shift}", depth).text
        row = f.hoist(f"and {f.integer} {row}, {mask}", depth).text
        return f.hoist(f"xor {f.integer} {offset}, {row}", depth).text, form - within

    def address(self, buffer: Buffer, form: Affine, extra: Value | None = None) -> tuple[str, str]:
        """The pointer type and the address. A constant comes last, to join the instruction."""
        kind, text = POINTERS[buffer.space], self.bases[buffer]
        indices = []
        if buffer in self.swizzles:
            permuted, form = self._swizzled(form, self.swizzles[buffer])
            indices.append(permuted)
        indices += [self.f.index(Affine(form.terms)).text] if form.terms else []
        for step in (
            *[f"{self.f.integer} {index}" for index in indices],
            *([str(extra)] if extra else []),
            *[f"i64 {form.const}"] * bool(form.const),
        ):
            text = self.f.value(f"getelementptr {ELEMENTS[buffer.dtype]}, {kind} {text}, {step}")
        return kind, text

    def read(self, buffer: Buffer, form: Affine, count: int, extra: Value | None = None) -> Value:
        place, nbytes = " ".join(self.address(buffer, form, extra)), count * BYTES[buffer.dtype]
        note = ", !invariant.load !{}" * (buffer.space == GLOBAL and buffer not in self.written)
        text = f"load {type_of(buffer.dtype, count)}, {place}, align {nbytes}{note}"
        return Value(self.f.value(text, f";{self._versions.get(buffer, 0)}"), buffer.dtype, count)

    def load(self, buffer: Buffer, offsets: Sequence[Affine]) -> list[Value]:
        count, values = run_length(buffer, offsets), list[Value]()
        for start in offsets[::count]:
            vector = self.read(buffer, start, count)
            values += [self.a.shuffle(vector, [n]) for n in range(count)] if count > 1 else [vector]
        return values

    def _write(self, buffer: Buffer, form: Affine, value: Value) -> None:
        place, nbytes = " ".join(self.address(buffer, form)), value.lanes * BYTES[buffer.dtype]
        self.f.line(f"store {value}, {place}, align {nbytes}")
        self.forget([buffer])

    def store(self, buffer: Buffer, offsets: Sequence[Affine], values: Sequence[Value]) -> None:
        count = run_length(buffer, offsets)
        for n in range(0, len(values), count):
            value = self.a.pack(values[n : n + count], count) if count > 1 else values[n]
            self._write(buffer, offsets[n], value)

    def copy(self, to: tuple[str, str], source: tuple[str, str], nbytes: int, real: Value) -> None:
        """Starts a copy to shared memory. Where `real` fails it reads nothing, and gives zeros."""
        name = f"llvm.nvvm.cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global.{nbytes}"
        if real.text == "true":
            self.f.call("void", name, to, source)
        else:
            size = self.f.value(f"select {real}, i32 {nbytes}, i32 0")
            self.f.call("void", f"{name}.s", to, source, ("i32", size))

    def load_matrix(self, call: Call) -> None:
        (fragment, start), source = call.places
        name = (
            f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * (call.op == LDMATRIX_TRANSPOSED)}"
        )
        kind = "{i32, i32, i32, i32}"
        words = self.f.call(kind, f"{name}.b16.p3", self.address(*source), version=self.f.fresh())
        for n, place in enumerate(call.pairs):
            word = self.f.value(f"extractvalue {kind} {words}, {n}")
            pair = Value(self.f.value(f"bitcast i32 {word} to {_PAIR}"), "float16", 2)
            self._write(fragment, start + 2 * place, pair)

    def multiply(self, call: Call) -> None:
        """A 16 × 16 × 16 product is two instructions, each for 8 of the columns."""
        (totals, start), *operands = call.places
        a, b = ([self.read(each, at + 2 * n, 2).typed for n in range(4)] for each, at in operands)
        kind, name = "{float, float, float, float}", "llvm.nvvm.mma.m16n8k16.row.col.f32.f32"
        for half in (0, 1):
            places = [start + 4 * half + n for n in range(4)]
            c = [value.typed for value in self.load(totals, places)]
            sums = self.f.call(kind, name, *a, b[half], b[half + 2], *c, version=self.f.fresh())
            parts = [self.f.value(f"extractvalue {kind} {sums}, {n}") for n in range(4)]
            self.store(totals, places, [Value(part, "float32") for part in parts])
