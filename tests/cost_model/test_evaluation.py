"""`evaluate_model`, and the shipped held-out records."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import kendalltau

import metaschedule as ms
from metaschedule import evaluating
from support import ROOT
from support.made_up import records, samples, true_seconds

ONE, OTHER = (records(samples(f"matmul(m={m}, n=96, k=64)", 30), noise=0.5) for m in (64, 200))


def model(predict):
    return SimpleNamespace(predict=predict)


def test_the_scores_are_means_over_workloads_of_kendalls_and_the_top_speeds():
    scores, wanted = ms.evaluate_model("cold", [*ONE[:9], *OTHER, *ONE[9:]]), []
    for own in (ONE, OTHER):
        guess, truth = ms.CostModel().predict(own), np.array([each.seconds for each in own])
        ranked = [seconds for _, seconds in sorted(zip(guess, -truth, strict=True))]
        untied = np.mean((guess[:, None] != guess)[~np.eye(len(own), dtype=bool)])
        tau = kendalltau(guess, truth).statistic * untied**0.5  # SciPy's is corrected for ties
        wanted.append([(1 + tau) / 2, truth.min() / -ranked[0], truth.min() / -max(ranked[:5])])
    np.testing.assert_allclose(scores[:3], np.mean(wanted, 0))
    assert (scores.groups, scores.records) == (2, 60)


def test_a_model_that_knows_nothing_gains_nothing_from_the_order_and_sees_no_time():
    ordered = sorted(ONE, key=lambda each: each.seconds)
    constant = ms.evaluate_model(model(lambda given: [1] * len(given)), ordered)
    assert constant[:2] == (0.5, ordered[0].seconds / ordered[-1].seconds)
    with pytest.raises(AttributeError, match="seconds"):
        ms.evaluate_model(model(lambda given: [each.seconds for each in given]), ONE)


def test_failed_and_disturbed_records_and_other_rules_are_left_out(tmp_path):
    exact = records(samples("matmul(m=64, n=96, k=64)", 12))
    spoilt = [replace(e, seconds=1 / e.seconds, disturbed=True) for e in exact[:4]]
    spoilt += [replace(exact[0], status="crash", seconds=np.inf)]
    legacy = [replace(each, seconds=1 / each.seconds, rules="legacy") for each in exact]
    ms.save_records(tmp_path / "a.json", exact + spoilt + legacy)
    scores = [
        ms.evaluate_model(model(true_seconds), tmp_path / "a.json", rules)
        for rules in (" Default", "legacy")
    ]
    assert scores[0] == (1, 1, 1, 1, 12) and scores[1].pairwise == 0


@pytest.mark.parametrize(("arguments", "message"), [
    ((model(lambda given: [1.0]), ONE), r"for each of 30 candidates, got the shape \(1,\)"),
    ((model(lambda given: [np.nan] * 30), ONE), "NaN for a schedule of matmul"),
    ((model(lambda given: "fast"), ONE), "must return numbers, got str"),
    ((object(), ONE), "cost_model must be"),
    (("cold", ONE[:1]), "nothing can be ranked"),
    (("cold", []), "nothing can be ranked"),
    (("cold", 3), "a split's name, a path or records, got int"),
    (("cold", "validation"), "split 'validation'; expected one of: test"),
    (("cold", "tset.db"), "cannot load .* tset.db"),
    (("cold", ONE, "open"), "'open'; expected one of: default"),
    ((ms.CostModel("cuda:sm_90"), ONE), "is for GPUs"),
])  # fmt: skip
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ms.InputError, match=message):
        ms.evaluate_model(*arguments)


def test_the_held_out_records_cover_the_test_split_under_three_rule_sets():
    found = ms.held_out_records(" Test-v1")
    assert {(each.workload, each.rules) for each in found} == {
        (workload, rules)
        for workload in ms.dataset("test-v1")
        for rules in ("default", "legacy", "open")
    }
    assert not any(each.disturbed for each in found)
    with pytest.raises(ms.InputError, match="unknown held-out split 'train'"):
        ms.held_out_records("train")


def test_the_manual_gives_the_shipped_models_scores():
    scores = ms.evaluate_model(ms.CostModel.pretrained(), "test")
    cells = " | ".join(f"{each:.3f}" for each in scores[:3])
    row = f"| shipped | {scores.records:,} default | {cells} |"
    assert row in (ROOT / "docs/benchmarks.md").read_text("utf-8")


def test_a_gpu_models_file_is_scored_on_the_gpus_records(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluating, "held_out_records", lambda *e: ms.held_out_records(*e)[:20])
    (cold := ms.CostModel("cuda:sm_90")).save(tmp_path / "gpu.json")
    wanted = ms.evaluate_model(cold, ms.held_out_records(target="cuda:sm_90")[:20])
    assert ms.evaluate_model(tmp_path / "gpu.json", "test") == wanted
