"""From a schedule's launches to the objects that the compiled GPU features read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import count
from typing import Any

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Atom, Part, Var
from metaschedule.codegen.compact.export import image, instructions_of
from metaschedule.codegen.cuda import plan
from metaschedule.codegen.cuda.plan import WARP
from metaschedule.codegen.cuda.views import held_by
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTES, INDEX
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.lowering.unrolling import unrolled_copies
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.schedule.stage import (
    BLOCKS,
    INTRINSICS,
    SCOPES,
    THREADS,
    UNROLL,
    VECTOR,
    VTHREAD,
)
from metaschedule.codegen.target import CudaTarget
from metaschedule.cost_model.features.cuda import given
from metaschedule.cost_model.features.cuda.given import WORD, Buffer, Loop


def _encoded(forms: Iterable[Affine], levels: Mapping[Atom, int], code: list[int]) -> list[int]:
    """Adds forms to `code`, as `given.decoded` reads them."""
    for form in forms:
        code += form.const, len(form.terms)
        for atom, k in form.terms.items():
            if type(atom) is Part:
                code += k, atom.by if atom.is_quotient else -atom.by
                _encoded([atom.arg], levels, code)
            else:
                code += k, 0, levels[atom], atom.hi + 1
    return code


def _held() -> list[int]:
    lane, pair, half = Var("lane", WARP), Var("pair", 4), Var("half", 2)
    held = held_by(affine.of(lane), affine.of(pair) * 2 + affine.of(half))
    return _encoded(held, {lane: given.LANE, pair: given.PAIR, half: given.HALF}, [])


HELD = _held()  # the row and the column, in a tile, of a lane's elements


@lru_cache(maxsize=1024)
def _expression(definition: Definition) -> Any:
    nodes, term, scatter = definition.nodes, definition.term, definition.scatter
    axes: dict[Atom, int] = {e: ~n for n, e in enumerate(definition.axes + definition.reduce_axes)}
    converted = [e.args[0] for e in nodes if e.op == "cast" and e.dtype != INDEX]
    casts = [each.value for each in converted if each.op == "load"]
    if term.op == "select" and term.args[2].op == "const" and not term.args[2].value:
        term = term.args[1]
    is_copy = term.op == "load" and len(definition.reads) == 1 and not definition.reducer
    wide = BYTES[definition.term.dtype]
    arithmetic = (
        0.0 if is_copy else (instructions_of(definition) - len(casts)) * (1 + (wide > WORD))
    )
    sides = [side for node in nodes if node.op == "select" for side in node.args[1:]]
    selected = [each.value for side in sides for each in walk(side) if each.op == "load"]
    loads = [
        given.Load(
            _encoded([index or affine.ZERO for index in indices], axes, []),
            [dim for dim, index in enumerate(indices) if not index],
            tensor in casts,
            tensor in selected,
        )
        for tensor, indices in definition.reads
    ]
    return image(given.Expression(
        arithmetic, float(definition.iterations), wide, bool(definition.reducer), is_copy,
        _encoded(scatter.indices if scatter else map(affine.of, definition.axes), axes, []),
        _encoded([node.value for node in nodes if node.op == "test"], axes, []), loads,
    ))  # fmt: skip


@lru_cache(maxsize=16)
def _device(target: CudaTarget) -> Any:
    return image(given.Device(
        int(target.multiprocessors), int(target.registers), int(target.resident_threads),
        int(target.multiprocessor_shared_bytes), int(target.l2_bytes), float(target.multiply_adds),
        float(target.tensor_multiply_adds), float(target.hertz),
        [float(target.bytes_per_cycle(n)) for n in range(4)],
    ))  # fmt: skip


class _Exporter:
    def __init__(self, nests: LoopNest) -> None:
        self.nests = nests
        self.levels: dict[Atom, int] = {}
        self.buffers: dict[str, Buffer] = {}
        self.places: dict[object, int] = {}

    def loops(self, variables: Iterable[Var]) -> list[Loop]:
        return [Loop(self.levels[var], var.extent) for var in variables]

    def add_buffer(self, name: str, home: plan.Home, dtype: str, depth: int) -> None:
        self.buffers[name] = Buffer(
            SCOPES.index(home.space), BYTES[dtype], home.size, depth,
            _encoded(home.box.base, self.levels, []), [*home.box.extents], [*home.strides],
            self.loops(home.virtual), [*map(THREADS.index, home.threads)],
        )  # fmt: skip

    def add_stage(self, role: plan.Role) -> None:
        levels, stage = self.levels, role.nest.stage
        levels.update(zip(role.nest.vars, count(given.FIRST_LOOP + len(levels))))
        if role.intrinsic:
            tile = [var for var, e in role.nest.loops if e.kind in INTRINSICS and e.spatial]
            levels.update(zip(tile, (-1, -2), strict=False))
        depth = len(self.nests.storage(stage.name).outer)
        for name in (stage.name, *stage.definition.states):
            self.add_buffer(name, role.home, stage.definition.dtype, depth)

    def role(self, launch: plan.Launch, role: plan.Role) -> given.Role:
        nest, levels, outer = role.nest, self.levels, len(role.nest.outer)
        stage, definition = nest.stage, nest.stage.definition
        in_sequence, bound, tensorized = list[Loop](), list[Loop](), list[Loop]()
        for depth, (var, loop) in enumerate(loops := (*nest.outer, *nest.loops)):
            own, kind = depth >= outer, loop.kind
            if not var.hi or kind == VTHREAD or kind in BLOCKS:
                continue
            made = Loop(levels[var], var.extent, 1, depth, own and loop.reduces)
            if kind in THREADS:
                made.dim = THREADS.index(kind)
                bound += [made] * (own or role.around.get(kind) is var)
            elif kind in INTRINSICS:
                tensorized.append(made)
            else:
                in_sequence.append(made)
                if kind == UNROLL:
                    made.copies = unrolled_copies(var.extent, loop.unroll_factor or 0)
                elif kind == VECTOR:
                    step, few = plan.vector_steps(definition.dtype, var.extent)
                    made.copies, made.is_vector = var.extent if few else step, own
        exchanges = 0
        if role.reduced:
            size, neighbours = launch.group(role)
            shuffles = (min(size, WARP) - 1).bit_length() * neighbours
            exchanges = shuffles + launch.partials(role) + (not neighbours)
        return given.Role(
            _expression(definition), self.buffers[stage.name],
            [self.buffers[tensor] for tensor, _ in definition.reads],
            _encoded([nest.point[e] for e in definition.axes + definition.reduce_axes], levels, []),
            _encoded(nest.guards, levels, []), outer, outer + nest.init_depth(),
            self.places.setdefault(stage.attachment, len(self.places)),
            in_sequence, bound, tensorized,
            [Loop(levels[var], var.extent, var.extent, len(loops)) for var in role.virtual],
            self.loops(role.slots if definition.reducer else ()),
            (None, *INTRINSICS).index(role.intrinsic), role.accumulators, launch.elements(role),
            launch.buffers(role), exchanges, bool(launch.exchanged(role)),
        )  # fmt: skip

    def launch(self, launch: plan.Launch) -> given.Launch:
        grid = {loop.kind: var for var, loop in launch.root.nest.loops if loop.kind in BLOCKS}
        return given.Launch(
            [self.role(launch, role) for role in launch.roles.values()],
            self.loops([grid[tag] for tag in sorted(grid)]),
            [*launch.block], launch.blocks, launch.warps, launch.shared_bytes,
        )  # fmt: skip


def kernel_of(nests: LoopNest, target: CudaTarget) -> given.Kernel:
    """Raises `ScheduleError` for what the target could not run."""
    graph, launches, exporter = nests.graph, plan.launches(nests), _Exporter(nests)
    for name in graph.inputs:
        shape, dtype = graph.tensor_type(name)
        exporter.add_buffer(name, plan.argument_home(shape), dtype, 0)
    for launch in launches:
        plan.check_limits(launch, target)
        for role in launch.roles.values():
            exporter.add_stage(role)
    nbytes = sum(
        [e.elements * e.size for e in exporter.buffers.values() if e.scope == given.GLOBAL]
    )
    return given.Kernel(
        _device(target), [exporter.launch(each) for each in launches], len(graph.stages),
        nbytes <= target.l2_bytes, float(target.roofline_seconds(graph.workload)),
    )  # fmt: skip
