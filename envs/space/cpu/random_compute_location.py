"""Chooses where each untiled producer is computed: inline, at the root, or in a consumer's loop."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space import places
from metaschedule.envs.space.analysis import points
from metaschedule.envs.space.draft import Asking, Decision, Draft


def is_movable(draft: Draft, name: str) -> bool:
    graph = draft.schedule.graph
    fixed = name in graph.outputs or name in draft.tilings or graph.stages[name].attachment
    return not fixed and not graph.guests(name)


def all_places(draft: Draft, name: str) -> dict[str, places.Place]:
    found = places.legal_places(draft, name)
    if places.can_inline(draft, name):
        recompute = places.evaluations(draft, name) / points(draft.definition(name).axes)
        found[places.INLINE] = places.Place(None, 1, recompute, 0)
    return found


@dataclass(frozen=True)
class RandomComputeLocation:
    def __call__(self, draft: Draft) -> Asking[None]:
        for name in draft.consumers_first():
            if is_movable(draft, name):
                yield from self._place(draft, name)

    def _place(self, draft: Draft, name: str) -> Asking[None]:
        found = all_places(draft, name)
        label = yield Decision(
            f"{name}.location",
            "location",
            list(found),
            stage=name,
            effect=lambda at: found[at].effect,
        )
        places.move(draft, name, label, found)
