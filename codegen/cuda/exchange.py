"""Reduces across threads, for any number of them, and leaves the result with each.

Neighbours that divide a warp need only shuffles. Other neighbours shuffle down to the first lane
that their group has in each warp, and those meet in shared memory. Threads that are no neighbours
all meet there. A thread with no work of its own still takes part, with the reduction's identity.
"""

from __future__ import annotations

from collections.abc import Callable

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.cuda.plan import WARP, Launch, Role
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.expr import Expr, joined, merged, parts
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block
from metaschedule.codegen.lowering.values import Accumulator, Buffers, load_from, writes
from metaschedule.codegen.schedule.stage import SERIAL, THREADS, UNROLL

MAX_UNROLLED_PARTIALS = 33


def all_reduce(
    launch: Launch,
    role: Role,
    threads: dict[str, Affine],
    place: Accumulator,
    each_slot: Callable[[Block], Block],
    meeting: Buffers,
) -> Block:
    """The statements that combine an accumulator, `place`, across a group of threads.

    `each_slot` repeats statements for all of a thread's accumulators, and `meeting` is the shared
    memory for partial results, if any is needed.
    """

    def flat(tags: list[str]) -> Affine:
        return affine.flatten(
            [threads[t] for t in tags[::-1]], list(map(launch.extent, tags[::-1]))
        )

    def merged_with_lane(mode: str, by: int, where: Expr | None = None) -> Block:
        """Every lane shuffles, so no `select` may stand around that: one evaluates only the side
        taken. A user's reducer may hold one, so it is given its operand in the spares."""
        other = joined([Expr("shuffle", e.dtype, (e,), (mode, by)) for e in parts(total)])
        fetch = writes(place.spares, place.aside + 1, other) if place.spares else ()
        value = merged(reducer, total, load_from(place.spares, place.aside + 1) if fetch else other)
        if where is not None:
            sides = zip(parts(value), parts(total), strict=True)
            value = joined([Expr("choose", new.dtype, (where, new, old)) for new, old in sides])
        return fetch + place.set_to(value)

    total, (size, neighbours) = place.value, launch.group(role)
    reducer = role.nest.stage.definition.reducer or ""
    steps = [1 << n for n in range((min(size, WARP) - 1).bit_length())]
    if not meeting:
        return each_slot(tuple([each for by in steps for each in merged_with_lane("bfly", by)]))

    rank = flat([tag for tag in THREADS if tag in role.reduced])
    group = flat([tag for tag in THREADS if tag not in role.reduced])
    groups, count = launch.threads // size, launch.partials(role)

    def seat(part: Affine) -> Affine:
        return (place.slot * count + part) * groups + group

    part = Var("part", count)
    exists: tuple[Affine, ...] = ()
    if neighbours:
        first = group * size % WARP  # the lane of the group's first thread
        warp, lane = (first + rank).divmod(WARP)
        given: Block = ()
        for by in steps:
            near = normal.test(affine.below(rank + by, size)), normal.test(-lane + (WARP - 1 - by))
            given += merged_with_lane("down", by, normal.fold(Expr("and", "bool", near)))
        leads = [(-lane,)] + [(-rank, lane - 1)] * bool(size % WARP)
        for tests in leads:
            given += tree.guarded(tests, writes(meeting, seat(warp), total))
        exists = (first + (size - 1) - affine.of(part) * WARP,)
    else:
        given = writes(meeting, seat(rank), total)
    more = place.set_to(merged(reducer, total, load_from(meeting, seat(affine.of(part)))))
    rest = tree.guarded((affine.of(part) - 1, *exists), more)
    taken = (
        *writes(place.buffers, place.slot, load_from(meeting, seat(affine.ZERO))),
        *tree.loop(part, UNROLL if count <= MAX_UNROLLED_PARTIALS else SERIAL, rest),
    )
    return (*each_slot(given), *each_slot(taken))
