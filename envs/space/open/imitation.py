"""Translates the steps of any schedule into moves of the open space.

The given schedule is replayed beside the game. After each step the two have the same stages and
loops in the same order, though not always by the same names, so both are matched by position.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from metaschedule.codegen.schedule.index_map import Index, IndexMap
from metaschedule.codegen.schedule.primitives.pragmas import SKIP_PADDING, STREAM_CONSTANTS
from metaschedule.codegen.schedule.schedule import repeat
from metaschedule.codegen.schedule.stage import GLOBAL
from metaschedule.codegen.schedule.trace import Step
from metaschedule.common.errors import InputError
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.limits import full_extents
from metaschedule.envs.space.open.moves import OFFERED, Move, moved
from metaschedule.envs.space.open.position import is_whole, topic_of
from metaschedule.workloads.compiling import Schedule


class Inexpressible(InputError):
    """The open space has no legal moves for a step."""


def _shifts(now: Sequence[Any], wanted: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """Few pairs of a source and a place, which `moved` takes to make one order into the other."""
    order, runs = list(now), SequenceMatcher(None, now, wanted).get_matching_blocks()
    kept = {item for start, _, size in runs for item in now[start : start + size]}
    for n, item in enumerate(wanted):
        source, place = order.index(item), order.index(wanted[n - 1]) + 1 if n else 0
        place -= source < place
        if item not in kept and source != place:
            order = moved(order, source, place)
            yield source, place


def _why_not(game: Game, move: Move) -> str:
    position = game.position
    if not game.moves_left:
        return f"an episode has at most {len(game.moves)} moves"
    if move[0] not in OFFERED[game.target.backend]:
        return f"the open space of {game.target} has no {move[0]}"
    if is_whole(move) and (objection := position.objection(move)):
        return objection
    n = next(n for n in range(len(move)) if move[n] not in position.choices(move[:n]))
    choices = position.choices(move[:n])
    legal = f"{choices[0]} to {choices[-1]}" if isinstance(choices, range) else list(choices)
    return f"{move[n]!r} is not a legal {topic_of(move[:n])} there; those are {legal}"


class Translation:
    """Plays the moves that do what one step does.

    Args:
        game: It has followed `before` so far.
        before: The other schedule, without the step.
        after: The same with the step.
        last: That schedule once it is finished, which decides how long its loops are.
    """

    def __init__(self, game: Game, before: Schedule, after: Schedule, last: Schedule) -> None:
        self.game, self.before, self.after, self.last = game, before, after, last
        self.stages = dict(zip(before.stages, game.schedule.stages, strict=True))
        self.is_cpu = game.target.backend == "cpu"

    def follow(self, step: Step) -> None:
        """Raises `Inexpressible` if that cannot be done. Some moves may have been played then."""
        if not (translate := getattr(self, f"_{step.primitive}", None)):
            raise Inexpressible(f"the open space has no {step.primitive}")
        if step.stage is not None and step.stage not in self.stages:
            raise Inexpressible("the open space has no groups")
        translate(*[step.stage] * (step.stage is not None), *step.args, **dict(step.keywords))

    def play(self, primitive: str, stage: str, *arguments: Any) -> None:
        if not self.game.play(move := (primitive, self.stages[stage], *arguments)):
            raise Inexpressible(_why_not(self.game, move))

    def loops(self, stage: str) -> list[str]:
        """The game's loops of one of the other schedule's stages."""
        return self.game.schedule[self.stages[stage]].loops

    def axes(self, stage: str) -> Sequence[str]:
        """The game's axes of that stage, whose order a `reorder` of its loops does not change."""
        return self.game.schedule.graph.stages[self.stages[stage]].definition.axis_names

    def loop(self, stage: str, name: str) -> str:
        return self.loops(stage)[self.before[stage].loops.index(name)]

    def extent(self, stage: str, loop: str) -> int:
        """The most iterations that one of the game's loops can have."""
        return full_extents(self.game.schedule.graph.stages[self.stages[stage]])[loop]

    def final_extent(self, stage: str, loop: str) -> int:
        """That of one of the other schedule's loops at its end, if the loop lasts until then."""
        now, last = (each.graph.stages.get(stage) for each in (self.after, self.last))
        assert now
        is_kept = last and now.loops[now.position(loop)] in last.loops
        return self.last[stage].extents[loop] if is_kept else full_extents(now)[loop]

    def _split(self, stage: str, loop: str, **given: Any) -> None:
        at = self.before[stage].loops.index(loop)
        if "nparts" in given:
            given["factor"] = self.final_extent(stage, self.after[stage].loops[at + 1])
        for factor in reversed(given.get("factors", [given.get("factor")])):
            outer = self.loops(stage)[at]
            self.play("split", stage, outer, min(factor, self.extent(stage, outer)))

    def _fuse(self, stage: str, *names: str) -> None:
        if not names:
            return self.play("add_unit_loop", stage)
        at = self.before[stage].loops.index(names[0])
        for _ in names[1:]:
            self.play("fuse", stage, self.loops(stage)[at])

    def _reorder(self, stage: str, *names: str) -> None:
        for source, place in _shifts(self.before[stage].loops, self.after[stage].loops):
            self.play("reorder", stage, self.loops(stage)[source], self.loops(stage)[place])

    def annotate(self, primitive: str, stage: str, loop: str, *arguments: Any) -> None:
        """Leaves out what would do nothing, on a loop of one iteration."""
        if self.extent(stage, own := self.loop(stage, loop)) > 1:
            self.play(primitive, stage, own, *arguments)

    def _parallel(self, stage: str, loop: str) -> None:
        self.annotate("parallel", stage, loop)

    def _vectorize(self, stage: str, loop: str) -> None:
        self.annotate("vectorize", stage, loop)

    def _bind(self, stage: str, loop: str, tag: str) -> None:
        self.annotate("bind", stage, loop, tag)

    def _unroll(self, stage: str, loop: str, factor: int | None = None) -> None:
        extent = self.extent(stage, self.loop(stage, loop))
        factor = min(factor or self.final_extent(stage, loop), extent)
        if factor > 1:
            self.annotate("unroll", stage, loop, factor)

    def _compute_inline(self, stage: str) -> None:
        self.play("inline", stage)

    def attach(self, primitive: str, stage: str, host: str, loop: str) -> None:
        if self.before.graph.stages[stage].attachment != self.after.graph.stages[stage].attachment:
            self.play(primitive, stage, self.stages[host], self.loop(host, loop))

    def _compute_at(self, stage: str, host: str, loop: str) -> None:
        self.attach("compute_at", stage, host, loop)

    def _reverse_compute_at(self, stage: str, host: str, loop: str) -> None:
        self.attach("reverse_compute_at", stage, host, loop)

    def _compute_root(self, stage: str) -> None:
        if self.before.graph.stages[stage].attachment:
            raise Inexpressible("the open space moves no stage back to the top level")

    def _cache_read(self, tensor: str, scope: str, readers: list[str]) -> None:
        if len(set(readers)) > 1:
            raise Inexpressible("in the open space a cache has one reader")
        tensor = self.stages.get(tensor, tensor)
        self.play("cache", readers[0], tensor, GLOBAL if self.is_cpu else scope)

    def _cache_write(self, stage: str, scope: str) -> None:
        self._cache_read(stage, scope, [stage])

    def _set_scope(self, stage: str, scope: str) -> None:
        if not self.is_cpu and self.before.graph.stages[stage].scope != scope:
            self.play("set_scope", stage, scope)

    def _decompose_reduction(self, stage: str, loop: str) -> None:
        """It moves only the stores of a reduction's first values, and is left out."""

    def _pragma(self, stage: str, loop: str, key: str, value: int) -> None:
        """Those for the step of a model change no loop, and are left out."""
        if key not in (SKIP_PADDING, STREAM_CONSTANTS):
            raise Inexpressible("the open space has no pragma")

    def _rfactor(self, stage: str, loop: str, factor_axis: int = 0) -> None:
        rank = len(self.before.graph.stages[stage].definition.axes)
        self.play("rfactor", stage, self.loop(stage, loop), factor_axis % (rank + 1))

    def _to_dot(self, stage: str, kind: str) -> None:
        self.play("to_dot", stage, kind)

    def _widen(self, tensor: str, reader: str) -> None:
        self.play("widen", reader, self.stages.get(tensor, tensor))

    def _transform_layout(self, stage: str, index_map: IndexMap) -> None:
        wanted: list[Any] = list(index_map.indices)
        now: list[Index] = [("axis", n) for n in range(index_map.rank)]
        for index in wanted:
            match index:
                case ("mod", whole, int(size)) if whole in now and size > 1:
                    source, blocks = now.index(whole), ("floordiv", whole, size)
                    later = wanted[wanted.index(blocks) :] if blocks in wanted else []
                    first = next((n for n, e in enumerate(now) if e in later), len(now))
                    place = first - (source < first)
                    axes = self.axes(stage)
                    self.play("pack", stage, axes[source], size, axes[place])
                    now[source] = blocks
                    now = [*moved(now, source, place), index]
        if len(now) != len(wanted) or set(now) != set(wanted):
            raise Inexpressible("the open space only cuts axes into blocks, and reorders them")
        for source, place in _shifts(now, wanted):
            self.play("pack", stage, self.axes(stage)[source], 1, self.axes(stage)[place])


def imitation(game: Game, schedule: Schedule) -> Game:
    """Plays a whole schedule in a fresh game."""
    after = Schedule(schedule.workload)
    for number, step in enumerate(schedule.trace, 1):
        before = after.copy()
        repeat(after, step)
        try:
            Translation(game, before, after, schedule).follow(step)
        except Inexpressible as error:
            raise InputError(f"cannot imitate step {number}, {step!s:.200}: {error}") from None
    return game
