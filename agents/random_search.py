"""Random search, which never asks the model."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator

from metaschedule.envs.search.search import Search, runs_ahead
from metaschedule.envs.space.candidate import Candidate

BATCH = 16  # candidates that are drawn and compiled together


def in_batches(search: Search, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    """Yields the untried candidates, and announces them ahead so that they compile together."""
    while batch := list(itertools.islice(candidates, BATCH)):
        search.planned = batch[: search.trials_left]
        yield from filter(search.is_new, batch)


class RandomSearch:
    """The baseline that samples by the rules' weights, and never queries the cost model."""

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields random candidates that have not been tried."""
        return in_batches(search, search.fresh_samples(count=sys.maxsize))
