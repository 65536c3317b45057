"""`MetaScheduleTable-v0`: the episodes of `MetaSchedule-v0`, with real times that are looked up."""

from __future__ import annotations

import copy
import textwrap
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, one_of, true_or_false
from metaschedule.common.formatting import duration
from metaschedule.cost_model.usage import count_kernels
from metaschedule.envs import render
from metaschedule.envs.base import BaseEnv, require_reset
from metaschedule.envs.drawing import ORDERS, checked_options
from metaschedule.envs.frame import table_picture
from metaschedule.envs.observers import (
    OBSERVERS,
    ObserverSource,
    as_observer,
    space_with_mask,
    with_mask,
)
from metaschedule.envs.schedule_env import BLANK_INFO
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.tables.episodes import MASKS, UNBEGUN, TableBatch, nodes_of
from metaschedule.envs.tables.names import Tables, as_tables, task_named
from metaschedule.envs.tables.space import candidate_at
from metaschedule.envs.tables.table import Table

BLANK_TABLE_INFO = BLANK_INFO | {"regret": 0.0, "clock": 0.0}
PICTURE_COLUMNS = 112


class TableEnv(BaseEnv):
    """Schedules a tensor program in a reduced space, in which every schedule's time is known.

    The actions, the masks, the flat observation and the reward are those of `MetaSchedule-v0`. But
    nothing is compiled, timed or predicted, so an episode is the same on every machine.

    The last `info` has the keys of `MetaSchedule-v0`'s, and two more. `regret` is the schedule's
    true time over the optimum's, less 1. `clock` is the seconds that it would have taken to
    compile, check and time the episodes since the last reset with a seed.

    Args:
        task: A shipped table's name, `"all"`, `"hard"`, `"easy"`, a table's path, a `Table`, or a
            list of those. Each episode draws one of the tables.
        noise: Whether `measured_seconds` and the reward come from one of the schedule's recorded
            timings, drawn at random, and not from its true time. `regret` is always true.
        hints: With `False`, the `prior` column is 1 for every legal action.
        order: `"random"` draws each episode's table, and `"cycle"` takes them in turn.
        observation: `"flat"`, or a pair of a Gymnasium space and a function of this environment.
        mask_in_observation: As for `MetaSchedule-v0`.
        render_mode: `"ansi"` or `"rgb_array"`, which both show the answers and the next decision.

    Raises:
        InputError: An argument is invalid, a task is unknown, or a table's file cannot be loaded.
    """

    def __init__(
        self,
        task: Tables = "all",
        noise: bool = False,
        hints: bool = True,
        order: str = "random",
        observation: ObserverSource = "flat",
        mask_in_observation: bool = False,
        render_mode: str | None = None,
    ) -> None:
        super().__init__("model", ACTIONS, render_mode)  # as that reward is, this is repeatable
        self.noise, self.order = true_or_false("noise", noise), one_of("order", order, ORDERS)
        self.mask_in_observation = true_or_false("mask_in_observation", mask_in_observation)
        is_named = isinstance(observation, str)
        self.is_flat = is_named and one_of("observation", observation, OBSERVERS) == "flat"
        if not (self.is_flat or isinstance(observation, tuple | list)):
            raise InputError(
                "a table holds only the flat observation; give that, or a pair of a Gymnasium "
                "space and a function of the environment"
            )
        self.observer = as_observer(observation)
        space = self.observer.space
        self.observation_space = space_with_mask(space) if mask_in_observation else space
        self.tables = as_tables(task)
        self.nodes = nodes_of(tuple(self.tables), true_or_false("hints", hints))
        self.batch, self.row = TableBatch(self.nodes, 1), 0  # a vector environment has more rows

    def _node(self, call: str) -> int:
        node: int = self.batch.at.item(self.row)
        return require_reset(None if node == UNBEGUN else node, call)

    def named(self, options: object) -> int | None:
        """The number of the table that the options of a reset ask for, if they ask for one."""
        own = checked_options(options)
        own.pop("minari_autoseed", None)
        for option, given in own.items():
            one_of("option", option, ["task"])
            names = [each.name for each in self.tables]
            if not isinstance(given, Table):
                return names.index(task_named(given, names))
            if given.digest not in (digests := [each.digest for each in self.tables]):
                raise InputError(f"{given} is not one of this environment's tables")
            return digests.index(given.digest)
        return None

    def reseed(self, seed: int | None) -> None:
        """Does what `reset` does with its `seed`, and leaves the episode as it is."""
        super().reset(seed=seed)
        if seed is not None:
            self.batch.turn = self.batch.clocks[self.row] = 0

    def draw(self) -> int:
        """Returns the number of the table for a new episode."""
        if self.order == "random" and len(self.tables) > 1:
            return int(self.np_random.random() * len(self.tables))
        self.batch.turn += 1
        return (self.batch.turn - 1) % len(self.tables)

    def flat_observation(self) -> dict[str, Array]:
        """Returns the default observation, for an observation of your own to build on."""
        return self.nodes.observe(self._node("observing"))

    def observe(self) -> Any:
        """Returns the present observation, as `reset` or the last `step` has returned it."""
        found = self.flat_observation() if self.is_flat else self.observer.observe(self)
        return with_mask(found, self._mask()) if self.mask_in_observation else found

    def _mask(self) -> Array:
        node = self.batch.at[self.row]
        return np.array(MASKS[0 if node == UNBEGUN else self.nodes.legal[node]])

    def action_masks(self) -> Array:
        """Returns which actions are legal, as the booleans that sb3-contrib expects."""
        return self._mask().astype(bool)

    def _names(self) -> dict[str, Any]:
        return {"workload": self.workload.name, "task": self.table.name}

    def _completed(self, info: dict[str, Any]) -> dict[str, Any]:
        return BLANK_TABLE_INFO | self._names() | info if self.mask_in_observation else info

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode.

        Args:
            seed: Seeds the draw of tables and of noise, and sets the clock back to 0.
            options: `{"task": name}` picks one of this environment's tables for this episode.

        Returns:
            The first observation, and an `info` with `action_mask` and the names of the `task` and
                the `workload`.

        Raises:
            InputError: An option is invalid.
        """
        named = self.named(options)
        self.reseed(seed)
        self.batch.at[self.row] = self.nodes.roots[self.draw() if named is None else named]
        self.batch.steps[self.row] = 0
        return self.observe(), self._completed({"action_mask": self._mask(), **self._names()})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Answers the pending decision with its choice number `action`.

        Returns:
            Gymnasium's five values, as `MetaSchedule-v0` returns them.

        Raises:
            InputError: `action` is not an integer from 0 to 31.
            EpisodeError: No episode is running.
        """
        nodes, batch, node = self.nodes, self.batch, self._node("step()")
        legal: int = nodes.legal.item(node)
        action = self._checked_action(action, not legal)
        taken = action if action < legal else (action + nodes.checksum.item(node)) % legal
        node = batch.at[self.row] = nodes.edges.item(nodes.first_edge.item(node) + taken)
        batch.steps[self.row] += 1
        info = {"action_mask": self._mask(), "action": taken, "masked": taken != action}
        reward, done = 0.0, not nodes.legal.item(node)
        if done:
            count_kernels(1)  # in a comparison, a time that an agent looks up by itself is a trial
            results = nodes.results[node]
            if self.noise:
                (results,) = nodes.replayed(np.array([node]), np.array([self.np_random.random()]))
            reward, predicted, measured, regret, cost = results.tolist()
            batch.clocks[self.row] += cost
            info |= {
                "predicted_seconds": predicted, "measured_seconds": measured, "disturbed": False,
                "status": nodes.status[node], "regret": regret, "clock": self.clock,
            }  # fmt: skip
        return self.observe(), reward, done, False, self._completed(info)

    @property
    def table(self) -> Table:
        """The table of this episode; before the first, the first table."""
        node = self.batch.at[self.row]
        return self.tables[0 if node == UNBEGUN else self.nodes.task[node]]

    @property
    def workload(self) -> Workload:
        """The workload of this episode."""
        return self.table.workload

    @property
    def decision(self) -> Decision | None:
        """The pending decision, with its `name`, `kind` and `choices`; None after the end."""
        table, node = self.nodes.place(self._node("asking for the decision"))
        return table.decisions[self.nodes.hints][node]

    @property
    def answers(self) -> dict[str, Choice]:
        """The answers so far, by the names of their decisions."""
        table, node = self.nodes.place(self._node("asking for the answers"))
        return table.path(node)[0]

    @property
    def candidate(self) -> Candidate | None:
        """The result of the episode, once it has ended. Its `schedule` is made by today's rules."""
        place = self.nodes.place(self._node("asking for the candidate"))
        return None if self.decision else candidate_at(*place, self.nodes.hints)

    @property
    def clock(self) -> float:
        """The simulated seconds of the finished episodes since the last reset with a seed."""
        return float(self.batch.clocks[self.row])

    def fork(self) -> TableEnv:
        """Returns an environment at the same point of this episode, which steps independently."""
        return self.forks(1)[0][0]

    def forks(self, count: int) -> tuple[list[TableEnv], TableBatch]:
        """Returns that many forks, and the batch that steps them together."""
        twins, batch = [copy.copy(self) for _ in range(count)], TableBatch(self.nodes, count)
        batch.at[:], batch.steps[:] = self.batch.at[self.row], self.batch.steps[self.row]
        batch.clocks[:], batch.turn = self.clock, self.batch.turn
        for row, twin in enumerate(twins):
            twin.action_space = copy.deepcopy(self.action_space)
            twin._np_random = copy.deepcopy(self._np_random)
            twin.batch, twin.row = batch, row
        return twins, batch

    def _lines(self) -> list[str]:
        table, node = self.nodes.place(self._node("render()"))
        lines = render.pending_lines(self.answers, self.decision)
        if not self.decision:
            seconds, failure = table.seconds[table.leaves[node]], table.failure(table.leaves[node])
            result = failure.status if failure else duration(seconds)
            lines.append(f"Finished: {result}. The optimum is {duration(table.optimum)}.")
        return lines

    def _text(self) -> str:
        return "\n".join([f"{self.workload} in the table {self.table.name}", "", *self._lines()])

    def _picture(self) -> Array:
        lines = [part for line in self._lines() for part in textwrap.wrap(line, PICTURE_COLUMNS)]
        return table_picture(
            self.workload.name, f"in the table {self.table.name}", "\n".join(lines)
        )
