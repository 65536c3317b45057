"""Copies Python's objects of compiled classes into memory that compiled code can read."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any

from metaschedule.common.native.memory import WORD

_FLOAT, _INT = struct.Struct("d"), struct.Struct("q")


@cache
def _layout(kind: type) -> tuple[Callable[[Any], Any], list[int]]:
    """What reads an object's fields, and the positions of those that are not integers."""
    get = attrgetter(*[field.name for field in fields(kind)])
    others = [n for n, field in enumerate(fields(kind)) if field.type not in ("int", "bool")]
    return get if len(fields(kind)) > 1 else lambda value: (get(value),), others


class Image:
    """An object, with all that it points to, at `address`. Compiled code must not change it.

    Other images may stand for objects in it. A float must be a `float`, and not an `int`.
    """

    __slots__ = ("_array", "_others", "_placed", "address", "pointers", "words")

    def __init__(self, root: Any, keeps_words: bool = False) -> None:
        self.words: list[int] = []
        self.pointers: list[int] = []  # the words that hold an offset into the image
        self._others: list[Image] = []
        self._placed: dict[int, int] = {}
        self._place(root)
        words = self._array = array("q", self.words)
        address = self.address = words.buffer_info()[0]
        for position in self.pointers:
            words[position] += address
        del self._placed
        if not keeps_words:
            del self.words, self.pointers

    def _place(self, value: Any) -> int:
        words, pointers = self.words, self.pointers
        self._placed[id(value)] = offset = len(words) * WORD
        others: Sequence[int]
        if type(value) is list:
            pointers.append(len(words) + 2)
            words += len(value), len(value), offset + 3 * WORD
            others = range(len(value)) if value and type(value[0]) is not int else ()
        else:
            read, others = _layout(value.__class__)
            value = read(value)
        start = len(words)
        words += value
        for position in others:
            kind = type(item := value[position])
            if kind is int or kind is bool:
                continue
            position += start
            if item is None:
                words[position] = 0
            elif kind is float:
                (words[position],) = _INT.unpack(_FLOAT.pack(item))
            elif kind is Image:
                words[position] = item.address
                self._others.append(item)
            else:
                words[position] = self._placed.get(id(item)) or self._place(item)
                pointers.append(position)
        return offset
