"""What a comparison on tables has of its own: its tasks, its settings and its cost models."""

from __future__ import annotations

from typing import Any, cast

from metaschedule.codegen.target import Target
from metaschedule.common.documents import word
from metaschedule.common.errors import InputError, as_tuple
from metaschedule.comparing.leaderboard import Settings
from metaschedule.comparing.predicting import Portable
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.envs.tables.names import as_tables
from metaschedule.envs.tables.space import TableSpace
from metaschedule.envs.tables.stand_ins import TableModel
from metaschedule.envs.tables.table import Table


def names_tables(given: object) -> bool:
    """Whether it is a table, `"table"`, or `"table:"` and what `task=` takes."""
    is_text = isinstance(given, str)
    return word(str(given).partition(":")[0]) == "table" if is_text else isinstance(given, Table)


def tables_in(workloads: Any) -> list[Table]:
    """The tables that `compare`'s `workloads` stands for. There are none if it has workloads."""
    given = as_tuple(workloads)
    if not any(map(names_tables, given)):
        return []
    if not all(map(names_tables, given)):
        raise InputError("tables and workloads cannot share a comparison")
    return as_tables([e.partition(":")[2] or "all" if isinstance(e, str) else e for e in given])


def require_unset(target: object, rules: object, reward: object) -> None:
    given = {"target": (target, "cpu"), "rules": (rules, "default"), "reward": (reward, "measure")}
    for name, (value, default) in given.items():
        if word(value) != default:
            raise InputError(f"a table has its own target, rules and times; leave out {name}")


def table_settings(hints: bool, noise: bool) -> Settings:
    own = "each table's own"
    return Settings(reward="table", target=own, machine=own, rules=own, hints=hints, noise=noise)


def held_model(source: ModelSource, target: Target) -> str | CostModel:
    """The name of a model whose predictions every table holds, or else a model of the user's."""
    name: str = word(source)
    return name if name in ("pretrained", "cold") else as_cost_model(source, target)


def model_for(space: TableSpace, held: str | CostModel) -> CostModel:
    model = cast(CostModel, TableModel(space, held)) if isinstance(held, str) else held
    return cast(CostModel, Portable(model, learns=True))
