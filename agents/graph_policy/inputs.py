"""Turns the graph observation into the arrays that the network reads.

The schedule changes only when a move is complete. So its `Graph` is encoded once for each move, and
each of the move's steps adds only a `Question`. Every feature is a byte: the part of a range that a
column of the observation has reached. Most sizes have several ranges, since the observation shows
them on a logarithmic scale, on which neighbours such as 6 and 7 hardly differ.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.envs.graph.columns import COLUMNS, scaled
from metaschedule.envs.graph.sizes import Sizes
from metaschedule.envs.space.open.moves import OFFERED, STOP
from metaschedule.envs.space.open.rule import OTHER

FULL = 255  # a feature's byte at the end of its range
SIZE_BITS = 32  # the scale of extents and factors in the observation
EXACT = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 2**11, 2**14, 2**20)
ROUGH = (1, 2, 4, 8, 16, 64, 256, 2**12, 2**20)
TOTALS = (1, 2**6, 2**10, 2**13, 2**16, 2**19, 2**22, 2**26, 2**34)
FEW = (0, 1, 2, 3, 5, 12)
SHARES = (0, 0.5, 0.8, 0.95, 1)
TILES = (0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1, 2, 8)


class Features:
    """Chooses columns of a table, and spreads each over its ranges.

    Args:
        columns: The names of all the table's columns.
        plain: Those that are taken as they are.
        ends: For each of the others, the values at which its ranges meet.
    """

    def __init__(
        self, columns: Sequence[str], plain: Sequence[str], **ends: Sequence[float]
    ) -> None:
        ranges = [
            (columns.index(name), low, high)
            for name, values in (dict.fromkeys(plain, (0, 1)) | ends).items()
            for low, high in pairwise(values)
        ]
        self._columns, self._low, high = map(np.array, zip(*ranges, strict=True))
        self._scale, self.width = FULL / (high - self._low), len(ranges)

    def __call__(self, table: Array) -> Array:
        reached = (table[..., self._columns] - self._low) * self._scale + 0.5
        return np.asarray(np.minimum(np.maximum(reached, 0), FULL), np.uint8)


def _sizes(counts: Sequence[int], bits: int = SIZE_BITS) -> list[float]:
    return [scaled(each, bits) for each in counts]


def _count(shown: Array, bits: int = SIZE_BITS) -> Array:
    """The count that a column shows on its logarithmic scale."""
    return np.asarray(np.rint(np.exp2(bits * shown.astype(float)) - 1))


# Columns that are worked out from the observation's. A plain stage has no loop that is changed, and
# `work` is a stage's iterations over the most that any has.
_PROGRESS = (
    "has_vectorized", "has_unrolled", "has_parallel", "has_new_loop", "is_plain", "is_last_plain",
    "is_last_plain_at_root", "is_last_plain_reduction", "work",
)  # fmt: skip
# A factor's `tile` is the share of the registers that its stage would fill with one more such loop.
# The last two say that a stage which reads this one has a loop of that size in its tile.
_OF_FACTOR = ("tile", "pieces", "fill", "is_power", "fits_vector", "fits_rows")

_PROGRAM = Features(
    COLUMNS["target"], ["is_arm"], vector_bytes=(0.25, 0.5, 1), registers=(1 / 16, 1 / 8),
    parallel_units=_sizes((1, 2, 8, 64), 10), workload_flops=_sizes(TOTALS[2:], 48),
    workload_bytes=_sizes(TOTALS[2:-1], 40),
)  # fmt: skip
_STAGE = Features(
    (*COLUMNS["stages"], "tile", *_PROGRESS),
    [
        "footprint_l1", "footprint_l2", "is_input", "is_output", "is_sum", "is_other_reduction",
        "is_copy", "is_producer", "is_follower", "is_constant", *_PROGRESS[:-1],
    ],
    rank=(0, 6 / 32), elements=_sizes(TOTALS[:-1], 40), iterations=_sizes(TOTALS, 48),
    operations=_sizes((0, 1, 4, 32), 12), divisions=_sizes((0, 1), 8), functions=_sizes((0, 1), 8),
    conditions=_sizes((0, 2), 8), recompute=_sizes((0, 1, 16), 12), guards=_sizes((0, 2), 6),
    tile=(0, 1 / 16, 1 / 4, 1 / 2, 1), work=(0, 1 / 256, 1 / 16, 1),
)  # fmt: skip
_LOOP = Features(
    (*COLUMNS["loops"], "is_split", "is_split_twice", "is_whole"),
    [
        "job_balance", "is_spatial", "is_reduction", "is_axis", "is_guarded", "is_present",
        "is_parallel", "is_vectorized", "is_unrolled", "is_split", "is_split_twice", "is_whole",
    ],
    extent=_sizes(EXACT), vector_use=SHARES, part=_sizes((0, 1, 3, 8), 6), depth=_sizes(FEW, 7),
    height=_sizes(FEW, 7), outer_iterations=_sizes((1, 2, 8, 64, 2**12), 40),
    inner_iterations=_sizes((1, 2, *TOTALS[1:6]), 40),
)  # fmt: skip
_ACCESS = Features(
    COLUMNS["accesses"], ["is_write", "is_gather"], loads=_sizes((0, 1, 4), 10),
    innermost_stride=_sizes((0, 1, 2, 64)), order=_sizes((1, 2, 4), 6),
)  # fmt: skip
_STRIDE = Features(
    COLUMNS["strides"], ["is_contiguous", "is_backward", "is_irregular"], stride=_sizes(ROUGH),
    reach=_sizes((1, 64, 2**12, 2**20)),
)  # fmt: skip
_DECISION = Features(
    (*COLUMNS["decision"], "last_size", "is_digit"),
    [
        *[f"primitive={each}" for each in OFFERED["cpu"]],
        *[each for each in COLUMNS["decision"] if each.startswith("argument=")],
        "is_digit",
    ],
    last_size=_sizes((0, 1, 2, 64)),
)  # fmt: skip
_CHOICE = Features(
    (*COLUMNS["choices"], "is_first", "is_last", *_OF_FACTOR),
    [
        *[f"word={each}" for each in (STOP, *OFFERED["cpu"], OTHER)],
        "position", "divides", "job_balance", "is_first", "is_last", *_OF_FACTOR[3:],
    ],
    size=_sizes((0, *EXACT)), vector_use=SHARES, tile=TILES, pieces=(0, *ROUGH[:-2]), fill=SHARES,
)  # fmt: skip
LINKS = 8  # the sorts of edges, of which strides are the last
NODE_WIDTH = sum(each.width for each in (_PROGRAM, _STAGE, _LOOP, _ACCESS))
EDGE_WIDTH, DECISION_WIDTH, CHOICE_WIDTH = LINKS + _STRIDE.width, _DECISION.width, _CHOICE.width
_AT = {key: {name: n for n, name in enumerate(names)} for key, names in COLUMNS.items()}
_SORTS = FULL * np.eye(LINKS, EDGE_WIDTH, dtype=np.uint8)


class Graph(NamedTuple):
    """A schedule. Its nodes are the program, the stages, the present loops and the accesses."""

    nodes: Array  # features; each sort of node has columns of its own
    edges: Array  # features
    ends: Array  # the two nodes of each edge


class Question(NamedTuple):
    """One step of a move. The first two arrays have one row for it, and the others one a choice."""

    decisions: Array  # features
    subjects: Array  # the node that the move has named last, and its stage
    choices: Array  # features
    pointers: Array  # the node that a choice names


def _column(tables: Mapping[str, Array], table: str, name: str) -> Array:
    return tables[table][..., _AT[table][name]]


def _in_tile(tables: Mapping[str, Array]) -> Array:
    """Which loops are spatial, and unrolled or vectorized."""
    kinds = _column(tables, "loops", "is_vectorized") + _column(tables, "loops", "is_unrolled")
    return np.flatnonzero(kinds * _column(tables, "loops", "is_spatial"))


def _tile_shares(tables: Mapping[str, Array]) -> Array:
    """For each stage, the share of the vector registers that the results of its tile fill."""
    nbytes = np.maximum(8 * _column(tables, "stages", "element_bytes"), 4, dtype=float)
    tile = _in_tile(tables)
    extents = _count(_column(tables, "loops", "extent")[tile])
    np.multiply.at(nbytes, tables["loops_links"][tile, 0] - 1, extents)
    vector, registers = (_column(tables, "target", e) for e in ("vector_bytes", "registers"))
    shares: Array = nbytes / float(64 * vector * 256 * registers)
    return shares


def _progress(tables: Mapping[str, Array]) -> Array:
    """The columns `_PROGRESS`, which say how far each stage has been scheduled."""
    loops, owners, at = tables["loops"], tables["loops_links"][:, 0] - 1, _AT["loops"]
    found = np.zeros((len(tables["stages"]), len(_PROGRESS)))
    marks = loops[:, [at["is_vectorized"], at["is_unrolled"], at["is_parallel"], at["is_axis"]]]
    marks[:, -1] = 1 - marks[:, -1]
    rows, columns = marks.nonzero()
    found[owners[rows], columns] = 1
    is_computed = _column(tables, "stages", "is_input") == 0
    is_plain = found[:, 4] = is_computed & ~found.any(1)
    reduces = _column(tables, "stages", "is_sum") + _column(tables, "stages", "is_other_reduction")
    at_root = tables["stages_links"][:, 0] == 0
    for n, waiting in enumerate([is_plain, is_plain & at_root, is_plain * reduces], 5):
        found[np.flatnonzero(waiting)[-1:], n] = 1
    iterations = _count(_column(tables, "stages", "iterations"), 48)
    found[:, 8] = iterations / max(iterations.max(), 1)
    return found


class Reader:
    """Reads the observations of one schedule.

    Args:
        tables: A graph observation, without its padding.
        sizes: The padded sizes of its tables, by which its links are numbered.
    """

    def __init__(self, tables: Mapping[str, Array], sizes: Sizes) -> None:
        self._tables, self._first_loop = tables, 1 + sizes.stages
        self._present = np.flatnonzero(_column(tables, "loops", "is_present"))
        self._tile_shares = _tile_shares(tables)
        counts = 1, len(tables["stages"]), len(self._present), len(tables["accesses"])
        _, stages, loops, accesses = (np.arange(*e) for e in pairwise([0, *accumulate(counts)]))
        first_access = self._first_loop + sizes.loops
        self._number = np.zeros(first_access + len(accesses), np.int32)  # of a link's node here
        self._number[stages], self._number[self._first_loop + self._present] = stages, loops
        self._number[first_access:] = accesses
        self.graph = Graph(self._nodes(), *self._edges(stages, loops, accesses))

    def _nodes(self) -> Array:
        tables, at = self._tables, _AT["loops"]
        loops, parents = tables["loops"][self._present], tables["loops_links"][:, 2]
        is_split = parents[self._present] > 0
        grandparents = parents[np.where(is_split, parents[self._present] - self._first_loop, 0)]
        is_whole = loops[:, at["extent"]] == loops[:, at["full_extent"]]
        parts = (
            _PROGRAM(tables["target"][None]),
            _STAGE(np.column_stack([tables["stages"], self._tile_shares, _progress(tables)])),
            _LOOP(np.column_stack([loops, is_split, is_split & (grandparents > 0), is_whole])),
            _ACCESS(tables["accesses"]),
        )
        nodes, row, column = np.zeros((sum(map(len, parts)), NODE_WIDTH), np.uint8), 0, 0
        for part in parts:
            nodes[row : row + len(part), column : column + part.shape[1]] = part
            row, column = row + len(part), column + part.shape[1]
        return nodes

    def _edges(self, stages: Array, loops: Array, accesses: Array) -> tuple[Array, Array]:
        tables, number = self._tables, self._number
        owners, tensors = tables["accesses_links"].T
        is_read, of_loops = owners != tensors, _column(tables, "strides", "is_of_axis") == 0
        pairs = [
            (stages, np.zeros_like(stages)),
            (stages, number[tables["stages_links"][:, 0]]),
            (owners[is_read], tensors[is_read]),
            *[(loops, each) for each in number[tables["loops_links"][self._present, :2].T]],
            (accesses, owners),
            (accesses[is_read], tensors[is_read]),
            tuple(number[tables["strides_links"][of_loops].T]),
        ]
        sorts = np.arange(LINKS).repeat([len(each[0]) for each in pairs])
        edges, ends = _SORTS[sorts], np.concatenate(pairs, 1, dtype=np.int32).T
        edges[sorts == LINKS - 1, LINKS:] = _STRIDE(tables["strides"][of_loops])
        is_edge = (ends[:, 1] > 0) | (sorts == 0)  # any other link to the program means "none"
        return edges[is_edge], ends[is_edge]

    def _factors(self, sizes: Array, extent: float, stage: int) -> Array:
        """The columns `_OF_FACTOR`. The size of `"other"`, which comes last, is 0."""
        tables, found = self._tables, np.zeros((len(sizes), len(_OF_FACTOR)))
        pieces = np.ceil(extent / np.maximum(sizes, 1)) * (sizes > 0)
        found[:, 0], found[:, 1] = self._tile_shares[stage - 1] * sizes, pieces
        found[:, 2] = extent / np.maximum(pieces * sizes, 1) * (sizes > 0)
        found[:, 3] = np.frexp(sizes)[0] == 0.5
        readers = [owner for owner, each in tables["accesses_links"].tolist() if each == stage]
        for loop in _in_tile(tables):
            if (owner := tables["loops_links"][loop, 0]) != stage and owner in readers:
                size = _count(_column(tables, "loops", "extent")[loop])
                fitting = np.flatnonzero(sizes <= size if sizes[-1] else sizes == size)
                is_vector = _column(tables, "loops", "is_vectorized")[loop]
                found[fitting[-1] if len(fitting) else -1, 4 if is_vector else 5] = 1
        return found

    def question(self, tables: Mapping[str, Array]) -> Question:
        """The pending decision of an observation of this schedule."""
        subjects, choices = self._number[tables["decision_links"]], tables["choices"]
        more, is_digit = np.zeros((len(choices), 2 + len(_OF_FACTOR))), False
        more[0, 0] = more[-1, 1] = 1
        if extent := float(_count(_column(tables, "decision", "extent"))):
            sizes = _count(_column(tables, "choices", "size"))
            more[:, 2:], is_digit = self._factors(sizes, extent, subjects[1]), bool(sizes[-1])
        last_size = _column(tables, "answers", "size")[-1:].sum()
        return Question(
            _DECISION(np.append(tables["decision"], (last_size, is_digit)))[None],
            subjects[None],
            _CHOICE(np.concatenate([choices, more], 1)),
            self._number[_column(tables, "choices_links", "node")],
        )


def _offsets(parts: Sequence[Array]) -> tuple[Array, Array]:
    """Where each part starts once they are joined, and the part of each joined row."""
    counts = np.array([len(each) for each in parts])
    return np.cumsum(counts) - counts, np.arange(len(parts)).repeat(counts)


class Graphs(NamedTuple):
    """Several schedules side by side, with each edge in both directions."""

    nodes: Array
    edges: Array
    senders: Array
    receivers: Array
    programs: Array  # the first node of each schedule
    of_node: Array  # the schedule of each node

    @staticmethod
    def of(graphs: Sequence[Graph]) -> Graphs:
        nodes, edges, ends = zip(*graphs, strict=True)
        programs, of_node = _offsets(nodes)
        joined = np.concatenate(ends) + programs[_offsets(edges)[1], None]
        features = np.concatenate(nodes), np.concatenate(edges)
        return Graphs(*features, joined.ravel(), joined[:, ::-1].ravel(), programs, of_node)


class Questions(NamedTuple):
    """Several questions side by side, whose nodes are numbered as in their schedules' `Graphs`."""

    decisions: Array
    choices: Array
    programs: Array
    subjects: Array
    stages: Array
    pointers: Array
    of_choice: Array  # the question of each choice

    @staticmethod
    def of(questions: Sequence[Question], programs: Array) -> Questions:
        """`programs` has the first node of each question's schedule."""
        decisions, subjects, choices, pointers = zip(*questions, strict=True)
        of_choice, about = _offsets(choices)[1], np.concatenate(subjects).T + programs
        features = np.concatenate(decisions), np.concatenate(choices)
        named = np.concatenate(pointers) + programs[of_choice]
        return Questions(*features, programs, about[0], about[1], named, of_choice)
