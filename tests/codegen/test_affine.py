"""The index simplifier, against Python's integers."""

import itertools
import random

import pytest

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var


def random_form(rng, variables, depth=0):
    """A form, and a function that computes the same in plain integers."""
    if depth > 3 or rng.random() < 0.2:
        var = rng.choice(variables)
        return affine.of(var), lambda point: point[var]
    (a, f), n = random_form(rng, variables, depth + 1), rng.choice([1, 2, 3, 4, 6, 8, 12])
    op = rng.random()
    if op < 0.5:
        (b, g), k, c = (
            random_form(rng, variables, depth + 1),
            rng.choice([n, n, -n]),
            rng.randint(-3, 5),
        )
        return a * k + b + c, lambda point: f(point) * k + g(point) + c
    if op < 0.7:
        return a // n, lambda point: f(point) // n
    if op < 0.9:
        return a % n, lambda point: f(point) % n
    return (a // n * n + a % n).recombined(), f


def value(form, point):
    result = form.substitute({var: affine.constant(n) for var, n in point.items()})
    assert not result.terms
    return result.const


@pytest.mark.parametrize("seed", range(4))
def test_values_ranges_and_sweeps(seed):
    rng = random.Random(seed)
    for _ in range(150):
        variables = [Var(name, rng.choice([1, 2, 3, 4, 6])) for name in "abc"]
        form, function = random_form(rng, variables)
        base, extent = form.sweep(set(variables[1:]))
        assert form.span(set(variables[1:])) == extent
        for values in itertools.product(*(range(var.extent) for var in variables)):
            point = dict(zip(variables, values, strict=True))
            assert form.lo <= value(form, point) == function(point) <= form.hi
            assert 0 <= function(point) - value(base, {variables[0]: values[0]}) < extent
            assert (value(affine.reduced(form), point) >= 0) == (function(point) >= 0)


def test_a_split_undoes_a_division():
    outer, inner = Var("o", 5), Var("i", 8)
    index = affine.of(outer) * 8 + affine.of(inner)
    assert (index // 8, index % 8) == (affine.of(outer), affine.of(inner))
    assert index // 16 == affine.of(outer) // 2
    assert affine.flatten([index // 3, index % 3], [14, 3]) == index
