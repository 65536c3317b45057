"""Offers to give a temporary's rows cache lines of their own."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.envs.space.draft import Asking, Decision, Draft

CROWDING = 8 * LINE  # rows that are a multiple of this apart share a few of a cache's sets


@dataclass(frozen=True)
class SeparateRows:
    """Offers to give a temporary's rows cache lines of their own, where they start inside a line or
    would crowd each other. It comes after the rules that place stages."""

    def __call__(self, draft: Draft) -> Asking[None]:
        s = draft.schedule
        for name in draft.consumers_first():
            definition = draft.definition(name)
            if name in s.graph.outputs or definition.scatter or definition.states:
                continue
            extents, row = s.nests.storage(name).box.extents, BYTES[definition.dtype]
            for dim in range(len(extents) - 1, 0, -1):
                row *= extents[dim]
                if row >= 4 * LINE:
                    awkward = max(extents[:dim]) > 1 and (row % LINE or not row % CROWDING)
                    if awkward and (yield Decision(f"{name}.rows", "layout", (0, 1), stage=name)):
                        s[name].set_axis_separators([dim])
                    break
