"""The file of a table. It is data alone, and needs no rule, compiler or cost model to be played.

A table's space is a tree. An inner node asks a question and has a child for each choice, and a leaf
is a schedule. Nodes are listed depth first, so the questions' numbers of choices give the shape.
Schedules that lower to the same code share one *kernel*, which has the times.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.documents import Count, Document, Row, Text
from metaschedule.common.files import Kind, Packed
from metaschedule.cost_model.records.stored import Seconds
from metaschedule.envs.space.actions import ACTIONS

TABLE = Kind("table", 1)
LEAF = -1  # in place of a question's number
KEPT_BITS = 12  # of a stored time's mantissa; the others are noise, and would not compress
_Weight = Annotated[float, Meta(ge=0, le=1e300)]
Answers = dict[Text, int | Text]


class Question(Row, frozen=True):
    """A `Decision`, with only the choices that the table keeps."""

    name: Text
    kind: Text
    choices: Annotated[tuple[int | Text, ...], Meta(min_length=2, max_length=ACTIONS)]
    weights: tuple[_Weight, ...] | None
    stage: Text | None
    extent: int
    group: Text | None
    effects: tuple[tuple[float, float, float, float, float], ...] | None


class Mutator(Row, frozen=True):
    """A way to change a schedule: `MutateTileSize`, or else `MutateChoice` of these kinds."""

    of_tiles: bool
    kinds: tuple[Text, ...] | None
    probability: _Weight


class Part(Document):
    """One key of the flat observation."""

    columns: Packed  # float32: its distinct values, one in each column
    of_nodes: Packed  # int32: the column that each node shows

    @staticmethod
    def of(rows: Array) -> Part:
        numbers: dict[bytes, int] = {}
        of_nodes = np.array([numbers.setdefault(e.tobytes(), len(numbers)) for e in rows], np.int32)
        distinct = np.frombuffer(b"".join(numbers), np.float32).reshape(len(numbers), -1)
        return Part(Packed.of(distinct.T), Packed.of(of_nodes))


class Tree(Document):
    """All that is known of a reduced space before anything is compiled."""

    questions: list[Question]
    asks: Packed  # int32: each node's question, or `LEAF`
    answers: list[Answers]  # to the decisions that have one choice left, and so take no step
    settles: Packed  # int32: which of those are given on the way into each node
    observations: dict[str, Part]
    predicted: Packed  # float32: each leaf's seconds by the shipped cost model; 0 if rejected
    estimated: Packed  # float32: the same by the analytic estimate alone


class Failure(Row, frozen=True):
    status: Text
    detail: Text


class StoredTable(Struct):
    name: Text
    workload: Text  # its name
    definition: Text
    target: Text
    machine: Text  # the key of the hardware that took the times
    rules: Text  # the name of the rule set that was reduced
    full_size: Annotated[float, Meta(ge=1, le=1e300)]  # an estimate of the schedules that it has
    roofline_seconds: Seconds
    mutators: list[Mutator]
    tree: Tree
    failures: list[Failure]
    kernels: Packed  # int32: each leaf's kernel, or -1 less the number of its failure
    seconds: Packed  # float32: each kernel's true time
    passes: Packed  # int32: how many timings each kernel has
    timings: Packed  # float32: those of one kernel after another
    build_seconds: Packed  # float32: what each kernel took to lower, compile and check
    searched: Count  # the leaf that a search of the full space found


def packed_seconds(seconds: Array) -> Packed:
    """Stores times to `KEPT_BITS`, and an infinite one as 0."""
    fractions, exponents = np.frexp(np.nan_to_num(np.asarray(seconds, float), posinf=0))
    rounded = np.ldexp(np.rint(fractions * 2**KEPT_BITS), exponents - KEPT_BITS)
    return Packed.of(rounded.astype(np.float32))


def packed_numbers(numbers: object) -> Packed:
    return Packed.of(np.asarray(numbers, np.int32))
