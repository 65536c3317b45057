"""What rules know of constants: work on them alone is done ahead of time, and costs no call."""

from __future__ import annotations

from typing import TypeVar

from metaschedule.codegen.backends import BACKENDS
from metaschedule.codegen.schedule.precompute import precomputed
from metaschedule.envs.space.draft import Asking, Draft
from metaschedule.envs.space.memory import per_graph

T = TypeVar("T")
_NONE: frozenset[str] = frozenset()


@per_graph
def _known(draft: Draft) -> frozenset[str]:
    precomputes = BACKENDS[draft.target.backend].precomputes
    return precomputed(draft.schedule.graph) if precomputes else _NONE


def ahead(draft: Draft) -> frozenset[str]:
    """The constants, and the stages that run ahead of time as things stand. A GPU has none."""
    return _known(draft) if draft.schedule.workload.constants else _NONE


def is_packed(draft: Draft, stage: str) -> bool:
    """Whether it runs ahead of time, for a stage that does not."""
    known = ahead(draft)
    return stage in known and not known.issuperset(draft.schedule.graph.wiring.readers[stage])


def _answered(questions: Asking[T]) -> Asking[T]:
    yield from ()
    answer = None
    while True:
        try:
            _, _, choices, weights, *_ = questions.send(answer)
        except StopIteration as stop:
            result: T = stop.value
            return result
        answer = choices[weights.index(max(weights)) if weights else 0]


def unless_ahead(draft: Draft, stage: str, questions: Asking[T]) -> Asking[T]:
    """No trial is spent on a stage that runs ahead of time: it takes the likeliest answers."""
    return _answered(questions) if stage in ahead(draft) else questions
