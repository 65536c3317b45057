"""Measures the GPU's training and held-out records on this machine's GPU.

    python benchmarks/gpu_records.py measure train    random and searched schedules, to fit to
    python benchmarks/gpu_records.py measure test     random ones, for `pretrained.py gpu-ranking`
    python benchmarks/gpu_records.py archive train train.json.xz

The splits are in float32 and mostly too small to fill a GPU, so some of their workloads come again
in float16, at a larger batch, or both. Records are kept in --folder, so a run resumes.
"""

from __future__ import annotations

import itertools
import os
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import gpu_jobs
import typer

import metaschedule as ms
from metaschedule.agents import Search
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.workloads.names import SPLITS, networks

app = typer.Typer(add_completion=False)
FOLDER = Path("build/gpu-records")
MOST_BYTES = 2**27
PRODUCT = "matmul(m=4096, n=4096, k=4096)"  # the benchmark's, beside the suite


def in_halves(text: str) -> str:
    return f"{text[:-1]}, dtype=float16)"


def batched(text: str, batch: int = 16) -> str:
    if re.match(r"\w*(conv|pool)", text):
        return text if " n=" in text else f"{text[:-1]}, n={batch})"
    return re.sub(r"\(([bm])=(\d+)", lambda found: f"({found[1]}={batch * int(found[2])}", text)


def shape(workload: ms.Workload) -> tuple[tuple[int, ...], ...]:
    """The extents of the largest stage in any order, which no two splits share."""
    stages = ms.Schedule(workload).graph.stages.values()
    main = max((s.definition for s in stages), key=lambda d: (bool(d.reducer), d.iterations))
    return tuple(tuple(sorted(n for n in e if n > 1)) for e in (main.shape, main.reduce_shape))


def _with_variants(split: str) -> list[str]:
    texts = [text for each in networks(split).values() for text in each]
    halves = map(in_halves, texts[::3])
    large = [*map(batched, texts[1::5]), *[in_halves(batched(text)) for text in texts[2::5]]]
    products = [text for text in texts if re.match(r"(dense|matmul)\(m=\d\d", text)]
    huge = [
        *[batched(e, 64) for e in products[::6]],
        *[in_halves(batched(e, 64)) for e in products[::3]],
    ]
    every = dict.fromkeys([*huge, *large, *halves, *texts])
    return [text for text in every if ms.workload(text).nbytes <= MOST_BYTES]


def workloads(split: str) -> list[str]:
    """No variant has the shape of another split's workload, or of a benchmark's."""
    others = [
        text for each in SPLITS if each not in (split, "train") for text in _with_variants(each)
    ]
    taken = {shape(each) for each in (*ms.dataset([PRODUCT, *others]), *ms.dataset("suite"))}
    own = set(ms.dataset(split))
    return [
        t for t in _with_variants(split) if (w := ms.workload(t)) in own or shape(w) not in taken
    ]


def _search(texts: list[str], trials: int, rules: str, database: Path) -> None:
    ms.collect(texts, database, trials, "cuda", rules, workers=1)


def _sample(texts: list[str], trials: int, rules: str, database: Path) -> None:
    """Distinct samples by the rules' weights, timed in one batch for each workload."""
    store = ms.Database(database)
    with closing(BatchMeasurer(workers=1)) as measurer:
        for space in (ms.Space(text, "cuda", rules) for text in texts):
            if not store.records(space.workload, space.target):
                fresh = Search(space, ms.CostModel("cuda"), trials, 0, seed=0).fresh_samples()
                batch = list(itertools.islice(fresh, trials))
                results = zip(batch, measurer.measure(batch), strict=True)
                store.add(*[ms.Record.of(*each, rules) for each in results])


@app.command()
def measure(
    split: str,
    rules: str = "default",
    trials: int = 40,
    every: Annotated[int, typer.Option(help="Take one workload in this many.")] = 1,
    jobs: int = os.cpu_count() or 1,
    folder: Path = FOLDER,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts, database = workloads(split)[::every], folder / f"{split}-{rules}.db"
    work = partial(
        _search if split == "train" else _sample, trials=trials, rules=rules, database=database
    )
    count = max(len(texts) // 6, jobs)  # a share is worth starting a worker for
    gpu_jobs.side_by_side(work, [share for n in range(count) if (share := texts[n::count])], jobs)


@app.command()
def archive(split: str, output: Path, folder: Path = FOLDER) -> None:
    records = [r for path in sorted(folder.glob(f"{split}-*.db")) for r in ms.load_records(path)]
    ms.save_records(output, sorted(records, key=lambda record: record.workload.name))
    print(f"{output} holds {len(records):,} records; {sum(not r.ok for r in records)} failed")


if __name__ == "__main__":
    app()
