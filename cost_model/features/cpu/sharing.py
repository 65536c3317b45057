"""How the cores divide each tensor, and how many cache lines must therefore pass between them.

Each core takes a run of the parallel loop, so what it touches is cut along the loop's leading part.
"""

from __future__ import annotations

import math

from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.graph import Loop, Stage
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.common.native.marks import compiled, compiled_class
from metaschedule.common.native.numbers import ceil_div
from metaschedule.cost_model.features.cpu.footprint import Move, Stream, by_stride, footprint

ALIKE = 1.5  # two cuts whose spans are within this ratio leave the same part to each core


@compiled_class
class Portion:
    """What one core touches through one access."""

    tensor: Stage
    span: int  # elements in the dimension that is cut, and those inside it; 0 if none is
    nbytes: int
    run: int  # bytes that are contiguous
    of_all: int  # the bytes that all the cores touch


@compiled
def portion(tensor: Stage, offset: Form, stream: Stream, job: Loop | None, cores: int) -> Portion:
    stride, extent, whole = 0, 0, stream.table[0]
    for term in offset.terms:
        atom = term.atom
        leads = job is not None and (atom.is_quotient or not atom.arg) and atom.uses(job.level)
        if leads and abs(term.k) * atom.hi > stride * max(extent - 1, 0):
            stride, extent = abs(term.k), atom.hi + 1
    if not stride:
        return Portion(tensor, 0, whole.nbytes, whole.run, whole.nbytes)
    moves = stream.moves[:]
    for n, move in enumerate(moves):
        if move.stride == stride and move.extent == extent:
            moves[n] = Move(0, stride, ceil_div(extent, cores))
            break
    own = footprint(stream.width, by_stride(moves), 0)
    return Portion(tensor, stride * extent, own.nbytes, own.run, whole.nbytes)


@compiled_class
class Exchange:
    """Follows the stages in order. It counts bytes, over a whole run."""

    tensors: list[Stage]
    touched: list[int]  # of each of those, by one core
    writes: list[Portion]  # of the tensors that leave the loop that they are made in,
    threaded: list[int]  # and whether each was parallel
    kept: float = 0.0  # of what a stage writes, what the same core reads,
    moved: float = 0.0  # and what another does
    cuts: float = 0.0  # rows that end where another core's begin

    def _read(self, read: Portion, is_parallel: bool) -> None:
        for n, write in enumerate(self.writes):
            if write.tensor is not read.tensor:
                continue
            if read.span and write.span and abs(math.log(read.span / write.span)) < math.log(ALIKE):
                self.kept += read.of_all
            elif is_parallel or self.threaded[n]:
                self.moved += read.of_all / (1 if is_parallel and not read.span else 2)

    def add(self, portions: list[Portion], is_parallel: bool, is_local: bool) -> None:
        """Takes the portions of a stage's write, and then of its reads."""
        for each in portions:
            if each.tensor not in self.tensors:
                self.tensors.append(each.tensor)
                self.touched.append(0)
            n = self.tensors.index(each.tensor)
            self.touched[n] = max(self.touched[n], each.nbytes)
            self._read(each, is_parallel)
        write = portions[0]
        if not is_local:
            self.writes.append(write)
            self.threaded.append(int(is_parallel))
        self.cuts += write.nbytes / max(write.run, LINE) if write.span else 0
