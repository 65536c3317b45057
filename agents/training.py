"""Trains one policy for many workloads: masked PPO, by Stable-Baselines3, on the model's reward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from msgspec import Meta, Struct
from sb3_contrib import MaskablePPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnv

from metaschedule.agents.network import ChoicePolicy
from metaschedule.agents.policy import POLICY, Policy
from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.target import Target
from metaschedule.common.documents import Count
from metaschedule.common.errors import InputError, whole_number
from metaschedule.common.files import Packed, PathLike, output_folder
from metaschedule.cost_model.model import ModelSource, model_digest
from metaschedule.envs.reward import DOUBLINGS
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.vector_env import MetaScheduleVectorEnv
from metaschedule.workloads.names import Workloads

CALIBRATION_STEPS = 64
USUAL_RATE, MOST_DOUBLINGS = 0.05, 2.0


@dataclass(frozen=True)
class Training:
    environments: int = 64  # shared among the targets
    rollout: int = 128  # steps of each environment, for one update
    minibatch: int = 1024
    epochs: int = 3
    learning_rate: float = 1.5e-3  # it falls to a tenth by the end
    entropy: float = 0.02
    gae_lambda: float = 0.9
    checkpoint_every: int = 4  # updates


class _TrainingState(Struct):
    steps: Count
    network: dict[str, Packed]
    optimizer: list[dict[str, Packed]]
    task: dict[str, Any]  # what a run must share with this one, to resume from it
    usual: dict[str, Annotated[float, Meta(ge=0, le=1e6)]]  # each workload's usual reward


class _Checkpoint(Struct):
    training: _TrainingState


class _Games(VecEnv):
    """Native vector environments, one for each target, joined as Stable-Baselines3 wants them.

    Workloads differ in their reward far more than good schedules do, so what the learner gets is
    the doublings of speed over that workload's usual.
    """

    def __init__(self, parts: Sequence[MetaScheduleVectorEnv]) -> None:
        self.parts = parts
        self.envs = [env for part in parts for env in part.envs]
        self.usual: dict[str, float] = {}
        super().__init__(len(self.envs), self.envs[0].observation_space, self.envs[0].action_space)

    @staticmethod
    def _joined(observations: Sequence[dict[str, Array]]) -> dict[str, Array]:
        return {
            key: np.concatenate([each[key] for each in observations]) for key in observations[0]
        }

    def reset(self) -> dict[str, Array]:
        seeds = np.array_split(np.array(self._seeds), len(self.parts))
        self._reset_seeds()
        started = (p.reset(seed=s.tolist()) for p, s in zip(self.parts, seeds, strict=True))
        return self._joined([observations for observations, _ in started])

    def step_async(self, actions: Array) -> None:
        self._actions = np.array_split(actions, len(self.parts))

    def step_wait(self) -> tuple[dict[str, Array], Array, Array, list[dict[str, Any]]]:
        results = [part.step(a) for part, a in zip(self.parts, self._actions, strict=True)]
        rewards, done = (np.concatenate([each[n] for each in results]) for n in (1, 2))
        infos: list[dict[str, Any]] = [{} for _ in self.envs]
        for n in np.flatnonzero(done):
            env, reward = self.envs[n], float(rewards[n])
            assert env.outcome
            key = f"{env.outcome.schedule.workload.key} {env.target.key}"
            usual = self.usual.get(key, reward)
            self.usual[key] = usual + USUAL_RATE * (reward - usual)
            rewards[n] = max(DOUBLINGS * (reward - usual), -MOST_DOUBLINGS)
            infos[n]["episode"] = {"r": reward, "l": len(env.outcome.candidate.asked)}
        return self._joined([each[0] for each in results]), rewards, done, infos

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **named: Any) -> Any:
        return [each(*args, **named) for each in self.get_attr(method_name, indices)]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs[n], attr_name) for n in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        for n in self._get_indices(indices):
            setattr(self.envs[n], attr_name, value)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def close(self) -> None:
        for part in self.parts:
            part.close()


def _typical_observations(games: _Games, seed: int) -> dict[str, Array]:
    rng, seen = np.random.default_rng(seed), [games.reset()]
    for _ in range(CALIBRATION_STEPS):
        counts = np.sum(games.env_method("action_masks"), 1)
        games.step_async(rng.integers(counts))
        seen.append(games.step_wait()[0])
    return games._joined(seen)


def _save(path: Path, learner: MaskablePPO, policy: ChoicePolicy, **more: Any) -> None:
    """A checkpoint is a policy file with the learner's state beside it, so it holds no pickle."""

    def tensors(state: dict[str, torch.Tensor]) -> dict[str, Any]:
        return {name: Packed.of(each.numpy()) for name, each in state.items()}

    state = {
        "steps": learner.num_timesteps,
        "network": tensors(policy.network.state_dict()),
        "optimizer": [tensors(each) for each in policy.optimizer.state_dict()["state"].values()],
    }
    if not all(each.isfinite().all() for each in policy.parameters()):
        raise InputError(f"training has diverged; {path} is left as it was")
    policy.export().save(path, training=state | more)


def _restore(state: _TrainingState, learner: MaskablePPO, policy: ChoicePolicy) -> None:
    def tensors(data: dict[str, Packed]) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(each.unpack("float32")) for name, each in data.items()}

    try:
        policy.network.load_state_dict(tensors(state.network))
    except RuntimeError as error:
        raise ValueError(error) from None
    moments = dict(enumerate(map(tensors, state.optimizer)))
    shapes = [each.shape for each in policy.parameters()] if moments else []
    wanted = [{"step": (), "exp_avg": shape, "exp_avg_sq": shape} for shape in shapes]
    if [{key: e.shape for key, e in each.items()} for each in moments.values()] != wanted:
        raise ValueError("its optimizer's state does not fit the network")
    policy.optimizer.load_state_dict(policy.optimizer.state_dict() | {"state": moments})
    learner.num_timesteps = state.steps


def train(
    workloads: Workloads,
    folder: PathLike,
    steps: int,
    targets: Sequence[Target | str] = ("cpu",),
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    seed: int = 0,
    settings: Training = Training(),
    on_update: Callable[[int, float], object] = lambda steps, reward: None,
) -> Policy:
    """Writes `policy.json`, `checkpoint.json` and TensorBoard's logs to `folder`.

    Run again, it goes on from the checkpoint, up to `steps`.
    """
    steps, seed = whole_number("steps", steps), whole_number("seed", seed, least=0)
    games = _Games([
        MetaScheduleVectorEnv(
            max(settings.environments // len(targets), 1), AutoresetMode.SAME_STEP,
            workload=workloads, target=target, reward="model", rules=rules, cost_model=cost_model,
        )
        for target in targets
    ])  # fmt: skip
    task = {
        "workloads": [each.key for each in games.envs[0].workloads],
        "targets": [as_target(each).key for each in targets],
        "rules": games.envs[0].rules.name,
        "cost model": model_digest(games.envs[0].cost_model),
        "seed": seed,
        "settings": asdict(settings),
    }
    learner: MaskablePPO = MaskablePPO(
        ChoicePolicy, games, n_steps=settings.rollout, batch_size=settings.minibatch,
        n_epochs=settings.epochs, gamma=1.0, gae_lambda=settings.gae_lambda,
        ent_coef=settings.entropy, stats_window_size=2000, seed=seed, device="cpu",
    )  # fmt: skip
    learner.lr_schedule = lambda _: (
        settings.learning_rate * max(1 - learner.num_timesteps / steps, 0.1)
    )
    policy = learner.policy
    assert isinstance(policy, ChoicePolicy)
    with output_folder(folder) as path:
        checkpoint = path / "checkpoint.json"
        POLICY.require_writable(path / "policy.json")
        if checkpoint.exists():
            with POLICY.read(checkpoint, _Checkpoint) as stored:
                state = stored.training
                if other := [key for key in task if state.task[key] != task[key]]:
                    raise InputError(f"its run differs in {', '.join(other)}; use another folder")
                _restore(state, learner, policy)
                games.usual = state.usual
            learner.set_random_seed((seed + learner.num_timesteps) % 2**31)
        else:
            policy.calibrate(_typical_observations(games, seed))
        learner.set_logger(configure(str(path / "tensorboard"), ["tensorboard"]))
        threads, updates = torch.get_num_threads(), 0
        torch.set_num_threads(1)  # the matrices are small
        try:
            while learner.num_timesteps < steps:
                learner.learn(settings.rollout * games.num_envs, reset_num_timesteps=False)
                if not (updates := updates + 1) % settings.checkpoint_every:
                    _save(checkpoint, learner, policy, task=task, usual=games.usual)
                rewards = [episode["r"] for episode in learner.ep_info_buffer or ()]
                on_update(learner.num_timesteps, sum(rewards) / max(len(rewards), 1))
        finally:
            torch.set_num_threads(threads)
            learner.logger.close()
            _save(checkpoint, learner, policy, task=task, usual=games.usual)
            policy.export().save(path / "policy.json")
    return policy.export()
