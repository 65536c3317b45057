"""`metaschedule export`: a database's best kernels, as object files and C headers."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError
from metaschedule.common.formatting import counted, duration, listed, visible
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.history import History, surest_seconds
from metaschedule.deploying.best import kernel_of, lacking, stored_target
from metaschedule.workloads.names import as_workload

MAX_STEM = 48


def c_name(workload: Workload) -> str:
    """The key's digits keep it apart from other workloads' names, and from all of C's own."""
    stem = "_".join(re.findall("[a-z0-9]+", workload.name.lower()))[:MAX_STEM].rstrip("_")
    parts = [] if stem[:1].isalpha() else ["kernel"]
    return "_".join(filter(None, [*parts, stem, workload.key[:8]]))


def _histories(store: Database, target: Target, key: str) -> list[History]:
    """With the tasks that have had no trial, of the models that have had any."""
    found = {h.workload: replace(h, target=target) for h in store.histories() if h.key == key}
    begun = [m for m in store.models() if any(workload in found for workload, _ in m.tasks)]
    workloads = dict.fromkeys([*found, *(each for model in begun for each, _ in model.tasks)])
    return [found.get(each) or History(each, target, key, [], ()) for each in workloads]


def _chosen(store: Database, histories: list[History], text: str) -> History:
    """A model's tasks have no strings, so names are taken too."""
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


def export(
    database: Annotated[Path, typer.Argument(help="From tune or collect. It is only read.")],
    output: Annotated[Path, typer.Option(help="Gets NAME.o and NAME.h of each.")] = Path("kernels"),
    workload: Annotated[
        str | None, typer.Option(help="Only this one: its string, its name or its C name.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The C name, for a single workload.")] = None,
    target: Annotated[
        str, typer.Option(help="cpu, a frozen target, or a part of a stored target's key.")
    ] = "cpu",
) -> None:
    """Write the best kernel of each workload as an object file and a C header."""
    store = Database(database, create=False)
    histories = _histories(store, *stored_target(store, target))
    if not histories:
        raise lacking(store, f"no records for the target {target!r}")
    if workload is not None:
        histories = [_chosen(store, histories, workload)]
    if name is not None and len(histories) > 1:
        raise InputError(f"--name needs --workload, since there are {len(histories)} workloads")
    missing = []
    for history in histories:
        title = visible(history.workload, 200)
        try:
            kernel = kernel_of(history)
        except InputError as error:
            missing.append(f"\n  {title} {error}")
            continue
        assert history.best
        function = c_name(history.workload) if name is None else name
        kernel.export(output, name=function)
        time = duration(surest_seconds(history.best)) + " (disturbed)" * history.best.disturbed
        print(f"{output / function}.{{o,h}}  {time}  {title}")
    if missing:
        share = f"{len(missing):,} of {counted(len(histories), 'workload')}"
        raise InputError(f"{share} could not be exported:{''.join(missing)}")
