"""Rejects a candidate in which a loop's trip count is not a constant."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.draft import Draft, Rejected


@dataclass(frozen=True)
class DisallowDynamicLoops:
    """That is a loop whose guard depends on other loops: a tail, or a region that may overhang."""

    def __call__(self, draft: Draft) -> None:
        for nest in draft.schedule.nests.all():
            for guard in nest.guards:
                own = [var for var in nest.vars if var in guard.vars]
                if own and len(guard.vars) > 1:
                    raise Rejected(f"the extent of {own[-1]} in {nest.stage.name} is dynamic")
