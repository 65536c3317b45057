"""The episodes of `ScheduleTools`: their shape for TRL, their budget and their reward."""

import inspect
import typing

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import Measurer
from metaschedule.cost_model.measuring.patience import options_for
from support import faults

MATMUL = "matmul(m=64, n=48, k=32)"
FAST = "C.split(j, 16); C.reorder(j_0, k, j_1); C.vectorize(j_1)"
TOOLS = ("apply", "measure", "undo")


class CountingModel:
    queries = 0

    def predict(self, candidates):
        self.queries += len(candidates)
        return np.full(len(candidates), 1e-5)


@pytest.fixture
def timings(monkeypatch):
    """Makes each timing luckier than the last, and gives the list of them."""
    taken = []

    def measure(self, candidate):
        taken.append(ms.Measurement("ok", 1e-4 / (len(taken) + 1)))
        return taken[-1]

    monkeypatch.setattr(Measurer, "measure", measure)
    return taken


def test_the_public_methods_are_reset_and_three_documented_tools():
    tools = ms.ScheduleTools(MATMUL, reward="model")
    public = [name for name, _ in inspect.getmembers(tools, callable) if name[0] != "_"]
    assert public == sorted([*TOOLS, "reset"])
    for name in TOOLS:
        hints = typing.get_type_hints(tool := getattr(tools, name))
        assert hints == dict.fromkeys([*inspect.signature(tool).parameters, "return"], str)
        assert all(f"    {each}: " in tool.__doc__ for each in hints if each != "return")


def test_transformers_reads_the_tools_schemas():
    utils, tools = pytest.importorskip("transformers.utils"), ms.ScheduleTools(reward="model")
    schemas = [utils.get_json_schema(getattr(tools, name))["function"] for name in TOOLS]
    assert [list(each["parameters"]["properties"]) for each in schemas] == [["calls"], [], []]


def test_a_datasets_row_picks_the_workload_of_one_episode_and_nothing_else():
    tools = ms.ScheduleTools(MATMUL, "x86-avx2", "model", measurements=2)
    first = tools.reset()
    assert MATMUL in first and str(ms.Schedule(MATMUL)) in first and "bind" not in first
    tools.apply(FAST), tools.measure()
    with pytest.raises(ms.InputError, match="nonsense"):
        tools.reset(workload="nonsense(3)")
    assert tools.reward > 0 and tools.schedule.trace.steps and tools.measurements_left == 1
    text = tools.reset(prompt=[], workload="softmax(8x8)", measurements=99, reward="measure")
    assert "softmax" in text and "2 measurements left" in text and "predicted time" in text
    assert tools.reward == 0 and tools.best is None and tools.undo().startswith("Refused")
    assert tools.reset(workload=None) == first


@pytest.mark.parametrize(
    "arguments",
    [{"reward": "best"}, {"measurements": 0}, {"measurements": 2.5}, {"workload": 3},
     {"target": "abacus"}, {"cost_model": 3},
     {"workload": "matmul(m=1e6, n=1e6, k=1)", "reward": "measure"}],
)  # fmt: skip
def test_a_bad_argument(arguments):
    with pytest.raises(ms.Error):
        ms.ScheduleTools(**{"workload": MATMUL, "reward": "model"} | arguments)


@pytest.mark.parametrize(
    ("target", "calls", "works"),
    [
        ("x86-avx2", FAST, True),
        ("cuda:sm_90", "C.bind(i, blockIdx.x); C.bind(j, threadIdx.x)", True),
        ("cuda:sm_90", "C.fuse(i, j); C.bind(i.j, threadIdx.x)", False),
    ],
)
def test_the_reward_is_the_environments(target, calls, works):
    tools = ms.ScheduleTools(MATMUL, target, "model")
    assert tools.apply(calls).startswith("Applied")
    reply = tools.measure()
    env = gym.make("MetaSchedule-v0", workload=MATMUL, target=target, reward="model", rules="open")
    env.reset()
    rewards = [env.step(a)[1] for a in ms.Space(MATMUL, target, "open").imitate(tools.schedule)]
    assert tools.reward == pytest.approx(rewards[-1]) and (tools.reward > 0) == works
    assert reply.startswith("Predicted time" if works else "The schedule failed")
    assert works or "3072 threads" in reply


def test_the_reward_is_the_best_that_measure_has_given():
    tools = ms.ScheduleTools(MATMUL, "x86-avx2", "model")
    tools.measure()
    plain = tools.reward
    tools.apply(FAST)
    assert tools.reward == plain
    tools.measure()
    fast, schedule = tools.reward, tools.schedule
    tools.undo(), tools.measure()
    assert tools.reward == fast > plain and tools.best.schedule.trace == schedule.trace


@pytest.mark.parametrize("mode", ["model", "measure", "hybrid"])
def test_only_measure_scores_and_every_call_of_it_is_counted(mode, timings):
    tools = ms.ScheduleTools(MATMUL, reward=mode, measurements=3, cost_model=CountingModel())
    model = tools._scorer.model
    tools.reset(), tools.apply(FAST), tools.apply("measure()"), tools.undo()
    assert (tools.reward, tools.best, model.queries, timings) == (0, None, 0, [])
    tools.measure(), tools.measure(), tools.apply(FAST), tools.measure()
    reward = tools.reward
    for dodge in (tools.undo, lambda: tools.apply("reset()"), lambda: tools.apply("C.unroll(k)")):
        dodge()
        assert tools.measure().startswith("Refused: no measurements are left")
    assert tools.reward == reward and tools.measurements_left == 0
    assert (model.queries, len(timings)) == (2, 0 if mode == "model" else 2)


def test_the_same_code_is_timed_once_however_it_is_reached(timings):
    tools = ms.ScheduleTools(MATMUL)
    assert tools.measure().startswith("Measured time: 100 µs.")
    for calls in ("C.add_unit_loop()", "C.split(k, 1)", "C.reorder(j, i); C.reorder(i, j)"):
        assert tools.apply(calls).startswith("Applied")
        assert "its result stands.\nMeasured time: 100 µs." in tools.measure()
    assert len(timings) == 1 and tools.measurements_left == 4


def test_the_hybrid_reward_calls_a_prediction_a_prediction(timings):
    tools = ms.ScheduleTools(MATMUL, reward="hybrid", measurements=10, cost_model=CountingModel())
    replies = []
    for factor in range(2, 12):
        tools.apply(f"C.split(i, {factor})"), replies.append(tools.measure()), tools.undo()
    assert [each.split()[0] for each in replies] == ["Measured"] * 8 + ["Predicted"] * 2


def test_a_kernel_that_fails_earns_nothing_and_uses_a_measurement(faulty_worker):
    x = ms.placeholder((60,), name="X")  # the worker spoils a kernel by how `unit` is split
    tools = ms.ScheduleTools(ms.Workload([x], [ms.compute((60,), lambda unit: x[unit] + 1, "Y")]))
    for fault, status in ((faults.IS_WRONG, "wrong_result"), (faults.DOES_NOT_COMPILE, "compile")):
        tools.apply(f"Y.split(unit, {fault})")
        assert tools.measure().startswith(f"The schedule failed ({status}") and tools.reward == 0
        tools.undo()
    assert tools.measure().startswith("Measured time") and tools.measurements_left == 5
    assert tools.reward == tools.best.reward > 0 and tools.best.measured


def test_a_very_slow_kernel_is_given_up_as_early_as_in_the_environment():
    tools = ms.ScheduleTools(MATMUL, reward="model")
    tools.measure()
    played = ms.Space(MATMUL, rules="open").replay({"0.primitive": "stop"})
    options = options_for(tools.best.candidate, None)
    assert options == options_for(played, None) and options["impatient"]


def test_a_demonstration_replays_to_the_same_conversation():
    winner = ms.Space("dense(m=48, n=64, k=32)", "x86-avx2").sample(np.random.default_rng(0))
    tools, fresh = (ms.ScheduleTools(MATMUL, "x86-avx2", "model") for _ in range(2))
    task, *turns = ms.demonstration(tools, winner, calls_per_turn=4)
    assert task == {"role": "user", "content": fresh.reset(winner.workload)}
    typed = []
    for call, result in zip(turns[::2], turns[1::2], strict=True):
        function = call["tool_calls"][0]["function"]
        assert getattr(fresh, function["name"])(**function["arguments"]) == result["content"]
        typed += function["arguments"].values()
    assert len(typed) > 1 and "\n".join(typed) == winner.schedule.trace.as_python()
    assert fresh.reward == tools.reward > 0


def test_a_schedule_outside_the_open_space_has_no_demonstration():
    tools, schedule = ms.ScheduleTools(reward="model"), ms.Schedule(MATMUL)
    schedule["C"].prefetch("A", "i", 2)
    with pytest.raises(ms.InputError, match="the open space has no prefetch"):
        ms.demonstration(tools, schedule)
    with pytest.raises(ms.InputError, match="got ScheduleTools and str"):
        ms.demonstration(tools, MATMUL)
