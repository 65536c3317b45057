"""The names of stages, loops and decisions, and the JSON in which compiled code reports to Python.

A name is joined from its pieces at almost no cost, and compared by a hash of its text.
"""

from __future__ import annotations

from metaschedule.common.native.marks import Bytes, cast, compiled, compiled_class, constant, empty
from metaschedule.common.native.memory import WORD, allocate
from metaschedule.common.native.numbers import HASH_MASK

_BASE = 0x1000_0000_01B3_2D
_SPACE, _QUOTE, _BACKSLASH, _COMMA, _ZERO = b' "\\,0'


@compiled_class
class Name:
    key: int
    power: int  # of the hash's base, to its length
    text: list[int]  # in UTF-8; empty if it is joined from two names
    left: Name | None = None
    right: Name | None = None


@compiled
def _spelled(text: list[int]) -> Name:
    key, power = 0, 1
    for byte in text:
        key, power = (key * _BASE + byte + 1) & HASH_MASK, power * _BASE & HASH_MASK
    return Name(key, power, text)


@constant
def word(text: str) -> Name:
    return _spelled(list(text.encode(errors="surrogatepass")))


@compiled
def join(left: Name, right: Name) -> Name:
    key = (left.key * right.power + right.key) & HASH_MASK
    return Name(key, left.power * right.power & HASH_MASK, word("").text, left, right)


@compiled
def numeral(number: int) -> Name:
    """For a number that is not negative."""
    last = _spelled([_ZERO + number % 10])
    return join(numeral(number // 10), last) if number >= 10 else last


@compiled
def numbered(name: Name, number: int) -> Name:
    """`name_1`, and so on. The number 0 leaves it as it is, as `fresh_name` does at first."""
    return join(name, join(word("_"), numeral(number))) if number else name


@compiled
def checksum(name: Name, start: int) -> int:
    """As `zlib.crc32`."""
    if name.left and name.right:
        return checksum(name.right, checksum(name.left, start))
    value = start ^ 0xFFFFFFFF
    for byte in name.text:
        value ^= byte
        for _ in range(8):
            value = (value >> 1) ^ (0xEDB88320 * (value & 1))
    return value ^ 0xFFFFFFFF


@compiled_class
class Json:
    """Writes JSON. Each value is followed by a comma, which `close` takes back."""

    data: list[int]

    def put(self, name: Name, escapes: bool = False) -> None:
        if name.left and name.right:
            self.put(name.left, escapes)
            self.put(name.right, escapes)
        for byte in name.text:
            if escapes and (byte < _SPACE or byte in (_QUOTE, _BACKSLASH)):
                self.put(word("\\u00"))
                for digit in (byte // 16, byte % 16):
                    self.data.append(word("0123456789abcdef").text[digit])
            else:
                self.data.append(byte)

    def string(self, name: Name | None) -> None:
        if name:
            self.data.append(_QUOTE)
            self.put(name, True)
            self.data.append(_QUOTE)
        else:
            self.put(word("null"))
        self.data.append(_COMMA)

    def integer(self, number: int) -> None:
        self.put(join(word("-"), numeral(-number)) if number < 0 else numeral(number))
        self.data.append(_COMMA)

    def key(self, name: Name) -> None:
        self.string(name)
        self.data.pop()
        self.put(word(":"))

    def close(self, bracket: Name) -> None:
        if self.data[-1] == _COMMA:
            self.data.pop()
        self.put(bracket)
        self.data.append(_COMMA)

    def finished(self) -> Bytes:
        """The text, as a C string."""
        self.data[-1] = 0
        text = cast(Bytes, allocate(len(self.data) // WORD + 1))
        for n, byte in enumerate(self.data):
            text[n] = byte
        return text


@compiled
def precedes(one: Name, other: Name) -> bool:
    """As `<` of strings."""
    first, second = Json(empty(int)), Json(empty(int))
    first.put(one)
    second.put(other)
    for a, b in zip(first.data, second.data):  # noqa: B905
        if a != b:
            return a < b
    return len(first.data) < len(second.data)
