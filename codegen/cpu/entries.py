"""The entry points of a kernel's code.

Each takes `(arguments, scratch, launch)`, and returns the status of its gathers (see `gathers`).

| entry    | `arguments` lists                                |
| `kernel` | the inputs, and the outputs                      |
| `pack`   | the constants, and the packed block, to fill     |
| `bound`  | the packed block, the other inputs, the outputs  |

A workload without constants has only `kernel`. Otherwise all three call two internal functions:
`@ahead` for the precomputed stages, and `@rest`. `kernel` copies no constant, and keeps the
precomputed results at the start of its scratch. The packed block holds no address, so it can move.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from metaschedule.codegen.cpu.memory import padded_bytes
from metaschedule.codegen.ir.function import Function
from metaschedule.codegen.lowering.tree import ARGUMENT, Buffer, Packing
from metaschedule.codegen.schedule.bounds import LINE

WHOLE, PACK, BOUND = "kernel", "pack", "bound"
AHEAD, REST = "ahead", "rest"
PARAMETERS = "(ptr %arguments, ptr %scratch, ptr %launch)"
PAGE = 4096  # threads' blocks are whole pages, so that no prefetcher strays into another's


def rounded_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class Scratch(NamedTuple):
    """The bytes of scratch that all threads share, and the bytes that each thread adds."""

    shared: int
    own: int

    def total(self, threads: int) -> int:
        return self.shared + threads * self.own


class Entries:
    """Writes the three entry points of a kernel with constants.

    `@ahead` and `@rest` both take `arguments`, which are the inputs and the outputs, followed by
    the results of `packing`. A buffer that a function does not use may be null.
    """

    def __init__(
        self, arguments: Sequence[Buffer], packing: Packing, declarations: dict[str, None]
    ) -> None:
        self.arguments, self.packing, self.declarations = arguments, packing, declarations
        sizes = [rounded_up(padded_bytes(buffer), LINE) for buffer in packing.block]
        starts = list(accumulate(sizes, initial=0))
        self.offsets = dict(zip(packing.block, starts, strict=False))
        self.packed_bytes = max(starts[-1], LINE)
        self.results_bytes = rounded_up(starts[len(packing.results)], PAGE)

    def scratch(self, ahead: Scratch, rest: Scratch) -> dict[str, Scratch]:
        both = Scratch(
            self.results_bytes + max(ahead.shared, rest.shared), max(ahead.own, rest.own)
        )
        return {WHOLE: both, PACK: ahead, BOUND: rest}

    def _given(self, f: Function, count: int) -> list[str]:
        slots = [f.value(f"getelementptr ptr, ptr %arguments, i64 {n}") for n in range(count)]
        return [f.value(f"load ptr, ptr {slot}") for slot in slots]

    def _within(self, f: Function, block: str, buffers: Sequence[Buffer]) -> dict[Buffer, str]:
        return {
            e: f.value(f"getelementptr i8, ptr {block}, i64 {self.offsets[e]}") for e in buffers
        }

    def _call(self, f: Function, name: str, places: Mapping[Buffer, str], scratch: str) -> str:
        buffers = (*self.arguments, *self.packing.results)
        listed = f.top(f"alloca [{len(buffers)} x ptr]")
        for n, buffer in enumerate(buffers):
            slot = f.value(f"getelementptr ptr, ptr {listed}, i64 {n}")
            f.line(f"store ptr {places.get(buffer, 'null')}, ptr {slot}")
        return f.value(f"call i64 @{name}(ptr {listed}, ptr {scratch}, ptr %launch)")

    def _whole(self, f: Function) -> str:
        places = dict(zip(self.arguments, self._given(f, len(self.arguments)), strict=True))
        places |= self._within(f, "%scratch", self.packing.results)
        scratch = f.value(f"getelementptr i8, ptr %scratch, i64 {self.results_bytes}")
        statuses = [("i64", self._call(f, name, places, scratch)) for name in (AHEAD, REST)]
        return f.call("i64", "llvm.umax.i64", *statuses)

    def _pack(self, f: Function) -> str:
        *given, block = self._given(f, len(self.packing.constants) + 1)
        sources = dict(zip(self.packing.constants, given, strict=True))
        places = self._within(f, block, self.packing.block)
        for buffer, place in places.items():
            if buffer.space == ARGUMENT:
                ends = ("ptr", place), ("ptr", sources[buffer])
                size = ("i64", str(buffer.nbytes)), ("i1", "false")
                f.call("void", "llvm.memcpy.p0.p0.i64", *ends, *size)
        return self._call(f, AHEAD, places | sources, "%scratch")

    def _bound(self, f: Function) -> str:
        constants = set(self.packing.constants)
        others = [each for each in self.arguments if each not in constants]
        block, *given = self._given(f, 1 + len(others))
        places = self._within(f, block, self.packing.block) | dict(zip(others, given, strict=True))
        return self._call(f, REST, places, "%scratch")

    def functions(self) -> list[str]:
        texts = []
        for name, write in ((WHOLE, self._whole), (PACK, self._pack), (BOUND, self._bound)):
            status = write(f := Function(self.declarations))
            texts.append(f.text(f"i64 @{name}{PARAMETERS}", f"i64 {status}"))
        return texts
