"""Optuna's tree-structured Parzen estimator, on the coordinates of `Space.from_unit`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from metaschedule.common.errors import InputError
from metaschedule.envs.search.search import Search
from metaschedule.envs.space.candidate import Candidate

if TYPE_CHECKING:
    from optuna import Study

ATTEMPTS = 4  # at a suggestion that is new and not rejected, before a random sample stands in


def _new_study(seed: int) -> Study:
    import optuna

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))  # it announces each study
    try:
        return optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=0, multivariate=False, seed=seed)
        )
    finally:
        optuna.logging.set_verbosity(level)


@dataclass(frozen=True)
class Optuna:
    """Optuna's TPE sampler, as a black-box optimiser of the measured time. It makes no query.

    It sees the coordinates of `Space.from_unit`, and in each trial only those that are read.

    Attributes:
        startup: How many trials are sampled by the rules' weights before TPE takes over. They are
            at most half of a search.

    Raises:
        InputError: The `optuna` extra is not installed.
    """

    startup: int = 10

    def __post_init__(self) -> None:
        try:
            import optuna  # noqa: F401
        except ImportError as error:
            raise InputError(
                f"the optuna agent needs {error.name}: pip install 'metaschedule-gym[optuna]'"
            ) from None

    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields one suggestion at a time. A resumed search first tells Optuna its trials."""
        import optuna

        study, cube = _new_study(int(search.rng.integers(2**32))), search.space.unit_cube
        unit = optuna.distributions.FloatDistribution(0, 1)

        def tell(candidate: Candidate) -> None:
            point, seconds = cube.coordinates_of(candidate), search.tried[candidate.key]
            ranges: dict[str, Any] = dict.fromkeys(point, unit)
            study.add_trial(optuna.create_trial(params=point, distributions=ranges, value=seconds))

        for candidate, _ in search.fastest(len(search.history)):
            tell(candidate)
        while True:
            warming_up = len(search.history) < min(self.startup, search.trials / 2)
            for _ in range(0 if warming_up else ATTEMPTS):
                trial = study.ask()
                candidate = search.space.build(
                    cube.chooser(partial(trial.suggest_float, low=0, high=1))
                )
                if is_new := candidate.rejection is None and search.is_new(candidate):
                    yield candidate
                study.tell(trial, search.tried.get(candidate.key, math.inf))
                if is_new:
                    break
            else:
                if not (sample := next(search.fresh_samples(), None)):
                    return
                yield sample
                tell(sample)
