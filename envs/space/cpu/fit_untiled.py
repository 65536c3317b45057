"""Places each untiled stage, and fits its loops to vectors and threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import POSITION, TRANSCENDENTAL
from metaschedule.codegen.lowering import unrolling
from metaschedule.codegen.schedule.stage import SERIAL, UNROLL, VECTOR, Wiring
from metaschedule.codegen.target import Target
from metaschedule.envs.space import places
from metaschedule.envs.space.analysis import (
    Access,
    accesses,
    arrange,
    ask_parallel,
    ceil_div,
    contiguous,
    fill,
)
from metaschedule.envs.space.constants import ahead, is_packed, unless_ahead
from metaschedule.envs.space.cpu.random_compute_location import all_places, is_movable
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.envs.space.memory import per_graph, per_stage
from metaschedule.envs.space.places import Place
from metaschedule.workloads.compiling import Schedule

JOBS_PER_CORE = 8
TRANSPOSE_ROWS = 4  # the back end transposes this many neighbours at a time in registers
MAX_MASKED_GATHERS = 64  # each may become a branch for every lane, which LLVM is slow to compile
_LIGHT = frozenset(["load", "index", "select", "test", "and", "const", "cast", POSITION])


@lru_cache(maxsize=2048)
def _cycles(
    wiring: Wiring, settled: tuple[str, ...], target: Target
) -> tuple[float, Callable[[str], float]]:
    """The work of the whole graph; and of a stage, with the producers that may yet be inside it."""
    own = {
        name: (1 if each.ops.isdisjoint(TRANSCENDENTAL) else 10)
        * each.iterations / target.lanes(each.dtype)
        for name, each in wiring.definitions.items()
    }  # fmt: skip

    @cache
    def with_producers(name: str) -> float:
        inside = {name}
        for each, definition in reversed(wiring.definitions.items()):
            if each in inside:
                inside.update([source for source in definition.sources if source not in settled])
        return sum([cycles for each, cycles in own.items() if each in inside])

    return sum(own.values()), with_producers


def _settled(draft: Draft) -> tuple[str, ...]:
    """The stages that will not move into a consumer's loops."""
    return (*draft.tilings, *sorted(ahead(draft)))


def _gathers(draft: Draft, name: str) -> int:
    """How many unrolled reads of the stage take lanes that are not neighbours."""
    count = 0
    for nest in draft.schedule.nests.consumers(name):
        copies, vector = 1, None
        for var, loop in zip(nest.vars, nest.stage.loops, strict=True):
            if loop.kind == UNROLL:
                copies *= unrolling.unrolled_copies(var.extent, loop.unroll_factor or 0)
            elif loop.kind == VECTOR:
                lanes = draft.target.lanes(nest.stage.definition.dtype)
                copies, vector = copies * unrolling.most_vector_copies(var.extent, lanes), var.name
        if vector and copies > MAX_MASKED_GATHERS // len(nest.reads):
            reads = [each for each in accesses(draft, nest.stage.name)[1:] if each.tensor == name]
            count += copies * sum([each.strides.get(vector, 0) not in (0, 1) for each in reads])
    return count


def _grows(draft: Draft, name: str) -> bool:
    """Whether it is larger than all that it reads, as when weights are widened or broadcast."""
    types = map(draft.schedule.graph.tensor_type, (name, *draft.definition(name).sources))
    own, *sources = (math.prod(shape) * BYTES[dtype] for shape, dtype in types)
    return own > sum(sources)


@per_graph
def _where(draft: Draft, name: str, settled: tuple[str, ...]) -> tuple[Decision, dict[str, Place]]:
    """Places that would multiply the work are left out. The answer depends on what is `settled`."""
    found, definition = all_places(draft, name), draft.definition(name)
    if "select" in definition.ops and _gathers(draft, name) > MAX_MASKED_GATHERS:
        found.pop(places.INLINE, None)
    if name in ahead(draft):  # it is free at the root, and only reading less could beat that
        kept = [places.ROOT] + [places.INLINE] * (is_packed(draft, name) and _grows(draft, name))
        found = {label: place for label, place in found.items() if label in kept}
    work, with_producers = _cycles(draft.schedule.graph.wiring, settled, draft.target)
    own, size, weights = with_producers(name), math.prod(definition.shape), {}
    for label, place in found.items():
        if label == places.INLINE:
            extra = (place.recompute - 1) * own * (0.1 if definition.ops <= _LIGHT else 1)
        elif label == places.ROOT:  # a pass through memory, which later producers cannot join
            extra = 0.5 * own + 500
        else:
            extra = (place.recompute - 1) * own + 8 * (place.recompute * size / place.elements)
        weights[label] = 1 / (1 + 2 * max(extra, 0) / work) ** 6
    least = 0.01 * max(weights.values())
    labels = [label for label in found if weights[label] >= least]
    decision = Decision(
        f"{name}.location", "location", labels, [weights[each] for each in labels], name,
        effect=lambda at: found[at].effect,
    )  # fmt: skip
    return decision, found


class _Setting(NamedTuple):
    """All that the fitting of a stage's loops may know of the rest of the draft."""

    extents: tuple[int, ...]
    accesses: tuple[Access, ...]
    lanes: int
    cores: int
    cycles: float  # with its producers', if it is a root
    from_inputs: bool
    has_producers: bool  # that may yet be placed inside it
    packs: bool
    combines: bool

    @staticmethod
    def of(draft: Draft, name: str) -> _Setting:
        nest, graph, target = draft.schedule.nests[name], draft.schedule.graph, draft.target
        producers = (graph.stages.keys() & nest.stage.definition.sources) - ahead(draft)
        return _Setting(
            tuple([var.extent for var in nest.vars]),
            accesses(draft, name),
            target.lanes(nest.stage.definition.dtype),
            target.parallel_units,
            0 if nest.host else _cycles(graph.wiring, _settled(draft), target)[1](name),
            not producers,
            not producers <= draft.tilings.keys(),
            name in draft.packs,
            name in draft.combiners,
        )


class _Stage:
    def __init__(self, schedule: Schedule, name: str, setting: _Setting) -> None:
        self.schedule, self.name, self.setting = schedule, name, setting
        self.stage = schedule[name]
        state = schedule.graph.stages[name]
        self.definition, self.is_root = state.definition, state.attachment is None
        self.lanes, self.accesses = setting.lanes, setting.accesses
        self.extents = dict(zip(state.loops.positions, setting.extents, strict=True))
        real = [loop for loop in state.loops if self.extents[loop.name] > 1]
        self.spatial = [loop.name for loop in real if not loop.reduces]
        self.summed = [loop.name for loop in real if loop.reduces]

    def split(self, loop: str, factor: int) -> tuple[list[str], str]:
        """The outer loop, if one is needed, and the inner."""
        if factor >= self.extents[loop]:
            return [], loop
        outer, inner = self.stage.split(loop, factor)
        self.extents |= {outer: ceil_div(self.extents[loop], factor), inner: factor}
        return [outer], inner

    def folds(self) -> bool:
        """Whether it adds up partial results that lie side by side, which needs no other vector."""
        if not self.setting.combines or not self.summed:
            return False
        return self.accesses[1].strides.get(self.summed[-1]) == 1

    def vector_loop(self) -> str:
        """Takes the innermost loop, joined with those before it if it is too ragged alone."""
        run = [self.spatial.pop()]
        extent = self.extents[run[0]]
        whole = {a.name for a in self.definition.axes if self.extents.get(a.name) == a.extent}
        # Another stage's buffer may yet shrink to a box, in which the run would be broken.
        joins = self.setting.from_inputs and not self.summed
        while self.spatial and joins and fill(extent, self.lanes) < 0.9:
            outer, inner = self.spatial[-1], run[0]
            if inner not in whole or not contiguous(
                self.accesses, outer, inner, self.extents[inner]
            ):
                break
            run.insert(0, self.spatial.pop())
            extent *= self.extents[outer]
        arrange(self.schedule, self.name, [*self.spatial, *self.summed, *run])
        fused = self.stage.fuse(*run)
        self.extents[fused] = extent
        return fused

    def transposing(self, vector: str, across: str) -> Asking[tuple[list[str], list[str]]]:
        """Tiles a copy whose source runs along `across`. Returns the outer loops and the inner."""
        packs, side = self.setting.packs, self.extents[across]
        if self.is_root and not packs:
            sides = [n for n in (16, 32, 64, 256) if n < side] + [side]
            side = yield Decision(f"{self.name}.tile", "tile", sides, None, self.name, side)
        tiles, rest = self.split(across, side)
        columns, vector = self.split(vector, 4 * self.lanes if packs else max(self.lanes, 16))
        steps, rows = self.split(rest, TRANSPOSE_ROWS)
        self.stage.unroll(rows)
        others = [loop for loop in self.spatial if loop != across]
        return [*others, *tiles, *columns], [*steps, rows, vector]

    def streaming(self, vector: str) -> Asking[tuple[list[str], list[str]]]:
        """Cuts a long vector loop into steps of a few vectors."""
        name, outer = self.name, list(self.spatial)
        if self.setting.packs:  # read the source in its own order
            outer.sort(key=lambda loop: -abs(self.accesses[1].strides.get(loop) or 0))
        if unrolling.unrolls_vectors(self.extents[vector], self.lanes):
            return outer, [vector]
        count = 4
        if self.is_root or not self.definition.ops.isdisjoint(TRANSCENDENTAL):
            count = yield Decision(
                f"{name}.vectors", "vector", (1, 2, 4, 8), (1, 2, 2, 1), name,
                effect=lambda n: Effect(vector_use=1, accumulators=n),
            )  # fmt: skip
        steps, vector = self.split(vector, count * self.lanes)
        return [*outer, *steps], [vector]

    def fit(self) -> Asking[None]:
        outer, inner = self.spatial, list[str]()
        if self.spatial and not self.folds():
            vector = self.vector_loop()
            strided = (e.strides for e in self.accesses if e.strides.get(vector, 0) not in (0, 1))
            across = [loop for strides in strided for loop in outer if strides.get(loop) == 1]
            if across and not self.summed:
                outer, inner = yield from self.transposing(vector, across[0])
            else:
                outer, inner = yield from self.streaming(vector)
        arrange(self.schedule, self.name, [*outer, *self.summed, *inner])
        if self.is_root:
            yield from self.parallelize(outer)
        if inner:
            self.stage.vectorize(inner[-1])
        last = self.summed[-1] if self.summed else None
        if last and self.setting.combines and self.extents[last] <= unrolling.MAX_FOLD:
            self.stage.unroll(last)

    def parallelize(self, outer: list[str]) -> Asking[None]:
        """Fuses outer loops until there are jobs enough, splitting the last if it has too many."""
        cores = self.setting.cores
        wanted = JOBS_PER_CORE * cores
        most = math.prod(self.extents[loop] for loop in outer)
        if not (yield from ask_parallel(self.name, cores, self.setting.cycles, most)):
            return
        loops, jobs = list[str](), 1
        for loop in outer:
            if jobs >= wanted or (loops and self.setting.has_producers and fill(jobs, cores) > 0.9):
                break
            if loops and jobs * self.extents[loop] > 4 * wanted:
                loop = self.split(loop, self.extents[loop] // ceil_div(2 * wanted, jobs))[0][0]
            loops.append(loop)
            jobs *= self.extents[loop]
        self.stage.parallel(self.stage.fuse(*loops))


def _fit(schedule: Schedule, name: str, setting: _Setting) -> Asking[None]:
    return _Stage(schedule, name, setting).fit()


@dataclass(frozen=True)
class FitUntiledStages:
    """Consumers go first, so that a producer chooses among loops that are final."""

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in draft.consumers_first():
            if name in draft.tilings:
                continue
            if is_movable(draft, name) and name not in draft.packs:
                decision, found = _where(draft, name, _settled(draft))
                places.move(draft, name, (yield decision), found)
            stage = draft.schedule.graph.stages.get(name)
            if stage and {loop.kind for loop in stage.loops} <= {SERIAL}:
                setting = _Setting.of(draft, name)
                yield from unless_ahead(draft, name, per_stage(draft.schedule, name, _fit, setting))
