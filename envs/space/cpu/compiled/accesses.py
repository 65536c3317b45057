"""Questions about access patterns that several compiled rules ask."""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.bounds import stored_at
from metaschedule.codegen.compact.forms import UNEVEN, Form
from metaschedule.codegen.compact.graph import Graph, Loop, Nest, Stage
from metaschedule.common.native.marks import compiled, compiled_class, empty


@compiled_class
class Access:
    """How a read or the write moves through its tensor, if that is stored whole."""

    tensor: Stage
    strides: list[int]  # by level: elements for each step of the loop, or `UNEVEN`

    def along(self, loop: Loop) -> int:
        """0 for a loop that has been made since."""
        return self.strides[loop.level] if loop.level >= 0 else 0

    def is_strided(self, loop: Loop) -> bool:
        return self.along(loop) not in (0, 1)


@compiled
def access_at(tensor: Stage, indices: list[Form], levels: int) -> Access:
    strides = [0] * levels
    for term in forms.flattened(indices, tensor.shape).terms:
        for level in range(term.atom.outermost, term.atom.innermost + 1):
            if strides[level] != UNEVEN and term.atom.uses(level):
                strides[level] = UNEVEN if term.atom.arg else term.k
    return Access(tensor, strides)


@compiled
def accesses_of(graph: Graph, nest: Nest) -> list[Access]:
    """The write, then the reads."""
    found = [access_at(nest.stage, stored_at(nest), len(nest.loops))]
    for read in nest.reads:
        indices = [at or forms.ZERO for at in read.indices]
        found.append(access_at(graph.tensor(read.tensor), indices, len(nest.loops)))
    return found


@compiled
def contiguous(accesses: list[Access], outer: Loop, inner: Loop) -> bool:
    """Whether every access would see the two loops, once fused, as one even run."""
    for each in accesses:
        if each.along(inner) == UNEVEN or each.along(outer) != each.along(inner) * inner.extent:
            return False
    return True


@compiled
def reuse(access: Access, loops: list[Loop]) -> int:
    """How many iterations of these loops use each element."""
    count = 1
    for loop in loops:
        count *= 1 if access.along(loop) else loop.extent
    return count


@compiled
def only_read(nest: Nest, tensor: Stage) -> list[Form]:
    """The indices at which it reads a tensor, if that is one place and no gather; or else none."""
    reads = [read for read in nest.reads if read.tensor.key == tensor.name.key]
    indices = [at for at in reads[0].indices if at]
    return indices if len(reads) == 1 and len(indices) == len(reads[0].indices) else empty(Form)


@compiled
def panel_dimension(indices: list[Form], loop: Loop) -> int:
    """The one dimension that a loop walks through, a whole aligned panel at a time; or -1."""
    dims = [dim for dim, index in enumerate(indices) if index.uses(loop.level)]
    if len(dims) != 1 or indices[dims[0]].stride(loop.level) != 1:
        return -1
    for term in indices[dims[0]].terms:
        if term.k % loop.extent and not term.atom.uses(loop.level):
            return -1
    return -1 if indices[dims[0]].const % loop.extent else dims[0]


@compiled
def packs_for_free(nest: Nest, tensor: Stage, loop: Loop) -> bool:
    """Whether an operand can be cut into panels along a loop, ahead of time."""
    return tensor.is_ahead and panel_dimension(only_read(nest, tensor), loop) >= 0


@compiled
def is_packed(stage: Stage) -> bool:
    """Whether it runs ahead of time, for a stage that does not."""
    return stage.is_ahead and len([each for each in stage.readers if not each.is_ahead]) > 0
