"""Groups: the stages between some tensors and others, which are attached as one."""

from __future__ import annotations

from typing import NamedTuple

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import Attachment, Graph


class Group(NamedTuple):
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    include_inputs: bool

    def members(self, graph: Graph) -> list[str]:
        """Finds the stages in the current graph, so that caches added later are members too."""
        for name in self.outputs:
            if name not in graph.stages:
                stages = ", ".join(graph.stages)
                raise Illegal(f"a group's output {name!r} is no stage; the stages are: {stages}")
        needed = set(self.outputs)
        for name, stage in reversed(graph.stages.items()):
            if name in needed and name not in self.inputs:
                needed.update(stage.definition.sources)
        for name in self.inputs:
            if name not in needed:
                raise Illegal(f"a group's outputs do not read its input {name!r}")
        reached = set(self.inputs or needed)
        for name, stage in graph.stages.items():
            if name in needed and not reached.isdisjoint(stage.definition.sources):
                reached.add(name)
        reached -= set(() if self.include_inputs else self.inputs)
        if not (found := [name for name in graph.stages if name in reached]):
            raise Illegal("a group needs at least one stage between its inputs and its outputs")
        return found

    def attach(self, graph: Graph, place: Attachment | None) -> Graph:
        """Moves the members to `place`. A member that is attached to another one stays there."""
        members = {name: graph.stages[name] for name in self.members(graph)}
        roots = [e for e in members.values() if not (e.attachment and e.attachment.host in members)]
        for stage in roots:
            graph = placement.moved(graph, stage, place)
        legality.check(graph, *[stage.name for stage in roots])
        return graph
