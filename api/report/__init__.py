"""One HTML page that shows what a database holds."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from metaschedule.common.errors import InputError
from metaschedule.common.files import PathLike, why_unwritable, write_whole
from metaschedule.cost_model.model import ModelSource
from metaschedule.cost_model.records.database import Database

OPENING = "<!DOCTYPE html>\n<!-- metaschedule report -->\n"  # identifies an earlier report


def _require_free(path: Path, store: Database) -> None:
    if os.path.exists(path) and path.samefile(store.path):
        raise InputError(f"{path} is the database itself; it is left as it is")
    if cause := why_unwritable(path):
        raise InputError(f"cannot write {path}: {cause}")
    try:
        with suppress(FileNotFoundError), path.open(encoding="ascii", errors="replace") as file:
            if file.read(len(OPENING)) != OPENING:
                raise InputError(f"{path} exists, and is no report; it is left as it is")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_report(
    database: PathLike = "tuning.db",
    output: PathLike = "report.html",
    cost_model: ModelSource = "pretrained",
) -> Path:
    """Writes one HTML page about a database's trials, which needs no network and no other file.

    The page shows each model's progress, the roofline, the cost model's predictions, the failures
    and the best loop nests. If this kind of CPU timed the trials, its peak rate is measured first.

    Args:
        database: The file that `tune`, `tune_tasks` or `collect` wrote. It is only read.
        output: A new file, or an earlier report.
        cost_model: The model whose predictions are compared with the measured times:
            `"pretrained"`, `"cold"`, a path, or a model object. It is not updated.

    Returns:
        The page's path.

    Raises:
        InputError: The database or the model cannot be read, or `output` cannot be written or is
            an existing file that is not a report.
    """
    from metaschedule.report.page import render  # matplotlib is slow to import

    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise InputError(f"output must be a path, got {output!r}")
    store, path = Database(database, create=False), Path(output).expanduser()
    _require_free(path, store)
    page = OPENING + render(store, cost_model)
    _require_free(path, store)  # seconds may have passed
    write_whole(path, page.encode())
    return path
