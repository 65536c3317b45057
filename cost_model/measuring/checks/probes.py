"""Further inputs, on which chosen terms of a reduction decide its result.

On random inputs a maximum depends on one of its terms, a long product is 0, an `and` is false, and
one term of a long sum is lost in the tolerance. So a kernel could skip most terms and pass. A
*probe* fills the reduction's inputs with one *background* value, and puts a *spike* at some terms
of each row. Which two values make a term count depends on the workload, so pairs are tried in the
reference until losing one spike shows in the outputs. Probes with that pair then move the spikes
over the terms: over all if that is cheap, and otherwise over both ends, every lane and every
stretch. The background alone shows a wrong identity.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product, starmap, takewhile
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import FLOATS, Array
from metaschedule.codegen.language.expr import Expr, Reducer, axes_in, walk
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.cost_model.measuring.checks.expectation import mismatches
from metaschedule.cost_model.measuring.checks.probe_results import (
    Ambiguous,
    Results,
    Sample,
    Values,
)
from metaschedule.cost_model.measuring.checks.terms import (
    Reduction,
    nodes_of,
    reductions,
    sources,
    spread,
    without,
)

# Work is counted in points of the reference, which take about 10 ns each.
ALL_POINTS = 2**30  # for making a workload's probes; few need more than a hundredth of it
LARGEST = 2**28  # one run of the largest workload that gets any
TRIAL_POINTS = 2**22  # for running one reduction's probes on a kernel, unless they would be too few
STAGE_POINTS = 10_000  # what evaluating a stage, or a step of it, costs at the least
FEWEST_RUNS, MOST_RUNS = 8, 800  # of the reference: for one reduction, and for the workload
FEWEST_TERMS, MOST_PROBES = 34, 128  # of one reduction; the first is 32 lanes and both ends
FEW_ROWS = 16  # below which the terms that a kernel drops may happen to cancel in every row
EXTREME = 1e308  # stands for a type's largest finite value

Pair = tuple[float, float]  # a background and a spike
_HIGH: list[Pair] = [(-EXTREME, -1), (-4096, -1), (0, 4096)]  # so far apart that `exp` overflows
_LOW: list[Pair] = [(EXTREME, 1), (4096, 1), (0, -4096)]
_MILD: list[Pair] = [(0, 1), (-128, 0), (1, 3), (1, 0), (-16, 8), (16, -8)]


class Probe(NamedTuple):
    """Inputs that differ from the random ones, and what a right kernel gives on them."""

    stage: Tensor  # whose terms it singles out
    backgrounds: dict[Tensor, Any]
    spikes: dict[Tensor, tuple[Array, Array]]  # flat indices, and their values
    samples: Sequence[Sample] = ()  # one of each output

    def inputs(self, random: Values) -> Values:
        """All of the workload's inputs, given its `random` ones."""
        filled = {t: np.full(t.shape, value, t.dtype) for t, value in self.backgrounds.items()}
        for tensor, (places, values) in self.spikes.items():
            filled[tensor].put(places, values)
        return {**random, **filled}


class _Plan(NamedTuple):
    """Where a series of probes puts its spikes."""

    pair: Pair
    rows: Array  # that get spikes
    spiked: int  # how many of the inputs get them; `x[k] - y[k]` needs them in only one
    per_row: int = 1
    probes: int = 1

    @property
    def spikes(self) -> int:
        """The number of spikes in one probe."""
        return len(self.rows) * self.per_row

    def wanted(self, terms: int, affordable: int) -> int:
        """How many probes to make: enough for all of the `terms` where that is within reach."""
        every = -(-terms // self.spikes)
        if every <= max(affordable, FEWEST_TERMS // len(self.rows)):
            return every
        return max(affordable, -(-FEWEST_TERMS // self.spikes), 4 * (self.per_row > 1))

    def terms(self, reduction: Reduction) -> Array:
        """The terms that get a spike, by probe and by row. A row's spikes lie together, because
        losing a stretch would not change the average of evenly spread ones."""
        chosen = spread(reduction.terms, self.probes * self.spikes)
        return chosen.reshape(self.probes, len(self.rows), self.per_row)


def _in_type(value: Any, dtype: str) -> Array:
    limits: Any = np.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)
    if np.ndim(value) == 0 and abs(value) >= EXTREME:
        infinite = dtype in FLOATS and math.isinf(value)
        return np.asarray(value if infinite else limits.max if value > 0 else limits.min, dtype)
    return np.asarray(np.clip(value, float(limits.min), float(limits.max))).astype(dtype)


def _is_contraction(reduction: Reduction) -> bool:
    """Whether a reduction's terms are products of different tensors, and so of either sign."""

    def tensors(factor: Expr) -> set[Tensor]:
        loads = (node for node in walk(factor) if node.op == "load")
        return {e.value for e in loads if not set(axes_in(e)).isdisjoint(reduction.term_axes)}

    products = [[*map(tensors, e.args)] for e in nodes_of([reduction.stage]) if e.op == "mul"]
    return any(a and b and a != b for a, b in products)


def _uses_float16(workload: Workload, reduction: Reduction) -> bool:
    return any("float16" in each.dtype for each in (reduction.stage, *workload.outputs))


def _needs_probes(workload: Workload, reduction: Reduction) -> bool:
    """Random inputs are enough for many short sums, and for a scan that never forgets a step."""
    if reduction.terms == 1:
        return False
    if reduction.stage.recurrence:
        hiding = {"max", "min", "select", "and", "or", "mul"}
        return bool(reduction.operations & hiding) and "reduce" not in reduction.operations
    if reduction.operations != {"add"} or reduction.rows < FEW_ROWS:
        return True
    longest = (2**18, 2**13) if _is_contraction(reduction) else (2**11, 2**5)
    return reduction.terms > longest[_uses_float16(workload, reduction)]


def _points(workload: Workload) -> int:
    """What one run of the reference costs."""
    steps = {stage: cell.scan.shape[0] for cell in workload.cells for stage in cell.stages}
    total = 0
    for stage in workload.stages:
        points = math.prod(axis.extent for axis in stage.axes + stage.reduce_axes)
        body = stage.body if stage.reduce_axes else None
        if body is not None and body.args[0].op == "mul":
            operands = sum(math.prod(each.shape) for each in (stage, *stage.sources))
            points = min(points, points // 32 + operands)  # a matrix product
        elif body is not None and isinstance(body.value[0], Reducer):
            points *= 4
        total += points + STAGE_POINTS * steps.get(stage, 1)
    return total


def _pairs(workload: Workload, reduction: Reduction) -> list[Pair]:
    """The pairs of a background and a spike to try, the most promising first."""
    stage, operations = reduction.stage, reduction.operations
    falls = operations - {"operand", "load"} in ({"min"}, {"and"})
    far = _LOW + _HIGH if falls else _HIGH + _LOW
    if stage in workload.outputs and operations in ({"max"}, {"min"}):
        far = [(math.inf, 1) if falls else (-math.inf, -1), *far]
    tests = (node for node in nodes_of([stage]) if node.op in ("eq", "ne"))
    numbers = {each.value for test in tests for each in test.args if each.op == "const"}
    mild = _MILD + [pair for n in sorted(numbers) for pair in ((n + 1, n), (n, n + 1))]
    if reduction.selects:
        return far + mild
    signs: list[Pair] = [(1, -1)] * (bool(stage.recurrence) and "mul" in operations)
    return signs + mild + [pair for pair in far if abs(pair[0]) < EXTREME]


class _Prober:
    """Makes the probes of one reduction, with about `runs` runs of the reference."""

    def __init__(self, workload: Workload, reduction: Reduction, random: Values, runs: int) -> None:
        self.workload, self.reduction, self.random, self.runs = workload, reduction, random, runs
        first = np.zeros(1, np.int64)
        self.varied = list(sources(reduction, first, first, random))

    def rows(self, count: int) -> Array:
        """Chooses `count` rows, preferring those with no padding at either end."""
        reduction = self.reduction
        if count == reduction.rows:
            return np.arange(count)
        rows = np.random.default_rng(0).permutation(reduction.rows)[: 2 * count + 64]
        ends = [np.full_like(rows, end) for end in (0, reduction.terms - 1)]
        padded = sum(sources(reduction, rows, e, self.random)[self.varied[0]] < 0 for e in ends)
        return np.sort(rows[np.argsort(padded, kind="stable")[:count]])

    def probe(self, plan: _Plan, terms: Array, lost: int = -1) -> Probe:
        """A probe with spikes at `terms`, of shape (rows, spikes), except at the term `lost`."""
        reduction, (background, spike) = self.reduction, plan.pair
        # In a running maximum, each spike must stand out from those before it.
        rises = reduction.selects * (1 if spike > background else -1) * np.arange(terms.shape[1])
        heights = np.broadcast_to(spike + rises, terms.shape).ravel()
        rows, terms = plan.rows.repeat(terms.shape[1]), np.sort(terms).ravel()
        found, spikes = sources(reduction, rows, terms, self.random), {}
        for tensor in self.varied[: plan.spiked]:
            kept = (found[tensor] >= 0) & (terms != lost)
            spikes[tensor] = found[tensor][kept], _in_type(heights[kept], tensor.dtype)
        backgrounds = {each: _in_type(background, each.dtype) for each in self.varied}
        return Probe(reduction.stage, backgrounds, spikes)

    def results(self, probe: Probe) -> Results:
        self.runs -= 1
        return Results(self.workload, probe.inputs(self.random))

    def completed(self, probe: Probe, results: Results) -> Probe:
        try:
            return probe._replace(samples=results.samples(math.prod(probe.stage.shape)))
        finally:
            self.runs -= results.runs - 1

    def checked(self, probe: Probe) -> Probe | None:
        """`probe` with its results, if right kernels agree on them."""
        with suppress(Ambiguous):
            return self.completed(probe, self.results(probe))
        return None

    def revealing(self, plan: _Plan) -> Probe | None:
        """A probe of `plan`, if a kernel that dropped one of its spikes would fail it."""
        reduction, workload, stage = self.reduction, self.workload, self.reduction.stage
        terms = plan.terms(reduction)[plan.probes // 2]
        probe, lost = self.probe(plan, terms), terms[len(terms) // 2, plan.per_row // 2]
        results = self.results(probe)
        if stage.recurrence:
            faulty = self.results(self.probe(plan, terms, lost)).values
        else:
            mutant = without(reduction, lost)
            value = reference.run([mutant], results.values)[mutant]
            self.runs -= 1
            if np.array_equal(value, results.values[stage]):
                return None
            faulty = _resumed(workload, results.values | {stage: value}, stage)
        probe = self.completed(probe, results)
        pairs = zip(workload.outputs, probe.samples, strict=True)
        wrong = (mismatches(faulty[e].take(at), *right).any() for e, (at, *right) in pairs)
        return probe if any(wrong) else None

    def first_revealing(self, plans: Iterable[_Plan]) -> tuple[_Plan, Probe] | None:
        """The first plan with a revealing probe, and that probe. It leaves most runs unspent."""
        reserve = max(self.runs - max(self.runs // 4, FEWEST_RUNS), 0)
        for plan in takewhile(lambda _: self.runs > reserve, plans):
            with suppress(Ambiguous):
                if probe := self.revealing(plan):
                    return plan, probe
        return None

    def plans(self) -> Iterator[_Plan]:
        """Plans with one spike to a row. If rows share input elements, only some rows get one."""
        elements = max(math.prod(each.shape) for each in self.varied)
        most = min(self.reduction.rows, max(elements // self.reduction.terms, 1))
        rows = [self.rows(count) for count in dict.fromkeys([most, 1])]
        choices = _pairs(self.workload, self.reduction), rows, dict.fromkeys([len(self.varied), 1])
        return starmap(_Plan, product(*choices))

    def denser(self, plan: _Plan) -> list[_Plan]:
        """Plans with many spikes to a row, densest first, if every term adds to the result.

        The spikes stay a minority, or a variance would not change when one is lost. Small counts
        are no multiples of 16, or an average would not change when a vector lane is lost.
        """
        reduction = self.reduction
        if reduction.selects and not reduction.stage.recurrence:
            return []
        most = 2**9 if _uses_float16(self.workload, reduction) and not reduction.selects else 2**18
        enough = -(-reduction.terms // max(len(plan.rows), 1 if reduction.stage.recurrence else 4))
        counts = {min(each, enough) for each in (most, most // 16, 1000, 100, 12) if each <= most}
        return [plan._replace(per_row=each) for each in sorted(counts - {1}, reverse=True)]

    def backgrounds(self, plan: _Plan) -> list[Probe | None]:
        """Probes with no spike. A user's reducer gets more, since its identity may be anything."""
        (background, spike), nowhere = plan.pair, np.zeros((len(plan.rows), 0), np.int64)
        values = [background, *[-background, spike] * ("operand" in self.reduction.operations)]
        plans = [plan._replace(pair=(each, spike)) for each in dict.fromkeys(values)]
        return [self.checked(self.probe(each, nowhere)) for each in plans]

    def probes(self, affordable: int) -> list[Probe]:
        """Makes the reduction's probes. A trial can run `affordable` probes at little cost."""
        if not self.varied or not (found := self.first_revealing(self.plans())):
            return []
        before, backgrounds = self.runs, self.backgrounds(found[0])
        runs_each = (before - self.runs) / len(backgrounds)

        def sized(plan: _Plan) -> _Plan:
            wanted = plan.wanted(self.reduction.terms, affordable)
            return plan._replace(probes=min(wanted, max(int(self.runs / runs_each), 3)))

        sparse = sized(found[0]), found[1]
        plan, probe = self.first_revealing(map(sized, self.denser(found[0]))) or sparse
        made: list[Probe | None] = [probe]
        if plan.probes > 1:
            terms = np.roll(plan.terms(self.reduction), 1, axis=0)  # the two ends first
            made = [self.checked(self.probe(plan, each)) for each in terms]
        return [each for each in (*made[:2], *backgrounds, *made[2:]) if each]


def _resumed(
    workload: Workload, values: dict[Tensor, Array], changed: Tensor
) -> dict[Tensor, Array]:
    """`values`, with the stages that depend on `changed` computed again."""
    stale = {changed}
    for stage in workload.stages:
        if not stale.isdisjoint(stage.sources):
            stale.add(stage)
    stale |= {stage for cell in workload.cells if cell.scan in stale for stage in cell.stages}
    return reference.run([each for each in workload.stages if each in stale - {changed}], values)


def probes(workload: Workload, inputs: Sequence[Array]) -> list[Probe]:
    """Makes the probes that `workload` needs beside its random `inputs`. Most need none."""
    needy = [each for each in reductions(workload) if _needs_probes(workload, each)]
    needy.sort(key=lambda each: each.operations != {"add"})  # sums leave most of their share
    points, random = _points(workload), dict(zip(workload.inputs, inputs, strict=True))
    runs = min(max(ALL_POINTS // points, 2 * FEWEST_RUNS), MOST_RUNS) * (points <= LARGEST)
    made: list[Probe] = []
    for n, reduction in enumerate(needy):
        if runs > 0:
            share = max(runs // (len(needy) - n), FEWEST_RUNS)
            prober = _Prober(workload, reduction, random, share)
            made += prober.probes(min(TRIAL_POINTS // points, MOST_PROBES))
            runs -= share - prober.runs
    return made


def for_relaxed_kernels(
    workload: Workload, inputs: Sequence[Array], made: Sequence[Probe]
) -> list[Probe]:
    """The same probes with the tolerances of relaxed kernels, but for those that have none."""
    random, found = dict(zip(workload.inputs, inputs, strict=True)), []
    for probe in made:
        with suppress(Ambiguous):
            results = Results(workload, probe.inputs(random), relaxed=True)
            found.append(probe._replace(samples=results.samples(math.prod(probe.stage.shape))))
    return found
