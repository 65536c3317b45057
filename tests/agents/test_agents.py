"""The agents search a made-up machine here, so that nothing depends on the real one's speed."""

import itertools
import math

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import Search, as_agent
from metaschedule.envs.search.search import BudgetError
from metaschedule.envs.space.cpu.compiled.space import CompiledSpace

TARGET = "x86-avx2"
GUIDED = ["evolution", "annealing", "mcts", "ppo", "descent"]
UNGUIDED = ["random", "greedy", "optuna"]


def made_up_seconds(candidate):
    """The analytic estimate, with a dislike of one unroll step that must be learned."""
    penalty = 2 if candidate.decisions["unroll"] == 512 else 1
    return penalty * ms.CostModel(TARGET).predict([candidate])[0]


def run(agent, trials, seed=0, queries=100):
    space = ms.Space("conv2d(h=30, w=30, ci=48, co=96)", TARGET, "legacy")
    search = Search(space, ms.CostModel(TARGET), trials, queries, seed)
    for candidate in as_agent(agent).propose(search):
        search.add(
            ms.Record.of(candidate, ms.Measurement("ok", made_up_seconds(candidate)), "legacy")
        )
        if not search.trials_left:
            break
    return search


@pytest.mark.parametrize("agent", [*UNGUIDED, *GUIDED])
def test_a_seed_repeats_and_nothing_is_tried_twice(agent):
    first, again, other = ([r.trace for r in run(agent, 20, seed).history] for seed in (0, 0, 1))
    assert first == again != other
    assert len({frozenset(r.decisions.items()) for r in run(agent, 40).history}) == 40


@pytest.mark.parametrize("agent", GUIDED)
@pytest.mark.parametrize("queries", [0, 7, 100])
def test_the_budget_of_queries_holds_and_the_trials_are_all_used(agent, queries):
    search = run(agent, 24, queries=queries)
    assert len(search.history) == 24
    assert search.queries <= queries and (search.queries > 0 or queries < 100)


@pytest.mark.parametrize("agent", UNGUIDED)
def test_an_unguided_agent_never_asks_the_model_and_overspending_raises(agent):
    search = run(agent, 10, queries=3)
    assert search.queries == 0
    with pytest.raises(BudgetError, match="more than its 3 queries"):
        search.predict([record.schedule for record in search.history])


@pytest.mark.parametrize("agent", GUIDED)
def test_a_guided_agent_beats_random_search(agent):
    guided, drawn = (
        np.log([[r.seconds for r in run(a, 32, seed, 500).history] for seed in range(6)])
        for a in (agent, "random")
    )
    assert guided.min(1).mean() < drawn.min(1).mean()
    assert np.median(guided) < np.median(drawn) + math.log(0.3)


@pytest.mark.parametrize("workload", ["GMM:0", "elementwise(shape=64)"])
def test_fresh_samples_in_batches_are_those_drawn_singly(workload):
    one, other = (Search(ms.Space(workload, TARGET), None, 0, 0, seed=0) for _ in range(2))
    singly = [each.decisions for each in itertools.islice(one.fresh_samples(), 45)]
    assert [each.decisions for each in other.fresh_samples(count=45)] == singly
    assert one.rng.random() == other.rng.random()


@pytest.mark.parametrize("agent", ["random", "greedy", "evolution", "annealing", "mcts", "ppo"])
def test_an_agent_builds_no_schedule(agent, monkeypatch):
    monkeypatch.setattr(CompiledSpace, "after", None)
    search = Search(ms.Space("C2D:0", TARGET), ms.CostModel(TARGET), 32, None, 0)
    assert len(list(itertools.islice(as_agent(agent).propose(search), 8))) == 8


def test_stock_masked_ppo_learns_and_its_policy_loads(tmp_path):
    import gymnasium as gym
    import torch
    from sb3_contrib import MaskablePPO

    torch.set_num_threads(1)
    env = gym.make(
        "MetaSchedule-v0", workload="GMM:0", target=TARGET, reward="model", rules="legacy"
    )

    def mean_seconds(model):
        logs = []
        for seed in range(40):
            (observation, info), done = env.reset(seed=seed), False
            while not done:
                action, _ = model.predict(
                    observation, action_masks=info["action_mask"].astype(bool)
                )
                observation, _, done, _, info = env.step(action)
            logs.append(math.log(info["predicted_seconds"]))
        return math.exp(np.mean(logs))

    model = MaskablePPO("MultiInputPolicy", env, 1e-3, 512, 128, 4, gamma=1.0, seed=0)
    before = mean_seconds(model)
    model.learn(8192).save(tmp_path / "policy")
    assert mean_seconds(MaskablePPO.load(tmp_path / "policy")) < 0.6 * before
