"""Applies random primitives to a schedule, legal or not."""

import math
from contextlib import suppress

import metaschedule as ms
from metaschedule.codegen.cuda import plan
from metaschedule.codegen.schedule import legality


def _layout(rng, rank):
    dim, by, order = rng.randrange(rank), rng.choice([2, 3, 4, 8]), rng.random()

    def index_map(*i):
        rest = [*i[:dim], *i[dim + 1 :]]
        if order < 0.5:
            return (i[dim] // by, *rest, i[dim] % by)
        if order < 0.8 or rank < 2:
            return (*rest[::-1], i[dim])
        flat = i[0] * 2000 + i[1] if order < 0.82 else i[0] + 1
        return (flat // by, flat % by, *i[1 + (order < 0.82) :])

    return index_map


def _for_gpus(stage, loop, axes, rng):
    thread = rng.choice(["threadIdx.x", "threadIdx.x", "threadIdx.y", "threadIdx.z"])
    return [
        (7, lambda: stage.bind(loop, thread)),
        (2, lambda: stage.bind(stage.loops[0], rng.choice(["blockIdx.x", "blockIdx.y"]))),
        (2, lambda: stage.bind(loop, "vthread")),
        (2, lambda: stage.double_buffer(rng.choice([2, 2, 3]))),
        (1, lambda: stage.storage_align(rng.choice(axes), 4, rng.randrange(4))),
        (0.3, lambda: stage.env_threads(thread, rng.choice([8, 32, 41]))),
        (0.5, lambda: stage.set_store_predicate(thread, rng.randrange(3))),
    ]


def random_primitive(s, rng, gpu=False):
    name = rng.choice(s.stages)
    stage, definition = s[name], s.graph.stages[name].definition
    loops = stage.loops or [stage.fuse()]
    loop = rng.choice(loops)
    near = [*definition.sources, *(c.name for c in s.graph.consumers(name))]
    other = rng.choice([each for each in near * 3 if each in s.stages] + s.stages)
    there = rng.choice(s[other].loops or ["none"])
    start = rng.randrange(len(loops))
    scope = rng.choice(["global", "local", "shared", "shared"][: 4 if gpu else 2])
    weighted = [
        (6, lambda: stage.split(loop, factor=rng.choice([1, 2, 3, 4, 5, 8, 16, 40]))),
        (1, lambda: stage.split(loop, nparts=rng.choice([1, 2, 3, 7]))),
        (1, lambda: stage.split(loop, factors=[rng.randint(1, 4), rng.randint(1, 9)])),
        (3, lambda: stage.fuse(*loops[start : start + rng.choice([2, 2, 3])])),
        (4, lambda: stage.reorder(*rng.sample(loops, rng.randint(1, len(loops))))),
        (0 if gpu else 2, lambda: stage.parallel(loop)),
        (3, lambda: stage.vectorize(rng.choice([loop, loops[-1]]))),
        (2, lambda: stage.unroll(loop, None if stage.extents[loop] < 7 else rng.randint(1, 4))),
        (5, lambda: stage.compute_at(other, there)),
        (5, lambda: stage.reverse_compute_at(other, there)),
        (0.3, stage.compute_root),
        (0.5, stage.compute_inline),
        (0.5, stage.reverse_compute_inline),
        (1, lambda: stage.decompose_reduction(loop)),
        (1, lambda: s.cache_read(rng.choice(definition.sources or ("none",)), scope, [name])),
        (1, lambda: s.cache_write(name, scope)),
        (1.5, lambda: s.rfactor(name, loop, rng.choice([0, -1]))),
        (0.3, lambda: stage.set_scope(scope)),
    ]
    weighted += [
        (0.5, lambda: s.to_gemm(name, [rng.choice([1, 2, 4, 5]) for _ in range(3)])),
        (0.7, lambda: stage.reindex(other)),
    ]
    axes = [axis.name for axis in definition.axes] or ["none"]
    if gpu:
        weighted += _for_gpus(stage, loop, axes, rng)
    else:
        weighted.append((0.5, lambda: stage.storage_align(rng.choice(axes), 4, rng.randrange(4))))
    if definition.axes:
        weighted.append((1.5, lambda: stage.transform_layout(_layout(rng, len(definition.axes)))))
    (action,) = rng.choices([a for _, a in weighted], [weight for weight, _ in weighted])
    before = s.graph, s.stages, len(s.trace)
    try:
        action()
    except ms.ScheduleError:
        assert (s.graph, s.stages, len(s.trace)) == before
    legality.check(s.graph, *s.stages)  # a primitive checks only the stages that it may affect


def scrambled(workload, rng):
    s = ms.Schedule(workload)
    for _ in range(rng.choice([5, 12, 25, 40])):
        random_primitive(s, rng)
    return s


def _steps(s):
    """Of one thread. Tiles that are mostly empty can make them very many."""
    return sum(
        math.prod(var.extent for var, loop in (*nest.outer, *nest.loops) if "Idx" not in loop.kind)
        for nest in s.nests.all()
    )


def scrambled_for_gpu(workload, rng, target):
    """Steps after which the schedule could not be launched are mostly taken back."""
    s = good = ms.Schedule(workload)
    failures = 0
    for _ in range(rng.choice([20, 50, 90])):
        s = s.copy()
        random_primitive(s, rng, gpu=True)
        try:
            for launch in plan.launches(s.nests):
                plan.check_limits(launch, target)
            s = good = s if _steps(s) < 2000 else good
            failures = 0
        except ms.ScheduleError:
            failures += 1
            scoped = [
                n for n, e in s.graph.stages.items() if e.scope != "global" and not e.attachment
            ]
            for name in scoped if failures == 1 else ():
                for consumer in s.graph.consumers(name)[:1]:
                    with suppress(ms.ScheduleError):
                        s[name].compute_at(consumer.name, rng.choice(s[consumer.name].loops or "-"))
            if failures > 1 or not scoped:
                s, failures = good, 0
    return good
