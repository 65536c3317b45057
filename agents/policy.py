"""A trained policy, on NumPy alone. It scores each choice from its row, so it serves any workload.

context = relu(context_2(relu(context_1(all of the observation but the choices))))
logit   = score(relu(row_2(relu(row_1(row, log prior) + join(context))))) + log prior / 2
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.cost_model.files import Kind, PathLike, packed, unpacked
from metaschedule.envs.episode import ACTIONS, Episode
from metaschedule.envs.observation import CHOICE_COLUMNS, SIZES, Observer
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice
from metaschedule.envs.space.space import Space

POLICY = Kind("policy", 1)
SHIPPED = Path(__file__).with_name("pretrained-cpu.json")
CONTEXT = ("computation", "decision", "schedule", "target")
CONTEXT_WIDTH, ROW_WIDTH = sum(SIZES[key] for key in CONTEXT), len(CHOICE_COLUMNS) + 1
LEGAL, PRIOR = CHOICE_COLUMNS.index("legal"), CHOICE_COLUMNS.index("prior")
PRIOR_FLOOR, PRIOR_WEIGHT = 1e-3, 0.5
LAYERS = ("context_1", "context_2", "join", "row_1", "row_2", "score")


class Policy:
    """`layers` holds, for each of `LAYERS`, a matrix whose last row is the bias."""

    def __init__(self, layers: Mapping[str, Array]) -> None:
        self.layers = {name: layers[name] for name in LAYERS}
        self._parts = {name: (each[:-1], each[-1]) for name, each in self.layers.items()}

    @staticmethod
    @cache
    def pretrained() -> Policy:
        return Policy.load(SHIPPED)

    def _linear(self, name: str, x: Array) -> Array:
        weights, bias = self._parts[name]
        return np.asarray(x @ weights + bias)

    def logits(self, observation: Mapping[str, Array]) -> Array:
        """One for each legal action."""
        context = np.concatenate([observation[key] for key in CONTEXT])
        for name in ("context_1", "context_2"):
            context = np.maximum(self._linear(name, context), 0)
        rows = observation["choices"].reshape(ACTIONS, -1)
        rows = rows[: max(np.count_nonzero(rows[:, LEGAL]), 1)]
        prior = np.log(rows[:, PRIOR, None] + PRIOR_FLOOR)
        hidden = self._linear("row_1", np.hstack([rows, prior])) + self._linear("join", context)
        hidden = np.maximum(self._linear("row_2", np.maximum(hidden, 0)), 0)
        return (self._linear("score", hidden) + PRIOR_WEIGHT * prior)[:, 0]

    def act(self, observation: Mapping[str, Array], rng: np.random.Generator | None = None) -> int:
        """The likeliest action, or with `rng` a sampled one."""
        logits = self.logits(observation)
        return int(np.argmax(logits + rng.gumbel(size=len(logits)) if rng else logits))

    def play(
        self,
        space: Space,
        rng: np.random.Generator | None = None,
        temperature: float = 1.0,
        keep: Mapping[str, Choice] | None = None,
        avoid: Mapping[str, Choice] | None = None,
    ) -> Candidate:
        """One episode, with no cost model: the likeliest choices, or with `rng` sampled ones.

        Decisions in `keep` get those answers where they are legal; those in `avoid`, any other.
        """
        episode = Episode(space)
        observer = Observer(episode)
        while not episode.done:
            name = episode.asked.name
            action = episode.action_for(keep[name]) if keep and name in keep else None
            if action is None:
                logits = self.logits(observer.observe())
                if rng:
                    logits = logits + temperature * rng.gumbel(size=len(logits))
                if avoid and (shunned := episode.action_for(avoid.get(name))) is not None:
                    logits[shunned] = -np.inf
                action = int(logits.argmax())
            observer.step(action)
        assert episode.candidate
        return episode.candidate

    def save(self, path: PathLike, **more: Any) -> None:
        POLICY.write(path, {"layers": {name: packed(w) for name, w in self.layers.items()}, **more})

    @staticmethod
    def load(path: PathLike) -> Policy:
        """From a policy file, or a checkpoint of `metaschedule train`."""
        with POLICY.read(path) as data:
            policy = Policy({name: unpacked(data["layers"][name], "float32") for name in LAYERS})
            if any(each.ndim != 2 for each in policy.layers.values()):
                raise ValueError("a layer is no matrix")
            policy.logits(
                {key: np.zeros(size) for key, size in SIZES.items()}
            )  # do the layers fit?
        return policy
