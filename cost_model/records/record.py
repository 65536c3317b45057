"""What a measurement yields, and what is kept of it."""

from __future__ import annotations

import json
import math
import re
import reprlib
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import FROZEN, Target
from metaschedule.common.documents import Size, integer, items, number, string
from metaschedule.common.errors import InputError
from metaschedule.workloads.compiling import Schedule

OK = "ok"
REJECTED, COMPILE_ERROR, WRONG, CRASH, TIMEOUT = FAILURES = (
    "rejected", "compile_error", "wrong_result", "crash", "timeout",
)  # fmt: skip
MAX_SECONDS = 1e15  # and the least time is its inverse
_ARCHS = ("x86_64", "aarch64", "nvptx64")
_TARGET_SIZE = Size(mebibytes=1, values=10_000)


class Measurable(Protocol):
    """A search space's candidate, as this layer sees it."""

    @property
    def schedule(self) -> Schedule: ...
    @property
    def target(self) -> Target: ...
    @property
    def decisions(self) -> dict[str, Any]: ...
    @property
    def rejection(self) -> str | None: ...


class Plain(NamedTuple):
    """A `Measurable` that comes from no search space."""

    schedule: Schedule
    target: Target
    decisions: dict[str, Any]
    rejection: str | None = None


class Measurement(NamedTuple):
    """`seconds` is the median time of a call, and infinite unless `status` is "ok".

    `disturbed` says that other work on the machine slowed the timing, even when it was taken again.
    The true time is then probably shorter, by an unknown amount.
    """

    status: str
    seconds: float = math.inf
    detail: str = ""  # the cause of a failure
    disturbed: bool = False

    @property
    def ok(self) -> bool:
        return self.status == OK


@dataclass(eq=False)
class Record:
    """One trial. It holds the resolved trace, so it rebuilds whatever becomes of the rules."""

    workload: Workload
    target: Target
    trace: str = field(repr=False)  # JSON
    status: str
    seconds: float
    detail: str = ""
    rules: str = ""
    decisions: dict[str, Any] = field(default_factory=dict, repr=False)
    retimed: float | None = None  # a finalist's second, longer timing; never a disturbed one
    id: int | None = None  # in a database
    disturbed: bool = False  # other work on the machine has made `seconds` too long

    @staticmethod
    def of(candidate: Measurable, measurement: Measurement, rules: str = "") -> Record:
        schedule = candidate.schedule
        record = Record(
            schedule.workload, candidate.target, schedule.trace.to_json(), measurement.status,
            measurement.seconds, measurement.detail, rules, dict(candidate.decisions),
            disturbed=measurement.disturbed,
        )  # fmt: skip
        record.__dict__["schedule"] = schedule.copy()
        return record

    @property
    def ok(self) -> bool:
        return self.status == OK

    @property
    def is_clean(self) -> bool:
        """Whether it has a time that a cost model may learn from."""
        return self.ok and not self.disturbed

    def correct(self, measurement: Measurement) -> bool:
        """Puts a better time in place of a disturbed one: a clean one, or else a shorter one.

        Returns whether the record has changed. A clean time is never replaced.
        """
        if not (self.disturbed and measurement.ok):
            return False
        if measurement.disturbed and measurement.seconds >= self.seconds:
            return False
        self.seconds, self.disturbed = measurement.seconds, measurement.disturbed
        return True

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.from_json(self.workload, self.trace)


def checked_seconds(what: str, value: object) -> float:
    return number(what, value, 1 / MAX_SECONDS, MAX_SECONDS)


def _decisions(data: object) -> dict[str, Any]:
    """A search hashes the answers, so a tuple that JSON has made a list becomes one again."""
    if not isinstance(data, dict | None):
        raise InputError(f"its decisions must be an object, got {reprlib.repr(data)}")
    answers = {name: tuple(e) if type(e) is list else e for name, e in (data or {}).items()}
    try:
        hash(tuple(answers.values()))
    except TypeError:
        raise InputError(f"its decisions must be numbers or words: {reprlib.repr(data)}") from None
    return answers


def stored_record(
    workload: Workload, target: Target, trace: Any, seconds: Any, status: Any = OK, rules: Any = "",
    decisions: Any = None, detail: Any = "", disturbed: Any = False, retimed: Any = None,
) -> Record:  # fmt: skip
    """From the fields that files keep. The trace is read only when its schedule is asked for."""
    if string("its status", status) != OK and seconds is not None:
        raise InputError(f'it has a time, but its status is {reprlib.repr(status)}, not "{OK}"')
    if disturbed is not False and (disturbed is not True or status != OK):
        raise InputError(f"its mark of a disturbed time cannot be {reprlib.repr(disturbed)}")
    return Record(
        workload, target, string("its trace", trace), status,
        checked_seconds("its time", seconds) if status == OK else math.inf,
        string("its detail", detail), string("its rules", rules), _decisions(decisions),
        None if retimed is None else number("its second time", retimed, 0, MAX_SECONDS),
        disturbed=disturbed,
    )  # fmt: skip


def stored_fields(record: Record) -> list[Any]:
    """What `stored_record` takes after the target. It is tried, so that a file can be read back."""
    seconds = record.seconds if record.ok else None
    kept = [record.trace, seconds, record.status, record.rules, record.decisions, record.detail]
    kept += [True] * (record.ok and record.disturbed)
    try:
        stored_record(record.workload, record.target, *kept)
    except InputError as error:
        raise InputError(f"cannot store a record of {record.workload}: {error}") from None
    return kept


def _target_field(key: str, value: Any) -> Any:
    what = f"`{key}`"
    match key:
        case "name" | "device":
            return string(what, value)
        case "arch" if value not in _ARCHS:
            raise InputError(f"{what} must be one of: {', '.join(_ARCHS)}")
        case "cpu" if not re.fullmatch(r"[\w.-]{1,64}", string(what, value), re.ASCII):
            raise InputError(f"{what} has {reprlib.repr(value)}, which is no name of LLVM's")
        case "arch" | "cpu":
            return value
        case "features":
            return tuple(string("each of `features`", each) for each in items(what, value, 1000))
        case "caches":
            return tuple(integer("a cache's size", n, 1, 2**40) for n in items(what, value, 3, 3))
        case "hertz" | "bytes_per_second":
            return number(what, value, 1e3, 1e18)
        case "vector_bytes" if integer(what, value, 8, 256).bit_count() > 1:
            raise InputError(f"{what} must be a power of two, got {value}")
    return integer(what, value, 1, 2**16)


def target_to_json(target: Target) -> str:
    text = json.dumps(target.to_data(), sort_keys=True)
    target_from_json(text)  # so that none is stored that cannot be read back
    return text


@lru_cache(maxsize=64)
def _target(text: str | bytes) -> Target:
    given = _TARGET_SIZE.parsed(text)
    if not isinstance(given, dict):
        raise InputError("it is no object")
    like = FROZEN["cuda:sm_80" if given.get("arch") == "nvptx64" else "x86-avx2"]
    optional = {each.name for each in fields(like) if each.default is not MISSING}
    if unknown := [key for key in given if key not in like.to_data()]:
        raise InputError(f"it has an unknown key, {reprlib.repr(unknown[0])}")
    if missing := [key for key in like.to_data() if key not in given and key not in optional]:
        raise InputError(f"`{missing[0]}` is missing")
    return like.from_data({key: _target_field(key, value) for key, value in given.items()})


def target_from_json(text: str | bytes) -> Target:
    try:
        return _target(text if isinstance(text, bytes) else string("it", text))
    except ValueError as error:
        raise InputError(f"not a target's description: {error}") from None
