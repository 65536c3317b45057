"""Analyses that several of the GPU's rules share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var
from metaschedule.codegen.cuda.plan import VECTOR_BYTES
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import Attachment, Graph
from metaschedule.codegen.schedule.state import adopt
from metaschedule.envs.space.analysis import points
from metaschedule.envs.space.draft import Decision, Effect
from metaschedule.workloads.compiling import Schedule

POWERS = tuple(2**n for n in range(11))


def is_free(graph: Graph, name: str) -> bool:
    """Whether no rule has placed the stage, or touched its loops."""
    stage = graph.stages.get(name)
    return bool(stage and stage.is_untouched and not stage.attachment and not graph.guests(name))


def by_merit(
    name: str,
    kind: str,
    costs: Mapping[Any, float],
    stage: str,
    extent: int = 0,
    effect: Callable[[Any], Effect] | None = None,
    worst: float = 3,
) -> Decision:
    """A decision among the choices that cost at most `worst` times the least.

    Sampling favours the cheaper ones.
    """
    least = min(costs.values())
    choices = [choice for choice, cost in costs.items() if cost <= worst * least]
    weights = [(least / costs[choice]) ** 3 for choice in choices]
    return Decision(name, kind, choices, weights, stage, extent, effect)


def _is_vector(definition: Definition, shapes: Sequence[tuple[int, ...]], width: int) -> bool:
    axis = definition.axes[-1]
    lane, step = Var("lane", width), Var("step", -(-axis.extent // width))
    values = {axis: affine.of(step) * width + affine.of(lane)}
    for (_, indices), shape in zip(definition.reads, shapes, strict=True):
        if None in indices:
            return False
        at = affine.flatten([index.substitute(values) for index in indices if index], shape)
        if at.stride(lane) != 0 and affine.alignment(at - affine.of(lane), width) < width:
            return False
    tests = (node.value.substitute(values) for node in definition.nodes if node.op == "test")
    return not any(lane in affine.without(test, lane).vars for test in tests)


@lru_cache(maxsize=1024)
def _widest(definition: Definition, shapes: tuple[tuple[int, ...], ...], extent: int) -> int:
    width = math.gcd(extent, VECTOR_BYTES // BYTES[definition.dtype])
    while width > 1 and not _is_vector(definition, shapes, width):
        width //= 2
    return width


def widest_vector(graph: Graph, name: str, extent: int) -> int:
    """How many neighbours on the stage's last axis, in tiles of `extent`, load as one."""
    definition = graph.stages[name].definition
    shapes = [graph.tensor_type(read.tensor)[0] for read in definition.reads]
    return _widest(definition, tuple(shapes), extent)


def attach_reductions(s: Schedule, host: str, loop: str, times: int, most: int) -> list[str]:
    """Computes at `loop` each reduction that only `host` needs, and returns their names.

    The loop runs `times` in all. A reduction stays where it is if any of its results would be
    computed twice, or if one iteration would need more than `most` of them.
    """
    members = [host]
    for name in reversed(s.stages):
        stage, readers = s.graph.stages[name], s.graph.wiring.readers[name]
        if not (stage.definition.reducer and readers and set(readers).issubset(members)):
            continue
        place = Attachment(host, loop, False)
        if is_free(s.graph, name) and is_legal(placement.attach, s.graph, stage, place):
            trial = s.copy()
            trial[name].compute_at(host, loop)
            size = math.prod(trial.nests[name].region.extents)
            if size <= most and size * times <= points(stage.definition.axes):
                adopt(s, trial)
                s[name].set_scope("local")
                members.append(name)
    return members[1:]
