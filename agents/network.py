"""`policy.py`'s network in torch, with a critic, as a policy for sb3-contrib's `MaskablePPO`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable.policies import MaskableMultiInputActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from metaschedule.agents.policy import (
    CONTEXT,
    CONTEXT_WIDTH,
    LAYERS,
    LEGAL,
    PRIOR,
    PRIOR_FLOOR,
    PRIOR_WEIGHT,
    ROW_WIDTH,
    Policy,
)
from metaschedule.envs.observation import SIZES
from metaschedule.envs.space.actions import ACTIONS

WIDE, NARROW = 128, 64
LEAST_SPREAD = 0.08  # the least standard deviation that an input is divided by


class _Standardise(nn.Module):
    """Scales inputs to unit variance. Raw ones often differ by only a few hundredths."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def calibrate(self, x: Tensor) -> None:
        self.mean, self.spread = x.mean(0), x.std(0).clamp(min=LEAST_SPREAD)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.spread


def _inputs(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the contexts, the concatenated rows of all legal choices, and their mask."""
    parts = dict(zip(SIZES, torch.split(features, list(SIZES.values()), 1), strict=True))
    table = parts["choices"].reshape(len(features), ACTIONS, -1)
    legal = table[..., LEGAL] > 0
    rows = table[legal]
    rows = torch.cat([rows, torch.log(rows[:, PRIOR, None] + PRIOR_FLOOR)], 1)
    return torch.cat([parts[key] for key in CONTEXT], 1), rows, legal


class _Network(nn.Module):
    """Replaces Stable-Baselines3's `MlpExtractor`. Its outputs are the logits and the values."""

    def __init__(self) -> None:
        super().__init__()
        self.contexts, self.rows = _Standardise(CONTEXT_WIDTH), _Standardise(ROW_WIDTH)
        self.context_1, self.context_2 = nn.Linear(CONTEXT_WIDTH, WIDE), nn.Linear(WIDE, WIDE)
        self.join, self.row_1 = nn.Linear(WIDE, NARROW), nn.Linear(ROW_WIDTH, NARROW)
        self.row_2, self.score = nn.Linear(NARROW, NARROW), nn.Linear(NARROW, 1)
        nn.init.zeros_(self.score.weight)  # so it starts as the rules' weights, softened
        self.critic = nn.Sequential(
            nn.Linear(CONTEXT_WIDTH, WIDE), nn.ReLU(), nn.Linear(WIDE, NARROW), nn.ReLU(),
            nn.Linear(NARROW, 1),
        )  # fmt: skip

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        contexts, rows, legal = _inputs(features)
        contexts = self.contexts(contexts)
        joined = self.join(self.context_2(self.context_1(contexts).relu()).relu())
        hidden = self.row_1(self.rows(rows)) + joined.repeat_interleave(legal.sum(1), 0)
        scores = self.score(self.row_2(hidden.relu()).relu())[:, 0] + PRIOR_WEIGHT * rows[:, -1]
        return torch.zeros(legal.shape).masked_scatter(legal, scores), self.critic(contexts)

    def forward_actor(self, features: Tensor) -> Tensor:
        return self.forward(features)[0]

    def forward_critic(self, features: Tensor) -> Tensor:
        return self.forward(features)[1]


class ChoicePolicy(MaskableMultiInputActorCriticPolicy):
    """A policy class for sb3-contrib that scores each choice of a decision with shared weights.

    Train it with `MaskablePPO(ChoicePolicy, env, gamma=1, device="cpu")`, and pass the result of
    `export()` to the `PPO` agent.
    """

    network: _Network

    def _build(self, lr_schedule: Schedule) -> None:
        self.network = _Network()
        parts = {"action_net": nn.Identity(), "value_net": nn.Identity()}
        for name, part in parts.items():
            setattr(self, name, part)
        self.__dict__["mlp_extractor"] = self.network  # its parameters are listed once
        settings: dict[str, Any] = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = self.optimizer_class(self.parameters(), **settings)

    def calibrate(self, observations: Mapping[str, Any]) -> None:
        """Standardises the network's inputs. Call it before training.

        Args:
            observations: A batch of typical observations, as the vector environment returns them.
        """
        flat = np.concatenate([observations[key] for key in SIZES], 1)
        contexts, rows, _ = _inputs(torch.from_numpy(flat))
        self.network.contexts.calibrate(contexts)
        self.network.rows.calibrate(rows)

    def export(self) -> Policy:
        """Returns the actor as a `Policy`, which needs no torch and includes the input scaling."""
        scalings = {"context_1": self.network.contexts, "row_1": self.network.rows}
        layers = {}
        for name in LAYERS:
            layer = getattr(self.network, name)
            weights, bias = layer.weight.detach().T, layer.bias.detach()
            if scaling := scalings.get(name):
                weights = weights / scaling.spread[:, None]
                bias = bias - scaling.mean @ weights
            layers[name] = torch.vstack([weights, bias]).numpy()
        return Policy(layers)
