"""Changes how many jobs a stage is cut into for the threads."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.mutators.choice import MutateChoice


@dataclass(frozen=True)
class MutateParallel(MutateChoice):
    kinds: tuple[str, ...] = ("parallel",)
