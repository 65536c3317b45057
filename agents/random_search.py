"""Random search, which never asks the model."""

from __future__ import annotations

from collections.abc import Iterator

from metaschedule.agents.search import Search
from metaschedule.envs.space.candidate import Candidate


class RandomSearch:
    def propose(self, search: Search) -> Iterator[Candidate]:
        return search.fresh_samples()
