"""Plays every episode of a reduced space, and notes all that an agent could see on the way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta, Struct

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.documents import Count, convert, plain
from metaschedule.cost_model.model import CostModel
from metaschedule.envs.episode import Episode, Prepared
from metaschedule.envs.observation import SIZES
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.space import Space
from metaschedule.envs.tables.stored import (
    LEAF,
    Part,
    Question,
    Tree,
    packed_numbers,
    packed_seconds,
)

Key = TypeVar("Key", bound=Hashable)


class Walk(Struct):
    tree: Tree
    traces: Annotated[list[str], Meta(min_length=1)]  # of each leaf
    rejections: dict[str, str]  # by the leaf's number
    searched: Count  # the leaf that the search found


def _number(known: dict[Key, int], key: Key) -> int:
    return known.setdefault(key, len(known))


def _question(decision: Decision) -> Question:
    name, kind, choices, weights, stage, extent, effect, group = decision[:8]
    effects = effect and [[float(each) for each in effect(choice)] for choice in choices]
    answers = [each.item() if isinstance(each, np.generic) else each for each in choices]
    weights = [float(each) for each in weights] if weights else None
    fields = [name, kind, answers, weights, stage, int(extent), group, effects]
    return convert(plain(fields), Question)


def _episodes(space: Space) -> Iterator[tuple[Candidate, list[tuple[Question | None, Array]]]]:
    """Yields each schedule, with the nodes of its path that no earlier one had."""
    ready, episode = Prepared.of(space), Episode()
    path: list[int] = []
    while True:
        episode.begin(ready)
        episode.advance()
        for action in path:
            episode.step(action)
        nodes: list[tuple[Question | None, Array]] = []
        while True:
            row = np.concatenate([*episode.observe().values()])
            nodes.append((None if episode.done else _question(episode.asked), row))
            if episode.done:
                break
            path.append(episode.step(0))
        yield (candidate := episode.candidate), nodes
        while path and path[-1] + 1 == len(candidate.asked[len(path) - 1].choices):
            path.pop()
        if not path:
            return
        path[-1] += 1


def _settled(candidate: Candidate) -> list[tuple[tuple[str, Choice], ...]]:
    """The answers that took no step: before the first question, and after each."""
    asked, runs = {each.name for each in candidate.asked}, [list[tuple[str, Choice]]()]
    for name, answer in candidate.decisions.items():
        if name in asked:
            runs.append([])
        else:
            runs[-1].append((name, answer))
    return [*map(tuple, runs)]


def walk(space: Space, best: dict[str, Choice], on_leaf: Callable[[int], object]) -> Walk:
    """`best` has the decisions of a schedule of the space, which must ask at least one."""
    models = CostModel.pretrained(space.target), CostModel(space.target)
    questions: dict[Question, int] = {}
    answers: dict[tuple[tuple[str, Choice], ...], int] = {}
    asks, settles, rows, guesses, traces, rejections, searched = [], [], [], [], [], {}, 0
    for leaf, (candidate, nodes) in enumerate(_episodes(space)):
        for (question, row), settled in zip(nodes, _settled(candidate)[-len(nodes) :], strict=True):
            asks.append(_number(questions, question) if question else LEAF)
            settles.append(_number(answers, settled))
            rows.append(row)
        guesses.append([model.predict([candidate])[0] for model in models])
        traces.append(candidate.schedule.trace.to_json())
        if candidate.rejection is not None:
            rejections[str(leaf)] = candidate.rejection
        if candidate.decisions == best:
            searched = leaf
        on_leaf(leaf + 1)
    parts = np.split(np.array(rows), np.cumsum([*SIZES.values()])[:-1], axis=1)
    predicted, estimated = map(packed_seconds, np.array(guesses).T)
    tree = Tree(
        list(questions), packed_numbers(asks), [*map(dict, answers)], packed_numbers(settles),
        dict(zip(SIZES, map(Part.of, parts), strict=True)), predicted, estimated,
    )  # fmt: skip
    return Walk(tree, traces, rejections, searched)
