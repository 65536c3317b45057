"""A user's intrinsic as a schedule and its trace hold it: a small workload, and code for it."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from metaschedule.codegen.language.definition import Definition, definitions_of
from metaschedule.codegen.language.expr import Reducer
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, ScheduleError

MAX_AXES, MAX_OPERATIONS = 6, 256

# The digests of the intrinsics that this program has constructed itself. Only these are compiled:
# a trace contains its intrinsics' code, and opening a file must never be enough to run code.
trusted: set[str] = set()


@dataclass(frozen=True)
class Intrinsic:
    workload: Workload
    code: str
    name: str
    requires: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        stages = self.workload.stages
        if len(stages) != 1:
            raise InputError(f"the intrinsic {self.name} must be one stage, and has {len(stages)}")
        definition, sizes = self.definition, dict[int, int]()
        for node in definition.nodes:
            sizes[id(node)] = 1 + sum(sizes[id(arg)] for arg in node.args)
        if len(definition.axis_names) > MAX_AXES or max(sizes.values()) > MAX_OPERATIONS:
            raise InputError(
                f"an intrinsic may have {MAX_AXES} axes and {MAX_OPERATIONS} operations, and "
                f"{self.name} has more"
            )
        gathers = any(None in read.indices for read in definition.reads)
        if gathers or isinstance(definition.reducer, Reducer) or definition.states:
            raise InputError(f"the intrinsic {self.name} may not gather, scan or use a reducer")
        if definition.dtype != definition.term.dtype:
            raise InputError(f"{self.name} accumulates in float32, so cast its operands to that")
        for tensor in self.workload.inputs:
            if self.workload.names[tensor] not in definition.sources:
                raise InputError(f"the intrinsic {self.name} does not read its input {tensor.name}")

    @cached_property
    def definition(self) -> Definition:
        return next(iter(definitions_of(self.workload).values()))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_data()).encode()).hexdigest()[:32]

    def to_data(self) -> dict[str, Any]:
        """Returns the intrinsic as a trace stores it."""
        return {
            "name": self.name,
            "workload": self.workload.to_json(),
            "code": self.code,
            "requires": list(self.requires),
        }

    def __repr__(self) -> str:
        return f"<intrinsic {self.name}>"


def as_intrinsic(given: Intrinsic | dict[str, Any]) -> Intrinsic:
    match given:
        case Intrinsic():
            return given
        case {"name": str(name), "workload": str(text), "code": str(code), "requires": list(needs)}:
            return Intrinsic(Workload.from_json(text), code, name, tuple(map(str, needs)))
    raise ScheduleError("expected a TensorIntrinsic, or what a trace holds of one")
