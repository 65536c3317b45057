"""Moves on a schedule: one primitive, or a few that are seldom met together by chance.

A move gets the schedule `s`, one of its stages, and dice. It aims at what is legal, but need not
hit. It ends at the first refusal.
"""

from metaschedule.codegen.language.words import KINDS, byte_product
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.padding import inside_border
from metaschedule.codegen.schedule.primitives import narrow_types, placement
from metaschedule.codegen.schedule.primitives.winograd import convolution

from .convolutions import is_continuous
from .intrinsics import ELEMENTS
from .script import Code, Refused

FACTORS = (2, 3, 4, 4, 5, 7, 8, 8, 16, 1, 17, 32)
MOVES = {"cpu": {}, "cuda": {}}
OPENINGS = {"cpu": {}, "cuda": {}}  # for a reduction that has not been scheduled yet


def move(cpu, cuda=None, table=MOVES):
    """Gives a move its weight on each back end."""

    def add(function):
        table["cpu"][function], table["cuda"][function] = cpu, cpu if cuda is None else cuda
        return function

    return add


def one(dice, options):
    if not options:
        raise Refused
    return dice.pick(options)


def state(s, stage):
    if stage.name not in s.stages:
        raise Refused
    return s.graph.stages[stage.name]


def plain(s, stage, reduces=None):
    """The loops that have no kind yet: all, or those of reductions, or the others."""
    loops = state(s, stage).loops
    return [e.name for e in loops if e.kind == "serial" and reduces in (None, e.reduces)]


def a_loop(s, stage, dice, reduces=None):
    """Mostly one that is plain, and runs more than once."""
    if dice.chance(0.08):
        return one(dice, stage.loops)
    loops, extents = plain(s, stage, reduces), stage.extents
    return one(dice, [name for name in loops if extents[name] > 1] or loops)


def a_factor(stage, loop, dice):
    extent = stage.extents[loop]
    return dice.pick(FACTORS if dice.chance(0.2) else [n for n in FACTORS if n < extent] or [2])


def cut(stage, loop, dice):
    return stage.split(loop, factor=a_factor(stage, loop, dice))


def a_scope(dice):
    return dice.pick(["global", "local", "local", "shared"])


def aimed(s, stage, dice, suits):
    """Mostly a stage that suits the move: this one, if it does."""
    if dice.chance(0.1) or suits(state(s, stage)):
        return stage
    return s[one(dice, [name for name, each in s.graph.stages.items() if suits(each)])]


def a_reduction(s, stage, dice):
    return aimed(s, stage, dice, lambda each: each.definition.reduce_axes)


def is_inner(s, each):
    return each.name not in s.graph.outputs


def producers(s, stage):
    return [name for name in state(s, stage).definition.sources if name in s.stages]


def consumers(s, stage):
    return [each.name for each in s.graph.consumers(stage.name)]


def attach(s, stage, dice, after, also=None):
    """At any loop of a neighbour, or of what a neighbour is inside, which is mostly legal.

    `also` may raise `Illegal` for a graph in which a place is legal, but not wanted.
    """
    hosts = producers(s, stage) if after else consumers(s, stage)
    for host in hosts:
        if (place := s.graph.stages[host].attachment) and place.host not in hosts:
            hosts.append(place.host)
    places = [(host, loop) for host in hosts for loop in s[host].loops]

    def try_out(place):
        graph = placement.attach(s.graph, state(s, stage), placement.Attachment(*place, after))
        return also and also(graph)

    legal = (e for e in dice.shuffled(places)[:6] if is_legal(try_out, e))
    place = not dice.chance(0.1) and next(legal, None)
    if also and not place and dice.chance(0.8):
        raise Refused
    (stage.reverse_compute_at if after else stage.compute_at)(*place or one(dice, places))


@move(7)
def split(s, stage, dice):
    loop = a_loop(s, stage, dice)
    factor = a_factor(stage, loop, dice)
    ways = [{"factor": factor}] * 4 + [
        {"nparts": factor},
        {"factors": [dice.between(1, 3), factor]},
    ]
    stage.split(loop, **dice.pick(ways))


@move(3)
def fuse(s, stage, dice):
    loops = stage.loops
    start = dice.between(0, max(len(loops) - 2, 0))
    fused = stage.fuse(*loops[start : start + dice.pick([2, 2, 2, 2, 3, 3, 1, 0])])
    if dice.chance(0.5):
        cut(stage, fused, dice)


@move(4)
def reorder(s, stage, dice):
    stage.reorder(*dice.some(stage.loops, 2)[::-1])


@move(1.5)
def tile(s, stage, dice):
    x = a_loop(s, stage, dice)
    y = one(dice, [name for name in plain(s, stage) if name != x] or [x])
    stage.tile(x, y, a_factor(stage, x, dice), a_factor(stage, y, dice))


@move(2, 0.05)
def parallel(s, stage, dice):
    stage.parallel(a_loop(s, stage, dice, reduces=False))


@move(4, 2.5)
def vectorize(s, stage, dice):
    loop = a_loop(s, stage, dice, reduces=False)
    if dice.chance(0.6):
        loop = (plain(s, stage, reduces=False) or [loop])[-1]
    stage.vectorize(cut(stage, loop, dice)[1] if dice.chance(0.4) else loop)


@move(3, 2)
def unroll(s, stage, dice):
    loop = a_loop(s, stage, dice)
    if stage.extents[loop] > 8 or dice.chance(0.3):
        stage.unroll(loop, factor=dice.between(1, 4))
    else:
        stage.unroll(loop)


@move(6)
def compute_at(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: is_inner(s, each))
    if dice.chance(0.4):
        split(s, s[one(dice, consumers(s, stage))], dice)
    attach(s, stage, dice, after=False)


@move(6)
def reverse_compute_at(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: producers(s, each))
    if dice.chance(0.4):
        dice.pick([split, fuse])(s, s[one(dice, producers(s, stage))], dice)
    attach(s, stage, dice, after=True)


@move(1.5)
def attach_all_producers(s, stage, dice):
    """Consumers first, which is the only way to the top of a diamond."""
    stage = aimed(s, stage, dice, lambda each: producers(s, each))
    inside = {stage.name}
    for name in reversed(s.stages):
        if is_inner(s, s[name]) and inside.issuperset(consumers(s, s[name])):
            attach(s, s[name], dice, after=False)
            inside.add(name)


@move(1)
def attach_all_consumers(s, stage, dice):
    """So that the stage's buffer shrinks."""
    stage = aimed(s, stage, dice, lambda each: consumers(s, each))
    for name in consumers(s, stage):
        s[name].reverse_compute_at(stage.name, one(dice, stage.loops[: dice.between(1, 4)]))


@move(1)
def attach_anywhere(s, stage, dice):
    host = dice.pick(s.stages)
    dice.pick([stage.compute_at, stage.reverse_compute_at])(host, one(dice, s[host].loops))


@move(0.4)
def compute_root(s, stage, dice):
    stage.compute_root()


@move(1)
def compute_inline(s, stage, dice):
    stage = aimed(s, stage, dice, lambda e: is_inner(s, e) and not e.definition.reduce_axes)
    stage.compute_inline()


@move(1)
def reverse_compute_inline(s, stage, dice):
    stage = aimed(s, stage, dice, lambda e: is_legal(placement.reverse_inline, s.graph, e))
    stage.reverse_compute_inline()


@move(1.2)
def decompose_reduction(s, stage, dice):
    stage = a_reduction(s, stage, dice)
    stage.decompose_reduction(one(dice, stage.loops[: dice.between(1, 4)]))


@move(1.5, 1)
def cache_read(s, stage, dice):
    tensor = one(dice, state(s, stage).definition.sources)
    readers = dice.some(consumers(s, s[tensor])) if dice.chance(0.4) else [stage.name]
    cache = s[s.cache_read(tensor, a_scope(dice), readers)]
    if dice.chance(0.3):
        transform_layout(s, cache, dice)
    if dice.chance(0.8):
        attach(s, cache, dice, after=False)


@move(1.5)
def cache_write(s, stage, dice):
    cache = s[s.cache_write(stage.name, a_scope(dice))]
    if dice.chance(0.8):
        after = dice.chance(0.6)
        attach(s, stage if after else cache, dice, after)


@move(1.5)
def rfactor(s, stage, dice):
    stage = a_reduction(s, stage, dice)
    loop = a_loop(s, stage, dice, reduces=True)
    loop = dice.pick(cut(stage, loop, dice)) if dice.chance(0.6) else loop
    partial = s[s.rfactor(stage.name, loop, factor_axis=dice.pick([0, -1, -1, 1, -2]))]
    if dice.chance(0.4):
        attach(s, partial, dice, after=False)


@move(1.5)
def transform_layout(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: each.is_untouched and is_inner(s, each))
    shape = state(s, stage).definition.shape
    names = [f"a{dim}" for dim in range(len(shape))]
    indices, dim, by = list(names), one(dice, range(len(shape))), dice.pick([2, 3, 4, 8])
    a, b, size = names[dim], names[dim - 1], shape[dim]
    flat = f"({b} * {size + dice.between(0, 1)} + {a})"
    blocked = f"({a} + {dice.between(0, 2)})"
    merges = dim > 0 and dice.chance(0.25)
    if merges:
        ways = [[flat], [f"{flat} // {by}", f"{flat} % {by}"]]
    else:
        ways = [[f"{each} // {by}", f"{each} % {by}"] for each in (a, a, a, a, blocked)]
        ways += [[a], [f"{size - 1} - {a}"], [f"{a} * 2 + 1"], [f"{a} + {b}"], [f"{a} % {by}"]]
    indices[dim - merges : dim + 1] = dice.pick(ways)
    new = ", ".join(dice.shuffled(indices))
    stage.transform_layout(Code(f"lambda {', '.join(names)}: [{new}]"))


@move(0.7, 1.5)
def set_scope(s, stage, dice):
    stage.set_scope("fragment" if dice.chance(0.05) else a_scope(dice))


@move(0.8)
def storage_align(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: is_inner(s, each))
    factor = dice.pick([2, 4, 8, 3, 32])
    axis = one(dice, state(s, stage).definition.axes).name
    stage.storage_align(axis, factor, dice.between(0, min(factor, 4)))


@move(0.6)
def set_axis_separators(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: is_inner(s, each) and each.definition.axes[1:])
    axes = state(s, stage).definition.axes
    dims = sorted(dice.some(range(1, len(axes))))
    stage.set_axis_separators([dice.pick([dim, axes[dim].name]) for dim in dims])


@move(0.8, 0.05)
def prefetch(s, stage, dice):
    tensor = dice.pick([*state(s, stage).definition.sources, stage.name])
    stage.prefetch(tensor, one(dice, stage.loops), dice.pick([1, 2, 3, 40]))


@move(3)
def rolling_buffer(s, stage, dice):
    """Mostly of a stage whose consumers read it at several points."""

    def overlaps(each):
        readers = [e.definition for e in s.graph.consumers(each.name)]
        reads = [read for e in readers for read in e.reads if read.tensor == each.name]
        sums = [index for read in reads for index in read.indices if index and index.vars[1:]]
        return is_inner(s, each) and (reads[1:] or sums)

    stage = aimed(s, s[dice.pick(s.stages)], dice, overlaps)

    def rolls(graph):
        LoopNest(graph)[stage.name].rolling_window()

    attach(s, stage, dice, after=False, also=rolls)
    stage.rolling_buffer()


@move(0.8)
def pragma(s, stage, dice):
    loop = one(dice, stage.loops)
    stage.pragma(loop, "auto_unroll_max_step", dice.pick([4, 8, 16, 0]))
    if dice.chance(0.4):
        stage.pragma(dice.pick([loop, *stage.loops]), "unroll_explicit", dice.between(0, 1))


@move(2, 0.05)
def pragmas_of_a_model(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: inside_border(s.graph, each.name))
    for key in ("skip_padding", "stream_constants"):
        stage.pragma(one(dice, stage.loops[: dice.pick([1, 1, 9])]), key)


@move(1)
def create_group(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: is_inner(s, each) and producers(s, each))
    inputs = dice.some(state(s, stage).definition.sources) if dice.chance(0.3) else []
    group = s[s.create_group([stage.name], inputs, include_inputs=dice.chance(0.5)).name]
    host = one(dice, consumers(s, stage))
    group.compute_at(host, one(dice, s[host].loops))
    if dice.chance(0.2):
        group.compute_root()


@move(0.05)
def normalize(s, stage, dice):
    s.normalize()


@move(0.5, 0.02)
@move(1.5, 0, OPENINGS)
def product_intrinsic(s, stage, dice):
    stage = aimed(s, stage, dice, lambda e: e.definition.reduce_axes and "mul" in e.definition.ops)
    if stage.loops[3:] or dice.chance(0.6):
        stage = s[s.to_gemm(stage.name)[2]]
    if (dtype := state(s, stage).definition.dtype) not in ELEMENTS or len(stage.loops) < 3:
        raise Refused
    sizes = dice.pick([(2, 3, 1), (2, 2, 2)])
    pairs = [stage.split(e, factor=n) for e, n in zip(stage.loops[-3:], sizes, strict=True)]
    outer, inner = map(dice.shuffled, zip(*pairs, strict=True))
    stage.reorder(*outer, *inner)
    stage.tensorize(inner[0], Code(f"intrinsics.product{(*sizes, dtype)}"))


@move(0.5, 0.02)
def copy_intrinsic(s, stage, dice):
    tensor = one(dice, state(s, stage).definition.sources)
    shape, dtype = s.graph.tensor_type(tensor)
    if dtype not in ELEMENTS or len(shape) < 2:
        raise Refused
    cache = s[s.cache_read(tensor, a_scope(dice), [stage.name])]
    if dice.chance(0.6):
        attach(s, cache, dice, after=False)
    first = cache.tile(*cache.loops[-2:], 2, 3)[2]
    cache.tensorize(first, Code(f"intrinsics.copy(2, 3, {dtype!r})"))


@move(0.8)
def reindex(s, stage, dice):
    stage.reindex(tensor := one(dice, producers(s, stage)))
    if dice.chance(0.7):
        stage.reverse_compute_at(tensor, one(dice, s[tensor].loops))


@move(0.4)
@move(1, table=OPENINGS)
def to_gemm(s, stage, dice):
    stage = a_reduction(s, stage, dice)
    *_, product = s.to_gemm(stage.name, [dice.pick([1, 2, 4, 5, 8]) for _ in "mnk"])
    if dice.chance(0.6):
        stage.reindex(product)
        stage.reverse_compute_at(product, cut(s[product], dice.pick("mn"), dice)[0])


@move(0.4, 0.1)
def to_dot(s, stage, dice):
    """A stage of words mostly gets its bytes' arithmetic, and lanes along its last loop."""
    stage = aimed(s, stage, dice, lambda each: byte_product(each.definition))
    *operands, product = s.to_dot(stage.name, dice.pick(list(KINDS)))
    for words in map(s.__getitem__, operands):
        for name in producers(s, words):
            if dice.chance(0.6) and is_legal(placement.inline, s.graph, s.graph.stages[name]):
                s[name].compute_inline()
        if dice.chance(0.25):
            words.compute_inline()
        elif dice.chance(0.7):
            last = words.loops[-1]
            words.vectorize(cut(words, last, dice)[1] if dice.chance(0.5) else last)
    if dice.chance(0.6):
        register_tile(s, s[product], dice)


@move(0.2, 0.05)
def winograd(s, stage, dice):
    """Tiles of 2 are exact on whole numbers, so they are safe in front of any operation."""
    stage = aimed(s, stage, dice, lambda each: convolution(s.graph, each))
    tile = dice.pick([2, 4]) if is_continuous(s.workload) else 2
    added = s.winograd(stage.name, tile, float64_filters=dice.chance(0.5))
    if dice.chance(0.6):
        stage.reindex(added.results_yx)
    for name in dice.shuffled(added)[: dice.between(0, 5)]:
        if name != added.products and dice.chance(0.4):
            s[name].compute_inline()
        else:
            attach(s, s[name], dice, after=False)
            if dice.chance(0.5):
                s[name].unroll(dice.pick("yx"))


@move(0.3)
def widen(s, stage, dice):
    def narrow(each):
        return [e for e in each.definition.sources if narrow_types.widened_type(each.definition, e)]

    stage = aimed(s, stage, dice, narrow)
    s.widen(one(dice, narrow(state(s, stage))), stage.name)


@move(1, 0.3)
@move(4, 0.5, OPENINGS)
def register_tile(s, stage, dice):
    """Reduction loops around a tile that is unrolled and vectorized, and seldom divides."""
    summed = plain(s, stage, reduces=True)
    if summed and dice.chance(0.5):
        summed[-1:] = cut(stage, summed[-1], dice)
    spatial = plain(s, stage, reduces=False)
    *rows, columns = (dice.shuffled(spatial) if dice.chance(0.4) else spatial)[-2:] or [None]
    pairs = [stage.split(loop, factor=dice.pick([2, 3, 4, 4])) for loop in rows]
    pairs.append(stage.split(columns, factor=dice.pick([4, 8, 16, 3, 12, 32])))
    outer, inner = zip(*pairs, strict=True)
    early = dice.between(0, len(summed) // 2)
    stage.reorder(*summed[:early], *outer, *summed[early:], *inner)
    for loop in inner[:-1]:
        stage.unroll(loop)
    stage.vectorize(inner[-1])


@move(0.4)
@move(0.7, table=OPENINGS)
def unrolled_reduction(s, stage, dice):
    stage = a_reduction(s, stage, dice)
    last = one(dice, plain(s, stage, reduces=True)[-1:])
    stage.unroll(stage.split(last, factor=dice.pick([4, 8, 2, 16]))[1])
