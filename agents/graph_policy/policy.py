"""The trained graph network as a policy, on NumPy alone, and its file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from metaschedule.agents.graph_policy.inputs import Graphs, Questions, Reader
from metaschedule.agents.graph_policy.network import NumPyNetwork, shapes
from metaschedule.agents.graph_policy.playing import Player
from metaschedule.agents.policy import Guidance
from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, Packed, PathLike
from metaschedule.envs.graph.columns import COLUMNS
from metaschedule.envs.graph.sizes import Sizes
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space

GRAPH_POLICY = Kind("graph policy", 1)
SHIPPED = Path(__file__).with_name("pretrained-cpu.json")
MAX_WIDTH, MAX_ROUNDS = 1024, 16
STORED_TYPE = "float16"  # whose range also keeps every logit finite in float64


class _StoredPolicy(Struct):
    layers: dict[str, Packed]


class GraphPolicy:
    """A trained policy for `rules="open"` on a CPU, which reads `observation="graph"`.

    It needs only NumPy. It scores each choice from the node that the choice names, so it serves
    any workload.

    Args:
        layers: For each layer's name, a matrix of weights whose last row is the bias. They are
            rounded to float16, as in the policy's file.
    """

    def __init__(self, layers: Mapping[str, Array]) -> None:
        self.layers = {name: each.astype(STORED_TYPE) for name, each in layers.items()}
        self.network = NumPyNetwork(self.layers)

    @staticmethod
    @cache
    def pretrained() -> GraphPolicy:
        """The shipped policy."""
        return GraphPolicy.load(SHIPPED)

    def logits(self, observation: Mapping[str, Array]) -> Array:
        """Scores the actions of one observation, or of a vector environment's batch of them.

        Returns:
            The logit of each legal action. For a batch, a row of 32 for each observation, with
                minus infinity for the actions that are not legal.

        Raises:
            InputError: The observation is not a graph.
        """
        if not isinstance(observation, Mapping) or not COLUMNS.keys() <= observation.keys():
            raise InputError('a graph policy needs an environment with observation="graph"')
        if observation["decision"].ndim > 1:
            logits = np.full((len(observation["decision"]), ACTIONS), -np.inf, np.float32)
            for n, row in enumerate(logits):
                legal = self.logits({key: each[n] for key, each in observation.items()})
                row[: len(legal)] = legal
            return logits
        if not observation["choices_mask"].any():  # the episode has ended
            return np.zeros(1, np.float32)
        masks = {key: observation.get(f"{key.removesuffix('_links')}_mask", ...) for key in COLUMNS}
        tables = {key: observation[key][mask] for key, mask in masks.items()}
        reader = Reader(tables, Sizes(*[len(observation[name]) for name in Sizes._fields]))
        graphs = Graphs.of([reader.graph])
        questions = Questions.of([reader.question(tables)], graphs.programs)
        return self.network.score(*self.network.encode(graphs), questions).astype(np.float32)

    def act(self, observation: Mapping[str, Array], rng: np.random.Generator | None = None) -> int:
        """Chooses the likeliest action for an observation, or samples one if `rng` is given."""
        logits = self.logits(observation)
        return int(np.argmax(logits + rng.gumbel(size=len(logits)) if rng else logits))

    def play(
        self, space: Space, rng: np.random.Generator | None = None, temperature: float = 1.0
    ) -> Candidate:
        """Plays one episode, without a cost model.

        If its moves lead back to an earlier schedule, it goes on with another primitive.

        Args:
            space: An open space on a CPU.
            rng: The generator to sample choices with. Without one, each is the likeliest.
            temperature: How widely to sample; 1 follows the policy's own probabilities.

        Returns:
            The candidate that the moves make.

        Raises:
            InputError: The space's rules are not open, or its target is not a CPU.
        """
        return self.play_many(space, [Guidance(temperature)], rng)[0]

    def play_many(
        self, space: Space, guidance: Sequence[Guidance], rng: np.random.Generator | None = None
    ) -> list[Candidate]:
        """Plays episodes together, as `Policy.play_many` does."""
        return Player(self.network, space).play(guidance, rng)

    def save(self, path: PathLike, **more: Any) -> None:
        """Writes the policy as JSON.

        Args:
            path: The file to write or replace. It is compressed if its name ends in `.xz`.
            **more: Further keys for the file, such as a checkpoint's state. `load` ignores them.

        Raises:
            InputError: The file cannot be written.
        """
        layers = {name: Packed.of(each) for name, each in self.layers.items()}
        GRAPH_POLICY.write(path, {"layers": layers, **more})

    @staticmethod
    def load(path: PathLike) -> GraphPolicy:
        """Reads a file that `save` wrote, or a checkpoint of `metaschedule train --rules open`.

        Raises:
            InputError: The file is missing, damaged, of another kind or from a newer release.
        """
        with GRAPH_POLICY.read(path, _StoredPolicy) as stored:
            _check_shapes({name: each.shape for name, each in stored.layers.items()})
            return GraphPolicy({name: e.unpack(STORED_TYPE) for name, e in stored.layers.items()})


def _check_shapes(given: Mapping[str, list[int]]) -> None:
    """Checks that the layers fit together, since NumPy would broadcast one of width 1."""
    width = max(given["pool"], default=1) - 1
    rounds = sum(name.startswith("update_") for name in given) // 2
    if not 0 < width <= MAX_WIDTH or rounds > MAX_ROUNDS:
        raise ValueError(
            f"it has {rounds} rounds of width {width}; the limits are {MAX_ROUNDS} and {MAX_WIDTH}"
        )
    wanted = shapes(width, rounds)
    if unknown := given.keys() - wanted.keys():
        raise ValueError(f"it has an unknown layer, {min(unknown)!r:.60}")
    for name, (inputs, outputs) in wanted.items():
        if given[name] != [inputs + 1, outputs]:
            raise ValueError(f"{name} has the shape {given[name]}, not {[inputs + 1, outputs]}")
