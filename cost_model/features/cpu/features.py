"""A CPU schedule as a row of numbers, and the analytic estimate of its time."""

from __future__ import annotations

import math
from functools import lru_cache

from metaschedule.codegen.language.definition import main_stage
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.bounds import LINE, LoopNest, whole
from metaschedule.codegen.schedule.precompute import precomputed
from metaschedule.codegen.schedule.stage import Wiring
from metaschedule.codegen.target import CpuTarget
from metaschedule.cost_model.features.cpu.profile import (
    TRANSFER_CYCLES,
    Buffer,
    Profile,
    instructions,
    profile,
)
from metaschedule.cost_model.features.cpu.sharing import Exchange, exchange

VERSION, WIDTH = 2, 132  # of a row. Any change to a feature or to the estimate is a new version
BASIC = 95  # the first columns, which are what the estimate is made from
CALL_CYCLES = 1500  # of a call from Python
OTHER_STAGES = 3  # beside the main one, the dearest that are described one by one


def _in_full(profile: Profile, total: float) -> list[float]:
    cycles, compute, memory, points, *plain, caches, resident, streams, _ = profile
    ratios = [cycles / total, cycles / points, compute / points, memory / compute]
    return [*ratios, points, *plain, *[each / compute for each in caches], *resident, *streams]


def _brief(profile: Profile, total: float) -> list[float]:
    p = profile
    return [
        p.cycles / total, p.memory_cycles / p.compute_cycles, p.recompute, p.share, p.lane_use,
        p.unrolled, p.inner_trips, p.gathers_per_update, p.conditions, p.outer_loops,
        p.buffer_bytes, p.cycles / p.points,
    ]  # fmt: skip


def _detail(main: Profile, others: list[Profile], lines: Exchange, total: float) -> list[float]:
    """Counts are for each estimated cycle, so each stands for a cost that the estimate may miss."""
    compute = fills = bodies = exits = updates = tested = ragged = straddling = 0.0
    for each in others:
        share, detail = each.share, each.detail
        own = share * each.points / each.lanes
        compute += share * each.compute_cycles
        fills += share * each.cache_cycles[0]
        bodies += share * detail.bodies
        exits += share * detail.bodies / each.inner_trips
        updates += own
        tested += own * each.conditions
        ragged += own / max(each.vectors, 1) if detail.spare_lanes else 0
        straddling += own if detail.alignment < LINE // 2 else 0
    stages, (portions, _, _, spare_lanes, guarded, alignment, operand) = (
        [main, *others],
        main.detail,
    )
    contested = sum([each.contested_lines for each in stages])
    launches = sum([each.detail.launches for each in stages if not each.outer_loops])
    counts = compute, fills, bodies, exits, updates, tested, ragged, straddling, contested, launches
    return [
        *[count / total for count in (*counts, *lines)],
        total,
        lines.resident,
        sum([each.unrolled for each in stages]),
        sum([each.buffer_bytes for each in stages]),
        sum([each.nbytes for each in portions]),
        portions[0].nbytes / portions[0].of_all,
        portions[0].run,
        portions[-1].run,
        main.unrolled / main.unrolled_depth / max(main.vectors, 1),
        main.compute_cycles / main.jobs,
        spare_lanes,
        guarded,
        alignment,
        *operand,
    ]


@lru_cache(maxsize=1024)
def _main_stage(wiring: Wiring, free: frozenset[str]) -> str:
    """The one with the most arithmetic, which is the same however it is scheduled."""
    stages = {name: each for name, each in wiring.definitions.items() if name not in free}
    return main_stage(stages, lambda each: each.iterations * (instructions(each) + 0.1))


def describe(nests: LoopNest, target: CpuTarget) -> tuple[float, list[float]]:
    """The estimated seconds, and the row of features."""
    graph, free = nests.graph, precomputed(nests.graph)  # to a call, those are as inputs are
    stages = {nest.stage.name: nest for nest in nests.all() if nest.stage.name not in free}
    stored = {name: nests.storage(name) for name in graph.stages}
    buffers: dict[str, Buffer] = {}
    for tensor in graph.wiring.readers:
        shape, dtype = graph.tensor_type(tensor)
        buffers[tensor] = stored[tensor].box if tensor in stored else whole(shape), BYTES[dtype]

    chief, profiles, accesses = _main_stage(graph.wiring, free), [], []
    for name, nest in stages.items():
        tensors = [name, *[read.tensor for read in nest.stage.definition.reads]]
        found = profile(nest, tuple(map(buffers.__getitem__, tensors)), target, name == chief)
        profiles.append(found)
        accesses.append((tensors, found.detail.portions, found.jobs > 1))
    total = CALL_CYCLES + sum([each.cycles for each in profiles])
    shared = sum(
        each.buffer_bytes
        for each, name in zip(profiles, stages, strict=True)
        if name not in graph.outputs and not stored[name].outer
    )
    if any(each.share < 1 for each in profiles):  # what one thread has written, another reads
        total += shared / LINE * TRANSFER_CYCLES / target.cores

    main = profiles.pop(list(stages).index(chief))
    profiles.sort(reverse=True)
    seconds = total / target.hertz
    limit = target.roofline_seconds(graph.workload)
    row = [
        math.log2(seconds / limit),
        math.log2(limit),
        len(stages),
        sum([not nest.host for nest in stages.values()]),
        shared,
        sum([each.buffer_bytes for each in profiles if each.outer_loops]),
        sum([each.cycles for each in profiles if each.share == 1]) / total,
        *_in_full(main, total),
    ]
    for each in profiles[:OTHER_STAGES]:
        row += _brief(each, total)
    lines = exchange(accesses, {name for name, each in stored.items() if each.outer})
    row += [0.0] * (BASIC - len(row)) + _detail(main, profiles, lines, total)
    return seconds, row
