"""Prints a lowered program as LLVM IR, statement by statement.

Reading guide. `emit` writes the module, and an `_Emitter` writes each function. The entry point is
`kernel(arguments, scratch, launch)`; `entries` adds those for constants. `arguments` lists the
buffers, and `scratch` holds the temporaries.

Accumulators are SSA values in `registers`, joined by phis at branches and loops. A vector loop sets
`lanes`, and `memory` turns its accesses into vector loads and stores. A parallel loop becomes a
function `task(context, begin, end, thread)`, which is handed to the runtime's `launch`. An entry
returns the status of its gathers, which its tasks report to a word on its stack.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.cpu import entries, foreign
from metaschedule.codegen.cpu.arithmetic import CpuArithmetic
from metaschedule.codegen.cpu.entries import Scratch
from metaschedule.codegen.cpu.memory import (
    MOST_LANES,
    NOWHERE,
    Lanes,
    Memory,
    can_transpose,
    padded_bytes,
)
from metaschedule.codegen.ir.arithmetic import Value, gather_position, literal
from metaschedule.codegen.ir.function import Function, phi
from metaschedule.codegen.language.dtypes import INDEX
from metaschedule.codegen.language.expr import POSITION, Expr
from metaschedule.codegen.language.words import WORD
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.elementary import LDEXP, expansion
from metaschedule.codegen.lowering.side_by_side import side_by_side
from metaschedule.codegen.lowering.tree import Block, Buffer, For, If, Program, Store
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.codegen.schedule.intrinsic import Intrinsic
from metaschedule.codegen.schedule.stage import PARALLEL, UNROLL, VECTOR
from metaschedule.codegen.target import CpuTarget

Slots = dict[tuple[Buffer, int], Value]
STATUS = Buffer("int64", 1, tree.STACK)
_NEED_FUSING = ("sin", "cos", "pow")  # in float64, and not every CPU has a fused multiply-add


class Code(NamedTuple):
    ir: str
    scratch: dict[str, Scratch]  # for each entry
    packed_bytes: int


class _Module:
    def __init__(self, program: Program, target: CpuTarget) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self.gathers = program.gathers
        self.tasks: list[str] = []
        self.intrinsics: dict[Intrinsic, None] = {}
        body = program.body + (program.packing.body if program.packing else ())
        loops = (each for each in tree.statements(body) if isinstance(each, For))
        self.has_hints = any(loop.kind == tree.HINTED for loop in loops)


class _Frame:
    """Where the temporaries of a function and of its tasks are."""

    def __init__(self, temporaries: Sequence[Buffer]) -> None:
        self.temporaries = temporaries
        self.offsets: dict[Buffer, int] = {}
        sizes = [0, 0]
        for buffer in temporaries:
            if buffer.space == tree.SCRATCH:
                self.offsets[buffer] = sizes[buffer.private]
                sizes[buffer.private] += padded_bytes(buffer)
        self.scratch = Scratch(*[entries.rounded_up(size, entries.PAGE) for size in sizes])


class _Emitter:
    """Writes one function."""

    def __init__(self, module: _Module, frame: _Frame) -> None:
        self.module, self.frame = module, frame
        self.f = Function(module.declarations)
        self.a = CpuArithmetic(self.f, module.target)
        self.memory = Memory(self.a, module.target)
        self.unrolled: dict[Var, Affine] = {}
        self.quads: tuple[Var, ...] = ()  # unrolled loops whose steps all run, in whole fours
        self.lanes = Lanes()
        self.registers: Slots = {}
        self.run_of = cache(side_by_side)

    def allocate(self, base: str, private: bool) -> None:
        for buffer in self.frame.temporaries:
            if buffer.private == private:
                self.memory.bases[buffer] = self.f.top(
                    f"alloca [{padded_bytes(buffer)} x i8], align {LINE}"
                    if buffer.space == tree.STACK
                    else f"getelementptr i8, ptr {base}, i64 {self.frame.offsets[buffer]}"
                )

    def fixed(self, form: Affine) -> Affine:
        return form.substitute(self.unrolled) if self.unrolled else form

    def evaluate(self, node: Expr, lanes: Lanes, done: MutableMapping[int, Value]) -> Value:
        if id(node) not in done:
            done[id(node)] = self._evaluate(node, lanes, done)
        return done[id(node)]

    def _evaluate(self, node: Expr, lanes: Lanes, done: MutableMapping[int, Value]) -> Value:
        op = node.op
        if op == "load":
            buffer, offset = node.value, self.fixed(node.args[0].value)
            if buffer.space == tree.REGISTER:
                return self.registers[buffer, offset.const]
            extra = self.evaluate(node.args[1], lanes, done) if len(node.args) > 1 else None
            for var in self.quads if extra is None else ():
                if node.args[0].value.stride(var) == 1 and can_transpose(buffer, offset, lanes):
                    column = self.unrolled[var].const % 4
                    return self.memory.load_transposed(buffer, offset - column, column, lanes)
            return self.memory.load(buffer, offset, extra, lanes)
        if op == "const":
            return literal(node.value, node.dtype)
        if op == "index":
            return self.memory.index(self.fixed(node.value), lanes)
        if op == "test":
            return self.memory.test(self.fixed(node.value), lanes)
        if op == "select":
            return self._select(node, lanes, done)
        if op == "fold":
            reducer, var = node.value
            value = self.evaluate(node.args[0], Lanes(var, var.extent), {})
            while value.lanes > 1:
                halves = range(value.lanes // 2), range(value.lanes // 2, value.lanes)
                value = self.a.apply(reducer, *(self.a.shuffle(value, half) for half in halves))
            return value
        if op == WORD and (words := self._words(node, lanes)):
            return words
        args = [self.evaluate(arg, lanes, done) for arg in node.args]
        if op == POSITION:
            status, where = f"ptr {self.memory.bases[STATUS]}", partial(self.memory.where, lanes)
            return gather_position(self.a, args[0], node.value, status, where)
        if op == LDEXP and (scaled := self.a.ldexp(*args[:2])):
            return scaled
        is_libms = node.dtype == "float64" and op in _NEED_FUSING
        if not is_libms and (expanded := expansion(op, node.dtype)):
            return self.evaluate(expanded.value, lanes, expanded.given(args))
        return self.a.operation(op, node.dtype, args)

    def _words(self, node: Expr, lanes: Lanes) -> Value | None:
        """Evaluates all the parts of the words as one vector, if they allow that."""
        run, count = self.run_of(node, lanes.var), len(node.args)
        if run is None or run.var.extent > MOST_LANES:
            return None
        parts = self.memory.divided(lanes, run.var, count)
        value = self.evaluate(run.element, parts, {})
        return self.a.words(self.a.widen(value, parts.width), count)

    def _select(self, node: Expr, lanes: Lanes, done: MutableMapping[int, Value]) -> Value:
        """Evaluates both sides, each with its loads masked, so that there is no branch."""
        test = self.evaluate(node.args[0], lanes, done)
        if test.text in ("true", "false"):
            return self.evaluate(node.args[1 if test.text == "true" else 2], lanes, done)
        sides = [
            self.evaluate(side, self.memory.masked(lanes, holds), ChainMap({}, done))
            for side, holds in zip(node.args[1:], (test, self.a.apply("not", test)), strict=True)
        ]
        return self.a.apply("select", test, *sides)

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Store):
                self._store(statement)
            elif isinstance(statement, If):
                self._conditional(statement.tests, statement.body, statement.otherwise)
            elif isinstance(statement, For):
                kinds = {UNROLL: self._unroll, VECTOR: self._vector, PARALLEL: self._parallel}
                kinds.get(statement.kind, self._serial)(statement)
            elif isinstance(statement, tree.Registers):
                self.block(statement.body)
                self.registers = {
                    k: v for k, v in self.registers.items() if k[0] not in statement.buffers
                }

    def _call(self, store: Store) -> None:
        (intrinsic, strides), args = store.value.value, list[tuple[str, str]]()
        places = [(load.value, load.args[0].value) for load in store.value.args]
        for (buffer, at), steps in zip([*places, store[:2]], strides, strict=True):
            args.append(("ptr", self.memory.address(buffer, self.fixed(at))))
            args += [("i64", str(step)) for step in steps]
        self.module.intrinsics[intrinsic] = None
        self.f.call("void", foreign.symbol_of(intrinsic), *args)
        self.memory.forget(store.buffer)

    def _store(self, store: Store) -> None:
        offset = self.fixed(store.offset)
        if store.value.op == tree.PREFETCH:
            return self.memory.prefetch(store.buffer, offset, writes=store.value.value)
        if store.value.op == tree.CALL:
            return self._call(store)
        value = self.evaluate(store.value, self.lanes, {})
        if store.buffer.space == tree.REGISTER:  # idle lanes hold anything, and are never stored
            self.registers[store.buffer, offset.const] = self.a.widen(value, self.lanes.width)
        else:
            self.memory.store(store.buffer, offset, value, self.lanes)

    def _conditional(self, given: Sequence[Affine], body: Block, otherwise: Block = ()) -> None:
        tests = affine.undecided(map(self.fixed, given))
        if any(test.hi < 0 for test in tests):
            self.block(otherwise)
            return
        outside = self.lanes
        uniform = [self.memory.test(test, outside) for test in tests if outside.stride(test) == 0]
        for test in tests:
            if outside.stride(test) != 0:
                assert not otherwise
                self.lanes = self.memory.masked(self.lanes, self.memory.test(test, outside))
        if uniform:
            self._branch(reduce(lambda a, b: self.a.apply("and", a, b), uniform), body, otherwise)
        else:
            self.block(body)
        self.lanes = outside

    def _branch(self, test: Value, body: Block, otherwise: Block) -> None:
        def arm(block: Block, before: Slots = self.registers) -> Slots:
            self.registers = dict(before)
            self.block(block)
            return self.registers

        arms = {"then": partial(arm, body), "else": partial(arm, otherwise)}
        self._merge(self.f.branches(test.text, arms, "merge"))

    def _merge(self, arms: Sequence[tuple[Slots, str]]) -> None:
        self.registers = {key: value for slots, _ in arms for key, value in slots.items()}
        for key, value in self.registers.items():
            sources = [(e[key].text if key in e else "zeroinitializer", at) for e, at in arms]
            if sources[0][0] != sources[1][0]:
                self.registers[key] = value._replace(text=self.f.fresh())
                self.f.line(phi(self.registers[key].text, value.type, *sources))

    def _unroll(self, loop: For) -> None:
        outside = self.quads
        if loop.var.extent % 4 == 0 and not tree.is_tested(loop):
            self.quads = (loop.var, *outside)
        for step in range(loop.var.extent):
            self.unrolled[loop.var] = affine.constant(step)
            self._conditional(loop.limits, loop.body)
        del self.unrolled[loop.var]
        self.quads = outside

    def _vector(self, loop: For) -> None:
        active, rest = loop.var.extent, []
        for test in map(self.fixed, loop.limits):
            if test.vars == (loop.var,) and (stride := test.stride(loop.var)) and stride < 0:
                active = min(active, test.const // -stride + 1)
            else:
                rest.append(test)
        if active > 0:
            self.lanes = Lanes(loop.var, active)
            self._conditional(rest, loop.body)
            self.lanes = Lanes()

    def _serial(self, loop: For, begin: str = "0", end: str | None = None) -> None:
        f, var = self.f, loop.var
        first, stop = Value(begin, INDEX), Value(end or str(var.extent), INDEX)
        tests, may_be_empty = [], False
        for test in affine.undecided(map(self.fixed, loop.limits)):
            stride = test.stride(var)
            if not stride or self.lanes.stride(test) != 0:
                tests.append(test)
                continue
            steps = test.plus(affine.of(var), -stride) // abs(stride)
            if stride > 0:
                first = self.a.apply("max", first, Value(f.index(-steps).text, INDEX))
            else:
                stop = self.a.apply("min", stop, Value(f.index(steps + 1).text, INDEX))
            may_be_empty = True
        entry, before = f.block, self.registers
        copies = var.extent if loop.kind == tree.HINTED else 1 if self.module.has_hints else None
        with f.loop(var, first.text, stop.text, copies, may_be_empty) as phis:
            carried = {key: value._replace(text=f.fresh()) for key, value in before.items()}
            self.registers = dict(carried)
            self._conditional(tests, loop.body)
            last = f.block
        for key, value in carried.items():
            sources = (before[key].text, entry), (self.registers[key].text, last)
            phis.append(phi(value.text, value.type, *sources))
        if may_be_empty:
            self._merge([(before, entry), (self.registers, last)])

    def _parallel(self, loop: For) -> None:
        module, task = self.module, _Emitter(self.module, self.frame)
        task.unrolled = dict(self.unrolled)
        variables = self.f.variables()
        context = self.f.top(f"alloca [{1 + len(self.memory.bases) + len(variables)} x i64]")
        count = 0

        def passed(kind: str, text: str) -> str:
            nonlocal count
            slot = self.f.value(f"getelementptr i64, ptr {context}, i64 {count}")
            self.f.line(f"store {kind} {text}, ptr {slot}")
            source = task.f.top(f"getelementptr i64, ptr %context, i64 {count}")
            count += 1
            return task.f.top(f"load {kind}, ptr {source}")

        task.memory.bases = {each: passed("ptr", base) for each, base in self.memory.bases.items()}
        for var, text in variables.items():
            task.f.define(var, passed("i64", text))
        own = task.f.top(f"mul i64 %thread, {self.frame.scratch.own}")
        start = task.f.top(f"add i64 {own}, {self.frame.scratch.shared}")
        scratch = task.f.top(f"getelementptr i8, ptr {passed('ptr', '%scratch')}, i64 {start}")
        task.allocate(scratch, private=True)
        task._serial(loop, "%begin", "%end")
        name = f"@task{len(module.tasks)}"
        signature = f"internal void {name}(ptr %context, i64 %begin, i64 %end, i64 %thread)"
        module.tasks.append(task.f.text(signature))
        self.f.line(
            f"call void %launch(ptr {name}, ptr {context}, i64 {loop.var.extent}, "
            f"i64 {module.target.cores})"
        )
        joined = self.f.fresh("joined")  # a new block, so that no load from before is reused
        self.f.line(f"br label %{joined}")
        self.f.label(joined)


def _function(
    module: _Module, name: str, arguments: Sequence[Buffer], part: Program | tree.Packing
) -> tuple[str, Scratch]:
    main = _Emitter(module, _Frame(part.temporaries))
    for number, buffer in enumerate(arguments):
        slot = main.f.top(f"getelementptr ptr, ptr %arguments, i64 {number}")
        main.memory.bases[buffer] = main.f.top(f"load ptr, ptr {slot}")
    main.allocate("%scratch", private=False)
    if module.gathers:
        main.memory.bases[STATUS] = main.f.top("alloca i64")
        main.f.line(f"store i64 0, ptr {main.memory.bases[STATUS]}")
    main.block(part.body)
    word = main.memory.bases.get(STATUS)
    status = main.f.value(f"load i64, ptr {word}") if word else "0"
    linkage = "" if name == entries.WHOLE else "internal "
    signature = f"{linkage}i64 @{name}{entries.PARAMETERS}"
    return main.f.text(signature, f"i64 {status}"), main.frame.scratch


def emit(program: Program, target: CpuTarget) -> Code:
    module = _Module(program, target)
    if packing := program.packing:
        arguments = program.arguments + packing.results
        ahead, for_ahead = _function(module, entries.AHEAD, arguments, packing)
        rest, for_rest = _function(module, entries.REST, arguments, program)
        entry_points = entries.Entries(program.arguments, packing, module.declarations)
        functions = [*entry_points.functions(), ahead, rest]
        scratch, packed_bytes = entry_points.scratch(for_ahead, for_rest), entry_points.packed_bytes
    else:
        kernel, needed = _function(module, entries.WHOLE, program.arguments, program)
        functions, scratch, packed_bytes = [kernel], {entries.WHOLE: needed}, 0
    bits = 8 * target.vector_bytes
    attributes = f'attributes #0 = {{ nounwind "prefer-vector-width"="{bits}" }}'
    parts = [NOWHERE, *functions, *module.tasks, "\n".join(module.declarations), attributes]
    ir = foreign.linked("\n\n".join(parts) + "\n", list(module.intrinsics), target)
    return Code(ir, scratch, packed_bytes)
