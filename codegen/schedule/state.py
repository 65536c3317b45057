"""What a schedule holds, and how a primitive is applied to it, for `Schedule` and its handles."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any, Self, TypeVar

from metaschedule.codegen.language.tensor import MAX_ELEMENTS, Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import global_checks, printer
from metaschedule.codegen.schedule.bounds import LoopNest, nests_of
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.primitives import groups
from metaschedule.codegen.schedule.stage import Graph, Stage, initial_graph
from metaschedule.codegen.schedule.trace import Step
from metaschedule.common.errors import ScheduleError, one_of, whole_number

T = TypeVar("T")


def checked_count(what: str, value: object, least: int = 1) -> int:
    count = whole_number(what, value, least, ScheduleError)
    if count > MAX_ELEMENTS:
        raise ScheduleError(f"{what} is {count}; the limit is 2^40")
    return count


def checked_choice(what: str, word: object, known: Collection[str]) -> str:
    return word if type(word) is str and word in known else one_of(what, word, known, ScheduleError)


class Handle:
    """Applies and records the primitives of one stage. It is accepted wherever a name is."""

    __slots__ = ("_schedule", "name")

    def __init__(self, schedule: ScheduleState, name: str) -> None:
        self._schedule = schedule
        self.name = name

    def _try(self, primitive: Callable[..., T], *args: Any, hint: Callable[[], str] = str) -> T:
        return self._schedule._try(primitive, self._schedule._stage(self.name), *args, hint=hint)

    def _try_with_global_checks(self, primitive: Callable[..., Graph], *args: Any) -> Graph:
        """Tries a primitive that later ones may break, and turns `global_checks` on for those."""
        graph = self._try(lambda *given: global_checks.checked(primitive(*given)), *args)
        self._schedule._has_global_checks = True
        return graph

    def _commit(self, graph: Graph, primitive: str, *args: Any, **keywords: Any) -> None:
        step = primitive, self.name, args, tuple(keywords.items()) if keywords else ()
        self._schedule._commit(graph, tuple.__new__(Step, step))


class ScheduleState:
    """The present graph, and the steps that led to it."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.graph = initial_graph(workload)
        self._steps: list[Step] = []
        self._bounds: tuple[Graph, Callable[[], LoopNest | None]] = self.graph, lambda: None
        self._has_global_checks = bool(workload.cells)
        self._groups: dict[str, groups.Group] = {}  # copies share it, so it is never changed

    @property
    def nests(self) -> LoopNest:
        """The inferred bounds of the schedule as it is now."""
        graph, remembered = self._bounds
        if graph is not self.graph or (nests := remembered()) is None:
            nests = nests_of(self.graph)
            # Weakly, since bounds are large, and a search holds thousands of schedules.
            self._bounds = self.graph, weakref.ref(nests)
        return nests

    def copy(self) -> Self:
        """Returns an independent schedule in the same state. Copying is very cheap."""
        twin = object.__new__(type(self))
        twin.workload, twin.graph, twin._steps = self.workload, self.graph, list(self._steps)
        twin._bounds, twin._groups = self._bounds, self._groups
        twin._has_global_checks = self._has_global_checks
        return twin

    def _name(self, given: object) -> str:
        if isinstance(given, str):
            return given
        if isinstance(given, Handle):
            return given.name
        if isinstance(given, Tensor):
            return self.workload.names.get(given, given.name)
        raise ScheduleError(f"expected the name of a stage or a tensor, got {given!r}")

    def _stage(self, given: object) -> Stage:
        if type(given) is str and given in self.graph.stages:
            return self.graph.stages[given]
        name = self._name(given)
        if name not in self.graph.stages:
            why = f"there is no stage {name!r}"
            if scan := self.graph.scan_of(name):
                why = f"{name} is the state of {scan.name}"
            elif name in self.workload.names.values():
                why = f"{name} {'is an input' if name in self.graph.inputs else 'has been inlined'}"
            elif name in self._groups:
                why = f"{name} is a group, which takes only compute_at and compute_root"
            raise ScheduleError(f"{why}; the stages are: {', '.join(self.graph.stages)}")
        return self.graph.stages[name]

    def _members(self, group: groups.Group) -> list[str]:
        try:
            return group.members(self.graph)
        except Illegal as error:
            raise self._refusal(error, str) from None

    def _try(self, primitive: Callable[..., T], *args: Any, hint: Callable[[], str] = str) -> T:
        """Returns `primitive(graph, *args)`. If that is illegal, the error ends with `hint()`."""
        try:
            result = primitive(self.graph, *args)
            return global_checks.checked(result) if self._has_global_checks else result
        except Illegal as error:
            raise self._refusal(error, hint) from None

    def _commit(self, graph: Graph, step: Step) -> None:
        self.graph = graph
        self._steps.append(step)

    def _refusal(self, error: Illegal, hint: Callable[[], str]) -> ScheduleError:
        nests, stage, loop = LoopNest(self.graph), error.stage, error.loop
        return ScheduleError(
            error.reason, lambda: f"\n{printer.render(nests, stage, loop)}\n{hint()}".rstrip()
        )


def adopt(schedule: ScheduleState, trial: ScheduleState) -> None:
    """Keeps the steps that were tried out on `trial`, a copy of `schedule`, with no replay."""
    vars(schedule).update(vars(trial.copy()))
