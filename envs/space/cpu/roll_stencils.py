"""Computes a chain of stencils a row at a time, so that each stage keeps only a few rows.

parallel strips
  rows of the strip
    each producer's new row, into a rolling buffer
    the consumer's row
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from metaschedule.codegen.affine import Var
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.words import WORD
from metaschedule.codegen.schedule.stage import Wiring
from metaschedule.common.native.numbers import ceil_div, fill
from metaschedule.envs.space.analysis import ahead, ask_parallel, points
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect, Tiling

MIN_ROWS = 8  # of a strip


def _window(reader: Definition, tensor: str, row: Var) -> tuple[int, int] | None:
    """The dimension of `tensor` that `row` slides along, and the rows that each step shares with
    the next; if all its reads slide together, and that is not the last dimension."""
    reads = [read.indices for read in reader.reads if read.tensor == tensor]
    places = {
        (dim, at.stride(row))
        for each in reads
        for dim, at in enumerate(each)
        if at and row in at.vars
    }
    if len(places) != 1 or any(None in each for each in reads):
        return None
    ((dim, step),) = places
    spans = [at.sweep(set(reader.reduce_axes)) for each in reads if (at := each[dim])]
    if (
        not step
        or step < 0
        or dim == len(reads[0]) - 1
        or any(e.terms != {row: step} for e, _ in spans)
    ):
        return None
    return dim, max(e.const + n for e, n in spans) - min(e.const for e, _ in spans) - step


@lru_cache(maxsize=256)
def _chain(wiring: Wiring, name: str, free: frozenset[str]) -> tuple[str, dict[str, int]] | None:
    """The stage's outermost axis that has one, and its producers, each with its halo of rows."""
    definitions = wiring.definitions
    for axis in [each for each in definitions[name].axes[:-1] if each.extent >= 2 * MIN_ROWS]:
        rows, halos = {name: axis}, {name: 0}
        for each in reversed(definitions):
            readers = wiring.readers[each]
            if each in free and readers and all(reader in rows for reader in readers):
                found = [_window(definitions[e], each, rows[e]) for e in readers]
                windows = [window for window in found if window]
                if len(windows) == len(found) and len({dim for dim, _ in windows}) == 1:
                    rows[each] = definitions[each].axes[windows[0][0]]
                    halos[each] = max(
                        halos[e] + n for e, (_, n) in zip(readers, windows, strict=True)
                    )
        if any(halo > 0 for halo in halos.values()):
            return axis.name, {each: halo for each, halo in halos.items() if each != name}
    return None


def _is_free(draft: Draft, name: str) -> bool:
    stage = draft.schedule.graph.stages[name]
    taken = stage.attachment or stage.definition.reducer or name in draft.tilings
    return not taken and stage.is_untouched and name not in ahead(draft)


@dataclass(frozen=True)
class RollStencils:
    """Offers to compute a chain of stencils a row at a time, in rolling buffers.

    It takes only stages that no rule has tiled.
    """

    def may_apply(self, draft: Draft) -> bool:
        """Whether it could ask anything, now or after reductions are split and tiled."""
        graph = draft.schedule.graph
        reads = [
            (name, read.tensor)
            for name, own in graph.wiring.definitions.items()
            for read in own.reads
            if WORD not in own.ops  # the parts of neighbouring words do not overlap
        ]
        of_stages = [each for each in reads if each[1] in graph.stages]
        return len(set(of_stages)) < len(of_stages)  # a window is several reads of one stage

    def __call__(self, draft: Draft) -> Asking[None]:
        wiring = draft.schedule.graph.wiring
        plain = frozenset([name for name, each in wiring.definitions.items() if not each.reducer])
        for name in draft.consumers_first() if self.may_apply(draft) else ():
            if name not in plain or not _chain(wiring, name, plain):  # even if nothing is taken
                continue
            graph = draft.schedule.graph
            free = frozenset([each for each in graph.stages if _is_free(draft, each)])
            if name in free and (chain := _chain(graph.wiring, name, free - set(graph.outputs))):
                yield from self._schedule(draft, name, *chain)

    def _schedule(self, draft: Draft, name: str, axis: str, halos: dict[str, int]) -> Asking[None]:
        s, stage, cores = draft.schedule, draft.schedule[name], draft.target.parallel_units
        extents, loops = stage.extents, stage.loops
        outer, count = loops[: loops.index(axis)], extents[axis]
        images = math.prod([extents[loop] for loop in outer])
        own = [draft.definition(each) for each in halos]
        nbytes = sum([points(each.axes) * BYTES[each.dtype] for each in own])
        row_bytes, halo = nbytes / images / count, max(halos.values())
        heights = {ceil_div(count, n) for n in (1, cores, 2 * cores, 4 * cores)}
        merits = {
            n: (fill(images * ceil_div(count, n), cores) * n / (n + halo)) ** 4
            for n in sorted(heights) if n >= MIN_ROWS
        }  # fmt: skip

        def effect(rows: int) -> Effect:
            if not rows:
                return Effect(nbytes, recompute=1)
            jobs = images * ceil_div(count, rows)
            return Effect(row_bytes * (halo + 1), recompute=1 + halo / rows, jobs=jobs)

        weights = [0.3 * sum(merits.values()), *merits.values()]
        height = yield Decision(
            f"{name}.roll", "fusion", [0, *merits], weights, name, count, effect
        )
        if not height:
            return
        strip, row = stage.split(axis, height)
        jobs = stage.fuse(*outer, strip)
        cycles = sum([e.iterations * len(e.reads) for e in own]) / draft.target.lanes(own[0].dtype)
        if (yield from ask_parallel(name, cores, cycles, stage.extents[jobs])):
            stage.parallel(jobs)
        stage.vectorize(loops[-1])
        draft.tilings[name] = Tiling(name, (jobs, row))
        for each in halos:
            s[each].compute_at(name, row)
            s[each].vectorize(s[each].loops[-1])
        for each in halos:
            if s.nests[each].can_roll:
                s[each].rolling_buffer()
