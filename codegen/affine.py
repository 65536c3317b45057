"""Affine forms: the integer arithmetic of indices and loop bounds.

Reading guide. A *form* (`Affine`) is a constant plus a weighted sum of *atoms*. An atom is a loop
variable (`Var`), or the floor quotient or remainder of another form by a constant (`Part`). Every
variable knows its extent, so every form knows its range and can be simplified without any context.
A *condition* is a form too, and holds where its value is at least 0.

Most of the simplification is in `Affine.divmod`. Bounds inference rests on `Affine.sweep`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from math import gcd, prod
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
MAX_SIZE = 256  # nested quotients share their parts, so a form can double with each substitution


class Atom:
    """A term of a form, with a value in [0, hi]. Atoms compare by identity, for speed."""

    __slots__ = ("hi", "size", "vars")
    hi: int
    size: int  # the number of atoms in it, when it is written out in full
    vars: tuple[Var, ...]


class Var(Atom):
    """A loop variable, which runs from 0 to `extent - 1`."""

    __slots__ = ("__weakref__", "extent", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name = name
        self.extent = extent
        self.hi = extent - 1
        self.size = 1
        self.vars = (self,)

    def __repr__(self) -> str:
        return self.name


class Part(Atom):
    """`arg // by` or `arg % by`, where `arg` is never negative. Only `_part` makes them."""

    __slots__ = ("__weakref__", "_quotient", "arg", "by", "is_quotient")

    def __init__(self, arg: Affine, by: int, is_quotient: bool) -> None:
        self.arg = arg
        self.by = by
        self.is_quotient = is_quotient
        self.hi = arg.hi // by if is_quotient else by - 1
        self.size = 1 + arg.size
        self.vars = arg.vars
        self._quotient: Affine | None = None

    @property
    def quotient(self) -> Affine:
        """`arg // by`, simplified."""
        if self._quotient is None:
            self._quotient = self.arg // self.by
        return self._quotient

    def __repr__(self) -> str:
        arg = str(self.arg) if self.arg.as_var() else f"({self.arg})"
        return f"{arg} {'//' if self.is_quotient else '%'} {self.by}"


_parts: WeakValueDictionary[object, Part] = WeakValueDictionary()


def _part(arg: Affine, by: int, is_quotient: bool) -> Affine:
    """The quotient or the remainder as a form. Equal parts are one object, as atoms must be."""
    key = frozenset(arg.terms.items()), arg.const, by, is_quotient
    return of(_parts.get(key) or _parts.setdefault(key, Part(arg, by, is_quotient)))


class Affine:
    """`const + sum(coefficient * atom)`. Immutable; no coefficient is 0."""

    __slots__ = ("_vars", "const", "terms")

    def __init__(self, terms: dict[Atom, int], const: int = 0) -> None:
        self.terms = terms
        self.const = const
        self._vars: tuple[Var, ...] | None = None

    @property
    def lo(self) -> int:
        total = self.const
        for atom, k in self.terms.items():
            if k < 0:
                total += k * atom.hi
        return total

    @property
    def hi(self) -> int:
        total = self.const
        for atom, k in self.terms.items():
            if k > 0:
                total += k * atom.hi
        return total

    @property
    def vars(self) -> tuple[Var, ...]:
        if self._vars is None:
            self._vars = tuple({var: None for atom in self.terms for var in atom.vars})
        return self._vars

    @property
    def size(self) -> int:
        return sum([atom.size for atom in self.terms])

    def is_within_limits(self) -> bool:
        """Whether the form cannot overflow 64 bits, and has at most `MAX_SIZE` atoms."""
        reach = abs(self.const) + sum([abs(k) * max(atom.hi, 1) for atom, k in self.terms.items()])
        return reach < 2**62 and self.size <= MAX_SIZE

    def as_var(self) -> Var | None:
        """Returns the variable if the form is exactly one variable, and otherwise None."""
        if len(self.terms) == 1 and not self.const:
            ((atom, k),) = self.terms.items()
            if k == 1 and isinstance(atom, Var):
                return atom
        return None

    def stride(self, var: Var) -> int | None:
        """Returns the form's change for each step of `var`, or None if that is not constant."""
        for atom in self.terms:
            if atom is not var and var in atom.vars:
                return None
        return self.terms.get(var, 0)

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items())) ^ self.const if self.terms else self.const

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.const == other.const and self.terms == other.terms

    def plus(self, other: Affine, scale: int) -> Affine:
        """`self + scale * other`, for a `scale` that is not 0."""
        terms = dict(self.terms)
        _accumulate(terms, other.terms, scale)
        return Affine(terms, self.const + scale * other.const)

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.const + other)
        return self.plus(other, 1)

    def __sub__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.const - other)
        return self.plus(other, -1)

    def __neg__(self) -> Affine:
        return self * -1

    def __mul__(self, scale: int) -> Affine:
        if not scale:
            return ZERO
        return Affine({atom: k * scale for atom, k in self.terms.items()}, self.const * scale)

    def __floordiv__(self, by: int) -> Affine:
        return self.divmod(by)[0]

    def __mod__(self, by: int) -> Affine:
        return self.divmod(by)[1]

    def divmod(self, by: int) -> tuple[Affine, Affine]:
        """The floor quotient and the remainder by a positive constant."""
        if by == 1:
            return self, ZERO
        # (by*q + r) // by == q + r // by, and q takes whatever keeps r from being negative.
        rest = Affine({a: k for a, k in self.terms.items() if k % by and a.hi}, self.const)
        shift = rest.lo // by
        whole = Affine({a: k // by for a, k in self.terms.items() if not k % by}, shift)
        rest -= shift * by
        if rest.hi < by:
            return whole, rest
        # (g*big + small) // (g*m) == big // m, where 0 <= small < g.
        ordered = sorted(rest.terms.items(), key=lambda term: -abs(term[1]))
        g = by
        for count, (_, k) in enumerate(ordered, 1):
            g = gcd(g, k)
            if g == 1:
                break
            small = Affine(dict(ordered[count:]), rest.const)
            carry = small.lo // g
            if small.hi // g == carry:
                big = Affine({a: k // g for a, k in ordered[:count]}, carry)
                quotient, remainder = big.divmod(by // g)
                return whole + quotient, (small - carry * g).plus(remainder, g)
        atom, k = ordered[0]
        remainder = _part(rest, by, False)
        if len(ordered) == 1 and k == 1 and isinstance(atom, Part):
            if atom.is_quotient:  # (x // a + c) // by == (x + a*c) // (a*by)
                return whole + (atom.arg + atom.by * rest.const) // (atom.by * by), remainder
            if not rest.const and not atom.by % by:  # x % (m*by) // by == x // by % m
                quotient, remainder = atom.arg.divmod(by)
                return whole + quotient % (atom.by // by), remainder
        return whole + _part(rest, by, True), remainder

    def substitute(self, values: Mapping[Var, Affine]) -> Affine:
        if not self.terms:
            return self
        if var := self.as_var():
            return values.get(var, self)
        terms: dict[Atom, int] = {}
        const = self.const
        for atom, k in self.terms.items():
            value: Affine | None = None
            if isinstance(atom, Var):
                value = values.get(atom)
            elif isinstance(atom, Part) and not values.keys().isdisjoint(atom.vars):
                value = atom.arg.substitute(values).divmod(atom.by)[not atom.is_quotient]
            if value is None:
                _accumulate(terms, {atom: 1}, k)
            else:
                _accumulate(terms, value.terms, k)
                const += k * value.const
        return Affine(terms, const)

    def recombined(self) -> Affine:
        """The same form, with every `n * (x // n) + x % n` put back together as `x`."""
        for atom, k in self.terms.items():
            if type(atom) is Part and not atom.is_quotient:
                quotient = atom.quotient
                scale = k * atom.by
                for each, q in quotient.terms.items():
                    if self.terms.get(each) != scale * q:
                        break
                else:
                    joined = self.plus(quotient, -scale).plus(of(atom), -k).plus(atom.arg, k)
                    return joined.recombined()
        return self

    def span(self, moving: Set[Var]) -> int:
        """Returns the extent that `sweep` would, without the cost of computing the base."""
        extent = 1
        for atom, k in self.terms.items():
            if atom in moving:
                extent += abs(k) * atom.hi
            elif not moving.isdisjoint(atom.vars):
                return self.sweep(moving)[1]
        return extent

    def sweep(self, moving: Set[Var]) -> tuple[Affine, int]:
        """Returns the base and extent of an interval that covers the form as `moving` vary."""
        terms: dict[Atom, int] = {}
        const, span = self.const, 0
        for atom, k in self.terms.items():
            width = atom.hi
            if isinstance(atom, Part):
                if moving.isdisjoint(atom.vars):
                    _accumulate(terms, {atom: 1}, k)
                    continue
                start, extent = atom.arg.sweep(moving)
                if atom.is_quotient and start.terms:
                    step = gcd(atom.by, *start.terms.values())
                    latest = atom.by - step + start.const % step  # the largest start % by
                    width = (latest + extent - 1) // atom.by
                    first = start // atom.by
                    _accumulate(terms, first.terms, k)
                    const += k * first.const
            elif atom not in moving:
                _accumulate(terms, {atom: 1}, k)
                continue
            span += abs(k) * width
            if k < 0:
                const += k * width
        return Affine(terms, const), span + 1

    def __repr__(self) -> str:
        text = ""
        for atom, k in self.terms.items():
            bare = isinstance(atom, Var) or k == 1
            term = (f"{atom}" if bare else f"({atom})") + (f" * {abs(k)}" if abs(k) > 1 else "")
            text += f" {'-' if k < 0 else '+'} {term}"
        if self.const or not text:
            text += f" {'-' if self.const < 0 else '+'} {abs(self.const)}"
        return text[3:] if text[1] == "+" else "-" + text[3:]


def _accumulate(into: dict[Atom, int], terms: dict[Atom, int], scale: int) -> None:
    for atom, k in terms.items():
        total = into.get(atom, 0) + k * scale
        if total:
            into[atom] = total
        else:
            del into[atom]


ZERO = Affine({})


def of(atom: Atom) -> Affine:
    return Affine({atom: 1})


def value_of(var: Var) -> Affine:
    """The variable as a form, or 0 if its loop has only one iteration."""
    return of(var) if var.hi else ZERO


def constant(value: int) -> Affine:
    return Affine({}, value)


def flatten(indices: Iterable[Affine], extents: Sequence[int]) -> Affine:
    """The row-major offset of `indices`."""
    return strided(indices, [prod(extents[n + 1 :]) for n in range(len(extents))])


def position(loops: Sequence[Var]) -> Affine:
    """The number of the current iteration of nested `loops`, which are listed outermost first."""
    return flatten(map(of, loops), [var.extent for var in loops])


def unflatten(offset: Affine, extents: Mapping[T, int]) -> dict[T, Affine]:
    """The inverse of `flatten`. The first index takes whatever is left, and does not wrap."""
    keys, indices = list(extents), {}
    for key in keys[:0:-1]:
        offset, indices[key] = offset.divmod(extents[key])
    return indices | dict.fromkeys(keys[:1], offset)


def strided(indices: Iterable[Affine], strides: Iterable[int]) -> Affine:
    """The offset of `indices` in a buffer with these strides."""
    terms: dict[Atom, int] = {}
    const = 0
    for index, stride in zip(indices, strides, strict=True):
        const += stride * index.const
        _accumulate(terms, index.terms, stride)
    return Affine(terms, const).recombined()


def alignment(form: Affine, most: int) -> int:
    """The largest divisor of `most` that the form is always a multiple of."""
    return gcd(most, form.const, *[k for atom, k in form.terms.items() if atom.hi])


def without(test: Affine, var: Var) -> Affine:
    """Returns `test` without `var` if its truth does not depend on `var`, and else unchanged."""
    step = test.stride(var)
    coarse = test // (abs(step) * var.extent) if step else test
    return test if var in coarse.vars else coarse


def below(value: Affine, limit: int) -> Affine:
    """The condition `value < limit`."""
    return -value + (limit - 1)


def reduced(condition: Affine) -> Affine:
    """Returns an equivalent condition whose coefficients have no common factor."""
    g = gcd(*condition.terms.values())
    if g <= 1:
        return condition
    return Affine({atom: k // g for atom, k in condition.terms.items()}, condition.const // g)


def undecided(conditions: Iterable[Affine]) -> tuple[Affine, ...]:
    """The conditions that may fail, reduced, and with none repeated."""
    return tuple({reduced(each): None for each in conditions if each.lo < 0})
