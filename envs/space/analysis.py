"""Questions about access patterns that several rules ask. None looks at an operator's name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence, Set
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.schedule.bounds import Nest
from metaschedule.codegen.schedule.stage import Loops
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.errors import InputError
from metaschedule.envs.space.constants import ahead, is_packed
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.workloads.compiling import Schedule

# Rough cycles of work below which threads cannot pay for their start, and above which they must.
NEVER_PARALLEL, ALWAYS_PARALLEL = 1_000, 100_000


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def fill(extent: int, step: int) -> float:
    """The share of `extent`, rounded up to whole steps, that is real."""
    return extent / (ceil_div(extent, step) * step)


@lru_cache(maxsize=4096)
def divisors(n: int) -> tuple[int, ...]:
    low = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return tuple(sorted({*low, *(n // d for d in low)}))


def points(axes: Iterable[Var]) -> int:
    return math.prod([axis.extent for axis in axes])


@lru_cache(maxsize=4096)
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

    def __hash__(self) -> int:
        return hash(tuple(self.strides.values()))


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


@lru_cache(maxsize=1024)
def _accesses(nest: Nest, shapes: tuple[tuple[int, ...], ...]) -> tuple[Access, ...]:
    own = set(nest.vars)
    written = nest.stage.name, nest.stored_at
    pairs = zip([written, *nest.reads], shapes, strict=True)
    return tuple([Access(tensor, strides(at, shape, own)) for (tensor, at), shape in pairs])


def accesses(draft: Draft, stage: str) -> tuple[Access, ...]:
    """The write, then the reads, as if every tensor were stored whole."""
    graph, nest = draft.schedule.graph, draft.schedule.nests[stage]
    tensors = [stage, *[read.tensor for read in nest.reads]]
    return _accesses(nest, tuple([graph.tensor_type(tensor)[0] for tensor in tensors]))


def panel_dimension(indices: Sequence[Affine], var: Var) -> int | None:
    """The one dimension that `var` walks through, a whole aligned panel at a time."""
    dims = [dim for dim, index in enumerate(indices) if var in index.vars]
    if len(dims) != 1 or indices[dims[0]].stride(var) != 1:
        return None
    index = indices[dims[0]]
    others = [index.const, *(k for atom, k in index.terms.items() if atom is not var)]
    return dims[0] if all(k % var.extent == 0 for k in others) else None


def only_read(nest: Nest, tensor: str) -> list[Affine] | None:
    """The indices at which it reads `tensor`, if that is one place, and no gather."""
    first, *others = (read.indices for read in nest.reads if read.tensor == tensor)
    indices = [index for index in first if index is not None]
    return None if others or len(indices) < len(first) else indices


def packs_for_free(draft: Draft, stage: str, tensor: str, loop: str) -> bool:
    """Whether an operand can be cut into panels along `loop`, ahead of time."""
    if tensor not in ahead(draft):
        return False
    nest = draft.schedule.nests[stage]
    indices, var = only_read(nest, tensor), nest.vars[nest.stage.position(loop)]
    return indices is not None and panel_dimension(indices, var) is not None


def contiguous(found: Iterable[Access], outer: str, inner: str, inner_extent: int) -> bool:
    """Whether every access would see the two loops, once fused, as one even run."""
    steps = ((each.strides.get(outer, 0), each.strides.get(inner, 0)) for each in found)
    return all(step is not None and over == step * inner_extent for over, step in steps)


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


@lru_cache(maxsize=4096)
def _completed(loops: Loops, order: tuple[str, ...]) -> list[str] | None:
    summed = [loop.name for loop in loops if loop.reduces]
    early = [loop.name for loop in loops if loop.name not in order and not loop.reduces]
    cut = next((n for n, loop in enumerate(order) if loop in summed), len(order))
    whole = [*early, *order[:cut], *[e for e in summed if e not in order], *order[cut:]]
    return None if whole == [loop.name for loop in loops] else whole


def arrange(schedule: Schedule, stage: str, order: list[str]) -> None:
    """Puts loops in `order`. The rest have one iteration, and go where they get in nobody's way:
    outermost, or next to the other reduction loops."""
    if whole := _completed(schedule.graph.stages[stage].loops, tuple(order)):
        schedule[stage].reorder(*whole)


def ask_parallel(stage: str, cores: int, cycles: float, jobs: int) -> Asking[bool]:
    """Whether to use threads. It is a question only where the work leaves room for doubt."""
    if cores == 1 or jobs == 1 or cycles < NEVER_PARALLEL:
        return False
    if cycles > ALWAYS_PARALLEL:
        return True
    answer = yield Decision(
        f"{stage}.parallel", "parallel", (0, 1), (3 * NEVER_PARALLEL, cycles), stage,
        effect=lambda on: Effect(jobs=jobs if on else 1),
    )  # fmt: skip
    return bool(answer)


def gpu_of(draft: Draft, rule: object) -> CudaTarget:
    """The draft's target, for a rule that needs a GPU. Raises `InputError` if it is a CPU."""
    if not isinstance(draft.target, CudaTarget):
        raise InputError(f"{type(rule).__name__} is for CUDA targets, not for {draft.target}")
    return draft.target
