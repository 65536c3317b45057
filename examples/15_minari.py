"""Records the shipped policy's episodes as a Minari dataset, with their masks, and reloads it.

It needs `minari[create,hdf5]`, and writes the dataset into the folder `datasets`.
"""

import argparse
import os

import gymnasium as gym
import minari

from metaschedule.agents import Policy

DATASET = "metaschedule/validation-v0"


def record(episodes):
    env = gym.make(
        "MetaSchedule-v0",
        workload="validation",
        order="cycle",
        target="x86-avx2",  # with a frozen target, the rewards are the same on every machine
        reward="model",
        mask_in_observation=True,
    )
    env, policy = minari.DataCollector(env, record_infos=True), Policy.pretrained()
    for _ in range(episodes):
        # Minari would otherwise seed each reset, and a seed starts the cycle again.
        observation, _ = env.reset(options={"minari_autoseed": False})
        terminated = False
        while not terminated:
            observation, _, terminated, _, _ = env.step(policy.act(observation))
    env.create_dataset(DATASET, algorithm_name="the shipped policy")
    env.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=43)
    args = parser.parse_args()
    os.environ.setdefault("MINARI_DATASETS_PATH", os.path.abspath("datasets"))
    if DATASET not in minari.list_local_datasets():
        record(args.episodes)

    dataset = minari.load_dataset(DATASET)
    env = dataset.recover_environment()
    for episode in dataset:
        env.reset()
        replayed = sum(env.step(action)[1] for action in episode.actions)
        legal = episode.observations["action_mask"][:-1].sum(axis=1).mean()
        print(
            f"reward {episode.rewards.sum():.3f}, replayed {replayed:.3f}, "
            f"{legal:4.1f} legal actions a step: {env.unwrapped.workload}"
        )


if __name__ == "__main__":
    main()
