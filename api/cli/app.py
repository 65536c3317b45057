"""Joins the commands into one program, and turns their errors into messages."""

from __future__ import annotations

import atexit
import errno
import gc
import logging
import os
import sys

import typer

from metaschedule.cli.calibrate import calibrate
from metaschedule.cli.collect import collect
from metaschedule.cli.compare import compare
from metaschedule.cli.export import export
from metaschedule.cli.fit import fit
from metaschedule.cli.progress import with_notes
from metaschedule.cli.report import report
from metaschedule.cli.tables import tables, tabulate
from metaschedule.cli.tasks import tasks
from metaschedule.cli.train import train
from metaschedule.cli.tune import tune
from metaschedule.cli.workloads import workloads
from metaschedule.common.errors import Error
from metaschedule.common.formatting import never_fail_to_encode

app = typer.Typer(
    help="Finds fast kernels for tensor programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    tune, tasks, report, export, collect, fit, calibrate, train, compare, tables, tabulate,
    workloads,
):  # fmt: skip
    app.command()(command)


def main() -> None:
    gc.set_threshold(50_000)  # by default, a fifth of a search's time goes to collecting few cycles
    atexit.register(gc.freeze)  # spares the interpreter a last walk over all the objects
    never_fail_to_encode(sys.stdout, sys.stderr)
    logging.basicConfig(format="\n" * os.isatty(2) + "%(message)s")  # below the progress bar
    try:
        try:
            app(prog_name="metaschedule")
        finally:
            sys.stdout.flush()
    except Error as error:
        sys.exit(with_notes(f"error: {error}", error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        sys.exit(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
