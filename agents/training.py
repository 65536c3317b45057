"""Trains one policy for many workloads: masked PPO, by Stable-Baselines3, on the model's reward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from sb3_contrib import MaskablePPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch import Tensor

from metaschedule.agents.checkpoints import TrainingState, learner_state, one_thread
from metaschedule.agents.curriculum import POOL, Curriculum
from metaschedule.agents.network import ChoicePolicy
from metaschedule.agents.policy import POLICY, Policy
from metaschedule.agents.vec_env import NativeVecEnv, joined
from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, whole_number
from metaschedule.common.files import PathLike, output_folder
from metaschedule.cost_model.model import CostModel, ModelSource, model_digest
from metaschedule.envs.reward import DOUBLINGS
from metaschedule.envs.schedule_env import MetaScheduleEnv
from metaschedule.envs.search.budget import Observation
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.workloads.names import Workloads, dataset

CALIBRATION_STEPS = 64
USUAL_RATE = 0.05  # of the running mean of each workload's reward, once it has had 20 episodes
KEPT_GENERATED = 8 * POOL  # running means for each environment's target, beside the dataset's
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
        barrier: That of a second bonus, the mean log-probability of the legal actions. Unlike
            the entropy, it still lifts a choice that has become very unlikely, so the policy keeps
            trying one that pays only on rare workloads.
        gae_lambda: The lambda of generalised advantage estimation.
        checkpoint_every: The updates between checkpoints.
    """

    environments: int = 320
    rollout: int = 32
    minibatch: int = 1024
    epochs: int = 2
    learning_rate: float = 1.5e-3
    entropy: float = 0.005
    gae_lambda: float = 0.9
    checkpoint_every: int = 4
    barrier: float = 0.02


class _TrainingState(TrainingState):
    usual: dict[str, Annotated[float, Meta(ge=0, le=1e6)]]  # each workload's usual reward
    probe: tuple[float, ...] = ()  # what `_probe` gave


class _Checkpoint(Struct):
    training: _TrainingState


class _Exploring(ChoicePolicy):
    """Gives PPO both bonuses in place of the entropy."""

    settings: Training

    def evaluate_actions(
        self, obs: Any, actions: Tensor, action_masks: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert action_masks is not None
        logits, values = self.network(self.extract_features(obs))
        is_legal = action_masks.bool()
        logs = logits.masked_fill(~is_legal, -1e8).log_softmax(1)
        legal_logs = logs * is_legal
        bonus = self.settings.barrier * legal_logs.sum(1) / is_legal.sum(1)
        bonus -= self.settings.entropy * (logs.exp() * legal_logs).sum(1)
        return values, logs.gather(1, actions[:, None])[:, 0], bonus


class _RelativeRewards(VecEnvWrapper):
    """Rewards differ far more between workloads than between good schedules. So the learner is
    given the doublings of speed over a running mean of that workload's rewards, kept in `usual`."""

    def __init__(self, native: NativeVecEnv, kept: int) -> None:
        super().__init__(native)
        self.native, self.envs = native, native.envs
        self.usual: dict[str, float] = {}  # the most recently played last, and `kept` at most
        self._kept, self._episodes = kept, dict[str, int]()

    def reset(self) -> Observation:
        observations: Observation = self.native.reset()
        self._workloads = [env.workload for env in self.envs]
        return observations

    def step_wait(self) -> tuple[Observation, Array, Array, list[dict[str, Any]]]:
        observations, rewards, done, infos = self.native.step_wait()
        for n in np.flatnonzero(done):
            env, reward = self.envs[n], float(rewards[n])
            key, self._workloads[n] = f"{self._workloads[n].key} {env.target.key}", env.workload
            episodes = self._episodes.pop(key, round(1 / USUAL_RATE) * (key in self.usual)) + 1
            usual = self.usual.pop(key, reward)
            self.usual[key] = usual + max(USUAL_RATE, 1 / episodes) * (reward - usual)
            self._episodes[key] = episodes
            if len(self.usual) > self._kept:
                del self.usual[oldest := next(iter(self.usual))]
                self._episodes.pop(oldest, None)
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


def _probe(env: MetaScheduleEnv, members: Sequence[Workload]) -> list[float]:
    """Returns a user's cost model's predictions for fixed schedules, if they are repeatable."""
    if type(env.cost_model) is CostModel:  # its digest identifies it
        return []
    rng, workloads = np.random.default_rng(0), islice(cycle(members), PROBES)
    samples = [Space(each, env.target, env.rules).sample(rng) for each in workloads]
    legal = [each for each in samples if each.rejection is None]
    first, again = (np.nan_to_num(env.cost_model.predict(legal)).tolist() for _ in range(2))
    return list(first) if first == again else []


def _save(path: Path, learner: MaskablePPO, policy: ChoicePolicy, **more: Any) -> None:
    """A checkpoint is a policy file with the learner's state beside it."""
    state = learner_state(policy.network, policy.optimizer, path)
    policy.export().save(path, training={"steps": learner.num_timesteps} | state | more)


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
    generated: float = 0.0,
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
        generated: The share of the episodes that are on new workloads. Half of those are the given
            operators with other sizes, and half come from `ms.generate`.

    Returns:
        The trained policy.

    Raises:
        InputError: An argument is invalid, the checkpoint is from a run with other arguments, or
            training has diverged.
    """
    steps, seed = whole_number("steps", steps), whole_number("seed", seed, least=0)
    members = dataset(workloads)
    generated = Curriculum(members, generated).generated
    shared = {"reward": "model", "rules": rules, "cost_model": cost_model, "hints": hints}
    parts = [
        shared | {"target": e, "workload": Curriculum(members, generated) if generated else members}
        for e in targets
    ]
    count = max(settings.environments // len(targets), 1)
    envs = _RelativeRewards(
        NativeVecEnv(count, parts), (len(members) + KEPT_GENERATED) * len(parts)
    )
    task = {
        "workloads": [each.key for each in members],
        "generated": generated,
        "targets": [as_target(each).key for each in targets],
        "rules": envs.envs[0].rules.name,
        "hints": envs.envs[0].rules.hints,
        "cost model": model_digest(envs.envs[0].cost_model),
        "seed": seed,
        "settings": asdict(settings),
    }
    probe = _probe(envs.envs[0], members)
    learner: MaskablePPO = MaskablePPO(
        _Exploring, envs, n_steps=settings.rollout, batch_size=settings.minibatch,
        n_epochs=settings.epochs, gamma=1.0, gae_lambda=settings.gae_lambda,
        ent_coef=1, stats_window_size=2000, seed=seed, device="cpu",
    )  # fmt: skip
    learner.lr_schedule = lambda _: (
        settings.learning_rate * max(1 - learner.num_timesteps / steps, 0.1)
    )
    policy = learner.policy
    assert isinstance(policy, _Exploring)
    policy.settings = settings
    with output_folder(folder) as path, one_thread():
        checkpoint = path / "checkpoint.json"
        POLICY.require_writable(path / "policy.json")
        if checkpoint.exists():
            with POLICY.read(checkpoint, _Checkpoint) as stored:
                state = stored.training
                state.require_task(task)
                pairs = zip(state.probe, probe, strict=False)
                if not all(math.isclose(*each, rel_tol=1e-3) for each in pairs):
                    raise InputError("its run differs in cost model; use another folder")
                state.restore(policy.network, policy.optimizer, ["step", "exp_avg", "exp_avg_sq"])
                learner.num_timesteps = state.steps
                envs.usual = state.usual
            learner.set_random_seed((seed + learner.num_timesteps) % 2**31)
        else:
            policy.calibrate(_typical_observations(envs, seed))
        learner.set_logger(configure(str(path / "tensorboard"), ["tensorboard"]))
        updates = 0
        try:
            while learner.num_timesteps < steps:
                learner.learn(settings.rollout * envs.num_envs, reset_num_timesteps=False)
                if not (updates := updates + 1) % settings.checkpoint_every:
                    _save(checkpoint, learner, policy, task=task, usual=envs.usual, probe=probe)
                rewards = [episode["r"] for episode in learner.ep_info_buffer or ()]
                on_update(learner.num_timesteps, sum(rewards) / max(len(rewards), 1))
        finally:
            learner.logger.close()
            _save(checkpoint, learner, policy, task=task, usual=envs.usual, probe=probe)
            policy.export().save(path / "policy.json")
    return policy.export()
