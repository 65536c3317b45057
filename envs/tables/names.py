"""The shipped tables, and the names and paths by which tables are given."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

from metaschedule.common.errors import InputError, as_tuple, one_of
from metaschedule.common.files import PathLike
from metaschedule.envs.tables.table import Table

SHIPPED, SUFFIX = Path(__file__).with_name("v1"), ".json.xz"
GROUPS = ("all", "hard", "easy")
Tables: TypeAlias = Table | PathLike | Sequence[Table | PathLike]


def _names() -> list[str]:
    return sorted(each.name.removesuffix(SUFFIX) for each in SHIPPED.glob(f"*{SUFFIX}"))


@cache
def _shipped(name: str) -> Table:
    return Table.load(SHIPPED / f"{name}{SUFFIX}")


def table_tasks() -> list[Table]:
    """Returns the shipped tasks of `MetaScheduleTable-v0`, in the order of their names."""
    return [*map(_shipped, _names())]


def _named(given: object) -> list[Table]:
    if isinstance(given, Table):
        return [given]
    if isinstance(given, os.PathLike):
        return [Table.load(given)]
    if not isinstance(given, str):
        raise InputError(f"a task is a table, its name or its path; got {given!r:.80}")
    try:
        name = one_of("task", given, [*_names(), *GROUPS])
    except InputError as error:
        if {".", os.sep} & set(given) or os.path.isfile(given):
            return [Table.load(given.strip())]
        raise InputError(f"{error}; or the path of a table's file") from None
    if name in GROUPS:
        return [each for each in table_tasks() if name == "all" or each.hard == (name == "hard")]
    return [_shipped(name)]


def as_tables(given: Tables) -> list[Table]:
    """Resolves a table, a shipped one's name, one of `GROUPS`, a path, or a list of those."""
    found = {table.digest: table for each in as_tuple(given) for table in _named(each)}
    if not found:
        raise InputError("there are no tasks")
    return list(found.values())
