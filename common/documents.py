"""JSON from outside the program: limits on its size, and checks of the values in it."""

from __future__ import annotations

import json
import re
import reprlib
from typing import Any, NamedTuple

from metaschedule.common.errors import InputError

# All up to the next comma or opening bracket that is in no string.
_UP_TO_A_VALUE = r'(?>[^",\[{]*+(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"[^",\[{]*+)*+[,\[{])'


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = dict(pairs)
    if len(found) < len(pairs):
        twice = next(key for key, _ in pairs if found.pop(key, pairs) is pairs)
        raise InputError(f"it has the key {reprlib.repr(twice)} twice")
    return found


class Size(NamedTuple):
    """Parsed, a value of 3 bytes may take 80, so both are limited."""

    mebibytes: int
    values: int

    @property
    def nbytes(self) -> int:
        return self.mebibytes * 2**20

    def require_bytes(self, count: int) -> None:
        if count > self.nbytes:
            raise InputError(f"its JSON is too long; the limit is {self.mebibytes} MiB")

    def checked(self, text: str) -> str:
        """Writers ask too, so that all that is written can be read."""
        self.require_bytes(len(text))
        if len(text) > self.values and re.match(f"{_UP_TO_A_VALUE}{{{self.values}}}+", text):
            raise InputError(f"its JSON has too many values; the limit is {self.values:,}")
        return text

    def parsed(self, text: object) -> Any:
        """Bytes may be in any encoding that JSON has. Bad syntax raises `ValueError`."""
        if not isinstance(text, str | bytes | bytearray):
            raise InputError(f"expected JSON text, got {type(text).__name__}")
        self.require_bytes(len(text))
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        try:
            return json.loads(self.checked(text.removeprefix("\ufeff")), object_pairs_hook=_object)
        except RecursionError:
            raise InputError("its JSON is nested too deeply") from None


def _unlike(what: str, wanted: str, value: object) -> InputError:
    return InputError(f"{what} must be {wanted}, got {reprlib.repr(value)}")


def integer(what: str, value: object, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        wanted = f"an integer from {least:,} to {most:,}" if least < most else f"the integer {most}"
        raise _unlike(what, wanted, value)
    return value


def number(what: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise _unlike(what, f"a number from {least:g} to {most:g}", value)
    return value


def string(what: str, value: object) -> str:
    """JSON can spell half of a character, which cannot be printed or stored."""
    if not isinstance(value, str) or not (
        value.isascii() or not re.search("[\ud800-\udfff]", value)
    ):
        raise _unlike(what, "text", value)
    return value


def word(value: object) -> Any:
    """Letter case and spaces do not matter in a keyword."""
    return "".join(value.split()).lower() if isinstance(value, str) else value


def items(what: str, value: object, most: int, least: int = 0) -> list[Any]:
    if not isinstance(value, list):
        raise _unlike(what, "a list", value)
    if len(value) > most > least:
        raise InputError(f"{what} has {len(value):,} entries; the limit is {most:,}")
    if not least <= len(value) <= most:
        raise _unlike(what, f"a list of {'at least ' * (least < most)}{least}", value)
    return value


def entry(what: str, among: Any, position: object) -> Any:
    """Python would take a negative position, or a boolean."""
    if type(position) is not int or not 0 <= position < len(among):
        raise _unlike(what, f"one of {len(among):,} positions, from 0", position)
    return among[position]


def members(what: str, value: object, *keys: str) -> list[Any]:
    """The values of an object that has these keys and no others."""
    if not isinstance(value, dict) or value.keys() != set(keys):
        wanted = " and ".join(f"`{key}`" for key in keys)
        raise _unlike(what, f"an object with just {wanted}", value)
    return [value[key] for key in keys]


def require_known(what: str, version: object, newest: int) -> None:
    if type(version) is int and version > newest:
        raise InputError(f"{what}, {reprlib.repr(version)}, is from a newer release")
    integer(what, version, 1, newest)
