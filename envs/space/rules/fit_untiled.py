"""Places each untiled stage, and fits its loops to vectors and threads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from metaschedule.codegen.language.expr import TRANSCENDENTAL
from metaschedule.codegen.lowering.build import MAX_FOLD, MAX_UNROLLED_VECTORS
from metaschedule.codegen.schedule.stage import SERIAL, Definition
from metaschedule.codegen.target import Target
from metaschedule.envs.space import places
from metaschedule.envs.space.analysis import (
    accesses,
    arrange,
    ask_parallel,
    ceil_div,
    contiguous,
    fill,
    per_graph,
    points,
)
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.envs.space.places import Place
from metaschedule.envs.space.rules.random_compute_location import all_places, is_movable

JOBS_PER_CORE = 8
TRANSPOSE_ROWS = 4  # the back end transposes this many neighbours at a time in registers


@lru_cache(maxsize=4096)
def _cycles(definition: Definition, target: Target) -> float:
    cost = 1 if definition.ops.isdisjoint(TRANSCENDENTAL) else 10
    return cost * definition.iterations / target.lanes(definition.dtype)


def _cycles_with_producers(draft: Draft, name: str) -> float:
    """Its own work, and that of the producers that may yet be placed inside it."""
    stages, inside = draft.schedule.graph.stages, {name}
    for each in reversed(stages):
        if each in inside:
            inside.update([s for s in stages[each].definition.sources if s not in draft.tilings])
    return sum([_cycles(e.definition, draft.target) for e in stages.values() if e.name in inside])


@per_graph
def _where(draft: Draft, name: str, tiled: tuple[str, ...]) -> tuple[Decision, dict[str, Place]]:
    """Places that would multiply the work are left out. The answer depends on which are `tiled`."""
    found, graph = all_places(draft, name), draft.schedule.graph
    definition = draft.definition(name)
    own = _cycles_with_producers(draft, name)
    work = sum([_cycles(each.definition, draft.target) for each in graph.stages.values()])
    light = definition.ops <= {"load", "index", "select", "test", "and", "const", "cast"}
    weights = {}
    for label, place in found.items():
        visits = place.recompute * points(definition.axes) / place.elements
        extra = (place.recompute - 1) * own + 8 * visits
        if label == places.INLINE:
            extra = (place.recompute - 1) * own * (0.1 if light else 1)
        elif label == places.ROOT:  # a pass through memory, which later producers cannot join
            extra = 0.5 * own + 500
        weights[label] = 1 / (1 + 2 * max(extra, 0) / work) ** 6
    labels = [label for label in found if weights[label] >= 0.01 * max(weights.values())]
    decision = Decision(
        f"{name}.location", "location", labels, [weights[each] for each in labels], name,
        effect=lambda at: found[at].effect,
    )  # fmt: skip
    return decision, found


class _Stage:
    def __init__(self, draft: Draft, name: str) -> None:
        self.draft, self.name = draft, name
        self.stage = draft.schedule[name]
        state = draft.schedule.graph.stages[name]
        self.definition, self.is_root = state.definition, state.attachment is None
        self.lanes = draft.target.lanes(self.definition.dtype)
        self.extents = self.stage.extents
        real = [loop for loop in state.loops if self.extents[loop.name] > 1]
        self.spatial = [loop.name for loop in real if not loop.reduces]
        self.summed = [loop.name for loop in real if loop.reduces]
        self.accesses = accesses(draft, name)
        self.has_producers = any(
            each in draft.schedule.graph.stages and each not in draft.tilings
            for each in self.definition.sources
        )

    def split(self, loop: str, factor: int) -> tuple[list[str], str]:
        """The outer loop, if one is needed, and the inner."""
        if factor >= self.extents[loop]:
            return [], loop
        outer, inner = self.stage.split(loop, factor)
        self.extents |= {outer: ceil_div(self.extents[loop], factor), inner: factor}
        return [outer], inner

    def folds(self) -> bool:
        """Whether it adds up partial results that lie side by side, which needs no other vector."""
        if self.name not in self.draft.combiners or not self.summed:
            return False
        return self.accesses[1].strides.get(self.summed[-1]) == 1

    def vector_loop(self) -> str:
        """Takes the innermost loop, joined with those before it if it is too ragged alone."""
        run = [self.spatial.pop()]
        extent = self.extents[run[0]]
        whole = {a.name for a in self.definition.axes if self.extents.get(a.name) == a.extent}
        graph = self.draft.schedule.graph
        # Another stage's buffer may yet shrink to a box, in which the run would be broken.
        from_inputs = not any(source in graph.stages for source in self.definition.sources)
        while self.spatial and from_inputs and not self.summed and fill(extent, self.lanes) < 0.9:
            outer, inner = self.spatial[-1], run[0]
            if inner not in whole or not contiguous(
                self.accesses, outer, inner, self.extents[inner]
            ):
                break
            run.insert(0, self.spatial.pop())
            extent *= self.extents[outer]
        arrange(self.draft, self.name, [*self.spatial, *self.summed, *run])
        fused = self.stage.fuse(*run)
        self.extents[fused] = extent
        return fused

    def transposing(self, vector: str, across: str) -> Asking[tuple[list[str], list[str]]]:
        """Tiles a copy whose source runs along `across`. Returns the outer loops and the inner."""
        packs, side = self.name in self.draft.packs, self.extents[across]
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
        if name in self.draft.packs:  # read the source in its own order
            outer.sort(key=lambda loop: -abs(self.accesses[1].strides.get(loop) or 0))
        if self.extents[vector] <= MAX_UNROLLED_VECTORS * self.lanes:
            return outer, [vector]
        count = 4
        if self.is_root or not self.definition.ops.isdisjoint(TRANSCENDENTAL):
            count = yield Decision(
                f"{name}.vectors", "vector", (1, 2, 4, 8), (1, 2, 2, 1), name,
                effect=lambda n: Effect(vector_use=1, accumulators=n),
            )  # fmt: skip
        steps, vector = self.split(vector, count * self.lanes)
        return [*outer, *steps], [vector]

    def schedule(self) -> Asking[None]:
        outer, inner = self.spatial, list[str]()
        if self.spatial and not self.folds():
            vector = self.vector_loop()
            strided = (e.strides for e in self.accesses if e.strides.get(vector, 0) not in (0, 1))
            across = [loop for strides in strided for loop in outer if strides.get(loop) == 1]
            if across and not self.summed:
                outer, inner = yield from self.transposing(vector, across[0])
            else:
                outer, inner = yield from self.streaming(vector)
        arrange(self.draft, self.name, [*outer, *self.summed, *inner])
        if self.is_root:
            yield from self.parallelize(outer)
        if inner:
            self.stage.vectorize(inner[-1])
        last = self.summed[-1] if self.summed else None
        if last and self.name in self.draft.combiners and self.extents[last] <= MAX_FOLD:
            self.stage.unroll(last)

    def parallelize(self, outer: list[str]) -> Asking[None]:
        """Fuses outer loops until there are jobs enough, splitting the last if it has too many."""
        wanted = JOBS_PER_CORE * self.draft.target.cores
        cycles = _cycles_with_producers(self.draft, self.name)
        most = math.prod(self.extents[loop] for loop in outer)
        if not (yield from ask_parallel(self.draft, self.name, cycles, most)):
            return
        loops, jobs = list[str](), 1
        for loop in outer:
            if jobs >= wanted or (
                loops and self.has_producers and fill(jobs, wanted // JOBS_PER_CORE) > 0.9
            ):
                break
            if loops and jobs * self.extents[loop] > 4 * wanted:
                loop = self.split(loop, self.extents[loop] // ceil_div(2 * wanted, jobs))[0][0]
            loops.append(loop)
            jobs *= self.extents[loop]
        self.stage.parallel(self.stage.fuse(*loops))


@dataclass(frozen=True)
class FitUntiledStages:
    """Consumers go first, so that a producer chooses among loops that are final."""

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in draft.consumers_first():
            if name in draft.tilings:
                continue
            if is_movable(draft, name) and name not in draft.packs:
                decision, found = _where(draft, name, tuple(draft.tilings))
                places.move(draft, name, (yield decision), found)
            stage = draft.schedule.graph.stages.get(name)
            if stage and all(loop.kind == SERIAL for loop in stage.loops):
                yield from _Stage(draft, name).schedule()
