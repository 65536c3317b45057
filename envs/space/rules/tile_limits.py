"""Which tile sizes of a `MultiLevelTiling` a GPU can launch, whatever is chosen after them.

Sizes that are still open count as 1, which is always a choice and never needs more of anything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var
from metaschedule.codegen.cuda.plan import MAX_BLOCK, MAX_THREADS, aligned
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.bounds import hull
from metaschedule.codegen.schedule.stage import BLOCKS, THREADS, VTHREAD, Graph
from metaschedule.codegen.target import CudaTarget

MAX_VIRTUAL_THREADS = 8
# The driver sets aside a thread's local memory for all that the device can hold, some 250,000.
MAX_TILE_BYTES = 32 * 1024


@lru_cache(maxsize=4096)
def _tile_elements(
    definition: Definition, tensor: str, shape: tuple[int, ...], tile: tuple[int, ...]
) -> int:
    """The box of `tensor` that a stage reads for a tile of its axes, wherever the tile is."""
    values, moving = {}, set()
    for axis, size in zip(definition.axes + definition.reduce_axes, tile, strict=True):
        outer, inner = Var("outer", axis.extent // size), Var("inner", size)
        values[axis] = affine.value_of(outer) * size + affine.value_of(inner)
        moving.add(inner)
    reads = [
        [(index and index.substitute(values), moving) for index in read.indices]
        for read in definition.reads
        if read.tensor == tensor
    ]
    spans = [hull([at[dim] for at in reads], extent)[1] for dim, extent in enumerate(shape)]
    return math.prod(map(min, spans, shape))


class TileLimits:
    """Follows the sizes that are chosen for one stage, and says which may come next."""

    def __init__(
        self, graph: Graph, stage: str, binds: Sequence[str], read_level: int, target: CudaTarget
    ) -> None:
        """`binds` are the tags of the first levels; shared tiles are filled at `read_level`."""
        self.graph, self.definition = graph, graph.stages[stage].definition
        self.binds, self.read_level, self.target = binds, read_level, target
        self.sizes: dict[tuple[Var, int], int] = {}  # by axis and level, from 0
        self.cached: list[str] = []
        for tensor in self.definition.sources if read_level else ():
            self.cached.append(tensor)
            if self._shared_bytes(self.sizes) > target.shared_bytes // 2:  # a gather needs it all
                self.cached.pop()

    def _tag(self, level: int) -> str | None:
        return self.binds[level] if level < len(self.binds) else None

    def _shared_bytes(self, sizes: dict[tuple[Var, int], int]) -> int:
        definition = self.definition
        tile = dict.fromkeys(definition.axes + definition.reduce_axes, 1)
        for (axis, level), size in sizes.items():
            if level >= self.read_level or self._tag(level) not in (None, *BLOCKS):
                tile[axis] *= size
        types = {tensor: self.graph.tensor_type(tensor) for tensor in self.cached}
        return sum(
            aligned(_tile_elements(definition, name, shape, tuple(tile.values())) * BYTES[dtype])
            for name, (shape, dtype) in types.items()
        )

    def allows(self, axis: Var, level: int, size: int) -> bool:
        """Whether the kernel can still be launched if `axis` takes `size` at `level`."""
        sizes, definition = self.sizes | {(axis, level): size}, self.definition

        spatial = [(self._tag(at), n) for (each, at), n in sizes.items() if each in definition.axes]

        def product(*tags: str | None) -> int:
            return math.prod([n for tag, n in spatial if tag in tags])

        each_result = BYTES[definition.dtype] + BYTES[definition.term.dtype]
        return size == 1 or (
            product(*THREADS) <= MAX_THREADS
            and product(THREADS[2]) <= MAX_BLOCK[2]
            and product(VTHREAD) <= MAX_VIRTUAL_THREADS
            and product(VTHREAD, None) * each_result <= MAX_TILE_BYTES
            and self._shared_bytes(sizes) <= self.target.shared_bytes
        )
