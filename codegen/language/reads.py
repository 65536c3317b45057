"""Proves, when a workload is defined, that no read falls outside its tensor.

Reading guide. `check_reads` visits each load with its *facts*: the conditions of the `if_then_else`
branches around it. An index is safe if its affine range fits, or if a fact bounds that very index
(`proved`). Otherwise every point is evaluated with NumPy (`counterexample`), which is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language.expr import LOGIC, Axis, Expr, walk
from metaschedule.codegen.language.normal import Forms, conjuncts, negated
from metaschedule.codegen.language.reference import boxes, evaluate, whole_box
from metaschedule.codegen.language.tensor import Tensor, point_of
from metaschedule.common.errors import InputError, LimitError

MAX_POINTS = 2**26  # enumerated for one read
MAX_VALUES = 2**29  # computed by all the enumerations of one workload
MAX_STEPS = 500_000  # in one workload's proofs: about one for each operation in each branch
_UNPROVED = "it cannot be shown to stay inside; guard the index itself with if_then_else"
Facts = tuple[Expr, ...]


@dataclass
class ProofBudget:
    """The work that the proofs of one workload may still do."""

    steps: int = MAX_STEPS
    values: int = MAX_VALUES


def _logic_size(condition: Expr) -> int:
    """Counts the nodes that negating `condition` visits."""
    seen, stack = {id(condition)}, [condition]
    while stack:
        if (node := stack.pop()).op in (*LOGIC, "not"):
            new = {id(arg): arg for arg in node.args if id(arg) not in seen}
            seen.update(new)
            stack += new.values()
    return len(seen)


class _Prover:
    def __init__(self, tensor: Tensor, budget: ProofBudget) -> None:
        self.tensor, self.budget, self.forms = tensor, budget, Forms(tensor)
        self.safe: set[tuple[int, int, int]] = set()

    def spend(self, steps: int) -> None:
        self.budget.steps -= steps
        if self.budget.steps < 0:
            raise LimitError(
                f"at {self.tensor.name}, the workload has too many operations, counting each "
                f"branch; the limit is {MAX_STEPS:,}"
            )

    def facts(self, condition: Expr, holds: bool) -> list[Expr]:
        """Returns the conditions on axes alone that are true where `condition` is `holds`."""

        def reads_data(part: Expr) -> bool:
            if id(part) in self.forms.data or part.op not in (*LOGIC, "not"):
                return id(part) in self.forms.data
            if id(part) not in made:
                made[id(part)] = any(map(reads_data, part.args))
            return made[id(part)]

        made: dict[int, bool] = {}  # negation makes nodes that are not the body's
        parts = conjuncts(condition if holds else negated(condition))
        return [part for part in parts if not reads_data(part)]

    def guarded_loads(self, body: Expr, given: Facts) -> Iterator[tuple[Expr, Facts]]:
        seen: dict[tuple[int, int], Facts] = {}
        stack = [(body, given)]
        while stack:
            node, facts = stack.pop()
            if (id(node), id(facts)) in seen:
                continue
            seen[id(node), id(facts)] = facts
            self.spend(3 * _logic_size(node.args[0]) if node.op in ("select", "not") else 1)
            if node.op == "load":
                yield node, facts
            if node.op == "select":
                stack.append((node.args[0], facts))
                for arg, holds in zip(node.args[1:], (True, False), strict=True):
                    known = self.facts(node.args[0], holds)
                    self.spend(len(facts) // 64)
                    stack.append((arg, (*facts, *known) if known else facts))
            else:
                stack.extend((arg, facts) for arg in node.args)

    def proved(self, index: Expr, extent: int, facts: Facts) -> bool:
        form = self.forms.of(index)
        if form is None:
            return False
        needed = affine.undecided([form, affine.below(form, extent)])
        known: list[Affine] = []
        for fact in facts if needed else ():
            tests = conjuncts(self.forms.normalised(fact))
            self.spend(len(tests))
            known += [each.value for each in tests if each.op == "test"]
        return all(any((need - fact).lo >= 0 for fact in known) for need in needed)

    def spans(self, root: Expr) -> list[frozenset[Axis]]:
        """Returns the set of axes that each node depends on, with the root's set last."""
        found: dict[int, frozenset[Axis]] = {}
        for node in walk(root):
            own = frozenset([node.value] if node.op == "axis" else ())
            found[id(node)] = own.union(*[found[id(arg)] for arg in node.args])
        self.spend(3 * len(found))
        return list(found.values())

    def counterexample(self, index: Expr, extent: int, facts: Facts) -> str | None:
        spans, others = self.spans(index), [(fact, self.spans(fact)) for fact in facts]
        used, relevant = spans[-1], list[Expr]()
        # Facts that share an axis with the index, directly or through each other.
        while near := [(fact, own) for fact, own in others if not own[-1] or own[-1] & used]:
            others = [(fact, own) for fact, own in others if own[-1] and not own[-1] & used]
            for fact, own in near:
                relevant.append(fact)
                spans += own
                used |= own[-1]
        axes = [axis for axis in self.forms.axes if axis in used]
        self.budget.values -= sum(map(_points, spans)) + len(relevant) * _points(used) // 8
        if _points(used) > MAX_POINTS or self.budget.values < 0:
            return _UNPROVED
        for box in boxes(whole_box(axes), [axes], len(spans)):
            self.spend(10 + len(spans))
            if fault := _first_outside(index, extent, relevant, box):
                return fault
        return None

    def fault(self, index: Expr, extent: int, facts: Facts) -> str | None:
        key = id(index), extent, id(facts)
        if id(index) in self.forms.data or key in self.safe:
            return None
        self.spend(1)
        self.safe.add(key)
        proved = self.proved(index, extent, facts)
        return None if proved else self.counterexample(index, extent, facts)


def _points(axes: frozenset[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def _first_outside(
    index: Expr, extent: int, facts: Sequence[Expr], box: dict[Axis, range]
) -> str | None:
    with np.errstate(all="ignore"):
        values = evaluate(index, box, {})
        outside = (values < 0) | (values >= extent)
        for fact in facts:
            outside = outside & evaluate(fact, box, {})
    if not outside.any():
        return None
    point = np.unravel_index(outside.argmax(), outside.shape)
    at = ", ".join(f"{a.name}={box[a][n]}" for a, n in zip(box, point, strict=True))
    return f"it is {np.broadcast_to(values, outside.shape)[point]}" + (f" at {at}" if at else "")


def check_reads(tensor: Tensor, start: int, budget: ProofBudget) -> None:
    """Raises `InputError` if `tensor` may read out of bounds. Its first axis begins at `start`."""
    assert tensor.body is not None
    prover, given = _Prover(tensor, budget), (point_of(tensor.axes)[0] >= start,) if start else ()
    for load, facts in prover.guarded_loads(tensor.body, given):
        source = load.value
        for dim, (index, extent) in enumerate(zip(load.args, source.shape, strict=True)):
            if index.op == "axis" and 0 <= index.value.start <= extent - index.value.extent:
                continue  # most indices are a bare axis that fits, which needs no proof
            if fault := prover.fault(index, extent, facts):
                raise InputError(
                    f"{tensor.name} reads {source.name} out of bounds: index {dim} must be in "
                    f"[0, {extent}), but {fault}"
                )
