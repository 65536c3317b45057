"""Trains RLlib's PPO with action masks, in this process. It needs `ray[rllib]` and `torch`."""

import argparse
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

# Ray reads these when it is imported. They keep it on the loopback address, and send no report.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = ""

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from metaschedule.agents.rllib import MaskedModule


@contextmanager
def local_ray():
    """RLlib needs Ray even with no remote workers."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file in its home folder, Ray queries the clouds' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(os.environ, HOME=home):
            ray.init("local", num_cpus=0, include_dashboard=False, object_store_memory=2**28)
        try:
            yield
        finally:
            ray.shutdown()


def count_masked(*, episode, metrics_logger, **_):
    masked = sum(bool(info["masked"]) for info in episode.get_infos()[1:])
    metrics_logger.log_value("masked", masked, reduce="sum")


def configure(workload, steps, seed):
    settings = {"workload": workload, "reward": "model", "mask_in_observation": True}
    module = RLModuleSpec(MaskedModule, model_config={"fcnet_hiddens": [64, 64]})
    return (
        PPOConfig()
        .environment("metaschedule:MetaSchedule-v0", env_config=settings)
        .rl_module(rl_module_spec=module)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=16,
            gym_env_vectorize_mode="vector_entry_point",  # the native vector environment
            batch_mode="complete_episodes",
        )
        .training(
            gamma=1.0,
            lr=1e-3,
            train_batch_size_per_learner=steps,
            minibatch_size=256,
            num_epochs=4,
        )
        .callbacks(on_episode_end=count_masked)
        .debugging(seed=seed)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="matmul(m=512, n=512, k=512)")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--steps", type=int, default=1536, help="in each update")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)

    with local_ray():
        algorithm = configure(args.workload, args.steps, args.seed).build_algo()
        for _ in range(args.updates):
            played = algorithm.train()["env_runners"]
            reward, masked = played["episode_return_mean"], played["masked"]
            print(f"mean reward {reward:.3f}, {masked:.0f} actions masked")
        algorithm.stop()


if __name__ == "__main__":
    main()
