"""The observations that `observation=` can name, and a user's own.

Each is an `Observer`: a Gymnasium space, and a function of the environment. To add a built-in one,
write those two in a file of their own, and give them a row in `OBSERVERS`. A row is a function of
the environment's workloads, which are None if a function makes them, and of its rules.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, one_of
from metaschedule.envs import observation, text
from metaschedule.envs.graph.observer import GraphObservation, GraphObserver
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.presets import RuleSet

MASK = "action_mask"


class Observer(NamedTuple):
    space: spaces.Space[Any]
    observe: Callable[[Any], Any]  # of a `MetaScheduleEnv`; it returns a new member of the space
    observe_all: Callable[[Sequence[Any]], Any] | None = None  # a faster way to make a batch
    admit: Callable[[Workload], None] | None = None  # refuses a workload that might not fit


def flat(env: Any) -> dict[str, Array]:
    """The default observation. The vector environment reads it from one table instead."""
    found: dict[str, Array] = env.episode.observe()
    return found


def _graph(
    wanted: GraphObservation, workloads: Sequence[Workload] | None, rules: RuleSet | None
) -> Observer:
    made = GraphObserver(wanted, workloads, rules)
    return Observer(made.space, made.observe, made.observe_all, made.admit)


OBSERVERS: dict[str, Callable[[Sequence[Workload] | None, RuleSet | None], Observer]] = {
    "flat": lambda *_: Observer(observation.observation_space(), flat),
    "graph": partial(_graph, GraphObservation()),
    "text": lambda *_: Observer(text.text_space(), text.observe, admit=text.admit),
}
ObserverSource: TypeAlias = str | GraphObservation | tuple[spaces.Space[Any], Callable[[Any], Any]]


def as_observer(
    given: ObserverSource, workloads: Sequence[Workload] | None = (), rules: RuleSet | None = None
) -> Observer:
    match given:
        case str():
            return OBSERVERS[one_of("observation", given, OBSERVERS)](workloads, rules)
        case GraphObservation():
            return _graph(given, workloads, rules)
        case (spaces.Space() as space, function) if callable(function):
            return Observer(space, function)
    raise InputError(
        f"observation must be one of {', '.join(OBSERVERS)}, or a pair of a Gymnasium space and a "
        f"function of the environment; got {given!r}"
    )


def space_with_mask(space: spaces.Space[Any]) -> spaces.Dict:
    """A `Dict` gains a key. Any other space goes under the key `"observation"` of a new one."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
    if MASK in parts:
        raise InputError(f"mask_in_observation adds the key {MASK}, which the observation has")
    # TorchRL's masked distributions take only booleans, which the other libraries accept too.
    boolean: Any = np.bool_  # Gymnasium supports it, though its annotations leave it out
    return spaces.Dict(parts | {MASK: spaces.Box(0, 1, (ACTIONS,), boolean)})


def with_mask(observed: Any, mask: Array) -> dict[str, Any]:
    """An observation, or a batch of them, as a member of its `space_with_mask`."""
    return {
        MASK: mask.astype(bool),
        **(observed if isinstance(observed, Mapping) else {"observation": observed}),
    }
