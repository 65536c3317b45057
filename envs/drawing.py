"""Chooses the workload of each episode: at random, in turn, or by a user's function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, one_of
from metaschedule.cost_model.measuring.measure import require_measurable
from metaschedule.workloads.names import as_workload

ORDERS = ("random", "cycle")
WorkloadFunction: TypeAlias = Callable[[np.random.Generator], Workload | str]


def checked_options(options: object) -> dict[str, Any]:
    """A copy of the options of a reset."""
    if options and not isinstance(options, Mapping):
        raise InputError(f"options must be a dict, got {options!r}")
    return dict(options) if isinstance(options, Mapping) else {}


class Draws:
    """The environments that share one of these share their turn in a cycle.

    Args:
        function: Makes each workload, in place of a list.
        order: One of `ORDERS`, for a list.
        measured_on: The target on which every workload must be measurable, if there is one.
        admit: Raises `InputError` for a workload that the observation has no room for.
    """

    def __init__(
        self,
        function: WorkloadFunction | None,
        order: str,
        measured_on: Target | None,
        admit: Callable[[Workload], None] | None = None,
    ) -> None:
        self.function, self.order = function, one_of("order", order, ORDERS)
        self.measured_on, self.admit, self.turn = measured_on, admit, 0
        if function and self.order == "cycle":
            raise InputError('order="cycle" needs a list of workloads or a dataset, not a function')

    def usable(self, workload: Workload) -> Workload:
        if self.measured_on:
            require_measurable(workload, self.measured_on)
        if self.admit:
            self.admit(workload)
        return workload

    def named(self, options: Mapping[str, Any] | None) -> Workload | None:
        """The workload that the options of a reset ask for, if they ask for one."""
        # Minari's `DataCollector` passes its own option on to the environment.
        own = checked_options(options)
        own.pop("minari_autoseed", None)
        for option in own:
            one_of("option", option, ["workload"])
        return self.usable(as_workload(*own.values())) if own else None

    def next(self, workloads: Sequence[Workload], rng: np.random.Generator) -> Workload:
        if self.function:
            return self.usable(_made_by(self.function, rng))
        if self.order == "random":
            return workloads[int(rng.random() * len(workloads))]
        self.turn += 1
        return workloads[(self.turn - 1) % len(workloads)]


def _made_by(function: WorkloadFunction, rng: np.random.Generator) -> Workload:
    name = getattr(function, "__qualname__", type(function).__qualname__)
    try:
        made = function(rng)
    except Exception as error:
        raise InputError(
            f"the workload function {name} raised {type(error).__name__}: {error}"
        ) from error
    try:
        return as_workload(made)
    except InputError as error:
        raise InputError(f"the workload function {name} returned no workload: {error}") from None
