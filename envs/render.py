"""Shows an episode as text or as a picture: its loop nest, its decisions and its outcome."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.formatting import counted, duration, figure
from metaschedule.envs.episode import Episode
from metaschedule.envs.frame import (
    HEIGHT,
    INK,
    MARGIN,
    MUTED,
    PANEL,
    RULE,
    TOP,
    WIDTH,
    Frame,
    Grid,
    Span,
    excerpt,
)
from metaschedule.envs.reward import Outcome
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.workloads.compiling import Schedule

SIDEBAR, BOTTOM = 632, HEIGHT - 40  # where the loop nest ends, in pixels
PENDING, GOOD, BAD, WEIGHT = "#f2cc60", "#6fcf97", "#ff7b72", "#3d3620"
LOOP_COLOURS = {
    "range": "#a9b4c0", "parallel": "#f0a04b", "vectorize": GOOD, "unroll": "#6cb6ff",
    "blockIdx": "#ff8fa3", "threadIdx": "#d2a8ff", "vthread": "#56d4dd",
}  # fmt: skip
_LOOP = re.compile(r" *for (\S+) in ((\w+).*):")
_EFFECTS = (
    "footprint {:,.0f} B", "vector use {:.0%}", "{:g} accumulators", "computed {:.3g} times",
    "{:g} jobs",
)  # fmt: skip
_EFFECT_COLUMNS = {
    "bytes": "{:,.0f}", "lanes": "{:.0%}", "accum.": "{:g}", "repeats": "{:.3g}", "jobs": "{:g}",
}  # fmt: skip


def _nest(episode: Episode) -> str:
    """The plain loop nest at first, and after any action the schedule so far."""
    return str(episode.schedule if episode.actions else Schedule(episode.space.workload))


def described_effect(decision: Decision, choice: object) -> list[str]:
    effect = decision.effect(choice) if decision.effect else ()
    return [text.format(n) for text, n in zip(_EFFECTS, effect, strict=False) if n]


def pending_lines(answers: Mapping[str, Choice], decision: Decision | None) -> list[str]:
    """The answers so far, and the actions of the next decision."""
    lines = ["Decided: " + ", ".join(f"{k} = {v}" for k, v in answers.items())] * bool(answers)
    if decision:
        lines.append(f"Next: {decision.name} ({decision.kind}). Actions:")
        for action, choice in enumerate(decision.choices):
            notes = described_effect(decision, choice)
            lines.append(f"  {action}: {choice}" + (f"  ({', '.join(notes)})" if notes else ""))
    return lines


def as_text(episode: Episode, outcome: Outcome | None) -> str:
    space, decision = episode.space, episode.decision
    lines = [f"{space.workload} on {space.target}", "", _nest(episode), ""]
    if decision:
        lines += pending_lines(episode.answers, decision)
    elif outcome and outcome.status == "ok":
        how = "measured" if outcome.measured else "predicted"
        lines.append(f"Finished: {outcome.seconds * 1e6:,.1f} us, {how}.")
    elif outcome:
        lines.append(f"Finished: {outcome.status}. {outcome.candidate.rejection or ''}".rstrip())
    return "\n".join(lines)


def _abridged(statement: str, columns: int) -> str:
    """Leaves out the longest subscripts, until the statement fits."""
    for subscript in sorted(re.findall(r"\[[^][]+\]", statement), key=len, reverse=True):
        if len(statement) > columns:
            statement = statement.replace(subscript, "[…]")
    return statement


def _draw_nest(frame: Frame, lines: Sequence[str], stage: str | None) -> None:
    """A bar in each loop's colour runs down its body. A long nest is shown from `stage` on."""
    grid, right = Grid.fitting(len(lines), BOTTOM - TOP), SIDEBAR - MARGIN
    heading = re.compile(rf" *# {re.escape(stage or '')}([:,].*)?")
    first = next((n for n, line in enumerate(lines) if heading.fullmatch(line)), 0)
    bars: dict[int, str] = {}  # the colours of the enclosing loops, by their indentation
    kinds: dict[str, str] = {}
    for row, line in enumerate(excerpt(lines, (BOTTOM - TOP) // grid.pitch, first)):
        text, y = line.lstrip(), TOP + row * grid.pitch
        indent = min(len(line) - len(text), 40)
        x = MARGIN + indent * grid.advance
        bars = {depth: colour for depth, colour in bars.items() if depth < indent}
        for depth, colour in bars.items():
            left = MARGIN + depth * grid.advance + 2
            frame.draw.line((left, y, left, y + grid.pitch), colour)
        spans = [(_abridged(text, int((right - x) / grid.advance)), INK)]
        if loop := _LOOP.fullmatch(line):
            name, extent, kind = loop.groups()
            colour = kinds[kind] = LOOP_COLOURS.get(kind, INK)
            bars[indent] = RULE if kind == "range" else colour
            spans = [("for ", MUTED), (name, colour), (" in ", MUTED), (extent + ":", colour)]
        elif text.startswith(("# ", "if ")):
            spans = [(text, PENDING if heading.fullmatch(line) else MUTED)]
        frame.write(x, y, spans, grid, right)
    legend = [(f"■ {kind}  ", colour) for kind, colour in LOOP_COLOURS.items() if kind in kinds]
    frame.write(MARGIN, BOTTOM + 12, legend, Grid(12), right)


def _effect_table(decision: Decision) -> list[str]:
    """Returns a heading and a row for each choice, with the effects in which the choices differ."""
    effects = map(decision.effect, decision.choices) if decision.effect else ()
    rows = [""] * (1 + len(decision.choices))
    for name, values in zip(_EFFECT_COLUMNS, zip(*effects, strict=True), strict=False):
        if len(set(values)) > 1:
            cells = [name, *map(_EFFECT_COLUMNS[name].format, values)]
            width = 1 + max(map(len, cells))
            rows = [row + cell.rjust(width) for row, cell in zip(rows, cells, strict=True)]
    return rows


def _draw_choices(frame: Frame, decision: Decision) -> int:
    """Lists the actions over bars of their sampling weights. Returns where the list ends."""
    x, grid = SIDEBAR + 12, Grid(12)
    frame.write(x, TOP, [(decision.name, PENDING)], Grid(15), bold=True)
    frame.write(x, TOP + 22, [("is decided next; bars show the prior", MUTED)], grid)
    weights = decision.weights or [1] * len(decision.choices)
    width = min(max(len(str(each)) for each in ["choice", *decision.choices]), 30)
    heading, *rows = _effect_table(decision)
    frame.write(x, y := TOP + 48, [(f"    {'choice':{width}}{heading}", MUTED)], grid)
    for action, (choice, row) in enumerate(zip(decision.choices, rows, strict=True)):
        y, share = y + grid.pitch, weights[action] / (max(weights) or 1)
        frame.draw.rectangle((x, y, x + share * (WIDTH - MARGIN - x), y + grid.pitch - 2), WEIGHT)
        spans = [(f"{action:2}: ", MUTED), (f"{choice!s:{width}}", PENDING), (row, INK)]
        frame.write(x, y, spans, grid)
    return y + grid.pitch


def _draw_outcome(frame: Frame, episode: Episode, outcome: Outcome) -> int:
    """Shows the time and the reward, or the cause of a failure. Returns where they end."""
    x, workload = SIDEBAR + 12, episode.space.workload
    if outcome.status == "ok":
        how = "measured" if outcome.seconds == outcome.measured_seconds else "predicted"
        headline = duration(outcome.seconds), GOOD
        lines = [f"{how}, {figure(workload.flops / outcome.seconds / 1e9)} GFLOP/s"]
    else:
        headline = outcome.status, BAD
        lines = textwrap.wrap(outcome.candidate.rejection or "", 36, max_lines=8)
    frame.write(x, TOP, [headline], Grid(28), bold=True)
    for row, line in enumerate([*lines, f"reward {outcome.reward:.3f}"]):
        frame.write(x, y := TOP + 42 + 20 * row, [(line, INK)], Grid(13))
    return y + 20


def _draw_answers(frame: Frame, episode: Episode, top: int) -> None:
    """Lists as many of the answers as fit, the latest first."""
    grid = Grid(12)
    rows: list[list[Span]] = [
        [(f"{name} = ", MUTED), (str(answer), INK)] for name, answer in episode.answers.items()
    ]
    if rows:
        frame.draw.line((SIDEBAR + 12, top + 8, WIDTH - MARGIN, top + 8), RULE)
    for y, spans in zip(range(top + 16, HEIGHT - 24, grid.pitch), reversed(rows), strict=False):
        frame.write(SIDEBAR + 12, y, spans, grid)


def as_picture(episode: Episode, outcome: Outcome | None) -> Array:
    space, decision = episode.space, episode.decision
    progress = f"{'finished ' * episode.done}after {counted(len(episode.actions), 'step')}"
    frame = Frame(str(space.workload), f"on {space.target}, {progress}")
    frame.draw.rectangle((SIDEBAR, TOP - 10, WIDTH, HEIGHT), PANEL)
    _draw_nest(frame, _nest(episode).splitlines(), decision.stage if decision else None)
    top = TOP
    if decision:
        top = _draw_choices(frame, decision)
    elif outcome:
        top = _draw_outcome(frame, episode, outcome)
    _draw_answers(frame, episode, top)
    return frame.pixels()
