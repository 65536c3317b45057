"""The observation "text"."""

import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import metaschedule as ms
from metaschedule.envs import text
from support import programs

ID, FROZEN = "MetaSchedule-v0", {"target": "x86-avx2", "reward": "model", "observation": "text"}
SMALL = "matmul(m=24, n=40, k=36)"


def make(**settings):
    return gym.make(ID, **FROZEN | settings).unwrapped


def test_a_prompt_in_the_middle_of_a_move():
    env = make(workload=SMALL, rules="open")
    env.reset(seed=0)
    for choice in ("split", "j", 8, "unroll"):
        seen, *_ = env.step(list(env.decision.choices).index(choice))
    assert seen.splitlines() == [
        "Workload: matmul(m=24, n=40, k=36)",
        "  input A: float32[24, 36]",
        "  input B: float32[36, 40]",
        "  output C: float32[24, 40], C[i, j] = sum(A[i, k] * B[k, j] for k in range(36))",
        "Target: x86-avx2, a CPU with 8 cores. Each has 16 vector registers of 256 bits, 32 KiB "
        "of L1 and 512 KiB of L2. They share 32,768 KiB of L3.",
        "",
        "Schedule so far:",
        *str(env.partial).splitlines(),
        "",
        "Moves left: 79",
        "Move: unroll(stage=C, loop=?, factor=...)",
        "Question: Which loop?",
        "  0: i (extent 24)",
        "  1: j_0 (extent 5)",
        "  2: j_1 (extent 8)",
        "  3: k (extent 36)",
        "Answer with the number of one choice.",
    ]


@pytest.mark.parametrize("rules", ["default", "legacy", "open"])
@pytest.mark.parametrize("target", ["x86-avx2", "cuda:sm_90"])
def test_it_numbers_the_legal_actions_at_every_step(target, rules):
    workloads = ["C2D:0", programs.argmax(), programs.recurrent()]
    env = make(workload=workloads, target=target, rules=rules, order="cycle")
    check_env(env, skip_render_check=True)
    rng = np.random.default_rng(0)
    for _ in workloads:
        (seen, info), done = env.reset(), False
        while not done:
            legal = np.flatnonzero(info["action_mask"]).tolist()
            assert seen in env.observation_space
            assert list(map(int, re.findall(r"^  (\d+): ", seen, re.M))) == legal
            seen, _, done, _, info = env.step(rng.choice(legal))
        assert re.search("^(The schedule is finished|Rejected: )", seen, re.M)


@pytest.mark.parametrize("target", ["x86-avx2", "cuda:sm_90"])
def test_without_hints_only_the_priors_are_gone(target):
    hinted, plain = envs = [make(workload="C2D:0", target=target, hints=e) for e in (True, False)]
    priors = 0
    for env in envs:
        env.reset(seed=0)
    while plain.decision:
        without, count = re.subn(r", prior \d+%| \(prior \d+%\)", "", hinted.observe())
        assert without == plain.observe() and "prior" not in without
        priors += count
        for env in envs:
            env.step(1)
    assert priors


def test_a_run_of_choices_is_listed():
    def rule(draft):
        yield ms.Decision("size", "tile", range(2000))

    env = make(workload=SMALL, rules=[rule], hints=False)
    assert "  1: one of 63, from 63 to 125\n" in env.reset()[0]
    assert "  1: one of 65, 66\n" in env.step(1)[0]


def test_any_name_stays_in_the_space():
    x = ms.placeholder((8, 8), name="größe\t入力")
    workload = ms.Workload([x], [ms.compute((8, 8), lambda i, j: x[i, j] + 1, "μ")], "层 😀")
    env = make(workload=workload, rules="open")
    seen, _ = env.reset()
    assert seen in env.observation_space
    assert r"gr\xf6\xdfe\t\u5165\u529b" in seen and r"\u03bc[i, j]" in seen


def test_a_long_definition_is_refused_and_a_long_nest_says_what_it_leaves_out(monkeypatch):
    x = first = ms.placeholder(8, name="X")
    for n in range(12):
        x = ms.compute(8, lambda i, x=x: x[i] + 1, f"{n}{'n' * 990}")
    with pytest.raises(ms.InputError, match="the text observation allows it 32,768"):
        make(workload=ms.Workload([first], [x]))
    env = make(workload="C2D:2")
    monkeypatch.setattr(text, "MAX_LENGTH", 1500)
    seen, _ = env.reset(seed=0)
    assert len(seen) <= 1500 and "more characters are left out" in seen
    assert seen.endswith("Answer with the number of one choice.")
