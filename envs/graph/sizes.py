"""How many rows each table of the graph observation may need in an episode."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen.language.definition import definitions_of
from metaschedule.codegen.language.workload import Workload
from metaschedule.envs.space.open.limits import MAX_LOOPS, limits_of


class Sizes(NamedTuple):
    stages: int
    loops: int
    accesses: int
    strides: int
    answers: int


FOR_DATASETS = Sizes(stages=48, loops=768, accesses=128, strides=2560, answers=64)
FOR_FUNCTIONS = Sizes(*[4 * each for each in FOR_DATASETS])  # for `generate`'s twelve stages


def _most_sources(workload: Workload) -> dict[str, int]:
    """How many tensors each stage reads, once all the stages that can be are inlined."""
    definitions, found = definitions_of(workload), dict[str, int]()
    for name, definition in definitions.items():
        found[name] = sum(
            max(found[each], 1) if each in found and not definitions[each].reducer else 1
            for each in definition.sources
        )
    return found


@lru_cache(maxsize=1024)
def needed(workload: Workload, is_open: bool) -> Sizes:
    """Under the open rules these follow from the limits. Nothing limits what a template adds, so
    there they are an allowance, with room to spare for the built-in rules."""
    definitions, sources = definitions_of(workload), _most_sources(workload)
    tensors = len(workload.inputs) + len(definitions)
    axes = sum(len(each.axis_names) for each in definitions.values())
    if is_open:
        limits = limits_of(workload)
        added = limits.stages - len(definitions)
        loops = axes + 2 * limits.moves + MAX_LOOPS * added  # a split makes two
        answers = 4  # the parts of a move, but for its last
    else:
        reductions = [name for name, each in definitions.items() if each.reducer]
        tiled = sum(len(definitions[name].axis_names) for name in reductions)
        added = sum(8 + 2 * min(sources[name], tensors) for name in reductions)
        added += sum(1 + len(each.sources) for each in definitions.values() if not each.reducer)
        loops = 4 * axes + 12 * tiled + 12 * added
        answers = 4 * (len(definitions) + tiled) + 4 * len(reductions)
    accesses = min(
        len(definitions) + sum(sources.values()) + (2 if is_open else 3) * added,
        (len(definitions) + added) * (tensors + added),
    )
    strides = accesses * (2 * MAX_LOOPS if is_open else 12)  # to loops, and to axes
    return Sizes(tensors + added, loops, accesses, strides, answers)
