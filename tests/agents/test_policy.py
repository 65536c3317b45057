import json
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

import metaschedule as ms
from metaschedule.agents import Guidance, Policy, as_agent
from metaschedule.agents.network import ChoicePolicy
from metaschedule.agents.policy import SHIPPED
from metaschedule.agents.training import Training, train
from support import command, packed

TARGET = "x86-avx2"
SHAPES = ["matmul(m=96, n=128, k=256)", "matmul(m=300, n=64, k=100)"]
QUICK = Training(environments=16, rollout=32, minibatch=128, checkpoint_every=1)


def slowdown(policy, workloads, model):
    """Of its samples, against those of the rules' own weights."""
    rng, logs = np.random.default_rng(0), []
    for space in (ms.Space(each, TARGET) for each in workloads):
        ours = model.predict([policy.play(space, rng) for _ in range(20)])
        logs.append(np.log(ours / model.predict([space.sample(rng) for _ in range(20)])))
    return np.exp(np.mean(logs))


def test_the_shipped_policy_beats_the_rules_weights_on_new_workloads():
    model = ms.CostModel.pretrained(TARGET)
    assert slowdown(Policy.pretrained(), ms.dataset("validation")[::4], model) < 0.85


def test_the_ppo_agent_needs_no_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import metaschedule as ms;"
        "result = ms.tune('matmul(m=32, n=32, k=32)', 1, 'ppo'); print(result.queries)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"0\n"


def test_numpy_gives_what_torch_does():
    envs = gym.make_vec("MetaSchedule-v0", 8, workload="suite", target=TARGET, reward="model")
    observations, _ = envs.reset(seed=0)
    policy = ChoicePolicy(envs.single_observation_space, envs.single_action_space, lambda _: 0.0)
    policy.calibrate(observations)
    torch.nn.init.normal_(policy.network.score.weight, std=0.5)
    observations, *_ = envs.step(np.zeros(8, int))
    theirs = policy.get_distribution(policy.obs_to_tensor(observations)[0], envs.action_masks())
    for n, expected in enumerate(theirs.distribution.probs.detach().numpy()):
        odds = np.exp(policy.export().logits({key: each[n] for key, each in observations.items()}))
        np.testing.assert_allclose(odds / odds.sum(), expected[: len(odds)], atol=1e-4)


def test_keeping_and_avoiding_answers():
    space, policy, rng = ms.Space("C2D:2", TARGET), Policy.pretrained(), np.random.default_rng(0)
    parent = space.sample(rng, weighted=False)
    assert policy.play(space, rng, keep=parent.decisions).decisions == parent.decisions
    best = policy.play(space)
    name = best.asked[0].name
    assert (
        policy.play(space, avoid={name: best.decisions[name]}).decisions[name]
        != best.decisions[name]
    )


def test_a_batch_has_the_logits_of_each_observation():
    envs = gym.make_vec("MetaSchedule-v0", 70, workload="suite", target=TARGET, reward="model")
    observations, info = envs.reset(seed=0)
    logits = Policy.pretrained().logits(observations)
    np.testing.assert_array_equal(logits > -np.inf, info["action_mask"])
    for n, row in enumerate(logits):
        alone = Policy.pretrained().logits({key: each[n] for key, each in observations.items()})
        np.testing.assert_allclose(row[: len(alone)], alone, atol=1e-3)


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_episodes_played_together_follow_their_own_guidance(rules):
    space, policy = ms.Space("matmul(m=5040, n=720, k=5040)", TARGET, rules), Policy.pretrained()
    parents = space.samples(rng := np.random.default_rng(0), 6, weighted=False)
    kept = policy.play_many(space, [Guidance(keep=each.decisions) for each in parents], rng)
    assert [each.decisions for each in kept] == [each.decisions for each in parents]
    guidance = [Guidance(0, dict(list(e.decisions.items())[::2]), e.decisions) for e in parents]
    together = [each.decisions for each in policy.play_many(space, guidance, rng)]
    assert together == [policy.play(space, None, *each).decisions for each in guidance]
    assert policy.play_many(space, []) == []


def test_training_learns_logs_and_resumes(tmp_path):
    seen = []

    def interrupt(steps, reward):
        seen.append(steps)
        if steps == 2048:
            raise KeyboardInterrupt

    def run(**changes):
        given = {"cost_model": "cold", "settings": QUICK, "on_update": interrupt} | changes
        return train(SHAPES, tmp_path, 6144, [TARGET], **given)

    with pytest.raises(KeyboardInterrupt):
        run()
    early = Policy.load(tmp_path / "checkpoint.json")
    late, model = run(), ms.CostModel(TARGET)
    assert seen == list(range(512, 6145, 512))
    assert slowdown(late, SHAPES, model) < min(0.9, slowdown(early, SHAPES, model))
    assert b"rollout/ep_rew_mean" in max(tmp_path.glob("tensorboard/events*")).read_bytes()
    for same in (run(), as_agent(str(tmp_path / "policy.json")).policy):
        np.testing.assert_array_equal(same.layers["row_1"], late.layers["row_1"])
    with pytest.raises(ms.InputError, match="differs in seed"):
        run(seed=1)
    with pytest.raises(ms.InputError, match="differs in hints"):
        run(hints=False)


def test_a_checkpoint_tells_apart_two_cost_models_of_one_class(tmp_path):
    class Scaled:
        def __init__(self, factor, noise=0.0):
            self.factor, self.noise, self.rng = factor, noise, np.random.default_rng()

        def predict(self, candidates):
            return self.factor * (1 + self.noise * self.rng.random(len(candidates)))

    def run(folder, model):
        train(SHAPES, tmp_path / folder, 1, [TARGET], cost_model=model, settings=QUICK)

    run("exact", Scaled(1e-4))
    run("exact", Scaled(1e-4))
    with pytest.raises(ms.InputError, match="differs in cost model"):
        run("exact", Scaled(2e-4))
    for _ in range(2):  # one that predicts at random can still resume
        run("noisy", Scaled(1e-4, noise=0.5))


def test_the_command_trains(tmp_path):
    result = command("train", "elementwise(shape=9999)", "--steps", "1", cwd=tmp_path)
    assert "policy/policy.json" in result.stdout and Policy.load(tmp_path / "policy/policy.json")


def test_a_bad_policy_file_is_refused_with_its_cause(tmp_path):
    data = json.loads(SHIPPED.read_text())
    narrow = data["layers"] | {"join": packed(np.zeros((3, 3), "float32"))}
    ms.CostModel().save(tmp_path / "model")
    for content, message in [
        (pickle.dumps(data), "another kind"),
        ((tmp_path / "model").read_bytes(), "another kind"),
        (SHIPPED.read_bytes()[:-100], "damaged"),
        (json.dumps(data | {"layers": narrow}).encode(), "damaged"),
        (json.dumps(data | {"format": 2}).encode(), "newer release"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ms.InputError, match=message):
            ms.tune(SHAPES[0], agent=tmp_path / "bad")
