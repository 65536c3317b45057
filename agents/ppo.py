"""Masked PPO, by Stable-Baselines3 and sb3-contrib, trained on the cost model as it is refitted."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym

from metaschedule.agents.search import Search
from metaschedule.codegen.errors import InputError
from metaschedule.envs.schedule_env import MetaScheduleEnv
from metaschedule.envs.space.candidate import Candidate

if TYPE_CHECKING:
    from sb3_contrib import MaskablePPO


class _Collector(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the candidates of the episodes played, with their predicted seconds."""

    def __init__(self, env: MetaScheduleEnv, found: dict[object, tuple[Candidate, float]]) -> None:
        super().__init__(env)
        self.inner, self.found = env, found

    def step(self, action: Any) -> Any:
        result = self.inner.step(action)
        if result[2] and (outcome := self.inner.outcome) and outcome.status == "ok":
            self.found[outcome.candidate.key] = outcome.candidate, outcome.seconds
        return result


@dataclass(frozen=True)
class PPO:
    batch: int = 16  # trials in a round
    updates: int = 3  # of the policy in a round
    environments: int = 8
    steps: int = 64  # of each environment, for one update
    minibatch: int = 128
    epochs: int = 4
    learning_rate: float = 1e-3
    entropy: float = 0.01

    def __post_init__(self) -> None:
        try:
            import sb3_contrib  # noqa: F401
        except ImportError:
            raise InputError("the ppo agent needs: pip install 'metaschedule-gym[rl]'") from None

    def learner(self, env: Any, seed: int) -> MaskablePPO:
        """`MaskablePPO` with these settings. The reward comes last, so nothing is discounted."""
        from sb3_contrib import MaskablePPO

        return MaskablePPO(
            "MultiInputPolicy", env, learning_rate=self.learning_rate, n_steps=self.steps,
            batch_size=self.minibatch, n_epochs=self.epochs, gamma=1.0, gae_lambda=0.95,
            ent_coef=self.entropy, seed=seed, device="cpu",
        )  # fmt: skip

    def propose(self, search: Search) -> Iterator[Candidate]:
        import torch
        from stable_baselines3.common.vec_env import DummyVecEnv

        space, found = search.space, dict[object, tuple[Candidate, float]]()

        def make() -> gym.Env[Any, Any]:  # `search` stands in for the model, and counts the queries
            env = MetaScheduleEnv(
                space.workload, space.target, "model", space.rules, cast(Any, search)
            )
            return _Collector(env, found)

        def within_budget(*_: object) -> bool:
            return search.queries_left - reserve >= self.environments

        learner = self.learner(
            DummyVecEnv([make] * self.environments), int(search.rng.integers(2**31))
        )
        fresh, threads = search.fresh_samples(), torch.get_num_threads()
        while True:
            before, count = len(search.history), min(self.batch, search.trials_left)
            later = 1 - count / search.trials_left
            reserve = min(search.queries_left, 1e18) * later
            if within_budget():
                torch.set_num_threads(1)  # its idle threads spin, and would spoil the timings
                try:
                    steps = self.updates * self.environments * self.steps
                    learner.learn(steps, within_budget, reset_num_timesteps=False)
                finally:
                    torch.set_num_threads(threads)
            ranked = sorted(found.values(), key=lambda each: each[1])
            found.clear()
            yield from itertools.islice((each for each, _ in ranked if search.is_new(each)), count)
            yield from itertools.islice(fresh, count - (len(search.history) - before))
            if len(search.history) == before:
                return
