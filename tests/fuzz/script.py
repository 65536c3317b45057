"""A script that runs as it is written. What ran is what a failure prints."""

import re
import zlib
from functools import partial

import metaschedule as ms

from . import intrinsics
from .checks import attempt, check

PRINTING = 16  # while generating, the nest is printed around one primitive in so many
_PRIMITIVE = re.compile(r"s(?:\[.*?\])?\.(\w+)\(")


class Refused(Exception):
    """Ends a move, whose later primitives would need what this one makes."""


class Code(str):
    """An argument that is written as it stands."""

    __repr__ = str.__str__


class Script:
    """Gives `note` the lines that would repeat each step, before it takes that step."""

    def __init__(self, note, outcome, lines=(), names=None):
        self.note, self.outcome = note, outcome
        self.lines = list(lines)
        self.names = dict(names or {"ms": ms, "intrinsics": intrinsics})

    @property
    def schedule(self):
        return self.names["s"]

    def define(self, line):
        self.lines.append(line)
        self.note(self.lines)
        exec(line, self.names)

    def apply(self, line, printing):
        """A line that is refused is not kept."""
        self.note([*self.lines, f"attempt(s, lambda: {line})"])
        result = attempt(self.schedule, partial(eval, line, self.names), printing)
        refused = isinstance(result, ms.ScheduleError)
        (self.outcome.refused if refused else self.outcome.applied)[primitive_of(line)] += 1
        if refused:
            raise Refused
        self.lines.append(line)
        return result

    def about_to_check(self, target):
        """For whatever `check` would do too."""
        self.note([*self.lines, f"check(s, {target!r})"])

    def check(self, target, *limit):
        self.about_to_check(target)
        return check(self.schedule, target, *limit)

    def mark(self):
        return self.schedule.copy(), len(self.lines)

    def return_to(self, mark):
        self.names["s"] = mark[0].copy()
        del self.lines[mark[1] :]

    def replay(self, lines):
        for line in lines:
            if found := re.fullmatch(r"check\(s, '(.*)'\)", line):
                self.check(found[1])
            elif primitive_of(call := re.sub(r"^attempt\(s, lambda: (.*)\)$", r"\1", line)):
                try:
                    self.apply(call, printing=True)
                except Refused:
                    continue
            else:
                self.define(line)


def primitive_of(line):
    return (found := _PRIMITIVE.match(line)) and found[1]


class Writer:
    """Stands for a schedule, or one of its stages. A call on it becomes a line of the script.

    `spoil` may change the arguments of each call.
    """

    def __init__(self, script, spoil=None, name=None):
        self._script, self._spoil, self.name = script, spoil, name

    def __getitem__(self, name):
        return Writer(self._script, self._spoil, name)

    def __getattr__(self, member):
        schedule = self._script.schedule
        try:
            receiver = schedule if self.name is None else schedule[self.name]
        except ms.ScheduleError:  # the move has inlined it
            raise Refused from None
        value = getattr(receiver, member)
        return partial(self._call, member) if callable(value) else value

    def _call(self, primitive, *args, **keywords):
        values = [*args, *keywords.values()]
        labels = [""] * len(args) + [f"{key}=" for key in keywords]
        pairs = zip(labels, self._spoil(values) if self._spoil else values, strict=True)
        receiver = "s" if self.name is None else f"s[{self.name!r}]"
        line = f"{receiver}.{primitive}({', '.join(f'{key}{value!r}' for key, value in pairs)})"
        result = self._script.apply(line, zlib.crc32(line.encode()) % PRINTING == 0)
        if self._spoil:  # what comes back may not be what the move expects
            raise Refused
        return result
