"""The fuzzer's command line."""

import time
from contextlib import suppress
from typing import Annotated

import typer

from .campaign import MIX, Campaign
from .planted import FAULTS
from .sandbox import Sandbox

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
PROGRESS = 2000  # schedules between two lines of progress

Count = Annotated[int, typer.Option(min=1, help="Distinct schedules to build and check.")]
Shrinking = Annotated[float, typer.Option(help="The most seconds to spend on shrinking a script.")]


@app.command()
def run(
    count: Count = 2000,
    seed: int = 0,
    cpu: Annotated[bool, typer.Option(help="Include CPU targets.")] = True,
    cuda: Annotated[bool, typer.Option(help="Include the CUDA emulator.")] = True,
    shrinking: Shrinking = 60,
):
    """Prints a script for each kind of failure, and then the tally, even if interrupted."""
    backends = [each for each in MIX if {"cpu": cpu, "cuda": cuda}[each]]
    if not backends:
        raise typer.BadParameter("there is no back end left")
    sandbox, start = Sandbox(), time.time()
    campaign = Campaign(sandbox, seed, (backends * len(MIX))[: len(MIX)])
    with suppress(KeyboardInterrupt), sandbox:
        for goal in [*range(PROGRESS, count, PROGRESS), count]:
            for failure in campaign.run(goal, shrinking):
                typer.echo(failure)
            typer.echo(f"{goal:,} after {time.time() - start:,.0f} s", err=True)
    typer.echo(campaign.summary())
    each = (campaign.total.seconds + time.process_time()) / max(len(campaign.checked), 1)
    typer.echo(f"{1000 * each:.1f} ms of processor time for each schedule")
    raise typer.Exit(bool(campaign.failures) or len(campaign.checked) < count)


@app.command()
def planted(
    only: Annotated[str, typer.Argument(help="A part of a fault's name, or its module's.")] = "",
    count: Count = 20000,
    seed: int = 0,
    shrinking: Shrinking = 10,
):
    """Plants each fault in turn, and says after how many schedules the fuzzer finds it.

    A failure counts only if its script passes without the fault.
    """
    chosen = [name for name, fault in FAULTS.items() if only in name or only in fault.module]
    if not chosen:
        raise typer.BadParameter(f"the faults are: {'; '.join(FAULTS)}")
    missed = False
    for name in chosen:
        with Sandbox(name) as faulty, Sandbox() as sound:
            campaign = Campaign(faulty, seed)
            failures = campaign.run(count, shrinking)
            failure = next((e for e in failures if not sound.run(e.lines).failure), None)
        verdict = "found" if failure else "MISSED"
        typer.echo(f"{name} ({FAULTS[name].module}): {verdict} after {len(campaign.checked):,}")
        typer.echo(failure or "")
        missed |= not failure
    raise typer.Exit(missed)


if __name__ == "__main__":
    app()
