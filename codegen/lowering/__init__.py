"""Lowers a schedule to a tree of loops over flat buffers, which a back end prints as it is.

The CPU's passes are in `lower`. The CUDA back end has passes of its own, and shares `tree`,
`values`, `summation` and `elementary`.
"""

from __future__ import annotations

from metaschedule.codegen.lowering.build import build_tree
from metaschedule.codegen.lowering.peel import peel
from metaschedule.codegen.lowering.tree import Program
from metaschedule.codegen.schedule.primitives import pragmas
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import CpuTarget


def lower(schedule: Schedule, target: CpuTarget) -> Program:
    program = build_tree(pragmas.applied(schedule.nests), target)
    if packing := program.packing:
        packing = packing._replace(body=peel(packing.body))
    return program._replace(body=peel(program.body), packing=packing)
