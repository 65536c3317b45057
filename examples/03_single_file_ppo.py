"""PPO in one file, on the native vector environment. It needs PyTorch and no RL library.

It trains on the "train" split with the cost model's reward, and reports the mean reward on the
held-out "test" split before and after. Copy it as the start of an algorithm of your own.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import metaschedule as ms

CONTEXT = ("computation", "target", "schedule", "decision")  # all keys but "choices"
ACTIONS = 32
DOUBLINGS = 12  # a reward that is higher by 1/12 means a kernel that is twice as fast

ENVIRONMENTS, ROLLOUT, EPOCHS, MINIBATCHES = 32, 64, 3, 8
LEARNING_RATE, GAE_LAMBDA, CLIP, ENTROPY_WEIGHT, VALUE_WEIGHT = 1e-3, 0.9, 0.2, 0.01, 0.5


def as_tensors(observations):
    """Returns the contexts, and a table for each with one row for each action."""
    context = np.concatenate([observations[key] for key in CONTEXT], axis=-1)
    rows = observations["choices"].reshape(*context.shape[:-1], ACTIONS, -1)
    return torch.from_numpy(context), torch.from_numpy(rows)


def legal(rows):
    """The first column of a row is the action mask."""
    return rows[..., 0] > 0


class Standardise(nn.Module):
    """Sizes are observed on a logarithmic scale, so their differences are small until scaled."""

    def __init__(self, samples):
        super().__init__()
        self.register_buffer("mean", samples.mean(0))
        self.register_buffer("deviation", samples.std(0).clamp(min=0.1))

    def forward(self, x):
        return (x - self.mean) / self.deviation


class ActorCritic(nn.Module):
    """Scores each choice from its own row and the context.

    Action 3 means something else at every decision, so a fixed output for each action would not
    carry over between decisions or workloads.
    """

    def __init__(self, context, rows, width=64):
        super().__init__()

        def encoder(samples):
            return nn.Sequential(Standardise(samples), nn.Linear(samples.shape[-1], width))

        def head():
            return nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

        self.context, self.row, self.score = encoder(context), encoder(rows[legal(rows)]), head()
        self.value = nn.Sequential(encoder(context), head())
        nn.init.zeros_(self.score[-1].weight)  # the first policy is uniform over the legal actions

    def forward(self, context, rows):
        mask = legal(rows)
        hidden = self.row(rows[mask]) + self.context(context).repeat_interleave(mask.sum(1), dim=0)
        logits = torch.full(mask.shape, -torch.inf).masked_scatter(mask, self.score(hidden))
        return Categorical(logits=logits), self.value(context).squeeze(-1)


def typical_observations(envs, seed, steps=32):
    """Plays at random, and returns what it saw as one batch."""
    observations, info = envs.reset(seed=seed)
    envs.action_space.seed(seed)
    seen = [as_tensors(observations)]
    for _ in range(steps):
        observations, *_, info = envs.step(envs.action_space.sample(tuple(info["action_mask"])))
        seen.append(as_tensors(observations))
    return [torch.cat(each) for each in zip(*seen, strict=True)]


@torch.no_grad()
def collect(envs, network, observations, baselines):
    """Plays one rollout. Returns its training batch, its episodes' rewards, and where it ended."""
    steps, episode_rewards = [], []
    for _ in range(ROLLOUT):
        context, rows = as_tensors(observations)
        policy, value = network(context, rows)
        action, workloads = policy.sample(), envs.get_attr("workload")
        observations, rewards, terminated, _, _ = envs.step(action.numpy())

        # Rewards differ more between workloads than between schedules. So the learner is paid
        # the doublings of speed over a running mean of the same workload.
        paid = torch.zeros(envs.num_envs)
        for n in np.flatnonzero(terminated):
            baseline = baselines.get(workloads[n], rewards[n])
            baselines[workloads[n]] = baseline + 0.1 * (rewards[n] - baseline)
            paid[n] = DOUBLINGS * (rewards[n] - baseline)
            episode_rewards.append(rewards[n])
        going_on = torch.from_numpy(~terminated)
        steps.append((context, rows, action, policy.log_prob(action), value, paid, going_on))

    *played, values, paid, going_on = map(torch.stack, zip(*steps, strict=True))

    # Generalised advantage estimation, with no discount: only the last step has a reward.
    advantages, advantage = torch.zeros_like(values), 0.0
    _, next_value = network(*as_tensors(observations))
    for t in reversed(range(ROLLOUT)):
        advantage = paid[t] - values[t] + going_on[t] * (next_value + GAE_LAMBDA * advantage)
        advantages[t], next_value = advantage, values[t]

    batch = [each.flatten(0, 1) for each in (*played, advantages, advantages + values)]
    return batch, episode_rewards, observations


def update(network, optimizer, batch):
    """Takes gradient steps on PPO's clipped objective."""
    for _ in range(EPOCHS):
        for part in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            context, rows, action, old_log_prob, advantage, returns = (e[part] for e in batch)
            policy, value = network(context, rows)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = VALUE_WEIGHT * (value - returns) ** 2 - gain - ENTROPY_WEIGHT * policy.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()


@torch.no_grad()
def evaluate(network, split):
    """Returns the mean reward of five sampled episodes on each workload of a split."""
    env, rewards = gym.make("MetaSchedule-v0", reward="model"), []
    for workload in list(ms.dataset(split)) * 5:
        observation, _ = env.reset(options={"workload": workload})
        terminated = False
        while not terminated:
            policy, _ = network(*(each[None] for each in as_tensors(observation)))
            observation, reward, terminated, _, _ = env.step(policy.sample().item())
        rewards.append(reward)
    return np.mean(rewards)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the matrices are small

    # With "SameStep", the step that ends an episode returns the first observation of the next.
    envs = gym.make_vec(
        "MetaSchedule-v0", ENVIRONMENTS, workload="train", reward="model", autoreset_mode="SameStep"
    )
    network = ActorCritic(*typical_observations(envs, args.seed))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    before = evaluate(network, "test")

    observations, _ = envs.reset(seed=args.seed)
    baselines = {}
    for done in range(0, args.steps, ENVIRONMENTS * ROLLOUT):
        batch, rewards, observations = collect(envs, network, observations, baselines)
        update(network, optimizer, batch)
        print(f"step {done + len(batch[0]):7d}: mean training reward {np.mean(rewards):.3f}")
    envs.close()

    after = evaluate(network, "test")
    print(f"mean test reward {before:.3f} before training and {after:.3f} after")
    print(f"{2 ** (DOUBLINGS * (after - before)):.2f} times the predicted speed of random play")


if __name__ == "__main__":
    main()
