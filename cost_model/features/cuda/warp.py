"""What one request of a warp costs, from the addresses that its lanes give."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from metaschedule.codegen.affine import Affine, Atom, Part, Var
from metaschedule.codegen.cuda.plan import WARP
from metaschedule.codegen.language.dtypes import Array

SECTOR, LINE, WORD = 32, 128, 4  # bytes; a line is also one word of each bank
Bound: TypeAlias = tuple[tuple[Var, int], ...]  # each thread loop, and its dimension of the block


class Request(NamedTuple):
    sectors: float  # of global memory
    wavefronts: float  # cycles of the path that L1 and shared memory have in common
    ways: float = 1.0  # of its bank conflict


class Activity(NamedTuple):
    lanes: int  # how many of the first warp's run the statement
    warps: int  # of a block that have such a lane
    threads: int


def _value(form: Affine, values: Mapping[Atom, Array]) -> Any:
    """Evaluates a form for many threads at once. Other loops are at their first iteration."""
    total: Any = form.const
    for atom, k in form.terms.items():
        if isinstance(atom, Part):
            arg = _value(atom.arg, values)
            total = total + k * (arg // atom.by if atom.is_quotient else arg % atom.by)
        elif atom in values:
            total = total + k * values[atom]
    return total


@lru_cache(maxsize=256)
def _threads(bound: Bound, block: tuple[int, ...]) -> tuple[dict[Atom, Array], Array]:
    """Each loop's value in each thread, in the order that makes warps; and which threads have an
    iteration of them all."""
    indices = np.unravel_index(np.arange(math.prod(block)), block, order="F")
    runs = np.ones(len(indices[0]), bool)
    for var, dim in bound:
        runs &= indices[dim] < var.extent
    return {var: indices[dim] for var, dim in bound}, runs


@lru_cache(maxsize=2048)
def activity(limits: tuple[Affine, ...], bound: Bound, block: tuple[int, ...]) -> Activity:
    """Which threads run a statement. `limits` are guards, taken at their first iteration."""
    values, runs = _threads(bound, block)
    for limit in limits:
        if (passed := runs & (_value(limit, values) >= 0)).any():
            runs = passed
    warps = np.flatnonzero(runs) // WARP
    return Activity(max(int(runs[:WARP].sum()), 1), len(set(warps.tolist())), len(warps))


def _addresses(offset: Affine, bound: Bound, block: tuple[int, ...], lanes: int) -> list[int]:
    values, runs = _threads(bound, block)
    addresses: list[int] = (runs * _value(offset, values))[runs][:lanes].tolist()
    return addresses


def from_banks(addresses: Sequence[int], nbytes: int) -> Request:
    """The cost of a request to shared memory, in which each lane asks for `nbytes`.

    Wide requests go in phases, of as many lanes as fill the banks once. A phase takes twice as
    many lanes if they ask in pairs.
    """
    size, count = min(LINE // nbytes, WARP), len(addresses)
    if size < WARP and any(
        all(n ^ by >= count or at == addresses[n ^ by] for n, at in enumerate(addresses))
        for by in (1, 2)
    ):
        size *= 2
    unit = max(nbytes, WORD)
    phases = [{at // unit for at in addresses[n : n + size]} for n in range(0, count, size)]
    turns = sum([max(Counter([at % (LINE // unit) for at in e]).values()) for e in phases])
    return Request(0, turns, turns / len(phases))


@lru_cache(maxsize=2048)
def shared_request(
    offset: Affine, nbytes: int, bound: Bound, block: tuple[int, ...], lanes: int
) -> Request:
    """The cost of a request to shared memory. `offset` is in bytes, and a lane takes `nbytes`."""
    return from_banks(_addresses(offset, bound, block, lanes), nbytes)


@lru_cache(maxsize=2048)
def global_request(
    offset: Affine, shift: int, bound: Bound, block: tuple[int, ...], lanes: int
) -> Request:
    """The mean of a request at `offset` and one that is `shift` bytes further on."""
    addresses, sectors, wavefronts = _addresses(offset, bound, block, lanes), 0.0, 0.0
    for by in (shifts := {0, shift % SECTOR}):
        touched = {(at + by) // SECTOR for at in addresses}
        sectors += len(touched)
        wavefronts += len({each * SECTOR // LINE for each in touched})
    return Request(sectors / len(shifts), wavefronts / len(shifts))
