"""Parses a workload string, such as `conv2d(56x56, ci=64, co=1,024, kernel=3x3)`.

The notation is a Python call with literal arguments. It also allows sizes with an x, thousands
separators, leading zeros and typographic quotes. Ambiguous text is refused, and nothing is
evaluated.

Reading guide. `_TOKEN` splits the text, and `_Reader` parses it by recursive descent. A value whose
meaning depends on its parameter's type is marked as a `Size`, a `Grouped` or a `Dotted`, and
`arguments` settles it.
"""

from __future__ import annotations

import ast
import re
import warnings
from typing import Any, NamedTuple

from metaschedule.common.errors import InputError

MAX_DEPTH = 199  # of nested brackets
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_NUMBER = rf"[-+]? ?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?"
GROUPED = "[1-9][0-9]{0,2}(?:,[0-9]{3})+"  # an integer with commas between its thousands
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|""" + "|".join(
    f"[{marks}][^{marks}]*[{marks}]" for marks in ("\u2018\u2019\u201a", "\u201c\u201d\u201e", "`")
)
_TOKEN = re.compile(
    rf" ?(?:(?P<quoted>{_QUOTED})|(?P<size>{_DIGITS}(?: ?[xX×] ?{_DIGITS})+(?![\w.]))"
    rf"|(?P<number>{_NUMBER}(?![\w.]))|(?P<digits>[0-9][\w.]*)|(?P<word>\w+)|(?P<mark>.))"
)
# Full-width forms, dashes for a minus, and invisible characters, which come with pasted text.
_PLAIN = {n: n - 0xFEE0 for n in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2212\u2013\u2715\u2a2f", "--××", "\u200b\u200c\u200d\u2060\ufeff"
)
_WORDS = {"true": True, "false": False, "none": None}
_CLOSERS = {"(": ")", "[": "]"}


class Malformed(InputError):
    """The text does not follow the notation. The message is the cause alone."""


class Size(tuple[int, ...]):
    """Integers that were written as in `3x3`."""

    def __repr__(self) -> str:
        return "x".join(map(str, self))


class Grouped(int):
    """An integer that was written as in `64,128`, which might also have been meant as two."""


class Dotted(float):
    """A number that was written as in `2.000`, whose point might have been meant for thousands."""


class Call(NamedTuple):
    """An operator's name with the arguments. Names and unquoted words are in lower case."""

    name: str
    positional: list[Any]
    named: dict[str, Any]


class _Token(NamedTuple):
    kind: str
    text: str
    spaced: bool = False  # a space comes before it


_END = _Token("end", "")


def string_of(quoted: str) -> str:
    if quoted[0] not in "'\"" or "\\" not in quoted:
        return quoted[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(quoted))
    except (SyntaxError, ValueError):
        raise Malformed(f"the string {quoted!r} has a backslash that is no valid escape") from None


def unquoted(text: str) -> str:
    """Removes the quotation marks around the whole of `text`, if it has any."""
    return text[1:-1].strip() if re.fullmatch(_QUOTED, text) else text


def _number(text: str) -> int | float:
    text = text.replace(" ", "")
    if not re.search("[.eE]", text):
        return int(text)
    return Dotted(text) if re.fullmatch(r"[0-9]+\.000", text) else float(text)


class _Reader:
    def __init__(self, text: str) -> None:
        pieces = re.split(f"({_QUOTED})", text)  # every other one is a string, and stays as it is
        plain = "".join(e if n % 2 else e.translate(_PLAIN) for n, e in enumerate(pieces))
        self._tokens = [
            _Token(str(found.lastgroup), found[str(found.lastgroup)], found[0][0] == " ")
            for found in _TOKEN.finditer(" ".join(plain.split()))
        ][::-1]

    def peek(self, ahead: int = 0) -> _Token:
        return self._tokens[-1 - ahead] if ahead < len(self._tokens) else _END

    def take(self) -> _Token:
        return self._tokens.pop() if self._tokens else _END

    def unexpected(self, wanted: str) -> Malformed:
        kind, text, _ = self.peek()
        if kind == "end":
            return Malformed(f"{wanted} is missing at the end")
        if text == "-" and self.peek(1).text == ">":
            return Malformed("subscripts must be in quotes, as in einsum('ij->i', 8x8)")
        if text in "*/+-^%":
            return Malformed(f"arithmetic such as {text!r} is not worked out; write the result")
        if text in "'\"`\u2018\u2019\u201c\u201d":
            return Malformed(f"the quotation mark {text} has no partner")
        return Malformed(f"it has {text!r} where {wanted} should be")

    def _more_digits(self) -> str | None:
        """Returns the next three digits if they directly follow a comma, as in `1,024`."""
        comma, digits = self.peek(), self.peek(1)
        tight = comma.text == "," and not (comma.spaced or digits.spaced)
        return digits.text if tight and re.fullmatch("[0-9]{3}", digits.text) else None

    def _numeric(self, text: str, alone: bool) -> int | float:
        """Reads a number. Its commas separate thousands only if it is `alone`, not in a list."""
        while (digits := self._more_digits()) and re.fullmatch(GROUPED, f"{text},{digits}"):
            if not alone and digits[0] == "0":
                raise Malformed(
                    f"{text},{digits} could be one number or two; "
                    f"write {text}{digits} or {text}, {int(digits)}"
                )
            if not alone:
                break
            text += self.take().text + self.take().text
        if "," not in text:
            return _number(text)
        return (int if ",0" in text else Grouped)(text.replace(",", ""))

    def value(self, depth: int = 0, alone: bool = False) -> Any:
        kind, text, _ = self.peek()
        if kind == "digits":
            raise Malformed(
                f"{text} is not a decimal number such as 4096, nor a size such as 64x64"
            )
        if kind in ("end", "mark") and text not in _CLOSERS:
            raise self.unexpected("a value")
        self.take()
        match kind:
            case "number":
                return self._numeric(text, alone)
            case "size":
                return Size(map(int, re.split("[xX×]", text)))
            case "quoted":
                return string_of(text)
            case "word":
                return _WORDS.get(text.lower(), text.lower())
        if depth >= MAX_DEPTH:
            raise Malformed("its brackets are nested too deeply")
        items, commas = [], 0
        while not self._closes(text):
            items.append(self.value(depth + 1))
            commas += self._separator(text)
        return items[0] if text == "(" and len(items) == 1 and not commas else tuple(items)

    def _closes(self, opener: str) -> bool:
        if self.peek() is _END:
            raise Malformed(f"a closing {_CLOSERS[opener]!r} is missing")
        return self.peek().text == _CLOSERS[opener] and bool(self.take())

    def _at_name(self) -> bool:
        return self.peek().kind == "word" and self.peek(1).text in ("=", ":")

    def _separator(self, opener: str) -> bool:
        """Takes a comma, if one is there. It may be left out before a name or the end of a list."""
        if self.peek().text in (",", ";"):
            return bool(self.take())
        if self.peek().text in (_CLOSERS[opener], "") or self._at_name():
            return False
        raise self.unexpected(f"a comma or a closing {_CLOSERS[opener]!r}")

    def call(self) -> Call:
        if any(token.text == "#" for token in self._tokens):
            raise Malformed("it has a #, but a workload string takes no comments")
        if self.peek().kind != "word":
            raise Malformed("it must start with the name of an operator")
        call = Call(self.take().text.lower(), [], {})
        if self.peek() is _END:
            return call
        if self.peek().text != "(":
            raise self.unexpected("the '(' before the arguments")
        self.take()
        while not self._closes("("):
            if self._at_name():
                name, _ = self.take().text.lower(), self.take()
                if name in call.named:
                    raise Malformed(f"the argument {name} is given twice")
                call.named[name] = self.value(alone=True)
            elif call.named:
                last, value = [*call.named][-1], self.value()
                raise Malformed(
                    f"{value!r} has no name, but comes after the named argument {last}; name it, "
                    f"or put several values in parentheses, as in {last}=(1, 2)"
                )
            else:
                call.positional.append(self.value())
            self._separator("(")
        if self.peek() is not _END:
            raise Malformed(f"it goes on after its closing ')', with {self.peek().text!r}")
        return call


def parse_call(text: str) -> Call:
    """Parses a name, alone or with its arguments. Raises `Malformed` for any other text."""
    return _Reader(text).call()


def parse_value(text: str) -> Any:
    """Returns the one value that `text` spells, or else `text` itself."""
    reader = _Reader(text)
    try:
        value = reader.value(alone=True)
    except Malformed:
        return text
    return value if reader.peek() is _END else text
