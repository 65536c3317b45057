"""Applies random primitives to a schedule, legal or not."""

import metaschedule as ms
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


def random_primitive(s, rng):
    name = rng.choice(s.stages)
    stage, definition = s[name], s.graph.stages[name].definition
    loops = stage.loops or [stage.fuse()]
    loop = rng.choice(loops)
    near = [*definition.sources, *(c.name for c in s.graph.consumers(name))]
    other = rng.choice([each for each in near * 3 if each in s.stages] + s.stages)
    there = rng.choice(s[other].loops or ["none"])
    start = rng.randrange(len(loops))
    scope = rng.choice(["global", "local"])
    weighted = [
        (6, lambda: stage.split(loop, factor=rng.choice([1, 2, 3, 4, 5, 8, 16, 40]))),
        (1, lambda: stage.split(loop, nparts=rng.choice([1, 2, 3, 7]))),
        (1, lambda: stage.split(loop, factors=[rng.randint(1, 4), rng.randint(1, 9)])),
        (3, lambda: stage.fuse(*loops[start : start + rng.choice([2, 2, 3])])),
        (4, lambda: stage.reorder(*rng.sample(loops, rng.randint(1, len(loops))))),
        (2, lambda: stage.parallel(loop)),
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
