"""Keeps text printable where the locale's encoding, such as Latin-2, lacks some characters."""

from __future__ import annotations

import codecs
import functools
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
_IN_ASCII = {"µ": "u", "×": "x", "…": "..."}  # the symbols in the product's own output
_HANDLER = "metaschedule.respell"


def printable(describe: Callable[[T], str]) -> Callable[[T], str]:
    """Makes a method's text use ASCII for any of our symbols that standard output cannot encode."""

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
    """Makes text streams write our symbols in ASCII, and other characters as Python's escapes,
    wherever their encoding lacks them."""
    codecs.register_error(_HANDLER, _respell)
    for stream in streams:
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError):  # a file that has become a pipe cannot tell its position
                stream.reconfigure(errors=_HANDLER)
