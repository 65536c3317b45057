"""Formats names and figures for people, and keeps them printable in any locale's encoding."""

from __future__ import annotations

import codecs
import functools
import io
import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

# Control characters, line breaks, bidirectional overrides, surrogates and non-characters.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_UNITS = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
_IN_ASCII = {"µ": "u", "×": "x", "…": "..."}  # the symbols in the product's own output
_HANDLER = "metaschedule.respell"
T = TypeVar("T")


def visible(text: object, most: int = 2000) -> str:
    """Returns `text` on one line, cut to `most` characters, with unprintable ones escaped."""
    whole = str(text)
    shown = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], whole[:most])
    return shown + "…" * (len(whole) > most)


def figure(value: float) -> str:
    """Formats a number to three significant digits, but keeps every digit before the point."""
    rounded = float(f"{value:.3g}")
    if not 1e-4 <= rounded < 1e9:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(rounded)))}f}"


def in_units(seconds: float) -> tuple[float, str]:
    unit = next((name for name, size in _UNITS.items() if seconds >= 0.9995 * size), "ns")
    return seconds / _UNITS[unit], unit


def duration(seconds: float) -> str:
    value, unit = in_units(seconds)
    return f"{figure(value)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[object], most: int = 5) -> str:
    shown = [visible(name, 100) for name in names[:most]]
    return "; ".join(shown) + f"; and {len(names) - most:,} more" * (len(names) > most)


def printable(describe: Callable[[T], str]) -> Callable[[T], str]:
    """Decorates `__str__`, so that it uses ASCII for symbols that standard output cannot encode."""

    @functools.wraps(describe)
    def respelled(self: T) -> str:
        text, encoding = describe(self), getattr(sys.stdout, "encoding", None) or "utf-8"
        for symbol, plain in _IN_ASCII.items():
            text = text if symbol.encode(encoding, "ignore") else text.replace(symbol, plain)
        return text

    return respelled


def _respell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    missing = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(each, ascii(each)[1:-1]) for each in missing), error.end


def never_fail_to_encode(*streams: object) -> None:
    """Makes text streams write ASCII or an escape for each character that their encoding lacks."""
    codecs.register_error(_HANDLER, _respell)
    for stream in streams:
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError):  # a file that has become a pipe cannot tell its position
                stream.reconfigure(errors=_HANDLER)
