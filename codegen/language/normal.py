"""The normal form of expressions in a schedule: index arithmetic folded into affine forms.

An `index` node holds a form, a `test` node holds a form that is true where it is at least 0, and a
`load` holds the name of its tensor. An index that is not affine, such as a gather or `minimum(i,
n)`, stays an expression and is clamped to its tensor's range; see also `gathers`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.language.dtypes import BOOL, INDEX
from metaschedule.codegen.language.expr import Axis, Expr, const, rewrite, walk
from metaschedule.codegen.language.tensor import Tensor

TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def index(form: Affine) -> Expr:
    return Expr("index", INDEX, value=form)


def test(form: Affine) -> Expr:
    if form.lo >= 0:
        return TRUE
    return FALSE if form.hi < 0 else Expr("test", BOOL, value=affine.reduced(form))


def negated(condition: Expr) -> Expr:
    done: dict[int, Expr] = {}

    def flip(node: Expr) -> Expr:
        if node.op == "test":
            return test(-node.value - 1)
        if node.op == "const":
            return FALSE if node.value else TRUE
        if node.op not in ("and", "or"):
            return node.args[0] if node.op == "not" else Expr("not", BOOL, (node,))
        if id(node) not in done:
            dual = "or" if node.op == "and" else "and"
            done[id(node)] = Expr(dual, BOOL, tuple(map(flip, node.args)))
        return done[id(node)]

    return flip(condition)


def conjuncts(condition: Expr) -> list[Expr]:
    nodes, stack = {id(condition): condition}, [condition]
    while stack:
        node = stack.pop()
        new = [arg for arg in node.args if id(arg) not in nodes] if node.op == "and" else []
        nodes |= {id(arg): arg for arg in new}
        stack += new
    return [node for node in nodes.values() if node.op != "and"]


def _fold_indices(op: str, a: Affine, b: Affine) -> Expr | None:
    match op:
        case "add":
            return index(a + b)
        case "sub":
            return index(a - b)
        case "mul" if not (a.terms and b.terms):
            return index(a * b.const if a.terms else b * a.const)
        case "floordiv" | "mod" if not b.terms and b.const > 0:
            return index(a.divmod(b.const)[op == "mod"])
        case "lt":
            return test(b - a - 1)
        case "le":
            return test(b - a)
        case "eq" | "ne":
            equal = fold(Expr("and", BOOL, (test(a - b), test(b - a))))
            return equal if op == "eq" else negated(equal)
    return None


def fold(node: Expr) -> Expr:
    """Simplifies one node whose operands are already simplified."""
    op, args = node.op, node.args
    if op == "select":
        if args[0].op == "const":
            return args[1] if args[0].value else args[2]
        if args[1].op == "const" and args[2].op != "const":  # the common case goes first
            return Expr(op, node.dtype, (negated(args[0]), args[2], args[1]))
    elif op in ("and", "or") and node.dtype == BOOL:
        for known, other in (args, args[::-1]):
            if known.op == "const":
                return other if known.value == (op == "and") else known
    elif op == "not":
        return negated(args[0])
    elif op == "field" and args[0].op == "tuple":
        return args[0].args[int(node.value)]
    elif op == "neg" and args[0].op == "index":
        return index(-args[0].value)
    elif op != "load" and len(args) == 2 and args[0].op == args[1].op == "index":
        folded = _fold_indices(op, args[0].value, args[1].value)
        if folded is not None and (
            folded.op not in ("index", "test") or folded.value.is_within_limits()
        ):
            return folded  # an oversized form stays an expression, and wraps at 64 bits
    return node


def normalise(
    root: Expr,
    axes: Mapping[Axis, Var],
    names: Mapping[Tensor, str],
    memo: dict[int, Expr] | None = None,
) -> Expr:
    def convert(node: Expr) -> Expr:
        if node.op == "axis":
            return index(affine.of(axes[node.value]) + node.value.start)
        if (
            node.op == "const"
            and node.dtype == INDEX
            and affine.constant(node.value).is_within_limits()
        ):
            return index(affine.constant(node.value))
        if node.op == "load":
            return Expr("load", node.dtype, node.args, names[node.value])
        return fold(node)

    return rewrite(root, convert, memo)


class Forms:
    """Normalises the parts of one tensor's body, each node once, however many parts share it."""

    def __init__(self, tensor: Tensor) -> None:
        assert tensor.body is not None
        self.axes = {axis: Var(axis.name, axis.extent) for axis in tensor.axes + tensor.reduce_axes}
        self._memo: dict[int, Expr] = {}
        self._roots: dict[int, Expr] = {}
        self.data: set[int] = set()  # the ids of the nodes that depend on a load
        for node in walk(tensor.body):
            if node.op == "load" or not self.data.isdisjoint(map(id, node.args)):
                self.data.add(id(node))

    def normalised(self, root: Expr) -> Expr:
        return normalise(self._roots.setdefault(id(root), root), self.axes, {}, self._memo)

    def of(self, index: Expr) -> Affine | None:
        """Returns the affine form of an index, or None if it is not affine."""
        folded = index if id(index) in self.data else self.normalised(index)
        return folded.value if folded.op == "index" else None


def substitute(root: Expr, values: Mapping[Var, Affine]) -> Expr:
    def convert(node: Expr) -> Expr:
        if node.op == "index":
            return index(node.value.substitute(values))
        return test(node.value.substitute(values)) if node.op == "test" else fold(node)

    return rewrite(root, convert)


def applied(root: Expr, axes: tuple[Var, ...], indices: tuple[Expr, ...]) -> Expr:
    """Returns `root` with `indices`, which need not be affine, in place of its `axes`."""
    if all(each.op == "index" for each in indices):
        return substitute(root, {var: each.value for var, each in zip(axes, indices, strict=True)})

    def operate(op: str, a: Expr, b: int) -> Expr:
        return fold(Expr(op, INDEX, (a, index(affine.constant(b)))))

    values = dict(zip(axes, indices, strict=True))
    for var, each in values.items():
        if each.op != "index":
            values[var] = operate("min", operate("max", Expr("cast", INDEX, (each,)), 0), var.hi)

    def expanded(form: Affine) -> Expr:
        terms = [index(affine.constant(form.const))]
        for atom, k in form.terms.items():
            if isinstance(atom, Part):
                op = "floordiv" if atom.is_quotient else "mod"
                term = operate(op, expanded(atom.arg), atom.by)
            else:
                term = values[atom.vars[0]]
            terms.append(operate("mul", term, k))
        return reduce(lambda a, b: fold(Expr("add", INDEX, (a, b))), terms)

    def convert(node: Expr) -> Expr:
        if node.op == "test":
            return fold(Expr("le", BOOL, (index(affine.ZERO), expanded(node.value))))
        return expanded(node.value) if node.op == "index" else fold(node)

    return rewrite(root, convert)


def vars_in(root: Expr) -> set[Var]:
    return {var for node in walk(root) if node.op in ("index", "test") for var in node.value.vars}
