"""The postprocessor that separates each reduction's initialisation from its updates."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.draft import Draft


@dataclass(frozen=True)
class RewriteReductionBlock:
    """Initialises each reduction in a loop nest of its own, before its outermost reduction loop."""

    def __call__(self, draft: Draft) -> None:
        for name, stage in draft.schedule.graph.stages.items():
            first = next((loop.name for loop in stage.loops if loop.reduces), None)
            if first and stage.init_before is None:
                draft.schedule[name].decompose_reduction(first)
