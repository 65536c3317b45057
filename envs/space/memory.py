"""Lets rules skip the work that an earlier candidate has done."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from metaschedule.codegen.schedule.schedule import Change
from metaschedule.envs.space.draft import Asking, Decision, Draft
from metaschedule.workloads.compiling import Schedule

F = TypeVar("F", bound=Callable[..., Any])
K = TypeVar("K", bound=Hashable)


def per_graph(function: F) -> F:
    """Remembers `function(draft, ...)`, which reads only the draft's graph and target."""

    @wraps(function)
    def remembered(draft: Draft, *args: Any) -> Any:
        memo, key = draft.schedule.nests.memo, (function, draft.target, args)
        found = memo.get(key, memo)
        if found is memo:
            found = memo[key] = function(draft, *args)
        return found

    return cast(F, remembered)


@lru_cache(maxsize=2048)
def _outcomes(key: Hashable) -> dict[tuple[Any, ...], Decision | Change]:
    """What follows each sequence of answers."""
    return {}


def per_stage(
    schedule: Schedule, stage: str, ask: Callable[[Schedule, str, K], Asking[None]], given: K
) -> Asking[None]:
    """Does what `ask` does, which reads only that stage and `given`, and changes only its loops."""
    if schedule.graph.guests(stage):  # they may move with its loops
        yield from ask(schedule, stage, given)
        return
    outcomes = _outcomes((schedule.graph.stages[stage], ask, given))
    answers: tuple[Any, ...] = ()
    while isinstance(known := outcomes.get(answers), Decision):
        answers += ((yield known),)
    if known:
        known.repeat(schedule)
        return
    before, questions, count = schedule.copy(), ask(schedule, stage, given), 0
    while True:
        try:
            decision = questions.send(answers[count - 1] if count else None)
        except StopIteration:
            outcomes[answers] = Change.between(before, schedule, stage)
            return
        if count == len(answers):
            outcomes[answers] = decision
            answers += ((yield decision),)
        count += 1
