"""Random search, which never asks the model."""

from __future__ import annotations

from collections.abc import Iterator

from metaschedule.envs.search.search import Search, runs_ahead
from metaschedule.envs.space.candidate import Candidate


class RandomSearch:
    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        return search.fresh_samples()
