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
    steps: Annotated[int, count_option("Environment steps, in all.")] = 4_000_000,
    target: Annotated[list[str] | None, typer.Option(help=f"{TARGETS} May be repeated.")] = None,
    rules: RuleSetName = "default",
    hints: Hints = True,
    cost_model: Model = "pretrained",
    seed: int = 0,
) -> None:
    """Train a policy with PPO, on the cost model's reward. Needs the rl extra."""
    try:
        import tensorboard  # noqa: F401

        from metaschedule.agents import training
    except ImportError as error:
        raise InputError(f"{error}; train needs: pip install 'metaschedule-gym[rl]'") from None
    with progress("step") as show:
        training.train(
            dataset, output, steps, target or ["cpu"], rules, cost_model, seed, hints=hints,
            on_update=lambda done, reward: show(done, steps, f"reward {reward:.4f}"),
        )  # fmt: skip
    print(f"The policy is {output / 'policy.json'}; give that path as an --agent.")
