"""Plays the graph network in many episodes of one open space at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from metaschedule.agents.graph_policy.inputs import Graphs, Question, Questions, Reader
from metaschedule.agents.graph_policy.network import NumPyNetwork
from metaschedule.agents.policy import Guidance
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.stage import Graph
from metaschedule.common.errors import InputError
from metaschedule.envs.episode import Answers, Episode
from metaschedule.envs.graph.observer import unpadded
from metaschedule.envs.graph.sizes import needed
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space


class _Encoded(NamedTuple):
    """What the network has made of one schedule."""

    reader: Reader
    nodes: Array
    summary: Array


def can_play(space: Space) -> bool:
    return space.rules.is_open and space.target.backend == "cpu"


def _state(episode: Episode) -> Hashable:
    """All that the network's inputs depend on. Two steps for a factor differ in their choices."""
    asked = episode.asked
    return episode.schedule.graph, asked.move, tuple(asked.choices)


class Player:
    """Plays episodes of one space. It remembers logits, since episodes often begin alike.

    Raises:
        InputError: The space's rules are not open, or its target is not a CPU.
    """

    def __init__(self, network: NumPyNetwork, space: Space) -> None:
        if not can_play(space):
            raise InputError(
                f'a graph policy plays rules="open" on a CPU, and these are the {space.rules.name} '
                f"rules on {space.target}"
            )
        self.network, self.space = network, space
        self._sizes = needed(space.workload, is_open=True)
        self._logits: dict[Hashable, Array] = {}
        self._encoded: dict[Graph, _Encoded] = {}  # only the schedules of the last step

    def _encode(self, graphs: Sequence[Graph], tables: Sequence[dict[str, Array]]) -> None:
        known = {each: self._encoded[each] for each in graphs if each in self._encoded}
        new = {e: table for e, table in zip(graphs, tables, strict=True) if e not in known}
        if readers := [Reader(each, self._sizes) for each in new.values()]:
            joined = Graphs.of([each.graph for each in readers])
            nodes, summaries = self.network.encode(joined)
            parts = map(_Encoded, readers, np.split(nodes, joined.programs[1:]), summaries)
            known.update(zip(new, parts, strict=True))
        self._encoded = known

    def logits(self, episodes: Sequence[Episode]) -> list[Array]:
        """Those of the legal actions in each of these running episodes."""
        states = [_state(each) for each in episodes]
        new = {k: e for k, e in zip(states, episodes, strict=True) if k not in self._logits}
        if new:
            tables = [unpadded(each, self._sizes, is_open=True) for each in new.values()]
            graphs = [each.schedule.graph for each in new.values()]
            self._encode(graphs, tables)
            readers, nodes, summaries = zip(*[self._encoded[each] for each in graphs], strict=True)
            asked: list[Question] = list(map(Reader.question, readers, tables))
            questions = Questions.of(asked, np.cumsum([0, *map(len, nodes[:-1])]))
            scores = self.network.score(np.concatenate(nodes), np.array(summaries), questions)
            ends = np.cumsum([len(each.choices) for each in asked[:-1]], dtype=int)
            self._logits.update(zip(new, np.split(scores.astype(np.float32), ends), strict=True))
        return [self._logits[each] for each in states]

    def play(
        self, guidance: Sequence[Guidance], rng: np.random.Generator | None
    ) -> list[Candidate]:
        """Plays an episode for each guidance. Without `rng`, each action is the likeliest."""
        episodes = [Episode(self.space) for _ in guidance]
        keep = [Answers(each.keep or {}) for each in guidance]
        avoid = [Answers(each.avoid or {}) for each in guidance]
        # The primitives that an episode has chosen in each schedule, which it must not go round.
        chosen: dict[tuple[int, Graph], list[int]] = defaultdict(list)
        while True:
            for episode, answers in zip(episodes, keep, strict=True):
                while answers.by_name and (action := episode.action_for(answers)) is not None:
                    episode.step(action)
            if not (running := [n for n, each in enumerate(episodes) if not each.done]):
                return [each.candidate for each in episodes]
            for n, logits in zip(running, self.logits([episodes[n] for n in running]), strict=True):
                episode, scores = episodes[n], logits.astype(float)
                if rng:
                    scores += guidance[n].temperature * rng.gumbel(size=len(scores))
                earlier = [] if episode.asked.move else chosen[n, episode.schedule.graph]
                scores[earlier] = -np.inf
                if (action := episode.action_for(avoid[n])) is not None:
                    scores[action] = -np.inf
                earlier.append(episode.step(int(scores.argmax())))
