"""Reads JSON from outside the program: limits its size, and checks it against a declared format.

A format is a `Document`, whose typed fields msgspec checks. The text itself is parsed by `json`,
because stored files may hold NaN or Infinity, which msgspec refuses, and because msgspec would
silently keep the last of two equal keys.
"""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import msgspec
from msgspec import Meta

from metaschedule.common.errors import InputError
from metaschedule.common.formatting import visible

T = TypeVar("T")
# JSON can spell half of a character, a lone surrogate, which can be neither printed nor stored.
_NO_SURROGATE = re.compile(r"\A[^\ud800-\udfff]*\Z")
Text = Annotated[str, Meta(pattern=_NO_SURROGATE.pattern)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

# Matches all up to the next comma or opening bracket that is outside a string.
_UP_TO_A_VALUE = r'(?>[^",\[{]*+(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"[^",\[{]*+)*+[,\[{])'
_TYPE_NAMES = {
    "int": "an integer", "float": "a number", "bool": "a boolean", "str": "text",
    "bytes": "base64 text", "array": "a list", "object": "an object",
}  # fmt: skip
_PHRASES = {  # msgspec's wording, and ours
    "Object contains unknown field": "has the unknown key",
    "Object missing required field": "lacks the key",
    "Invalid enum value": "cannot be",
    "Invalid base64 encoded string": "must be base64 text",
    "Number out of range": "is too large",
    f"matching regex {_NO_SURROGATE.pattern!r}": "with no lone surrogate",
}


class Document(msgspec.Struct, forbid_unknown_fields=True):
    """A stored JSON object that has the declared keys and no others."""


class Row(msgspec.Struct, array_like=True, forbid_unknown_fields=True, frozen=True):
    """A stored JSON list that has the declared fields, in order."""


def _builtin(value: object) -> object:
    """msgspec refuses subclasses of the built-in types, such as `numpy.float64`."""
    for kind in (float, int, str):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def plain(value: object) -> Any:
    """Converts structs and dataclasses, at any depth, to the built-in types that `json` writes."""
    return msgspec.to_builtins(value, enc_hook=_builtin)


def dumps(value: object) -> str:
    """Compact JSON. Keys are digests of this text, so its spelling must never change."""
    return json.dumps(value, separators=(",", ":"), default=plain)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = dict(pairs)
    if len(found) < len(pairs):
        twice = next(key for key, _ in pairs if found.pop(key, pairs) is pairs)
        raise InputError(f"it has the key {reprlib.repr(twice)} twice")
    return found


class Size(NamedTuple):
    """Limits on JSON text. Values are counted too, since 3 bytes may take 80 once parsed."""

    mebibytes: int
    values: int

    @property
    def nbytes(self) -> int:
        return self.mebibytes * 2**20

    def require_bytes(self, count: int) -> None:
        if count > self.nbytes:
            raise InputError(f"its JSON is too long; the limit is {self.mebibytes} MiB")

    def checked(self, text: str) -> str:
        """Returns `text` if it is within the limits. Writers check too, so files can be read."""
        self.require_bytes(len(text))
        if len(text) > self.values and re.match(f"{_UP_TO_A_VALUE}{{{self.values}}}+", text):
            raise InputError(f"its JSON has too many values; the limit is {self.values:,}")
        return text

    def parsed(self, text: object) -> Any:
        """Parses text, or bytes in any of JSON's encodings. Bad syntax raises `ValueError`."""
        if not isinstance(text, str | bytes | bytearray):
            raise InputError(f"expected JSON text, got {type(text).__name__}")
        self.require_bytes(len(text))
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        text = self.checked(text.removeprefix("\ufeff"))
        try:
            return json.loads(text, object_pairs_hook=_unique_keys)
        except RecursionError:
            raise InputError("its JSON is nested too deeply") from None


def _reworded(problem: str) -> str:
    """Turns one of msgspec's complaints into the predicate of a sentence."""
    if limit := re.fullmatch(r"Expected `\w+` of length <= (\d+)", problem):
        return f"is too long; the limit is {int(limit[1]):,}"
    if expected := re.fullmatch("Expected `(.+?)`(.*)", problem):
        types = expected[1].replace("int | float", "float").split(" | ")
        problem = f"must be {' or '.join(_TYPE_NAMES.get(t, t) for t in types)}{expected[2]}"
    for theirs, ours in _PHRASES.items():
        problem = problem.replace(theirs, ours)
    return visible(problem, 200)


def _refusal(message: str, declared: Any, what: str) -> str:
    """Rewrites msgspec's message so that it begins with the name of the field."""
    problem, found, place = message.partition(" - at `$")
    if not found:
        return f"{what} {_reworded(problem)}"
    place = place.removeprefix(".").removesuffix("`")
    if (column := re.match(r"\[(\d+)]", place)) and issubclass(declared, Row):
        place = declared.__struct_fields__[int(column[1])] + place[column.end() :]
    if get_origin(field := get_type_hints(declared).get(place)) is Literal:
        return f"`{place}` must be one of: {', '.join(map(str, get_args(field)))}"
    return f"`{visible(place, 200)}` {_reworded(problem)}"


@overload
def convert(data: object, declared: type[T], what: str = ...) -> T: ...
@overload
def convert(data: object, declared: Any, what: str = ...) -> Any: ...
def convert(data: object, declared: Any, what: str = "it") -> Any:
    """Checks parsed JSON against a declared format, and returns it in that format.

    The `InputError` names the field that is wrong, or `what` if the whole value is.
    """
    try:
        return msgspec.convert(data, declared)
    except msgspec.ValidationError as error:
        raise InputError(_refusal(str(error), declared, what)) from None
    except UnicodeEncodeError:
        raise InputError(f"{what} has a key or a keyword with a lone surrogate") from None
    except RecursionError:
        raise InputError(f"{what} is nested too deeply") from None


def require_known_format(data: object, newest: int) -> None:
    """Checks a document's `format`, before anything else: a newer one may have other keys."""
    if not isinstance(data, dict) or "format" not in data:
        raise InputError("it has no `format`")
    version = data["format"]
    if type(version) is int and version > newest:
        raise InputError(f"its format, {reprlib.repr(version)}, is from a newer release")
    if type(version) is not int or version < 1:
        raise _unlike("its format", f"an integer from 1 to {newest}", version)


@contextmanager
def prefixed(place: str, kind: Callable[[str], Exception] = InputError) -> Iterator[None]:
    """Raises any `ValueError` of the block again as a `kind`, with `place` before its message."""
    try:
        yield
    except ValueError as error:
        raise kind(f"{place} {error}") from None


def _unlike(what: str, wanted: str, value: object) -> InputError:
    return InputError(f"{what} must be {wanted}, got {reprlib.repr(value)}")


def string(what: str, value: object) -> str:
    """Returns `value` if it is `Text`. On long ASCII strings this is faster than the pattern."""
    if not isinstance(value, str) or not (value.isascii() or _NO_SURROGATE.match(value)):
        raise _unlike(what, "text", value)
    return value


def word(value: object) -> Any:
    """Normalises a keyword, in which letter case and spaces do not matter. Other types pass."""
    return "".join(value.split()).lower() if isinstance(value, str) else value


def entry(what: str, among: Sequence[T], position: object) -> T:
    """Returns `among[position]`, but refuses a negative position and a boolean."""
    if type(position) is not int or not 0 <= position < len(among):
        raise _unlike(what, f"one of {len(among):,} positions, from 0", position)
    return among[position]
