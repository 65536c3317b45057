"""The rule of the open space, and the answers with which it plays given moves.

Move number `n` is asked for in the decisions `n.primitive`, `n.stage`, and one for each argument,
such as `n.loop`. A factor is first offered among the usual sizes and `"other"`. After that answer
it is narrowed down in base 32, by the decisions `n.factor.1024`, `n.factor.32` and `n.factor.1`,
each of whose choices is the least factor that is still possible.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.native.numbers import fill
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.draft import Asking, Choice, Decision, Draft, Effect
from metaschedule.envs.space.open.limits import limits_of
from metaschedule.envs.space.open.moves import PRIMITIVES, STOP, Move, Options
from metaschedule.envs.space.open.position import Position, is_whole, play, position_of, topic_of

OTHER, FACTOR = "other", "factor"
_ROUND_SIZES = sorted([5, 7, *[base << n for base in (2, 3) for n in range(9)]])
# In an observation's logarithmic `value`, these tell the primitives apart at even distances.
_CODES = {name: round(1.7 ** (n + 1)) for n, name in enumerate(PRIMITIVES)} | {STOP: 0}


def is_part_of_move(decision: Decision) -> bool:
    return bool(decision.move) or bool(re.fullmatch(r"\d+\.primitive", decision.name))


def moves_left(workload: Workload, decision: Decision) -> int:
    """How many moves may still be made, with the one that this decision is a part of."""
    return limits_of(workload).moves - int(decision.name.partition(".")[0])


@lru_cache(maxsize=1024)
def _usual(primitive: str, legal: range, extent: int) -> tuple[Choice, ...]:
    """Round sizes and divisors that would change a loop of this extent, and `OTHER`."""
    divisors = [n for n in range(2, min(extent, 1024)) if not extent % n]
    wanted = {"unroll": [extent], "pack": [1]}.get(primitive, [])
    wanted += [n for n in (*_ROUND_SIZES, *divisors) if n < extent]
    sizes = sorted([n for n in dict.fromkeys(wanted) if n in legal][: ACTIONS - 1])
    return (*sizes, OTHER) if len(sizes) < len(legal) else tuple(sizes)


def _units(legal: range) -> list[int]:
    """The place value of each digit of a factor, less the least one, from the first digit on."""
    units = [1]
    while units[0] * ACTIONS < len(legal):
        units.insert(0, units[0] * ACTIONS)
    return units


def _extent(position: Position, stage: str, loop: str) -> int:
    return position.extents(stage)[loop]


def usual_factors(position: Position, start: Move, legal: range) -> tuple[Choice, ...]:
    return _usual(start[0], legal, _extent(position, start[1], start[2]))


def _iterations(position: Position, name: str) -> int:
    stage = position.graph.stages.get(name)
    return stage.definition.iterations if stage else 1


def _loop_effect(position: Position, name: str, loop: str) -> Effect:
    stage, extent = position.graph.stages[name], _extent(position, name, loop)
    if stage.loops[stage.position(loop)].reduces:
        return Effect()
    lanes = position.target.lanes(stage.definition.dtype)
    return Effect(vector_use=fill(extent, lanes), jobs=extent)


def _factor_effect(lanes: int, extent: int, factor: Choice) -> Effect:
    if isinstance(factor, str):
        return Effect()
    return Effect(vector_use=fill(factor, lanes), jobs=-(-extent // factor))


def _question(position: Position, name: str, start: Move, choices: Options) -> Decision:
    """Adds what an observation shows of the choices."""
    topic, kind = topic_of(start), PRIMITIVES[start[0]].kind if start else "primitive"
    stage, effect = start[1] if len(start) > 1 else None, None
    size: Callable[[str], int] | None = None
    if topic == FACTOR:
        extent = _extent(position, start[1], start[2])
        lanes = position.target.lanes(position.graph.stages[start[1]].definition.dtype)
        kind = "tile" if start[0] == "split" else kind
        sized = partial(_factor_effect, lanes, extent)
        return Decision(name, kind, choices, None, stage, extent, sized, move=start)
    if topic in ("loop", "to"):
        owner = start[2] if "host" in PRIMITIVES[start[0]].arguments else start[1]
        effect, size = partial(_loop_effect, position, owner), partial(_extent, position, owner)
    elif topic == "primitive":
        size = _CODES.__getitem__
    elif topic in ("stage", "host", "tensor"):
        size = partial(_iterations, position)
    return Decision(name, kind, choices, None, stage, 0, effect, move=start, size=size)


def _ask_factor(position: Position, name: str, start: Move, legal: range) -> Asking[Choice]:
    factor = yield _question(position, name, start, usual_factors(position, start, legal))
    for unit in _units(legal) if factor == OTHER else ():
        factor = yield _question(position, f"{name}.{unit}", start, legal[::unit])
        legal = range(factor, min(factor + unit, legal.stop))
    found: Choice = factor
    return found


def ask_move(position: Position, number: int) -> Asking[Move]:
    """Asks for one legal move. The empty move stands for stopping."""
    choices = [STOP, *position.choices()]
    move: Move = ((yield _question(position, f"{number}.primitive", (), choices)),)
    if move[0] == STOP:
        return ()
    while not is_whole(move):
        name, options = f"{number}.{topic_of(move)}", position.choices(move)
        if isinstance(options, range):
            move += ((yield from _ask_factor(position, name, move, options)),)
        else:
            move += ((yield _question(position, name, move, options)),)
    return move


def answers_for(position: Position, number: int, move: Move) -> Iterator[tuple[str, Choice]]:
    """The answers, by name, for which `ask_move` returns a legal move."""
    for length, part in enumerate(move):
        name = f"{number}.{topic_of(move[:length])}"
        legal = position.choices(move[:length]) if name.endswith(FACTOR) else None
        if isinstance(legal, range) and part not in usual_factors(position, move[:length], legal):
            yield name, OTHER
            for unit in _units(legal):
                yield f"{name}.{unit}", part - (part - legal.start) % unit
        else:
            yield name, part


def moves_in(decisions: Mapping[str, Choice]) -> Sequence[Move]:
    """The moves that an open candidate's decisions stand for."""
    moves = list[Move]()
    while decisions.get(f"{len(moves)}.primitive", STOP) != STOP:
        move: Move = ()
        while not is_whole(move):
            name = f"{len(moves)}.{topic_of(move)}"
            is_narrowed = topic_of(move) == FACTOR and decisions[name] == OTHER
            move += (decisions[f"{name}.1" if is_narrowed else name],)
        moves.append(move)
    return moves


@dataclass(frozen=True)
class ChoosePrimitives:
    """Asks for one primitive after another, with its stage, loop and value, until `"stop"`.

    Every primitive that is legal is offered, unless it would pass a limit on the number of moves,
    stages, loops or unrolled statements.
    """

    def __call__(self, draft: Draft) -> Asking[None]:
        schedule = draft.schedule
        for number in range(limits_of(schedule.workload).moves):
            move = yield from ask_move(position_of(schedule.graph, draft.target), number)
            if not move:
                break
            play(schedule, move)
