"""The errors that bad input raises, and helpers that check arguments.

Any other exception that escapes from the package is a bug.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np


class Error(Exception):
    """The base class of every error whose cause the user can correct."""


class InputError(Error, ValueError):
    """Raised for a workload, an array, a name, a setting or a file that cannot be used."""


class LimitError(InputError):
    """A workload is well formed, but exceeds one of the language's limits on size."""


class ScheduleError(Error, ValueError):
    """Raised for an illegal primitive, or a schedule that its target cannot compile.

    The schedule is left unchanged. A search discards thousands of these errors unread, so the long
    part of the message is only built when the error is printed.

    Args:
        reason: Why the schedule is illegal.
        detail: A function that returns the rest of the message, such as the marked loop nest.
    """

    def __init__(self, reason: str, detail: Callable[[], str] | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}\n{self.detail()}" if self.detail else self.reason

    def __reduce__(self) -> tuple[type[ScheduleError], tuple[str]]:
        return ScheduleError, (str(self),)


def one_of(what: str, name: object, known: Iterable[str], error: type[Error] = InputError) -> str:
    """Returns the entry of `known` that `name` spells, ignoring letter case and spaces."""
    options = list(known)
    if isinstance(name, str):
        wanted = "".join(name.split()).lower()
        for option in options:
            if option.lower() == wanted:
                return option
    raise error(f"unknown {what} {name!r}; expected one of: {', '.join(options)}")


def whole_number(
    what: str, value: object, least: int = 1, error: Callable[[str], Error] = InputError
) -> int:
    """Returns `value` as an int. Raises `error` unless it is an integer of at least `least`."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise error(f"{what} must be an integer, got {value!r}")
        value = int(value)
    if value < least:
        bound = "positive" if least == 1 else f"at least {least}"
        raise error(f"{what} must be {bound}, got {value}")
    return value


def true_or_false(what: str, value: object) -> bool:
    """Returns `value` as a bool. Raises `InputError` for anything else, such as `"False"`."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{what} must be True or False, got {value!r}")
    return bool(value)


def as_tuple(given: Any) -> tuple[Any, ...]:
    """Returns the items of a list or a tuple, and any other value as a tuple of one."""
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def fresh_name(name: str, taken: Iterable[str]) -> str:
    """Returns `name`, with a numeric suffix if it is already among `taken`."""
    used = set(taken)
    unique, count = name, 0
    while unique in used:
        count += 1
        unique = f"{name}_{count}"
    return unique
