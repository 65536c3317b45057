"""Questions about access patterns that several rules ask. None looks at an operator's name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.backends import BACKENDS
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.precompute import precomputed
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.errors import InputError
from metaschedule.common.native.marks import compiled
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect

ALGORITHM = "algorithm"  # the kind of a decision whose choices a search should all try
# Rough cycles of work below which threads cannot pay for their start, and above which they must.
NEVER_PARALLEL, ALWAYS_PARALLEL = 1_000, 100_000
SERIAL_WEIGHT = 3.0 * NEVER_PARALLEL  # in between, the weight of threads is the cycles


def divisors(n: int) -> tuple[int, ...]:
    low = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return tuple(sorted({*low, *(n // d for d in low)}))


def points(axes: Iterable[Var]) -> int:
    return math.prod([axis.extent for axis in axes])


def has_data_reuse(definition: Definition) -> bool:
    """Whether it is a reduction in which several results read the same element."""
    spatial = {axis for axis in definition.axes if axis.extent > 1}
    return definition.reducer is not None and any(
        not spatial.issubset(var for index in read.indices if index for var in index.vars)
        for read in definition.reads
    )


class Access(NamedTuple):
    """How a read or the write moves through its tensor: elements for each step of each loop.

    A loop that it does not use is absent. None stands for a step that is not constant.
    """

    tensor: str
    strides: dict[str, int | None]


def strides(
    indices: Sequence[Affine | None], shape: Sequence[int], wanted: Set[Var]
) -> dict[str, int | None]:
    """Those of an `Access`, for the loops in `wanted`."""
    found, pitch = dict[str, int](), math.prod(shape)
    for index, extent in zip(indices, shape, strict=True):
        pitch //= extent
        for atom, k in index.terms.items() if index else ():
            if isinstance(atom, Var):
                if atom in wanted:
                    found[atom.name] = found.get(atom.name, 0) + k * pitch
            elif not wanted.isdisjoint(atom.vars):  # a quotient and a remainder may yet join up
                flat = affine.flatten([each or affine.ZERO for each in indices], shape)
                return {var.name: flat.stride(var) for var in flat.vars if var in wanted}
    return {name: step for name, step in found.items() if step}


def accesses(draft: Draft, stage: str) -> list[Access]:
    """The write, then the reads, as if every tensor were stored whole."""
    graph, nest = draft.schedule.graph, draft.schedule.nests[stage]
    own, every = set(nest.vars), [(stage, nest.stored_at), *nest.reads]
    return [Access(name, strides(at, graph.tensor_type(name)[0], own)) for name, at in every]


def contiguous(found: Iterable[Access], outer: str, inner: str, inner_extent: int) -> bool:
    """Whether every access would see the two loops, once fused, as one even run."""
    steps = ((each.strides.get(outer, 0), each.strides.get(inner, 0)) for each in found)
    return all(step is not None and over == step * inner_extent for over, step in steps)


def ahead(draft: Draft) -> frozenset[str]:
    """The constants, and the stages that run ahead of time as things stand. A GPU has none."""
    precomputes = BACKENDS[draft.target.backend].precomputes
    return precomputed(draft.schedule.graph) if precomputes else frozenset()


def is_packed(draft: Draft, stage: str) -> bool:
    """Whether it runs ahead of time, for a stage that does not."""
    known = ahead(draft)
    return stage in known and not known.issuperset(draft.schedule.graph.wiring.readers[stage])


def evaluations(draft: Draft, stage: str) -> int:
    """How many times the stage's expression would be evaluated if it were inlined."""
    return sum(
        consumer.definition.iterations
        for consumer in draft.schedule.graph.consumers(stage)
        for read in consumer.definition.reads
        if read.tensor == stage
    )


def can_inline(draft: Draft, stage: str) -> bool:
    graph = draft.schedule.graph
    return is_legal(placement.inline, graph, graph.stages[stage])


def follower(draft: Draft, stage: str) -> str | None:
    """The one consumer of `stage`, if it reads each element once and is still free to move."""
    graph = draft.schedule.graph
    consumers = graph.consumers(stage)
    if len(consumers) != 1 or consumers[0].attachment or consumers[0].name in draft.tilings:
        return None
    if is_packed(draft, stage):  # it would then be computed in every call
        return None
    consumer, shape = consumers[0].definition, draft.definition(stage).shape
    reads = [read.indices for read in consumer.reads if read.tensor == stage]
    used = [index and index.as_var() for index, n in zip(reads[0], shape, strict=True) if n > 1]
    plain = None not in used and len(set(used)) == len(used)
    free = consumer.reducer is None or consumers[0].name in draft.combiners
    once = len(reads) == 1 and consumer.iterations == math.prod(shape)
    return consumers[0].name if plain and free and once else None


@compiled
def repays_threads(cores: int, cycles: float, jobs: int) -> bool:
    """Whether threads may make this much work any faster."""
    return cores > 1 and jobs != 1 and cycles >= NEVER_PARALLEL


def ask_parallel(stage: str, cores: int, cycles: float, jobs: int) -> Asking[bool]:
    """Whether to use threads. It is a question only where the work leaves room for doubt."""
    if not repays_threads(cores, cycles, jobs) or cycles > ALWAYS_PARALLEL:
        return repays_threads(cores, cycles, jobs)
    answer = yield Decision(
        f"{stage}.parallel", "parallel", (0, 1), (SERIAL_WEIGHT, cycles), stage,
        effect=lambda on: Effect(jobs=jobs if on else 1),
    )  # fmt: skip
    return bool(answer)


def gpu_of(draft: Draft, rule: object) -> CudaTarget:
    """The draft's target, for a rule that needs a GPU. Raises `InputError` if it is a CPU."""
    if not isinstance(draft.target, CudaTarget):
        raise InputError(f"{type(rule).__name__} is for CUDA targets, not for {draft.target}")
    return draft.target
