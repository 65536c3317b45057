"""How much memory a stage's loops touch, and how much of it each cache level must fetch."""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from metaschedule.codegen.schedule.bounds import LINE

PAGE, WAYS = 4096, 8


class Stream(NamedTuple):
    """One access, as (stride in elements, extent) for the loops that move it, by loop position."""

    width: int  # bytes of an element
    steps: dict[int, list[tuple[int, int]]]
    writes: bool = False
    held: int = 0  # innermost loops through which it stays in registers


# Bytes, in whole cache lines; the room that they take up, since rows a power of two apart share
# sets; and the bytes that are contiguous. The garbage collector soon stops visiting a plain tuple.
Footprint: TypeAlias = tuple[int, int, int]


@lru_cache(maxsize=16384)
def footprint(width: int, steps: tuple[tuple[int, int], ...]) -> Footprint:
    """`steps` are sorted by stride. Those that overlap, as a window does, extend one another."""
    unit, count, rows, run, pitch = 1, 1, 1, 0, 0
    for stride, extent in steps:
        if (stride <= unit * count and not stride % unit) or (not run and stride * width <= LINE):
            count += stride // unit * (extent - 1)
        else:
            if run:
                rows *= count
            else:
                run, pitch = count * width, stride * width
            unit, count = stride, extent
    if run:
        rows *= count
    else:
        run = count * width
    row = -(-run // LINE) * LINE
    crowded = max(row, math.gcd(pitch, PAGE)) if rows > WAYS else row
    return rows * row, rows * crowded, run


def footprints(stream: Stream, depth: int) -> list[Footprint]:
    """Entry `n` is what one pass through loops `n` and inward touches; entry `depth`, one point."""
    steps: list[tuple[int, int]] = []
    found = [footprint(stream.width, ())]
    for position in range(depth - 1, -1, -1):
        if position in stream.steps:
            for step in stream.steps[position]:
                insort(steps, step)
            found.append(footprint(stream.width, tuple(steps)))
        else:
            found.append(found[-1])
    return found[::-1]


class Traffic(NamedTuple):
    fetched: list[float]  # bytes, for each stream
    cost: float  # the same in total, weighted up for short runs and for writes
    resident: float  # the bytes that stay in the cache


def traffic(
    streams: Sequence[Stream],
    tables: Sequence[Sequence[Footprint]],
    totals: Sequence[float],
    trips: Sequence[float],
    capacity: float,
) -> Traffic:
    """What a cache fetches. `totals[n]` is the footprint of all streams from loop `n` in, and
    `trips[n]` how often that loop starts.

    Data outlives an iteration of a loop only if that iteration's footprint fits. A stream that
    crowds into a few sets evicts only itself.
    """
    fetched, cost = [], 0.0
    for stream, table in zip(streams, tables, strict=True):
        level, deepest, excess = 0, len(totals) - 1 - stream.held, 0.0
        while level < deepest:
            nbytes, room, _ = table[level]
            need = (totals[level] + room - nbytes) / capacity
            if need <= 1:
                break
            level, excess = level + 1, need
        if not level:
            fetched.append(0.0)
            continue
        nbytes, _, run = table[level - 1]
        part = min(excess - 0.7, 1)  # a slight excess evicts only some of it
        fetched.append(nbytes * trips[level - 1] * part)
        cost += fetched[-1] * (1 + LINE / max(run, LINE)) * (1.5 if stream.writes else 1)
    for each in totals:
        if each <= capacity:
            return Traffic(fetched, cost, each)
    return Traffic(fetched, cost, 0)
