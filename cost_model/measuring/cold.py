"""Times a workload with its memory as cold as it is between two passes of a large model.

Its `working_set` is filled with copies of the packed block, and each call reads the next copy. So
the weights come from whichever cache holds that much, or from memory. An output that is too large
for a core's cache moves on in the same way. The inputs, which a step has just written, stay warm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from metaschedule.codegen.cpu.entries import PAGE, rounded_up
from metaschedule.codegen.cpu.kernel import TimedBinding
from metaschedule.codegen.cpu.runtime import zeroed_pages
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.bounds import LINE

MOST_CACHES = 4  # a working set of this many last-level caches is as cold as any larger one
_GRAIN = 2**25  # in which the memory grows, so that most trials reuse it
_memory = lru_cache(maxsize=1)(zeroed_pages)


class _Ring:
    """Memory of which no part is handed out again until `nbytes` of it have been."""

    def __init__(self, memory: Array, nbytes: int) -> None:
        self._memory, self._end, self._position = memory, nbytes, 0

    def take(self, nbytes: int) -> Array:
        start = self._position if self._position < self._end else 0
        self._position = start + rounded_up(nbytes, LINE)
        return self._memory[start : start + nbytes]


def calls_of(
    bindings: Sequence[TimedBinding], inputs: Sequence[Array], outputs: tuple[Array, ...]
) -> list[Callable[[], object]]:
    """A call of each binding of one workload, with its memory as cold as the workload says."""
    workload, (_, own_cache, shared_cache) = bindings[0].workload, bindings[0].kernel.target.caches
    if not (nbytes := min(workload.working_set, MOST_CACHES * shared_cache)):
        return [partial(each, *inputs, out=outputs) for each in bindings]
    # Kernels that are timed in turns share copies of the largest block, to save memory. The others
    # then compute with misplaced weights, so no result of a timed call may be used.
    block = max((each.block for each in bindings), key=len) if workload.constants else None
    if block is not None and block.size >= nbytes:  # it pushes itself out of the caches
        block = None
    copied = 0 if block is None else rounded_up(nbytes, block.size) + block.size
    largest = max(each.nbytes for each in outputs)
    written = (largest > own_cache) * (nbytes + largest)
    memory = _memory(rounded_up(max(copied + written, 1), _GRAIN))
    memory[copied : copied + written : PAGE] = 0  # so that no timed call is the first to touch it
    if block is not None:
        memory[:copied].reshape(-1, block.size)[:] = block
    weights, results = _Ring(memory, nbytes), _Ring(memory[copied:], nbytes)

    def moved(output: Array) -> Array:
        is_large = output.nbytes > own_cache
        return (
            results.take(output.nbytes).view(output.dtype).reshape(output.shape)
            if is_large
            else output
        )

    def call(binding: TimedBinding) -> object:
        if copied:
            binding.block = weights.take(binding.kernel.packed_bytes)
        return binding(*inputs, out=tuple(map(moved, outputs)) if written else outputs)

    return [partial(call, each) for each in bindings]
