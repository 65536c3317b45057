"""The postprocessor that uses what a workload says about the model around it."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.schedule import padding, precompute
from metaschedule.codegen.schedule.primitives.pragmas import SKIP_PADDING, STREAM_CONSTANTS
from metaschedule.envs.space.draft import Draft


@dataclass(frozen=True)
class FitToModel:
    """Streams constants that are cold, and skips the padding that finite constants multiply.

    It changes nothing unless the workload has a `working_set` or `finite_constants`, as the tasks
    of a large model do.
    """

    def __call__(self, draft: Draft) -> None:
        s, workload = draft.schedule, draft.schedule.workload
        if draft.target.backend != "cpu" or not (workload.working_set or workload.finite_constants):
            return
        graph, ahead = s.graph, precompute.precomputed(s.graph)
        for name, stage in graph.stages.items():
            if name in ahead or not stage.loops:
                continue
            if workload.working_set and not stage.attachment:
                s[name].pragma(stage.loops[0].name, STREAM_CONSTANTS)
            if padding.inside_border(graph, name):
                s[name].pragma(stage.loops[0].name, SKIP_PADDING)
