"""When a saved run still counts, and what a run is charged for."""

import copy
import functools
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import PPO, Evolution, Policy
from metaschedule.comparing import entrants
from metaschedule.comparing.fingerprint import fingerprint

SMALL = "matmul(m=24, n=40, k=56)"
FILES = {
    "base.py": "class Base:\n    def width(self):\n        return 101\n",
    "helper.py": "SCALE = 102\ndef scale(x):\n    return x * SCALE\n",
    "late/__init__.py": "",
    "late/part.py": "def bonus():\n    return 103\n",
    "weights.txt": "104",
    "mine.py": """
import dataclasses, enum, functools, logging, random, threading, time
from random import choice
import numpy as np
import base, helper
from metaschedule.agents import Evolution

class Mood(enum.Enum):
    CALM = 105

@functools.lru_cache
def cached(n):
    return n + 106

@dataclasses.dataclass(frozen=True)
class Settings:
    words: frozenset = frozenset({"a", "b", "c", "107", Mood.CALM})

class Mine(base.Base, Evolution):
    def __init__(self):
        super().__init__()
        vars(self).update(
            began=time.time(), lock=threading.Lock(), own=random.Random(), settings=Settings(),
            weights=np.loadtxt("weights.txt"), log=logging.getLogger("mine"),
        )

    def explore(self, search, this, default=108):
        from late import part
        return helper.scale(cached(part.bonus())), choice(list({"x", "y", "z"})), UNSEEDED

UNSEEDED = np.random.default_rng()
""",
}
DIGEST = """
import json, pathlib, sys
import metaschedule as ms
from metaschedule.comparing.saved_runs import entrant_digest

def digest(text):
    for name in ("base", "helper", "late", "late.part", "mine"):
        sys.modules.pop(name, None)
    entrant, target = ms.Entrant.parse(text), ms.target("cpu")
    parts = ms.CostModel.pretrained(), ms.Space("matmul(m=2, n=2, k=2)").rules, target
    with entrant_digest(pathlib.Path(), entrant.agent, entrant.maker(), *parts) as found:
        return found

found = {text: digest(text) for text in ("mine.py:Mine", "mine:Mine", "ppo", "evolution", "mcts")}
for number in sys.argv[1:]:
    file = next(p for p in pathlib.Path().rglob("*.*") if number in p.read_text())
    text = file.read_text()
    file.write_text(text.replace(number, "999"))
    found[number] = digest("mine.py:Mine")
    file.write_text(text)
print(json.dumps(found))
"""


def test_a_digest_repeats_in_a_new_process_and_changes_with_any_edit(tmp_path):
    (tmp_path / "late").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def digests(hash_seed, *edits):
        command = [sys.executable, "-B", "-c", DIGEST, *map(str, edits)]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))

    edited = digests("1", *range(101, 109))
    assert digests("2").items() <= edited.items()
    del edited["mine:Mine"]
    assert len(set(edited.values())) == 12


CELL = """
import functools
LIMIT = {limit}
def pick(search):
    return [next(search.fresh_samples()) for _ in range(LIMIT)]
class Base:
    share = {share}
    @property
    def size(self):
        return {size}
    @staticmethod
    @functools.cache
    def extra():
        return (lambda: {extra})()
class Mine(Base):
    def propose(self, search):
        return pick(search), search.history
history = {unused}
"""


def test_a_class_from_a_notebook_counts_by_the_code_and_globals_that_it_uses():
    def digest(lines_above=0, **changes):
        cell = {"__name__": "__main__"}
        values = {"limit": 1, "share": 0.5, "size": 2, "extra": 3, "unused": 0} | changes
        exec("\n" * lines_above + CELL.format(**values), cell)
        return fingerprint(cell["Mine"])

    assert digest() == digest(lines_above=5) == digest(unused=1)
    assert len({digest(), *(digest(**{k: 7}) for k in ("limit", "share", "size", "extra"))}) == 5


class Holder:
    def __init__(self, held):
        self.held, self.me = held, self


def network(n):
    torch = pytest.importorskip("torch")
    torch.manual_seed(n)
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()).to(torch.bfloat16)


def chain(n):
    return functools.reduce(lambda rest, _: [rest], range(5000), n)


def policy(n):
    layers = Policy.pretrained().layers
    return PPO(policy=Policy(layers | {"score": layers["score"] * n}))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Evolution(population=n),
        lambda n: functools.partial(Evolution, elite=n),
        lambda n: lambda: Evolution(elite=n),
        lambda n: type("Made", (Evolution,), {"extra": n}),
        lambda n: Holder(np.arange(5000) == 2500 + n),  # its repr hides the middle
        lambda n: Holder({Holder(n), Holder("other"), (n, None)}),
        lambda n: Holder(np.random.default_rng(n)).__init__,
        lambda n: Holder([threading.Lock(), iter(e for e in ()), n]),
        lambda n: ms.rules.RuleSet([lambda draft: n]),
        lambda n: Holder(ms.workload(f"matmul(m={n}, n=2, k=2)")),
        network,
        chain,
        policy,
    ],
)
def test_settings_and_weights_count_wherever_they_are_held(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_a_comparison_runs_again_after_a_change_to_an_agent_a_model_or_rules(tmp_path):
    class Mine:
        runs = 0

        def propose(self, search):
            self.runs += 1
            return search.fresh_samples()

    class Model:
        def __init__(self, seconds):
            self.seconds = seconds

        def predict(self, candidates):
            return [self.seconds] * len(candidates)

    agent = Mine()

    def runs_after(seconds, setting):
        rules = [lambda draft: setting and None]
        ms.compare([agent], SMALL, 1, 0, 1, tmp_path, rules=rules, cost_model=Model(seconds))
        return agent.runs

    calls = [(1, 1), (1, 1), (2, 1), (2, 2), (2, 2)]
    assert [runs_after(*each) for each in calls] == [
        1,
        1,
        2,
        3,
        3,
    ]
    agent.temperature = 2
    assert runs_after(2, 2) == 4


class Ensemble:
    def predict(self, candidates):
        return ms.CostModel.pretrained().predict(candidates) + ms.CostModel().predict(candidates)


def play(episodes, **settings):
    env = gym.make("MetaSchedule-v0", workload=SMALL, **{"reward": "model"} | settings)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not env.step(0)[2]:
            pass


def in_threads(search, five):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda each: ms.CostModel().predict([each]), five))


def in_a_child(method, *arguments, **settings):
    child = multiprocessing.get_context(method).Process(
        target=play, args=arguments, kwargs=settings
    )
    child.start()
    child.join()


def run(ask, trials=1, queries=5, proposed=1):
    class Asks:
        def propose(self, search):
            five = list(itertools.islice(search.fresh_samples(), 5))
            ask(search, five)
            return five[:proposed]

    return entrants.run("asks", Asks, ms.Space(SMALL), Ensemble(), trials, queries, 0)


@pytest.mark.parametrize(
    "ask",
    [
        lambda search, five: search.predict(five),
        lambda search, five: copy.deepcopy(search).predict(five),
        lambda search, five: ms.CostModel.pretrained().predict(iter(five)),
        lambda search, five: ms.CostModel.pretrained().predict_with_uncertainty(five),
        lambda search, five: play(5),
        lambda search, five: play(5, cost_model=Ensemble()),
        lambda search, five: in_a_child("fork", 5),
        in_threads,
    ],
)
def test_each_query_counts_once_by_any_route(ask):
    within = run(ask)
    assert (within.status, within.queries) == ("ok", 5)
    assert run(ask, queries=4).status == "overspent"
    play(1)  # the spent budget no longer applies


@pytest.mark.parametrize("where", [play, functools.partial(in_a_child, "fork")])
def test_the_measurements_of_an_agents_own_environment_are_trials(where):
    def ask(search, five):
        where(2, reward="measure")

    within = run(ask, trials=3)
    assert (within.status, within.queries) == ("ok", 2)
    assert [each is None for each in within.trials] == [True, True, False]
    assert run(ask, trials=3, proposed=2).detail == "it timed 4 kernels, and had 3 trials"
