"""Tiles every loop of a stage with data reuse into levels, with sizes that divide."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

from metaschedule.codegen.cuda.plan import VECTOR_BYTES
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import SHARED, TAGS, Attachment
from metaschedule.common.errors import InputError, one_of
from metaschedule.common.native.numbers import fill
from metaschedule.envs.space.analysis import divisors, follower, gpu_of, has_data_reuse
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effects, Fetch, Tiling
from metaschedule.envs.space.rules.tile_limits import TileLimits

NEEDS = ("never", "may", "must")


@lru_cache(maxsize=4096)
def _sizes(rest: int, limit: int, depth: int) -> tuple[list[int], list[int]]:
    """The sizes of a tile, and how many ways each leaves for the `depth` tiles outside it."""
    sizes = [d for d in divisors(rest) if d <= limit]
    return sizes, [
        sum(_sizes(rest // d, rest // d, depth - 1)[1]) if depth > 1 else 1 for d in sizes
    ]


@dataclass(frozen=True)
class MultiLevelTiling:
    """Tiles every loop of each stage that reuses data, with sizes that divide the loop.

    Levels count from 1, from the outside in. On a GPU, no size past its limits is offered.

    Args:
        structure: The levels from the outside in: `S` is data-parallel, and `R` reduces.
        max_innermost_factor: The largest size of a loop's innermost tile.
        cache_write: `"never"`, `"may"` or `"must"`: whether a write cache, or the elementwise
            consumer if there is one, is computed inside the tiles.
        write_scope: The memory of the write cache.
        fusion_levels: The levels at which the write cache or the consumer may be computed.
        cache_read: `"never"`, `"may"` or `"must"`: whether the operands get read caches.
        read_scope: The memory of the read caches.
        read_levels: The levels at which they may be filled.
        binds: On a GPU, a tag for each of the first levels, whose loops are fused and bound to it.
        max_vector_load: On a GPU, the most elements of a shared cache that a thread loads at once.

    Raises:
        InputError: If `structure` lacks `S` or `R`, or does not begin with an `S` for each of
            `binds`, or if a setting is not one of its words.
    """

    structure: str = "SSRSRS"
    max_innermost_factor: int = 64
    cache_write: str = "may"
    write_scope: str = "global"
    fusion_levels: tuple[int, ...] = (1, 2)
    cache_read: str = "never"
    read_scope: str = "global"
    read_levels: tuple[int, ...] = (3,)
    binds: tuple[str, ...] = ()
    max_vector_load: int = 4

    def __post_init__(self) -> None:
        if set(self.structure) != {"S", "R"}:
            raise InputError(f"structure must be made of both S and R, got {self.structure!r}")
        for setting in ("cache_write", "cache_read"):
            object.__setattr__(self, setting, one_of(setting, getattr(self, setting), NEEDS))
        object.__setattr__(self, "binds", tuple(one_of("tag", tag, TAGS) for tag in self.binds))
        if not self.structure.startswith("S" * len(self.binds)):
            raise InputError(f"binds needs {len(self.binds)} S levels first, in {self.structure!r}")

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in draft.consumers_first():
            stage = draft.schedule.graph.stages[name]
            if has_data_reuse(stage.definition) and not (stage.relations or stage.attachment):
                yield from self._schedule(draft, name)

    def _ask_level(self, name: str, what: str, need: str, levels: tuple[int, ...]) -> Asking[int]:
        usable = [level for level in levels if level <= len(self.structure)]
        choices = [0] if need == "never" or not usable else [0] * (need == "may") + usable
        return int((yield Decision(f"{name}.{what}", "fusion", choices, stage=name)))

    def _schedule(self, draft: Draft, name: str) -> Asking[None]:
        s, tiled = draft.schedule, name
        level = yield from self._ask_level(name, "fusion", self.cache_write, self.fusion_levels)
        consumer = follower(draft, name)
        if level and (self.binds or consumer is None or draft.definition(consumer).reducer):
            tiled, consumer = s.cache_write(name, self.write_scope), name
        limits = None
        if self.binds:
            shares = self.read_scope == SHARED and self.cache_read != "never"
            outermost = min(self.read_levels, default=0) * shares
            limits = TileLimits(s.graph, tiled, self.binds, outermost, gpu_of(draft, self))
        levels = yield from self._tile(draft, name, tiled, limits)
        for n, tag in enumerate(self.binds):
            levels[n] = [s[tiled].fuse(*levels[n])]
            s[tiled].bind(levels[n][0], tag)
        draft.tilings[tiled] = Tiling(name, tuple(loop for loops in levels[:-2] for loop in loops))
        if level and consumer:
            at = Attachment(tiled, levels[level - 1][-1], after=True)
            if is_legal(placement.attach, s.graph, s.graph.stages[consumer], at):
                s[consumer].reverse_compute_at(tiled, at.loop)
        level = yield from self._ask_level(name, "read_cache", self.cache_read, self.read_levels)
        sources = limits.cached if limits and limits.read_level else draft.definition(tiled).sources
        for tensor in sources if level else ():
            cache = s.cache_read(tensor, self.read_scope, [tiled])
            s[cache].compute_at(tiled, levels[level - 1][-1])
            if limits and limits.read_level:
                row = [1, *[n for n in s[cache].extents.values() if n > 1]][-1]
                most = min(
                    self.max_vector_load, VECTOR_BYTES // BYTES[draft.definition(cache).dtype]
                )
                widths = [n for n in range(1, most + 1) if not row % n]
                width = yield Decision(f"{cache}.vector", "vector", widths, None, cache, row)
                draft.fetches[cache] = Fetch(width)

    def _tile(
        self, draft: Draft, name: str, tiled: str, limits: TileLimits | None
    ) -> Asking[list[list[str]]]:
        """Sizes are asked from the inside out, weighted so that all tilings are equally likely."""
        stage, definition = draft.schedule[tiled], draft.definition(tiled)
        levels: list[list[str]] = [[] for _ in self.structure]
        lanes = draft.target.lanes(definition.dtype)
        for axis in definition.axes + definition.reduce_axes:
            letter = "S" if axis in definition.axes else "R"
            slots = [n for n, each in enumerate(self.structure) if each == letter]
            rest, factors = axis.extent, list[int]()
            for depth in range(len(slots) - 1, 0, -1):
                limit = rest if factors else self.max_innermost_factor
                choices, weights = map(list, _sizes(rest, limit, depth))
                if limits:
                    allowed = [limits.allows(axis, slots[depth], d) for d in choices]
                    choices, weights = [*compress(choices, allowed)], [*compress(weights, allowed)]
                in_lanes = axis is definition.axes[-1] and not factors
                nbytes = axis.extent // rest * BYTES[definition.dtype]
                rows = [(nbytes * d, fill(d, lanes) if in_lanes else 0, 0, 0, 0) for d in choices]
                factor = yield Decision(
                    f"{name}.tile.{axis.name}.{depth}",
                    "reduction_tile" if letter == "R" else "vector" if in_lanes else "tile",
                    choices,
                    weights,
                    tiled,
                    rest,
                    Effects(choices, rows),
                    f"{name}.tile.{axis.name}",
                )
                if limits:
                    limits.sizes[axis, slots[depth]] = factor
                factors.insert(0, factor)
                rest //= factor
            for slot, loop in zip(slots, stage.split(axis.name, factors=factors), strict=True):
                levels[slot].append(loop)
        stage.reorder(*[loop for loops in levels for loop in loops])
        return levels
