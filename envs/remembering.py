"""Remembers what an observation has shown, since a policy that has learnt repeats its episodes."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from metaschedule.envs.base import require_reset
from metaschedule.envs.episode import Episode
from metaschedule.envs.space.space import Space

T = TypeVar("T")
KEPT_STATES = 2048


@lru_cache(maxsize=KEPT_STATES)
def _results(space: Space, actions: tuple[int, ...]) -> dict[Any, Any]:
    return {}


def remembered(show: Callable[..., T], episode: Episode, *settings: Any) -> T:
    """Returns `show(episode, *settings)`, which must not be changed. In one space, the same actions
    always lead to the same state, unless a user's own rule has been altered between episodes."""
    require_reset(episode.has_begun or None, "observing")
    if not episode.space.rules.is_built_in:
        return show(episode, *settings)
    results, key = _results(episode.space, episode.actions), (show, settings)
    if key not in results:
        results[key] = show(episode, *settings)
    found: T = results[key]
    return found
