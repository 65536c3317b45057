"""Turns the tensorized loops of a stage into the work of one warp. `views` has the layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.cuda.plan import Launch, Role
from metaschedule.codegen.cuda.views import View, held_by
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.lowering.tree import LDMATRIX_TRANSPOSED, Buffer, Call
from metaschedule.codegen.schedule.bounds import LoopNest, Nest
from metaschedule.codegen.schedule.primitives.binding import half_factors
from metaschedule.codegen.schedule.stage import FRAGMENT, INTRINSICS, LDMATRIX, MMA, SHARED
from metaschedule.common.errors import ScheduleError

ROW_HALVES = 8  # `ldmatrix` reads rows of this many, which must start on a multiple of it
MATRIX_LOADS = LDMATRIX, LDMATRIX_TRANSPOSED


def _tile_loops(nest: Nest, reduces: bool) -> list[Var]:
    return [var for var, e in nest.loops if e.kind in INTRINSICS and e.reduces == reduces]


def _indices(nest: Nest, load: Expr) -> list[Affine]:
    if any(arg.op != "index" for arg in load.args):
        raise ScheduleError(f"{nest.stage.name} is tensorized, but gathers from {load.value}")
    return [arg.value.substitute(nest.point) for arg in load.args]


def is_transposed(nests: LoopNest, fragment: str) -> bool:
    """Whether a product sums along the fragment's last dimension but one."""
    return any(
        k in index.vars
        for nest in nests.consumers(fragment)
        for k in _tile_loops(nest, reduces=True)
        for tensor, indices in nest.reads
        if tensor == fragment and len(indices) > 1 and (index := indices[-2])
    )


def _rows_and_columns(role: Role, views: Mapping[str, View]) -> tuple[Var, Var]:
    """A stage's two data-parallel loops, as they run in the first fragment that it uses."""
    nest = role.nest
    first, second = _tile_loops(nest, reduces=False)
    used: list[tuple[str, Sequence[Affine | None]]] = [(nest.stage.name, nest.stored_at)]
    for tensor, indices in [*used, *(nest.reads if role.intrinsic != MMA else ())]:
        if views[tensor].home.space == FRAGMENT:
            row = indices[-1 if views[tensor].transposed else -2]
            return (second, first) if row and second in row.vars else (first, second)
    return first, second


def distribution(
    role: Role, views: Mapping[str, View], lane: Affine, slot: Affine
) -> dict[Var, Affine]:
    """The iteration of the data-parallel loops that is a lane's element `slot`."""
    return dict(zip(_rows_and_columns(role, views), held_by(lane, slot), strict=True))


def _tile_of(view: View, indices: Sequence[Affine], row: Var, column: Var) -> tuple[Buffer, Affine]:
    """The first of a lane's eight elements, in the tile that two loops run over."""
    if view.home.space != FRAGMENT:
        raise ScheduleError(f'{view.name} must be a fragment: cache it in the scope "fragment"')
    slot = affine.of(Var("slot", 8))
    held = dict(zip((row, column), held_by(view.lane, slot), strict=True))
    start = view.offset([index.substitute(held) for index in indices]) - slot
    if not slot.terms.keys().isdisjoint(start.vars) or affine.alignment(start, 8) != 8:
        raise ScheduleError(f"the loops {row} and {column} do not run over a tile of {view.name}")
    return view.buffers[0], start


def multiply(role: Role, views: Mapping[str, View], totals: tuple[Buffer, Affine]) -> Call:
    nest = role.nest
    (m, n), (k,) = _rows_and_columns(role, views), _tile_loops(nest, reduces=True)
    operands: dict[Var, tuple[Buffer, Affine]] = {}
    for load in half_factors(nest.stage.definition):
        indices = _indices(nest, load)
        own = [var for var in (m, n) if any(var in index.vars for index in indices)]
        if len(own) == 1:
            operands[own[0]] = _tile_of(views[load.value], indices, own[0], k)
    if len(operands) != 2:
        raise ScheduleError(f"the tensorized loops of {nest.stage.name} are no matrix product")
    return Call(MMA, (totals, operands[m], operands[n]))


def _is_right_operand(launch: Launch, fragment: str, views: Mapping[str, View]) -> bool:
    return any(
        _rows_and_columns(role, views)[1] in index.vars
        for role in launch.roles.values()
        for tensor, indices in role.nest.reads
        for index in indices
        if role.intrinsic == MMA and tensor == fragment and index
    )


def load_matrix(launch: Launch, role: Role, views: Mapping[str, View]) -> Call:
    """The `ldmatrix` that fills a fragment. Each lane addresses a row of an 8 × 8 quarter.

    The quarters arrive in the order in which `mma` takes them, which saves moving each register.
    """
    nest, name = role.nest, role.nest.stage.name
    load, (row, column) = nest.stage.definition.term, _rows_and_columns(role, views)
    if load.op != "load" or views[load.value].home.space != SHARED:
        raise ScheduleError(f"ldmatrix copies from shared memory, and {name} does not")
    source, lane = views[load.value], views[name].lane
    offset = source.offset(_indices(nest, load))
    quarter, line = lane.divmod(8)
    right = _is_right_operand(launch, name, views)
    across, down = (half * 8 for half in quarter.divmod(2)[:: -1 if right else 1])
    straight = offset.stride(column) == 1
    at = {row: down + line, column: across} if straight else {row: down, column: across + line}
    start = offset.substitute(at).recombined()
    runs = straight or offset.stride(row) == 1
    if not runs or affine.alignment(start, ROW_HALVES) != ROW_HALVES:
        raise ScheduleError(f"ldmatrix needs rows of {source.name} that start on 16 bytes")
    target = _tile_of(views[name], nest.stored_at, row, column)
    op, places = LDMATRIX if straight else LDMATRIX_TRANSPOSED, (target, (source.buffers[0], start))
    return Call(op, places, pairs=(0, 2, 1, 3) if right else (0, 1, 2, 3))
