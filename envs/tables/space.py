"""A table as a search space, so that an agent runs on it as it does on any other."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, true_or_false
from metaschedule.cost_model.records.record import REJECTED, Measurable, Measurement, Record
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Asking, Choice, Decision, Draft
from metaschedule.envs.space.mutators.choice import MutateChoice
from metaschedule.envs.space.mutators.tile_size import MutateTileSize
from metaschedule.envs.space.presets import Mutator, RuleSet
from metaschedule.envs.space.space import Space
from metaschedule.envs.tables.table import Table
from metaschedule.workloads.compiling import Schedule


def _rebuilt(table: Table, decisions: dict[str, Choice]) -> Schedule:
    try:
        return Space(table.workload, table.target, table.rules).replay(decisions).schedule
    except InputError as error:
        raise InputError(
            f"the table {table.name} holds decisions and times, and this release's rules cannot "
            f"make a schedule of them: {error}"
        ) from None


class _TableRecord(Record):
    """Has no `trace` until that is first read, since only the rules can make one."""

    _table: Table

    def __getattr__(self, name: str) -> str:
        if name != "trace":
            raise AttributeError(name)
        self.trace = _rebuilt(self._table, self.decisions).trace.to_json()
        return self.trace


class TableCandidate(Candidate):
    """A leaf of a table. Its `schedule` is made by today's rules, and only if it is read."""

    _table: Table
    _leaf: int

    @property
    def workload(self) -> Workload:
        return self._table.workload

    @property
    def is_relaxed(self) -> bool:
        """Whatever a table holds may be looked up."""
        return False

    @cached_property
    def schedule(self) -> Schedule:
        return _rebuilt(self._table, self.decisions)

    def record(self, measurement: Measurement, rules: str) -> Record:
        made = _TableRecord(self.workload, self.target, "", *measurement[:3], rules)
        made.decisions, made._table = dict(self.decisions), self._table
        del made.trace
        return made


@lru_cache(maxsize=2**14)
def _fields(table: Table, node: int, hints: bool) -> dict[str, Any]:
    (decisions, asked), leaf = table.path(node, hints), table.leaves[node]
    failure = table.failure(leaf)
    return {
        "target": table.target,
        "decisions": decisions,
        "rejection": failure.detail if failure and failure.status == REJECTED else None,
        "asked": tuple(asked),
        "key": frozenset(decisions.items()),
        "_table": table,
        "_leaf": leaf,
    }


def candidate_at(table: Table, node: int, hints: bool) -> TableCandidate:
    made, fields = object.__new__(TableCandidate), _fields(table, node, hints)
    vars(made).update(fields, decisions=fields["decisions"].copy())
    return made


def _action(decision: Decision, answer: Any) -> int:
    try:
        return decision.choices.index(answer)
    except ValueError:
        choices = list(decision.choices)
        raise InputError(f"{decision.name} must be one of {choices}, got {answer!r}") from None


class TableSpace(Space):
    """The space of a table. Its decisions, weights and mutators are the stored ones."""

    def __init__(self, table: Table, hints: bool = True) -> None:
        mutators: list[tuple[Mutator, float]] = [
            (MutateTileSize() if each.of_tiles else MutateChoice(each.kinds), each.probability)
            for each in table.mutators
        ]
        rules = RuleSet((), (), mutators, table.rules, true_or_false("hints", hints))
        super().__init__(table.workload, table.target, rules)
        self.table = table

    @property
    def compiled(self) -> None:
        return None

    def walk(self, act: Callable[[int, Decision], int]) -> Candidate:
        """Returns the leaf that `act` leads to, which is given each node and its decision."""
        table, node, hints = self.table, 0, self.rules.hints
        decisions, children = table.decisions[hints], table.children
        while decision := decisions[node]:
            node = children[node][act(node, decision)]
        return candidate_at(table, node, hints)

    def build(self, choose: Callable[[Decision], Any]) -> Candidate:
        return self.walk(lambda _, decision: _action(decision, choose(decision)))

    def decide(self, draft: Draft) -> Asking[Candidate]:
        table, node = self.table, 0
        while decision := table.decisions[self.rules.hints][node]:
            node = table.children[node][_action(decision, (yield decision))]
        return candidate_at(table, node, self.rules.hints)

    def leaf_of(self, given: Measurable | Record | Schedule) -> int:
        """The number of a candidate's or a record's schedule. Raises `InputError` if it has none.

        One that comes from elsewhere, or whose schedule may have been changed, is compared whole.
        """
        is_ours = getattr(given, "_table", None) is self.table
        if is_ours and isinstance(given, TableCandidate) and "schedule" not in vars(given):
            return given._leaf
        try:
            if isinstance(given, Schedule):
                raise InputError("a bare schedule has no decisions")
            found = self.replay(given.decisions)
            is_known = is_ours and isinstance(given, Record)
            if not is_known and found.schedule.trace.to_json() != given.schedule.trace.to_json():
                raise InputError("its decisions make another schedule")
        except InputError as error:
            raise InputError(f"the table {self.table.name} lacks a schedule: {error}") from None
        assert isinstance(found, TableCandidate)
        return found._leaf

    def __repr__(self) -> str:
        return f"<Space of the table {self.table.name}{'' if self.rules.hints else ', no hints'}>"
