"""`specialize`: one callable over a list of static shapes, each with a kernel of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeAlias, cast

import numpy as np

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.arrays import viewed
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, ScheduleError, whole_number
from metaschedule.workloads.compiling import Schedule, Scheduled, build
from metaschedule.workloads.names import as_workload

Shape: TypeAlias = tuple[int, ...]
Signature: TypeAlias = tuple[Shape, ...]  # the shapes of a workload's inputs
Condition: TypeAlias = Callable[..., object] | None
Scheduler: TypeAlias = Callable[[Schedule], Schedule | Scheduled | None]
Rule: TypeAlias = tuple[Condition, Scheduler] | Scheduler


class Specialized:
    """What `specialize` returns. It is called like a kernel, and picks one by the inputs' shapes.

    Attributes:
        kernels: Each shape's kernel.
        rules: For each shape, the position in `specialize`'s `schedules` of the entry that it took.
    """

    def __init__(self, kernels: dict[Shape, Kernel], rules: dict[Shape, int]) -> None:
        self.kernels = kernels
        self.rules = rules
        self._by_inputs = {_signature(kernel.workload): kernel for kernel in kernels.values()}

    @property
    def schedules(self) -> dict[Shape, Schedule]:
        """Each shape's schedule."""
        return {shape: cast(Schedule, each.schedule) for shape, each in self.kernels.items()}

    def kernel_for(self, *inputs: Any) -> Kernel:
        """Returns the kernel for these inputs, or raises `InputError` if there is none."""
        try:
            return self._by_inputs[tuple([array.shape for array in inputs])]
        except (KeyError, AttributeError, TypeError):  # a DLPack tensor need have no `shape`
            shapes = tuple([viewed(f"input {n}", each).shape for n, each in enumerate(inputs)])
        if shapes not in self._by_inputs:
            raise InputError(self._why_not(shapes))
        return self._by_inputs[shapes]

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Runs the kernel for these inputs, as `Kernel.__call__` does."""
        return self.kernel_for(*inputs)(*inputs, out=out)

    def emulate(self, *inputs: Any, out: Any = None) -> Any:
        """Runs the CUDA kernel for these inputs on the host, for its values only."""
        return self.kernel_for(*inputs).emulate(*inputs, out=out)

    def _why_not(self, shapes: Signature) -> str:
        known = "".join(
            f"\n  {shape} takes {_spelled(_signature(kernel.workload))}"
            for shape, kernel in self.kernels.items()
        )
        return f"no kernel takes {_spelled(shapes)}; of the listed shapes,{known}"

    def __repr__(self) -> str:
        return f"<Specialized for {', '.join(map(str, self.kernels))}>"


def specialize(
    define: Callable[..., Workload | str],
    shapes: Iterable[Sequence[int] | int],
    schedules: Sequence[Rule],
    target: Target | str = "cpu",
) -> Specialized:
    """Builds a kernel for each of `shapes`, and returns one callable that picks among them.

    With the shapes 3 and 64, and a schedule in vectors of 8 on the condition `n % 8 == 0`:

        for i in range(n):     →    if n == 3:
            Y[i] = X[i] + 1             for i in range(3):
                                            Y[i] = X[i] + 1
                                    if n == 64:
                                        for i_0 in range(8):
                                            Y[i_0 * 8 : i_0 * 8 + 8] = X[i_0 * 8 : i_0 * 8 + 8] + 1

    Args:
        define: Is called as `define(*shape)`, and returns that shape's workload or its string.
        shapes: Tuples of integers. A bare `n` is the shape `(n,)`.
        schedules: Pairs `(condition, function)`. A shape takes the first for which
            `condition(*shape)` holds; a condition of None, or a function alone, always holds. The
            function applies primitives to the fresh schedule that it is given, or returns another
            schedule of the same workload, or an object that has one, such as a `TuneResult`.
        target: What the kernels are built for.

    Returns:
        A callable that takes the arguments of any of the kernels.

    Raises:
        InputError: A shape meets no condition, or two shapes have inputs of the same shapes.
        ScheduleError: A function applied an illegal primitive. The message names the shape.
    """
    if not callable(define):
        raise InputError(f"define must be a function of a shape's numbers, got {define!r}")
    machine = as_target(target)
    entries = [_rule(entry) for entry in _listed("schedules", schedules)]
    workloads = _workloads(define, [_shape(each) for each in _listed("shapes", shapes)])
    rules = {shape: _first_met(entries, shape) for shape in workloads}
    kernels = {}
    for shape, position in rules.items():  # last, since a function may take minutes to tune
        with _naming(f"shape {shape}, schedules[{position}]"):
            kernels[shape] = build(_scheduled(workloads[shape], entries[position][1]), machine)
    return Specialized(kernels, rules)


def _signature(workload: Workload) -> Signature:
    return tuple(tensor.shape for tensor in workload.inputs)


def _spelled(signature: Sequence[Shape]) -> str:
    return f"inputs of shape {', '.join(map(str, signature))}" if signature else "no inputs"


def _listed(what: str, given: object) -> list[Any]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise InputError(f"{what} must be a list, got {given!r}")
    if not (entries := list(given)):
        raise InputError(f"the list of {what} is empty")
    return entries


def _shape(given: Any) -> Shape:
    numbers = (given,) if isinstance(given, Integral) else given
    if not isinstance(numbers, tuple | list | np.ndarray):
        raise InputError(f"a shape must be an integer or a tuple of integers, got {given!r}")
    return tuple(whole_number(f"each number of the shape {given!r}", n, 0) for n in numbers)


def _rule(entry: object) -> tuple[Condition, Scheduler]:
    match (None, entry) if callable(entry) else entry:
        case (condition, function) if callable(function) and (
            condition is None or callable(condition)
        ):
            return condition, function
    raise InputError(
        f"each of schedules must be a function or a pair (condition, function), got {entry!r}"
    )


@contextmanager
def _naming(place: str) -> Iterator[None]:
    """Adds to any error which shape it came from."""
    try:
        yield
    except ScheduleError as error:
        raise ScheduleError(f"{place}: {error.reason}", error.detail) from error
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except Exception as error:
        error.add_note(f"while specializing {place}")
        raise


def _workloads(define: Callable[..., Workload | str], shapes: list[Shape]) -> dict[Shape, Workload]:
    workloads: dict[Shape, Workload] = {}
    owners: dict[Signature, Shape] = {}
    for shape in shapes:
        if shape in workloads:
            raise InputError(f"shape {shape} is listed twice")
        with _naming(f"shape {shape}"):
            workloads[shape] = as_workload(define(*shape))
        signature = _signature(workloads[shape])
        if (other := owners.setdefault(signature, shape)) != shape:
            raise InputError(
                f"shapes {other} and {shape} both take {_spelled(signature)}, "
                "so a call could not tell them apart"
            )
    return workloads


def _first_met(entries: Sequence[tuple[Condition, Scheduler]], shape: Shape) -> int:
    for position, (condition, _) in enumerate(entries):
        with _naming(f"shape {shape}, the condition of schedules[{position}]"):
            if condition is None or condition(*shape):
                return position
    raise InputError(
        f"shape {shape} meets no condition; a last entry (None, function) would take the rest"
    )


def _scheduled(workload: Workload, function: Scheduler) -> Schedule:
    fresh = Schedule(workload)
    result = function(fresh)
    schedule = getattr(result, "schedule", result)
    if not isinstance(schedule, Schedule):
        # A lambda returns whatever its last primitive did, such as the names of new loops.
        if result is not None and not fresh.trace:
            raise InputError(f"the function applied no primitive, and {result!r} is no schedule")
        return fresh
    if schedule.workload != workload:
        raise InputError(
            f"the function returned a schedule of another workload, {schedule.workload}; "
            f"this shape's is {workload}"
        )
    return schedule
