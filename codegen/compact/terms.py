"""What a stage computes: the compiled counterpart of `Definition`, and of `language.normal`.

An expression is kept only as far as rules and features need it: its shape, its indices, and what
each operation costs.
"""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.names import Name
from metaschedule.common.native.marks import UNSET, compiled, compiled_class, empty
from metaschedule.common.native.numbers import mixed, product

OPERATIONS = (
    "index", "test", "load", "const", "select", "and", "or", "not", "field", "tuple", "neg", "add",
    "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne", "cast", "position", "transcendental",
    "word", "transform", "other",
)  # fmt: skip
(
    INDEX, TEST, LOAD, CONST, SELECT, AND, OR, NOT, FIELD, TUPLE, NEG, ADD,
    SUB, MUL, FLOORDIV, MOD, LT, LE, EQ, NE, CAST, POSITION, TRANSCENDENTAL,
    WORD, TRANSFORM, OTHER,
) = (1 << n for n in range(len(OPERATIONS)))  # fmt: skip
SELECT_COST = 0.5


@compiled_class
class Node:
    op: int
    args: list[Node]
    cost: float = 0.0  # vector instructions
    value: int = 0  # whether a constant is true, or which field is taken
    is_bool: bool = False
    form: Form | None = None  # of an index or a test
    tensor: Name | None = None  # of a load
    identity: int = 0  # the same for the copies of a node that has no index in it, or else 0
    slot: int = -1  # its place in its definition's `nodes`
    ops: int = 0  # the rest describe all that is under it: a bit for each kind of operation,
    axes: int = 0  # a bit for each axis,
    depth: int = 0  # and the nesting


@compiled_class
class Read:
    tensor: Name
    indices: list[Form | None]  # None where an index is not affine


@compiled_class
class Definition:
    names: list[Name]  # of the axes, and then of the reduction's
    shape: list[int]
    reduce_shape: list[int]
    width: int  # bytes of an element,
    wide: int  # and of what it is computed in
    term: Node
    where: list[Form]
    reducer: int = 0  # `ADD`, `OTHER`, or 0 for none
    combining: float = 0.0  # the instructions of a user's reducer
    start: int = CONST  # the operation that a reduction starts from
    stored_shape: list[int] | None = None  # these two are for a stage that scatters
    stored_at: list[Form] | None = None
    states: list[int] | None = None  # of a scan: the keys of the names by which its past is read
    nodes: list[Node] = UNSET  # `defined` fills in the rest
    reads: list[Read] = UNSET
    sources: list[Name] = UNSET
    iterations: int = 0
    instructions: float = 0.0  # for one point, loads and stores apart
    tests: int = 0

    def has(self, ops: int) -> bool:
        return self.term.ops & ops != 0

    def redefined(self, term: Node) -> Definition:
        made = Definition(
            self.names, self.shape, self.reduce_shape, self.width, self.wide, term, self.where,
            self.reducer, self.combining, self.start, self.stored_shape, self.stored_at,
            self.states,
        )  # fmt: skip
        return defined(made)


@compiled
def axes_in(form: Form) -> int:
    found = 0
    for term in form.terms:
        atom = term.atom
        found |= axes_in(atom.arg) if atom.arg else 1 << min(-1 - atom.innermost, 62)
    return found


@compiled
def summarised(node: Node) -> Node:
    node.ops, node.axes = node.op, axes_in(node.form) if node.form else 0
    for arg in node.args:
        node.ops, node.axes = node.ops | arg.ops, node.axes | arg.axes
        node.depth = max(node.depth, arg.depth + 1)
    return node


@compiled
def index(form: Form) -> Node:
    return summarised(Node(INDEX, empty(Node), form=form))


@compiled
def load(tensor: Name, indices: list[Form]) -> Node:
    return summarised(Node(LOAD, [index(each) for each in indices], tensor=tensor))


@compiled
def literal(value: bool) -> Node:
    return summarised(Node(CONST, empty(Node), value=int(value), is_bool=True))


@compiled
def test(form: Form) -> Node:
    if form.lo >= 0 or form.hi < 0:
        return literal(form.lo >= 0)
    return summarised(Node(TEST, empty(Node), is_bool=True, form=forms.reduced(form)))


@compiled
def _condition(op: int, args: list[Node]) -> Node:
    return summarised(Node(op, args, is_bool=True))


@compiled
def _negated(node: Node, seen: list[Node], results: list[Node]) -> Node:
    if node.form:
        return test(forms.below(node.form, 0))
    if node.op == CONST:
        return literal(not node.value)
    if node.op not in (AND, OR):
        return node.args[0] if node.op == NOT else _condition(NOT, [node])
    if node not in seen:
        made = _condition(AND + OR - node.op, [_negated(e, seen, results) for e in node.args])
        seen.append(node)
        results.append(made)
    return results[seen.index(node)]


@compiled
def negated(node: Node) -> Node:
    return _negated(node, empty(Node), empty(Node))


@compiled
def _of_indices(op: int, a: Form, b: Form) -> Node | None:
    if op in (ADD, SUB):
        return index(a.plus(b, 1 if op == ADD else -1))
    if op == MUL and not (len(a.terms) and len(b.terms)):
        if float(a.hi - a.lo + abs(a.const)) * (b.hi - b.lo + abs(b.const)) >= 2.0**63:
            return None
        return index(a.times(b.const) if a.terms else b.times(a.const))
    if op in (FLOORDIV, MOD) and not len(b.terms) and b.const > 0:
        quotient, remainder = forms.divided(a, b.const)
        return index(remainder if op == MOD else quotient)
    if op in (LT, LE):
        return test(b.plus(a, -1).shifted(-1 if op == LT else 0))
    if op in (EQ, NE):
        equal = folded(_condition(AND, [test(a.plus(b, -1)), test(b.plus(a, -1))]))
        return equal if op == EQ else negated(equal)
    return None


@compiled
def folded(node: Node) -> Node:
    """One node, simplified; its operands already are."""
    op, args = node.op, node.args
    if op == SELECT:
        if args[0].op == CONST:
            return args[1] if args[0].value else args[2]
        if args[1].op == CONST and args[2].op != CONST:
            return summarised(
                Node(op, [negated(args[0]), args[2], args[1]], node.cost, 0, node.is_bool)
            )
    elif op in (AND, OR) and node.is_bool:
        for n, known in enumerate(args):
            if known.op == CONST:
                return args[1 - n] if known.value == (op == AND) else known
    elif op == NOT:
        return negated(args[0])
    elif op == FIELD and args[0].op == TUPLE:
        return args[0].args[node.value]
    elif op != LOAD and len(args) in (1, 2) and args[0].op == args[-1].op == INDEX:
        first, last = args[0].form, args[-1].form
        if first and op == NEG:
            return index(first.times(-1))
        made = _of_indices(op, first, last) if first and last and len(args) == 2 else None
        if made and (made.form is None or made.form.is_tame):
            return made
    return node


@compiled
def rebuilt(node: Node, done: list[Node]) -> Node:
    """A copy of a definition's node, over the new versions of its operands in `done`."""
    args, identity = [done[arg.slot] for arg in node.args], node.identity
    for n, arg in enumerate(args):
        identity *= arg.identity == node.args[n].identity
    made = Node(
        node.op, args, node.cost, node.value, node.is_bool, node.form, node.tensor, identity
    )
    return folded(summarised(made))


@compiled
def substituted(definition: Definition, point: list[Form]) -> Node:
    """Its term, with a form in place of each axis."""
    done = empty(Node)
    for node in definition.nodes:
        if node.form:
            form = forms.substituted(node.form, point)
            done.append(index(form) if node.op == INDEX else test(form))
        else:
            done.append(rebuilt(node, done))
    return done[-1]


@compiled
def _operate(op: int, first: Node, second: Node) -> Node:
    return folded(summarised(Node(op, [first, second], is_bool=op == LE)))


@compiled
def _spelled(form: Form, point: list[Node]) -> Node:
    made = index(forms.constant(form.const))
    for term in form.terms:
        atom = term.atom
        if atom.arg:
            by = index(forms.constant(atom.by))
            value = _operate(FLOORDIV if atom.is_quotient else MOD, _spelled(atom.arg, point), by)
        else:
            value = point[-1 - atom.innermost]
        made = _operate(ADD, made, _operate(MUL, value, index(forms.constant(term.k))))
    return made


@compiled
def applied(definition: Definition, indices: list[Node]) -> Node:
    """Its term at these indices, which need not be affine."""
    affine = [each.form for each in indices if each.form]
    if len(affine) == len(indices):
        return substituted(definition, affine)
    point, zero, done = indices[:], index(forms.ZERO), empty(Node)
    for n, each in enumerate(indices):
        if not each.form:  # it is clamped
            above = _operate(OTHER, summarised(Node(CAST, [each])), zero)
            point[n] = _operate(OTHER, above, index(forms.constant(definition.shape[n] - 1)))
    for node in definition.nodes:
        value = _spelled(node.form, point) if node.form else rebuilt(node, done)
        done.append(_operate(LE, index(forms.ZERO), value) if node.op == TEST else value)
    return done[-1]


@compiled
def key_of(tensor: Name, indices: list[Form | None]) -> int:
    key = mixed(tensor.key, len(indices))
    for each in indices:
        key = mixed(key, each.key if each else 0)
    return key


@compiled
def _walk(node: Node, nodes: list[Node], identities: list[int], slots: list[int]) -> None:
    """Lists each node once, operands first."""
    if node.slot >= 0:
        return
    if node.identity and node.identity in identities:
        node.slot = slots[identities.index(node.identity)]
        return
    for arg in node.args:
        _walk(arg, nodes, identities, slots)
    node.slot = len(nodes)
    nodes.append(node)
    if node.identity:
        identities.append(node.identity)
        slots.append(node.slot)


@compiled
def reducing_cost(is_sum: bool, multiplies: bool) -> int:
    """The instructions of a built-in reducer. An addition is fused with a multiplication."""
    return int(not multiplies) if is_sum else 3


@compiled
def defined(made: Definition) -> Definition:
    """Fills in what follows from the term, whose nodes must be in no other definition."""
    made.nodes, made.reads, made.sources = empty(Node), empty(Read), empty(Name)
    _walk(made.term, made.nodes, empty(int), empty(int))
    keys = empty(int)
    for node in made.nodes:
        made.instructions += node.cost
        made.tests += node.op == TEST
        if node.tensor:
            read = Read(node.tensor, [arg.form for arg in node.args])
            if node.tensor.key not in keys:
                keys.append(node.tensor.key)
                made.sources.append(node.tensor)
            key = key_of(read.tensor, read.indices)
            if key not in keys:
                keys.append(key)
                made.reads.append(read)
    if made.reducer:
        made.instructions += made.combining + reducing_cost(made.reducer == ADD, made.has(MUL))
    made.iterations = product(made.shape) * product(made.reduce_shape)
    return made


@compiled_class
class Contraction:
    """The extents of a sum of products, as a batch of matrix products; see `gemm_view`."""

    batch: int = 1
    rows: int = 1
    columns: int = 1
    depth: int = 1


@compiled
def contraction(definition: Definition) -> Contraction | None:
    term = definition.term
    while term.op == CAST or (term.op == SELECT and term.args[2].op == CONST):
        term = term.args[1 if term.op == SELECT else 0]
    if (
        definition.reducer != ADD
        or term.op != MUL
        or not term.args[0].ops & term.args[1].ops & LOAD
    ):
        return None
    found = Contraction(depth=product(definition.reduce_shape))
    for n, extent in enumerate(definition.shape):
        left, right = term.args[0].axes >> n & 1, term.args[1].axes >> n & 1
        found.batch *= extent if left and right else 1
        found.rows *= extent if left > right else 1
        found.columns *= extent if right > left else 1
    return found
