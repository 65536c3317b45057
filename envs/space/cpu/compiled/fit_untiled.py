"""Places each untiled stage, and fits its loops to vectors and threads."""

from __future__ import annotations

from metaschedule.codegen.compact import terms
from metaschedule.codegen.compact.bounds import nest_of
from metaschedule.codegen.compact.forms import UNEVEN
from metaschedule.codegen.compact.graph import PARALLEL, SERIAL, UNROLL, VECTOR, Loop, Stage
from metaschedule.codegen.compact.loops import Edit, edit_of
from metaschedule.codegen.compact.names import Name, word
from metaschedule.codegen.lowering import unrolling
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, fill, product
from metaschedule.envs.space.cpu.compiled import play as kinds
from metaschedule.envs.space.cpu.compiled.accesses import Access, accesses_of, contiguous
from metaschedule.envs.space.cpu.compiled.locations import (
    cycles_with_producers,
    location_question,
    may_move,
)
from metaschedule.envs.space.cpu.compiled.places import is_movable, move
from metaschedule.envs.space.cpu.compiled.play import (
    Play,
    Question,
    Tiling,
    ask,
    ask_parallel,
    question_on,
    recall,
)

JOBS_PER_CORE = 8
TRANSPOSE_ROWS = 4  # the back end transposes this many neighbours at a time in registers


@compiled
def _side_question(stage: Stage, side: int) -> Question:
    question = question_on(stage, word(".tile"), kinds.TILE, side)
    question.is_weighted = question.has_effects = False
    for size in [n for n in [16, 32, 64, 256] if n < side] + [side]:
        question.offer(size, 1.0)
    return question


@compiled
def _vectors_question(stage: Stage) -> Question:
    question = question_on(stage, word(".vectors"), kinds.VECTOR)
    for count, weight in ((1, 1.0), (2, 2.0), (4, 2.0), (8, 1.0)):
        option = question.offer(count, weight)
        option.vector_use, option.accumulators = 1, count
    return question


@compiled_class
class Fitter:
    """The lists have the loops of several iterations, in the order that they will have."""

    play: Play
    stage: Stage
    edit: Edit
    accesses: list[Access]
    lanes: int
    is_pack: bool
    settled: list[Loop]  # the outermost, which `FuseChains` has made
    outer: list[Loop]
    summed: list[Loop]
    inner: list[Loop]

    def split(self, loop: Loop, factor: int, outer: list[Loop]) -> Loop:
        """Returns the inner loop. The outer, if one is needed, is added to that list."""
        if factor >= loop.extent:
            return loop
        first, second = self.edit.split(loop, factor)
        outer.append(first)
        return second

    def vector_loop(self) -> Loop:
        """Takes the innermost loop, joined with those before it if it is too ragged alone."""
        run, shape = [self.outer.pop()], self.stage.definition.shape
        # Another stage's buffer may yet shrink to a box, in which the run would be broken.
        producers = [each for each in self.stage.sources if each.scheduled and not each.is_ahead]
        joins = not producers and not self.summed
        while (
            len(self.outer) and joins and fill(product([e.extent for e in run]), self.lanes) < 0.9
        ):
            is_whole = run[0].slot < len(shape) and run[0].extent == shape[run[0].slot]
            if not is_whole or not contiguous(self.accesses, self.outer[-1], run[0]):
                break
            run = [self.outer.pop()] + run
        self.edit.arrange(self.settled + self.outer + self.summed + run)
        return self.edit.fuse(run)

    def across(self, vector: Loop) -> Loop | None:
        """The loop along which an access runs that the vector loop takes in strides."""
        for access in self.accesses:
            for loop in self.outer:
                if access.is_strided(vector) and access.along(loop) == 1:
                    return loop
        return None

    def transpose(self, vector: Loop, across: Loop) -> None:
        side, play = across.extent, self.play
        if not self.stage.host and not self.is_pack:
            side = (recall(play) or ask(play, _side_question(self.stage, side))).value
        self.outer.pop(self.outer.index(across))
        rest = self.split(across, side, self.outer)
        vector = self.split(
            vector, 4 * self.lanes if self.is_pack else max(self.lanes, 16), self.outer
        )
        rows = self.split(rest, TRANSPOSE_ROWS, self.inner)
        self.edit.mark(rows, UNROLL)
        self.inner = self.inner + [rows, vector]

    def _source_stride(self, loop: Loop) -> int:
        stride = self.accesses[1].along(loop)
        return 0 if stride == UNEVEN else abs(stride)

    def _is_cut(self, loop: Loop) -> bool:
        """Whether it is an axis of which a chain's block has only a part."""
        shape = self.stage.definition.shape
        is_axis = self.play.job.chain is not None and loop.slot < len(shape)
        return is_axis and loop.extent < shape[loop.slot]

    def stream(self, vector: Loop) -> None:
        """Cuts a long vector loop into steps of a few vectors."""
        outer, play, count = self.outer, self.play, 4
        for n in range(len(outer) if self.is_pack else 0):  # it reads its source in order
            while n and self._source_stride(outer[n]) > self._source_stride(outer[n - 1]):
                outer[n - 1], outer[n], n = outer[n], outer[n - 1], n - 1
        if not unrolling.unrolls_vectors(vector.extent, self.lanes):
            if not self.stage.host or self.stage.definition.has(terms.TRANSCENDENTAL):
                count = (recall(play) or ask(play, _vectors_question(self.stage))).value
            while count > 1 and self._is_cut(vector) and vector.extent % (count * self.lanes):
                count -= 1  # a tail would widen what the producers compute for each block
            vector = self.split(vector, count * self.lanes, outer)
        self.inner = [vector]

    def parallelize(self) -> None:
        """Fuses outer loops until there are jobs enough, splitting the last if it has too many."""
        play, stage, cores = self.play, self.stage, self.play.machine.cores
        most, wanted = product([loop.extent for loop in self.outer]), JOBS_PER_CORE * cores
        if not ask_parallel(play, stage, cycles_with_producers(play, stage), most):
            return
        loops, has_producers = empty(Loop), len([e for e in stage.sources if may_move(play, e)]) > 0
        for loop in self.outer:
            jobs = product([each.extent for each in loops])
            if jobs >= wanted or (len(loops) and has_producers and fill(jobs, cores) > 0.9):
                break
            if len(loops) and jobs * loop.extent > 4 * wanted:
                self.split(loop, loop.extent // ceil_div(2 * wanted, jobs), loops)
            else:
                loops.append(loop)
        self.edit.mark(self.edit.fuse(loops), PARALLEL)

    def fit(self) -> None:
        # Partial results that lie side by side are added up as one vector, and need no other.
        combines = len(self.summed) > 0 and self.stage.name.key in self.play.notes.combiners
        if len(self.outer) and not (combines and self.accesses[1].along(self.summed[-1]) == 1):
            vector = self.vector_loop()
            across = self.across(vector)
            if across and not self.summed:
                self.transpose(vector, across)
            else:
                self.stream(vector)
        self.edit.arrange(self.settled + self.outer + self.summed + self.inner)
        chain = self.play.job.chain
        if chain and chain.head is self.stage:
            if ask_parallel(self.play, self.stage, chain.cycles, self.settled[0].extent):
                self.edit.mark(self.settled[0], PARALLEL)
        elif not self.stage.host:
            self.parallelize()
        if self.inner:
            self.edit.mark(self.inner[-1], VECTOR)
        if combines and self.summed[-1].extent <= unrolling.MAX_FOLD:
            self.edit.mark(self.summed[-1], UNROLL)
        self.edit.commit(self.play.graph)


@compiled
def fit_untiled(play: Play, stage: Stage) -> None:
    """The rule `FitUntiledStages`."""
    is_pack = stage.name.key in play.notes.packs
    if not play.phase:
        if play.notes.tiling(stage):
            return
        if is_movable(play, stage) and not is_pack and not play.job.settled:
            answer = recall(play) or ask(play, location_question(play, stage))
            if not move(play.graph, stage, answer):
                return
        play.settle()
    if not [loop for loop in stage.loops if loop.kind != SERIAL]:
        nest, play.is_silent = nest_of(play.graph, stage), stage.is_ahead
        loops = [loop for loop in nest.own if loop.extent > 1]
        settled, loops = loops[: play.job.settled], loops[play.job.settled :]
        spatial, summed = [e for e in loops if not e.reduces], [e for e in loops if e.reduces]
        accesses, lanes = accesses_of(play.graph, nest), play.machine.lanes(stage.definition)
        edit, inner = edit_of(nest), empty(Loop)
        Fitter(play, stage, edit, accesses, lanes, is_pack, settled, spatial, summed, inner).fit()
    if play.job.chain:  # later rules leave it alone
        play.note_tiling(Tiling(stage.name, stage.name, empty(Name), None, empty(Name)))
