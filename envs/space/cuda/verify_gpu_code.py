"""The postprocessor that holds a candidate to a GPU's limits."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.cuda import plan
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.stage import VECTOR
from metaschedule.envs.space.analysis import gpu_of
from metaschedule.envs.space.draft import Draft, Rejected


@dataclass(frozen=True)
class VerifyGPUCode:
    """Rejects a candidate that the device could not launch.

    The limits on threads, blocks, shared memory and local memory come from the target.

    Args:
        max_virtual_threads: The most virtual threads that a stage may have.
        max_vector_bytes: The longest vectorized loop, in bytes.
    """

    max_virtual_threads: float = 8
    max_vector_bytes: float = 16

    def __call__(self, draft: Draft) -> None:
        for launch in plan.launches(draft.schedule.nests):
            plan.check_limits(launch, gpu_of(draft, self))
            for name, role in launch.roles.items():
                threads = math.prod([var.extent for var in role.virtual])
                lanes = [var.extent for var, loop in role.nest.loops if loop.kind == VECTOR]
                nbytes = max(lanes, default=0) * BYTES[role.nest.stage.definition.dtype]
                for asked, limit, what in (
                    (threads, self.max_virtual_threads, "virtual threads"),
                    (nbytes, self.max_vector_bytes, "bytes in a vector"),
                ):
                    if asked > limit:
                        raise Rejected(f"{name} asks for {asked} {what}; the limit is {limit}")
