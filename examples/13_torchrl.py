"""Trains TorchRL's PPO with action masks, on the native vector environment. It needs `torchrl`."""

import argparse

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import CatTensors, ExplorationType, GymWrapper, set_exploration_type
from torchrl.modules import MLP, MaskedCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

ENVIRONMENTS, ROLLOUT, MINIBATCH, EPOCHS = 32, 48, 256, 4


def make_env(workload):
    envs = gym.make_vec(
        "metaschedule:MetaSchedule-v0",
        ENVIRONMENTS,
        autoreset_mode="Disabled",  # TorchRL resets finished episodes itself
        mask_in_observation=True,
        workload=workload,
        reward="model",
    )
    parts = [key for key in envs.single_observation_space if key != "action_mask"]
    env = GymWrapper(envs, categorical_action_encoding=True)
    return env.append_transform(CatTensors(parts, "observation"))


def make_networks(env):
    width, actions = env.observation_spec["observation"].shape[-1], env.action_spec.space.n
    actor = ProbabilisticActor(
        TensorDictModule(MLP(width, actions, num_cells=[64, 64]), ["observation"], ["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    return actor, ValueOperator(MLP(width, 1, num_cells=[64, 64]))


def train(env, actor, critic, updates):
    """Yields the steps that each update has learnt from."""
    advantage = GAE(gamma=1.0, lmbda=1.0, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    for _ in range(updates):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            steps = advantage(env.rollout(ROLLOUT, actor, break_when_any_done=False)).reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(steps)).split(MINIBATCH):
                terms = loss(steps[rows])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                optimizer.step()
        yield steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="matmul(m=512, n=512, k=512)")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    env = make_env(args.workload)
    env.set_seed(args.seed)
    for steps in train(env, *make_networks(env), args.updates):
        reward = steps["next", "reward"][steps["next", "done"]].mean()
        masked = (~steps["action_mask"].gather(1, steps["action"][:, None])).sum()
        print(f"mean reward {reward:.3f}, {masked} of {len(steps)} actions masked")
    env.close()


if __name__ == "__main__":
    main()
