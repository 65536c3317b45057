"""Carries extents and values through a stage's splits and fusions, in both directions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.schedule.stage import Fuse, Split, Stage


def extended(extents: dict[str, int], relations: Sequence[Split | Fuse]) -> dict[str, int]:
    """Adds the extent of every loop that `relations` make to the axes' `extents`."""
    for relation in relations:
        if isinstance(relation, Split):
            rest = -(-extents[relation.parent] // math.prod(filter(None, relation.extents)))
            for n, child in enumerate(relation.children):  # faster than a strict `zip`
                extents[child] = relation.extents[n] or rest
        else:
            extents[relation.fused] = math.prod([extents[part] for part in relation.parts])
    return extents


def root_extents(stage: Stage) -> dict[str, int]:
    """The extents of a stage's past and present loops, if it computes all of its tensor."""
    definition = stage.definition
    sizes = zip(definition.axis_names, definition.shape + definition.reduce_shape, strict=True)
    return extended(dict(sizes), stage.relations)


def axis_values(
    relations: Sequence[Split | Fuse], extents: dict[str, int], values: dict[str, Affine]
) -> dict[str, Affine]:
    """Adds the values of all earlier loops and of the axes to `values`, from the present loops.

    Returns the guards of the splits that do not divide evenly, by the name of the loop that would
    overflow. The outermost child of a split needs no guard, since its parent overflows when it
    does.
    """
    overflowing: dict[str, None] = {}
    for relation in reversed(relations):
        if isinstance(relation, Split):
            terms: dict[affine.Atom, int] = {}
            const, stride = 0, 1
            for child in reversed(relation.children):
                value = values[child]
                for atom, k in value.terms.items():
                    terms[atom] = terms.get(atom, 0) + k * stride
                const += value.const * stride
                stride *= extents[child]
            values[relation.parent] = Affine(dict(reversed(terms.items())), const)
            if relation.children[0] in overflowing or stride != extents[relation.parent]:
                overflowing.pop(relation.children[0], None)
                overflowing[relation.parent] = None
        else:
            parts = {part: extents[part] for part in relation.parts}
            values |= affine.unflatten(values[relation.fused], parts)
    return {name: affine.below(values[name], extents[name]) for name in overflowing}


def loop_values(
    stage: Stage, extents: dict[str, int], values: dict[str, Affine]
) -> dict[str, Affine]:
    """Returns the value of every loop in the iteration that computes the point `values`."""
    values = dict(values)
    for relation in stage.relations:
        if isinstance(relation, Split):
            children = {child: extents[child] for child in relation.children}
            values |= affine.unflatten(values[relation.parent], children)
        else:
            sizes = [extents[part] for part in relation.parts]
            values[relation.fused] = affine.flatten(map(values.__getitem__, relation.parts), sizes)
    return values
