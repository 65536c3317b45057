"""A graph network that learns to choose primitives. It needs PyTorch and no graph library.

It reads `observation="graph"`, and scores each action from the node that the action points to. It
is trained by behaviour cloning: `Space.imitate` turns the default rules' schedules of the "train"
split's matrix products into actions of `rules="open"`. Before and after, it schedules the products
of the held-out "test" split, and the kernels are timed.
"""

import argparse
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import metaschedule as ms

COLUMNS = ms.GraphObservation.COLUMNS
NODE_TABLES = ("stages", "loops", "accesses", "answers")  # the answers become nodes here too
LINKS = sum(len(COLUMNS[f"{table}_links"]) for table in NODE_TABLES)
EDGE_WIDTH = LINKS + 1 + len(COLUMNS["strides"])
WIDTH, ROUNDS, BATCH, LEARNING_RATE = 64, 3, 32, 4e-3
DOUBLINGS = 12  # a reward that is higher by 1/12 means a kernel that is twice as fast


class Graph(NamedTuple):
    """One observation without its padding, or several side by side."""

    nodes: torch.Tensor  # features; each table has columns of its own, and NaN in the others
    edges: torch.Tensor  # features: which link it is, or the stride
    choices: torch.Tensor  # features
    ends: torch.Tensor  # the two nodes of each edge
    pointers: torch.Tensor  # the node of each choice


def as_graph(observation):
    rows = {name: observation[name][observation[f"{name}_mask"]] for name in NODE_TABLES}
    program = np.concatenate([observation["decision"], observation["target"]])[None]
    tables = [torch.from_numpy(each) for each in (program, *rows.values())]
    is_own = torch.block_diag(*map(torch.ones_like, tables)) > 0
    nodes = torch.block_diag(*tables).where(is_own, torch.nan)

    # Links count the padded rows, and here they are renumbered without those.
    is_used = np.concatenate([[True], *[observation[f"{name}_mask"] for name in NODE_TABLES]])
    number = np.cumsum(is_used) - 1

    def links(name):
        return number[observation[f"{name}_links"][observation[f"{name}_mask"]]]

    ends, sorts, first = [], [], 1
    for name in NODE_TABLES:
        for targets in links(name).T:
            (linked,) = targets.nonzero()
            sorts.append(np.full(len(linked), len(ends)))
            ends.append(np.stack([first + linked, targets[linked]], 1))
        first += len(rows[name])
    strides = observation["strides"][observation["strides_mask"]]
    ends, sorts = [*ends, links("strides")], [*sorts, np.full(len(strides), LINKS)]
    edges = np.eye(EDGE_WIDTH, dtype=np.float32)[np.concatenate(sorts)]
    edges[len(edges) - len(strides) :, LINKS + 1 :] = strides
    choices = observation["choices"][observation["choices_mask"]]
    rest = edges, choices, np.concatenate(ends), links("choices")[:, 0]
    return Graph(nodes, *map(torch.from_numpy, rest))


class Encoder(nn.Linear):
    """Sizes are observed on a logarithmic scale, so their differences are small until scaled."""

    def __init__(self, samples, width=WIDTH):
        super().__init__(samples.shape[1], width)
        self.register_buffer("mean", samples.nanmean(0))
        variance = ((samples - self.mean) ** 2).nanmean(0)
        self.register_buffer("deviation", variance.sqrt().clamp(min=0.1))

    def forward(self, x):
        return super().forward(((x - self.mean) / self.deviation).nan_to_num(0.2))


def perceptron(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))


def total(rows, groups, count):
    return rows.new_zeros(count, rows.shape[1]).index_add(0, groups, rows)


class PointerNetwork(nn.Module):
    """In each round, a node hears from its neighbours, and from a summary of its whole graph."""

    def __init__(self, samples):
        super().__init__()
        nodes, edges, choices, _, _ = map(torch.cat, zip(*samples, strict=True))
        self.node, self.choice = Encoder(nodes), Encoder(choices)
        self.gates = Encoder(edges, 2 * WIDTH)  # one for each direction of an edge
        self.updates = nn.ModuleList(perceptron(3 * WIDTH, WIDTH) for _ in range(ROUNDS))
        self.summaries = nn.ModuleList(perceptron(2 * WIDTH, WIDTH) for _ in range(ROUNDS + 1))
        self.score = nn.Sequential(perceptron(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, graphs):
        """Returns a row of 32 logits for each graph."""
        nodes, edges, choices, ends, pointers = map(torch.cat, zip(*graphs, strict=True))
        counts = torch.tensor([[len(each) for each in graph[:3]] for graph in graphs])
        of_node, of_edge, of_choice = map(torch.repeat_interleave, counts.T)
        programs = counts[:, 0].cumsum(0) - counts[:, 0]  # the first node of each graph
        ends = ends + programs[of_edge, None]
        senders, receivers = ends.flatten(), ends.flip(1).flatten()
        state, gates = self.node(nodes), self.gates(edges).reshape(-1, WIDTH)

        def summary(layer, state):
            pooled = total(state.relu(), of_node, len(graphs)) / 8
            return layer(torch.cat([state[programs], pooled], 1))

        for update, layer in zip(self.updates, self.summaries, strict=False):
            own = nn.functional.layer_norm(state, (WIDTH,))
            heard = total(own.index_select(0, senders) * gates, receivers, len(own)) / 4
            whole = summary(layer, own).index_select(0, of_node)
            state = state + update(torch.cat([own, heard, whole], 1))

        state = nn.functional.layer_norm(state, (WIDTH,))
        pointed = state.index_select(0, pointers + programs[of_choice])
        whole = summary(self.summaries[-1], state).index_select(0, of_choice)
        scores = self.score(torch.cat([pointed, self.choice(choices), whole], 1))
        is_legal = torch.arange(32) < counts[:, 2:]
        return torch.full(is_legal.shape, -torch.inf).masked_scatter(is_legal, scores)


def expert(workload):
    """The actions that make the default rules' schedule, with their heaviest choices throughout."""
    made = ms.Space(workload).build(lambda asked: asked.choices[np.argmax(asked.weights or [1])])
    return ms.Space(workload, rules="open").imitate(made)


def demonstrations(env, workloads):
    """Yields each state on the way to the expert's schedules, with the action that it takes."""
    for workload in workloads:
        observation, _ = env.reset(options={"workload": workload})
        for action in expert(workload):
            yield as_graph(observation), action
            observation, *_ = env.step(action)


def clone(network, graphs, actions, epochs):
    batches = [part for _ in range(epochs) for part in torch.randperm(len(graphs)).split(BATCH)]
    optimizer = torch.optim.AdamW(network.parameters(), foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, len(batches))
    agreed = []
    for n, part in enumerate(batches, 1):
        logits = network([graphs[each] for each in part.tolist()])
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, actions[part]).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        agreed.append((logits.argmax(1) == actions[part]).float().mean())
        if n % 300 == 0 or n == len(batches):
            print(f"update {n:5d}: takes {np.mean(agreed):.0%} of the expert's actions")
            agreed.clear()


@torch.no_grad()
def play(network, env, workload):
    """Returns the reward of one episode, with actions that are sampled from the network."""
    (observation, _), terminated = env.reset(options={"workload": workload}), False
    while not terminated:
        policy = torch.distributions.Categorical(logits=network([as_graph(observation)]))
        observation, reward, terminated, _, _ = env.step(policy.sample().item())
    return reward


def play_expert(env, workload):
    env.reset(options={"workload": workload})
    return sum(env.step(action)[1] for action in expert(workload))


def products(split, count):
    found = [each for each in ms.dataset(split) if each.name.startswith(("matmul", "dense"))]
    return found[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=100, help="the most from each split")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--reward", default="measure", choices=["measure", "model"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the matrices are small

    settings = {"rules": "open", "observation": "graph"}
    env = gym.make("MetaSchedule-v0", reward="model", **settings)
    graphs, actions = zip(*demonstrations(env, products("train", args.workloads)), strict=True)
    print(f"{len(graphs):,} steps of demonstrations")
    network = PointerNetwork(graphs[::4])

    env = gym.make("MetaSchedule-v0", reward=args.reward, **settings)
    held_out = products("test", args.workloads)
    before = np.mean([play(network, env, each) for each in 2 * held_out])
    clone(network, graphs, torch.tensor(actions), args.epochs)
    after = np.mean([play(network, env, each) for each in 2 * held_out])
    experts = np.mean([play_expert(env, each) for each in held_out])
    env.close()
    print(f"mean test reward {before:.3f} before training and {after:.3f} after")
    print(f"that is {2 ** (DOUBLINGS * (after - before)):.1f} times the speed")
    print(f"the expert earns {experts:.3f}")


if __name__ == "__main__":
    main()
