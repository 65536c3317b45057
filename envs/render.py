"""An episode as text, and that text as a picture."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from metaschedule.codegen.language.dtypes import Array
from metaschedule.envs.episode import Episode
from metaschedule.envs.reward import Outcome

WIDTH, HEIGHT, MARGIN = 960, 720, 12
_COLOURS = {
    " in parallel(": "#f0a04b", " in vectorize(": "#6fcf97", " in unroll(": "#6cb6ff",
    "# ": "#8b949e", "Next: ": "#f2cc60",
}  # fmt: skip
_EFFECTS = (
    "footprint {:,.0f} B", "vector use {:.0%}", "{:g} accumulators", "computed {:.3g} times",
    "{:g} jobs",
)  # fmt: skip


def as_text(episode: Episode, outcome: Outcome | None) -> str:
    space, decision = episode.space, episode.decision
    lines = [f"{space.workload} on {space.target}", "", str(episode.draft.schedule), ""]
    if decision:
        if episode.answers:
            lines += ["Decided: " + ", ".join(f"{k} = {v}" for k, v in episode.answers.items())]
        lines.append(f"Next: {decision.name} ({decision.kind}). Actions:")
        for action, choice in enumerate(decision.choices):
            effect = decision.effect(choice) if decision.effect else ()
            notes = [text.format(n) for text, n in zip(_EFFECTS, effect, strict=False) if n]
            lines.append(f"  {action}: {choice}" + (f"  ({', '.join(notes)})" if notes else ""))
    elif outcome and outcome.status == "ok":
        how = "measured" if outcome.measured else "predicted"
        lines.append(f"Finished: {outcome.seconds * 1e6:,.1f} us, {how}.")
    elif outcome:
        lines.append(f"Finished: {outcome.status}. {outcome.candidate.rejection or ''}".rstrip())
    return "\n".join(lines)


def as_picture(text: str) -> Array:
    """Always of one size, so that frames make a video. Loops are coloured by kind."""
    lines = text.replace("×", "x").replace("µ", "u").splitlines()
    pitch = max(min(20, (HEIGHT - 2 * MARGIN) // len(lines)), 6)
    font = ImageFont.load_default(0.75 * pitch)
    image = Image.new("RGB", (WIDTH, HEIGHT), "#0d1117")
    draw = ImageDraw.Draw(image)
    for n, line in enumerate(lines):
        colour = next((c for word, c in _COLOURS.items() if word in line), "#e6edf3")
        indent = (len(line) - len(line.lstrip())) * 0.4 * pitch
        draw.text((MARGIN + indent, MARGIN + n * pitch), line.strip(), fill=colour, font=font)
    return np.array(image)
