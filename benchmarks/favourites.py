"""How far a hard search on the cost model alone is misled.

    python benchmarks/favourites.py --rules legacy --every 5 --also C2D:2

A search asks the model about up to 20,000 schedules, and measures none. Its favourite is then timed
beside the winner of a measured search in the same space. The folder keeps both, so a run resumes.
Both searches are evolutionary, but in the open space they start from the shipped policy's episodes.
"""

from __future__ import annotations

import json
import statistics
from pathlib import Path

import typer
from open_space import side_by_side

import metaschedule as ms
from metaschedule.agents import PPO, Evolution, Search
from metaschedule.agents.rounds import Round
from metaschedule.cost_model.model import as_cost_model, model_digest


def favourite(space: ms.Space, model: ms.CostModel, queries: int, folder: Path) -> ms.Candidate:
    path = folder / f"{space.workload.key}-{space.rules.name}-{queries}-{model_digest(model)}.json"
    if not path.exists():
        search = Search(space, model, 1, None, seed=0)
        agent = PPO(sampled_share=0.01) if space.rules.is_open else Evolution()
        agent.explore(search, round_ := Round(search, 1, queries, final=False))
        print(f"{space.workload}: {search.queries:,} distinct queries", flush=True)
        path.write_text(json.dumps(dict(round_.best(1)[0][0].decisions)))
    return space.replay(json.loads(path.read_text()))


def main(
    dataset: str = "test",
    rules: str = "default",
    every: int = typer.Option(1, help="Takes one of the dataset's workloads in this many."),
    also: list[str] = typer.Option([], help="Another workload."),  # noqa: B008
    model: str = "pretrained",
    queries: int = 20_000,
    trials: int = typer.Option(64, help="Of the measured search. With 0, nothing is timed yet."),
    folder: Path = Path("build/favourites"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    judge, ratios = as_cost_model(model, ms.target("cpu")), []
    workloads = [*ms.dataset(dataset)[::every], *map(ms.workload, also)]
    spaces = [ms.Space(each, rules=rules) for each in workloads]
    if rules == "relaxed":  # where another algorithm applies, which needs constant weights
        spaces = [ms.Space(e.with_constants(*e.inputs[1:]), rules=rules) for e in workloads]
        spaces = [each for each in spaces if not each.compiled]
    found = [favourite(each, judge, queries, folder) for each in spaces]
    if not trials:
        return
    print("| workload | winner, µs | the favourite's time over it | predicted |")
    print("| --- | ---: | ---: | ---: |")
    for space, candidate in zip(spaces, found, strict=True):
        given = {"rules": rules, "cost_model": model, "database": folder / f"{rules}.db"}
        agent = "ppo" if space.rules.is_open else "evolution"
        winner = ms.tune(space.workload, trials, agent=agent, **given).schedule
        own, best = side_by_side([candidate.schedule, winner])
        guess, other = judge.predict([candidate.schedule, winner])
        ratios.append(own / best)
        figures = f"{best * 1e6:,.1f} | {own / best:.2f} | {guess / other:.2f}"
        print(f"| {space.workload} | {figures} |", flush=True)
    mean, over = statistics.geometric_mean(ratios), sum(each > 1.25 for each in ratios)
    print(f"geometric mean {mean:.3f}, most {max(ratios):.2f}; {over} of {len(ratios)} over 1.25")


if __name__ == "__main__":
    typer.run(main)
