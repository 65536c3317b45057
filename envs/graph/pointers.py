"""The nodes that a decision is about, and that its choices name.

A move of the open space says what each of its parts is. A template's decision says only its stage,
so the rest is read from its name, as in `"C.registers.i"` and `"C.pack.B"`, and from its choices.
"""

from __future__ import annotations

from typing import NamedTuple

from metaschedule.codegen.schedule.relations import root_extents
from metaschedule.codegen.schedule.stage import PARALLEL
from metaschedule.envs.graph.schedule import Nodes
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.open.moves import PRIMITIVES, Move
from metaschedule.envs.space.open.position import topic_of

PROGRAM = 0
NAMES_NODE = ("stage", "host", "tensor", "loop", "to")  # the parts of a move that do


def of_move(nodes: Nodes, start: Move) -> int:
    """The last node that the first parts of a move name."""
    if len(start) < 2:
        return PROGRAM
    topic, part = topic_of(start[:-1]), start[-1]
    if topic not in NAMES_NODE:
        return of_move(nodes, start[:-1])
    if topic == "tensor":
        return nodes.accesses[start[1]][part]
    if topic in ("stage", "host"):
        return nodes.stages[part]
    return nodes.loops[start[2] if "host" in PRIMITIVES[start[0]].arguments else start[1]][part]


class Subject(NamedTuple):
    """What a template's decision is about."""

    node: int = PROGRAM
    stage: str | None = None


def _worker(nodes: Nodes, name: str) -> str | None:
    """The stage that now does the work of this one. Later steps may have moved that to a stage such
    as `C.global` or `C.gemm`, or have inlined it."""
    stages = nodes.graph.stages
    while name:
        if family := [each for each in stages if f"{each}.".startswith(f"{name}.")]:
            return max(family, key=lambda e: (stages[e].definition.iterations, e == name))
        name = name.rpartition(".")[0]
    return None


def subject_of(nodes: Nodes, decision: Decision) -> Subject:
    if not (stage := _worker(nodes, decision.stage or "")):
        return Subject()
    loops, topic = nodes.loops[stage], decision.name.removeprefix(decision.stage or "") + "."
    if named := [each for each in loops if f".{each}." in topic]:
        return Subject(loops[max(named, key=len)], stage)
    if named := [each for each in nodes.stages if topic.endswith(f".{each}.")]:
        tensor = max(named, key=len)
        copies = (n for e, n in nodes.accesses[stage].items() if f"{e}.".startswith(f"{tensor}."))
        return Subject(next(copies, nodes.stages[tensor]), stage)
    if decision.extent:
        extents = root_extents(nodes.graph.stages[stage])
        if sized := [each for each, extent in extents.items() if extent == decision.extent]:
            axes = {axis.name for axis in nodes.graph.stages[stage].definition.reduce_axes}
            is_along_sum = decision.kind in ("reduction_tile", "rfactor", "unroll")
            fitting = [each for each in sized if (each in axes) == is_along_sum]
            return Subject(loops[(fitting or sized)[-1]], stage)
    return Subject(nodes.stages[stage], stage)


def _place(nodes: Nodes, label: str) -> int | None:
    """A place is `"stage/loop"` or `"stage/parallel"`."""
    name, _, loop = label.rpartition("/")
    if loop not in nodes.loops.get(host := name, ()) and not (host := _worker(nodes, name) or ""):
        return None
    if loop not in nodes.loops[host]:
        parallel = (each.name for each in nodes.graph.stages[host].loops if each.kind == PARALLEL)
        loop = next(parallel, "")
    return nodes.loops[host].get(loop, nodes.stages[host])


def of_choice(nodes: Nodes, subject: Subject, choice: Choice) -> int:
    """A choice that names no node points to what its decision is about."""
    if not isinstance(choice, str):
        return subject.node
    if subject.stage and choice in nodes.loops[subject.stage]:
        return nodes.loops[subject.stage][choice]
    if choice == "root":
        return PROGRAM
    return _place(nodes, choice) or nodes.stages.get(choice, subject.node)
