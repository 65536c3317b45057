"""Parses the calls that a language model types, such as `io, ii = s["C"].split("i", factor=8)`.

The notation looks like Python, but has only names, integers, flat lists and the lambda of a layout.
Nothing is evaluated, and the time taken is linear in the length of the text.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

from metaschedule.codegen.schedule.index_map import Index, IndexMap
from metaschedule.common.formatting import visible
from metaschedule.workloads.syntax import Malformed, string_of

MAX_CHARACTERS, MAX_CALLS, MAX_ITEMS, MAX_DEPTH = 50_000, 500, 64, 6
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2212\r", "''\"\"-\n", "\u200b\u2060\ufeff")
_EXPONENT = re.compile("(?<=[0-9])[⁰¹²³⁴-⁹]")  # NFKC would read 2⁴ as 24
_FENCED = re.compile(r"```(?:[\w+-]*+[ \t]*+\n)?(.*?)(?:```|\Z)", re.DOTALL)
# A backslash before an n or a quotation mark comes from a model that has escaped its JSON twice.
_SPACE = re.compile(r"(?:[\s`]|\\[n\n]|#(?:(?!\\n).)*+)*+")
_BETWEEN_CALLS = re.compile(r"[;,]|//.*|>>>|[-*\u2022] |[0-9]{1,3}[.)] |print\(\w+\)")
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|\\"[^"\\\n]*+\\\"""")
_NAME = re.compile(r"[^\W\d]\w*+")
_DOTTED = re.compile(rf"{_NAME.pattern}(?: *+\. *+\w++)*+")
_TARGETS = re.compile(r"[(\[]?(?:[ \t]*+\w++[ \t]*+,?)++[)\]]?[ \t]*+=")
_KEYWORD = re.compile(rf"{_NAME.pattern}(?=[ \t]*+[=:])")
_LAMBDA = re.compile(r"lambda\b", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(?:\.0*+)?(?![\w.])")
_CLOSERS = {"(": ")", "[": "]"}
T = TypeVar("T")


class Word(str):
    """A name that was written without quotation marks, and so may be a variable."""


Value: TypeAlias = "int | str | IndexMap | list[Value] | None"


class Call(NamedTuple):
    """One call of a primitive.

    Attributes:
        text: The statement that has it, as it was typed.
        receiver: What stands before the primitive: a stage, a name for the schedule, or `None`.
        primitive: Its name in lower case. It is empty in `c = s["C"]`, which only names a stage.
        targets: The variables that take its result.
    """

    text: str
    receiver: str | None
    primitive: str
    positional: list[Value]
    named: dict[str, Value]
    targets: list[str]


def integer_of(text: str) -> int | None:
    return int(text.partition(".")[0]) if _INTEGER.fullmatch(text) else None


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at, self.start = text, 0, 0

    def ahead(self) -> str:
        """Skips spaces and comments, and returns the next character."""
        if found := _SPACE.match(self.text, self.at):
            self.at = found.end()
        return self.text[self.at : self.at + 1]

    def take(self, wanted: re.Pattern[str] | str) -> str:
        """Returns the next piece of text if it is the one `wanted`, and else the empty string."""
        before = self.at
        self.ahead()
        if isinstance(wanted, str):
            taken = wanted if self.text.startswith(wanted, self.at) else ""
        else:
            taken = found[0] if (found := wanted.match(self.text, self.at)) else ""
        self.at = self.at + len(taken) if taken else before
        return taken

    def unexpected(self, wanted: str) -> Malformed:
        rest = self.text[self.at :].partition("\n")[0] if self.ahead() else ""
        found = f"`{visible(rest, 40)}`" if rest else "the end of the text"
        line = self.text[max(self.start, self.text.rfind("\n", 0, self.at) + 1) : self.at] + rest
        place = f" in `{visible(line, 120)}`" if line.strip() not in ("", rest) else ""
        return Malformed(f"expected {wanted}{place}, but found {found}")

    def expect(self, wanted: re.Pattern[str] | str, description: str = "") -> str:
        if taken := self.take(wanted):
            return taken
        raise self.unexpected(description or f"`{wanted}`")

    def items(self, read: Callable[[], T], closer: str) -> list[T]:
        """Reads items with commas between them, up to and including `closer`."""
        found = list[T]()
        while not self.take(closer):
            if len(found) == MAX_ITEMS:
                raise Malformed(f"a list has more than {MAX_ITEMS} items")
            found.append(read())
            if not self.take(",") and self.ahead() != closer:
                raise self.unexpected(f"a comma or `{closer}`")
        return found

    def name(self) -> str | None:
        if quoted := self.take(_STRING):
            return quoted[2:-2] if quoted[0] == "\\" else string_of(quoted)
        if self.take("'") or self.take('"'):
            raise self.unexpected("a name that ends with a quotation mark")
        return Word(word.replace(" ", "")) if (word := self.take(_DOTTED)) else None

    def scalar(self) -> Value:
        if digits := self.take(_INTEGER):
            return integer_of(digits)
        if (name := self.name()) is None:
            raise self.unexpected("a name or an integer")
        return None if isinstance(name, Word) and name.lower() in ("none", "null") else name

    def value(self) -> Value:
        if self.take(_LAMBDA):
            return self.index_map()
        if opener := self.take("(") or self.take("["):
            return self.items(self.scalar, _CLOSERS[opener])
        return self.scalar()

    def index_map(self) -> IndexMap:
        axes = self.items(lambda: self.expect(_NAME, "the name of an axis"), ":")
        if len(set(axes)) < len(axes):
            raise Malformed("a lambda has two arguments of the same name")
        opener = self.take("[") or self.expect("(", "a tuple of indices")
        return IndexMap(len(axes), tuple(self.items(lambda: self.index(axes), _CLOSERS[opener])))

    def index(self, axes: list[str], depth: int = 0) -> Index:
        """Reads `i`, `i // 8` or `i % 8`, which are all that the open space's layouts have."""
        if depth < MAX_DEPTH and self.take("("):
            whole = self.index(axes, depth + 1)
            self.expect(")")
        elif (name := self.expect(_NAME, "an index such as i, i // 8 or i % 8")) in axes:
            whole = "axis", axes.index(name)
        else:
            raise Malformed(f"{visible(name, 40)} is not an argument of the lambda")
        if symbol := self.take("//") or self.take("%"):
            if (size := integer_of(self.expect(_INTEGER, "the size of a block")) or 0) < 1:
                raise Malformed(f"the size of a block must be positive, got {size}")
            return "mod" if symbol == "%" else "floordiv", whole, size
        return whole

    def arguments(self) -> tuple[list[Value], dict[str, Value]]:
        positional, named = list[Value](), dict[str, Value]()

        def argument() -> None:
            if not (keyword := self.take(_KEYWORD).lower()):
                if named:
                    raise self.unexpected("the name of an argument, as the one before has a name")
                return positional.append(self.value())
            if keyword in named:
                raise Malformed(f"the argument {visible(keyword, 40)} is given twice")
            self.take("=") or self.take(":")
            named[keyword] = self.value()

        self.expect("(")
        self.items(argument, ")")
        return positional, named

    def head(self) -> tuple[str | None, str]:
        """Reads a statement's receiver, and its first primitive if that is part of one word."""
        if (name := self.name()) is None:
            raise self.unexpected('a call such as C.split("i", 8)')
        if not isinstance(name, Word):
            return name, ""
        if self.take("["):
            if (stage := self.name()) is None:
                raise self.unexpected("the name of a stage")
            self.expect("]")
            return stage, ""
        if not self.text[self.at : self.at + 80].lstrip(" \t").startswith("("):
            return name, ""
        receiver, _, primitive = name.rpartition(".")
        return Word(receiver) if receiver else None, primitive

    def statement(self) -> Iterator[Call]:
        """Each call of a chain, as in `C.split(...).vectorize(...)`, has the same receiver."""
        targets = re.findall(r"\w+", self.take(_TARGETS))
        if len(targets) > MAX_ITEMS:
            raise Malformed(f"a statement has more than {MAX_ITEMS} variables")
        receiver, primitive = self.head()
        if not primitive and self.take("."):
            primitive = self.expect(_NAME, "a primitive")
        if not primitive and not targets:
            self.at = self.start
            raise self.unexpected('a call such as C.split("i", 8)')
        while True:
            positional, named = self.arguments() if primitive else ([], {})
            text, goes_on = self.text[self.start : self.at], self.take(".")
            own = [] if goes_on else targets
            yield Call(text, receiver, primitive.lower(), positional, named, own)
            if not goes_on:
                return
            primitive = self.expect(_NAME, "a primitive")

    def calls(self) -> Iterator[Call]:
        while self.ahead():
            self.start = self.at
            if not self.take(_BETWEEN_CALLS):
                yield from self.statement()


def parse_calls(text: object) -> list[Call]:
    """Returns the calls in a text. If it has code fences, what is outside them is ignored.

    Raises:
        Malformed: It is not a string, is too long, has no call, or does not follow the notation.
    """
    if not isinstance(text, str):
        raise Malformed(f"the calls must be one string, not {visible(type(text).__name__, 40)}")
    if len(text) > MAX_CHARACTERS:
        raise Malformed(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    plain = unicodedata.normalize("NFKC", _EXPONENT.sub(r"^\g<0>", text)).translate(_PLAIN)
    calls = list[Call]()
    for call in _Reader("\n".join(_FENCED.findall(plain)).strip() or plain).calls():
        if len(calls) == MAX_CALLS:
            raise Malformed(f"the text has more than {MAX_CALLS} calls")
        calls.append(call)
    if not calls:
        raise Malformed("the text has no call")
    return calls
