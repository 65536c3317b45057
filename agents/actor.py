"""Search with a policy from outside: a Stable-Baselines3 model, or a function of an observation."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from metaschedule.agents.rounds import InRounds, Round
from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError, true_or_false
from metaschedule.cost_model.model import CostModel
from metaschedule.envs.episode import Batch
from metaschedule.envs.graph.observer import sized_like
from metaschedule.envs.observers import (
    MASK,
    OBSERVERS,
    ObserverSource,
    as_observer,
    space_with_mask,
)
from metaschedule.envs.schedule_env import MetaScheduleEnv
from metaschedule.envs.search.budget import checked_action
from metaschedule.envs.search.search import Search, runs_ahead
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.stepping import NO_ACTION
from metaschedule.envs.table_env import TableEnv
from metaschedule.envs.tables.episodes import TableBatch
from metaschedule.envs.tables.space import TableSpace

FIRST_BATCH, LARGEST_BATCH = 8, 64  # episodes that are played together
BARREN_BATCHES = 4  # a round ends after this many in a row with nothing new
MASK_PARAMETERS = ("action_mask", "action_masks", "mask")
PARAMETERS = (*MASK_PARAMETERS, "info", "rng", "deterministic")  # that a function may have


def _function_of(policy: Any) -> Any:
    return getattr(policy, "predict", policy)


def _signature(policy: Any) -> inspect.Signature:
    """A torch module's is that of its `forward`. One that cannot be read counts as empty."""
    function = _function_of(policy)
    with suppress(TypeError, ValueError):
        return inspect.signature(getattr(function, "forward", function))
    return inspect.Signature()


def is_policy(given: object) -> bool:
    """Whether it has `predict`, or is a function that needs an argument. One that needs none, or
    a class, may be what makes an agent."""
    if isinstance(given, type | CostModel):
        return False
    try:
        _signature(given).bind()
    except TypeError:
        return True
    return callable(getattr(given, "predict", None))


def _conversion(given: spaces.Space[Any], wanted: spaces.Space[Any]) -> Callable[[Any], Any] | None:
    """Turns an observation into a model's: as it is, with some keys left out, or flattened."""
    if isinstance(wanted, spaces.Dict):
        parts = given.spaces if isinstance(given, spaces.Dict) else {}
        if all(key in parts and parts[key].shape == each.shape for key, each in wanted.items()):
            return lambda observation: {key: observation[key] for key in wanted}
    elif type(given) is type(wanted) and given.shape == wanted.shape:
        return lambda observation: observation
    elif given.is_np_flattenable and wanted.shape == (spaces.flatdim(given),):
        return partial(spaces.flatten, given)
    return None


@contextmanager
def _seeded_torch(rng: np.random.Generator) -> Iterator[None]:
    """Torch samples from its global generators, which are put back afterwards."""
    seed, torch = int(rng.integers(2**63)), sys.modules.get("torch")
    if not torch:
        yield
        return
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(range(len(gpus))):
        for generator in (torch.default_generator, *gpus):
            generator.manual_seed(seed)
        yield


def _checked(returned: Any, count: int) -> list[int]:
    actions = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(actions, Sequence) or len(actions) != count:
        raise InputError(f"a batched policy must return {count} actions, got {returned!r}")
    return [checked_action(e.tolist() if hasattr(e, "tolist") else e, ACTIONS) for e in actions]


def _begun(
    search: Search, count: int, observation: ObserverSource, has_mask: bool
) -> tuple[Sequence[MetaScheduleEnv | TableEnv], Batch | TableBatch]:
    """Environments at the start of an episode in the search's space, and what steps them all."""
    space = search.space
    if isinstance(space, TableSpace):
        table = TableEnv(space.table, False, space.rules.hints, "cycle", observation, has_mask)
        table.reset()
        table.np_random = search.rng
        return table.forks(count)
    first = MetaScheduleEnv(
        space.workload, space.target, "model", space.rules,
        cast(CostModel, search),  # so that an observation's predictions count as queries
        observation=observation, mask_in_observation=has_mask,
    )  # fmt: skip
    first.np_random = search.rng
    envs = [first.fork() for _ in range(count)]
    for env in envs:
        env.begin(space.workload)
    batch = Batch([env.episode for env in envs])
    batch.advance()
    return envs, batch


@dataclass(frozen=True)
class Actor:
    """Searches with your own policy for `MetaSchedule-v0`.

    `tune` and `compare` wrap a model or a function in an `Actor` by themselves. Make one only to
    set the attributes below.

    The first trial is the policy's own episode, with a model's likeliest actions, and costs no
    query. Then each round samples episodes, scores them at a query each, and measures the best.
    Where the policy repeats itself, one step of each episode takes a random legal action, then two
    steps, and so on. An illegal action is mapped to a legal one, as the environment does.

    Attributes:
        policy: A model with Stable-Baselines3's `predict` and `observation_space`, or a function
            from an observation to an action. The function may have further parameters:
            `action_mask`, `action_masks` or `mask` for the legal actions as booleans, `info` for a
            dict with `action_mask`, `rng` for `search.rng`, and `deterministic`, which is true in
            the first episode. An `rng` whose default is None is left so in that episode.
        observation: As the environment's argument. By default a function gets `"flat"`, and a model
            gets the built-in one that fits its `observation_space`. That may have the mask, lack
            some keys, or be flattened.
        mask_in_observation: Whether a function's observation has the key `action_mask`.
        batched: Whether a function takes a batch of observations, as a vector environment gives
            them, and returns an action for each. A model always does.

    Raises:
        InputError: `policy` is neither of those or needs other arguments, or a model's spaces are
            not the environment's.
    """

    policy: Any
    observation: ObserverSource | None = None
    mask_in_observation: bool = False
    batched: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.policy, type | CostModel) or not callable(_function_of(self.policy)):
            raise InputError(
                f"a policy is a model with predict, or a function; got {self.policy!r}"
            )
        for each in list(_signature(self.policy).parameters.values())[1:]:
            is_needed = each.default is each.empty and "VAR" not in each.kind.name
            if is_needed and each.name not in PARAMETERS and not self._is_model:
                raise InputError(
                    f"the policy needs an argument {each.name!r}; after the observation, it can be "
                    f"given only {', '.join(PARAMETERS)}"
                )
        true_or_false("batched", self.batched)
        true_or_false("mask_in_observation", self.mask_in_observation)
        actions = getattr(self.policy, "action_space", spaces.Discrete(ACTIONS))
        if self._is_model and actions != spaces.Discrete(ACTIONS):
            raise InputError(f"the model's actions are {actions}, and not Discrete({ACTIONS})")
        self._form()

    @property
    def _is_model(self) -> bool:
        return hasattr(self.policy, "predict") and hasattr(self.policy, "observation_space")

    def _form(self) -> tuple[ObserverSource, bool, Callable[[Any], Any]]:
        """The environment's `observation` and `mask_in_observation`, and what converts that."""
        sized = [sized_like(self.policy.observation_space)] if self._is_model else []
        sources: list[ObserverSource] = ["flat", *sized, *OBSERVERS]
        for source in sources if self.observation is None else [self.observation]:
            plain = as_observer(source).space
            if not self._is_model:
                return source, self.mask_in_observation, lambda observation: observation
            for has_mask in (False, True):
                given = space_with_mask(plain) if has_mask else plain
                if conversion := _conversion(given, self.policy.observation_space):
                    return source, has_mask, conversion
        raise InputError(
            f"the model's observations, {self.policy.observation_space}, are not the "
            "environment's; for your own, give Actor(model, observation=(space, function))"
        )

    def _decider(
        self, space: spaces.Space[Any], rng: np.random.Generator, likeliest: bool
    ) -> Callable[[list[Any], Array], tuple[list[int], bool]]:
        """Returns a function from the observations and masks of one step to its actions, and to
        whether the policy is recurrent. It serves one batch of episodes."""
        policy, function, state = self.policy, _function_of(self.policy), None
        parameters = dict(list(_signature(policy).parameters.items())[1:])
        if likeliest and "rng" in parameters and parameters["rng"].default is None:
            del parameters["rng"]  # as in `Policy.act`
        normaliser = getattr(policy, "get_vec_normalize_env", lambda: None)()
        # Besides its likeliest actions, DQN has only random ones, which no seed here would repeat.
        likeliest = likeliest or hasattr(policy, "exploration_rate")

        def call(observed: Any, masks: Array) -> Any:
            nonlocal state
            offered: dict[str, Any] = dict.fromkeys(MASK_PARAMETERS, masks)
            offered |= {"info": {MASK: masks.view(np.int8)}, "rng": rng, "deterministic": likeliest}
            if self._is_model:
                offered["state"] = state
                observed = normaliser.normalize_obs(observed) if normaliser else observed
            result = function(observed, **{k: v for k, v in offered.items() if k in parameters})
            if type(result) is tuple and len(result) == 2:  # as `predict` returns it
                result, state = result[0], result[1] if self._is_model else None
            return result

        def decide(observations: list[Any], masks: Array) -> tuple[list[int], bool]:
            if self._is_model or self.batched:
                batch: Any = create_empty_array(space, len(masks))
                actions = call(concatenate(space, observations, batch), masks)
            else:
                actions = list(map(call, observations, masks))
            return _checked(actions, len(masks)), state is not None

        return decide

    def _play(
        self, search: Search, detours: Array, likeliest: bool = False
    ) -> tuple[list[Candidate], int]:
        """Plays an episode for each row of `detours`, which lists the steps that act at random.

        Returns their candidates, and the length of the longest.
        """
        rng, (observation, has_mask, convert) = search.rng, self._form()
        envs, batch = _begun(search, len(detours), observation, has_mask)
        seen = self.policy.observation_space if self._is_model else envs[0].observation_space
        decide, is_recurrent = self._decider(seen, rng, likeliest), False
        with _seeded_torch(rng):
            while (running := batch.running).any():
                rows = np.flatnonzero(running | is_recurrent)  # its state has a row for each
                actions = np.full(len(envs), NO_ACTION)
                actions[rows], is_recurrent = decide(
                    [convert(envs[n].observe()) for n in rows.tolist()],
                    batch.masks[rows].astype(bool),
                )
                strays = running & (detours == batch.steps[:, None]).any(1)
                legal = batch.legal[strays]
                actions[strays] = (actions[strays] + rng.integers(1, np.maximum(legal, 2))) % legal
                batch.advance(actions)
        return batch.candidates, int(batch.steps.max())

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields the policy's own schedule, and then each round's candidates."""
        (first,), _ = self._play(search, np.zeros((1, 0), int), likeliest=True)
        if first.rejection is None and search.is_new(first):
            yield first
        yield from _Sampling(random_share=0, actor=self).propose(search)


@dataclass(frozen=True)
class _Sampling(InRounds):
    actor: Actor = field(kw_only=True)

    def explore(self, search: Search, round_: Round) -> None:
        seen: set[object] = set()
        size, detours, steps, barren = FIRST_BATCH, 0, 1, 0
        while round_.left and barren < BARREN_BATCHES:
            count = min(size, round_.left + barren * FIRST_BATCH)
            played, steps = self.actor._play(
                search, search.rng.integers(0, steps, (count, detours))
            )
            fresh = (each for each in played if each.rejection is None and search.is_new(each))
            if new := {each.key: each for each in fresh if each.key not in seen}:
                round_.score(new.values())
            seen.update(new)
            barren = 0 if new else barren + 1
            if 2 * len(new) < count:
                detours += 1
            else:
                size = min(2 * size, LARGEST_BATCH)
