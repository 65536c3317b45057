"""`scan`: a recurrence over a tensor's first axis, and the checks on the stages inside it.

A scan is a stage that copies `init` in its first steps, and `update` in the later ones. Its
*states* are the placeholders that stand for its own earlier steps. Its *cell* is the set of stages
that depend on those states, and so must be computed one step at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, overload

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.expr import Axis, if_then_else, joined, walk
from metaschedule.codegen.language.normal import Forms
from metaschedule.codegen.language.tensor import (
    MAX_FIELDS,
    Recurrence,
    Tensor,
    checked_name,
    point_of,
    stage,
    stage_of_each,
)
from metaschedule.common.errors import InputError, as_tuple


class Cell(NamedTuple):
    scan: Tensor
    recurrence: Recurrence
    stages: list[Tensor]  # each after those that it reads

    @property
    def start(self) -> int:
        return self.recurrence.start


def _listed(what: str, given: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    tensors = as_tuple(given)
    if not all(isinstance(each, Tensor) for each in tensors) or not 1 <= len(tensors) <= MAX_FIELDS:
        raise InputError(f"a scan's {what} must be a tensor, or a list of up to {MAX_FIELDS}")
    return tensors


def scan_stage(recurrence: Recurrence, name: str) -> Tensor:
    """Returns the one stage that holds all the states. With several, it has a record type."""
    inits, updates, states = recurrence
    if not len(inits) == len(updates) == len(set(states)) == len(states) > 0:
        raise InputError(f"{name} needs one init and one update for each of its distinct states")
    shape = states[0].shape
    for init, update, state in zip(*recurrence, strict=True):
        if state.body is not None or update.body is None:
            raise InputError(f"the state of {name} must be a placeholder, and its update a compute")
        if state.constant:
            raise InputError(f"{state.name} is the state of {name}, so it cannot be constant")
        if not shape or state.shape != shape:
            raise InputError(
                f"the states of {name} need one shape, whose first axis is time; "
                f"{state.name} has {state.shape}"
            )
        first = (*inits[0].shape[:1], *shape[1:]) if inits[0].shape else (1, *shape[1:])
        for tensor, wanted in ((init, first), (update, shape)):
            if (tensor.shape, tensor.dtype) != (wanted, state.dtype):
                raise InputError(
                    f"{tensor.name} must be {state.dtype} of shape {wanted}, to suit the state "
                    f"{state.name}; it is {tensor.dtype} of shape {tensor.shape}"
                )
    if recurrence.start > shape[0]:
        raise InputError(f"{inits[0].name} has more steps than the state, which has {shape[0]}")
    axes = tuple(Axis(axis.name, axis.extent) for axis in updates[0].axes)
    point = point_of(axes)
    values = [
        if_then_else(point[0] >= recurrence.start, update[point], init[point])
        for init, update in zip(inits, updates, strict=True)
    ]
    return replace(stage(checked_name(name), axes, joined(values)), recurrence=recurrence)


@overload
def scan(init: Tensor, update: Tensor, state: Tensor, name: str = ...) -> Tensor: ...
@overload
def scan(
    init: Sequence[Tensor], update: Sequence[Tensor], state: Sequence[Tensor], name: str = ...
) -> tuple[Tensor, ...]: ...
def scan(
    init: Tensor | Sequence[Tensor],
    update: Tensor | Sequence[Tensor],
    state: Tensor | Sequence[Tensor],
    name: str = "scan",
) -> Tensor | tuple[Tensor, ...]:
    """Defines a recurrence over the first axis, such as a cumulative sum or an RNN.

        U[t, i] = state[t - 1, i] + X[t, i]    →    for t:
                                                      for i: U[t, i] = scan[t - 1, i] + X[t, i]
                                                      for i: scan[t, i] = U[t, i], or init[t, i]

    Args:
        init: The values of the first steps. Its first extent says how many steps those are.
        update: The values of the later steps, computed from earlier steps of `state`.
        state: A placeholder that stands for the result. Pass lists as all three arguments for
            several states that advance together.
        name: The name of the scan's stage.

    Returns:
        A tensor like `state`, or for lists a tuple of tensors named `<name>.v0`, `<name>.v1`...

    Raises:
        InputError: If the shapes or dtypes of the three disagree, or `state` is not a placeholder.
    """
    given = _listed("init", init), _listed("update", update), _listed("state", state)
    whole = scan_stage(Recurrence(*given), name)
    if isinstance(state, Tensor):
        return whole
    return stage_of_each(name, whole.axes, whole[point_of(whole.axes)])


def states_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [state for each in tensors if each.recurrence for state in each.recurrence.states]


def cells(stages: Sequence[Tensor]) -> list[Cell]:
    found = [Cell(each, each.recurrence, []) for each in stages if each.recurrence]
    owners = {state: cell for cell in found for state in cell.recurrence.states}
    if len(owners) < len(states_of(stages)):
        raise InputError("two scans share a state; give each a placeholder of its own")
    for tensor in stages if found else ():
        inside = {owners[each].scan: owners[each] for each in tensor.sources if each in owners}
        if tensor.recurrence:
            inside.pop(tensor, None)
        if len(inside) > (0 if tensor.recurrence else 1):
            raise InputError(
                f"{tensor.name} would be a part of two scans, and scans do not nest; read the "
                f"result of {next(iter(inside)).name}, and not its state"
            )
        for cell in inside.values():
            owners[tensor] = cell
            cell.stages.append(tensor)
    return found


def _reads(tensor: Tensor) -> Iterator[tuple[Tensor, list[Affine | None], list[Affine]]]:
    """Yields each load's tensor, its indices (None where not affine) and the reader's axes."""
    assert tensor.body is not None
    forms = Forms(tensor)
    own = [affine.of(forms.axes[axis]) for axis in tensor.axes]
    for node in walk(tensor.body):
        if node.op == "load":
            yield node.value, list(map(forms.of, node.args)), own


def _check_times(cell: Cell) -> None:
    scan, states, steps = cell.scan, cell.recurrence.states, cell.scan.shape[0]
    inside = set(cell.stages)
    for tensor in cell.stages:
        if tensor.shape[:1] != (steps,):
            raise InputError(
                f"{tensor.name} depends on the state of {scan.name}, so its first axis must be "
                f"time, of {steps} steps; its shape is {tensor.shape}"
            )
        for source, indices, (now, *_) in _reads(tensor):
            if source in inside and indices[0] != now:
                raise InputError(
                    f"{tensor.name} must read {source.name} at its own step, {now}; only the state "
                    f"of {scan.name} holds other steps"
                )
            if source in states and cell.start < steps:
                later = {now.vars[0]: affine.of(Var("t", steps - cell.start)) + cell.start}
                if indices[0] is None or (now - indices[0]).substitute(later).lo < 1:
                    raise InputError(
                        f"{tensor.name} must read the state {source.name} at an earlier step than "
                        f"its own, as in {source.name}[{now} - 1]"
                    )


def checked_cells(
    inputs: Sequence[Tensor], stages: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Cell]:
    found, outside = cells(stages), {*inputs, *outputs}
    for cell in found:
        inits, _, states = cell.recurrence
        for tensor in (*states, *cell.stages):
            if tensor in outside or tensor in inits:
                raise InputError(
                    f"{tensor.name} exists only within the steps of {cell.scan.name}, so it cannot "
                    "be an input, an output or an init; use the result of the scan"
                )
        _check_times(cell)
    return found


def independent_axes(cell: Cell) -> list[int]:
    """Returns the dimensions, such as a batch, whose indices never read each other's state."""

    def is_independent(dim: int) -> bool:
        carriers = {cell.scan: {dim}}  # each stage's dimensions that stand for `dim`
        for tensor in (cell.scan, *reversed(cell.stages)):
            for source, indices, own in _reads(tensor):
                same = [own[n] for n in carriers[tensor]]
                dims = {n for n, index in enumerate(indices) if index in same}
                if source in cell.stages:
                    carriers[source] = carriers.get(source, dims) & dims
                elif source in cell.recurrence.states and dim not in dims:
                    return False
        return True

    shape = cell.scan.shape
    return [dim for dim in range(1, len(shape)) if shape[dim] == 1 or is_independent(dim)]
