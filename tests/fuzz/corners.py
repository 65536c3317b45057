"""The corners that schedules should reach, as tests of one stage's nest. The tally counts them."""

from metaschedule.codegen.schedule.precompute import packed
from metaschedule.codegen.schedule.stage import THREADS


def _is_under_a_derived_loop(nest):
    return nest.host and nest.stage.attachment.loop not in nest.host.stage.definition.axis_names


def _has(nest, *kinds):
    return [var for var, loop in (*nest.outer, *nest.loops) if loop.kind in kinds and var.hi]


CORNERS = {
    "producer at a new loop": lambda e: (
        _is_under_a_derived_loop(e) and not e.stage.attachment.after
    ),
    "follower at a new loop": lambda e: _is_under_a_derived_loop(e) and e.stage.attachment.after,
    "guest of a guest": lambda e: e.host and e.host.host,
    "padded layout": lambda e: e.stage.definition.where and "ax0" in e.stage.definition.axis_names,
    "guarded vector": lambda e: any(v in g.vars for v in _has(e, "vectorize") for g in e.guards),
    "scan": lambda e: e.stage.definition.states,
    "several values": lambda e: "," in e.stage.definition.dtype and e.stage.definition.reducer,
    "words in lanes": lambda e: "word" in e.stage.definition.ops and _has(e, "vectorize"),
    "fused transform": lambda e: "transform" in e.stage.definition.ops and e.host,
    "rolling buffer": lambda e: e.stage.settings.rolls,
}
AHEAD = "ahead of time"
ON_A_GPU = {
    "shared by threads": lambda e: e.stage.scope == "shared" and _has(e, *THREADS),
    "reduced across threads": lambda e: any(o.reduces and o.kind in THREADS for _, o in e.loops),
    "double buffer": lambda e: e.stage.settings.buffers > 1,
    "tensor cores": lambda e: _has(e, "mma"),
}


def of(backend):
    return [*CORNERS, *(ON_A_GPU if backend == "cuda" else [AHEAD])]


def reached(schedule, backend):
    nests, kept = schedule.nests.all(), packed(schedule.graph)
    tests = CORNERS | ON_A_GPU | {AHEAD: lambda e: e.stage.name in kept}
    return [name for name in of(backend) if any(map(tests[name], nests))]
