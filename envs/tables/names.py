"""The shipped tables, and the names and paths by which tables are given."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

from metaschedule.common.documents import word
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


def task_named(given: object, names: Iterable[str]) -> str:
    """As `one_of`, for names that come from files' names, and so may have spaces."""
    known = {word(each): each for each in names}
    return known[one_of("task", given, known)]


def as_tables(given: Tables) -> list[Table]:
    """Resolves a table, a shipped one's name, one of `GROUPS`, a path, or a list of those.

    Results are kept by name, so a name that another table or a group has too gains the digest.
    """
    found = {table.digest: table for each in as_tuple(given) for table in _named(each)}
    if not found:
        raise InputError("there are no tasks")
    uses = Counter([*GROUPS, *(word(each.name) for each in found.values())])
    return [
        each.renamed(f"{each.name}-{digest}") if uses[word(each.name)] > 1 else each
        for digest, each in found.items()
    ]
