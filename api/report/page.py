"""Fills the template. Every value is escaped, and has its control characters spelled out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
import matplotlib.style
from markupsafe import Markup

from metaschedule.common.formatting import counted, duration, figure, visible
from metaschedule.cost_model.model import ModelSource
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import COMPILE_ERROR, CRASH, REJECTED, TIMEOUT, WRONG
from metaschedule.report import charts, summary
from metaschedule.report.predictions import Predictor

CHARTED = 100  # how many of a target's tasks get a figure of their own
DRIFT = 1.25  # the page warns if the winners' two timings differ by more than this factor
MAX_LINES = 400  # the most lines that are shown of a loop nest
MEANINGS = {
    REJECTED: "a rule or a postprocessor refused it",
    COMPILE_ERROR: "it could not be lowered or compiled",
    WRONG: "it differed from the reference, or wrote outside a buffer",
    CRASH: "the worker died",
    TIMEOUT: "it took too long to compile or to run",
}
_MARKED = re.compile(r"(?P<comment>\s*#.*)|\s*for \S+ in (?P<kind>(?!range\()[\w.]+)\(.*")


def _lines(code: str) -> Iterator[tuple[str, str, str, str]]:
    """Splits each line into the text before, in and after its highlight, with its CSS class."""
    lines = code.split("\n")
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = [f"# and {counted(len(lines) - MAX_LINES, 'more line')}"]
    for line in lines:
        if (found := _MARKED.fullmatch(line)) and found.lastgroup:
            start, end = found.span(found.lastgroup)
            yield line[:start], line[start:end], line[end:], found.lastgroup
        else:
            yield line, "", "", ""


def _percent(share: float) -> str:
    return "< 0.1%" if 0 < share < 0.0005 else f"{share:,.1%}"


def _finalized(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render(store: Database, cost_model: ModelSource) -> str:
    predictor, models, histories = Predictor(cost_model), store.models(), store.histories()
    tried = {history.workload for history in histories}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True,
        finalize=_finalized, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    environment.filters.update(
        counted=counted, duration=duration, figure=figure, percent=_percent, lines=_lines,
        shortened=visible, whole="{:,}".format,
    )  # fmt: skip
    environment.globals.update(
        charts=charts.Charts(), predictor=predictor, SERIES=charts.SERIES, CHARTED=CHARTED,
        DOTS=charts.DOTS, NUMBERED=charts.NUMBERED, MEANINGS=MEANINGS, DRIFT=DRIFT,
    )  # fmt: skip
    with matplotlib.style.context(["default", charts.STYLE]):
        return environment.get_template("page.html").render(
            file=store.path.name,
            sections=summary.sections(histories, models),
            untried=[m for m in models if not any(workload in tried for workload, _ in m.tasks)],
        )
