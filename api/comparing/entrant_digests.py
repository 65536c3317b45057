"""Tells whether a comparison's saved runs are still those of the entrant that it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from metaschedule.agents import Agent
from metaschedule.codegen.target import Target
from metaschedule.comparing.fingerprint import fingerprint
from metaschedule.cost_model.features.rows import layout_of
from metaschedule.cost_model.model import CostModel
from metaschedule.envs.space.presets import RuleSet

# Runs may change an agent: it counts its calls, or fills a cache. That is no edit, so each state
# that a comparison has left an agent in leads back to the digest that the comparison began with.
_began_as: dict[tuple[Path, int | None, str], str] = {}


def _made(make: Callable[[], Agent]) -> list[object]:
    """The class and the attributes of the agents that `make` gives, which may come from a file.

    An attribute that differs between two of them, such as a start time, is no setting.
    """
    try:
        one, other = make(), make()
    except (Exception, SystemExit):  # the runs will report it
        return []
    if one is other:
        return [one]
    if not hasattr(one, "__dict__"):
        return [one if fingerprint(one) == fingerprint(other) else type(one)]
    theirs = getattr(other, "__dict__", {})
    alike = [(k, v) for k, v in vars(one).items() if fingerprint(v) == fingerprint(theirs.get(k))]
    return [type(one), alike]


@contextmanager
def entrant_digest(
    folder: Path, given: Any, make: Callable[[], Agent], model: CostModel, rules: RuleSet,
    target: Target,
) -> Iterator[str]:  # fmt: skip
    """The digest under which the runs in the block are saved in `folder`.

    It changes with the code or the data of the agent, of its cost model and of the rules. `given`
    is the agent as the user gave it, and `make` returns it for a run.
    """

    def state() -> tuple[Path, int | None, str]:
        made = _made(make)
        digest = fingerprint(*made, given, model, *rules.rules, rules, layout_of(target).version)
        return folder.resolve(), id(given) if made and made[0] is given else None, digest

    before = state()
    digest = _began_as.get(before, before[-1])
    try:
        yield digest
    finally:
        _began_as[state()] = digest
