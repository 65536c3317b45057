"""The operators by name, and the checks that their arguments share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, whole_number

F = TypeVar("F", bound=Callable[..., Workload])
Ints = int | Sequence[int]

OPERATORS: dict[str, Callable[..., Workload]] = {}


def operator(function: F) -> F:
    """Registers a workload's constructor, so that workload strings can call it. Use as a decorator.

    Args:
        function: A function that returns a `Workload`. Its name becomes the operator's name.

    Returns:
        `function`, unchanged.
    """
    OPERATORS[function.__name__.lower()] = function
    return function


def require_positive(**extents: int) -> None:
    for name, extent in extents.items():
        whole_number(name, extent)


def checked_flag(name: str, value: object) -> bool:
    if isinstance(value, float) or value not in (True, False):
        raise InputError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def each_dimension(name: str, given: Ints, count: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `count` dimensions, from one for all or from a list."""
    values = given if isinstance(given, tuple | list) else [given] * count
    if len(values) != count:
        raise InputError(f"{name} takes one integer or {count} of them, got {given!r}")
    return tuple(whole_number(name, value, least) for value in values)
