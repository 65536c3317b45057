"""The tables of the pending decision, of its choices, and of the answers that came before it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.envs.episode import Episode
from metaschedule.envs.graph import pointers
from metaschedule.envs.graph.columns import COLUMNS, WORDS, DecisionRow, remainder, scaled
from metaschedule.envs.graph.schedule import Nodes, table
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.draft import KINDS, Choice, Decision
from metaschedule.envs.space.open.position import position_of, topic_of
from metaschedule.envs.space.open.rule import is_part_of_move, moves_left

_AT = {key: {name: n for n, name in enumerate(names)} for key, names in COLUMNS.items()}
_FLAT = _AT["choices"]["legal"]  # where the flat observation's columns start


def _kind(decision: Decision) -> str:
    return f"kind={decision.kind if decision.kind in KINDS else 'other'}"


def _row(key: str, values: dict[str, float]) -> Array:
    row = np.zeros(len(COLUMNS[key]), np.float32)
    for name, value in values.items():
        row[_AT[key][name]] = min(value, 1)
    return row


def _meaning(choice: Any) -> dict[str, float]:
    """The columns that choices and answers share."""
    if isinstance(choice, int | np.integer):
        return {"size": scaled(int(choice), 32), "remainder": remainder(int(choice))}
    return {f"word={choice}": 1} if choice in WORDS else {}


@lru_cache(maxsize=1024)
def _choices(choices: tuple[Choice | None, ...]) -> Array:
    return np.array([_row("choices", _meaning(each)) for each in choices])


@lru_cache(maxsize=4096)
def _answer(answer: Choice | None, order: int, position: float = 0, kind: str = "") -> Array:
    own = {"order": scaled(order, 10), "position": position} | ({kind: 1} if kind else {})
    return _row("answers", _meaning(answer) | own)


def _answers(rows: Sequence[Array], links: Sequence[tuple[int, int]]) -> dict[str, Array]:
    features = np.array(rows, np.float32).reshape(-1, len(COLUMNS["answers"]))
    return {"answers": features, "answers_links": table("answers_links", links)}


def _parts_of_move(nodes: Nodes, move: tuple[Choice, ...]) -> dict[str, Array]:
    stage = pointers.of_move(nodes, move[:2])
    rows = [
        _answer(None if topic_of(move[:n]) in pointers.NAMES_NODE else part, n)
        for n, part in enumerate(move)
    ]
    links = [(pointers.of_move(nodes, move[: n + 1]), stage) for n in range(len(move))]
    return _answers(rows, links)


def _subject(nodes: Nodes, decision: Decision) -> pointers.Subject:
    key = decision.name, decision.stage, decision.kind, decision.extent
    found: pointers.Subject = nodes.memo.get(key) or nodes.memo.setdefault(
        key, pointers.subject_of(nodes, decision)
    )
    return found


def _answers_so_far(nodes: Nodes, episode: Episode) -> dict[str, Array]:
    """A later question may depend on any answer, whether or not that has changed the nest."""
    rows, links = [], []
    for n, (asked, answer) in enumerate(episode.answered):
        position = list(asked.choices).index(answer) / (len(asked.choices) - 1)
        rows.append(_answer(answer, n, position, _kind(asked)))
        subject = _subject(nodes, asked)
        stage = nodes.stages.get(subject.stage or "", pointers.PROGRAM)
        links.append((pointers.of_choice(nodes, subject, answer), stage))
    return _answers(rows, links)


def _limits(nodes: Nodes, episode: Episode, decision: Decision) -> dict[str, float]:
    if (found := nodes.memo.get("limits")) is None:
        state = position_of(nodes.graph, episode.space.target)
        found = nodes.memo["limits"] = {
            "stages_left": scaled(state.limits.stages - len(nodes.graph.stages), 8),
            "statements_left": scaled(state.limits.statements - state.statements, 12),
        }
    return {**found, "moves_left": scaled(moves_left(episode.space.workload, decision), 12)}


def tables_of(nodes: Nodes, episode: Episode, is_open: bool) -> dict[str, Array]:
    """The middle choice of a run stands for it, as in the flat observation."""
    if not (decision := episode.decision):
        return {} if is_open else _answers_so_far(nodes, episode)
    choices, run, move = tuple(decision.choices), 1, decision.move
    if isinstance(choices[0], tuple):
        choices, run = tuple([each[len(each) // 2] for each in choices]), len(choices[0])
    numbers = DecisionRow(
        actions=len(choices) / ACTIONS,
        run_length=scaled(run - 1, 20),
        extent=scaled(decision.extent, 32),
    )
    values: dict[str, float] = numbers._asdict() | {_kind(decision): 1}
    if is_part_of_move(decision):
        about, stage = pointers.of_move(nodes, move), pointers.of_move(nodes, move[:2])
        values |= _limits(nodes, episode, decision) | {f"argument={topic_of(move)}": 1}
        values |= {f"primitive={move[0]}": 1} if move else {}
        named = [about] * len(choices)
        if topic_of(move) in pointers.NAMES_NODE:
            named = [pointers.of_move(nodes, (*move, each)) for each in choices]
            choices = (None,) * len(choices)  # a loop's name is no word, however it is spelt
    else:
        subject = _subject(nodes, decision)
        about, stage = subject.node, nodes.stages.get(subject.stage or "", pointers.PROGRAM)
        named = [pointers.of_choice(nodes, subject, each) for each in choices]
    rows = _choices(choices).copy()
    rows[:, _FLAT:] = episode.observe()["choices"].reshape(ACTIONS, -1)[: len(rows)]
    return {
        **(_parts_of_move(nodes, move) if is_open else _answers_so_far(nodes, episode)),
        "choices": rows,
        "choices_links": np.array(named, np.int32)[:, None],
        "decision": _row("decision", values),
        "decision_links": np.array([about, stage], np.int32),
    }
