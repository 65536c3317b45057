"""Random search, which never asks the model."""

from __future__ import annotations

from collections.abc import Iterator

from metaschedule.envs.search.search import Search, runs_ahead
from metaschedule.envs.space.candidate import Candidate


class RandomSearch:
    """The baseline that samples by the rules' weights, and never queries the cost model."""

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields random candidates that have not been tried."""
        return search.fresh_samples()
