"""Times a workload whose constants are cold, as they are between two passes of a large model.

Its `working_set` is filled with copies of the packed block, and each call reads the next copy. So
the weights come from whichever cache holds that much, or from memory, while the inputs stay warm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from metaschedule.codegen.cpu.entries import rounded_up
from metaschedule.codegen.cpu.kernel import TimedBinding
from metaschedule.codegen.cpu.runtime import zeroed_pages
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget

MOST_CACHES = 4  # a working set of this many last-level caches is as cold as any larger one
_GRAIN = 2**25  # in which the memory grows, so that most trials reuse it
_memory = lru_cache(maxsize=1)(zeroed_pages)


def ring_bytes(workload: Workload, target: CpuTarget) -> int:
    """The bytes that timing goes through before it reads a constant again; 0 if they stay warm."""
    return min(workload.working_set, MOST_CACHES * target.caches[2]) if workload.constants else 0


class _Ring:
    """Kernels that are timed in turns share it: their blocks hold the same values, reordered."""

    def __init__(self, nbytes: int, blocks: Sequence[Array]) -> None:
        self._end, self._position, block = nbytes, 0, max(blocks, key=len)
        copies = -(-nbytes // block.size) + 1
        self._bytes = _memory(rounded_up(copies * block.size, _GRAIN))
        self._bytes[: copies * block.size].reshape(copies, -1)[:] = block

    def take(self, nbytes: int) -> Array:
        start = self._position if self._position < self._end else 0
        self._position = start + nbytes
        return self._bytes[start : self._position]


def calls_of(
    bindings: Sequence[TimedBinding], inputs: Sequence[Array], outputs: tuple[Array, ...]
) -> list[Callable[[], object]]:
    """A call of each binding of one workload, with its constants as cold as the workload says."""
    calls = [partial(each, *inputs, out=outputs) for each in bindings]
    if not (nbytes := ring_bytes(bindings[0].workload, bindings[0].kernel.target)):
        return [*calls]
    ring = _Ring(nbytes, [each.block for each in bindings])

    def cold(binding: TimedBinding, call: Callable[[], object]) -> object:
        binding.block = ring.take(binding.kernel.packed_bytes)
        return call()

    return [partial(cold, *pair) for pair in zip(bindings, calls, strict=True)]
