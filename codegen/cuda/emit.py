"""Prints a lowered program as LLVM IR for NVPTX, and has LLVM turn that into PTX.

Each launch is a function of the global buffers that it uses. Each of its shared buffers is a symbol
for the start of dynamic shared memory, with an offset of its own. Local buffers are on the stack,
and LLVM keeps in registers those whose offsets are constants.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.cuda.arithmetic import CudaArithmetic
from metaschedule.codegen.cuda.lower import Entry, Program
from metaschedule.codegen.cuda.memory import POINTERS, Memory, run_length, swizzles
from metaschedule.codegen.cuda.plan import VECTOR_BYTES, WARP, aligned
from metaschedule.codegen.ir.arithmetic import ELEMENTS, Value, gather_position, literal
from metaschedule.codegen.ir.function import Function, phi
from metaschedule.codegen.ir.module import compiled
from metaschedule.codegen.language.dtypes import BOOL, BYTES, INDEX
from metaschedule.codegen.language.expr import POSITION, Expr, walk
from metaschedule.codegen.language.normal import vars_in
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.elementary import expansion
from metaschedule.codegen.lowering.tree import HINTED, Block, Buffer, Call, For, If, Store
from metaschedule.codegen.schedule.stage import BLOCKS, GLOBAL, LOCAL, MMA, SERIAL, SHARED, THREADS

TRIPLE, PTX_VERSION = "nvptx64-nvidia-cuda", "+ptx78"  # the first that has sm_90
Point = dict[Var, Affine]  # the unrolled loops' values, for one lane of a vector
Done = MutableMapping[int, list[Value]]
STATUS = Buffer("int64", 1, GLOBAL)


class Tile(NamedTuple):
    """A buffer in shared memory."""

    symbol: str
    start: int
    buffer: Buffer


class Dispatch(NamedTuple):
    """How to launch one function of the module. `arguments` are positions in `Code.buffers`."""

    function: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[int, ...]
    shared_bytes: int
    tiles: tuple[Tile, ...]


class Code(NamedTuple):
    ir: str
    launches: tuple[Dispatch, ...]
    buffers: tuple[Buffer, ...]  # the inputs, the outputs, then the scratch
    names: dict[Buffer, str]

    @property
    def status(self) -> int | None:
        """Which buffer gets the status of the gathers, if there are any. It must start as 0."""
        return self.buffers.index(STATUS) if STATUS in self.buffers else None


def _reach(form: Affine) -> int:
    inner = [_reach(atom.arg) + atom.by for atom in form.terms if isinstance(atom, Part)]
    return max(
        [abs(form.const) + sum([abs(k) * (a.hi + 1) for a, k in form.terms.items()]), *inner]
    )


def _is_zero(node: Expr) -> bool:
    return node.op == "const" and node.value == 0 and math.copysign(1, node.value) > 0


class _Emitter:
    """Writes one function."""

    def __init__(self, entry: Entry, declarations: dict[str, None]) -> None:
        narrow = all(_reach(form) < 2**31 for form in tree.forms(entry.body))
        extents = [each.var.extent for each in tree.statements(entry.body) if isinstance(each, For)]
        self.index_type = "int32" if narrow and max(extents, default=0) < 2**31 else "int64"
        self.f = Function(declarations, ELEMENTS[self.index_type])
        self.a = CudaArithmetic(self.f, native_maximum=True)
        uses = set(tree.accesses(entry.body))
        self.read = {buffer for buffer, writes in uses if not writes}
        self.memory = Memory(self.a, {buffer for buffer, writes in uses if writes}, swizzles(entry))
        self.entry = entry
        self.unrolled: Point = {}
        self.whole: dict[Var, set[Buffer]] = {}  # unrolled loops whose steps all run: their stores
        for tag, var in entry.indices.items():
            if var.hi:
                name = f"llvm.nvvm.read.ptx.sreg.{'tid' if tag in THREADS else 'ctaid'}.{tag[-1]}"
                declarations[f"declare i32 @{name}()"] = None
                text = self.f.top(f"call range(i32 0, {var.extent}) i32 @{name}()")
                wide = self.index_type == "int64"
                self.f.define(var, self.f.top(f"zext i32 {text} to i64") if wide else text)

    def test(self, form: Affine) -> Value:
        if form.lo >= 0 or form.hi < 0:
            return literal(form.lo >= 0, BOOL)
        return Value(self.f.holds(affine.reduced(form)), BOOL)

    def _members(self) -> str:
        """The mask of the warp's lanes. A block's last warp may be partial."""
        threads = [
            self.entry.indices[tag] for tag in reversed(THREADS) if self.entry.indices[tag].hi
        ]
        position = affine.position(threads)
        spare = (position.hi + 1) % WARP
        full = self.test(affine.below(position, position.hi + 1 - spare))
        masks = literal(-1, "int32"), literal(2**spare - 1, "int32")
        return self.a.apply("select", full, *masks).text if spare else "-1"

    def evaluate(self, node: Expr, points: Sequence[Point], done: Done) -> list[Value]:
        if id(node) not in done:
            done[id(node)] = self._evaluate(node, points, done)
        return done[id(node)]

    def _evaluate(self, node: Expr, points: Sequence[Point], done: Done) -> list[Value]:
        match node.op:
            case "const":
                return [literal(node.value, node.dtype)] * len(points)
            case "index":
                texts = [self.f.index(node.value.substitute(point)).text for point in points]
                return [self.a.cast(Value(text, self.index_type), INDEX) for text in texts]
            case "test":
                return [self.test(node.value.substitute(point)) for point in points]
            case "load":
                return self._load(node, points, done)
            case "select":
                # A step that the condition leaves out must not be read by another step's vector.
                tests, outside = self.evaluate(node.args[0], points, done), self.whole
                self.whole = self._whole_under(node.args[0])
                values = self._select(tests, node.args[1:], points, done)
                self.whole = outside
                return values
        operands = [self.evaluate(arg, points, done) for arg in node.args]
        if spelled := expansion(node.op, node.dtype):
            return self.evaluate(spelled.value, points, spelled.given(operands))
        return [self._apply(node, args) for args in zip(*operands, strict=True)]

    def _apply(self, node: Expr, args: Sequence[Value]) -> Value:
        if node.op == POSITION:
            status = " ".join(self.memory.address(STATUS, affine.ZERO))
            return gather_position(self.a, args[0], node.value, status)
        if node.op == "shuffle":
            return self.a.from_lane(args[0], node.value[0], node.value[1], self._members())
        return self.a.operation("select" if node.op == "choose" else node.op, node.dtype, args)

    def _load(self, node: Expr, points: Sequence[Point], done: Done) -> list[Value]:
        buffer, form = node.value, node.args[0].value
        offsets = [form.substitute(point) for point in points]
        if len(node.args) > 1:
            extras = zip(offsets, self.evaluate(node.args[1], points, done), strict=True)
            return [self.memory.read(buffer, offset, 1, extra) for offset, extra in extras]
        if buffer.space == LOCAL or run_length(buffer, offsets) > 1:
            return self.memory.load(buffer, offsets)
        for var, stored in self.whole.items():
            # An unrolled loop that walks along a row reads it in vectors, which its steps share.
            if form.stride(var) == 1 and buffer not in stored:
                count = math.gcd(VECTOR_BYTES // BYTES[buffer.dtype], var.extent)
                rows = [offset - self.unrolled[var].const for offset in offsets]
                count = math.gcd(*[affine.alignment(row, count) for row in rows])
                step = self.unrolled[var].const % count
                runs = [[offset - step + n for n in range(count)] for offset in offsets]
                return [self.memory.load(buffer, run)[step] for run in runs]
        return self.memory.load(buffer, offsets)

    def _select(
        self, tests: Sequence[Value], sides: Sequence[Expr], points: Sequence[Point], done: Done
    ) -> list[Value]:
        """A side that reads memory is under a branch, since only the side taken may be read."""
        same = len(set(tests)) == 1
        if same and tests[0].text in ("true", "false"):
            return self.evaluate(sides[tests[0].text == "false"], points, done)
        loads = (each for side in sides for each in walk(side) if each.op in ("load", POSITION))
        if all(id(load) in done for load in loads):
            lanes = zip(tests, *[self.evaluate(side, points, done) for side in sides], strict=True)
            return [self.a.apply("select", *args) for args in lanes]
        if not same:
            known = [
                {key: each[n : n + 1] for key, each in done.items()} for n in range(len(points))
            ]
            apart = zip(tests, points, known, strict=True)
            return [self._select([test], sides, [point], own)[0] for test, point, own in apart]
        then, otherwise = (partial(self.evaluate, e, points, ChainMap({}, done)) for e in sides)
        arms = self.f.branches(tests[0].text, {"then": then, "else": otherwise}, "end")
        results = [value._replace(text=self.f.fresh()) for value in arms[0][0]]
        for n, result in enumerate(results):
            self.f.line(phi(result.text, result.type, *[(e[n].text, at) for e, at in arms]))
        return results

    def _whole_under(self, condition: Expr) -> dict[Var, set[Buffer]]:
        used = vars_in(condition)
        return {var: stored for var, stored in self.whole.items() if var not in used}

    def _copies(self, store: Store, points: Sequence[Point], offsets: Sequence[Affine]) -> bool:
        """Starts the store as an asynchronous copy, if it can be one."""
        value, condition = store.value, None
        if value.op == "select" and _is_zero(value.args[2]):
            condition, value = value.args[:2]
        if value.op != "load" or len(value.args) > 1 or value.value.space in (SHARED, LOCAL):
            return False
        sources = [value.args[0].value.substitute(point) for point in points]
        tests = self.evaluate(condition, points, {}) if condition is not None else []
        tests = tests or [literal(True, BOOL)] * len(points)
        count = min(run_length(store.buffer, offsets), run_length(value.value, sources))
        count = count if len(set(tests)) == 1 else 1
        if (nbytes := count * BYTES[value.dtype]) < 4:
            return False
        for n in range(0, len(points), count):
            to, source = (store.buffer, offsets[n]), (value.value, sources[n])
            self.memory.copy(
                self.memory.address(*to), self.memory.address(*source), nbytes, tests[n]
            )
        return True

    def _store(self, store: Store, points: Sequence[Point]) -> None:
        offsets = [store.offset.substitute(point) for point in points]
        if store.deferred and self._copies(store, points, offsets):
            return
        self.memory.store(store.buffer, offsets, self.evaluate(store.value, points, {}))

    def _call(self, call: Call) -> None:
        places = tuple([(buffer, at.substitute(self.unrolled)) for buffer, at in call.places])
        if call.op == tree.BARRIER:
            self.f.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0"))
            self.memory.forget(self.memory.written)
        elif call.op == tree.COMMIT:
            self.f.call("void", "llvm.nvvm.cp.async.commit.group")
        elif call.op == tree.WAIT:
            self.f.call("void", "llvm.nvvm.cp.async.wait.group", ("i32", str(call.in_flight)))
        elif call.op == MMA:
            self.memory.multiply(call._replace(places=places))
        else:
            self.memory.load_matrix(call._replace(places=places))

    def _conditional(self, guard: If) -> None:
        tests = affine.undecided([test.substitute(self.unrolled) for test in guard.tests])
        if not tests:
            self.block(guard.body)
        elif all(test.hi >= 0 for test in tests):
            holds = reduce(lambda a, b: self.a.apply("and", a, b), map(self.test, tests))
            self.f.branches(holds.text, {"then": partial(self.block, guard.body)}, "end")

    def _serial(self, loop: For) -> None:
        extent = loop.var.extent
        with self.f.loop(loop.var, "0", str(extent), extent if loop.kind == HINTED else 1):
            self.memory.forget(self.memory.written)
            self.block(loop.body)

    def _static(self, loop: For) -> None:
        steps = [affine.constant(step) for step in range(loop.var.extent)]
        if tree.is_vector(loop) and isinstance(store := loop.body[0], Store):
            self._store(store, [self.unrolled | {loop.var: step} for step in steps])
            return
        guards = (e.tests for e in tree.statements(loop.body) if isinstance(e, If))
        if not any(loop.var in test.vars for tests in guards for test in tests):
            self.whole[loop.var] = {each for each, writes in tree.accesses(loop.body) if writes}
        for self.unrolled[loop.var] in steps:
            self.block(loop.body)
        del self.unrolled[loop.var]
        self.whole.pop(loop.var, None)

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Store):
                self._store(statement, [self.unrolled])
            elif isinstance(statement, Call):
                self._call(statement)
            elif isinstance(statement, If):
                self._conditional(statement)
            elif isinstance(statement, For):
                (self._serial if statement.kind in (SERIAL, HINTED) else self._static)(statement)


def emit(program: Program) -> Code:
    declarations: dict[str, None] = {}
    functions, launches = [], []
    if any(entry.gathers for entry in program.entries):
        names = program.names | {STATUS: "the status of gathers"}
        program = program._replace(globals=(*program.globals, STATUS), names=names)
    for number, entry in enumerate(program.entries):
        emitter, name = _Emitter(entry, declarations), f"kernel{number}"
        used = emitter.read | emitter.memory.written | ({STATUS} if entry.gathers else set())
        arguments = [n for n, buffer in enumerate(program.globals) if buffer in used]
        bases, tiles, shared_bytes = emitter.memory.bases, list[Tile](), 0
        bases |= {program.globals[n]: f"%buffer{n}" for n in arguments}
        for buffer in entry.buffers:
            if buffer.space == LOCAL:
                kind = f"[{buffer.size} x {ELEMENTS[buffer.dtype]}]"
                bases[buffer] = emitter.f.top(f"alloca {kind}, align {max(BYTES[buffer.dtype], 4)}")
                continue
            tiles.append(tile := Tile(f"{name}_shared{len(tiles)}", shared_bytes, buffer))
            declarations[f"@{tile.symbol} = external addrspace(3) global [0 x i8], align 16"] = None
            start = f"getelementptr i8, {POINTERS[SHARED]} @{tile.symbol}, i64 {tile.start}"
            bases[buffer] = emitter.f.top(start)
            shared_bytes += aligned(buffer.nbytes)
        emitter.block(entry.body)
        grid, block = (tuple([entry.indices[t].extent for t in tags]) for tags in (BLOCKS, THREADS))
        # To LLVM, a barrier could not change what a `noalias` pointer points at.
        both = emitter.read & emitter.memory.written
        parameters = ", ".join(
            f"ptr addrspace(1) {'noalias ' * (program.globals[n] not in both)}%buffer{n}"
            for n in arguments
        )
        # With the block's size ptxas keeps to the registers that a launch can have.
        bounds = f'"nvvm.reqntid"="{",".join(map(str, block))}" "nvvm.minctasm"="1"'
        functions.append(f"; {grid} blocks, with {shared_bytes} bytes of shared memory")
        functions.append(emitter.f.text(f"ptx_kernel void @{name}({parameters}) {bounds}"))
        launches.append(Dispatch(name, grid, block, tuple(arguments), shared_bytes, tuple(tiles)))
    ir = "\n".join([*functions, *declarations, "attributes #0 = { convergent nounwind }\n"])
    return Code(ir, tuple(launches), program.globals, program.names)


@cache
def _nvptx() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The schedule decides which accesses are vectors. This pass takes seconds over a long block.
    llvm.set_option("metaschedule", "-disable-nvptx-load-store-vectorizer")
    return llvm.Target.from_triple(TRIPLE)


@cache
def _machine(architecture: str) -> Any:
    return _nvptx().create_target_machine(cpu=architecture, features=PTX_VERSION, opt=2)


def to_ptx(ir: str, architecture: str) -> str:
    return str(compiled(ir, _machine(architecture), assembly=True))
