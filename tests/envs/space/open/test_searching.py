import math
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cost_model.features.rows import extract
from metaschedule.cost_model.measuring.measure import measurer
from metaschedule.cost_model.measuring.patience import options_for
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.rule import moves_in
from support import assert_right

PRODUCT = "matmul(m=48, n=64, k=40)"


def test_a_mutant_replays_and_keeps_most_of_its_parent():
    space, rng = ms.Space("dense(m=48, n=64, k=40)", rules="open"), np.random.default_rng(0)
    start = ms.Space(space.workload).sample(rng)
    parent = space.replay(_decisions(space, start))
    moves, lengths, kept = moves_in(parent.decisions), set(), []
    for _ in range(60):
        child = space.mutate(parent, rng)
        assert child.rejection is None and not child.decides_as(parent)
        assert space.replay(child.decisions).schedule.trace == child.schedule.trace
        own = moves_in(child.decisions)
        lengths.add(int(np.sign(len(own) - len(moves))))
        kept.append(len(set(own) & set(moves)) / len(set(moves)))
    assert lengths == {-1, 0, 1} and np.median(kept) > 0.8
    assert pickle.loads(pickle.dumps(child)).impatient


@pytest.mark.parametrize(
    ("workload", "target"),
    [
        ("matmul(m=2100, n=64, k=40)", "x86-avx2"),
        ("softmax(m=24, n=100)", "arm-neon"),
        (PRODUCT, "cuda:sm_80"),
    ],
)
def test_replaying_whole_moves_gives_what_answering_each_question_does(workload, target):
    space, rng = ms.Space(workload, target, "open"), np.random.default_rng(0)
    for parent in space.samples(rng, 12):
        for _ in range(5):
            changes = space.rules.mutators[0][0](parent, rng)
            played = space.replay(parent.decisions | changes)  # the parent's other answers stay
            answered = space.build(lambda each: changes[each.name])  # noqa: B023
            assert "asked" not in vars(played)
            assert list(played.decisions.items()) == list(answered.decisions.items())
            assert played.schedule.trace == answered.schedule.trace
            assert (played.rejection, played.asked) == (answered.rejection, answered.asked)
            parent = played


@pytest.mark.parametrize("wrong", ["no such thing", 10**9, None, [1]])
def test_replay_names_an_open_answer_that_is_illegal(wrong):
    space = ms.Space(PRODUCT, rules="open")
    game = Game(space.workload, space.target)
    assert game.play(("split", "C", "i", 4))
    for name in ("0.primitive", "0.loop", "0.factor", "1.primitive"):
        with pytest.raises(ms.InputError, match=f"{name} must be one of"):
            space.replay(game.decisions | {name: wrong})


def _decisions(space, candidate):
    actions = iter(space.imitate(candidate))
    return space.build(lambda each: each.choices[next(actions)]).decisions


def test_tune_stores_and_resumes(tmp_path):
    settings = {"rules": "open", "database": tmp_path / "open.db"}
    first = ms.tune(PRODUCT, trials=8, **settings)
    second = ms.tune(PRODUCT, trials=12, **settings)
    assert [e.trace for e in second.history[:8]] == [e.trace for e in first.history]
    assert {(e.rules, e.status) for e in second.history} == {("open", "ok")}
    assert len({frozenset(e.decisions.items()) for e in second.history}) == 12
    assert_right(second.schedule)


def test_the_vector_environment_steps_as_single_ones_do():
    settings = {"workload": PRODUCT, "rules": "open", "reward": "model"}
    envs, env = (
        gym.make_vec("MetaSchedule-v0", 3, **settings),
        gym.make("MetaSchedule-v0", **settings),
    )
    rng, (_, info), done, episodes = np.random.default_rng(0), envs.reset(seed=0), False, 0
    env.reset()
    for _ in range(150):
        actions = (rng.random(3) * info["action_mask"].sum(axis=1)).astype(int)
        observed, rewards, _, _, info = envs.step(actions)
        alone, reward, done = (env.reset()[0], 0, False) if done else env.step(actions[1])[:3]
        assert reward == rewards[1] and all((alone[e] == observed[e][1]).all() for e in alone)
        episodes += done
    assert episodes >= 3


def test_the_flat_observation_tells_primitives_and_loops_apart():
    env = gym.make("MetaSchedule-v0", workload=PRODUCT, rules="open", reward="model")
    observed, info = env.reset()
    for answer in ("split", "i"):
        rows = observed["choices"].reshape(32, -1)[info["action_mask"] == 1]
        assert len(set(rows[:, 1])) == 1  # no prior
        assert len(set(rows[:, 3])) == len(rows) > 2
        observed, _, _, _, info = env.step(env.unwrapped.decision.choices.index(answer))


def recomputing(stages, size, constant=False):
    """Chained products, each of which is computed whole in every iteration of the next."""
    inputs = y, w = [ms.placeholder((size, size), name=e, constant=constant) for e in "XW"]

    def product(y, k, i, j):
        return ms.sum(y[(i + k) % size, (j * k) % size] * w[k, j], k)

    for n in range(stages):
        y = ms.compute((size, size), partial(product, y, ms.reduce_axis(size, "k")), f"S{n}")
    if constant:  # so that the products run ahead of time
        inputs.append(z := ms.placeholder(size, name="Z"))
        y = ms.compute(size, partial(lambda y, i: y[i, i] + z[i], y), "sum")
    game = Game(ms.Workload(inputs, [y]), ms.target("cpu"))
    for n in reversed(range(stages - 1)):
        assert game.play(("compute_at", f"S{n}", f"S{n + 1}", "k"))
    return ms.Space(game.schedule.workload, rules="open").replay(game.decisions)


@pytest.mark.parametrize("constant", [False, True])
def test_a_very_slow_kernel_is_a_timeout_that_spares_the_worker(constant):
    candidate = recomputing(8, 16, constant)
    assert ms.measure([ms.Schedule(candidate.schedule.workload)])[0].ok
    worker = measurer()._worker
    (result,) = ms.measure([candidate])
    assert (result.status, result.detail) == ("timeout", "check: a run takes over 0.25 s")
    assert measurer()._worker is worker


def test_the_work_that_the_plain_nest_does_ahead_of_time_is_waited_for():
    u, v = (ms.placeholder((1024, 1024), name=name, constant=True) for name in "UV")
    x, k = ms.placeholder((16, 1024), name="X"), ms.reduce_axis(1024, "k")
    w = ms.compute((1024, 1024), lambda i, j: ms.sum(u[i, k] * v[k, j], k), "W")
    y = ms.compute((16, 1024), lambda i, j: ms.sum(x[i, k] * w[k, j], k), "Y")
    plain = ms.Space(ms.Workload([x, u, v], [y]), rules="open").replay({"0.primitive": "stop"})
    packing = extract(ms.Schedule("matmul(m=1024, n=1024, k=1024)"), plain.target).seconds
    assert options_for(plain, 1e-3)["patience"] == pytest.approx(3 * packing, rel=0.1)


def test_a_kernel_with_too_many_iterations_to_count_is_predicted_never_to_end():
    candidate = recomputing(12, 64)
    assert candidate.rejection is None
    assert ms.CostModel.pretrained().predict([candidate])[0] == math.inf


@pytest.mark.parametrize("rules", ["open", " Open "])
def test_the_name_of_the_rules(rules):
    assert ms.Space(PRODUCT, rules=rules).rules is ms.rules.OPEN
    assert ms.Space(PRODUCT, "cuda:sm_80", rules).rules is ms.rules.OPEN_CUDA
