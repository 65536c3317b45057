"""The compiled counterpart of `codegen.affine`: sums of variables, quotients and remainders.

A variable is known by its `level`. That of a loop counts the loops around it, those of its hosts
included, so the variables that run inside `depth` loops are those of that level or more. The axes
of a definition have the levels -1, -2 and so on.
"""

from __future__ import annotations

from metaschedule.codegen.affine import MAX_SIZE
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import gcd, mixed, product


@compiled_class
class Atom:
    """A variable, or a part: `arg // by` or `arg % by`. It lies in [0, hi]."""

    key: int  # the same for equal atoms
    hi: int
    outermost: int  # the least and the greatest level of its variables
    innermost: int
    size: int = 1  # atoms, if it is written out in full
    arg: Form | None = None
    by: int = 0
    is_quotient: bool = False

    def uses(self, level: int) -> bool:
        if level in (self.outermost, self.innermost):
            return True
        return (
            self.arg is not None
            and self.outermost < level < self.innermost
            and self.arg.uses(level)
        )


@compiled_class
class Term:
    atom: Atom
    k: int


@compiled_class
class Form:
    """`const + sum(k * atom)`. No coefficient is 0, and a form is not changed once it is used."""

    terms: list[Term]
    const: int = 0

    @property
    def lo(self) -> int:
        total = self.const
        for term in self.terms:
            total += min(term.k, 0) * term.atom.hi
        return total

    @property
    def hi(self) -> int:
        total = self.const
        for term in self.terms:
            total += max(term.k, 0) * term.atom.hi
        return total

    @property
    def size(self) -> int:
        total = 0
        for term in self.terms:
            total += term.atom.size
        return total

    @property
    def key(self) -> int:
        """The same for equal forms, in whatever order their terms are."""
        total = mixed(self.const, 0)
        for term in self.terms:
            total ^= mixed(term.atom.key, term.k)
        return total

    @property
    def is_tame(self) -> bool:
        reach = float(abs(self.const))
        for term in self.terms:
            reach += float(abs(term.k)) * max(term.atom.hi, 1)
        return reach < 2.0**62 and self.size <= MAX_SIZE

    @property
    def variable(self) -> Atom | None:
        """The variable, if the form is that and a constant."""
        if len(self.terms) != 1 or self.terms[0].k != 1 or self.terms[0].atom.arg:
            return None
        return self.terms[0].atom

    def uses(self, level: int) -> bool:
        for term in self.terms:
            if term.atom.uses(level):
                return True
        return False

    def coefficient(self, level: int) -> int:
        """Of the variable itself, apart from any part that it is in."""
        for term in self.terms:
            if term.atom.innermost == level and not term.atom.arg:
                return term.k
        return 0

    def stride(self, level: int) -> int:
        """The change for each step of a variable, or `UNEVEN`."""
        for term in self.terms:
            if term.atom.arg and term.atom.uses(level):
                return UNEVEN
        return self.coefficient(level)

    def add_term(self, term: Term) -> None:
        for n, own in enumerate(self.terms):
            if own.atom.key == term.atom.key:
                if own.k + term.k:
                    self.terms[n] = Term(own.atom, own.k + term.k)
                else:
                    self.terms.pop(n)
                return
        self.terms.append(term)

    def add(self, other: Form, scale: int) -> Form:
        """Adds `scale * other` to a form that is still being made, and returns that."""
        for term in other.terms:
            self.add_term(term if scale == 1 else Term(term.atom, term.k * scale))
        self.const += scale * other.const
        return self

    def plus(self, other: Form, scale: int) -> Form:
        return Form(self.terms[:], self.const).add(other, scale)

    def times(self, scale: int) -> Form:
        return constant(0).add(self, scale) if scale else ZERO

    def shifted(self, by: int) -> Form:
        return Form(self.terms, self.const + by) if by else self


UNEVEN = -(2**62)  # a stride that is not constant
ZERO = Form([])


@compiled
def constant(value: int) -> Form:
    return Form(empty(Term), value)


@compiled
def of(atom: Atom) -> Form:
    return Form([Term(atom, 1)])


@compiled
def variable(level: int, extent: int) -> Form:
    return of(Atom(mixed(level, extent), extent - 1, level, level))


@compiled
def axis(position: int, extent: int) -> Form:
    return variable(-1 - position, extent)


@compiled
def part(arg: Form, by: int, is_quotient: bool) -> Form:
    first = arg.terms[0].atom
    outermost, innermost = first.outermost, first.innermost
    for term in arg.terms:
        outermost, innermost = (
            min(outermost, term.atom.outermost),
            max(innermost, term.atom.innermost),
        )
    key, hi = mixed(arg.key, 2 * by + is_quotient), arg.hi // by if is_quotient else by - 1
    return of(Atom(key, hi, outermost, innermost, 1 + arg.size, arg, by, is_quotient))


@compiled
def largest_first(terms: list[Term]) -> list[Term]:
    ordered = terms[:]
    for n in range(1, len(ordered)):
        while n and abs(ordered[n].k) > abs(ordered[n - 1].k):
            ordered[n - 1], ordered[n], n = ordered[n], ordered[n - 1], n - 1
    return ordered


@compiled
def divided(form: Form, by: int) -> tuple[Form, Form]:
    """The floor quotient and the remainder, simplified as `Affine.divmod` does."""
    whole, rest = constant(0), constant(form.const)
    for term in form.terms:
        if abs(term.k) >= by and not term.k % by:
            whole.terms.append(Term(term.atom, term.k // by))
        elif term.atom.hi:
            rest.terms.append(term)
    whole.const = rest.lo // by
    rest.const -= whole.const * by
    if rest.hi < by:
        return whole, rest
    ordered, common = largest_first(rest.terms), by
    for count in range(1, len(ordered) + 1):
        common = gcd(common, ordered[count - 1].k)
        if common == 1:
            break
        small = Form(ordered[count:], rest.const)
        carry = small.lo // common
        if small.hi // common == carry:
            big = Form([Term(each.atom, each.k // common) for each in ordered[:count]], carry)
            quotient, remainder = divided(big, by // common)
            return whole.add(quotient, 1), small.shifted(-carry * common).plus(remainder, common)
    atom = ordered[0].atom
    if len(ordered) == 1 and ordered[0].k == 1 and atom.arg:
        if atom.is_quotient:
            quotient = divided(atom.arg.shifted(atom.by * rest.const), atom.by * by)[0]
            return whole.add(quotient, 1), part(rest, by, False)
        if not rest.const and not atom.by % by:
            quotient, remainder = divided(atom.arg, by)
            return whole.add(divided(quotient, atom.by // by)[1], 1), remainder
    return whole.add(part(rest, by, True), 1), part(rest, by, False)


@compiled
def substituted(form: Form, point: list[Form]) -> Form:
    """The form with a value in place of each axis."""
    alone = form.variable
    if alone and alone.innermost < 0:
        return point[-1 - alone.innermost].shifted(form.const)
    made = constant(form.const)
    for term in form.terms:
        atom = term.atom
        if atom.outermost >= 0:
            made.add_term(term)
        elif atom.arg:
            quotient, remainder = divided(substituted(atom.arg, point), atom.by)
            made.add(quotient if atom.is_quotient else remainder, term.k)
        else:
            made.add(point[-1 - atom.innermost], term.k)
    return made


@compiled
def _holds_all(form: Form, other: Form, scale: int) -> bool:
    found = 0
    for wanted in other.terms:
        for term in form.terms:
            found += term.atom.key == wanted.atom.key and term.k == scale * wanted.k
    return found == len(other.terms)


@compiled
def recombined(form: Form) -> Form:
    """With every `n * (x // n) + x % n` put back together as `x`."""
    for term in form.terms:
        atom = term.atom
        if atom.arg and not atom.is_quotient:
            quotient, scale = divided(atom.arg, atom.by)[0], term.k * atom.by
            if _holds_all(form, quotient, scale):
                joined = form.plus(quotient, -scale).add(of(atom), -term.k)
                return recombined(joined.add(atom.arg, term.k))
    return form


@compiled
def swept(form: Form, depth: int) -> tuple[Form, int]:
    """The start and the extent of an interval that holds the form, inside `depth` loops."""
    start, extent = constant(form.const), 1
    for term in form.terms:
        atom, width = term.atom, term.atom.hi
        if atom.innermost < depth:
            start.add_term(term)
            continue
        if atom.arg and atom.is_quotient and atom.outermost < depth:
            inner, span = swept(atom.arg, depth)
            if inner.terms:
                step = atom.by
                for each in inner.terms:
                    step = gcd(step, each.k)
                width = (atom.by - step + inner.const % step + span - 1) // atom.by
                start.add(divided(inner, atom.by)[0], term.k)
        extent += abs(term.k) * width
        start.const += min(term.k, 0) * width
    return start, extent


@compiled
def flattened(indices: list[Form], extents: list[int]) -> Form:
    """The row-major offset of `indices`."""
    made, stride = constant(0), product(extents)
    for n, index in enumerate(indices):
        stride //= extents[n]
        made.add(index, stride)
    return recombined(made)


@compiled
def below(value: Form, limit: int) -> Form:
    """The condition `value < limit`. A condition holds where its form is at least 0."""
    return constant(limit - 1).add(value, -1)


@compiled
def reduced(condition: Form) -> Form:
    common = 0
    for term in condition.terms:
        common = gcd(common, term.k)
    if common <= 1:
        return condition
    terms = [Term(term.atom, term.k // common) for term in condition.terms]
    return Form(terms, condition.const // common)


@compiled
def undecided(conditions: list[Form]) -> list[Form]:
    """Those of `conditions` that may fail, each once."""
    found, keys = empty(Form), empty(int)
    for each in conditions:
        if each.lo < 0 and reduced(each).key not in keys:
            found.append(reduced(each))
            keys.append(found[-1].key)
    return found
