"""A table in memory: its tree as arrays, its times, and what random search can expect of it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, true_or_false, whole_number
from metaschedule.common.files import Packed, PathLike
from metaschedule.common.formatting import duration
from metaschedule.cost_model.records.record import MAX_SECONDS, OK, REJECTED
from metaschedule.cost_model.records.stored import target_from_json
from metaschedule.envs.observation import SIZES
from metaschedule.envs.space.draft import Choice, Decision, Effects
from metaschedule.envs.tables.stored import LEAF, TABLE, Failure, Question, StoredTable

HARD_TRIALS, HARD_SPEED = 16, 0.5
# The simulated clock's trial warms up, and then times this many bursts of at least this length.
WARM_UP_SECONDS, BURSTS, BURST_SECONDS = 2e-3, 9, 1e-3


def _array(
    what: str, stored: Packed, dtype: str, shape: list[int] | None, least: float, most: float
) -> Array:
    """Unpacks an array of that shape, or else a list, whose entries must be within the bounds."""
    if stored.shape != (shape or stored.shape[:1] or None):
        raise ValueError(f"{what} has the shape {stored.shape}")
    found = stored.unpack(dtype)
    if found.min() < least or found.max() > most:
        raise ValueError(f"{what} has an entry outside {least:g} to {most:g}")
    return found.astype(float) if found.ndim == 1 and dtype == "float32" else found


def _decision(asked: Question, hints: bool) -> Decision:
    name, kind, choices, weights, stage, extent, group, effects = msgspec.structs.astuple(asked)
    if {len(set(choices)), len(weights or choices), len(effects or choices)} != {len(choices)}:
        raise ValueError(f"the choices of {name!r:.60} repeat, or do not match their weights")
    effect = Effects(choices, effects) if effects else None
    return Decision(name, kind, choices, weights if hints else None, stage, extent, effect, group)


def _children(counts: list[int]) -> list[list[int]]:
    """Each node's children, in a tree whose nodes are listed depth first."""
    children: list[list[int]] = [[] for _ in counts]
    unfinished = [0] * bool(counts[0])
    for node in range(1, len(counts)):
        if not unfinished:
            raise ValueError("its tree has too many nodes")
        children[parent := unfinished[-1]].append(node)
        if len(children[parent]) == counts[parent]:
            unfinished.pop()
        if counts[node]:
            unfinished.append(node)
    if unfinished or not counts[0]:
        raise ValueError("its tree has too few nodes")
    return children


def _draws_for(chances: Array, distinct: int) -> float:
    """How many draws with replacement give that many distinct results, on average."""
    low, high = float(distinct), 1e12
    for _ in range(50):
        middle = math.sqrt(low * high)
        is_enough = (1 - (1 - chances) ** middle).sum() >= distinct
        low, high = (low, middle) if is_enough else (middle, high)
    return high


class Table:
    """A task of `MetaScheduleTable-v0`: a reduced space in which every schedule has been timed.

    `table_tasks` gives the shipped ones, `make_table` makes one, and `Table.load` reads one.

    Attributes:
        name: What `task=` calls it.
        workload: What the schedules compute.
        target: What they were compiled for.
        machine: The hardware that timed them, in words.
        rules: The name of the rule set that was reduced.
        size: How many schedules were compiled, checked and timed.
        kernels: How many of those differ in their code. Equal code has one time.
        full_size: An estimate of how many schedules the rules make before they are reduced.
        optimum: The true seconds of the fastest schedule.
        searched_seconds: The true seconds of the schedule that a search of the full space found.
        seconds: The true seconds of each schedule; infinite if it was rejected or has failed.
    """

    def __init__(self, stored: StoredTable, name: str | None = None) -> None:
        self._stored, tree = stored, stored.tree
        self.name, self.machine, self.rules = name or stored.name, stored.machine, stored.rules
        self.workload = Workload.from_json(stored.definition, stored.workload)
        self.target, self.full_size = target_from_json(stored.target), stored.full_size
        self.roofline_seconds, self.mutators = stored.roofline_seconds, stored.mutators

        asks = _array("`asks`", tree.asks, "int32", None, LEAF, len(tree.questions) - 1)
        nodes, asked = [len(asks)], asks.tolist()
        self._settles = _array("`settles`", tree.settles, "int32", nodes, 0, len(tree.answers) - 1)
        self.decisions: dict[bool, list[Decision | None]] = {}  # of each node, by `hints`
        for hints in (False, True):
            known = [*(_decision(each, hints) for each in tree.questions), None]
            self.decisions[hints] = [known[n] for n in asked]
        self.counts = np.array([len(e.choices) if e else 0 for e in self.decisions[True]])
        self.children = _children(self.counts.tolist())
        self.leaf_nodes = np.flatnonzero(asks == LEAF)
        self.leaves: list[int] = np.where(asks == LEAF, np.cumsum(asks == LEAF) - 1, -1).tolist()
        if list(tree.observations) != list(SIZES):
            raise ValueError(f"its observations must have the keys {', '.join(SIZES)}")
        self.observations: dict[str, tuple[Array, Array]] = {}  # distinct rows, and each node's
        for key, part in tree.observations.items():
            shape = [SIZES[key], *part.columns.shape[-1:]]
            rows = np.ascontiguousarray(_array(f"`{key}`", part.columns, "float32", shape, 0, 1).T)
            shown = _array(f"`{key}`", part.of_nodes, "int32", nodes, 0, len(rows) - 1)
            self.observations[key] = rows, shown
        self._read_times(stored, [len(self.leaf_nodes)])

    def _read_times(self, stored: StoredTable, leaves: list[int]) -> None:
        def times(name: str, given: Packed, shape: list[int] | None, least: float = 0) -> Array:
            return _array(f"`{name}`", given, "float32", shape, least, MAX_SECONDS)

        true = times("seconds", stored.seconds, None, 1 / MAX_SECONDS)
        self.kernels, each = len(true), [len(true)]
        self._codes = codes = _array(
            "`kernels`", stored.kernels, "int32", leaves, -len(stored.failures), len(true) - 1
        )
        works, codes = codes >= 0, codes.clip(0)
        if stored.searched >= len(works) or not works[stored.searched]:
            raise ValueError("`searched` is no schedule that works")
        if any(failure.status == OK for failure in stored.failures):
            raise ValueError(f"a failure has the status {OK!r}")
        self.seconds = np.where(works, true[codes], math.inf)
        self.size, self.optimum = int(works.sum()), float(self.seconds.min())
        self.searched_seconds = float(self.seconds[stored.searched])
        passes = _array("`passes`", stored.passes, "int32", each, 1, 2**20)
        self.timings = times("timings", stored.timings, [int(passes.sum())], 1 / MAX_SECONDS)
        self.first_timing, self.passes = (np.cumsum(passes) - passes)[codes], passes[codes] * works
        built = times("build_seconds", stored.build_seconds, each)
        timed = WARM_UP_SECONDS + BURSTS * np.maximum(true, BURST_SECONDS)
        self.trial_seconds = np.where(works, (built + timed)[codes], np.median(built))
        self.predictions: dict[str, Array] = {}  # by the name of the cost model
        for name, given in ("pretrained", stored.tree.predicted), ("cold", stored.tree.estimated):
            self.predictions[name] = found = times(name, given, leaves)
            found[found == 0] = math.inf
        self._rejected = np.array([*(e.status == REJECTED for e in stored.failures), False])[
            np.where(works, -1, -1 - self._codes)
        ]
        self.trial_seconds[self._rejected] = 0
        for array in (self.seconds, self.timings, *self.predictions.values()):
            array.flags.writeable = False  # every user of a shipped table shares them

    @staticmethod
    def load(path: PathLike) -> Table:
        """Reads a table's file, which is data: nothing in it is run.

        Raises:
            InputError: The file is missing, damaged, of another kind or from a newer release.
        """
        with TABLE.read(path, StoredTable) as stored:
            return Table(stored)

    @cached_property
    def digest(self) -> str:
        """A digest of all its contents, by which a paper can name the table that it used."""
        return hashlib.sha256(msgspec.msgpack.encode(self._stored)).hexdigest()[:16]

    @cached_property
    def hard(self) -> bool:
        """Whether the best of 16 uniform trials expects at most half of the optimum's speed, both
        if each action is equally likely and if each schedule is."""
        return max(self.uniform_speeds()) <= HARD_SPEED

    def uniform_speeds(self, without: Collection[tuple[str, Choice]] = ()) -> list[float]:
        """The two speeds that decide `hard`, if these answers were not offered."""
        by_action, speeds = self.chances(False, without), self.optimum / self.seconds
        by_schedule = (by_action > 0) / np.count_nonzero(by_action)
        return [self.expected(speeds, each, HARD_TRIALS) for each in (by_action, by_schedule)]

    def uniform_speed(self, trials: int = HARD_TRIALS) -> float:
        """The expected speed of the best of that many episodes of uniformly random legal actions,
        as a share of the optimum's."""
        trials = whole_number("trials", trials)
        return self.expected(self.optimum / self.seconds, self.chances(hints=False), trials)

    def random_regret(self, trials: int = HARD_TRIALS, hints: bool = True) -> float:
        """The regret that the agent `"random"` expects after that many trials, as a geometric mean
        of its time over the optimum's, less 1. It is worked out, and not sampled."""
        return _random_regret(self, whole_number("trials", trials), true_or_false("hints", hints))

    def chances(self, hints: bool, without: Collection[tuple[str, Choice]] = ()) -> Array:
        """Of ending at each leaf, if the answers are drawn by their weights. Where there are none,
        the answers in `without` are never drawn."""
        chances = [1.0] * len(self.children)
        for node, decision in enumerate(self.decisions[hints]):
            if decision:
                given = decision.weights
                offered = ((decision.name, each) not in without for each in decision.choices)
                weights = given if given and any(given) else [*offered]
                share = chances[node] / (sum(weights) or 1)
                for child, weight in zip(self.children[node], weights, strict=True):
                    chances[child] = share * weight
        return np.asarray(np.array(chances)[self.leaf_nodes])

    def expected(self, values: Array, chances: Array, draws: float) -> float:
        """The mean value of the fastest among that many independent draws."""
        order = np.argsort(self.seconds, kind="stable")
        none_faster = (1 - np.cumsum([0, *chances[order]])).clip(0) ** draws
        return float((values[order] * -np.diff(none_faster)).sum())

    def failure(self, leaf: int) -> Failure | None:
        """Why a schedule has no time, if it has none."""
        code = int(self._codes[leaf])
        return self._stored.failures[-1 - code] if code < 0 else None

    def replayed(self, leaf: int, draw: float) -> float:
        """The timing of a working schedule that a number from 0 to 1 picks."""
        return float(self.timings[self.first_timing[leaf] + int(draw * self.passes[leaf])])

    def path(self, node: int, hints: bool = True) -> tuple[dict[str, Choice], list[Decision]]:
        """The answers on the way to a node, and those of their decisions that took a step."""
        settled, at, asked = self._stored.tree.answers, 0, []
        answers = dict(settled[self._settles[0]])
        while at != node and (decision := self.decisions[hints][at]):
            action = sum(child <= node for child in self.children[at]) - 1
            at = self.children[at][action]
            asked.append(decision)
            answers |= {decision.name: decision.choices[action]} | settled[self._settles[at]]
        return answers, asked

    def renamed(self, name: str) -> Table:
        """The same table, with the same digest, under another name."""
        return Table(self._stored, name)

    def __deepcopy__(self, memo: object) -> Table:
        return self

    def __reduce__(self) -> tuple[Callable[..., Table], tuple[Any, ...]]:
        return Table, (self._stored, self.name)

    def __repr__(self) -> str:
        return (
            f"<Table {self.name}: {self.size:,} schedules of {self.workload} under the "
            f"{self.rules} rules, the fastest {duration(self.optimum)}>"
        )


@lru_cache(maxsize=256)
def _random_regret(table: Table, trials: int, hints: bool) -> float:
    """That agent repeats no schedule, and draws again after a rejected one."""
    chances, works = table.chances(hints) * ~table._rejected, np.isfinite(table.seconds)
    if not (chances * works).any():
        raise InputError(f"the weights of the table {table.name} lead to no schedule that works")
    chances /= chances.sum()
    draws = _draws_for(chances, trials)
    logs = np.log(np.where(works, table.seconds / table.optimum, 1))
    mean = table.expected(logs, chances, draws) / table.expected(1.0 * works, chances, draws)
    return round(float(f"{math.expm1(mean):.8g}"), 12)  # processors differ in the last digits
