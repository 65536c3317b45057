"""Measured schedules of the test split, to which no shipped model or policy was fitted."""

from __future__ import annotations

from pathlib import Path

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.target import Target
from metaschedule.common.errors import one_of
from metaschedule.cost_model.records.archive import load_records
from metaschedule.cost_model.records.record import Record

SPLITS = {"test": "test-v1", "test-v1": "test-v1"}
PROCESSORS = {"cpu": "zen5", "cuda": "h100"}  # on which each back end's records were timed


def path_of(split: str, backend: str) -> Path:
    version = SPLITS[one_of("held-out split", split, SPLITS)]
    return Path(__file__).with_name(f"{version}-{PROCESSORS[backend]}.json.xz")


def held_out_records(split: str = "test", target: Target | str = "cpu") -> list[Record]:
    """Returns the shipped records of the test split, under every rule set.

    Args:
        split: `"test"`, or `"test-v1"`, whose records will never change.
        target: Any CPU selects the records of an AMD Zen 5, and any GPU those of an H100.

    Raises:
        InputError: The split or the target is unknown.
    """
    return load_records(path_of(split, as_target(target).backend))
