"""Times a workload with its memory as cold as it is between two passes of a large model.

Its `working_set` is filled with copies of the packed block, and each call reads the next copy. So
the weights come from whichever cache holds that much, or from memory. An output that is too large
for a core's cache moves on in the same way. The inputs, which a step has just written, stay warm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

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


def _sources(bindings: Sequence[TimedBinding], nbytes: int) -> list[Array | None]:
    """For each binding, the block whose copies it reads, or None if it needs no copies.

    Blocks of float32 are the same values reordered, so kernels that are timed in turns share one.
    Where types are mixed, another's block could have integers or denormals in the wrong places.
    """
    constants = bindings[0].workload.constants
    if not constants:
        return [None] * len(bindings)
    blocks = [each.block for each in bindings]
    if all(each.dtype == "float32" for each in constants):
        blocks = [max(blocks, key=len)] * len(blocks)
    blocks = [next(e for e in blocks if e is block or np.array_equal(e, block)) for block in blocks]
    return [each if each.size < nbytes else None for each in blocks]  # a larger one is cold anyway


def calls_of(
    bindings: Sequence[TimedBinding], inputs: Sequence[Array], outputs: tuple[Array, ...]
) -> list[Callable[[], object]]:
    """A call of each binding of one workload, with its memory as cold as the workload says."""
    workload, (_, own_cache, shared_cache) = bindings[0].workload, bindings[0].kernel.target.caches
    if not (nbytes := min(workload.working_set, MOST_CACHES * shared_cache)):
        return [partial(each, *inputs, out=outputs) for each in bindings]
    sources = _sources(bindings, nbytes)
    lengths = {id(e): rounded_up(nbytes, e.size) + e.size for e in sources if e is not None}
    copied, largest = sum(lengths.values()), max(each.nbytes for each in outputs)
    written = (largest > own_cache) * (nbytes + largest)
    memory = _memory(rounded_up(max(copied + written, 1), _GRAIN))
    memory[copied : copied + written : PAGE] = 0  # so that no timed call is the first to touch it
    weights: dict[int, _Ring] = {}
    for block in sources:
        if block is not None and id(block) not in weights:
            copies, memory = np.split(memory, [lengths[id(block)]])
            copies.reshape(-1, block.size)[:] = block
            weights[id(block)] = _Ring(copies, nbytes)
    results = _Ring(memory, nbytes)

    def moved(output: Array) -> Array:
        is_large = output.nbytes > own_cache
        return (
            results.take(output.nbytes).view(output.dtype).reshape(output.shape)
            if is_large
            else output
        )

    def call(binding: TimedBinding, ring: _Ring | None) -> object:
        if ring:
            binding.block = ring.take(binding.kernel.packed_bytes)
        return binding(*inputs, out=tuple(map(moved, outputs)) if written else outputs)

    return [partial(call, e, weights.get(id(b))) for e, b in zip(bindings, sources, strict=True)]
