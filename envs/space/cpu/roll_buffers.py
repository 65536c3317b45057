"""Offers to roll each attached producer that is partly computed again in the next iteration."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.draft import Asking, Decision, Draft


@dataclass(frozen=True)
class RollBuffers:
    """Offers to make a rolling buffer of each attached producer that would otherwise compute some
    points again. It comes after the rules that place stages."""

    def __call__(self, draft: Draft) -> Asking[None]:
        s = draft.schedule
        for name in draft.consumers_first():
            stage = s.graph.stages[name]
            may = stage.attachment and not stage.settings.rolls and s.nests[name].can_roll
            if may and (yield Decision(f"{name}.rolls", "fusion", (0, 1), stage=name)):
                s[name].rolling_buffer()
