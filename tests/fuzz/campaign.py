"""Has Hypothesis draw cases until enough schedules have been checked, and keeps the tally."""

import itertools
import math
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache

import hypothesis
from hypothesis import strategies as st

from .messages import Case, Outcome
from .shrink import shrunk

MIX = ("cpu",) * 7 + ("cuda",)  # the back ends of a graph's schedules
EXAMPLES = 500  # of one run of Hypothesis, which remembers them all
FIRST_SHRINK = 0.2  # Hypothesis's share of the time for shrinking; then `shrink` takes over

# Only bytes are drawn: into other types Hypothesis mixes constants from whatever modules are
# loaded, and then a seed would not repeat. Dice that are all 0 make no move.
DICE = st.binary(min_size=6, max_size=6)
STAGES = st.lists(DICE, min_size=1, max_size=4).map(tuple)
SCHEDULE = st.tuples(DICE, st.lists(DICE, min_size=8, max_size=40).map(tuple))


class _Enough(BaseException):
    """Passes through Hypothesis."""


class _Found(Exception):
    pass


class Campaign:
    def __init__(self, sandbox, seed, backends=MIX):
        self.sandbox, self.backends = sandbox, backends
        self._seeds = (f"{seed}/{n}" for n in itertools.count())
        self._outcome = lru_cache(maxsize=256)(self._timed)
        self.total = Outcome()
        self.checked = set()
        self.failures = Counter()  # by kind

    def _timed(self, case):
        outcome = self.sandbox.run(case)
        self.total.seconds += outcome.seconds
        return outcome

    def _count(self, outcome):
        if outcome.checked not in self.checked:
            self.checked.update([outcome.checked] if outcome.checked else [])
            self.total.applied += outcome.applied
            self.total.refused += outcome.refused
            self.total.built += outcome.built
            self.total.corners += outcome.corners
        self.failures.update([outcome.failure.kind] if outcome.failure else [])

    def _search(self, count, shrinking):
        """The failures of one new kind that Hypothesis comes to, as it shrinks the first."""
        found, deadline = [], math.inf

        @hypothesis.seed(next(self._seeds))
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
            report_multiple_bugs=False,
        )
        @hypothesis.given(STAGES, st.tuples(*[SCHEDULE] * len(self.backends)))
        def holds(stages, schedules):
            nonlocal deadline
            for backend, schedule in zip(self.backends, schedules, strict=True):
                if time.monotonic() >= deadline or len(self.checked) >= count:
                    raise _Enough
                outcome = self._outcome(Case(backend, stages, *schedule))
                kind = outcome.failure and outcome.failure.kind
                wanted = kind == found[0].kind if found else kind and kind not in self.failures
                if not found:
                    self._count(outcome)
                if wanted:
                    found.append(outcome.failure)
                    deadline = min(deadline, time.monotonic() + shrinking)
                    raise _Found

        with suppress(_Enough, _Found, hypothesis.errors.Flaky):  # as a race between threads is
            holds()
        return found

    def run(self, count, shrinking=60):
        """Yields a failure of each new kind, shrunk for at most so many seconds."""
        while len(self.checked) < count:
            if found := self._search(count, shrinking * FIRST_SHRINK):
                shortest = min(found, key=lambda failure: len(failure.lines))
                yield shrunk(shortest, self.sandbox, shrinking * (1 - FIRST_SHRINK))

    def summary(self):
        total, targets = self.total, Counter(target for target, _ in self.checked)
        lines = [f"{len(self.checked):,} distinct schedules built and checked"]
        lines += [f"  {target:<24}{n:>10,}" for target, n in sorted(targets.items())]
        lines += ["of which have"]
        lines += [f"  {name:<24}{n:>10,}" for name, n in total.corners.most_common()]
        lines += [f"{total.refused['build']:,} refusals to build"]
        lines += [f"{self.failures.total():,} failures"]
        lines += [f"  {n:,} of {kind}" for kind, n in self.failures.items()]
        lines += [f"{'primitive':<26}{'applied':>10}{'refused':>10}{'in kernels':>12}"]
        for name in sorted({*total.applied, *total.refused} - {"build"}):
            applied, refused, built = total.applied[name], total.refused[name], total.built[name]
            lines.append(f"  {name:<24}{applied:>10,}{refused:>10,}{built:>12,}")
        return "\n".join(lines)
