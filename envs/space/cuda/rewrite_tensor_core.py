"""The postprocessor that finishes `TensorCoreTiling`."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.draft import Draft


@dataclass(frozen=True)
class RewriteTensorCore:
    """Tensorizes the loops that `TensorCoreTiling` has shaped as fragments."""

    def __call__(self, draft: Draft) -> None:
        for name, (loop, intrinsic) in draft.intrinsics.items():
            draft.schedule[name].tensorize(loop, intrinsic)
