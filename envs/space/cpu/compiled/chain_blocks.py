"""The blocks in which a chain of contractions can be computed, each with a rough cost.

Reading guide. The chain's last contraction is its *head*, and a block is a box of the head's axes.
`Outline.block` follows the index forms upstream, to the part of each stage that the box needs. A
stage is a *member* if all its readers are inside the block and little of it would be computed
twice. The parts are only estimated here, since there are many blocks to compare.

An axis is *shared* if a block that cuts it needs only a part of an earlier contraction. The last
shared axis that every operand of the head depends on is the *batch*, as the heads of an attention
or the channels of a depthwise convolution are. The other shared axes are cut into runs of *rows*.
"""

from __future__ import annotations

import math

from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.graph import Graph, Machine, Stage
from metaschedule.codegen.compact.legality import reads_of
from metaschedule.codegen.compact.terms import Read, axes_in, key_of
from metaschedule.codegen.target import LAUNCH_CYCLES
from metaschedule.common.native import memory
from metaschedule.common.native.marks import UNSET, cast, compiled, compiled_class, empty
from metaschedule.common.native.numbers import add_in_order, ceil_div, mixed, product
from metaschedule.envs.space.cpu.compiled.remembering import known, use_lasting
from metaschedule.envs.space.cpu.compiled.split_reduction import shares_operands

KEEP_BLOCK = 0.75  # of the best block's speed
MAX_RECOMPUTE = 1.6  # of a member
START_CYCLES = 50  # of a member, in each block
MAX_BLOCK_CACHES = 4  # a block's buffers should be within this many level 2 caches


@compiled_class
class Block:
    sizes: list[int]  # along each of the head's axes
    rows: int
    jobs: int = 1
    members: list[Stage] = UNSET  # consumers first
    has_contraction: bool = False  # among those
    nbytes: float = 0.0  # of the contractions' operands that it computes
    recompute: float = 1.0
    cycles: float = 0.0


@compiled_class
class Part:
    """What a block needs of one stage."""

    extents: list[int]
    readers: int = 0  # how many of the stage's readers have asked for it


@compiled
def _span(form: Form, extents: list[int]) -> int:
    """How many values an index covers, while each axis covers this many from an aligned start."""
    span = 1
    for term in form.terms:
        atom = term.atom
        if atom.arg:
            inner, by = _span(atom.arg, extents), atom.by
            straddles = inner % by > 0 and by % inner > 0
            count = ceil_div(inner, by) + straddles if atom.is_quotient else min(inner, by)
            count = by if straddles and not atom.is_quotient else count
        else:
            count = extents[-1 - atom.innermost]
        span += abs(term.k) * min(count - 1, atom.hi)
    return span


@compiled
def _cover(needed: list[int], reads: list[Read], shape: list[int], extents: list[int]) -> None:
    """Widens `needed` to what a stage's reads of one tensor cover."""
    for dim, limit in enumerate(shape):
        first, low, high = reads[0].indices[dim], 0, 0
        for read in reads:
            at = read.indices[dim]
            if at and first:
                low = min(low, at.const - first.const)
                high = max(high, at.const - first.const + _span(at, extents))
            else:
                high = limit
        needed[dim] = max(needed[dim], min(high - low, limit))


@compiled
def _work(stage: Stage, machine: Machine) -> float:
    """The cycles of the whole stage on one core."""
    definition = stage.definition
    each = max(definition.instructions, 1.0) / (machine.lanes(definition) * machine.vector_pipes)
    return definition.iterations * each


@compiled
def _traffic(nbytes: float, machine: Machine) -> float:
    """The cycles in which a core passes once over a working set."""
    missed = min(max(nbytes / machine.caches[1] - 0.5, 0.0), 1.0)
    return nbytes * (0.25 / machine.bytes_per_cycle[1] + missed / machine.bytes_per_cycle[2])


@compiled
def is_free(graph: Graph, stage: Stage) -> bool:
    """Whether it runs in every call, and no rule has placed it or changed its loops."""
    is_plain = stage.definition.stored_at is None and stage.definition.states is None
    is_taken = stage.host is not None or len(stage.relations) > 0 or graph.has_guests(stage)
    return is_plain and not is_taken and not stage.is_ahead


@compiled
def _sizes(extent: int, cores: int, unit: int) -> list[int]:
    """Those below the extent that register tiles divide, or that the cores share evenly."""
    found, size = empty(int), unit
    while size < min(extent, 512):
        add_in_order(found, size)
        if size > unit and size // 2 * 3 < extent:
            add_in_order(found, size // 2 * 3)
        size *= 2
    for parts in [cores, 2 * cores, 4 * cores]:
        size = ceil_div(extent, parts)
        step = unit if unit > 1 or size <= 16 or not extent % size else 4
        if ceil_div(size, step) * step < extent:
            add_in_order(found, ceil_div(size, step) * step)
    return found


@compiled_class
class Outline:
    """A head, with all that may join its blocks."""

    graph: Graph
    tail: list[Stage]  # the head, and the consumers that follow it
    upstream: list[Stage]  # the free stages that those depend on, consumers first
    contractions: list[int]  # by rank, whether a stage is one
    work: float = 0.0  # the cycles of all these stages on one core
    intermediate: float = 0.0  # the bytes of the contractions' operands among them
    batch: int = -1
    row_axes: list[int] = UNSET

    def _ask_for(self, parts: list[Part], stage: Stage) -> None:
        extents = parts[stage.rank].extents + stage.definition.reduce_shape
        for source in stage.sources:
            if source.scheduled and source not in self.tail:
                part = parts[source.rank]
                _cover(part.extents, reads_of(stage, source), source.shape, extents)
                part.readers += 1

    def _parts_of_tail(self, sizes: list[int]) -> list[Part]:
        parts = [Part([1] * len(stage.shape)) for stage in self.graph.stages]
        parts[self.tail[0].rank].extents = sizes
        for n in range(1, len(self.tail)):
            before, extents = self.tail[n - 1], parts[self.tail[n].rank].extents
            for dim, at in enumerate(reads_of(self.tail[n], before)[0].indices):
                axis = at.variable if at else None
                if axis and -1 - axis.innermost < len(extents):
                    extents[-1 - axis.innermost] = parts[before.rank].extents[dim]
        return parts

    def _price(self, block: Block, parts: list[Part]) -> None:
        machine = self.graph.program.machine
        touched = kept = whole = share = 0.0
        for stage in self.tail + block.members:
            extents, work = parts[stage.rank].extents, _work(stage, machine)
            whole, share = whole + work, share + work * product(extents) / product(stage.shape)
            for source in stage.sources if self.contractions[stage.rank] else stage.sources[:0]:
                needed, width = [1] * len(source.shape), source.definition.width
                inside = extents + stage.definition.reduce_shape
                _cover(needed, reads_of(stage, source), source.shape, inside)
                touched += float(product(needed)) * width
                if source in block.members:
                    block.nbytes += float(product(needed)) * width
                    kept += float(product(source.shape)) * width
        each = share + _traffic(touched + block.nbytes, machine) + START_CYCLES * len(block.members)
        each *= max(block.nbytes / (MAX_BLOCK_CACHES * machine.caches[1]), 1.0)
        block.cycles = ceil_div(block.jobs, machine.cores) * each + self.unfused(whole, kept)
        block.recompute = block.jobs * share / whole

    def unfused(self, work: float, nbytes: float) -> float:
        """The cycles of all the stages at the top level, less some work and some intermediates."""
        machine = self.graph.program.machine
        rest = 2 * max(self.intermediate - nbytes, 0.0) / machine.cores
        passes = rest / machine.bytes_per_cycle[2] + LAUNCH_CYCLES if rest else 0.0
        return (self.work - work) / machine.cores + passes

    def block(self, sizes: list[int], rows: int) -> Block:
        block, parts = Block(sizes, rows, 1, empty(Stage)), self._parts_of_tail(sizes)
        for axis, extent in enumerate(self.tail[0].shape):
            block.jobs *= ceil_div(extent, sizes[axis])
        for stage in self.tail:
            self._ask_for(parts, stage)
        for stage in self.upstream:
            part = parts[stage.rank]
            computed = float(product(part.extents)) * block.jobs
            is_inside = part.readers == len(stage.readers) and not stage.is_output
            if is_inside and computed <= MAX_RECOMPUTE * product(stage.shape):
                block.members.append(stage)
                block.has_contraction |= self.contractions[stage.rank] > 0
                self._ask_for(parts, stage)
        if block.has_contraction:
            self._price(block, parts)
        return block

    def _is_shared(self, axis: int) -> bool:
        sizes = self.tail[0].shape[:]
        if sizes[axis] == 1:
            return False
        sizes[axis] = 1
        parts = self._parts_of_tail(sizes)
        self._ask_for(parts, self.tail[0])
        for stage in self.upstream:
            part = parts[stage.rank]
            if part.readers:
                if product(part.extents) < product(stage.shape) and self.contractions[stage.rank]:
                    return True
                self._ask_for(parts, stage)
        return False

    def find_axes(self) -> None:
        head, everywhere = self.tail[0], -1
        for read in head.definition.reads:
            used = 0
            for at in read.indices:
                used |= axes_in(at) if at else 0
            everywhere &= used
        shared = [axis for axis in range(len(head.shape)) if self._is_shared(axis)]
        for axis in shared:
            self.batch = axis if everywhere >> axis & 1 else self.batch
        self.row_axes = [axis for axis in shared if axis != self.batch]

    def _sizes_along(self, axis: int) -> list[int]:
        head, machine = self.tail[0], self.graph.program.machine
        unit = machine.lanes(head.definition) if axis == len(head.shape) - 1 else 1
        return _sizes(head.shape[axis], machine.cores, unit)

    def _with_each_batch(self, sizes: list[int], rows: int, found: list[Block]) -> None:
        for size in self._sizes_along(self.batch) if self.batch >= 0 else empty(int):
            cut = sizes[:]
            cut[self.batch] = size
            found.append(self.block(cut, rows))
        found.append(self.block(sizes, rows))

    def key(self) -> int:
        """A hash of all that the blocks depend on."""
        machine, key = self.graph.program.machine, len(self.tail)
        for each in [machine.cores, machine.vector_bytes, machine.vector_pipes, machine.caches[1]]:
            key = mixed(key, each)
        for stage in self.tail + self.upstream:
            own, is_contraction = stage.definition, self.contractions[stage.rank]
            numbers = [stage.name.key, len(stage.readers), int(stage.is_output), is_contraction]
            numbers = numbers + [own.wide, int(8 * own.instructions)] + own.shape + own.reduce_shape
            for source in stage.sources:
                numbers = numbers + source.shape + [source.definition.width, int(source.is_ahead)]
            for each in numbers + [key_of(read.tensor, read.indices) for read in own.reads]:
                key = mixed(key, each)
        return mixed(key, int(self.intermediate))

    def all_blocks(self) -> list[Block]:
        """Those that hold another contraction, by their rows and then by their batch."""
        shape, found, rows = self.tail[0].shape, empty(Block), 1
        for n in range(len(self.row_axes) - 1, -1, -1):
            axis, sizes = self.row_axes[n], shape[:]
            for outer in self.row_axes[:n]:
                sizes[outer] = 1
            for size in self._sizes_along(axis):
                sizes[axis] = size
                self._with_each_batch(sizes[:], rows * size, found)
            rows *= shape[axis]
        self._with_each_batch(shape[:], rows, found)
        return [block for block in found if block.has_contraction and block.jobs > 1]


@compiled_class
class Blocks:
    items: list[Block]


@compiled
def _figures(blocks: list[Block]) -> list[Block]:
    """Copies without the members, so that they point into no other arena."""
    return [
        Block(e.sizes[:], e.rows, e.jobs, empty(Stage), True, e.nbytes, e.recompute, e.cycles)
        for e in blocks
    ]


@compiled
def good_blocks(outline: Outline) -> list[Block]:
    """Those that are nearly as fast as the best, without their members. Each thread remembers them,
    since they take longer to find than all the rest of an episode."""
    key = outline.key()
    earlier = use_lasting()
    slot = known(key)
    if not slot.value:
        lasting = memory.use(earlier)
        blocks, least = outline.all_blocks(), math.inf
        for block in blocks:
            least = min(least, block.cycles)
        kept = [block for block in blocks if KEEP_BLOCK * block.cycles <= least]
        memory.use(lasting)
        slot.value = cast(int, Blocks(_figures(kept)))
    memory.use(earlier)
    return _figures(cast(Blocks, slot.value).items)


@compiled
def outline_of(graph: Graph, tail: list[Stage]) -> Outline | None:
    """None if no other contraction leads up to the head."""
    machine, is_needed = graph.program.machine, [0] * len(graph.stages)
    made, count = Outline(graph, tail, empty(Stage), [0] * len(graph.stages)), 0
    for stage in graph.stages[::-1]:
        if stage in tail or (is_needed[stage.rank] and is_free(graph, stage)):
            made.contractions[stage.rank] = int(shares_operands(stage))
            made.work += _work(stage, machine)
            count += made.contractions[stage.rank]
            if stage not in tail:
                made.upstream.append(stage)
            for source in [each for each in stage.sources if each.scheduled and not each.is_ahead]:
                is_needed[source.rank] = 1
                nbytes = float(product(source.shape)) * source.definition.width
                made.intermediate += nbytes * made.contractions[stage.rank]
    if count < 2:
        return None
    made.find_axes()
    return made
