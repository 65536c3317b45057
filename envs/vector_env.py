"""The vector environment of `MetaSchedule-v0`, which runs several episodes in one process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, one_of, whole_number
from metaschedule.envs.base import EpisodeError, require_reset
from metaschedule.envs.drawing import checked_options
from metaschedule.envs.episode import Batch
from metaschedule.envs.observers import flat, with_mask
from metaschedule.envs.schedule_env import (
    BLANK_INFO,
    OUTCOME_KEYS,
    MetaScheduleEnv,
    pay_finished,
    pay_progress,
)
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.stepping import ENDED

_VECTOR_ARGUMENTS = (
    "num_envs", "vectorization_mode", "autoreset_mode", "max_episode_steps", "disable_env_checker",
    "threads",
)  # fmt: skip


class MetaScheduleVectorEnv(VectorEnv[Any, Array, Array]):
    """What `gym.make_vec("MetaSchedule-v0", n)` returns.

    It steps as a `SyncVectorEnv` would, but its environments share one cost model, `best`,
    `measurements` and the turn of `order="cycle"`. The episodes that end in the same step are
    scored as one batch.

    Args:
        num_envs: The number of environments.
        autoreset_mode: Gymnasium's `"NextStep"`, `"SameStep"` or `"Disabled"`.
        max_episode_steps: Truncates episodes after that many steps, as `TimeLimit` does.
        disable_env_checker: Has no effect, because no checker wraps these environments.
        threads: How many threads step the episodes. The results are the same for any number.
        **settings: The arguments of `MetaScheduleEnv`.

    Raises:
        InputError: An argument is invalid.
    """

    metadata = MetaScheduleEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        disable_env_checker: bool | None = None,
        threads: int = 1,
        **settings: Any,
    ) -> None:
        if not isinstance(autoreset_mode, AutoresetMode):
            names = [mode.value for mode in AutoresetMode]
            autoreset_mode = AutoresetMode(one_of("autoreset_mode", autoreset_mode, names))
        self.autoreset_mode = autoreset_mode
        self.metadata = self.metadata | {"autoreset_mode": autoreset_mode}
        self.num_envs = whole_number("num_envs", num_envs)
        self.max_episode_steps = (
            None
            if max_episode_steps in (None, -1)  # `gym.make` takes -1 for no limit
            else whole_number("max_episode_steps", max_episode_steps)
        )
        self._spec: EnvSpec | None = None
        first = MetaScheduleEnv(**settings)
        self.envs = [first, *(first.fork() for _ in range(self.num_envs - 1))]
        self.set_attr("draws", first.draws)
        self._batch = Batch([env.episode for env in self.envs], whole_number("threads", threads))
        self.render_mode = first.render_mode
        self.single_action_space = first.action_space
        self.single_observation_space = first.observation_space
        self.action_space = batch_space(first.action_space, self.num_envs)
        self.observation_space = batch_space(first.observation_space, self.num_envs)

    @property
    def spec(self) -> EnvSpec | None:
        """How to make this vector environment again. Each of `envs` has a spec of its own."""
        return self._spec

    @spec.setter
    def spec(self, given: EnvSpec | None) -> None:
        limit, measures = self.max_episode_steps, self.envs[0].reward_mode != "model"
        self._spec = given and replace(given, nondeterministic=measures)
        own = {k: v for k, v in given.kwargs.items() if k not in _VECTOR_ARGUMENTS} if given else {}
        self.set_attr("spec", given and replace(given, kwargs=own, max_episode_steps=limit))

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """The generator of each environment."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment."""
        return self.get_attr("np_random_seed")

    def action_masks(self) -> Array:
        """Returns which actions are legal, as a row of booleans for each environment."""
        return self._batch.masks.astype(bool)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode in each environment.

        Args:
            seed: A seed for each environment, or an integer `s` that stands for `s, s + 1, ...`.
            options: `"reset_mask"`, a boolean for each environment, resets only those that it
                marks. The other options go to each environment that is reset.

        Returns:
            The batched observations and `info`.

        Raises:
            InputError: The seeds or the mask do not match `num_envs`, an option is invalid, or the
                function that makes workloads has failed. No episode has then changed.
            EpisodeError: The first reset leaves out an environment.
        """
        seeds: Any = seed
        if seed is None or isinstance(seed, Integral):
            seeds = [None if seed is None else int(seed) + n for n in range(self.num_envs)]
        if np.shape(seeds) != (self.num_envs,):
            raise InputError(f"expected one seed or {self.num_envs} seeds, got {seed!r}")
        options = checked_options(options)
        mask = np.asarray(given := options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise InputError(
                f"reset_mask must be {self.num_envs} booleans, of which at least one is true; "
                f"got {given!r}"
            )
        if not all(
            marked or env.episode.has_begun for marked, env in zip(mask, self.envs, strict=True)
        ):
            raise EpisodeError("the first reset() must reset all the environments")
        return self.restart({n: (seeds[n], options) for n in np.flatnonzero(mask).tolist()})

    def restart(
        self, starts: Mapping[int, tuple[int | None, Mapping[str, Any] | None]]
    ) -> tuple[Any, dict[str, Any]]:
        """As `reset`, given the seed and the options of each environment, by its number."""
        named = [self.envs[n].draws.named(options) for n, (_, options) in starts.items()]
        for n, (seed, _) in starts.items():
            self.envs[n].reseed(int(seed) if isinstance(seed, Integral) else seed)
        info = self._begin(list(starts), named)
        self._batch.advance()
        marked = info["_workload"].copy()
        info |= {"action_mask": self._batch.masks * marked[:, None], "_action_mask": marked}
        return self._observe(), self._completed(info, marked)

    def _completed(self, info: dict[str, Any], present: Array) -> dict[str, Any]:
        """With `mask_in_observation`, gives every key to the environments that are `present`."""
        if not self.envs[0].mask_in_observation:
            return info
        names = np.array([env.episode.space.workload.name for env in self.envs], object)
        for key, blank in (BLANK_INFO | {"workload": names}).items():
            column = np.full(self.num_envs, blank, object if isinstance(blank, str) else None)
            column[~present] = None if column.dtype == object else 0
            if key in info:
                np.copyto(column, info[key], where=info[f"_{key}"])
            info |= {key: column, f"_{key}": present.copy()}
        return info

    @property
    def _is_flat(self) -> bool:
        return self.envs[0].observer.observe is flat

    def _observe(self) -> Any:
        first = self.envs[0]
        if self._is_flat or first.observer.observe_all:
            in_one_call = first.observer.observe_all
            found = in_one_call(self.envs) if in_one_call else self._batch.observe()
            return with_mask(found, self._batch.masks) if first.mask_in_observation else found
        space, each = self.single_observation_space, [env.observe() for env in self.envs]
        batch: Any = create_empty_array(space, self.num_envs)
        try:
            return concatenate(space, each, batch)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"an observation does not fit its space, {space}: {error!r}") from None

    def _over(self) -> tuple[Array, Array]:
        """Which episodes have ended, and which are at the limit of steps."""
        limit, batch = self.max_episode_steps, self._batch
        are_cut = batch.slots["steps"] == limit if limit else np.zeros(self.num_envs, bool)
        return batch.status == ENDED, are_cut

    def _checked(self, actions: Array, over: Array) -> Array:
        """Each environment's action. Where the episode is over, it is ignored."""
        require_reset(np.count_nonzero(self._batch.status) == self.num_envs or None, "step()")
        if self.autoreset_mode == AutoresetMode.DISABLED and over.any():
            raise EpisodeError(
                f"the episodes of the environments {np.flatnonzero(over).tolist()} have ended, and "
                'autoreset is disabled; call reset(options={"reset_mask": ended}) first'
            )
        given, count = np.asarray(actions), self.num_envs
        if given.shape in ((count,), (count, 1)) and given.dtype.kind in "iu":
            wanted = given.astype(np.int64).ravel()
            wanted[over] = 0
            if not np.count_nonzero(wanted.view(np.uint64) >= ACTIONS):  # or is negative
                return wanted
        raise InputError(f"expected {count} integers from 0 to {ACTIONS - 1}, got {actions!r}")

    def _columns(self, rows: list[int], **entries: Sequence[Any]) -> dict[str, Array]:
        """Entries of `info` for some of the environments, with masks, as Gymnasium has them."""
        if not rows:
            return {}
        info, at, present = {}, np.array(rows), np.zeros(self.num_envs, bool)
        present[at] = True
        for key, values in entries.items():
            kind = type(values[0])
            is_number = kind in (bool, int, float)
            column = np.zeros(self.num_envs, kind) if is_number else np.empty(self.num_envs, object)
            column[at] = values if is_number else np.fromiter(values, object, len(rows))
            info[key], info[f"_{key}"] = column, present.copy()
        return info

    def _begin(self, rows: list[int], named: Sequence[Workload | None] = ()) -> dict[str, Array]:
        """All the workloads are drawn first, so that a failure leaves every episode as it was."""
        envs = [self.envs[n] for n in rows]
        workloads = [given or env.draw() for env, given in zip_longest(envs, named)]
        for env, workload in zip(envs, workloads, strict=True):
            env.begin(workload)
        return self._columns(rows, workload=[each.name for each in workloads])

    def _of_actions(self, wanted: Array, stepped: Array) -> dict[str, Array]:
        if not np.count_nonzero(stepped):
            return {}
        taken = np.where(stepped, self._batch.slots["taken"], 0)
        info = {"action": taken, "masked": (taken != wanted) & stepped}
        return info | {"_action": stepped.copy(), "_masked": stepped.copy()}

    def _pay(self, terminated: Array, stepped: Array) -> tuple[Array, dict[str, Array]]:
        """Returns the rewards, and what the last `info` of the `terminated` episodes adds."""
        rewards = np.zeros(self.num_envs)
        if self.envs[0].dense:
            changed = (self._batch.slots["has_changed"] != 0) & stepped & ~terminated
            if rows := changed.nonzero()[0].tolist():
                rewards[rows] = pay_progress([self.envs[n] for n in rows])
        if not (rows := terminated.nonzero()[0].tolist()):
            return rewards, {}
        rewards[rows], columns = pay_finished([self.envs[n] for n in rows])
        return rewards, self._columns(rows, **dict(zip(OUTCOME_KEYS, columns, strict=True)))

    def _start_again(self, ended: Array, last: dict[str, Array], paid: Array) -> dict[str, Any]:
        """For the mode `"SameStep"`. `last` is the `info` of the episodes that have ended, and
        `paid` is what this step has added to each environment's `paid`."""
        rows, masks = np.flatnonzero(ended).tolist(), self._batch.masks * ended[:, None]
        last |= {"action_mask": masks, "_action_mask": ended.copy()}
        last = self._completed(last, ended)
        info = self._columns(rows, final_obs=[self.envs[n].observe() for n in rows])
        try:
            begun = self._begin(rows)
        except InputError:  # no workload could be drawn, so the step is taken back
            for env, reward in zip(self.envs, paid.tolist(), strict=True):
                env.episode.undo()
                env.paid -= reward
            raise
        self._batch.advance(observes=self._is_flat)
        return {**info, "final_info": last, "_final_info": ended, **begun}

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Takes an action in each environment, and returns Gymnasium's five batched values.

        Raises:
            InputError: `actions` is not `num_envs` integers from 0 to 31, or the function that
                makes workloads has failed. No episode has then changed.
            EpisodeError: An environment needs a reset, and autoreset will not give it one.
        """
        over = np.logical_or(*self._over())
        wanted, stepped = self._checked(actions, over), ~over
        restarts_now = self.autoreset_mode == AutoresetMode.SAME_STEP
        info: dict[str, Any] = self._begin(over.nonzero()[0].tolist())
        first, observes = self.envs[0], self._is_flat and not restarts_now
        self._batch.advance(wanted, first.scorer.forest, first.dense, observes)
        terminated, truncated = self._over()
        (rewards, last), ended = self._pay(terminated, stepped), terminated | truncated
        if restarts_now and ended.any():
            info |= self._of_actions(wanted, stepped & ~ended)
            last |= self._of_actions(wanted, ended)
            info |= self._start_again(ended, last, rewards * ~terminated)
        else:
            info |= last | self._of_actions(wanted, stepped)
        everyone = np.ones(self.num_envs, bool)
        info |= {"action_mask": self._batch.masks.copy(), "_action_mask": everyone}
        return self._observe(), rewards, terminated, truncated, self._completed(info, everyone)

    def call(self, name: str, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or reads an attribute."""
        found = (getattr(env, name) for env in self.envs)
        return tuple(each(*args, **keywords) if callable(each) else each for each in found)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns an attribute of each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each environment. A list or a tuple has a value for each."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(
                f"set_attr takes one value, or a list or tuple of {self.num_envs}; "
                f"got {len(values)} values"
            )
        for env, value in zip(self.envs, values, strict=True):
            setattr(env, name, value)

    def render(self) -> tuple[Any, ...]:
        """Returns each environment's rendering."""
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        """Closes each environment."""
        self.call("close")
