"""Moves a producer, a packed operand or a fused consumer to another of its legal places."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.draft import LOCATION_KINDS
from metaschedule.envs.space.mutators.choice import MutateChoice


@dataclass(frozen=True)
class MutateComputeLocation(MutateChoice):
    kinds: tuple[str, ...] = LOCATION_KINDS
