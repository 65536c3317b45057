"""The policy for the open space: how it plays, its files, and how it is trained."""

import json
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

import metaschedule as ms
from metaschedule.agents import PPO, GraphPolicy, Guidance, Policy, as_agent
from metaschedule.agents.curriculum import Curriculum
from metaschedule.agents.graph_policy import demonstrations
from metaschedule.agents.graph_policy.demonstrations import examples_of
from metaschedule.agents.graph_policy.mistakes import Demonstration, with_mistakes
from metaschedule.agents.graph_policy.ordering import in_teaching_order, outline
from metaschedule.agents.graph_policy.policy import SHIPPED
from metaschedule.agents.graph_policy.teacher import Teacher
from metaschedule.agents.graph_policy.training import Cloning, TorchNetwork, train
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.imitation import imitation
from support import command, packed

TARGET = ms.target("x86-avx2")
MODEL = ms.CostModel.pretrained(TARGET)
PRODUCT = "matmul(m=70, n=96, k=50)"
LAYER = "conv_bn_relu(h=9, w=9, ci=8, co=24, kernel=3, padding=1)"
QUICK = Cloning(Teacher(), 400, shard=3, width=24, rounds=2, minibatch=16, learning_rate=0.015)


def open_space(workload, target=TARGET):
    return ms.Space(workload, target, "open")


def taught(workload, seed=0):
    return Teacher().game(ms.workload(workload), TARGET, MODEL, np.random.default_rng(seed))


def test_the_shipped_policy_nears_the_default_rules_on_new_workloads():
    rng, speeds = np.random.default_rng(0), []
    for workload in ms.dataset("validation")[::3]:
        best = MODEL.predict(ms.Space(workload, TARGET).samples(rng, 200)).min()
        speeds.append(best / MODEL.predict([GraphPolicy.pretrained().play(open_space(workload))]))
    assert np.exp(np.log(speeds).mean()) > 0.7


def test_its_kernel_gives_numpys_values():
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((70, 50), (50, 96)))
    first = GraphPolicy.pretrained().play(open_space(PRODUCT, "cpu"))
    assert "vectorize" in first.decisions.values()
    np.testing.assert_allclose(ms.build(first)(a, b), a @ b, atol=1e-4)


def test_the_ppo_agent_plays_it_under_the_open_rules_without_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import metaschedule as ms;"
        f"print(ms.tune({PRODUCT!r}, 1, 'ppo', rules='open').history[0].trace)"
    )
    first = GraphPolicy.pretrained().play(open_space(PRODUCT, "cpu")).schedule.trace.to_json()
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).decode() == (
        f"{first}\n"
    )


def test_a_search_with_it_beats_evolution_and_a_users_own_policy_is_not_replaced():
    agents = {
        "shipped": pickle.loads(pickle.dumps(PPO())),
        "own": Policy(Policy.pretrained().layers),
        "evolution": "evolution",
    }
    board = ms.compare(agents, LAYER, 4, 32, 1, target=TARGET, rules="open", reward="model")
    assert not any(each.failures for each in board.standings)
    assert min(board.speed("shipped", other).mean for other in ("own", "evolution")) > 1.5


def test_acting_on_padded_observations_is_playing():
    policy, given = GraphPolicy.pretrained(), {"rules": "open", "observation": "graph"}
    envs = gym.make_vec(
        "MetaSchedule-v0", 2, workload=LAYER, target=TARGET, reward="model", **given
    )
    observations, info = envs.reset(seed=0)
    np.testing.assert_array_equal(policy.logits(observations) > -np.inf, info["action_mask"])
    env = gym.make("MetaSchedule-v0", workload=LAYER, target=TARGET, reward="model", **given)
    (observation, _), done = env.reset(), False
    while not done:
        observation, _, done, _, _ = env.step(policy.act(observation))
    assert env.unwrapped.schedule.trace == policy.play(open_space(LAYER)).schedule.trace


def test_episodes_played_together_follow_their_own_guidance():
    policy, space, rng = GraphPolicy.pretrained(), open_space(LAYER), np.random.default_rng(0)
    best, other = policy.play(space), space.sample(rng)
    avoid = {"0.primitive": best.decisions["0.primitive"]}
    guidance = [Guidance(0), Guidance(keep=other.decisions), Guidance(0, avoid=avoid)]
    same, kept, avoiding = (e.decisions for e in policy.play_many(space, guidance, rng))
    assert (same, kept) == (best.decisions, other.decisions)
    assert avoiding["0.primitive"] != avoid["0.primitive"]


def test_what_it_cannot_play_is_refused():
    policy = GraphPolicy.pretrained()
    for space in ms.Space(PRODUCT, TARGET), open_space(PRODUCT, "cuda:sm_90"):
        with pytest.raises(ms.InputError, match='plays rules="open" on a CPU'):
            policy.play(space)
    flat, _ = gym.make("MetaSchedule-v0", workload=PRODUCT, rules="open", reward="model").reset()
    with pytest.raises(ms.InputError, match='observation="graph"'):
        policy.act(flat)


def test_numpy_gives_what_torch_does():
    torch.manual_seed(0)
    network, examples = TorchNetwork(16, 2), list(examples_of(Demonstration(taught(LAYER))))
    policy, theirs = network.export(), network.logits(examples).detach().numpy()
    env = gym.make(
        "MetaSchedule-v0", workload=LAYER, target=TARGET, reward="model", rules="open",
        observation="graph",
    )  # fmt: skip
    observation, _ = env.reset()
    for row, action in zip(theirs, [a for each in examples for a in each.actions], strict=True):
        np.testing.assert_allclose(policy.logits(observation), row[row > -np.inf], atol=0.02)
        observation, _, done, _, _ = env.step(action)
    assert done and env.unwrapped.schedule.trace == taught(LAYER).schedule.trace


def test_reordered_and_mistaken_demonstrations_end_in_the_same_schedule():
    rng, moved, mistaken = np.random.default_rng(0), 0, 0
    for expert in ms.Space(LAYER, TARGET).samples(rng, 12):
        game = imitation(Game(expert.schedule.workload, TARGET), expert.schedule)
        ordered, shown = in_teaching_order(game), with_mistakes(game, rng)
        assert outline(ordered) == outline(shown.game) == outline(game)
        assert len(list(examples_of(shown))) == len(shown.game.moves) + 1 - len(shown.mistakes)
        moved, mistaken = moved + (ordered.moves != game.moves), mistaken + bool(shown.mistakes)
    assert moved > 6 and mistaken > 3


def test_demonstrations_come_back_from_their_file(tmp_path):
    curriculum, rng = Curriculum([ms.workload(LAYER)], 0.5), np.random.default_rng(0)
    shown = Teacher().demonstrations(curriculum, [TARGET], MODEL, 3, rng)
    examples = [each for game in shown for each in examples_of(game)]
    demonstrations.save(tmp_path / "shown.json", examples)
    np.testing.assert_equal(demonstrations.load(tmp_path / "shown.json"), examples)


def test_training_learns_and_resumes_as_if_it_had_not_stopped(tmp_path):
    agreements = []

    def run(folder, stop=None, **changes):
        def on_update(steps, agreement):
            agreements.append(agreement)
            if steps == stop:
                raise KeyboardInterrupt

        given = {"settings": QUICK, "on_update": on_update} | changes
        return train(PRODUCT, tmp_path / folder, 2400, [TARGET], **given)

    whole = run("whole")
    assert np.mean(agreements[-10:]) > max(0.8, 1.5 * np.mean(agreements[:10]))
    with pytest.raises(KeyboardInterrupt):
        run("parts", stop=800)
    assert isinstance(as_agent(tmp_path / "parts/checkpoint.json").policy, GraphPolicy)
    np.testing.assert_equal(run("parts").layers, whole.layers)
    np.testing.assert_equal(GraphPolicy.load(tmp_path / "parts/policy.json").layers, whole.layers)
    with pytest.raises(ms.InputError, match="differs in seed"):
        run("parts", seed=1)
    (tmp_path / "parts/checkpoint.json").unlink()
    with pytest.raises(ms.InputError, match="demonstrations of an unknown run"):
        run("parts", seed=1)
    with pytest.raises(ms.InputError, match="trained for CPUs"):
        train(PRODUCT, tmp_path / "gpu", 1, ["cuda:sm_90"])


def test_the_command_imitates(tmp_path):
    given = "train", "elementwise(shape=9999)", "--steps", "1", "--imitate"
    assert "needs --rules open" in command(*given, cwd=tmp_path).stderr
    command(*given, "--rules", "open", cwd=tmp_path)
    assert GraphPolicy.load(tmp_path / "policy/policy.json").network.rounds == Cloning.rounds


def test_a_bad_file_is_refused_with_its_cause(tmp_path):
    data = json.loads(SHIPPED.read_text())

    def with_layer(name, value):
        return json.dumps(data | {"layers": data["layers"] | {name: packed(value)}}).encode()

    for content, message in [
        (pickle.dumps(data), "another kind"),
        (SHIPPED.read_bytes()[:-100], "graph policy.*damaged"),
        (with_layer("gate", np.zeros((3, 3), "float16")), "gate has the shape"),
        (with_layer("extra", np.zeros((3, 3), "float16")), "unknown layer"),
        (with_layer("key", np.full(data["layers"]["key"]["shape"], np.nan, "f2")), "finite"),
        (json.dumps(data | {"format": 2}, sort_keys=True).encode(), "newer release"),
    ]:
        (tmp_path / "bad.json").write_bytes(content)
        with pytest.raises(ms.InputError, match=message):
            as_agent(tmp_path / "bad.json")
