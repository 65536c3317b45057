"""What the shipped cost model and policy are worth on workloads that they have never seen.

    python benchmarks/pretrained.py ranking        the model's order of schedules, against the truth
    python benchmarks/pretrained.py search         short searches with them, against long cold ones
    python benchmarks/pretrained.py gpu-ranking    the GPU model's, on the records of data/gpu
    python benchmarks/pretrained.py gpu-fit        makes the shipped GPU model again, from them

Results are kept in --folder, so a run resumes. Delete it to start afresh.
"""

from __future__ import annotations

import itertools
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from tqdm import tqdm

import metaschedule as ms
from metaschedule.agents import Search
from metaschedule.cost_model.measuring.batch import BatchMeasurer

app = typer.Typer(add_completion=False)
FOLDER = Path("build/pretrained")
ROOT = Path(__file__).parents[1]
ENTRANTS = {
    "cold evolution, 256 trials": ms.Entrant("evolution", "cold", 256, math.inf),
    "cold evolution, 128 trials": ms.Entrant("evolution", "cold", 128, math.inf),
    "evolution, 32 trials": ms.Entrant("evolution", trials=32, queries=math.inf),
    "evolution": ms.Entrant("evolution"),  # these two are the leaderboard's, with its budget
    "ppo": ms.Entrant("ppo"),
    "the policy's first schedule": ms.Entrant("ppo", trials=1, queries=0),
}
QUESTIONS = [
    (2, 0),
    (5, 1),
    (4, 1),
    (3, 1),
    (4, 3),
]  # positions above: the first against the second
TIMED_TWICE = 24  # of each workload's samples
PASSES = 11  # over a batch; a time is the least


def measured_samples(dataset: str, count: int, path: Path) -> list[list[ms.Record]]:
    """Distinct samples by the rules' weights, timed in one batch for each workload."""
    path.parent.mkdir(parents=True, exist_ok=True)
    database, found = ms.Database(path), []
    with closing(BatchMeasurer(passes=PASSES)) as measurer:
        for space in map(ms.Space, tqdm(ms.dataset(dataset))):
            if not database.records(space.workload, space.target):
                fresh = Search(space, ms.CostModel(), count, 0, seed=0).fresh_samples()
                batch = list(itertools.islice(fresh, count))
                database.add(*map(ms.Record.of, batch, measurer.measure(batch)))
            found.append(database.records(space.workload, space.target))
    return found


def in_order(guess: np.ndarray, truth: np.ndarray) -> float:
    """The share of pairs. A tie counts half."""
    return np.mean((np.sign(guess - guess[:, None])[truth[:, None] < truth] + 1) / 2)


def scores(model: ms.CostModel, records: list[ms.Record]) -> tuple[float, float, float]:
    truth = np.array([record.seconds for record in records])
    guess = model.predict([record.schedule for record in records])
    order = truth[np.argsort(guess, kind="stable")]
    return in_order(guess, truth), truth.min() / order[0], truth.min() / order[:5].min()


@app.command()
def ranking(
    dataset: str = "test", count: int = 200, model: str = "pretrained", folder: Path = FOLDER
) -> None:
    groups = measured_samples(dataset, count, folder / f"{dataset}-{count}.db")
    again = measured_samples(dataset, TIMED_TWICE, folder / f"{dataset}-{count}-again.db")
    shipped = ms.CostModel.pretrained() if model == "pretrained" else ms.CostModel.load(model)
    unseen = [each for each in groups if "_transpose(" in each[0].workload.name]
    print(f"{sum(map(len, groups))} schedules; {sum(not r.ok for g in groups for r in g)} failed.")
    print("| model | workloads | pairs in order | its first | best of its first five |")
    print("| --- | --- | ---: | ---: | ---: |")
    for label, members in (("all", groups), ("transposed convolutions", unseen)):
        for name, each in (("shipped", shipped), ("analytic estimate", ms.CostModel())):
            if rows := [scores(each, records) for records in members if len(records) > 1]:
                cells = " | ".join(f"{value:.3f}" for value in np.mean(rows, 0))
                print(f"| {name} | {label} ({len(rows)}) | {cells} |")
    agreement = [
        in_order(*np.array([(a.seconds, b.seconds) for a, b in zip(*pair, strict=False)]).T)
        for pair in zip(again, groups, strict=True)
        if len(pair[0]) > 1
    ]
    print(f"| a second timing | all ({len(agreement)}) | {np.mean(agreement):.3f} | | |")


@app.command()
def gpu_ranking(
    records: Path = ROOT / "data/gpu/test-v1-h100.json.xz", model: str = "pretrained"
) -> None:
    groups: dict[tuple[str, str], dict[ms.Workload, list[ms.Record]]] = {}
    for record in (timed := [record for record in ms.load_records(records) if record.ok]):
        kind = record.rules, record.workload.inputs[0].dtype
        groups.setdefault(kind, {}).setdefault(record.workload, []).append(record)
    target = timed[0].target
    shipped = ms.CostModel.pretrained(target) if model == "pretrained" else ms.CostModel.load(model)
    print(f"{len(timed)} schedules on {target.key}")
    print("| model | rules | workloads | pairs in order | its first | best of its first five |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    for (rules, dtype), members in sorted(groups.items()):
        for name, each in (("shipped", shipped), ("analytic estimate", ms.CostModel(target))):
            rows = [scores(each, own) for own in members.values() if len(own) > 1]
            cells = " | ".join(f"{value:.3f}" for value in np.mean(rows, 0))
            print(f"| {name} | {rules} | {dtype} ({len(rows)}) | {cells} |")


@app.command()
def gpu_fit(output: Path = ROOT / "cost_model/pretrained-gpu.json") -> None:
    paths = sorted(ROOT.glob("data/gpu/train-*.json.xz"))
    prior = ms.CostModel.fit([record for path in paths for record in ms.load_records(path)]).prior
    ms.CostModel("cuda:sm_90", replace(prior, records=None)).save(output)


@app.command()
def search(dataset: str = "test", seeds: int = 1, folder: Path = FOLDER) -> None:
    with tqdm(total=len(ms.dataset(dataset)) * len(ENTRANTS) * seeds) as bar:
        board = ms.compare(
            ENTRANTS, dataset, seeds=seeds, folder=folder / dataset,
            on_progress=lambda done, _: bar.update(done - bar.n),
        )  # fmt: skip
    print(f"{board}\n\n| search | against | speed of its kernels |\n| --- | --- | ---: |")
    for one, other in ([list(ENTRANTS)[n] for n in pair] for pair in QUESTIONS):
        print(f"| {one} | {other} | {board.speed(one, other)} |")


if __name__ == "__main__":
    app()
