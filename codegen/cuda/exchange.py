"""Reduces across threads, for any number of them, and leaves the result with each.

Neighbours that divide a warp need only shuffles. Other neighbours shuffle down to the first lane
that their group has in each warp, and those meet in shared memory. Threads that are no neighbours
all meet there. A thread with no work of its own still takes part, with the reduction's identity.
"""

from __future__ import annotations

from collections.abc import Callable

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.cuda import tree
from metaschedule.codegen.cuda.plan import WARP, Launch, Role
from metaschedule.codegen.cuda.tree import Block, Store
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.lowering.tree import Buffer
from metaschedule.codegen.lowering.values import load_from
from metaschedule.codegen.schedule.stage import SERIAL, THREADS, UNROLL

MAX_UNROLLED_PARTIALS = 33


def all_reduce(
    launch: Launch,
    role: Role,
    threads: dict[str, Affine],
    place: tuple[Buffer, Affine],
    each_slot: Callable[[Block], Block],
    meeting: Buffer | None,
) -> Block:
    """`place` is an accumulator, and `each_slot` repeats statements for all of them."""

    def flat(tags: list[str]) -> Affine:
        return affine.flatten(
            [threads[t] for t in tags[::-1]], list(map(launch.extent, tags[::-1]))
        )

    def merged(term: Expr) -> Expr:
        return Expr(str(role.nest.stage.definition.reducer), total.dtype, (total, term))

    def shuffled(mode: str, by: int) -> Expr:
        return Expr("shuffle", total.dtype, (total,), (mode, by))

    total, (size, neighbours) = load_from(*place), launch.group(role)
    steps = [1 << n for n in range((min(size, WARP) - 1).bit_length())]
    if meeting is None:
        return each_slot(tuple([Store(*place, merged(shuffled("bfly", by))) for by in steps]))

    rank = flat([tag for tag in THREADS if tag in role.reduced])
    group = flat([tag for tag in THREADS if tag not in role.reduced])
    groups, count = launch.threads // size, launch.partials(role)

    def seat(part: Affine) -> Affine:
        return (place[1] * count + part) * groups + group

    part = Var("part", count)
    exists: tuple[Affine, ...] = ()
    if neighbours:
        first = group * size % WARP  # the lane of the group's first thread
        warp, lane = (first + rank).divmod(WARP)
        given: Block = ()
        for by in steps:
            near = normal.test(affine.below(rank + by, size)), normal.test(-lane + (WARP - 1 - by))
            inside = normal.fold(Expr("and", "bool", near))
            # Every lane shuffles, so this is no `select`, which evaluates only the side taken.
            value = Expr("choose", total.dtype, (inside, merged(shuffled("down", by)), total))
            given += (Store(*place, value),)
        leads = [(-lane,)] + [(-rank, lane - 1)] * bool(size % WARP)
        for tests in leads:
            given += tree.guarded(tests, (Store(meeting, seat(warp), total),))
        exists = (first + (size - 1) - affine.of(part) * WARP,)
    else:
        given = (Store(meeting, seat(rank), total),)
    more = Store(*place, merged(load_from(meeting, seat(affine.of(part)))))
    rest = tree.guarded((affine.of(part) - 1, *exists), (more,))
    taken = (
        Store(*place, load_from(meeting, seat(affine.ZERO))),
        *tree.loop(part, UNROLL if count <= MAX_UNROLLED_PARTIALS else SERIAL, rest),
    )
    return (*each_slot(given), *each_slot(taken))
