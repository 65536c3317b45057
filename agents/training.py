"""Trains one policy for many workloads: masked PPO, by Stable-Baselines3, on the model's reward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, Struct
from sb3_contrib import MaskablePPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnvWrapper

from metaschedule.agents.network import ChoicePolicy
from metaschedule.agents.policy import POLICY, Policy
from metaschedule.agents.vec_env import NativeVecEnv, joined
from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.target import Target
from metaschedule.common.documents import Count
from metaschedule.common.errors import InputError, whole_number
from metaschedule.common.files import Packed, PathLike, output_folder
from metaschedule.cost_model.model import CostModel, ModelSource, model_digest
from metaschedule.envs.reward import DOUBLINGS
from metaschedule.envs.schedule_env import MetaScheduleEnv
from metaschedule.envs.search.budget import Observation
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.workloads.names import Workloads

CALIBRATION_STEPS = 64
USUAL_RATE = 0.05  # of the running mean of each workload's reward
MOST_DOUBLINGS = 2.0  # the largest penalty
PROBES = 16  # schedules by whose predicted times a checkpoint recognises a user's cost model


@dataclass(frozen=True)
class Training:
    """The hyperparameters of `train`.

    Attributes:
        environments: How many environments step together, shared among the targets.
        rollout: The steps of each environment between updates.
        minibatch: The steps in one gradient step.
        epochs: The passes over each rollout.
        learning_rate: The initial rate. It falls linearly, but not below a tenth.
        entropy: The coefficient of the entropy bonus.
        gae_lambda: The lambda of generalised advantage estimation.
        checkpoint_every: The updates between checkpoints.
    """

    environments: int = 64
    rollout: int = 128
    minibatch: int = 1024
    epochs: int = 3
    learning_rate: float = 1.5e-3
    entropy: float = 0.02
    gae_lambda: float = 0.9
    checkpoint_every: int = 4


class _TrainingState(Struct):
    steps: Count
    network: dict[str, Packed]
    optimizer: list[dict[str, Packed]]
    task: dict[str, Any]  # what a run must share with this one, to resume from it
    usual: dict[str, Annotated[float, Meta(ge=0, le=1e6)]]  # each workload's usual reward
    probe: tuple[float, ...] = ()  # what `_probe` gave


class _Checkpoint(Struct):
    training: _TrainingState


class _RelativeRewards(VecEnvWrapper):
    """Rewards differ far more between workloads than between good schedules. So the learner is
    given the doublings of speed over a running mean of that workload's rewards, kept in `usual`."""

    def __init__(self, native: NativeVecEnv) -> None:
        super().__init__(native)
        self.native, self.envs = native, native.envs
        self.usual: dict[str, float] = {}

    def reset(self) -> Observation:
        observations: Observation = self.native.reset()
        self._workloads = [env.workload for env in self.envs]
        return observations

    def step_wait(self) -> tuple[Observation, Array, Array, list[dict[str, Any]]]:
        observations, rewards, done, infos = self.native.step_wait()
        for n in np.flatnonzero(done):
            env, reward = self.envs[n], float(rewards[n])
            key, self._workloads[n] = f"{self._workloads[n].key} {env.target.key}", env.workload
            usual = self.usual.get(key, reward)
            self.usual[key] = usual + USUAL_RATE * (reward - usual)
            rewards[n] = max(DOUBLINGS * (reward - usual), -MOST_DOUBLINGS)
        return observations, rewards, done, infos


def _typical_observations(envs: _RelativeRewards, seed: int) -> Observation:
    rng, seen = np.random.default_rng(seed), [envs.reset()]
    for _ in range(CALIBRATION_STEPS):
        counts = np.sum(envs.env_method("action_masks"), 1)
        envs.step_async(rng.integers(counts))
        seen.append(envs.step_wait()[0])
    typical: Observation = joined(seen)
    return typical


def _probe(env: MetaScheduleEnv) -> list[float]:
    """Returns a user's cost model's predictions for fixed schedules, if they are repeatable."""
    if type(env.cost_model) is CostModel:  # its digest identifies it
        return []
    rng, workloads = np.random.default_rng(0), islice(cycle(env.workloads), PROBES)
    samples = [Space(each, env.target, env.rules).sample(rng) for each in workloads]
    legal = [each for each in samples if each.rejection is None]
    first, again = (np.nan_to_num(env.cost_model.predict(legal)).tolist() for _ in range(2))
    return list(first) if first == again else []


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
    hints: bool = True,
) -> Policy:
    """Trains a policy with masked PPO on the cost model's reward, or resumes from a checkpoint.

    Args:
        workloads: A dataset's name, a workload, or a list of workloads.
        folder: Receives `policy.json`, `checkpoint.json` and TensorBoard's logs.
        steps: The total of environment steps, those of earlier runs included.
        targets: The targets to train for. None of them needs to be this machine.
        rules: As for `tune`.
        cost_model: The model whose predictions are the reward.
        seed: Seeds the environments and the learner.
        settings: The hyperparameters.
        on_update: Is called after each update with the steps so far and the recent mean reward.
        hints: With `False`, the rules' weights are hidden from the policy.

    Returns:
        The trained policy.

    Raises:
        InputError: An argument is invalid, the checkpoint is from a run with other arguments, or
            training has diverged.
    """
    steps, seed = whole_number("steps", steps), whole_number("seed", seed, least=0)
    shared = {
        "workload": workloads, "reward": "model", "rules": rules, "cost_model": cost_model,
        "hints": hints,
    }  # fmt: skip
    count = max(settings.environments // len(targets), 1)
    envs = _RelativeRewards(NativeVecEnv(count, [shared | {"target": each} for each in targets]))
    task = {
        "workloads": [each.key for each in envs.envs[0].workloads],
        "targets": [as_target(each).key for each in targets],
        "rules": envs.envs[0].rules.name,
        "hints": envs.envs[0].rules.hints,
        "cost model": model_digest(envs.envs[0].cost_model),
        "seed": seed,
        "settings": asdict(settings),
    }
    probe = _probe(envs.envs[0])
    learner: MaskablePPO = MaskablePPO(
        ChoicePolicy, envs, n_steps=settings.rollout, batch_size=settings.minibatch,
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
                earlier = {"hints": True} | state.task  # which an earlier release lacked
                other = [key for key in task if earlier[key] != task[key]]
                pairs = zip(state.probe, probe, strict=False)
                if not other and not all(math.isclose(*each, rel_tol=1e-3) for each in pairs):
                    other = ["cost model"]
                if other:
                    raise InputError(f"its run differs in {', '.join(other)}; use another folder")
                _restore(state, learner, policy)
                envs.usual = state.usual
            learner.set_random_seed((seed + learner.num_timesteps) % 2**31)
        else:
            policy.calibrate(_typical_observations(envs, seed))
        learner.set_logger(configure(str(path / "tensorboard"), ["tensorboard"]))
        threads, updates = torch.get_num_threads(), 0
        torch.set_num_threads(1)  # the matrices are small
        try:
            while learner.num_timesteps < steps:
                learner.learn(settings.rollout * envs.num_envs, reset_num_timesteps=False)
                if not (updates := updates + 1) % settings.checkpoint_every:
                    _save(checkpoint, learner, policy, task=task, usual=envs.usual, probe=probe)
                rewards = [episode["r"] for episode in learner.ep_info_buffer or ()]
                on_update(learner.num_timesteps, sum(rewards) / max(len(rewards), 1))
        finally:
            torch.set_num_threads(threads)
            learner.logger.close()
            _save(checkpoint, learner, policy, task=task, usual=envs.usual, probe=probe)
            policy.export().save(path / "policy.json")
    return policy.export()
