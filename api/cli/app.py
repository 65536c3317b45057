"""The `metaschedule` command."""

from __future__ import annotations

import errno
import inspect
import io
import json
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Never

import typer
from tqdm import tqdm

from metaschedule.agents import AGENTS
from metaschedule.agents.allocation import ALLOCATORS
from metaschedule.cli import models as model_commands
from metaschedule.cli import report as reporting
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import FROZEN
from metaschedule.common.errors import Error, InputError
from metaschedule.common.formatting import never_fail_to_encode
from metaschedule.comparing import compare as comparison
from metaschedule.cost_model.features.rows import CPU, layout_of
from metaschedule.cost_model.measuring.measure import NoKernelError
from metaschedule.cost_model.model import MODEL, CostModel
from metaschedule.cost_model.prior import Prior
from metaschedule.cost_model.records.archive import ARCHIVE, load_records, save_records
from metaschedule.cost_model.records.record import Record
from metaschedule.deploying import export as exporting
from metaschedule.envs.search.task_table import task_table, total_seconds
from metaschedule.tuning import collect as collection
from metaschedule.tuning import tune as tuning
from metaschedule.tuning import tune_tasks as task_tuning
from metaschedule.workloads.arguments import parse_integer
from metaschedule.workloads.names import SUITE, networks
from metaschedule.workloads.onnx import tasks_from_onnx
from metaschedule.workloads.operators.registry import OPERATORS

app = typer.Typer(
    help="Finds fast kernels for tensor programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _count(description: str) -> Any:
    """An option for an integer, which may be written as in 1,024 or 4e6."""

    def parse(text: object) -> int:
        try:
            return parse_integer("it", str(text))
        except InputError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(help=description, metavar="INTEGER", parser=parse)


_TARGETS = f"cpu, cpu-256 or cpu-128 (with shorter vectors), cuda, or one of {', '.join(FROZEN)}."
Dataset = Annotated[str, typer.Argument(help="train, validation, test, suite, or one workload.")]
TargetName = Annotated[str, typer.Option(help=_TARGETS)]
RuleSetName = Annotated[str, typer.Option(help="default or legacy.")]
Model = Annotated[str, typer.Option(help="pretrained, cold, or a saved model's path.")]
Queries = Annotated[int | None, _count("The most that the model may score.")]
Dims = Annotated[
    list[str] | None, typer.Option(help="A model's symbolic dimension, as in batch=1. Repeat it.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Folder = Annotated[Path, typer.Option(help="Gets the results. Run again, it resumes from there.")]


class _Lossy(io.FileIO):
    """A terminal that has gone away under the progress bar must not end a run."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            super().write(data)
        return len(data)


def _explained(message: str, error: BaseException) -> str:
    return "\n".join([message, *getattr(error, "__notes__", ())])


@contextmanager
def _progress(unit: str) -> Iterator[Callable[..., None]]:
    """The bar appears at the first report, when the arguments are known to be good. It is drawn
    only on a terminal, never into a file or a pipe.

    Python drops a Ctrl-C that lands in a finaliser, so the next report raises it again.
    """
    bars: list[tqdm[Never]] = []
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def show(done: int, total: int, note: str = "") -> None:
        if interrupted:
            raise KeyboardInterrupt
        if not os.isatty(2):
            return
        if not bars:
            raw, encoding = _Lossy(2, "w", closefd=False), sys.stderr.encoding
            file = io.TextIOWrapper(raw, encoding, write_through=True)
            never_fail_to_encode(file)
            bar = tqdm(total=total, initial=done, unit=unit, file=file, dynamic_ncols=True)
            bars.append(stack.enter_context(bar))
        bars[0].set_postfix_str(note, refresh=False)
        bars[0].update(min(done, total) - bars[0].n)

    try:
        with ExitStack() as stack:
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stack.callback(
                    signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt)
                )
            yield show
    except KeyboardInterrupt as stop:
        print(_explained("interrupted", stop), file=sys.stderr)
        raise


@app.command()
def tune(
    workload: Annotated[
        str, typer.Argument(help='As in "matmul(m=512, n=512, k=512)", C2D:0 or model.onnx.')
    ],
    trials: Annotated[
        int | None,
        _count("Candidates to time, the database's included: 256, or a model's 2000."),
    ] = None,
    agent: Annotated[str, typer.Option(help=f"{', '.join(AGENTS)} or a policy.")] = "evolution",
    target: TargetName = "cpu",
    rules: RuleSetName = "default",
    cost_model: Model = "pretrained",
    queries: Queries = None,
    seed: int = 0,
    database: Annotated[
        Path | None,
        typer.Option(help="Keeps trials, and resumes. For NAME.onnx it is NAME.tuning.db, here."),
    ] = None,
    dim: Dims = None,
    allocator: Annotated[
        str, typer.Option(help=f"Of a model's trials: {' or '.join(ALLOCATORS)}.")
    ] = "gain",
    ray: Annotated[
        str | None, typer.Option(help="Measure on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Search for a fast schedule of a workload, or of each of an ONNX model's tasks."""
    options = {
        "agent": agent, "target": target, "seed": seed, "rules": rules, "cost_model": cost_model,
        "queries": queries, "database": database, "ray": ray,
    }  # fmt: skip
    if model_commands.is_file(workload):
        options["allocator"] = allocator
        _tune_model(workload, dim, 2000 if trials is None else trials, options, as_json)
    elif dim:
        raise InputError(f"--dim is for a model's file, and there is no file {workload}")
    else:
        _tune_workload(workload, 256 if trials is None else trials, options, as_json)


def _tune_workload(workload: str, trials: int, options: dict[str, Any], as_json: bool) -> None:
    best: Record | None = None
    seen = 0

    def report(history: Sequence[Record]) -> None:
        nonlocal best, seen
        for record in history[seen:]:
            if record.seconds < (best.seconds if best else math.inf):
                best = record
        seen = len(history)
        show(seen, max(trials, seen), f"best {best.seconds * 1e6:,.1f} µs" if best else "")

    try:
        with _progress("trial") as show:
            result = tuning.tune(workload, trials, on_trial=report, **options)
    except (KeyboardInterrupt, Error) as stop:
        if best and not as_json and not isinstance(stop, NoKernelError):
            speed = f"{best.seconds * 1e6:,.2f} µs, {best.workload.flops / best.seconds / 1e9:,.1f}"
            print(f"{best.schedule}\n\nbest of {seen} trials so far: {speed} GFLOP/s")
        raise
    print(json.dumps(model_commands.summary(result)) if as_json else result)


def _tune_model(
    path: str, dim: list[str] | None, trials: int, options: dict[str, Any], as_json: bool
) -> None:
    model = tasks_from_onnx(path, dims=model_commands.dimensions(dim))
    if not len(model):
        raise InputError(f"{path} has nothing that can be tuned\n{model}")
    database = options["database"] = options["database"] or Path(f"{model.name}.tuning.db")
    best: dict[Workload, float] = dict.fromkeys((task.workload for task in model), math.inf)
    seen: list[Record] | None = None

    def report(history: Sequence[Record]) -> None:
        nonlocal seen
        if seen is None:
            seen = []
            print(f"{model}\n\nThe trials go to {database}.", file=sys.stderr)
        for record in history[len(seen) :]:
            best[record.workload] = min(best[record.workload], record.seconds)
            seen.append(record)
        total = total_seconds(model, list(best.values()))
        note = f"{total * 1e6:,.1f} µs in all" if math.inf not in best.values() else ""
        show(len(seen), max(trials, len(seen)), note)

    try:
        with _progress("trial") as show:
            result = task_tuning.tune_tasks(model, trials, on_trial=report, **options)
    except (KeyboardInterrupt, Error):
        if seen and not as_json:
            print(task_table(model, list(best.values()), seen))
        raise
    summary = model_commands.model_summary(model, result) | {"database": str(database)}
    covered = f"left out  {len(model.uncovered)} of the model's nodes"
    print(json.dumps(summary) if as_json else f"{result}\n{covered}\ndatabase  {database}")
    if result.failed:
        raise NoKernelError(f"{len(result.failed)} of the {len(model)} tasks have no kernel")


@app.command()
def tasks(
    model: Annotated[str, typer.Argument(help="An ONNX file.")],
    dim: Dims = None,
    as_json: AsJson = False,
) -> None:
    """List a model's tasks, and what they do not cover."""
    found = tasks_from_onnx(model, dims=model_commands.dimensions(dim))
    print(json.dumps(model_commands.listing(found)) if as_json else found)


app.command()(reporting.report)
app.command()(exporting.export)


@app.command()
def collect(
    dataset: Dataset = "train",
    database: Annotated[Path, typer.Option(help="Gets the records.")] = Path("records.db"),
    trials: Annotated[int, _count("For each workload, those kept included.")] = 128,
    target: TargetName = "cpu",
    rules: RuleSetName = "default",
    cost_model: Model = "cold",
    seed: int = 0,
    archive: Annotated[Path | None, typer.Option(help="Then add them all to this file.")] = None,
) -> None:
    """Measure random and searched schedules, to fit a cost model to. Run again, it resumes."""
    if archive:
        ARCHIVE.require_writable(archive)
        if archive.expanduser().resolve() == database.expanduser().resolve():
            raise InputError("the archive and the database must be different files")

    def archived() -> list[Record]:
        return load_records(archive) if archive and archive.expanduser().exists() else []

    archived()  # a damaged one is refused now, but another run may yet add to it
    with _progress("trial") as show:
        new = collection.collect(dataset, database, trials, target, rules, cost_model, seed, show)
    records = load_records(database)
    if archive:
        both = {(r.workload, r.target, r.trace, r.seconds): r for r in archived() + records}
        save_records(archive, [each for each in both.values() if not each.disturbed])
    failed = sum(not record.ok for record in records)
    print(f"{database} holds {len(records):,} records: {new:,} are new, and {failed:,} failed")


@app.command()
def fit(
    sources: Annotated[list[Path], typer.Argument(help="Databases and archives of records.")],
    output: Annotated[Path, typer.Option(help="The model's file.")] = Path("model.json"),
    shipped: Annotated[bool, typer.Option(help="For a release: leave the records out.")] = False,
) -> None:
    """Fit a cost model, like the shipped one, to measured records."""
    MODEL.require_writable(output)
    records = [record for source in sources for record in load_records(source) if record.is_clean]
    if shipped and any(layout_of(record.target) is not CPU for record in records):
        raise InputError("--shipped is for CPU records; a GPU model keeps its own, to be refitted")
    with _progress("record") as show:
        prior = Prior.fit(records, show)
    model = CostModel(records[0].target, replace(prior, records=None) if shipped else prior)
    model.save(output)
    print(f"{output} is fitted to {len(records):,} records")


@app.command()
def train(
    dataset: Dataset = "train",
    output: Folder = Path("policy"),
    steps: Annotated[int, _count("Of the environment, in all.")] = 4_000_000,
    target: Annotated[list[str] | None, typer.Option(help=f"{_TARGETS} May be repeated.")] = None,
    rules: RuleSetName = "default",
    cost_model: Model = "pretrained",
    seed: int = 0,
) -> None:
    """Train a policy with PPO, on the cost model's reward. Needs the rl extra."""
    try:
        import tensorboard  # noqa: F401

        from metaschedule.agents import training
    except ImportError as error:
        raise InputError(f"{error}; train needs: pip install 'metaschedule-gym[rl]'") from None
    with _progress("step") as show:
        training.train(
            dataset, output, steps, target or ["cpu"], rules, cost_model, seed,
            on_update=lambda done, reward: show(done, steps, f"reward {reward:.4f}"),
        )  # fmt: skip
    print(f"The policy is {output / 'policy.json'}; give that path as an --agent.")


@app.command()
def compare(
    dataset: Dataset = "test",
    agent: Annotated[
        list[str] | None,
        typer.Option(
            help="A name, a policy's path, module:Class or file.py:Class, with @MODEL for a cost "
            "model of its own. Repeat it. By default, all the built-in agents."
        ),
    ] = None,
    trials: Annotated[int, _count("Of each run.")] = 16,
    queries: Annotated[int, _count("Of the model, in each run.")] = 256,
    seeds: Annotated[int, _count("Runs of each agent on each workload.")] = 3,
    output: Folder = Path("comparison"),
    target: TargetName = "cpu",
    rules: RuleSetName = "default",
    cost_model: Model = "pretrained",
) -> None:
    """Compare agents at equal budgets, and print the leaderboard."""
    sys.path.append(os.getcwd())  # for a user's module
    with _progress("run") as show:
        board = comparison.compare(
            agent or list(AGENTS), dataset, trials, queries, seeds, output, target, rules,
            cost_model, show,
        )  # fmt: skip
    print(board)


@app.command()
def workloads(
    dataset: Annotated[str | None, typer.Argument(help="List this dataset instead.")] = None,
) -> None:
    """List the operators and the cases of the suite."""
    if dataset:
        for network, texts in networks(dataset).items():
            print(network, *texts, sep="\n    ")
        return
    for name, function in sorted(OPERATORS.items()):
        parameters = inspect.signature(function).parameters.values()
        print(f"{name}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})")
        print(f"    {inspect.getdoc(function)}")
    print()
    for case, text in SUITE.items():
        print(f"{case}  {text}")


def main() -> None:
    never_fail_to_encode(sys.stdout, sys.stderr)
    logging.basicConfig(format="\n" * os.isatty(2) + "%(message)s")  # below the progress bar
    try:
        try:
            app(prog_name="metaschedule")
        finally:
            sys.stdout.flush()
    except Error as error:
        sys.exit(_explained(f"error: {error}", error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        sys.exit(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
