"""Where everything lies while a model runs, and the tables in which `steps.ll` reads that.

The packed blocks of all steps lie in one piece of memory, in the order in which they are read. All
else but the model's inputs and outputs is in one *arena*:

    | values that later steps read |   | the step's shared scratch | each thread's scratch ...
                                                                   ^ the same place in every step

A value takes the lowest gap that holds it, and frees it after its last reader. So a pass keeps
returning to the same few addresses, which stay in the caches. The threads' part comes last, since
an export learns their number only when it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple, TypeAlias

from metaschedule.codegen.cpu.entries import BOUND, PACK, PAGE, WHOLE, Scratch, rounded_up
from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.bounds import LINE

ARENA = -1
Place: TypeAlias = tuple[int, int]  # the position of an argument, or `ARENA`; and an offset in it


@dataclass(frozen=True)
class Constant:
    """A constant input of a kernel. Those with equal keys have the same values."""

    key: Hashable
    read: Callable[[], Array] = field(compare=False)


class Bound(NamedTuple):
    """A kernel with its constants. Steps for which these are equal share one packed block."""

    kernel: CpuKernel
    constants: tuple[Constant, ...]


class Call(NamedTuple):
    """One step, which reads and writes values by name."""

    bound: Bound
    inputs: tuple[str, ...]  # those that are not constant
    output: str


class Table(NamedTuple):
    """What `steps.ll` takes."""

    words: list[int]
    entries: list[tuple[CpuKernel, str]]  # each kernel with the name of its entry point
    arena: Scratch


class _Row(NamedTuple):
    entry: tuple[CpuKernel, str]
    operands: list[Place]
    taken: int  # the bytes at the start of the arena that hold values during the step

    @property
    def scratch(self) -> Scratch:
        return self.entry[0].code.scratch[self.entry[1]]


def _table(rows: Sequence[_Row]) -> Table:
    shared = rounded_up(max((row.taken + row.scratch.shared for row in rows), default=0), PAGE)
    positions = {entry: n for n, entry in enumerate(dict.fromkeys(row.entry for row in rows))}
    words = [len(rows), max((len(row.operands) for row in rows), default=0)]
    for row in rows:
        words += [positions[row.entry], shared - row.scratch.shared, len(row.operands)]
        words += chain.from_iterable(row.operands)
    own = max((row.scratch.own for row in rows), default=0)
    return Table(words, list(positions), Scratch(shared, own))


def _lowest_gap(taken: Iterable[range], nbytes: int) -> range:
    start = 0
    for other in sorted(taken, key=lambda each: each.start):
        if start + nbytes <= other.start:
            break
        start = other.stop
    return range(start, start + nbytes)


def consecutive(sizes: Iterable[int]) -> list[int]:
    """The offsets of buffers that follow each other, each on a cache line; and then their end."""
    return list(accumulate((rounded_up(size, LINE) for size in sizes), initial=0))


class Plan:
    """The layout of a model whose steps are `calls`.

    A pass takes the packed weights, and then the values that are named in `arguments`: the model's
    inputs, and the outputs of those steps that the caller wants.
    """

    def __init__(self, calls: Sequence[Call], arguments: Sequence[str]) -> None:
        self.calls, self.arguments = calls, arguments
        packed = dict.fromkeys(call.bound for call in calls if call.bound.constants)
        *offsets, self.packed_bytes = consecutive(each.kernel.packed_bytes for each in packed)
        self.blocks = dict(zip(packed, offsets, strict=True))

    def running(self) -> Table:
        """The table of one pass."""
        places = {name: (n, 0) for n, name in enumerate(self.arguments, 1)}
        last_readers = {name: n for n, call in enumerate(self.calls) for name in call.inputs}
        live: dict[str, range] = {}
        rows = []
        for n, (bound, inputs, output) in enumerate(self.calls):
            if output not in places:
                nbytes = rounded_up(bound.kernel.workload.outputs[0].nbytes, LINE)
                live[output] = _lowest_gap(live.values(), nbytes)
                places[output] = ARENA, live[output].start
            operands = [(0, self.blocks[bound])] if bound.constants else []
            operands += [places[name] for name in (*inputs, output)]
            taken = max((each.stop for each in live.values()), default=0)
            rows.append(_Row((bound.kernel, BOUND if bound.constants else WHOLE), operands, taken))
            live = {name: each for name, each in live.items() if last_readers.get(name, 0) > n}
        return _table(rows)

    def packing(self, offsets: Mapping[Constant, int]) -> Table:
        """The table that reads constants at these offsets in one argument, and packs the next."""
        return _table([
            _Row((kernel, PACK), [*[(0, offsets[each]) for each in constants], (1, start)], 0)
            for (kernel, constants), start in self.blocks.items()
        ])  # fmt: skip
