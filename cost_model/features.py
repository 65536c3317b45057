"""A schedule as a row of numbers, and the analytic estimate of its time."""

from __future__ import annotations

import math
from typing import NamedTuple

from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.bounds import LoopNest, whole
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import Target
from metaschedule.cost_model.footprint import LINE
from metaschedule.cost_model.profile import TRANSFER_CYCLES, Buffer, Profile, instructions, profile

VERSION, WIDTH = 1, 95  # of a row. Any change to a feature or to the estimate is a new version
CALL_CYCLES = 1500  # of a call from Python
OTHER_STAGES = 3  # beside the main one, the dearest that are described one by one
_BRIEF = 12


class Features(NamedTuple):
    seconds: float
    row: list[float]


def _in_full(profile: Profile, total: float) -> list[float]:
    cycles, compute, memory, points, *plain, caches, resident, streams = profile
    ratios = [cycles / total, cycles / points, compute / points, memory / compute]
    return [*ratios, points, *plain, *[each / compute for each in caches], *resident, *streams]


def _brief(profile: Profile, total: float) -> list[float]:
    p = profile
    return [
        p.cycles / total, p.memory_cycles / p.compute_cycles, p.recompute, p.share, p.lane_use,
        p.unrolled, p.inner_trips, p.gathers_per_update, p.conditions, p.outer_loops,
        p.buffer_bytes, p.cycles / p.points,
    ]  # fmt: skip


def extract(schedule: Schedule, target: Target) -> Features:
    nests, key = schedule.nests, (extract, target)
    found: Features = nests.memo.get(key) or nests.memo.setdefault(key, _extract(nests, target))
    return found


def _extract(nests: LoopNest, target: Target) -> Features:
    graph, stages = nests.graph, nests.all()
    stored = {name: nests.storage(name) for name in graph.stages}

    def buffer(tensor: str) -> Buffer:
        shape, dtype = graph.tensor_type(tensor)
        return stored[tensor].box if tensor in stored else whole(shape), BYTES[dtype]

    profiles = []
    for nest in stages:
        tensors = [nest.stage.name, *[read.tensor for read in nest.stage.definition.reads]]
        profiles.append(profile(nest, tuple(map(buffer, tensors)), target))
    total = CALL_CYCLES + sum([each.cycles for each in profiles])
    shared = sum(
        each.buffer_bytes
        for each, nest in zip(profiles, stages, strict=True)
        if nest.stage.name not in graph.outputs and not stored[nest.stage.name].outer
    )
    if any(each.share < 1 for each in profiles):  # what one thread has written, another reads
        total += shared / LINE * TRANSFER_CYCLES / target.cores

    # The main stage has the most arithmetic however it is scheduled, so it is the same each time.
    weights = [
        each.points / each.recompute * (instructions(nest.stage.definition) + 0.1)
        for each, nest in zip(profiles, stages, strict=True)
    ]
    main = profiles.pop(weights.index(max(weights)))
    profiles.sort(reverse=True)
    seconds = total / target.hertz
    limit = target.roofline_seconds(graph.workload)
    row = [
        math.log2(seconds / limit),
        math.log2(limit),
        len(stages),
        sum([not nest.host for nest in stages]),
        shared,
        sum([each.buffer_bytes for each in profiles if each.outer_loops]),
        sum([each.cycles for each in profiles if each.share == 1]) / total,
        *_in_full(main, total),
    ]
    for each in profiles[:OTHER_STAGES]:
        row += _brief(each, total)
    return Features(seconds, row + [0.0] * (_BRIEF * max(OTHER_STAGES - len(profiles), 0)))
