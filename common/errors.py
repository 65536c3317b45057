"""The errors that bad input raises. Anything else that escapes is a bug."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Integral


class Error(Exception):
    """The base of every error that names a cause the user can mend."""


class InputError(Error, ValueError):
    """A workload, an array, a name, a setting or a file that cannot be used."""


class LimitError(InputError):
    """A workload is well formed, but exceeds one of the language's limits on size."""


class ScheduleError(Error, ValueError):
    """An illegal schedule primitive. The schedule is left as it was.

    A search meets thousands of these and reads none, so `detail` runs only when the message is.
    """

    def __init__(self, reason: str, detail: Callable[[], str] | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}\n{self.detail()}" if self.detail else self.reason

    def __reduce__(self) -> tuple[type[ScheduleError], tuple[str]]:
        return ScheduleError, (str(self),)


def one_of(what: str, name: object, known: Iterable[str]) -> str:
    """The entry of `known` that `name` spells, whatever its letter case and spaces."""
    options = list(known)
    if isinstance(name, str):
        wanted = "".join(name.split()).lower()
        for option in options:
            if option.lower() == wanted:
                return option
    raise InputError(f"unknown {what} {name!r}; expected one of: {', '.join(options)}")


def whole_number(
    what: str, value: object, least: int = 1, error: Callable[[str], Error] = InputError
) -> int:
    """`value` as a Python int, if it is an integer of at least `least`."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise error(f"{what} must be an integer, got {value!r}")
        value = int(value)
    if value < least:
        bound = "positive" if least == 1 else f"at least {least}"
        raise error(f"{what} must be {bound}, got {value}")
    return value


def fresh_name(name: str, taken: Iterable[str]) -> str:
    """`name`, with a number after it if that is needed to keep it apart from `taken`."""
    used = set(taken)
    unique, count = name, 0
    while unique in used:
        count += 1
        unique = f"{name}_{count}"
    return unique
