"""The ways to block Winograd's algorithm on a CPU, each with a rough count of its cycles.

The counts only decide which sizes the rule offers, and how often sampling takes each.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from metaschedule.codegen.compact.export import machine_of
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.minimal_filtering import ALGORITHMS, TAPS
from metaschedule.codegen.target import LAUNCH_CYCLES, Target
from metaschedule.common.native.numbers import ceil_div, fill
from metaschedule.envs.space.cpu.compiled.register_tiles import Problem, Tile, widths_of
from metaschedule.envs.space.draft import Choice

DIRECT = "direct"
TILES = {f"F({size}x{size},{TAPS}x{TAPS})": size for size in ALGORITHMS}  # by algorithm
STORED, INLINE = "stored", "inline"  # the transformed filters
BLOCK, ROOT = "block", "root"  # where the image is transformed
TRANSFORM_CYCLES = 2.5  # for each vector of a transformed tile, along both dimensions
INLINE_SPARE_REGISTERS, INLINE_LOADS = 4, 8  # for the filters, in each step of the products
MOST_INLINE_REPEATS = 4  # of the filters' transform
INLINE_OVERHEAD = 1.4  # over the peak rate, since each multiply-add loads a value of the image
MOST_COLD_SHARE = 0.65  # of the nominal time to read weights from memory, since they are prefetched
KEEP_TILE, KEEP_PLAN = 0.75, 0.8  # of the best speed


class Sizes(NamedTuple):
    """What the plans of a convolution depend on. Channels are those of one group."""

    tiles: tuple[int, ...]  # for each of `TILES`
    points: int  # of the result, for each channel
    groups: int
    inputs: int
    outputs: int
    dtype: str
    is_constant: bool  # whether the filters are
    working_set: int  # the workload's, which says how cold those are


class Plan(NamedTuple):
    """The answers to the rule's decisions, in order.

    Attributes:
        algorithm: A key of `TILES`, or `DIRECT`, which leaves the rest to other rules.
        filters: Whether the transformed filters are stored, or are made in registers as the
            products need them. That repeats arithmetic, but reads only the nine weights.
        width: The output channels of the products' register tile.
        rows: The image's tiles in that register tile.
        channels: The output channels of one parallel job.
        tiles: The image's tiles in one parallel job.
        image: Whether each job transforms its own tiles, or all are transformed first.
    """

    algorithm: str
    filters: str = STORED
    width: int = 0
    rows: int = 0
    channels: int = 0
    tiles: int = 0
    image: str = BLOCK


def _even_sizes(extent: int, unit: int, parts: set[int]) -> list[int]:
    """The multiples of `unit` that cut `extent` most evenly into these numbers of parts."""
    return sorted({ceil_div(ceil_div(extent, unit), count) * unit for count in parts})


def _is_even(extent: int, size: int) -> bool:
    """Whether no smaller size would cut `extent` into as few parts."""
    return size == ceil_div(extent, ceil_div(extent, size))


class _Planner:
    """The plans of one algorithm."""

    def __init__(self, sizes: Sizes, target: Target, algorithm: str, tiles: int) -> None:
        self.sizes, self.target, self.algorithm, self.tiles = sizes, target, algorithm, tiles
        self.span, self.lanes = TILES[algorithm] + TAPS - 1, target.lanes(sizes.dtype)

    def register_tiles(self) -> Iterator[tuple[Plan, float]]:
        """Each has its share of the peak rate of multiply-adds."""
        outputs, lanes, found = self.sizes.outputs, self.lanes, list[Tile]()
        machine, widths = machine_of(self.target), widths_of(outputs, lanes)
        problem = Problem(machine, lanes, [outputs, self.tiles], [0b10, 0b01], 0, widths)
        problem.search(0.0, found)
        found = [
            tile
            for tile in found
            if _is_even(self.tiles, tile.first_size)
            and _is_even(ceil_div(outputs, lanes), ceil_div(tile.width, lanes))
        ]
        least = KEEP_TILE * max(tile.merit for tile in found)
        for tile in (each for each in found if each.merit >= least):
            yield Plan(self.algorithm, STORED, tile.width, tile.first_size), tile.merit
        # With inline filters, a register tile also spans a row of each of its tiles.
        most = (self.target.registers - INLINE_SPARE_REGISTERS) // self.span
        if (repeats := ceil_div(self.tiles, most)) <= MOST_INLINE_REPEATS:
            loads = INLINE_LOADS * repeats / (self.span * self.tiles)
            plan = Plan(self.algorithm, INLINE, min(lanes, outputs), ceil_div(self.tiles, repeats))
            yield plan, fill(outputs, lanes) / (INLINE_OVERHEAD + loads)

    def plans(self) -> Iterator[tuple[Plan, float]]:
        """Each has its cycles."""
        cores, outputs = self.target.parallel_units, self.sizes.outputs
        for tile, merit in self.register_tiles():
            counts = {ceil_div(self.tiles, n * tile.rows) for n in (1, 2, 3, 4, 8)}
            for channels, tiles, image in product(
                _even_sizes(outputs, tile.width, {1, 2, 4, cores, 2 * cores, 4 * cores}),
                _even_sizes(self.tiles, tile.rows, counts),
                (BLOCK, ROOT),
            ):
                if image == BLOCK or channels < outputs:
                    plan = tile._replace(channels=channels, tiles=tiles, image=image)
                    yield plan, self.cycles(plan, merit)

    def cycles(self, plan: Plan, merit: float) -> float:
        """Those of the busiest core."""
        sizes, target, places = self.sizes, self.target, self.span**2
        cores, nbytes = target.parallel_units, BYTES[sizes.dtype]
        blocks, parts = ceil_div(self.tiles, plan.tiles), ceil_div(sizes.outputs, plan.channels)
        jobs = ceil_div(sizes.groups * blocks * parts, cores)
        all_tiles, channels = sizes.groups * self.tiles, min(plan.channels, sizes.outputs)
        tiles = min(jobs * plan.tiles, all_tiles * parts)  # over all its jobs
        l1, l2, l3 = target.on_chip_bytes
        near, far, farthest = map(target.bytes_per_cycle, (1, 2, 3))

        weights = (places if plan.filters == STORED else TAPS**2) * sizes.inputs * nbytes
        own = weights * channels * ceil_div(jobs, blocks)  # the bytes that the core reads at all
        held = places * plan.tiles * (sizes.inputs + channels) * nbytes
        streamed = weights * channels * jobs if weights * channels + held > l2 else own
        cold_share = min(0.5 + max(own * cores, sizes.working_set) / l3, MOST_COLD_SHARE)
        streaming = max(streamed / far, cold_share * own / farthest)
        adding = places * tiles * sizes.inputs * channels / (self.lanes * target.vector_pipes)
        products = max(adding / merit, streaming) + 0.2 * min(adding / merit, streaming)
        # A panel that outgrows the nearest cache is fetched again for each register tile.
        is_large = plan.filters == STORED and plan.width * sizes.inputs * nbytes > 0.75 * l1
        products += 0.3 * weights * channels * (tiles / plan.rows if is_large else jobs) / near

        vectors = ceil_div(sizes.inputs, self.lanes)
        transformed = vectors * (tiles if plan.image == BLOCK else all_tiles / cores)
        transformed += tiles * ceil_div(channels, self.lanes)
        rest = places * transformed * TRANSFORM_CYCLES * (1 + min(held / l2, 2))
        if plan.image == ROOT:
            rest += LAUNCH_CYCLES + places * tiles * sizes.inputs * nbytes / far / 2
        if not sizes.is_constant:
            rest += LAUNCH_CYCLES + 2 * weights * sizes.outputs * sizes.groups / cores / far
        return products + rest


@lru_cache(maxsize=64)
def plans(sizes: Sizes, target: Target) -> dict[Plan, float]:
    """The cycles of the direct algorithm, and of the good plans of each of the others."""
    lanes = target.lanes(sizes.dtype)
    updates = sizes.points * TAPS**2 * sizes.groups * sizes.inputs * ceil_div(sizes.outputs, lanes)
    found = {Plan(DIRECT): 1.15 * updates / (target.vector_pipes * target.parallel_units)}
    for algorithm, tiles in zip(TILES, sizes.tiles, strict=True):
        every = dict(_Planner(sizes, target, algorithm, tiles).plans())
        for filters in (STORED, INLINE):
            own = {plan: cycles for plan, cycles in every.items() if plan.filters == filters}
            most = min(own.values(), default=0) / KEEP_PLAN
            if most <= 2 * min(every.values()):
                found |= {plan: cycles for plan, cycles in own.items() if cycles <= most}
    return found


@lru_cache(maxsize=4096)
def best_plans(sizes: Sizes, target: Target, chosen: tuple[Choice, ...]) -> dict[Choice, Plan]:
    """Of the plans that start with the `chosen` answers, the best for each next answer."""
    cycles, depth = plans(sizes, target), len(chosen)
    left = sorted((plan for plan in cycles if plan[:depth] == chosen), key=cycles.__getitem__)
    best = {plan[depth]: plan for plan in reversed(left)}
    return {choice: best[choice] for choice in sorted(best, key=lambda e: (e != DIRECT, e))}
