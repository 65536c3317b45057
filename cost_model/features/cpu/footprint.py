"""How much memory a stage's loops touch, and how much of it each cache level must fetch."""

from __future__ import annotations

from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, power_of_two_in

PAGE, WAYS = 4096, 8
MOST_BYTES = 2.0**59  # overlapping rows count again, which must not overflow an integer


@compiled_class
class Move:
    """How one loop moves an access."""

    position: int  # of the loop
    stride: int  # in elements
    extent: int


@compiled_class
class Footprint:
    nbytes: int  # in whole cache lines
    room: int  # that they take up in a cache, where rows a power of two apart share sets
    run: int  # the bytes that are contiguous


@compiled_class
class Stream:
    """One access."""

    width: int  # bytes of an element
    moves: list[Move]
    table: list[Footprint]  # entry `n` is what one pass through the loops from `n` inward touches
    writes: bool = False
    held: int = 0  # innermost loops through which it stays in registers


@compiled
def by_stride(moves: list[Move]) -> list[Move]:
    ordered = moves[:]
    for n in range(1, len(ordered)):
        move = ordered[n]
        while (
            n and (ordered[n - 1].stride - move.stride or ordered[n - 1].extent - move.extent) > 0
        ):
            ordered[n], n = ordered[n - 1], n - 1
        ordered[n] = move
    return ordered


@compiled
def footprint(width: int, moves: list[Move], outermost: int) -> Footprint:
    """Of the loops from `outermost` inward, with their moves sorted `by_stride`. Moves that
    overlap, as those of a window do, extend one another."""
    unit, count, rows, run, pitch = 1, 1, 1.0, 0, 0
    for move in moves:
        stride = move.stride
        if move.position < outermost:
            continue
        if (stride <= unit * count and not stride % unit) or (not run and stride * width <= LINE):
            count += stride // unit * (move.extent - 1)
        else:
            if run:
                rows *= count
            else:
                run, pitch = count * width, stride * width
            unit, count = stride, move.extent
    if run:
        rows *= count
    else:
        run = count * width
    row = ceil_div(run, LINE) * LINE
    crowded = max(row, power_of_two_in(pitch, PAGE)) if rows > WAYS else row
    return Footprint(int(min(rows * row, MOST_BYTES)), int(min(rows * crowded, MOST_BYTES)), run)


@compiled
def stream_of(width: int, moves: list[Move], loops: int) -> Stream:
    ordered, moved = by_stride(moves), [move.position for move in moves]
    table = [footprint(width, ordered, loops)] * (loops + 1)
    for n in range(loops - 1, -1, -1):
        table[n] = footprint(width, ordered, n) if n in moved else table[n + 1]
    return Stream(width, moves, table)


@compiled_class
class Traffic:
    fetched: list[float]  # bytes, for each stream
    cost: float = 0.0  # the same in total, weighted up for short runs and for writes
    resident: float = 0.0  # the bytes that stay in the cache


@compiled
def traffic(
    streams: list[Stream], totals: list[float], trips: list[float], capacity: float
) -> Traffic:
    """What a cache fetches. `totals[n]` is the footprint of all streams from loop `n` in, and
    `trips[n]` how often that loop starts.

    Data outlives an iteration of a loop only if that iteration's footprint fits. A stream that
    crowds into a few sets evicts only itself.
    """
    found = Traffic(empty(float))
    for stream in streams:
        level, excess, fetched = 0, 0.0, 0.0
        while level < len(totals) - 1 - stream.held:
            need = (
                totals[level] + stream.table[level].room - stream.table[level].nbytes
            ) / capacity
            if need <= 1:
                break
            level, excess = level + 1, need
        if level:
            missed = stream.table[level - 1]
            part = min(excess - 0.7, 1)  # a slight excess evicts only some of it
            fetched = missed.nbytes * trips[level - 1] * part
            found.cost += (
                fetched * (1 + LINE / max(missed.run, LINE)) * (1.5 if stream.writes else 1)
            )
        found.fetched.append(fetched)
    for each in totals:
        if each <= capacity:
            found.resident = each
            break
    return found
