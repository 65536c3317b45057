"""A module with which RLlib's PPO takes only legal actions. Importing it needs RLlib."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.columns import Columns

from metaschedule.common.errors import InputError
from metaschedule.envs.observers import MASK

MASKED_LOGIT = -1e9  # finite, so that entropies and divergences are not NaN


def _boxes(space: Space[Any] | None) -> spaces.Dict:
    if not isinstance(space, spaces.Dict) or MASK not in space.spaces:
        raise InputError('MaskedModule needs "mask_in_observation": True in the env_config')
    for key, part in space.items():
        if not isinstance(part, spaces.Box):
            raise InputError(f"MaskedModule reads only boxes, but the key {key!r} holds {part}")
    return space


class MaskedModule(DefaultPPOTorchRLModule):
    """RLlib's default PPO module, for observations that have an `action_mask`.

    RLlib's own encoders take no `Dict` observation, and mask nothing. This one joins the boxes
    into a vector, and gives masked actions a probability of 0. It takes RLlib's `model_config`
    for feed-forward networks.

    Args:
        observation_space: A `Dict` of boxes, from an environment with `mask_in_observation=True`.
        **settings: The other arguments of an `RLModule`. RLlib passes them all.

    Raises:
        InputError: If the observation has no mask, or has a part that is not a box.
    """

    def __init__(self, *, observation_space: Space[Any] | None = None, **settings: Any) -> None:
        joined = spaces.Box(-math.inf, math.inf, (spaces.flatdim(_boxes(observation_space)),))
        super().__init__(observation_space=joined, **settings)  # type: ignore[no-untyped-call]
        self.observation_space = observation_space

    @staticmethod
    def _joined(batch: Mapping[str, Any]) -> dict[str, Any]:
        parts = [part.reshape(len(part), -1) for _, part in sorted(batch[Columns.OBS].items())]
        return {**batch, Columns.OBS: torch.cat([part.float() for part in parts], dim=1)}

    @staticmethod
    def _masked(output: dict[str, Any], batch: Mapping[str, Any]) -> dict[str, Any]:
        logits, legal = output[Columns.ACTION_DIST_INPUTS], batch[Columns.OBS][MASK].bool()
        return output | {Columns.ACTION_DIST_INPUTS: logits.masked_fill(~legal, MASKED_LOGIT)}

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._masked(super()._forward(self._joined(batch), **kwargs), batch)

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._masked(super()._forward_train(self._joined(batch), **kwargs), batch)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        """Returns the critic's value of each observation in `batch`."""
        return super().compute_values(self._joined(batch), embeddings)
