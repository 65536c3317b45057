"""Chooses the sizes of the graph observation, and pads its tables to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, whole_number
from metaschedule.envs.episode import Episode
from metaschedule.envs.graph import question
from metaschedule.envs.graph.columns import COLUMNS, TargetRow, scaled
from metaschedule.envs.graph.schedule import nodes_of, table
from metaschedule.envs.graph.sizes import FOR_DATASETS, FOR_FUNCTIONS, Sizes, needed
from metaschedule.envs.remembering import remembered
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.presets import RuleSet

MOST_ROWS = 2**20


@dataclass(frozen=True)
class GraphObservation:
    """The observation `"graph"`, with tables of the sizes that you give.

    A size that is left out is the default: one that suits all the built-in datasets, or `generate`
    if `workload` is a function. It is doubled until the environment's workloads fit.

    Attributes:
        stages: The rows for stages and inputs.
        loops: The rows for loops, with those that have been split or fused.
        accesses: The rows for accesses.
        strides: The rows for edges from an access to a loop that it moves with.
        answers: The rows for the answers so far.
        COLUMNS: For each array of features or links, the names of its columns.

    Raises:
        InputError: A size is not a whole number from 1 to 1,048,576.
    """

    stages: int | None = None
    loops: int | None = None
    accesses: int | None = None
    strides: int | None = None
    answers: int | None = None
    COLUMNS: ClassVar[Mapping[str, tuple[str, ...]]] = MappingProxyType(COLUMNS)

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            if size is not None and whole_number(name, size) > MOST_ROWS:
                raise InputError(f"{name} must be at most {MOST_ROWS:,}, got {size}")


def sized_like(space: spaces.Space[Any]) -> GraphObservation:
    """The sizes of a graph observation's space, as far as it has their tables."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    shapes = {name: parts[name].shape for name in Sizes._fields if name in parts}
    return GraphObservation(**{name: shape[0] for name, shape in shapes.items() if shape})


@lru_cache(maxsize=1024)
def _target(workload: Workload, target: Target) -> Array:
    near, far, shared = target.on_chip_bytes
    row = TargetRow(
        is_gpu=target.backend == "cuda",
        is_arm=target.arch == "aarch64",
        vector_bytes=target.vector_bytes / 64,
        registers=target.registers / 256,
        vector_pipes=target.vector_pipes / 4,
        parallel_units=scaled(target.parallel_units, 10),
        hertz=target.hertz / 8e9,
        l1_bytes=scaled(near, 32),
        l2_bytes=scaled(far, 32),
        l3_bytes=scaled(shared, 32),
        memory_bandwidth=scaled(target.bytes_per_cycle(3), 8),
        workload_flops=scaled(workload.flops, 48),
        workload_bytes=scaled(workload.nbytes, 40),
        roofline_nanoseconds=scaled(target.roofline_seconds(workload) * 1e9, 40),
    )
    found: Array = table("target", [row])[0]
    return found


def unpadded(episode: Episode, sizes: Sizes, is_open: bool) -> dict[str, Array]:
    """The rows in use, which must not be changed. Links are numbered as if padded to `sizes`."""
    workload, target = episode.space.workload, episode.space.target
    nodes = nodes_of(episode.nests, target, sizes)
    asked = question.tables_of(nodes, episode, is_open)
    return {**nodes.tables, **asked, "target": _target(workload, target)}


class GraphObserver:
    """Observes the environments that have these workloads and rules.

    Args:
        wanted: The sizes that a user has set.
        workloads: None if a function makes them.
        rules: None if only the space is wanted.
    """

    def __init__(
        self, wanted: GraphObservation, workloads: Sequence[Workload] | None, rules: RuleSet | None
    ) -> None:
        self.is_open = rules is not None and rules.is_open
        sizes = (FOR_FUNCTIONS if workloads is None else FOR_DATASETS)._asdict()
        for workload in workloads or ():
            for name, count in needed(workload, self.is_open)._asdict().items():
                while sizes[name] < min(count, MOST_ROWS // 2 + 1):
                    sizes[name] *= 2
        self.sizes = Sizes(**sizes | {k: int(v) for k, v in asdict(wanted).items() if v})
        self.rows = self.sizes._asdict() | {"choices": ACTIONS}
        last_node = self.sizes.stages + self.sizes.loops + self.sizes.accesses
        boxes: dict[str, Any] = {
            f"{name}_mask": spaces.Box(0, 1, (count,), np.bool_)
            for name, count in self.rows.items()
        }
        for key, columns in COLUMNS.items():
            count = self.rows.get(key.removesuffix("_links"))
            shape = (count, len(columns)) if count else (len(columns),)
            if key.endswith("_links"):
                boxes[key] = spaces.Box(0, last_node, shape, np.int32)
            else:
                boxes[key] = spaces.Box(0, 1, shape, np.float32)
        self.space = spaces.Dict(dict(sorted(boxes.items())))
        self._arrays = [(key, box.shape, box.dtype) for key, box in sorted(boxes.items())]

    def _refuse(self, workload: Workload, counts: Mapping[str, int], verb: str) -> None:
        if over := {name: count for name, count in counts.items() if count > self.rows[name]}:
            needs = ", ".join(f"{n} {name} (it has {self.rows[name]})" for name, n in over.items())
            sizes = ", ".join(f"{name}={count}" for name, count in over.items())
            raise InputError(
                f"the graph observation is too small: {workload} {verb} rows for {needs}; "
                f"make the environment with observation=ms.GraphObservation({sizes}), or larger"
            )

    def admit(self, workload: Workload) -> None:
        """Raises `InputError` if an episode on the workload might not fit."""
        self._refuse(workload, needed(workload, self.is_open)._asdict(), "may need")

    def _write(self, episode: Episode, arrays: Mapping[str, Array]) -> None:
        tables = remembered(unpadded, episode, self.sizes, self.is_open)
        counts = {name: len(tables.get(name, ())) for name in self.rows}
        self._refuse(episode.space.workload, counts, "is scheduled so that it needs")
        for key, rows in tables.items():
            arrays[key][: len(rows)] = rows
        for name, count in counts.items():
            arrays[f"{name}_mask"][:count] = True

    def observe(self, env: Any) -> dict[str, Array]:
        found = {key: np.zeros(shape, dtype) for key, shape, dtype in self._arrays}
        self._write(env.episode, found)
        return found

    def observe_all(self, envs: Sequence[Any]) -> dict[str, Array]:
        """Writes a batch in place, so that its padding is never touched."""
        found = {key: np.zeros((len(envs), *shape), dtype) for key, shape, dtype in self._arrays}
        for n, env in enumerate(envs):
            self._write(env.episode, {key: each[n] for key, each in found.items()})
        return found
