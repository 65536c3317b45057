"""`metaschedule train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.options import (
    TARGETS,
    Dataset,
    Folder,
    Hints,
    Model,
    RuleSetName,
    count_option,
)
from metaschedule.cli.progress import progress
from metaschedule.common.errors import InputError


def train(
    dataset: Dataset = "train",
    output: Folder = Path("policy"),
    steps: Annotated[
        int, count_option("Environment steps, or with --imitate demonstrated moves, in all.")
    ] = 4_000_000,
    target: Annotated[list[str] | None, typer.Option(help=f"{TARGETS} May be repeated.")] = None,
    rules: RuleSetName = "default",
    hints: Hints = True,
    cost_model: Model = "pretrained",
    seed: int = 0,
    generated: Annotated[
        float, typer.Option(help="The share of new workloads: resized or generated ones.")
    ] = 0.0,
    imitate: Annotated[
        bool, typer.Option(help="For --rules open: clone the default rules' best schedules.")
    ] = False,
) -> None:
    """Train a policy with PPO on the cost model's reward, or by imitation. Needs the rl extra."""
    try:
        import tensorboard  # noqa: F401

        from metaschedule.agents import training
        from metaschedule.agents.graph_policy import training as cloning
    except ImportError as error:
        raise InputError(f"{error}; train needs: pip install 'metaschedule-gym[rl]'") from None
    targets = target or ["cpu"]
    if imitate and rules.strip().lower() != "open":
        raise InputError(f"--imitate needs --rules open, got {rules!r}")
    if imitate and not hints:
        raise InputError("--imitate learns from the rules' hints, so leave out --no-hints")
    with progress("step") as show:
        if imitate:
            cloning.train(
                dataset, output, steps, targets, cost_model, seed, generated=generated,
                on_demonstrations=lambda done, due: show(0, steps, f"{done} of {due} schedules"),
                on_update=lambda done, agreement: show(done, steps, f"agreement {agreement:.3f}"),
            )  # fmt: skip
        else:
            training.train(
                dataset, output, steps, targets, rules, cost_model, seed, hints=hints,
                on_update=lambda done, reward: show(done, steps, f"reward {reward:.4f}"),
                generated=generated,
            )  # fmt: skip
    print(f"The policy is {output / 'policy.json'}; give that path as an --agent.")
