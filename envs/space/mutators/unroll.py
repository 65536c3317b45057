"""Changes how far loops are unrolled."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.mutators.choice import MutateChoice


@dataclass(frozen=True)
class MutateUnroll(MutateChoice):
    kinds: tuple[str, ...] = ("unroll",)
