"""A value as a function from indices to expressions, so that operators fuse by composing.

Indices are affine forms, which simplify as they go: a reshape and its inverse leave no division.
A view is in ONNX's order of dimensions, whatever the order of the tensor behind it. A condition is
a uint8 that is 0 or 1.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.language import reducers
from metaschedule.codegen.language.dtypes import BOOL, INDEX
from metaschedule.codegen.language.expr import Axis, Expr, const
from metaschedule.codegen.language.tensor import Tensor, reduction, stage

Point = Sequence[Affine]


class _Loop(Var):
    __slots__ = ("axis", "expr")

    def __init__(self, name: str, extent: int, reduces: bool = False) -> None:
        super().__init__(name, extent)
        self.axis = Axis(name, extent, reduces=reduces)
        self.expr = Expr("axis", INDEX, value=self.axis)


def _point(loops: Sequence[_Loop]) -> list[Affine]:
    return [affine.of(loop) if loop.extent > 1 else affine.ZERO for loop in loops]


def any_point(shape: Sequence[int]) -> list[Affine]:
    return _point([_Loop("i", extent) for extent in shape])


def index_expr(form: Affine) -> Expr:
    """Converts an affine form to an index expression."""
    terms = []
    for atom, k in form.terms.items():
        if isinstance(atom, Part):
            whole = index_expr(atom.arg)
            term = whole // atom.by if atom.is_quotient else whole % atom.by
        else:
            assert isinstance(atom, _Loop)
            term = atom.expr
        terms.append(term if k == 1 else term * k)
    if form.const or not terms:
        terms.append(const(form.const, INDEX))
    return functools.reduce(operator.add, terms)


def all_hold(forms: Sequence[Affine]) -> Expr | None:
    """The condition that every form is at least 0, or None if that always holds."""
    tests = [index_expr(form) >= 0 for form in affine.undecided(forms)]
    return functools.reduce(operator.and_, tests) if tests else None


def truth(x: Expr) -> Expr:
    """The condition that `x` is not zero."""
    return x.args[0] if x.op == "cast" and x.args[0].dtype == BOOL else x != 0


def memory_order(rank: int, channels_last: bool) -> list[int]:
    return [0, *range(2, rank), 1] if channels_last and rank > 2 else list(range(rank))


def reshaped_point(at: Point, shape: Sequence[int], source: Sequence[int]) -> list[Affine]:
    """The point in the shape `source` with the same row-major offset as `at` in `shape`."""
    offset, found = affine.flatten(at, shape), []
    for extent in reversed(source[1:]):
        offset, index = offset.divmod(extent)
        found.append(index)
    return [offset, *reversed(found)] if source else []


class View:
    """A lazy tensor: `view[point]` is the expression of the element at `point`.

    A view is `plain` if reading an element costs no more than a load.
    """

    def __init__(
        self, shape: Sequence[int], read: Callable[[Point], Expr], plain: bool = False
    ) -> None:
        self.shape = tuple(shape)
        self.plain = plain
        self.name, self.channels_last = "value", False  # of its stage, should it get one
        self.tensor: Tensor | None = None
        self._read = functools.cache(read)

    @staticmethod
    def of(tensor: Tensor, channels_last: bool = False) -> View:
        order = memory_order(len(tensor.shape), channels_last)
        shape = [tensor.shape[order.index(dim)] for dim in range(len(order))]
        view = View(shape, lambda at: tensor[tuple(index_expr(at[d]) for d in order)], plain=True)
        view.tensor, view.channels_last = tensor, channels_last
        return view

    def __getitem__(self, at: Point) -> Expr:
        return self._read(tuple(at))

    def store(self) -> Tensor:
        """Turns the view into a stage, from which every later read loads."""
        if self.tensor is None:
            loops = [_Loop(f"i{dim}", extent) for dim, extent in enumerate(self.shape)]
            axes = [loops[dim].axis for dim in memory_order(len(loops), self.channels_last)]
            self.tensor = stage(self.name, tuple(axes), self[_point(loops)])
            self._read, self.plain = View.of(self.tensor, self.channels_last)._read, True
        return self.tensor

    def shared(self) -> View:
        """Stores the view unless it is plain, so that reading it many times repeats no work."""
        if not self.plain:
            self.store()
        return self

    def gathered(self, at: Sequence[Affine | Expr]) -> Expr:
        """An element whose indices need not be affine."""
        order = [at[dim] for dim in memory_order(len(at), self.channels_last)]
        return self.store()[tuple(e if isinstance(e, Expr) else index_expr(e) for e in order)]

    def moved(self, shape: Sequence[int], source: Callable[[Point], Point]) -> View:
        """The view whose element at a point is this one's at `source(point)`."""
        if math.prod(shape) > math.prod(self.shape):
            self.shared()
        return View(shape, lambda at: self[source(at)], self.plain)

    def reshaped(self, shape: Sequence[int]) -> View:
        if tuple(shape) == self.shape:
            return self
        return self.moved(shape, lambda at: reshaped_point(at, shape, self.shape))

    def transposed(self, order: Sequence[int]) -> View:
        shape = [self.shape[dim] for dim in order]
        return self.moved(shape, lambda at: [at[order.index(dim)] for dim in range(len(order))])

    def broadcast(self, shape: Sequence[int]) -> View:
        def source(at: Point) -> Point:
            pairs = zip(at[len(at) - len(self.shape) :], self.shape, strict=True)
            return [index if extent > 1 else affine.ZERO for index, extent in pairs]

        return self if tuple(shape) == self.shape else self.moved(shape, source)

    def astype(self, dtype: str) -> View:
        return mapped("cast", lambda each: each.astype(dtype), self)

    def per_channel(self, rank: int) -> View:
        """Reshapes a vector so that it broadcasts along dimension 1 of a tensor of `rank`."""
        return self.reshaped([*self.shape, *[1] * (rank - 1 - len(self.shape))])


def mapped(name: str, function: Callable[..., Expr], *operands: View) -> View:
    """`function` of the operands' elements, broadcast together."""
    rank = max(len(each.shape) for each in operands)
    shapes = [(1,) * (rank - len(each.shape)) + each.shape for each in operands]
    shape = [max(extents) for extents in zip(*shapes, strict=True)]
    spread = [each.broadcast(shape) for each in operands]
    view = View(shape, lambda at: function(*(each[at] for each in spread)))
    view.name, view.channels_last = name, operands[0].channels_last
    return view


def reduced(
    name: str,
    shape: Sequence[int],
    extents: Sequence[int],
    term: Callable[[Point, Point], Expr],
    reducer: str = "add",
    channels_last: bool = False,
) -> View:
    """A stage that reduces `term(point, inner)` over every `inner` within `extents`.

    `reducer` is "add", "mul", "max" or "min".
    """

    def read(at: Point) -> Expr:
        loops = [_Loop(f"k{n}", extent, reduces=True) for n, extent in enumerate(extents)]
        value, real = term(at, _point(loops)), [loop.expr for loop in loops if loop.extent > 1]
        if real and reducer == "mul":
            product: Expr = reducers.reducer(operator.mul, 1, "product")(value, real)
            return product
        return reduction(reducer, value, real) if real else value

    view = View(shape, read)
    view.name, view.channels_last = name, channels_last
    return view.shared()
