"""The stored forms of a trial and of a target, which archives and databases share."""

from __future__ import annotations

import json
import math
import reprlib
from functools import lru_cache
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType, structs

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget, CudaTarget, Target
from metaschedule.common.documents import (
    Document,
    Row,
    Size,
    Text,
    convert,
    plain,
    prefixed,
    string,
)
from metaschedule.common.errors import InputError
from metaschedule.cost_model.records.record import MAX_SECONDS, OK, PREDICTED, Record

_TARGET_SIZE = Size(mebibytes=1, values=10_000)
_Answer = bool | int | float | str | None
_Small = Annotated[int, Meta(ge=1, le=2**16)]
_CacheBytes = Annotated[int, Meta(ge=1, le=2**40)]
# With `int` among a number's types, an integer stays one, and is written back as it was read.
_Figure = Annotated[float, Meta(ge=1e-6, le=1e9)]
_Rate = Annotated[int, Meta(ge=10**3, le=10**18)] | Annotated[float, Meta(ge=1e3, le=1e18)]
Seconds = (
    Annotated[int, Meta(ge=1, le=int(MAX_SECONDS))]
    | Annotated[float, Meta(ge=1 / MAX_SECONDS, le=MAX_SECONDS)]
)
SecondsOrZero = (
    Annotated[int, Meta(ge=0, le=int(MAX_SECONDS))] | Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
)


class _Trial(Row, frozen=True):
    """The fields of a `Record` after its workload and target. Only a database keeps `retimed`."""

    trace: str  # it is parsed only when its schedule is asked for
    seconds: Seconds | None
    status: Text = OK
    rules: Text = ""
    # A search hashes the answers, so a list among them is read as a tuple.
    decisions: dict[str, _Answer | tuple[_Answer, ...]] | None = None
    detail: Text = ""
    disturbed: bool = False
    retimed: SecondsOrZero | None = None


def record_from_row(workload: Workload, target: Target, row: list[Any]) -> Record:
    """Makes a record from a trial's stored fields. Raises `InputError` if one is wrong."""
    trial = convert(row, _Trial)
    if trial.status == OK and trial.seconds is None:
        raise InputError(f'`seconds` must be a number, since its status is "{OK}"')
    if trial.status != OK and (trial.seconds is not None or trial.disturbed):
        what = "a time" if trial.seconds else "the mark of a disturbed time"
        raise InputError(
            f'it has {what}, but its status is {reprlib.repr(trial.status)}, not "{OK}"'
        )
    return Record(
        workload, target, string("`trace`", trial.trace), trial.status, trial.seconds or math.inf,
        trial.detail, trial.rules, trial.decisions or {}, trial.retimed, disturbed=trial.disturbed,
    )  # fmt: skip


def record_to_row(record: Record) -> list[Any]:
    """The fields that `record_from_row` takes. Raises `InputError` if it would refuse them."""
    try:
        if record.detail == PREDICTED:
            raise InputError(f"its time was {PREDICTED}")
        seconds = plain(record.seconds) if record.ok else None
        decisions = json.loads(json.dumps(record.decisions))
        row = [record.trace, seconds, record.status, record.rules, decisions, record.detail]
        if record.ok and record.disturbed:
            row.append(True)
        record_from_row(record.workload, record.target, row)
    except (InputError, TypeError) as error:
        raise InputError(f"cannot store a record of {record.workload}: {error}") from None
    return row


class _Rates(Document):
    hertz: _Rate
    multiply_adds: _Figure
    l2_bytes: _Figure
    l3_bytes: _Figure
    memory_bytes: _Figure
    launch_cycles: _Figure


class _Target(Document):
    """The keys of `Target.to_data`. One that is left out takes the target's default."""

    name: Text
    arch: Literal["x86_64", "aarch64", "nvptx64"]
    cpu: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,64}\Z")]
    features: Annotated[tuple[Text, ...], Meta(max_length=1000)]
    vector_bytes: Literal[8, 16, 32, 64, 128, 256]
    registers: _Small
    cores: _Small
    caches: tuple[_CacheBytes, _CacheBytes, _CacheBytes]
    hertz: _Rate | UnsetType = UNSET
    vector_pipes: _Small | UnsetType = UNSET


class _CpuTarget(_Target):
    rates: _Rates | UnsetType = UNSET


class _CudaTarget(_Target):
    device: Text | UnsetType = UNSET
    capability: _Small | UnsetType = UNSET
    multiply_adds: _Small | UnsetType = UNSET
    tensor_multiply_adds: _Small | UnsetType = UNSET
    bytes_per_second: _Rate | UnsetType = UNSET
    resident_threads: _Small | UnsetType = UNSET


def target_to_json(target: Target) -> str:
    """Describes a target. Raises `InputError` if the description could not be read back."""
    text = json.dumps(target.to_data(), sort_keys=True)
    target_from_json(text)
    return text


@lru_cache(maxsize=64)
def _target(text: str | bytes) -> Target:
    given = _TARGET_SIZE.parsed(text)
    is_cuda = isinstance(given, dict) and given.get("arch") == "nvptx64"
    stored = convert(given, _CudaTarget if is_cuda else _CpuTarget)
    values = {key: getattr(stored, key) for key in given}
    if "rates" in values:
        values["rates"] = structs.asdict(values["rates"])
    return (CudaTarget if is_cuda else CpuTarget).from_data(values)


def target_from_json(text: str | bytes) -> Target:
    """Reads what `target_to_json` wrote. Raises `InputError` if it is malformed."""
    with prefixed("not a target's description:"):
        return _target(text if isinstance(text, bytes) else string("it", text))
