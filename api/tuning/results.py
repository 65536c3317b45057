"""What `tune` and `tune_tasks` return."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.formatting import printable
from metaschedule.cost_model.records.history import worth_retiming
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.search.budget import task_table, total_seconds
from metaschedule.envs.space.presets import can_relax
from metaschedule.tuning.finalists import failure_causes
from metaschedule.workloads.compiling import Schedule, build
from metaschedule.workloads.tasks import Task

_RETIMED = (
    "from second, longer timings of the finalists; the progress bar adds up the luckiest short ones"
)
_DISTURBED = "disturbed by other work on the machine, so the true total is probably shorter"


@dataclass(frozen=True)
class TuneResult:
    """The outcome of `tune`. Printing it shows the winner's loop nest and a summary.

    Attributes:
        best: The winning trial.
        seconds: The winner's time when the finalists were timed again, interleaved. If other work
            on the machine disturbed that timing, it is the time of the winner's own trial.
        history: Every trial in order, starting with those of earlier runs.
        new_trials: How many of the trials this run made.
        queries: How many candidates the cost model scored in this run.
    """

    best: Record
    seconds: float
    history: list[Record]
    new_trials: int
    queries: int

    @property
    def workload(self) -> Workload:
        """The workload that was tuned."""
        return self.best.workload

    @property
    def schedule(self) -> Schedule:
        """The winner's schedule."""
        return self.best.schedule

    @cached_property
    def kernel(self) -> Kernel:
        """The winner's kernel, which is compiled on first use."""
        return build(self.schedule, self.best.target)

    @property
    def gflops(self) -> float:
        """The winner's speed, in billions of operations a second."""
        return self.workload.flops / self.seconds / 1e9

    @property
    def disturbed(self) -> bool:
        """Whether `seconds` is unreliable, because the machine was busy whenever it was taken."""
        return self.best.disturbed

    @property
    def disturbed_trials(self) -> int:
        """How many trials have a time that is marked as disturbed."""
        return sum(record.disturbed for record in self.history)

    @property
    def fastest_trial_seconds(self) -> float:
        """The shortest time of any trial. It is partly luck, so `seconds` is usually longer."""
        return min(record.seconds for record in self.history)

    @property
    def relaxed(self) -> bool:
        """Whether the winner uses an algorithm that rounds differently, as Winograd's does."""
        return self.best.is_relaxed

    @property
    def could_relax(self) -> bool:
        """Whether `rules="relaxed"` offers such an algorithm, and no trial has tried one."""
        is_untried = not any(record.is_relaxed for record in self.history)
        return is_untried and can_relax(self.workload, self.best.target)

    def _timing_note(self) -> str:
        if self.disturbed:
            return "disturbed by other work on the machine, so the true time is probably shorter"
        if not self.best.retimed:
            return "from its trial alone; other work disturbed the longer timing of the finalists"
        which = "the luckiest" if self.fastest_trial_seconds <= self.seconds else "one"
        return (
            "from a second, longer timing of the finalists; the fastest trial's "
            f"{self.fastest_trial_seconds * 1e6:,.2f} µs was {which} of many short ones"
        )

    @property
    def failures(self) -> dict[str, int]:
        """How many trials failed, by cause."""
        return dict(Counter(record.status for record in self.history if not record.ok))

    @printable
    def __str__(self) -> str:
        return "\n".join([
            str(self.schedule),
            "",
            f"workload  {self.workload} on {self.best.target}",
            f"best      {self.seconds * 1e6:,.2f} µs, {self.gflops:,.1f} GFLOP/s",
            f"timing    {self._timing_note()}",
            f"trials    {len(self.history)}, of which {self.new_trials} are new",
            f"failures  {failure_causes(self.history) or 'none'}",
            *_disturbance_lines([self]),
            *_relaxed_lines([self], "this workload"),
        ])  # fmt: skip

    def __repr__(self) -> str:
        return f"<TuneResult of {self.workload}: {self.seconds:.3g} s, {len(self.history)} trials>"


def _disturbance_lines(results: Sequence[TuneResult]) -> list[str]:
    count = sum(len(worth_retiming(each.history)) for each in results)
    advice = "run again on a calm machine, with a database, to take them again"
    return [f"disturbed {count} of the trials' times; {advice}"] if count else []


def _relaxed_lines(results: Sequence[TuneResult], subject: str | None = None) -> list[str]:
    """Says which winners are relaxed, and where relaxed rules would apply."""
    lines = []
    if count := sum(each.relaxed for each in results):
        which = subject or f"{count} of the tasks"
        lines.append(f"relaxed   Winograd's algorithm won for {which}; it rounds differently")
    if count := sum(each.could_relax for each in results):
        which = subject or f"{count} of the tasks"
        lines.append(
            f'hint      further trials under rules="relaxed" (--rules relaxed) would try '
            f"Winograd's algorithm for {which}; it is often twice as fast, but rounds differently"
        )
    return lines


@dataclass(frozen=True)
class TasksResult:
    """The outcome of `tune_tasks`. Printing it shows a table of the tasks.

    Attributes:
        name: The model's name.
        target: What the kernels were tuned for.
        tasks: The distinct tasks.
        results: The result of each of `tasks`, or None where no kernel worked.
        failed: The cause of failure of each task that has no kernel.
        history: The trials of all the tasks in order, starting with those of earlier runs.
        new_trials: How many of the trials this run made.
        queries: How many candidates the cost model scored in this run.
    """

    name: str
    target: Target
    tasks: list[Task]
    results: list[TuneResult | None]
    failed: dict[Task, str]
    history: list[Record]
    new_trials: int
    queries: int

    @property
    def seconds(self) -> float:
        """The sum of each winner's time times its task's count; infinite if a task has none."""
        pairs = zip(self.tasks, self.results, strict=True)
        return sum(task.count * (each.seconds if each else math.inf) for task, each in pairs)

    @property
    def disturbed(self) -> bool:
        """Whether `seconds` is unreliable, because the machine was busy when a winner was timed."""
        return any(each.disturbed for each in self.results if each)

    @printable
    def __str__(self) -> str:
        times = [each.seconds if each else math.inf for each in self.results]
        lacking = f", without the {len(self.failed)} that have no kernel" * bool(self.failed)
        total = total_seconds(self.tasks, times)
        return "\n".join([
            task_table(self.tasks, times, self.history),
            "",
            f"tasks     {len(self.tasks)} of {self.name}, on {self.target}",
            f"in all    {total * 1e6:,.2f} µs{lacking}",
            f"timing    {_DISTURBED if self.disturbed else _RETIMED}",
            f"trials    {len(self.history)}, of which {self.new_trials} are new",
            *(f"failed    {task.workload}: {cause}" for task, cause in self.failed.items()),
            *_disturbance_lines([each for each in self.results if each]),
            *_relaxed_lines([each for each in self.results if each]),
        ])  # fmt: skip

    def __repr__(self) -> str:
        return f"<TasksResult of {self.name}: {self.seconds:.3g} s, {len(self.history)} trials>"
