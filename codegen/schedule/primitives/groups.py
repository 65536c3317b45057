"""Groups: the stages between some tensors and others, which are attached as one."""

from __future__ import annotations

from typing import NamedTuple

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.stage import Attachment, Graph


class Group(NamedTuple):
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    include_inputs: bool

    def members(self, graph: Graph) -> list[str]:
        """Worked out anew each time, so that caches that were added since are among them."""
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
        members = self.members(graph)
        if place:
            legality.position_of(graph.stages[place.host], place.loop)
        moved = []
        for stage in map(graph.stages.__getitem__, members):
            if not (stage.attachment and stage.attachment.host in members):
                if place:
                    legality.require_producer(graph, stage, place.host)
                graph = graph.with_stage(stage._replace(attachment=place))
                moved.append(stage.name)
        legality.check(graph, *moved)
        return graph
