"""The loops and tiles of a scheduled contraction, seen as those of a matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language.contraction import GemmView
from metaschedule.codegen.schedule.bounds import Nest, hull
from metaschedule.codegen.schedule.stage import BLOCKS, PARALLEL, SERIAL, THREADS, VTHREAD
from metaschedule.common.errors import InputError, one_of

GRID, GROUP, TENSORIZED = "grid", "group", "tensorized"
_ROLES = {SERIAL: SERIAL, PARALLEL: GRID, VTHREAD: GROUP}
_ROLES |= dict.fromkeys(BLOCKS, GRID) | dict.fromkeys(THREADS, GROUP)
Blocks = list[tuple[str, int]]  # a layout: (axis or kind, extent), outermost first


class Tile(NamedTuple):
    """A box of a tensor. Its start is a form in the loops outside it."""

    start: tuple[Affine, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class GemmSchedule:
    """A scheduled contraction as C = A × B. A *tile* is what one step of its serial loops uses."""

    nest: Nest
    view: GemmView

    @property
    def kinds(self) -> dict[str, str | None]:
        """Each loop's kind: "B", "M", "N" or "K", or None for a fusion of different kinds."""
        loops = self.nest.stage.loops
        kinds = {loop.name: {self.view.kinds[axis] for axis in loop.feeds} for loop in loops}
        return {name: found.pop() if len(found) == 1 else None for name, found in kinds.items()}

    @property
    def roles(self) -> dict[str, str]:
        """Each loop's role: "serial", "grid", "group", or "tensorized" if it leaves no loop."""
        return {loop.name: _ROLES.get(loop.kind, TENSORIZED) for loop in self.nest.stage.loops}

    @property
    def is_k_sliced(self) -> bool:
        """Whether a thread has only a part of its group's K, so that partial sums are reduced."""
        return any(e.reduces and e.kind in THREADS and var.hi for var, e in self.nest.loops)

    def group_tile(self, operand: str) -> Tile:
        """Returns the tile of an operand that a block of threads uses.

        Args:
            operand: `"A"`, `"B"` or `"C"`.

        Raises:
            InputError: If the operand is not read directly from one box of one tensor.
        """
        return self._tile(operand, (GROUP, TENSORIZED))

    def thread_tile(self, operand: str) -> Tile:
        """Does what `group_tile` does for one thread, or for one warp on tensor cores."""
        return self._tile(operand, (TENSORIZED,))

    def _tile(self, operand: str, inner: Sequence[str]) -> Tile:
        nest, roles = self.nest, self.roles
        moving = {var for var in nest.vars if roles[var.name] in inner}
        tensors = {"A": self.view.a, "B": self.view.b, "C": ()}[one_of("operand", operand, "ABC")]
        reads = [read.indices for read in nest.reads if read.tensor in tensors[:1]]
        if not reads:
            reads = [tuple(nest.stored_at)]
        elif len(tensors) > 1 or any(None in indices for indices in reads):
            raise InputError(f"{operand} has no tile: it is not read from one tensor, directly")
        elif self.view.a == self.view.b:  # each factor has its own read of it
            reads = [reads[0 if operand.strip().upper() == "A" else -1]]
        spans = [hull([(index, moving) for index in dim], 0) for dim in zip(*reads, strict=True)]
        if not all(size for _, size in spans):
            raise InputError(f"{operand} has no tile: it is read at places that move apart")
        return Tile(tuple(start for start, _ in spans), tuple(size for _, size in spans))

    def to_bmnk(self, blocks: Blocks) -> Blocks:
        """Converts a layout of (axis, extent) to one of (kind, extent), merging neighbours.

        Raises:
            InputError: If an axis is unknown, or neither factor uses it.
        """
        joined: Blocks = []
        for axis, extent in blocks:
            kind = self.view.kinds[one_of("axis", axis, self.view.kinds)]
            if kind is None:
                raise InputError(f"{axis} has no kind: neither factor uses it")
            if joined and joined[-1][0] == kind:
                extent *= joined.pop()[1]
            joined.append((kind, extent))
        return joined

    def from_bmnk(self, blocks: Blocks) -> Blocks:
        """Converts a layout of (kind, extent) to one of (axis, extent), from the last axis.

        Raises:
            InputError: If a kind is unknown, or an extent does not divide that kind's axes.
        """
        definition = self.nest.stage.definition
        left = {axis.name: axis.extent for axis in definition.axes + definition.reduce_axes}
        found: Blocks = []
        for given, extent in reversed(blocks):
            kind, rest = one_of("kind", given, "BMNK"), extent
            for axis in reversed([name for name in left if self.view.kinds[name] == kind]):
                part = min(rest, left[axis])
                if rest % part or left[axis] % part:
                    break
                found += [(axis, part)] * (part > 1)
                rest, left[axis] = rest // part, left[axis] // part
            if rest != 1:
                raise InputError(f"a block of {extent} does not divide the axes of {kind}")
        return found[::-1]
