"""Cuts a scan into independent blocks for a CPU's threads and vectors."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.common.native.numbers import ceil_div, fill
from metaschedule.envs.space.analysis import ask_parallel
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.envs.space.rules.scans import cell_stages, prepare_scan, untouched_scans


@dataclass(frozen=True)
class TileScans:
    """Schedules scans on a CPU.

    The longest independent axis is cut into blocks, and one thread takes all the steps of a block.
    """

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in untouched_scans(draft):
            yield from self._schedule(draft, name)

    def _schedule(self, draft: Draft, name: str) -> Asking[None]:
        stage, cores = draft.schedule[name], draft.target.parallel_units
        time, free, _ = prepare_scan(draft, name)
        extents, lanes = stage.extents, draft.target.lanes(draft.definition(name).dtype)
        vector = next((e for e in reversed(stage.loops[1:]) if extents[e] > 1), None)
        if free:
            axis = max(free, key=lambda e: extents[e] / (lanes if e == vector else 1))
            extent, unit = extents[axis], lanes if axis == vector else 1
            counts = {1, *[cores << n for n in range(4)], ceil_div(extent, 4 * unit)}
            sizes = sorted({min(ceil_div(extent, n * unit) * unit, extent) for n in counts})
            size = yield Decision(
                f"{name}.block.{axis}", "tile", sizes,
                [fill(ceil_div(extent, n), cores) for n in sizes], name, extent,
                lambda n: Effect(vector_use=fill(n, unit), jobs=ceil_div(extent, n)),
            )  # fmt: skip
            block, inner = stage.split(axis, size)
            stage.reorder(block, *[loop for loop in stage.loops if loop != block])
            vector = inner if axis == vector else vector
            work = (
                sum(draft.definition(e).iterations for e in (name, *cell_stages(draft, name)))
                / lanes
            )
            if (yield from ask_parallel(name, cores, work, ceil_div(extent, size))):
                stage.parallel(block)
        if vector:
            stage.vectorize(vector)
        elif not cell_stages(draft, name):
            stage.unroll(time, 4)
