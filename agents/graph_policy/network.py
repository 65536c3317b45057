"""The graph network's arithmetic, which NumPy plays and torch trains.

`encode` passes messages along a schedule's edges, and sums the schedule up in its program's node.
`score` gives each choice a logit, from the node that it names and those that the move has named.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from metaschedule.agents.graph_policy import inputs
from metaschedule.agents.graph_policy.inputs import Graphs, Questions
from metaschedule.agents.policy import SERIAL_PRODUCT
from metaschedule.codegen.language.dtypes import Array

Rows = TypeVar("Rows", bound=Any)  # a matrix of NumPy or of torch
EPSILON = 1e-5  # of the normalisation
MOST_EXPONENT = 30.0


def shapes(width: int, rounds: int) -> dict[str, tuple[int, int]]:
    """The inputs and the outputs of each layer."""
    wide = 2 * width
    found = {
        "node_1": (inputs.NODE_WIDTH, width), "node_2": (wide, width),
        "gate": (inputs.EDGE_WIDTH, wide), "pool": (width, width), "summary": (wide, width),
        "query_1": (3 * width + inputs.DECISION_WIDTH, wide), "query_2": (wide, wide),
        "choice_1": (width + inputs.CHOICE_WIDTH, wide), "choice_2": (wide, width),
        "key": (wide, width),
    }  # fmt: skip
    for n in range(rounds):
        found |= {f"update_{n}_1": (wide, wide), f"update_{n}_2": (wide, width)}
    return found


class Network(ABC, Generic[Rows]):
    """The network, in terms of the few operations that a subclass takes from its library."""

    rounds: int

    @abstractmethod
    def features(self, given: Array) -> Rows:
        """Turns bytes into numbers from 0 to 1."""

    @abstractmethod
    def linear(self, layer: str, *parts: Rows) -> Rows:
        """Applies a layer to the parts, side by side."""

    @abstractmethod
    def relu(self, rows: Rows) -> Rows: ...

    @abstractmethod
    def normalised(self, rows: Rows) -> Rows:
        """Gives each row a mean of 0 and a variance of 1."""

    @abstractmethod
    def take(self, rows: Rows, chosen: Array) -> Rows: ...

    @abstractmethod
    def total(self, rows: Rows, groups: Array, count: int) -> Rows:
        """Adds up the rows of each of `count` groups."""

    @abstractmethod
    def soft_maximum(self, rows: Rows, groups: Array, count: int) -> Rows:
        """The logarithm of 1 and each group's `total` of exponentials."""

    def encode(self, graphs: Graphs) -> tuple[Rows, Rows]:
        """Returns a row for each node, and a summary of each schedule."""
        own = self.relu(self.linear("node_1", self.features(graphs.nodes)))
        state = self.linear("node_2", own, self.take(own, graphs.programs[graphs.of_node]))
        gates = self.linear("gate", self.features(graphs.edges)).reshape(len(graphs.senders), -1)
        for n in range(self.rounds):
            own = self.normalised(state)
            heard = self.total(self.take(own, graphs.senders) * gates, graphs.receivers, len(own))
            hidden = self.relu(self.linear(f"update_{n}_1", own, heard))
            state = state + self.linear(f"update_{n}_2", hidden)
        state = self.normalised(state)
        pooled = self.soft_maximum(self.linear("pool", state), graphs.of_node, len(graphs.programs))
        summaries = self.linear("summary", self.take(state, graphs.programs), pooled)
        return state, self.normalised(summaries)

    def score(self, nodes: Rows, summaries: Rows, questions: Questions) -> Rows:
        """Returns a logit for each choice. `summaries` has a row for each question."""
        named = self.take(nodes, questions.subjects), self.take(nodes, questions.stages)
        asked = self.linear("query_1", summaries, *named, self.features(questions.decisions))
        query, key = (
            self.take(self.linear(layer, self.relu(asked)), questions.of_choice)
            for layer in ("query_2", "key")
        )
        pointed = self.take(nodes, questions.pointers)
        own = self.linear("choice_1", pointed, self.features(questions.choices))
        # With sums alone, training settles on ranking the primitives alike in every schedule.
        logits: Rows = (self.relu(self.linear("choice_2", self.relu(own + query))) * key).sum(1)
        return logits


class NumPyNetwork(Network[Array]):
    """It works in float64, where a processor's order of summation does not change an action.

    Args:
        layers: For each layer's name, a matrix of weights whose last row is the bias.
    """

    def __init__(self, layers: Mapping[str, Array]) -> None:
        self.rounds = sum(name.startswith("update_") for name in layers) // 2
        self._parts = {k: (e[:-1].astype(float), e[-1].astype(float)) for k, e in layers.items()}

    def features(self, given: Array) -> Array:
        return given / inputs.FULL

    def linear(self, layer: str, *parts: Array) -> Array:
        (weights, bias), rows = self._parts[layer], np.concatenate(parts, 1)
        found, step = np.empty((len(rows), len(bias))), max(SERIAL_PRODUCT // weights.size, 1)
        for n in range(0, len(rows), step):
            np.matmul(rows[n : n + step], weights, out=found[n : n + step])
        found += bias
        return found

    def relu(self, rows: Array) -> Array:
        return np.asarray(np.maximum(rows, 0))

    def normalised(self, rows: Array) -> Array:
        centred = rows - rows.mean(1, keepdims=True)
        variance = np.einsum("ij,ij->i", centred, centred) / rows.shape[1]
        return np.asarray(centred / np.sqrt(variance + EPSILON)[:, None])

    def take(self, rows: Array, chosen: Array) -> Array:
        return rows.take(chosen, 0)

    def total(self, rows: Array, groups: Array, count: int) -> Array:
        width = rows.shape[1]
        places = (width * groups[:, None] + np.arange(width)).ravel()
        return np.bincount(places, rows.ravel(), count * width).reshape(count, width)

    def soft_maximum(self, rows: Array, groups: Array, count: int) -> Array:
        return np.log1p(self.total(np.exp(np.minimum(rows, MOST_EXPONENT)), groups, count))
