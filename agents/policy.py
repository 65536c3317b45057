"""A trained policy, on NumPy alone. It scores each choice from its row, so it serves any workload.

context = relu(context_2(relu(context_1(all of the observation but the choices))))
logit   = score(relu(row_2(relu(row_1(row, log prior) + join(context))))) + log prior / 2
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.documents import Document
from metaschedule.common.files import Kind, Packed, PathLike
from metaschedule.envs.episode import Answers, Batch, Episode
from metaschedule.envs.observation import CHOICE_COLUMNS, SIZES
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.space import Space
from metaschedule.envs.stepping import ASKING
from metaschedule.envs.tables.episodes import nodes_of
from metaschedule.envs.tables.space import TableSpace
from metaschedule.envs.tables.table import Table

POLICY = Kind("policy", 1)
SHIPPED = Path(__file__).with_name("pretrained-cpu.json")
CONTEXT = ("computation", "decision", "schedule", "target")
CONTEXT_WIDTH, ROW_WIDTH = sum(SIZES[key] for key in CONTEXT), len(CHOICE_COLUMNS) + 1
LEGAL, PRIOR = CHOICE_COLUMNS.index("legal"), CHOICE_COLUMNS.index("prior")
PRIOR_FLOOR, PRIOR_WEIGHT = 1e-3, 0.5
MAX_WIDTH = 2048  # the most outputs that a stored layer may have
# Up to this many multiplications, OpenBLAS wakes no threads, whose spinning would disturb timings.
SERIAL_PRODUCT = 2**18
NODES_TOGETHER = 1024  # of a table, in one batch


class _Layers(Document):
    context_1: Packed
    context_2: Packed
    join: Packed
    row_1: Packed
    row_2: Packed
    score: Packed


class _StoredPolicy(Struct):
    layers: _Layers


LAYERS = _Layers.__struct_fields__


class Guidance(NamedTuple):
    """What steers one episode of `Policy.play_many`. The fields are arguments of `Policy.play`."""

    temperature: float = 1.0
    keep: Mapping[str, Choice] | None = None
    avoid: Mapping[str, Choice] | None = None


class Policy:
    """A trained policy, which needs only NumPy. It scores each choice, so it serves any workload.

    Args:
        layers: For each layer's name, a matrix of weights whose last row is the bias.
    """

    is_shipped = False

    def __init__(self, layers: Mapping[str, Array]) -> None:
        self.layers = {name: layers[name] for name in LAYERS}
        self._parts = {name: (e[:-1].astype(float), e[-1]) for name, e in self.layers.items()}

    @staticmethod
    @cache
    def pretrained() -> Policy:
        """The shipped policy, which was trained for CPUs."""
        policy = Policy.load(SHIPPED)
        policy.is_shipped = True
        return policy

    def _linear(self, name: str, x: Array) -> Array:
        weights, bias = self._parts[name]
        step = max(SERIAL_PRODUCT // weights.size, 1)
        return np.asarray(
            np.concatenate([x[n : n + step] @ weights for n in range(0, len(x) or 1, step)]) + bias
        )

    def logits(self, observation: Mapping[str, Array]) -> Array:
        """Scores the actions of one observation, or of a vector environment's batch of them.

        Returns:
            The logit of each legal action. For a batch, a row of 32 for each observation, with
                minus infinity for the actions that are not legal.
        """
        # In float32, the processors' different orders of summation would change a rare action.
        context = np.atleast_2d(np.concatenate([observation[k] for k in CONTEXT], -1, dtype=float))
        for name in ("context_1", "context_2"):
            context = np.maximum(self._linear(name, context), 0)
        table = observation["choices"].reshape(len(context), ACTIONS, len(CHOICE_COLUMNS))
        legal = table[..., LEGAL] != 0
        legal[:, 0] = True
        rows = table[legal].astype(float)
        joined = self._linear("join", context).repeat(legal.sum(1), 0)
        prior = np.log(rows[:, PRIOR, None] + PRIOR_FLOOR)
        hidden = self._linear("row_1", np.hstack([rows, prior])) + joined
        hidden = np.maximum(self._linear("row_2", np.maximum(hidden, 0)), 0)
        scores: Array = (self._linear("score", hidden) + PRIOR_WEIGHT * prior)[:, 0].astype(
            np.float32
        )
        if observation["choices"].ndim == 1:
            return scores
        logits = np.full(legal.shape, -np.inf, scores.dtype)
        logits[legal] = scores
        return logits

    def act(self, observation: Mapping[str, Array], rng: np.random.Generator | None = None) -> int:
        """Chooses the likeliest action for an observation, or samples one if `rng` is given."""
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
        """Plays one episode, without a cost model.

        Args:
            space: The search space whose decisions are answered.
            rng: The generator to sample choices with. Without one, each is the likeliest.
            temperature: How widely to sample; 1 follows the policy's own probabilities.
            keep: Answers, by the decision's name, to give wherever they are legal.
            avoid: Answers, by the decision's name, to avoid wherever there is another.

        Returns:
            The candidate that the answers make.
        """
        return self.play_many(space, [Guidance(temperature, keep, avoid)], rng)[0]

    def play_many(
        self, space: Space, guidance: Sequence[Guidance], rng: np.random.Generator | None = None
    ) -> list[Candidate]:
        """Plays episodes together, which is several times as fast as `play` for each.

        Args:
            space: The search space whose decisions are answered.
            guidance: For each episode, the `temperature`, `keep` and `avoid` of `play`.
            rng: The generator to sample choices with. Without one, each is the likeliest.

        Returns:
            The candidate of each episode.
        """
        if not guidance:
            return []
        if isinstance(space, TableSpace):
            logits = _logits_of_nodes(self, space.table, space.rules.hints)
            return [space.walk(partial(_guided, logits, each, rng)) for each in guidance]
        episodes = [Episode(space) for _ in guidance]
        batch, temperatures = Batch(episodes), np.array([each.temperature for each in guidance])
        keep = {n: Answers(each.keep) for n, each in enumerate(guidance) if each.keep}
        avoid = {n: Answers(each.avoid) for n, each in enumerate(guidance) if each.avoid}
        while True:
            for n, answers in keep.items():
                while (action := episodes[n].action_for(answers)) is not None:
                    episodes[n].step(action)
            running = np.flatnonzero(batch.slots["status"] == ASKING)
            if not len(running):
                return [each.candidate for each in episodes]
            logits = np.full((len(episodes), ACTIONS), -np.inf)
            logits[running] = self.logits({k: e[running] for k, e in batch.observe().items()})
            if rng:
                rows, actions = np.nonzero(logits > -np.inf)
                logits[rows, actions] += temperatures[rows] * rng.gumbel(size=len(rows))
            for n, answers in avoid.items():
                if (action := episodes[n].action_for(answers)) is not None:
                    logits[n, action] = -np.inf
            batch.advance(logits.argmax(1))

    def save(self, path: PathLike, **more: Any) -> None:
        """Writes the policy as JSON.

        Args:
            path: The file to write or replace. It is compressed if its name ends in `.xz`.
            **more: Further keys for the file, such as a checkpoint's state. `load` ignores them.

        Raises:
            InputError: The file cannot be written.
        """
        layers = {name: Packed.of(each) for name, each in self.layers.items()}
        POLICY.write(path, {"layers": layers, **more})

    @staticmethod
    def load(path: PathLike) -> Policy:
        """Reads a file that `save` wrote, or a checkpoint of `metaschedule train`.

        Raises:
            InputError: The file is missing, damaged, of another kind or from a newer release.
        """
        with POLICY.read(path, _StoredPolicy) as stored:
            layers = structs.asdict(stored.layers)
            _check_shapes({name: each.shape for name, each in layers.items()})
            policy = Policy({name: each.unpack("float32") for name, each in layers.items()})
            _check_magnitude(policy)
        return policy


@lru_cache(maxsize=8)
def _logits_of_nodes(policy: Policy, table: Table, hints: bool) -> Array:
    """A table has few observations, so each is scored once, however often it is played."""
    logits = np.zeros((len(table.counts), ACTIONS), np.float32)
    asking = np.flatnonzero(table.counts)
    for nodes in np.array_split(asking, len(asking) // NODES_TOGETHER + 1):
        logits[nodes] = policy.logits(nodes_of((table,), hints).observe(nodes))
    return logits


def _guided(
    logits: Array, guidance: Guidance, rng: np.random.Generator | None, node: int, asked: Decision
) -> int:
    """The action of `Policy.play` at a node of a table."""
    (temperature, keep, avoid), choices = guidance, asked.choices
    if keep and (answer := keep.get(asked.name)) in choices:
        return choices.index(answer)
    scores = logits[node, : len(choices)].astype(float)
    if rng:
        scores += temperature * rng.gumbel(size=len(choices))
    if avoid and (answer := avoid.get(asked.name)) in choices:
        scores[choices.index(answer)] = -np.inf
    return int(scores.argmax())


def _check_shapes(shapes: Mapping[str, list[int]]) -> None:
    """Checks that the layers fit together, since NumPy would broadcast one of width 1."""
    for name, shape in shapes.items():
        if len(shape) != 2 or shape[1] > MAX_WIDTH:
            raise ValueError(
                f"{name} has the shape {shape}; the limit is a matrix {MAX_WIDTH} wide"
            )
    first, second, _, row, last, _ = (shapes[name][1] for name in LAYERS)
    ends = (
        (CONTEXT_WIDTH, first), (first, second), (second, row), (ROW_WIDTH, row), (row, last),
        (last, 1),
    )  # fmt: skip
    for name, (inputs, outputs) in zip(LAYERS, ends, strict=True):
        if shapes[name] != [inputs + 1, outputs]:
            raise ValueError(f"{name} has the shape {shapes[name]}, not {[inputs + 1, outputs]}")


def _check_magnitude(policy: Policy) -> None:
    """Checks that no logit overflows for inputs of 2,000, which exceed any observation's."""
    bound = Policy({name: np.abs(each) for name, each in policy.layers.items()})
    with np.errstate(all="ignore"):
        logits = bound.logits({key: np.full(size, 2e3, "float32") for key, size in SIZES.items()})
    if not np.isfinite(logits).all():
        raise ValueError("its weights are so large that they could overflow")
