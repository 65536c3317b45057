"""Chooses which of a database's kernels are exported, and gives them C names."""

from __future__ import annotations

import re
from dataclasses import replace

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.common.formatting import listed, visible
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.history import History
from metaschedule.deploying.best import lacking, stored_target
from metaschedule.workloads.names import as_workload

MAX_STEM = 48


def identifier(text: str, prefix: str) -> str:
    """Makes a C identifier of the text's words, after `prefix` unless they start with a letter."""
    stem = "_".join(re.findall("[a-z0-9]+", text.lower()))[:MAX_STEM].rstrip("_")
    return stem if stem[:1].isalpha() else f"{prefix}_{stem}".rstrip("_")


def c_name(workload: Workload) -> str:
    """Returns a C identifier. Digits of the key make it unique, and never a reserved word."""
    return f"{identifier(workload.name, 'kernel')}_{workload.key[:8]}"


def _named(store: Database, histories: list[History], text: str) -> History:
    """Finds a workload by its C name, its name or its string."""
    found = [each for each in histories if text.strip().lower() == c_name(each.workload)]
    found = found or [each for each in histories if text.strip() == each.workload.name.strip()]
    if len(found) > 1:
        names = listed([c_name(each.workload) for each in found], len(found))
        raise InputError(f"{len(found)} workloads have the name {text!r}; give one of: {names}")
    if found:
        return found[0]
    try:
        wanted = as_workload(text)
    except InputError as error:
        raise lacking(store, f"no workload named {text!r} ({error})") from None
    found = [each for each in histories if each.workload == wanted]
    if not found:
        raise lacking(store, f'no records of {text!r} for "{visible(histories[0].key)}"')
    return found[0]


def histories_to_export(store: Database, given: str, workload: str | None) -> list[History]:
    """Returns the trials of each of a target's workloads, or of the one that `workload` names.

    An untried task of a model that has other trials gets an empty history.
    """
    target, key = stored_target(store, given)
    found = {h.workload: replace(h, target=target) for h in store.histories() if h.key == key}
    if not found:
        raise lacking(store, f"no records for the target {given!r}")
    begun = [m for m in store.models() if any(each in found for each, _ in m.tasks)]
    workloads = dict.fromkeys([*found, *(each for model in begun for each, _ in model.tasks)])
    histories = [found.get(each) or History(each, target, key, [], ()) for each in workloads]
    return histories if workload is None else [_named(store, histories, workload)]
