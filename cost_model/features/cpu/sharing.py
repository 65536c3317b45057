"""How the cores divide each tensor, and how many cache lines must therefore pass between them.

Each core takes a run of the parallel loop, so what it touches is cut along the loop's leading part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.cost_model.features.cpu.footprint import Footprint, Stream, footprint

ALIKE = 1.5  # two cuts whose spans are within this ratio leave the same part to each core


class Portion(NamedTuple):
    """What one core touches through one access."""

    span: int  # elements in the dimension that is cut, and those inside it; 0 if none is
    nbytes: int
    run: int  # bytes that are contiguous
    of_all: int  # the bytes that all the cores touch


def portion(
    offset: Affine, stream: Stream, whole: Footprint, job: Var | None, cores: int
) -> Portion:
    stride = extent = 0
    for atom, k in offset.terms.items() if job else ():
        leads = atom is job or (type(atom) is Part and atom.is_quotient and job in atom.vars)
        if leads and abs(k) * atom.hi > stride * max(extent - 1, 0):
            stride, extent = abs(k), atom.hi + 1
    if not stride:
        return Portion(0, whole[0], whole[2], whole[0])
    steps = [step for each in stream.steps.values() for step in each]
    steps[steps.index((stride, extent))] = stride, -(-extent // cores)
    nbytes, _, run = footprint(stream.width, tuple(sorted(steps)))
    return Portion(stride * extent, nbytes, run, whole[0])


class Exchange(NamedTuple):
    """Cache lines, over a whole run."""

    kept: float  # of what a stage writes, those that the same core reads
    moved: float  # and those that another does
    cut: float  # rows that end where another core's begin
    resident: float  # all that one core touches


def exchange(
    stages: Sequence[tuple[Sequence[str], Sequence[Portion], bool]], local: Set[str]
) -> Exchange:
    """Each stage, in order, gives its tensors (its own first), their portions, and whether it is
    parallel. `local` tensors never leave the loop that they are made in."""
    kept = moved = cut = 0.0
    written: dict[str, tuple[int, bool]] = {}
    touched: dict[str, int] = {}
    for tensors, portions, parallel in stages:
        for tensor, (span, nbytes, _, of_all) in zip(tensors, portions, strict=True):
            touched[tensor] = max(touched.get(tensor, 0), nbytes)
            if tensor in written and tensor not in local:
                their_span, theirs_parallel = written[tensor]
                if span and their_span and abs(math.log(span / their_span)) < math.log(ALIKE):
                    kept += of_all
                elif parallel or theirs_parallel:
                    moved += of_all if parallel and not span else of_all / 2
        span, nbytes, run, _ = portions[0]
        written[tensors[0]] = span, parallel
        cut += nbytes / max(run, LINE) if span else 0
    return Exchange(kept / LINE, moved / LINE, cut, sum(touched.values()) / LINE)
