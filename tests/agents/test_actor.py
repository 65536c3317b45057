"""Stable-Baselines3 models and plain functions as agents."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import metaschedule as ms
from metaschedule.agents import Actor, Policy, RandomSearch, as_agent
from metaschedule.comparing.fingerprint import fingerprint
from support import command
from support.searches import TARGET, branching, searched, space_of

WORKLOAD = "matmul(m=96, n=80, k=64)"
SPACE = ms.Space(WORKLOAD, TARGET)
OWN = gym.spaces.Box(0, 1, (29,)), lambda env: env.flat_observation()["choices"][:29]


def make(**settings):
    return gym.make("MetaSchedule-v0", workload=WORKLOAD, target=TARGET, reward="model", **settings)


def played(env, act):
    (observation, info), done = env.reset(), False
    while not done:
        action = act(observation, info["action_mask"].astype(bool))
        observation, _, done, _, info = env.step(action)
    return env.unwrapped.outcome.decisions


def last_legal(observation):
    return observation["choices"].reshape(32, -1)[:, 0].sum().astype(int) - 1


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


MODELS = {
    "masked": (MaskablePPO, "MultiInputPolicy", make),
    "unmasked": (PPO, "MultiInputPolicy", make),
    "mask in observation": (PPO, "MultiInputPolicy", lambda: make(mask_in_observation=True)),
    "flattened": (MaskablePPO, "MlpPolicy", lambda: gym.wrappers.FlattenObservation(make())),
    "filtered": (
        PPO, "MultiInputPolicy", lambda: gym.wrappers.FilterObservation(make(), ["choices"]),
    ),
    "graph": (MaskablePPO, "MultiInputPolicy", lambda: make(observation="graph")),
    "values": (lambda *a, **k: DQN(*a, buffer_size=8, **k), "MultiInputPolicy", make),
    "recurrent": (RecurrentPPO, "MultiInputLstmPolicy", make),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_a_model_plays_as_in_its_environment_and_a_seed_repeats(name):
    algorithm, network, make_env = MODELS[name]
    model, state = algorithm(network, make_env(), seed=0), None

    def act(observation, mask):
        nonlocal state
        masks = {"action_masks": mask} if algorithm is MaskablePPO else {}
        action, state = model.predict(observation, state, deterministic=True, **masks)
        return action

    before = torch.get_rng_state()
    first, again, other = (searched(model, SPACE, 6, 24, seed) for seed in (0, 0, 1))
    assert torch.equal(before, torch.get_rng_state())
    assert first.history[0].decisions == played(make_env(), act)
    assert list(first.tried) == list(again.tried) != list(other.tried)
    assert len(first.tried) == 6 and 12 < first.queries <= 24


@pytest.mark.parametrize("algorithm", [MaskablePPO, RecurrentPPO])
def test_a_model_plays_open_episodes_of_different_lengths(algorithm):
    network = "MultiInputPolicy" if algorithm is MaskablePPO else "MultiInputLstmPolicy"
    model = algorithm(network, make(rules="open"), seed=0)
    history = searched(model, ms.Space("elementwise(shape=64)", TARGET, "open"), 5, 10).history
    assert len({e.trace for e in history}) > 2 and len({len(e.decisions) for e in history}) > 2


def test_a_models_observations_are_normalised_as_in_training():
    envs = VecNormalize(DummyVecEnv([make]))
    model = PPO("MultiInputPolicy", envs, n_steps=64, n_epochs=1, seed=0).learn(64)
    expected, raw = (
        played(make(), lambda o, _, f=f: model.predict(f(o), deterministic=True)[0])
        for f in (envs.normalize_obs, dict)
    )
    assert searched(model, SPACE, 1).history[0].decisions == expected != raw


def test_a_model_of_another_environment_is_refused_unless_its_observation_is_given():
    with pytest.raises(ms.InputError, match=r"actions are Discrete\(2\)"):
        as_agent(PPO("MlpPolicy", "CartPole-v1"))
    model = PPO("MlpPolicy", make(observation=OWN), seed=0)
    with pytest.raises(ms.InputError, match=r"give Actor\(model, observation="):
        ms.compare([model], WORKLOAD, reward="model")
    expected = played(make(observation=OWN), lambda o, _: model.predict(o, deterministic=True)[0])
    assert searched(Actor(model, OWN), SPACE, 1).history[0].decisions == expected


@pytest.mark.parametrize(
    "agent",
    [
        last_legal,
        lambda observation, info: info["action_mask"].sum() - 1,
        lambda observation, action_mask: torch.tensor(action_mask.sum() - 1),
        lambda observation, *, action_masks: (np.flatnonzero(action_masks)[-1:], None),
        Actor(lambda seen: seen["action_mask"].sum() - 1, mask_in_observation=True),
        Actor(lambda seen, action_mask: action_mask.sum(1) - 1, batched=True),
        Actor(
            lambda last: last, (gym.spaces.Discrete(32), lambda env: len(env.decision.choices) - 1)
        ),
    ],
)
def test_a_function_gets_the_observation_that_it_asks_for(agent):
    search = searched(agent, SPACE, 4, 8)
    assert search.history[0].decisions == played(make(), lambda seen, _: last_legal(seen))
    assert len(search.tried) == 4


@pytest.mark.parametrize("rules", ["default", "open"])
def test_a_function_of_the_text_or_the_graph_is_shown_no_hidden_weight(rules):
    texts, graphs = [], []
    space = ms.Space(WORKLOAD, TARGET, rules, hints=False)
    searched(Actor(lambda text: texts.append(text) or 0, "text"), space, 2, 0)
    searched(Actor(lambda graph: graphs.append(graph) or 0, "graph"), space, 1)
    assert texts and not any("prior" in text for text in texts)
    first, _ = make(observation="graph", rules=rules, hints=False).reset()
    np.testing.assert_equal(graphs[0], first)
    assert (first["choices"].reshape(32, -1)[:, 0] == first["choices"].reshape(32, -1)[:, 1]).all()


def test_a_method_that_can_sample_begins_with_its_likeliest_episode():
    shipped, model = Policy.pretrained(), MaskablePPO("MultiInputPolicy", make(), seed=0)
    for method, whole in [(shipped.act, shipped), (model.predict, model)]:
        assert searched(method, SPACE, 1).tried == searched(whole, SPACE, 1).tried


def test_a_function_that_repeats_itself_is_varied_a_step_at_a_time():
    def twelve(draft):
        for n in range(12):
            yield ms.Decision(str(n), "tile", range(8), (0, 1, 1, 1, 1, 1, 1, 1))

    history = searched(lambda observation: 0, space_of(twelve), 16, 0).history
    departures = [np.count_nonzero(list(record.decisions.values())) for record in history]
    assert departures[0] == 0 and np.median(departures) == 1 and max(departures) <= 2
    found = searched(lambda observation: 0, space_of(branching), 30).history
    assert sum(record.ok for record in found) == 9


def test_a_function_sees_no_hidden_weight_and_may_draw_from_the_searchs_generator():
    def sample(observation, rng):
        table = observation["choices"].reshape(32, -1)
        assert (table[:, 0] == table[:, 1]).all()
        return rng.integers(table[:, 0].sum())

    space = ms.Space(WORKLOAD, TARGET, hints=False)
    assert list(searched(sample, space, 4, 8).tried) == list(searched(sample, space, 4, 8).tried)


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (lambda observation: 32, "from 0 to 31, got 32"),
        (lambda observation: 0.0, "from 0 to 31, got 0.0"),
        (lambda observation: None, "from 0 to 31, got None"),
        (Actor(lambda observations: [0, 0], batched=True), r"must return 1 actions, got \[0, 0\]"),
        (ms.CostModel(TARGET), "an agent is a name"),
        (lambda observation, env: 0, "needs an argument 'env'"),
        (lambda: 0, "an agent is a name"),
    ],
)
def test_a_bad_policy_is_refused(agent, cause):
    with pytest.raises(ms.InputError, match=cause):
        searched(agent, SPACE, 2)


def test_a_comparison_counts_their_queries_and_tells_a_function_from_a_maker():
    def peeks(observation):
        return int(ms.CostModel(TARGET).predict([ms.Schedule(WORKLOAD)])[0] < 0)

    model = MaskablePPO("MultiInputPolicy", make(), seed=0)
    shipped = Policy.pretrained()
    agents = [model, last_legal, peeks, shipped, shipped.act, lambda: RandomSearch()]
    board = ms.compare(agents, WORKLOAD, 4, 16, 1, target=TARGET, reward="model")
    rows = {each.agent: each for each in board.standings}
    assert rows.pop("peeks").failures == {"overspent": 1} and rows.pop("<lambda>").queries == 0
    assert set(rows) == {"MaskablePPO", "last_legal", "Policy", "act"}
    assert all(e.trials == 4 and 8 < e.queries <= 16 and not e.failures for e in rows.values())


def test_a_models_saved_runs_count_until_its_weights_change(tmp_path):
    model = MaskablePPO("MultiInputPolicy", make(), n_steps=64, n_epochs=1, seed=0)
    model.save(tmp_path / "model")
    before = fingerprint(model)
    searched(model, SPACE, 2, 0)
    assert fingerprint(model) == fingerprint(MaskablePPO.load(tmp_path / "model")) == before
    assert fingerprint(model.learn(64)) != before


def test_the_commands_take_a_function_and_open_no_pickle(tmp_path):
    (tmp_path / "mine.py").write_text("def first(observation):\n    return 0\n")
    options = ["matmul(m=16, n=16, k=16)", "--trials", "2", "--no-hints", "--agent"]
    assert "trials    2" in command("tune", *options, "mine.py:first", cwd=tmp_path).stdout
    PPO("MultiInputPolicy", make()).save(tmp_path / "model")
    for name in ("tune", "compare"):
        refused = command(name, *options, "model.zip", cwd=tmp_path)
        assert refused.returncode == 1 and "holds a pickle" in refused.stderr
