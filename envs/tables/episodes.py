"""Episodes on tables. Each is one node's number, so a step of all of them is a few look-ups."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.cost_model.records.record import OK
from metaschedule.envs.observation import CHOICE_COLUMNS, SIZES
from metaschedule.envs.reward import reward_of
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.tables.space import candidate_at
from metaschedule.envs.tables.table import Table

UNBEGUN = -1  # in place of a node
RESULTS = ("reward", "predicted_seconds", "measured_seconds", "regret", "trial_seconds")
# By the number of legal actions. With none, action 0 is marked, so that sampling works.
MASKS = (np.arange(ACTIONS) < np.arange(ACTIONS + 1).clip(1)[:, None]).astype(np.int8)
_LEGAL, _PRIOR = map(CHOICE_COLUMNS.index, ("legal", "prior"))


def _rewards(table: Table, seconds: Array) -> Array:
    """They are rounded to float32, since processors differ in the last bit of a logarithm."""
    limit = table.roofline_seconds
    return np.array([reward_of(limit, each) for each in seconds.tolist()], np.float32).astype(float)


def _starts(parts: Sequence[Any]) -> Array:
    return np.cumsum([0, *map(len, parts)])[:-1]


class Nodes:
    """The trees of some tables as one set of arrays, with an entry for each node."""

    def __init__(self, tables: tuple[Table, ...], hints: bool) -> None:
        self.tables, self.hints = tables, hints
        self.roots = _starts([each.counts for each in tables])
        self.task = np.repeat(np.arange(len(tables)), [len(each.counts) for each in tables])
        self.legal = np.concatenate([each.counts for each in tables])
        # A leaf has one edge, to itself, so that an episode that has ended can be stepped too.
        self.edges = np.concatenate([
            root + np.array([e for node, own in enumerate(table.children) for e in own or [node]])
            for root, table in zip(self.roots, tables, strict=True)
        ])  # fmt: skip
        self.width = self.legal.clip(1)
        self.first_edge = np.cumsum(self.width) - self.width
        asked = [decision for each in tables for decision in each.decisions[hints]]
        self.checksum = np.array([zlib.crc32(e.name.encode()) if e else 0 for e in asked])
        self.parts: dict[str, tuple[Array, Array]] = {}
        for key in SIZES:
            rows, shown = zip(*(each.observations[key] for each in tables), strict=True)
            shifted = [each + start for each, start in zip(shown, _starts(rows), strict=True)]
            self.parts[key] = np.concatenate(rows), np.concatenate(shifted)
        if not hints:
            choices = self.parts["choices"][0].reshape(-1, len(CHOICE_COLUMNS))
            choices[:, _PRIOR] = choices[:, _LEGAL]

    def _by_node(self, of_leaves: Callable[[Table], Any], blank: Any = 0.0) -> Array:
        found = np.full(len(self.legal), blank)
        found[self.legal == 0] = np.concatenate([*map(of_leaves, self.tables)])
        return found

    @cached_property
    def results(self) -> Array:
        """A row of `RESULTS` for each node, which is zeros unless it is a leaf."""
        return np.column_stack([
            self._by_node(lambda e: _rewards(e, e.seconds)),
            self._by_node(lambda e: e.predictions["pretrained"]),
            self._by_node(lambda e: np.where(e.passes, e.seconds, np.nan)),
            self._by_node(lambda e: e.seconds / e.optimum - 1),
            self._by_node(lambda e: e.trial_seconds),
        ])  # fmt: skip

    @cached_property
    def status(self) -> Array:
        def of_leaves(table: Table) -> Array:
            failures = map(table.failure, range(len(table.seconds)))
            return np.array([each.status if each else OK for each in failures], object)

        return self._by_node(of_leaves, None)

    @cached_property
    def _noise(self) -> tuple[Array, Array, Array]:
        """Each node's first timing and its number of them, and each timing's reward and time."""
        starts = dict(zip(self.tables, _starts([e.timings for e in self.tables]), strict=True))
        rows = [np.column_stack([_rewards(each, each.timings), each.timings]) for each in starts]
        first = self._by_node(lambda each: each.first_timing + starts[each], 0)
        return first, self._by_node(lambda each: each.passes, 0), np.concatenate(rows)

    def replayed(self, nodes: Array, draws: Array) -> Array:
        """The `results` of these leaves, with the timings that numbers from 0 to 1 pick."""
        (first, passes, timings), found = self._noise, self.results[nodes]
        picked = timings[first[nodes] + (draws * passes[nodes]).astype(int)]
        found[:, 0:3:2] = np.where(passes[nodes, None], picked, found[:, 0:3:2])
        return np.asarray(found)

    def observe(self, nodes: Array | int) -> dict[str, Array]:
        return {key: rows.take(shown[nodes], 0) for key, (rows, shown) in self.parts.items()}

    def place(self, node: int) -> tuple[Table, int]:
        """A node's table, and its number there."""
        task = self.task[node]
        return self.tables[task], int(node - self.roots[task])

    def __deepcopy__(self, memo: object) -> Nodes:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return nodes_of, (self.tables, self.hints)


@lru_cache(maxsize=4)
def nodes_of(tables: tuple[Table, ...], hints: bool) -> Nodes:
    return Nodes(tables, hints)


class TableBatch:
    """Episodes that are stepped together. It has what agents use of an `episode.Batch`."""

    def __init__(self, nodes: Nodes, count: int) -> None:
        self.nodes = nodes
        self.at, self.steps = np.full(count, UNBEGUN), np.zeros(count, int)
        self.clocks = np.zeros(count)
        self.turn = 0  # in the cycle of the tasks

    @property
    def legal(self) -> Array:
        return np.asarray(self.nodes.legal[self.at])

    @property
    def running(self) -> Array:
        return np.asarray(self.legal > 0)

    @property
    def masks(self) -> Array:
        return MASKS.take(self.legal, 0)

    @property
    def candidates(self) -> list[Candidate]:
        """Those of the episodes, which must all have ended."""
        return [candidate_at(*self.nodes.place(n), self.nodes.hints) for n in self.at.tolist()]

    def advance(self, actions: Array) -> Array:
        """Takes an action in each running episode. Returns the legal ones that they stand for."""
        nodes, at = self.nodes, self.at
        width = nodes.width[at]
        taken = (actions + nodes.checksum[at] * (actions >= width)) % width
        self.steps += nodes.legal[at] > 0
        self.at = nodes.edges[nodes.first_edge[at] + taken]
        return np.asarray(taken)
