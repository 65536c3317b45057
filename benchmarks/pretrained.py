"""What the shipped cost model and policy are worth on workloads that they have never seen.

    python benchmarks/pretrained.py ranking        the model's order of schedules, against the truth
    python benchmarks/pretrained.py held-out       measures such records again, on this machine
    python benchmarks/pretrained.py search         short searches with them, against long cold ones
    python benchmarks/pretrained.py gpu-ranking    the GPU model's, on an H100's held-out records
    python benchmarks/pretrained.py gpu-fit        makes the shipped GPU model again, from data/gpu

Results are kept in --folder, so a run resumes. Delete it to start afresh.
"""

from __future__ import annotations

import itertools
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import typer
from tqdm import tqdm

import metaschedule as ms
from metaschedule.agents import Search
from metaschedule.cost_model.measuring.batch import BatchMeasurer

app = typer.Typer(add_completion=False)
FOLDER = Path("build/pretrained")
ROOT = Path(__file__).parents[1]
ENTRANTS = {
    "cold evolution, 128 trials": ms.Entrant("evolution", "cold", 128, math.inf),
    "evolution": ms.Entrant("evolution"),  # these two are the leaderboard's, with its budget
    "ppo": ms.Entrant("ppo"),
    "the policy's first schedule": ms.Entrant("ppo", trials=1, queries=0),
}
SAMPLES = {"default": 96, "legacy": 32, "open": 24}  # for each workload
RUNS = {"default": 2}  # of the same samples, whose times lie close together; the least counts
TIMED_TWICE = 12  # of those under the default rules
PASSES = 7  # over a batch; a time is the least


def measured_samples(dataset: str, rules: str, count: int, path: Path) -> list[ms.Record]:
    """Distinct samples by the rules' weights, timed in one batch for each workload."""
    path.parent.mkdir(parents=True, exist_ok=True)
    database = ms.Database(path)
    with closing(BatchMeasurer(passes=PASSES)) as measurer:
        for workload in tqdm(ms.dataset(dataset)):
            space = ms.Space(workload, rules=rules)
            if not database.records(space.workload, space.target):
                fresh = Search(space, ms.CostModel(), count, 0, seed=0).fresh_samples()
                batch = list(itertools.islice(fresh, count))
                results = zip(batch, measurer.measure(batch), strict=True)
                database.add(*(ms.Record.of(*each, rules) for each in results))
    return ms.load_records(path)


@app.command()
def held_out(
    dataset: str = "test",
    folder: Path = FOLDER,
    spaces: list[str] = typer.Option(list(SAMPLES), "--rules"),  # noqa: B008
) -> None:
    """Writes an archive into the folder, and says how well a second timing agrees with it."""
    least: dict[object, ms.Record] = {}
    for rules in spaces:
        for run in range(RUNS.get(rules, 1)):
            path = folder / f"{dataset}-{rules}-{run}.db"
            for each in measured_samples(dataset, rules, SAMPLES[rules], path):
                key = each.workload, rules, str(each.decisions)
                if not each.disturbed and (key not in least or each.seconds < least[key].seconds):
                    least[key] = each
    ms.save_records(folder / f"{dataset}.json.xz", records := list(least.values()))
    first = {(e.workload, e.trace): e.seconds for e in records if e.rules == "default"}
    again = measured_samples(dataset, "default", TIMED_TWICE, folder / f"{dataset}-again.db")
    timings = SimpleNamespace(
        predict=lambda given: [first[e.workload, e.schedule.trace.to_json()] for e in given]
    )
    print(f"A second timing has a pairwise accuracy of {ms.evaluate_model(timings, again)[0]:.3f}")


def print_scores(model: str, groups: dict[str, list[ms.Record]]) -> None:
    print("| model | records | workloads | pairwise accuracy | top-1 score | top-5 score |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for label, records in groups.items():
        for each in (model, "cold"):
            scores = ms.evaluate_model(each, records)
            cells = " | ".join(f"{value:.3f}" for value in scores[:3])
            print(f"| {each} | {scores.records:,} {label} | {scores.groups} | {cells} |")


@app.command()
def ranking(model: str = "pretrained", archive: Path | None = None) -> None:
    records = ms.load_records(archive) if archive else ms.held_out_records()
    groups = {rules: [each for each in records if each.rules == rules] for rules in SAMPLES}
    unseen = [each for each in groups["default"] if "_transpose(" in each.workload.name]
    groups["transposed convolutions"] = unseen
    print_scores(model, {label: each for label, each in groups.items() if each})


@app.command()
def gpu_ranking(model: str = "pretrained", archive: Path | None = None) -> None:
    groups: dict[str, list[ms.Record]] = {}
    for each in ms.load_records(archive) if archive else ms.held_out_records(target="cuda:sm_90"):
        groups.setdefault(f"{each.rules}, {each.workload.inputs[0].dtype}", []).append(each)
    print_scores(model, dict(sorted(groups.items())))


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
    long, *short = ENTRANTS
    print(f"{board}\n\n| search | speed over that of {long} |\n| --- | ---: |")
    for each in short:
        print(f"| {each} | {board.speed(each, long)} |")


if __name__ == "__main__":
    app()
