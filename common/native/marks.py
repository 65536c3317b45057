"""The marks that say what is compiled. Importing this does not import Numba."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from typing import Annotated, Any, TypeAlias, TypeVar, dataclass_transform

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Ints: TypeAlias = Annotated[Any, "int64"]
Floats: TypeAlias = Annotated[Any, "float64"]
Floats32: TypeAlias = Annotated[Any, "float32"]
Ints32: TypeAlias = Annotated[Any, "int32"]
Bytes: TypeAlias = Annotated[Any, "uint8"]

UNSET: Any = None  # the default of a field that is filled in before it is read

FUNCTIONS: list[Callable[..., Any]] = []
CLASSES: list[type] = []
CONSTANTS: list[Callable[..., Any]] = []


class Paused(Exception):
    """Leaves compiled code, as far as the nearest `completes`."""


def compiled(function: F) -> F:
    """Marks a function that compiled code may call."""
    FUNCTIONS.append(function)
    return function


@dataclass_transform(eq_default=False)
def compiled_class(kind: type[T]) -> type[T]:
    """Makes a dataclass that compiled code may use, with its methods and properties."""
    kind = dataclass(eq=False, slots=True)(kind)
    CLASSES.append(kind)
    for name, member in vars(kind).items():
        if not name.startswith("__") and callable(function := getattr(member, "fget", member)):
            compiled(function)
    return kind


def constant(function: F) -> F:
    """Marks a function of literals, which compiled code replaces by its result."""
    CONSTANTS.append(function)
    return function


def size_of(kind: type) -> int:
    """The bytes of an object of a compiled class."""
    return 8 * len(fields(kind))


def empty(kind: type[T]) -> list[T]:
    """A new list for values of this type."""
    return []


def blanks(kind: type[T], count: int) -> list[T | None]:
    """A list of `None`, for objects of this class."""
    return [None] * count


def floats(record: Any) -> list[float]:
    """The fields of an object that has only floats. The list must not be changed."""
    return list(astuple(record))


def completes(function: Callable[[T], None], argument: T) -> bool:
    """Calls `function(argument)`, and says whether it returned rather than raised `Paused`.

    Compiled code cannot tell exceptions apart, so there any other exception gives False too.
    """
    try:
        function(argument)
    except Paused:
        return False
    return True


def cast(kind: type[T], value: Any) -> T:
    """Takes an address as an object or a pointer, or the other way round. Python needs no cast."""
    result: T = value
    return result
