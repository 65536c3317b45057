"""Names and figures as people read them, on a page or in a terminal."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

# Controls, line breaks, what reverses the text after it, and what is no character.
_UNSEEN = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_UNITS = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def visible(text: object, most: int = 2000) -> str:
    """On one line, with what would act or hide spelled as Python spells it."""
    whole = str(text)
    shown = _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], whole[:most])
    return shown + "…" * (len(whole) > most)


def figure(value: float) -> str:
    """To three digits, or to the unit if it has more."""
    rounded = float(f"{value:.3g}")
    if not 1e-4 <= rounded < 1e9:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(rounded)))}f}"


def in_units(seconds: float) -> tuple[float, str]:
    unit = next((name for name, size in _UNITS.items() if seconds >= 0.9995 * size), "ns")
    return seconds / _UNITS[unit], unit


def duration(seconds: float) -> str:
    value, unit = in_units(seconds)
    return f"{figure(value)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[object], most: int = 5) -> str:
    shown = [visible(name, 100) for name in names[:most]]
    return "; ".join(shown) + f"; and {len(names) - most:,} more" * (len(names) > most)
