"""Where the data-parallel loops give the cores too little work, offers to factor the reduction."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.analysis import divisors, points
from metaschedule.envs.space.draft import Asking, Decision, Draft


@dataclass(frozen=True)
class AddRFactor:
    """Fuses the reduction loops, splits them in two, and factors the outer part or the inner.

    Args:
        max_jobs_per_core: A stage with this many results for each core is left alone.
        max_innermost_factor: The largest extent of the inner part.
    """

    max_jobs_per_core: int = 16
    max_innermost_factor: int = 64

    def __call__(self, draft: Draft) -> Asking[None]:
        s = draft.schedule
        for name in draft.consumers_first():
            stage = s.graph.stages[name]
            spatial, depth = points(stage.definition.axes), points(stage.definition.reduce_axes)
            if stage.relations or spatial >= min(
                self.max_jobs_per_core * draft.target.parallel_units, depth
            ):
                continue
            part = yield Decision(
                f"{name}.rfactor", "rfactor", ("none", "outer", "inner"), stage=name
            )
            if part == "none":
                continue
            factors = [d for d in divisors(depth) if d <= self.max_innermost_factor]
            factor = yield Decision(
                f"{name}.rfactor.tile", "tile", factors, stage=name, extent=depth
            )
            fused = s[name].fuse(*[loop.name for loop in stage.loops if loop.reduces])
            loops = s[name].split(fused, factor)
            partial = s.rfactor(name, loops[part == "inner"], factor_axis=-1)
            s[partial].reorder(*loops)  # as they were, so that an inner part can be vectorized
            draft.combiners.add(name)
