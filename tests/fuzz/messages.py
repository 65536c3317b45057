"""What goes to the sandbox, and what comes back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

IMPORTS = (
    "import metaschedule as ms\nfrom fuzz import intrinsics\nfrom fuzz.checks import attempt, check"
)


class Case(NamedTuple):
    """Dice for a target, for each stage of a graph, and for each move on its schedule."""

    backend: str  # "cpu" or "cuda"
    stages: tuple[bytes, ...]
    opening: bytes
    moves: tuple[bytes, ...]


class Failure(NamedTuple):
    kind: str  # the same for failures that probably have one cause
    detail: str
    lines: tuple[str, ...]

    def __str__(self):
        """A script that fails in this way, with the tests' folder on PYTHONPATH."""
        comments = [f"# {line}" for line in f"{self.kind}\n{self.detail}".strip().splitlines()]
        return "\n".join([*comments, IMPORTS, "", *self.lines, ""])


@dataclass
class Outcome:
    failure: Failure | None = None
    checked: tuple[str, bytes] | None = None  # the target, and a digest of the graph and its nest
    applied: Counter = field(default_factory=Counter)  # by primitive
    refused: Counter = field(default_factory=Counter)  # by primitive, and "build"
    built: Counter = field(default_factory=Counter)  # primitives in the schedule that was checked
    corners: Counter = field(default_factory=Counter)  # that it reached
    seconds: float = 0.0  # of processor time
