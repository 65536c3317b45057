"""The moves that only a GPU has. On a CPU they are rare, and the build must refuse them."""

from .moves import (
    OPENINGS,
    a_loop,
    a_reduction,
    aimed,
    attach,
    consumers,
    cut,
    move,
    one,
    plain,
    state,
)

X, Y, Z = "threadIdx.x", "threadIdx.y", "threadIdx.z"
THREADS = (X, X, X, Y, Y, Z)
BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
RARE = 0.02


def free(s, stage, tags):
    taken = {loop.kind for loop in state(s, stage).loops}
    return [tag for tag in tags if tag not in taken] or tags


def spread(s, stage, dice, tags=(X, Y)):
    """Shares a stage's points among threads, which may each take a vector."""
    loops = plain(s, stage, reduces=False)
    loop = stage.fuse(*loops) if dice.chance(0.6) else one(dice, loops[::-1])
    if dice.chance(0.5):
        loop, lanes = stage.split(loop, factor=dice.pick([2, 4, 4, 8]))
        stage.vectorize(lanes)
    for tag in tags[: dice.between(1, len(tags))]:
        loop, threads = cut(stage, loop, dice)
        stage.bind(threads, tag)


@move(RARE, 6)
def bind_threads(s, stage, dice):
    loop = a_loop(s, stage, dice)
    loop = dice.pick(cut(stage, loop, dice)[::-1]) if dice.chance(0.4) else loop
    stage.bind(loop, dice.pick(free(s, stage, THREADS)))


@move(RARE, 2.5)
def bind_blocks(s, stage, dice):
    loop = one(dice, plain(s, stage, reduces=False)[: dice.between(1, 3)])
    stage.bind(loop, dice.pick(free(s, stage, BLOCKS)))


@move(RARE, 1.5)
def bind_virtual_threads(s, stage, dice):
    loop = a_loop(s, stage, dice, reduces=False)
    if stage.extents[loop] > 4:
        loop, _ = stage.split(loop, nparts=dice.between(2, 3))
    stage.bind(loop, dice.pick(["vthread", "vthread.x", "vthread.y"]))


@move(0, 3)
def shared_tile(s, stage, dice):
    tensor = one(dice, state(s, stage).definition.sources)
    if tensor in s.stages and tensor not in s.graph.outputs and dice.chance(0.6):
        tile = s[tensor]
        tile.set_scope("shared")
    else:
        tile = s[s.cache_read(tensor, "shared", [stage.name])]
    attach(s, tile, dice, after=False)
    if dice.chance(0.8):
        spread(s, tile, dice)


@move(RARE, 2.5)
def double_buffer(s, stage, dice):
    stage = aimed(s, stage, dice, lambda each: each.attachment and not each.attachment.after)
    stage.double_buffer(dice.pick([2, 2, 3, 4]))


@move(RARE, 0.6)
def env_threads(s, stage, dice):
    stage.env_threads(dice.pick(THREADS), dice.pick([8, 32, 33, 5, 64]))


@move(RARE, 0.8)
def set_store_predicate(s, stage, dice):
    stage.set_store_predicate(dice.pick(THREADS), dice.between(0, 3))


@move(RARE, 0.3)
def tensorize(s, stage, dice):
    stage.tensorize(one(dice, stage.loops[-3:]), dice.pick(["per_lane", "mma", "ldmatrix"]))


@move(0, 1.5)
@move(0, 3, OPENINGS)
def across_threads(s, stage, dice):
    stage = a_reduction(s, stage, dice)
    tags = dice.shuffled([X, Y, Z])
    loop = a_loop(s, stage, dice, reduces=True)
    stage.bind(cut(stage, loop, dice)[1] if dice.chance(0.5) else loop, tags[0])
    if dice.chance(0.7):
        rows = a_loop(s, stage, dice, reduces=False)
        stage.bind(cut(stage, rows, dice)[1], tags[1])


@move(0, 3, OPENINGS)
def block_tile(s, stage, dice):
    """Blocks of threads, with operands in shared memory and results in registers."""
    copy = dice.chance(0.5) and stage
    stage = s[s.cache_write(stage.name, "local")] if copy else stage
    pairs = [cut(stage, loop, dice) for loop in plain(s, stage, reduces=False)[:-3:-1]]
    steps, rest = cut(stage, a_loop(s, stage, dice, reduces=True), dice)
    for (outer, inner), block, thread in zip(pairs, BLOCKS, (X, Y), strict=False):
        stage.bind(outer, block)
        stage.bind(inner, thread)
    if copy:
        copy.reverse_compute_at(stage.name, one(dice, pairs[:1])[1])
    for tensor in state(s, stage).definition.sources[:2]:
        tile = s[s.cache_read(tensor, "shared", [stage.name])]
        tile.compute_at(stage.name, dice.pick([steps, steps, rest]))
        spread(s, tile, dice)
        if dice.chance(0.4):
            tile.double_buffer(dice.between(2, 3))


def in_fragments(stage, intrinsic):
    stage.tensorize(stage.tile(*stage.loops[-2:], 16, 16)[2], intrinsic)


def on_tensor_cores(s, stage, dice):
    tiles = [dice.pick([1, 1, 2]) for _ in "mnk"]
    *operands, name = s.to_gemm(stage.name, [16 * n for n in tiles])
    product = s[name]
    stage.reindex(name)
    m, n, k = (product.split(e, factors=[by, 16]) for e, by in zip("mnk", tiles, strict=True))
    product.reorder(m[0], n[0], m[1], n[1], k[0], k[1], m[2], n[2], k[2])
    for loop, tag in ((m[0], BLOCKS[0]), (n[0], BLOCKS[1]), (m[1], Y), (dice.pick([n, k])[1], Z)):
        if dice.chance(0.6):
            product.bind(loop, tag)
    product.set_scope("fragment")
    product.tensorize(m[2], "mma")
    stage.reverse_compute_at(name, n[1])
    in_fragments(stage, "per_lane")
    for operand in (s[each] for each in operands):
        fragment = s[s.cache_read(operand.name, "fragment", consumers(s, operand))]
        fragment.compute_at(name, k[1])
        staged = dice.chance(0.7)
        in_fragments(fragment, "ldmatrix" if staged and dice.chance(0.8) else "per_lane")
        if staged:
            operand.compute_at(name, k[0])
            operand.set_scope("shared")
            operand.storage_align(operand.loops[1], 16, dice.pick([8, 0]))
            operand.bind(operand.split(operand.fuse(*operand.loops), factor=32)[1], X)
        elif dice.chance(0.5):
            operand.compute_inline()
