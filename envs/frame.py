"""Draws monospaced text on a frame of one fixed size, so that frames can be joined into a video."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.formatting import visible

WIDTH, HEIGHT = 960, 720  # multiples of 16, which is the block size of video encoders
MARGIN, TOP = 16, 68  # TOP is the first row of pixels under the title
BACKGROUND, PANEL, RULE = "#0d1117", "#161b22", "#30363d"
INK, MUTED = "#e6edf3", "#8b949e"
LARGEST, SMALLEST = 15, 10  # font sizes
Span = tuple[str, str]  # text and its colour


@cache
def _font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    import matplotlib  # slow to import, and needed only for the font that it ships

    name = "DejaVuSansMono-Bold.ttf" if bold else "DejaVuSansMono.ttf"
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", name)
    return ImageFont.truetype(str(path), size, layout_engine=ImageFont.Layout.BASIC)


class Grid(NamedTuple):
    """The character cells of one font size."""

    size: int

    @staticmethod
    def fitting(rows: int, height: int) -> Grid:
        """Returns the largest grid with that many rows in `height` pixels, or else the smallest."""
        grids = (Grid(size) for size in range(LARGEST, SMALLEST, -1))
        return next((each for each in grids if rows * each.pitch <= height), Grid(SMALLEST))

    @property
    def pitch(self) -> int:
        return round(1.36 * self.size)

    @property
    def advance(self) -> float:
        return _font(self.size, False).getlength("0")


class Frame:
    """An image with a title, on which lines of text are placed."""

    def __init__(self, title: str, subtitle: str) -> None:
        self._image = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
        self.draw = ImageDraw.Draw(self._image)
        self.draw.rectangle((0, 0, WIDTH, TOP - 10), PANEL)
        self.write(MARGIN, 9, [(title, INK)], Grid(17), bold=True)
        self.write(MARGIN, 35, [(subtitle, MUTED)], Grid(13))

    def write(
        self,
        x: float,
        y: float,
        spans: Sequence[Span],
        grid: Grid,
        right: float = WIDTH - MARGIN,
        bold: bool = False,
    ) -> None:
        """Writes one line, and cuts it short with an ellipsis if it would pass `right`."""
        for given, colour in spans:
            text, room = visible(given), round((right - x) / grid.advance)
            shown = text if len(text) <= room else text[: max(room - 1, 0)] + "…"
            self.draw.text((x, y), shown, colour, _font(grid.size, bold))
            if shown != text:
                return
            x += len(text) * grid.advance

    def pixels(self) -> Array:
        return np.array(self._image)


def excerpt(lines: Sequence[str], rows: int, first: int = 0) -> list[str]:
    """Returns at most `rows` lines from about line `first` on, and says how many are left out."""
    start = max(min(first - 1, len(lines) - rows), 0)
    shown, below = list(lines[start : start + rows]), len(lines) - start - rows
    if start:
        shown[0] = f"# {start + 1:,} more lines above"
    if below > 0:
        shown[-1] = f"# {below + 1:,} more lines below"
    return shown


def table_picture(title: str, subtitle: str, table: str) -> Array:
    """Draws a table whose first line is its heading."""
    frame, lines, height = Frame(title, subtitle), table.splitlines(), HEIGHT - TOP - MARGIN
    grid = min(Grid.fitting(len(lines), height), Grid(13))
    for row, line in enumerate(excerpt(lines, height // grid.pitch)):
        frame.write(MARGIN, TOP + row * grid.pitch, [(line, INK if row else MUTED)], grid)
    return frame.pixels()
