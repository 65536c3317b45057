"""`make_table`, and the commands `tabulate` and `tables`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import metaschedule as ms
from metaschedule.cli.app import app
from metaschedule.cost_model.measuring.measure import Measurer
from metaschedule.envs.tables.names import as_tables
from metaschedule.tabulating import making
from metaschedule.tabulating.reducing import ReducedSpace, near_misses, reduction
from metaschedule.tabulating.walking import walk
from support import tables
from support.tables import ONE_CORE, make


@pytest.fixture
def few_leaders(monkeypatch):
    monkeypatch.setattr(making, "LEADERS", ((2, 3),))


def stop_at(wanted, after=0):
    def on_progress(done, total, step):
        if step == wanted and done >= after:
            raise KeyboardInterrupt

    return on_progress


def test_every_schedule_is_there_with_its_timings(tiny_table):
    table = ms.Table.load(tiny_table)
    assert (table.name, table.size, table.kernels, len(table.seconds)) == ("tiny", 10, 5, 11)
    assert table.machine == ms.target("cpu").key and table.workload == ms.workload(tables.WORKLOAD)
    assert table.failure(0).detail == "too small" and table.seconds[0] == np.inf
    for leaf in range(1, 11):
        own = table.timings[table.first_timing[leaf] :][: table.passes[leaf]]
        assert len(own) >= 45 and table.seconds[leaf] == pytest.approx(np.median(own), rel=1e-3)
    assert 5e-8 < table.optimum < 1e-3 and table.optimum <= table.searched_seconds
    assert [each.name for each in tiny_table.parent.iterdir()] == [tiny_table.name]


def test_a_lucky_timing_makes_no_optimum(tmp_path, monkeypatch, few_leaders):
    order, counts = {}, {}

    def made_up(self, fingerprints):
        for each in fingerprints:
            number, counts[each] = order.setdefault(each, len(order)), counts.get(each, 0) + 1
            yield 1e-7 if number >= 3 and counts[each] <= 2 else 2.0 ** (number - 16)

    monkeypatch.setattr(making.Maker, "_time", lambda *given: [*made_up(*given)])
    table = make(tmp_path / "lucky.json")
    assert table.optimum == 2.0**-16 and table.timings.min() == table.optimum


def test_it_resumes_and_repeats_no_work(tmp_path, monkeypatch, few_leaders):
    built, timed, path = [], [], tmp_path / "resumed.json"
    shelve, time = Measurer.shelve, making.Maker._time
    monkeypatch.setattr(Measurer, "shelve", lambda *given: built.append(1) or shelve(*given))
    monkeypatch.setattr(making.Maker, "_time", lambda m, e: timed.append(len(e)) or time(m, e))
    monkeypatch.setattr(making, "BUILT_TOGETHER", 4)
    monkeypatch.setattr(making, "SAVED_TOGETHER", 6)
    with pytest.raises(KeyboardInterrupt):
        make(path, on_progress=stop_at("compiling", 4))
    assert (len(built), timed, path.exists()) == (4, [], False)
    monkeypatch.setattr(making, "tune", None)

    for change, named in [
        ({"size": 7}, "size"),
        ({"workload": "matmul(m=16, n=16, k=4)"}, "workload"),
        ({"rules": "legacy"}, "rule set"),
    ]:
        with pytest.raises(ms.InputError, match=f"begun with another {named}"):
            make(path, **change)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(making, "machine_for", lambda _: replace(ONE_CORE, cpu="other"))
        with pytest.raises(ms.InputError, match=r"another machine.* cannot mix"):
            make(path)
    with monkeypatch.context() as upgraded:
        upgraded.setattr(ms.Kernel, "fingerprint", "other code")
        with pytest.raises(ms.InputError, match="the compiler have changed"):
            make(path)

    with pytest.raises(KeyboardInterrupt):
        make(path, on_progress=stop_at("timing", 6))
    assert (len(built), timed) == (10, [6])
    with monkeypatch.context() as busy:
        disturbed = [ms.Measurement("ok", 1.0, "", True)]
        busy.setattr(Measurer, "time_shelved", lambda *_: disturbed)
        with pytest.raises(ms.MeasurementError, match="keeps disturbing"):
            make(path)
    table = make(path)
    assert (len(built), timed[:3], table.size) == (10, [6, 4, 4], 10) and table.timings.max() < 1


def test_a_wrong_kernel_gets_no_time(tmp_path, monkeypatch, few_leaders):
    shelve = Measurer.shelve

    def faulty(self, workload, trace, *rest):
        found = shelve(self, workload, trace, *rest)
        return found if trace == good[0] else type(found)("wrong_result", "C[0, 0] is wrong")

    good, search = [], making.tune

    def tune(*given, **named):
        good.append((result := search(*given, **named)).schedule.trace.to_json())
        return result

    monkeypatch.setattr(making, "tune", tune)
    monkeypatch.setattr(Measurer, "shelve", faulty)
    env = tables.env_of(table := make(tmp_path / "faulty.json"))
    endings = [results[-1] for _, results in tables.episodes(env)]
    wrong = [
        (reward, info) for _, reward, _, _, info in endings if info["status"] == "wrong_result"
    ]
    assert table.size == 2 and len(wrong) == 8
    assert all(reward == 0 and info["regret"] == np.inf for reward, info in wrong)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 1}, "size must be at least 2"),
        ({"size": 10**7}, "size must be at most"),
        ({"passes": 0}, "passes must be positive"),
        ({"rules": "open"}, "open space"),
        ({"target": "cuda:sm_90"}, "made for CPUs"),
        ({"rules": []}, "ask nothing"),
    ],
)
def test_bad_arguments_are_named(settings, message, tmp_path):
    with pytest.raises(ms.InputError, match=message):
        make(tmp_path / "bad.json", **settings)
    assert not list(tmp_path.iterdir())


def test_nothing_of_the_users_is_overwritten(tiny_table, tmp_path):
    with pytest.raises(ms.InputError, match="exists already"):
        make(tiny_table)
    (notes := tmp_path / "notes.json").write_text("mine")
    with pytest.raises(ms.InputError, match="is no table"):
        make(notes)
    (tmp_path / "t.json.work").mkdir()
    notes = notes.rename(tmp_path / "t.json.work" / "settings.json")
    with pytest.raises(ms.InputError, match=r"in the way|another kind"):
        make(tmp_path / "t.json")
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_a_reduced_space_is_a_part_of_the_full_one_with_its_best(rules):
    full, rng = ms.Space("matmul(m=48, n=64, k=32)", "x86-avx2", rules), np.random.default_rng(0)
    best = full.sample(rng)
    kept, full_size = reduction(full, best, ms.CostModel.pretrained(full.target), 100)
    walked = walk(space := ReducedSpace(full, kept), best.decisions, lambda done: None)
    assert 50 <= len(walked.traces) <= 200 and full_size > 10_000
    assert walked.traces[walked.searched] == best.schedule.trace.to_json()
    for each in space.samples(rng, 10):
        assert full.replay(each.decisions).schedule.trace.to_json() in walked.traces


def test_a_hard_reduction_keeps_the_costliest_choices():
    full = ms.Space("matmul(m=48, n=64, k=32)", "x86-avx2", "legacy")
    best = full.build(lambda decision: 8 if 8 in decision.choices else decision.choices[0])
    costs = {("C.tile.j.3", 1): 3.0, ("C.tile.j.3", 64): 2.0, ("unroll", 512): 1.5}
    kept, _ = reduction(full, best, ms.CostModel(full.target), 6, costs)
    assert {k: v for k, v in kept.items() if len(v) > 1} == {
        "C.tile.j.3": [8, 1, 64],
        "unroll": [0, 512],
    }


def test_dropping_near_misses_makes_a_table_harder_and_keeps_its_optimum():
    (table,) = as_tables("conv2d-legacy")
    assert near_misses(table, {}) == set()
    easier = ms.Table(table._stored)
    easier.seconds = table.optimum * (table.seconds / table.optimum) ** 0.55
    assert not easier.hard
    dropped = near_misses(easier, {})
    chances = easier.chances(False, dropped)
    assert max(easier.uniform_speeds(dropped)) <= 0.5 and chances.sum() == pytest.approx(1)
    assert chances[easier.seconds.argmin()] > 0


def test_the_commands_make_and_list_a_table(tmp_path, few_leaders):
    path, run = tmp_path / "mine.json", CliRunner().invoke
    options = [
        "--size",
        "6",
        "--trials",
        "2",
        "--passes",
        "1",
        "--cores",
        "1",
        "--output",
        str(path),
    ]
    made = run(app, ["tabulate", "matmul(m=8, n=16, k=8)", *options])
    assert made.exit_code == 0 and made.output.splitlines()[1].startswith("mine")
    assert json.loads(path.read_text())["format"] == 1
    assert run(app, ["tables", str(path)]).output == made.output
    env = tables.env_of(path)
    tables.random_episode(env, np.random.default_rng(0))
    a, b = np.arange(64, dtype="float32").reshape(8, 8), np.ones((8, 16), "float32")
    assert np.array_equal(ms.build(env.candidate.schedule)(a, b), a @ b)
