"""The stages, loops, accesses and strides of a schedule, as tables without padding.

Each stage's rows are cached by its `Nest`, so a step rebuilds only the stages that it has changed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.language.definition import Definition, Read
from metaschedule.codegen.language.dtypes import BYTES, FLOATS, Array, fields
from metaschedule.codegen.language.expr import TRANSCENDENTAL
from metaschedule.codegen.schedule import stage as kinds
from metaschedule.codegen.schedule.bounds import Box, LoopNest, Nest, pitches, whole
from metaschedule.codegen.schedule.precompute import precomputed
from metaschedule.codegen.schedule.relations import root_extents
from metaschedule.codegen.schedule.stage import Loop, Split, Stage
from metaschedule.codegen.target import Target
from metaschedule.envs.graph.columns import (
    COLUMNS,
    AccessRow,
    AnyLoopRow,
    PresentLoopRow,
    StageRow,
    StrideRow,
    remainder,
    scaled,
)
from metaschedule.envs.graph.sizes import Sizes

Place: TypeAlias = Sequence[Affine | None]  # the indices of one read or write
Motion: TypeAlias = tuple[int, int, bool]
_DIMENSIONS = {tag: (1 + n % 3) / 3 for n, tag in enumerate(kinds.BLOCKS + kinds.THREADS)}
_NOT_OPERATIONS = ("index", "test", "const", "load")
_CONSTANT, _ORDER = map(StageRow._fields.index, ("is_constant", "order"))


class Buffer(NamedTuple):
    box: Box
    pitches: tuple[int, ...]  # its size, and then the stride of each dimension
    shape: tuple[int, ...]  # of the whole tensor


def _whole_buffer(shape: tuple[int, ...]) -> Buffer:
    return Buffer(whole(shape), tuple(pitches(shape)), shape)


def table(name: str, rows: Sequence[Sequence[float]]) -> Array:
    """Features are cut off at 1."""
    is_links, width = name.endswith("_links"), len(COLUMNS[name])
    found = np.fromiter(
        chain.from_iterable(rows), np.int32 if is_links else np.float32, len(rows) * width
    ).reshape(-1, width)
    return found if is_links else np.minimum(found, 1, out=found)


def _tensor(shape: tuple[int, ...], dtype: str, size: int, target: Target) -> dict[str, float]:
    nbytes, (near, far, _) = size * sum(BYTES[e] for e in fields(dtype)), target.on_chip_bytes
    return {
        "element_bytes": BYTES[dtype] / 8,
        "is_float": dtype in FLOATS,
        "rank": len(shape) / 32,
        "elements": scaled(math.prod(shape), 40),
        "buffer_bytes": scaled(nbytes, 40),
        "footprint_l1": nbytes / (nbytes + near),
        "footprint_l2": nbytes / (nbytes + far),
    }


@lru_cache(maxsize=1024)
def _input(shape: tuple[int, ...], dtype: str, target: Target) -> tuple[StageRow, Buffer]:
    row = StageRow(**_tensor(shape, dtype, math.prod(shape), target), is_input=1)
    return row, _whole_buffer(shape)


@lru_cache(maxsize=1024)
def _computation(definition: Definition) -> dict[str, float]:
    counts = Counter(node.op for node in definition.nodes)
    return {
        "is_sum": definition.reducer == "add",
        "is_other_reduction": definition.reducer not in (None, "add"),
        "is_scan": bool(definition.states),
        "is_copy": definition.term.op == "load" and not definition.reducer,
        "operations": scaled(sum(n for op, n in counts.items() if op not in _NOT_OPERATIONS), 12),
        "divisions": scaled(sum(counts[op] for op in ("div", "floordiv", "mod", "sqrt")), 8),
        "functions": scaled(sum(counts[op] for op in TRANSCENDENTAL), 8),
        "conditions": scaled(counts["select"] + counts["test"], 8),
        "iterations": scaled(definition.iterations, 48),
    }


def _stage(nest: Nest, buffer: Buffer, is_output: bool, target: Target) -> StageRow:
    stage, definition = nest.stage, nest.stage.definition
    executed = math.prod([var.extent for var, _ in (*nest.outer, *nest.loops)])
    return StageRow(
        **_tensor(definition.stored_shape, definition.dtype, buffer.pitches[0], target),
        **_computation(definition),
        is_output=is_output,
        executed=scaled(executed, 48),
        recompute=scaled(executed / definition.iterations - 1, 12),
        guards=scaled(len(nest.guards), 6),
        is_producer=bool(stage.computed_at),
        is_follower=bool(stage.attachment and stage.attachment.after),
        is_shared=stage.scope == kinds.SHARED,
        is_local=stage.scope == kinds.LOCAL,
        is_fragment=stage.scope == kinds.FRAGMENT,
        is_padded=stage.settings.is_padded,
        is_rolling=stage.settings.rolls,
        buffers=(stage.settings.buffers - 1) / 8,
    )


class _Origin(NamedTuple):
    """How a loop came to be, and what became of it."""

    is_spatial: bool
    is_reduction: bool
    part: int  # its place among the axes, or among the children of its split
    is_axis: bool = False
    split_from: str | None = None
    fused_into: str | None = None
    fused_part: int = 0


def _origins(stage: Stage) -> dict[str, _Origin]:
    """Each axis is followed by what was made of it, so the order of the moves does not show."""
    rank, axes = len(stage.definition.axes), stage.definition.axis_names
    made: dict[str, Sequence[str]] = {}
    found = {name: _Origin(n < rank, n >= rank, n, True) for n, name in enumerate(axes)}
    for relation in stage.relations:
        if isinstance(relation, Split):
            parent, made[relation.parent] = found[relation.parent], relation.children
            for n, child in enumerate(relation.children):
                found[child] = _Origin(*parent[:2], n, split_from=relation.parent)
        else:
            parts = [found[each] for each in relation.parts]
            made.update(dict.fromkeys(relation.parts[-1:], (relation.fused,)))
            for n, (name, part) in enumerate(zip(relation.parts, parts, strict=True)):
                found[name] = part._replace(fused_into=relation.fused, fused_part=n)
            sorts = any(e.is_spatial for e in parts), any(e.is_reduction for e in parts)
            found[relation.fused] = _Origin(*sorts, 0)
    ordered, pending = {}, [*reversed(axes)]
    while pending:
        name = pending.pop()
        ordered[name] = found[name]
        pending += reversed(made.get(name, ()))
    return ordered | found  # which adds the unit loops


def _fill(extent: int, step: int) -> float:
    return extent / (extent + -extent % step)


@lru_cache(maxsize=4096)
def _any_loop(
    origin: _Origin, extent: int, full_extent: int, is_guarded: bool, lanes: int, units: int
) -> AnyLoopRow:
    return AnyLoopRow(
        extent=scaled(extent, 32),
        remainder=remainder(extent),
        full_extent=scaled(full_extent, 32),
        full_remainder=remainder(full_extent),
        vector_use=_fill(extent, lanes),
        job_balance=_fill(extent, units),
        is_spatial=origin.is_spatial,
        is_reduction=origin.is_reduction,
        is_axis=origin.is_axis,
        part=scaled(origin.part, 6),
        fused_part=scaled(origin.fused_part, 6),
        is_guarded=is_guarded,
    )


@lru_cache(maxsize=4096)
def _present_loop(
    loop: Loop, depth: int, height: int, outer: int, inner: int, starts_reduction: bool
) -> PresentLoopRow:
    return PresentLoopRow(
        is_present=1,
        depth=scaled(depth, 7),
        height=scaled(height, 7),
        is_outermost=not depth,
        is_innermost=not height,
        outer_iterations=scaled(outer, 40),
        inner_iterations=scaled(inner, 40),
        is_time=loop.is_time,
        is_parallel=loop.kind == kinds.PARALLEL,
        is_vectorized=loop.kind == kinds.VECTOR,
        is_unrolled=loop.kind == kinds.UNROLL,
        is_block=loop.kind in kinds.BLOCKS,
        is_thread=loop.kind in kinds.THREADS,
        is_virtual_thread=loop.kind == kinds.VTHREAD,
        is_tensorized=loop.kind in (*kinds.INTRINSICS, kinds.REPLACED),
        dimension=_DIMENSIONS.get(loop.kind, 0),
        unroll_factor=scaled(loop.unroll_factor or 0, 12),
        pragma=scaled(sum(each.value + 1 for each in loop.pragmas), 12),
        prefetches=scaled(sum(each.offset for each in loop.prefetches), 12),
        starts_reduction=starts_reduction,
    )


def _loops(nest: Nest, target: Target) -> tuple[dict[str, _Origin], Array]:
    """The present loops come first, from the outermost in."""
    stage, full = nest.stage, root_extents(nest.stage)
    origins = dict.fromkeys(stage.loops.positions, _Origin(False, False, 0)) | _origins(stage)
    lanes, units = target.lanes(stage.definition.dtype), target.parallel_units
    rows = [
        _any_loop(origin, nest.extents[name], full[name], name in nest.overflows, lanes, units)
        for name, origin in origins.items()
    ]
    outer = math.prod([var.extent for var, _ in nest.outer])
    inner = math.prod([var.extent for var in nest.vars])
    present = [PresentLoopRow()] * len(rows)
    for n, (var, loop) in enumerate(nest.loops):
        inner, height = inner // var.extent, len(nest.loops) - 1 - n
        present[n] = _present_loop(loop, n, height, outer, inner, loop.name == stage.init_before)
        outer *= var.extent
    return origins, table("loops", [a + b for a, b in zip(rows, present, strict=True)])


def _value(form: Affine, var: Var | None, at: int) -> int:
    """That of a form, where `var` is `at` and every other variable is 0."""
    total = form.const
    for atom, k in form.terms.items():
        if atom is var:
            total += k * at
        elif isinstance(atom, Part):
            total += k * divmod(_value(atom.arg, var, at), atom.by)[not atom.is_quotient]
    return total


def _motions(address: Affine) -> dict[Var, Motion]:
    """For each variable: how far its first step moves the address, how far its last iteration is
    from its first, and whether its steps differ."""
    uneven = {var for atom in address.terms if isinstance(atom, Part) for var in atom.vars}
    found = {}
    start = _value(address, None, 0) if uneven else 0
    for var in address.vars:
        if var in uneven:
            found[var] = _value(address, var, 1) - start, _value(address, var, var.hi) - start, True
        else:
            found[var] = address.terms[var], address.terms[var] * var.hi, False
    return found


@lru_cache(maxsize=4096)
def _stride(step: int, reach: int, is_irregular: bool, is_of_axis: bool) -> StrideRow:
    return StrideRow(
        stride=scaled(abs(step), 32),
        reach=scaled(abs(reach), 32),
        is_contiguous=step == 1,
        is_backward=step < 0,
        is_irregular=is_irregular,
        is_of_axis=is_of_axis,
    )


def _addresses(buffer: Buffer, places: Sequence[Place]) -> list[Affine]:
    """An index that is read from memory counts as 0."""
    box, strides = buffer.box, buffer.pitches[1:]
    is_shifted = box.ring is not None or any(each.terms for each in box.base)
    points = ([at or affine.ZERO for at in each] for each in places)
    return [affine.strided(box.local(each) if is_shifted else each, strides) for each in points]


def _joint_motions(addresses: Sequence[Affine]) -> dict[Var, Motion]:
    """Where reads move differently with a loop, the longest stride stands for them."""
    motions, still = _motions(addresses[0]), (0, 0, False)
    for other in {Affine(e.terms) for e in addresses[1:] if e.terms != addresses[0].terms}:
        more = _motions(other)
        for var in motions.keys() | more.keys():
            if (a := motions.get(var, still)) != (b := more.get(var, still)):
                motions[var] = *max(a[:2], b[:2], key=lambda e: (abs(e[0]), e)), True
    return motions


def _places(written: Place, reads: Sequence[Read]) -> list[list[Place]]:
    """The indices of each access: the write, and then the reads of each source."""
    found: dict[str, list[Place]] = {}
    for tensor, indices in reads:
        found.setdefault(tensor, []).append(indices)
    return [[written], *found.values()]


@lru_cache(maxsize=1024)
def _axis_strides(
    definition: Definition, shapes: tuple[tuple[int, ...], ...]
) -> list[tuple[int, str, StrideRow]]:
    """How each access moves through its whole tensor with each axis. The strides of the loops show
    only a part of that, where a stage is computed a tile at a time."""
    scatter, axes = definition.scatter, definition.axes + definition.reduce_axes
    written = scatter.indices if scatter else [affine.of(each) for each in definition.axes]
    return [
        (n, axis.name, _stride(*motions[axis], True))
        for n, places in enumerate(_places(written, definition.reads))
        for motions in [_joint_motions(_addresses(_whole_buffer(shapes[n]), places))]
        for axis in axes
        if axis in motions and axis.hi
    ]


class _Rows(NamedTuple):
    """Those of one stage."""

    stage: StageRow
    origins: dict[str, _Origin]
    loops: Array
    accesses: Array
    strides: Array
    by_level: list[tuple[int, int]]  # for a loop's stride, its access and that loop's nesting level
    by_axis: list[tuple[int, str, StrideRow]]  # these strides follow those


@lru_cache(maxsize=256)
def _rows(nest: Nest, buffers: tuple[Buffer, ...], is_output: bool, target: Target) -> _Rows:
    """`buffers` are the stage's own, and those of its sources."""
    levels = [*[var for var, _ in nest.outer], *nest.vars]
    innermost = next((var for var in reversed(nest.vars) if var.hi), None)
    accesses, strides, by_level = [], [], []
    for n, places in enumerate(_places(nest.stored_at, nest.reads)):
        addresses = _addresses(buffers[n], places)
        motions, offsets = _joint_motions(addresses), [each.const for each in addresses]
        step = motions[innermost][0] if innermost in motions else 0
        accesses.append(
            AccessRow(
                is_write=not n,
                is_gather=any(at is None for each in places for at in each),
                loads=scaled(len(places) * bool(n), 10),
                spread=scaled(max(offsets) - min(offsets), 32),
                innermost_stride=scaled(abs(step), 32),
                order=scaled(n, 6),
            )
        )
        for level, var in enumerate(levels):
            if var in motions:
                strides.append(_stride(*motions[var], False))
                by_level.append((n, level))
    by_axis = _axis_strides(nest.stage.definition, tuple([each.shape for each in buffers]))
    return _Rows(
        _stage(nest, buffers[0], is_output, target),
        *_loops(nest, target),
        table("accesses", accesses),
        table("strides", strides + [row for _, _, row in by_axis]),
        by_level,
        by_axis,
    )


class Nodes:
    """A schedule's tables, and the number of each node by its name.

    Node 0 is the program. The padded tables of stages, loops and accesses follow, in that order.

    Attributes:
        stages: By the name of a stage, an input or a scan's state.
        loops: By the stage's name, and then the loop's.
        accesses: By the stage's name, and then the tensor's. A stage's own name is its write.
        memo: For results that depend only on the schedule.
    """

    def __init__(self, nests: LoopNest, target: Target, sizes: Sizes) -> None:
        self.graph = graph = nests.graph
        self.memo: dict[Any, Any] = {}
        inputs, all_nests = graph.inputs, nests.all()
        names = [*inputs, *graph.stages]
        self.stages = {name: 1 + n for n, name in enumerate(names)}
        stage_rows, buffers = [], {}
        for name in inputs:
            row, buffers[name] = _input(*graph.tensor_type(name), target)
            stage_rows.append(row)
        for name, stage in graph.stages.items():
            box, shape = nests.storage(name).box, stage.definition.stored_shape
            for each in (name, *stage.definition.states):
                buffers[each] = Buffer(box, tuple(pitches(box.extents, stage)), shape)
                self.stages[each] = self.stages[name]

        self.loops: dict[str, dict[str, int]] = {}
        self.accesses: dict[str, dict[str, int]] = {}
        parts, loop, access = [], 1 + sizes.stages, 1 + sizes.stages + sizes.loops
        for name, nest in zip(graph.stages, all_nests, strict=True):
            tensors = (name, *nest.stage.definition.sources)
            own = tuple([buffers[each] for each in tensors])
            parts.append(rows := _rows(nest, own, name in graph.outputs, target))
            self.loops[name] = {each: n for n, each in enumerate(rows.origins, loop)}
            self.accesses[name] = {each: n for n, each in enumerate(tensors, access)}
            loop, access = loop + len(rows.origins), access + len(tensors)

        stages = table("stages", stage_rows + [each.stage for each in parts])
        stages[:, _ORDER] = np.arange(len(names)) / len(names)
        if constants := precomputed(graph):
            stages[:, _CONSTANT] = [name in constants for name in names]
        self.tables = {"stages": stages} | self._links(all_nests, parts)
        for key in ("loops", "accesses", "strides"):
            self.tables[key] = np.concatenate([getattr(each, key) for each in parts])

    def _around(self, nest: Nest) -> list[int]:
        """The nodes of the loops around a stage's statement, from the outermost in."""
        first = next(iter(self.loops[nest.stage.name].values()), 0)
        outer = self._around(nest.host)[: len(nest.outer)] if nest.host else []
        return [*outer, *range(first, first + len(nest.vars))]

    def _links(self, nests: Sequence[Nest], parts: Sequence[_Rows]) -> dict[str, Array]:
        links: dict[str, list[tuple[int, ...]]] = {
            "stages_links": [(0, 0)] * len(self.graph.workload.inputs),
            "loops_links": [],
            "accesses_links": [],
            "strides_links": [],
        }
        for nest, rows in zip(nests, parts, strict=True):
            name, around = nest.stage.name, self._around(nest)
            node, first = self.stages[name], self.accesses[name][name]
            loops: dict[Any, int] = self.loops[name]
            outer = [0, *around][len(nest.outer) :]  # for each present loop, and the statement
            links["stages_links"].append((outer[0], outer[-1] if nest.vars else 0))
            outer[-1:] = [0] * (len(loops) - len(nest.vars))
            links["loops_links"] += [
                (node, parent, loops.get(origin.split_from, 0), loops.get(origin.fused_into, 0))
                for parent, origin in zip(outer, rows.origins.values(), strict=True)
            ]
            links["accesses_links"] += [(node, self.stages[e]) for e in self.accesses[name]]
            links["strides_links"] += [(first + n, around[level]) for n, level in rows.by_level]
            links["strides_links"] += [(first + n, loops[axis]) for n, axis, _ in rows.by_axis]
        return {key: table(key, each) for key, each in links.items()}


def nodes_of(nests: LoopNest, target: Target, sizes: Sizes) -> Nodes:
    key = Nodes, target, sizes
    found: Nodes = nests.memo.get(key) or nests.memo.setdefault(key, Nodes(nests, target, sizes))
    return found
