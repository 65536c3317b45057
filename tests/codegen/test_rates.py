"""The loops that measure a processor, and what becomes of their results."""

import json
from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.cpu import machine, rates
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.target import Rates

MADE_UP = Rates(3e9, 2.0, 40.0, 20.0, 8.0, 1000.0)


@pytest.fixture
def one_second(monkeypatch):
    """Every loop runs once, and is said to take a second. Returns the list of their sources."""
    sources, compile_ir = [], machine.compile_ir
    monkeypatch.setattr(rates.timeit, "repeat", lambda loop, **_: [loop() or 1.0])
    monkeypatch.setattr(
        machine, "compile_ir", lambda *a, **k: sources.append(a[0]) or compile_ir(*a, **k)
    )
    return sources


@pytest.mark.parametrize("name", ["cpu", "cpu-128"])
def test_the_peak_counts_the_multiply_adds_that_the_loop_runs(name, request):
    target, sources = ms.target(name), request.getfixturevalue("one_second")
    flops = rates.core_flops.__wrapped__(target)
    lines = machine.compile_ir(sources[0], target, assembly=True).splitlines()
    count = sum(line.lstrip().startswith(("vfmadd", "fmla")) for line in lines)
    assert flops == 2 * target.lanes("float32") * count * rates.STEPS


def test_each_bandwidth_is_read_from_an_array_that_fits_only_its_level(one_second):
    target = replace(host(), caches=(2**15, 2**19, 2**23))
    l2, l3, memory = rates._read_rates(target)  # the bytes of one second
    assert 2**15 < l2 < 2**19 < l3 < 2**23 < memory


def test_a_machine_is_measured_once_for_all_its_processes(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setenv("METASCHEDULE_CACHE", str(tmp_path))
    monkeypatch.setattr(rates, "measured_rates", lambda target: calls.append(1) or MADE_UP)
    afresh = rates._with_rates.__wrapped__
    assert [afresh(host()).rates, afresh(host()).rates, len(calls)] == [MADE_UP, MADE_UP, 1]
    (path,) = tmp_path.glob("*.rates")
    path.write_bytes(path.read_bytes().replace(b"40.0", b"99.0"))
    assert [afresh(host()).rates, len(calls)] == [MADE_UP, 2]


def test_only_this_machine_has_rates_and_they_are_no_part_of_its_key():
    here = ms.target("cpu")
    assert all(each > 0 for each in here.rates) and ms.target("x86-avx2").rates is None
    assert replace(here, rates=None).key == replace(here, rates=MADE_UP).key == here.key
    assert rates.with_rates_if_here(replace(here, rates=None)) == here
    assert rates.with_rates_if_here(replace(here, rates=None, cores=999)).rates is None


def test_rates_change_the_predictions_and_not_the_questions():
    fast = replace(ms.target("x86-avx2"), rates=MADE_UP)
    slow_clock, slow_memory = (
        replace(fast, rates=MADE_UP._replace(**change))
        for change in ({"hertz": 1e9}, {"memory_bytes": 1.0})
    )

    def drawn(workload, target):
        found = ms.Space(workload, target).samples(np.random.default_rng(0), 8)
        return [each.decisions for each in found], ms.CostModel(target).predict(found)

    decisions, seconds = drawn("GMM:0", fast)
    assert drawn("GMM:0", slow_clock)[0] == decisions
    np.testing.assert_allclose(drawn("GMM:0", slow_clock)[1], 3 * seconds)
    np.testing.assert_allclose(drawn("GMM:0", slow_memory)[1], seconds, rtol=0.01)
    huge = "elementwise(shape=64000000)"
    assert (drawn(huge, slow_memory)[1] > 3 * drawn(huge, fast)[1]).all()


def test_records_keep_their_machines_rates(tmp_path):
    target = replace(ms.target("x86-avx2"), rates=MADE_UP)
    candidate = ms.Space("GMM:0", target).sample(np.random.default_rng(0))
    record = ms.Record.of(candidate, ms.Measurement("ok", 1e-4))
    ms.save_records(archive := tmp_path / "a.json", [record])
    ms.Database(tmp_path / "a.db").add(record)
    for name in ("a.json", "a.db"):
        assert ms.load_records(tmp_path / name)[0].target.rates == MADE_UP
    data = json.loads(archive.read_text())
    archive.write_text(json.dumps(data | {"targets": [data["targets"][0].replace("40.0", "0")]}))
    with pytest.raises(ms.InputError, match="l2_bytes"):
        ms.load_records(archive)


def test_one_core_has_no_launch_to_measure():
    assert rates._launch_seconds(replace(host(), cores=1)) is None


def test_a_model_learns_the_same_from_this_machines_records_with_and_without_rates():
    samples = ms.Space("matmul(m=24, n=40, k=56)").samples(np.random.default_rng(0), 12)
    records = [ms.Record.of(each, ms.Measurement("ok", 1e-5)) for each in samples]
    new, old = ms.CostModel(), ms.CostModel()
    new.update(records)
    old.update([replace(each, target=replace(each.target, rates=None)) for each in records])
    assert new.refits and list(new.predict(samples)) == list(old.predict(samples))
