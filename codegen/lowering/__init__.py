"""Lowers a schedule to a tree of loops over flat buffers, which the CPU back end prints as it is.

The passes are in `lower`. The CUDA back end has its own tree, and shares `values`, `summation`,
`size` and the expansions of the elementary functions.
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
