"""The compiler's entry points as users have them: they also take a workload as its string."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self

from metaschedule.codegen.backends import as_target, lowered
from metaschedule.codegen.cpu.foreign import admit
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.tensor import checked_name
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import schedule as compiler
from metaschedule.codegen.schedule.intrinsic import Intrinsic
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError
from metaschedule.workloads.names import as_workload


class Schedule(compiler.Schedule):
    """How a workload is computed. `s["C"]` gives a stage's primitives; `print(s)` the loop nest.

    Stages, tensors and loops go by name. An illegal primitive raises `ScheduleError` and changes
    nothing.

    Args:
        workload: A workload, or its string, such as `"matmul(m=64, n=64, k=64)"`.

    Raises:
        InputError: If the string names no workload.
    """

    def __init__(self, workload: Workload | str) -> None:
        super().__init__(as_workload(workload))

    @classmethod
    def from_json(cls, workload: Workload | str, text: str | bytes) -> Self:
        """Replays a trace on a fresh schedule.

        Args:
            workload: A workload, or its string.
            text: What `trace.to_json()` gave.

        Returns:
            The schedule after the trace's last step.

        Raises:
            InputError: If the text is not a trace.
            ScheduleError: If a step is illegal on this workload.
        """
        return super().from_json(as_workload(workload), text)


class Scheduled(Protocol):
    """A candidate, a record, or anything else that has a schedule."""

    @property
    def schedule(self) -> Schedule: ...


def build(schedule: Schedule | Scheduled | Workload | str, target: Target | str = "cpu") -> Kernel:
    """Compiles a schedule. Any frozen target builds on any machine.

    Args:
        schedule: A schedule; a candidate or a record, whose schedule is taken; or a workload or
            its string, which is compiled with its loops as they are written.
        target: A target, or its name.

    Returns:
        The kernel, which is called like a function.

    Raises:
        InputError: If a string names no workload or no target.
        ScheduleError: If the schedule uses what the target lacks, or passes one of its limits.
    """
    source: Any = getattr(schedule, "schedule", schedule)
    given = source if isinstance(source, Schedule) else Schedule(source)
    kernel = lowered(given, as_target(target))
    kernel.compile()
    return kernel


class TensorIntrinsic(Intrinsic):
    """A workload of one stage, and LLVM IR that computes it, for `tensorize` on a CPU.

    ```text
    for i_1: for j_1: for k_1: C[i, j] += A[i, k] * B[k, j]
        →    tile(&A[i, k], 64, &B[k, j], 32, &C[i, j], 32)
    ```

    If this machine can run the code, it is run at once and compared with the workload.

    Args:
        workload: What one call computes, as a workload or its string.
        code: LLVM IR that defines `void @<name>`. For each input and then the result, it takes a
            `ptr`, and the `i64` stride in elements of each dimension but the last, which is
            contiguous. A reduction goes on from what the result holds.
        name: The name of that function.
        requires: LLVM's names for the instruction sets that the code needs.

    Raises:
        InputError: If the code is malformed, gives a wrong result, or writes outside its result.
    """

    def __init__(
        self, workload: Workload | str, code: str, name: str, requires: str | Sequence[str] = ()
    ) -> None:
        needs: Any = requires if isinstance(requires, list | tuple) else [requires]
        if not all(isinstance(each, str) for each in (code, *needs)):
            raise InputError("an intrinsic's code is LLVM IR as text, and `requires` lists names")
        sets = tuple(each.strip().lower().removeprefix("+") for each in needs)
        text = "\n".join(code.removeprefix("\ufeff").splitlines()) + "\n"
        super().__init__(as_workload(workload), text, checked_name(name), sets)
        admit(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorIntrinsic, (self.workload, self.code, self.name, self.requires)
