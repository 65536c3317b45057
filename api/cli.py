"""The `metaschedule` command."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Never

import typer
from tqdm import tqdm

from metaschedule import tuning
from metaschedule.agents import AGENTS
from metaschedule.codegen.errors import Error
from metaschedule.codegen.target import FROZEN
from metaschedule.cost_model.records import Record
from metaschedule.envs.operators.registry import OPERATORS
from metaschedule.envs.workloads import SUITE

app = typer.Typer(
    help="Finds fast kernels for tensor programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def tune(
    workload: Annotated[str, typer.Argument(help='As in "matmul(m=512, n=512, k=512)" or C2D:0.')],
    trials: Annotated[int, typer.Option(help="Candidates to time, the database's included.")] = 256,
    agent: Annotated[str, typer.Option(help=f"One of {', '.join(AGENTS)}.")] = "evolution",
    target: Annotated[str, typer.Option(help=f"cpu, or one of {', '.join(FROZEN)}.")] = "cpu",
    rules: Annotated[str, typer.Option(help="default or legacy.")] = "default",
    cost_model: Annotated[str, typer.Option(help="cold, or a saved model's path.")] = "cold",
    queries: Annotated[int | None, typer.Option(help="The most that the model may score.")] = None,
    seed: int = 0,
    database: Annotated[Path | None, typer.Option(help="Keeps trials, and resumes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Search for a fast schedule, and print it."""
    bars: list[tqdm[Never]] = []

    def show(history: Sequence[Record]) -> None:
        if not bars:  # only now are the arguments known to be good
            bars.append(tqdm(total=max(trials, len(history)), initial=len(history), unit="trial"))
        if times := [record.seconds for record in history if record.ok]:
            bars[0].set_postfix_str(f"best {min(times) * 1e6:,.1f} µs", refresh=False)
        bars[0].update(len(history) - bars[0].n)

    try:
        result = tuning.tune(
            workload, trials, agent, target, seed, rules, cost_model, queries, database, show
        )
    finally:
        for bar in bars:
            bar.close()
    summary = {
        "workload": result.workload.name,
        "target": result.best.target.key,
        "seconds": result.seconds,
        "gflops": result.gflops,
        "trials": len(result.history),
        "new_trials": result.new_trials,
        "failures": result.failures,
        "trace": json.loads(result.best.trace),
    }
    print(json.dumps(summary) if as_json else result)


@app.command()
def workloads() -> None:
    """List the operators and the cases of the suite."""
    for name, function in sorted(OPERATORS.items()):
        parameters = inspect.signature(function).parameters.values()
        print(f"{name}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})")
        print(f"    {inspect.getdoc(function)}")
    print()
    for case, text in SUITE.items():
        print(f"{case}  {text}")


def main() -> None:
    try:
        app(prog_name="metaschedule")
    except Error as error:
        sys.exit(f"error: {error}")
