"""Records demonstrations as the network's inputs, and keeps them in files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from metaschedule.agents.graph_policy import inputs
from metaschedule.agents.graph_policy.inputs import Graph, Question, Reader
from metaschedule.agents.graph_policy.mistakes import Demonstration
from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.files import Kind, Packed, PathLike
from metaschedule.envs.episode import Answers, Episode
from metaschedule.envs.graph.observer import unpadded
from metaschedule.envs.graph.sizes import needed
from metaschedule.envs.space.space import Space

DEMONSTRATIONS = Kind("file of demonstrations", 1)


class Example(NamedTuple):
    """One demonstrated move: the schedule before it, its questions, and the action for each."""

    graph: Graph
    questions: Sequence[Question]
    actions: Sequence[int]


def examples_of(demonstration: Demonstration) -> Iterator[Example]:
    """Yields each move that is no mistake, and the stop."""
    game, numbers = demonstration.game, count()
    space = Space(game.schedule.workload, game.target, "open")
    episode, answers, sizes = Episode(space), Answers(game.decisions), needed(space.workload, True)
    while not episode.done:
        reader, questions, actions = Reader(unpadded(episode, sizes, True), sizes), [], list[int]()
        while not actions or episode.asked.move:
            questions.append(reader.question(unpadded(episode, sizes, True)))
            actions.append(episode.step(episode.action_for(answers) or 0))
        if next(numbers) not in demonstration.mistakes:
            yield Example(reader.graph, questions, actions)


class _Parts(Struct):
    """Arrays of different lengths, one after another."""

    rows: Packed
    lengths: Packed

    @staticmethod
    def of(parts: Sequence[Array], dtype: str) -> _Parts:
        lengths = np.array([len(each) for each in parts], "int32")
        return _Parts(Packed.of(np.concatenate(parts).astype(dtype)), Packed.of(lengths))

    def unpack(self, dtype: str, *widths: int) -> list[Array]:
        rows, lengths = self.rows.unpack(dtype), self.lengths.unpack("int32")
        if rows.shape != (lengths.sum(), *widths) or lengths.min() < 1:
            raise ValueError(f"an array has the shape {rows.shape}")
        return [rows[start:end] for start, end in pairwise([0, *np.cumsum(lengths).tolist()])]


class _StoredExamples(Struct):
    arrays: dict[str, _Parts]


_LAYOUTS: dict[str, tuple[str, tuple[int, ...]]] = {  # each array's type, and the shape of its rows
    "nodes": ("uint8", (inputs.NODE_WIDTH,)),
    "edges": ("uint8", (inputs.EDGE_WIDTH,)),
    "ends": ("int32", (2,)),
    "decisions": ("uint8", (inputs.DECISION_WIDTH,)),
    "subjects": ("int32", (2,)),
    "choices": ("uint8", (inputs.CHOICE_WIDTH,)),
    "pointers": ("int32", ()),
    "actions": ("int32", ()),
}


def save(path: PathLike, examples: Sequence[Example]) -> None:
    questions = [question for each in examples for question in each.questions]
    parts = {name: [getattr(each.graph, name) for each in examples] for name in Graph._fields}
    parts |= {name: [getattr(each, name) for each in questions] for name in Question._fields}
    parts["actions"] = [np.array(each.actions) for each in examples]
    arrays = {name: _Parts.of(each, _LAYOUTS[name][0]) for name, each in parts.items()}
    DEMONSTRATIONS.write(path, _StoredExamples(arrays))


def load(path: PathLike) -> list[Example]:
    """Raises `InputError` if the file is damaged, of another kind or from a newer release."""
    with DEMONSTRATIONS.read(path, _StoredExamples) as stored:
        parts = {k: stored.arrays[k].unpack(dtype, *row) for k, (dtype, row) in _LAYOUTS.items()}
        graphs = zip(*[parts[name] for name in Graph._fields], strict=True)
        steps = zip(*[parts[name] for name in Question._fields], strict=True)
        moves = [n for n, each in enumerate(parts["actions"]) for _ in each]
        by_move = groupby(zip(moves, steps, strict=True), itemgetter(0))
        return [
            Example(Graph(*graph), [Question(*each) for _, each in asked], actions.tolist())
            for graph, (_, asked), actions in zip(graphs, by_move, parts["actions"], strict=True)
        ]
