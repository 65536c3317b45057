"""Trains a `GraphPolicy` by behaviour cloning, in torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn

from metaschedule.agents.checkpoints import TrainingState, learner_state, one_thread
from metaschedule.agents.curriculum import Curriculum
from metaschedule.agents.graph_policy import demonstrations, inputs
from metaschedule.agents.graph_policy.demonstrations import Example, examples_of
from metaschedule.agents.graph_policy.inputs import Graphs, Questions
from metaschedule.agents.graph_policy.network import EPSILON, MOST_EXPONENT, Network, shapes
from metaschedule.agents.graph_policy.policy import GRAPH_POLICY, MAX_ROUNDS, MAX_WIDTH, GraphPolicy
from metaschedule.agents.graph_policy.teacher import Teacher
from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, as_tuple, whole_number
from metaschedule.common.files import PathLike, output_folder
from metaschedule.cost_model.model import ModelSource, as_cost_model, model_digest
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.workloads.names import Workloads, dataset

WARM_UP = 0.02  # the share of the steps in which the learning rate rises
MOST_GRADIENT = 1.0  # its norm
FEATURE_SPREAD = 0.25  # of the first weights of a layer that reads features, most of which are 0
UPDATE_SPREAD = 0.3  # of those that add to a node's state, over the usual spread


@dataclass(frozen=True)
class Cloning:
    """The hyperparameters of `train`.

    Attributes:
        teacher: What is demonstrated.
        steps_per_demonstration: A run makes one demonstration for this many of its steps.
        shard: The demonstrations in each file. A run makes whole files.
        width: The numbers in a node's state.
        rounds: The rounds of message passing.
        minibatch: The moves in one gradient step.
        learning_rate: The highest rate. It falls linearly to 0.
        weight_decay: That of the optimiser, Muon, which learns several times as fast here as Adam.
        checkpoint_every: The gradient steps between checkpoints.
    """

    teacher: Teacher = field(default_factory=Teacher)
    steps_per_demonstration: int = 200
    shard: int = 100
    width: int = 64
    rounds: int = 4
    minibatch: int = 96
    learning_rate: float = 8e-3
    weight_decay: float = 0.05
    checkpoint_every: int = 500


class TorchNetwork(Network[Tensor]):
    """The network with weights that can be trained."""

    def __init__(self, width: int, rounds: int) -> None:
        self.rounds = rounds
        self.layers = nn.ParameterDict()  # as in a policy, the last row of each is its bias
        for name, (rows, columns) in shapes(width, rounds).items():
            spread = FEATURE_SPREAD if name in ("node_1", "choice_1", "gate") else rows**-0.5
            spread *= UPDATE_SPREAD if name.startswith("update") and name.endswith("_2") else 1
            self.layers[name] = nn.functional.pad(spread * torch.randn(rows, columns), (0, 0, 0, 1))

    def features(self, given: Array) -> Tensor:
        return torch.from_numpy(given).float().div_(inputs.FULL)

    def linear(self, layer: str, *parts: Tensor) -> Tensor:
        weights, rows = self.layers[layer], torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return torch.addmm(weights[-1], rows, weights[:-1])

    def relu(self, rows: Tensor) -> Tensor:
        return rows.relu()

    def normalised(self, rows: Tensor) -> Tensor:
        return nn.functional.layer_norm(rows, rows.shape[1:], eps=EPSILON)

    def take(self, rows: Tensor, chosen: Array) -> Tensor:
        return rows.index_select(0, torch.from_numpy(chosen))

    def total(self, rows: Tensor, groups: Array, count: int) -> Tensor:
        return rows.new_zeros(count, rows.shape[1]).index_add_(0, torch.from_numpy(groups), rows)

    def soft_maximum(self, rows: Tensor, groups: Array, count: int) -> Tensor:
        return self.total(rows.clamp(max=MOST_EXPONENT).exp(), groups, count).log1p()

    def logits(self, examples: Sequence[Example]) -> Tensor:
        """Returns a row of 32 for each of the examples' questions."""
        graphs = Graphs.of([each.graph for each in examples])
        asked = [question for each in examples for question in each.questions]
        owners = np.arange(len(examples)).repeat([len(each.questions) for each in examples])
        nodes, summaries = self.encode(graphs)
        questions = Questions.of(asked, graphs.programs[owners])
        scores = self.score(nodes, self.take(summaries, owners), questions).float()
        is_legal = torch.arange(ACTIONS) < torch.tensor([[len(each.choices)] for each in asked])
        return torch.full(is_legal.shape, -torch.inf).masked_scatter(is_legal, scores)

    def export(self) -> GraphPolicy:
        """Returns the weights as a policy, which needs no torch."""
        return GraphPolicy({name: each.detach().numpy() for name, each in self.layers.items()})


class _Checkpoint(Struct):
    training: TrainingState


class _Learner:
    """A network with its optimizer."""

    def __init__(self, settings: Cloning, seed: int, task: dict[str, Any]) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed % 2**63)
            self.network = TorchNetwork(settings.width, settings.rounds)
        self.parameters, self.steps, self.task = list(self.network.layers.parameters()), 0, task
        self.optimizer: torch.optim.Optimizer = torch.optim.Muon(
            self.parameters, weight_decay=settings.weight_decay, momentum=0.9,
            adjust_lr_fn="match_rms_adamw",
        )  # fmt: skip

    def learn(self, examples: Sequence[Example], rate: float) -> float:
        """Takes one gradient step. Returns the share of the actions that it would have taken."""
        logits = self.network.logits(examples)
        actions = torch.tensor([action for each in examples for action in each.actions])
        self.optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(logits, actions))
        nn.utils.clip_grad_norm_(self.parameters, MOST_GRADIENT, foreach=True)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.steps += len(examples)
        return float((logits.argmax(1) == actions).float().mean())

    def save(self, path: Path) -> None:
        state = learner_state(self.network.layers, self.optimizer, path)
        self.network.export().save(path, training={"steps": self.steps, "task": self.task} | state)

    def restore(self, path: Path) -> None:
        with GRAPH_POLICY.read(path, _Checkpoint) as stored:
            stored.training.require_task(self.task)
            stored.training.restore(self.network.layers, self.optimizer, ["momentum_buffer"])
            self.steps = stored.training.steps


def _check(settings: Cloning) -> None:
    for name in ("steps_per_demonstration", "shard", "minibatch", "checkpoint_every"):
        whole_number(name, getattr(settings, name))
    for name, most in (("width", MAX_WIDTH), ("rounds", MAX_ROUNDS)):
        if (value := whole_number(name, getattr(settings, name))) > most:
            raise InputError(f"{name} must be at most {most}, got {value}")


def train(
    workloads: Workloads,
    folder: PathLike,
    steps: int,
    targets: Sequence[Target | str] = ("cpu",),
    cost_model: ModelSource = "pretrained",
    seed: int = 0,
    settings: Cloning = Cloning(),
    generated: float = 0.0,
    on_demonstrations: Callable[[int, int], object] = lambda done, total: None,
    on_update: Callable[[int, float], object] = lambda steps, agreement: None,
) -> GraphPolicy:
    """Trains a policy for `rules="open"` on demonstrations, or resumes from a checkpoint.

    Args:
        workloads: A dataset's name, a workload, or a list of workloads.
        folder: Receives `policy.json`, `checkpoint.json` and the demonstrations.
        steps: The total of demonstrated moves to learn from, with repeats and earlier runs.
        targets: The CPUs to train for. One that is given twice is drawn twice as often.
        cost_model: The model that picks the schedules to demonstrate.
        seed: Seeds the demonstrations and the learner.
        settings: The hyperparameters.
        generated: The share of the demonstrations that are on new workloads, as in PPO's `train`.
        on_demonstrations: Is called after each file of them, with how many are done and are due.
        on_update: Is called after each gradient step, with the steps so far and the share of that
            minibatch's actions that the policy would have taken.

    Returns:
        The trained policy.

    Raises:
        InputError: An argument is invalid, the checkpoint is from a run with other arguments, or
            training has diverged.
    """
    steps, seed = whole_number("steps", steps), whole_number("seed", seed, least=0)
    curriculum = Curriculum(dataset(workloads), generated)
    processors = list(map(as_target, as_tuple(targets)))
    if not processors or any(each.backend != "cpu" for each in processors):
        raise InputError(f"a policy for the open rules is trained for CPUs, got {targets!r}")
    _check(settings)
    model, teacher = as_cost_model(cost_model, processors[0]), settings.teacher
    task = {
        "workloads": [each.key for each in curriculum.known],
        "generated": curriculum.generated,
        "targets": [each.key for each in processors],
        "cost model": model_digest(model),
        "seed": seed,
        "settings": asdict(settings),
    }

    def demonstrate(path: Path, number: int) -> None:
        rng = np.random.default_rng([seed, number])
        shown = teacher.demonstrations(curriculum, processors, model, settings.shard, rng)
        if not (made := [example for each in shown for example in examples_of(each)]):
            raise InputError("the open space has no moves for these workloads' schedules")
        demonstrations.save(path, made)

    learner = _Learner(settings, seed, task)
    shards = math.ceil(steps / settings.steps_per_demonstration / settings.shard)
    with output_folder(folder) as path, one_thread():
        checkpoint = path / "checkpoint.json"
        GRAPH_POLICY.require_writable(path / "policy.json")
        if not checkpoint.exists() and any(path.glob("demonstrations-*.json")):
            raise InputError(f"{path} has demonstrations of an unknown run; use another folder")
        (learner.restore if checkpoint.exists() else learner.save)(checkpoint)
        files = [path / f"demonstrations-{n}.json" for n in range(shards) if learner.steps < steps]
        for number, file in enumerate(files):
            if not file.exists():
                demonstrate(file, number)
            on_demonstrations((number + 1) * settings.shard, shards * settings.shard)
        examples = [each for file in files for each in demonstrations.load(file)]
        try:
            while (done := learner.steps) < steps:
                drawn = np.random.default_rng([seed, 0, done]).integers(
                    len(examples), size=settings.minibatch
                )
                rising = (done + settings.minibatch) / (WARM_UP * steps)
                rate = settings.learning_rate * min(rising, 1 - done / steps)
                agreement = learner.learn([examples[n] for n in drawn], rate)
                if not learner.steps // settings.minibatch % settings.checkpoint_every:
                    learner.save(checkpoint)
                on_update(learner.steps, agreement)
        finally:
            learner.save(checkpoint)
            learner.network.export().save(path / "policy.json")
    return learner.network.export()
