"""The observation `"text"`: the task, the schedule so far and the question, as a prompt."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from gymnasium import spaces
from gymnasium.vector import utils

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import printer
from metaschedule.codegen.schedule.stage import initial_graph
from metaschedule.codegen.target import KIB, CudaTarget, Target
from metaschedule.common.errors import InputError
from metaschedule.common.formatting import counted
from metaschedule.envs.episode import Episode
from metaschedule.envs.remembering import remembered
from metaschedule.envs.render import described_effect
from metaschedule.envs.space.draft import Decision
from metaschedule.envs.space.open.moves import PRIMITIVES
from metaschedule.envs.space.open.position import topic_of
from metaschedule.envs.space.open.rule import OTHER, is_part_of_move, moves_left

MAX_LENGTH = 2**17
MAX_DEFINITION = MAX_LENGTH // 4
CHARACTERS = "\n" + "".join(map(chr, range(32, 127)))
_OUTSIDE = re.compile("[^\n -~]")
_QUESTIONS = {
    "primitive": "Which primitive is applied next?",
    "stage": "To which stage?",
    "loop": "Which loop?",
    "to": "To the place of which loop?",
    "factor": "By what factor?",
    "host": "Inside which stage?",
    "tensor": "Which tensor is copied? The stage's own name stands for its results.",
    "scope": "In which memory?",
    "axis": "At which position does the new axis go?",
    "tag": "To which index?",
}


class PromptSpace(spaces.Text):
    """A `Text` space that works in Gymnasium's `AsyncVectorEnv`.

    That reads its shared memory only once, and counts on the result being a view. For a plain
    `Text` it is a copy, so every observation would be the same.
    """


class _SharedTexts(Sequence[str]):
    """A view of shared memory. Its deep copy, which the vectoriser returns, is a tuple."""

    def __init__(self, memory: Sequence[Any]) -> None:
        self.memory = memory

    def __len__(self) -> int:
        return len(self.memory)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index] if isinstance(index, slice) else self.memory[index].value.decode()

    def __deepcopy__(self, memo: object) -> tuple[str, ...]:
        return tuple(self)


@utils.create_shared_memory.register(PromptSpace)
def _create(space: PromptSpace, n: int = 1, ctx: Any = multiprocessing) -> list[Any]:
    return [ctx.RawArray("c", space.max_length + 1) for _ in range(n)]


@utils.read_from_shared_memory.register(PromptSpace)
def _read(space: PromptSpace, shared_memory: list[Any], n: int = 1) -> Sequence[str]:
    return _SharedTexts(shared_memory)


@utils.write_to_shared_memory.register(PromptSpace)
def _write(space: PromptSpace, index: int, value: str, shared_memory: list[Any]) -> None:
    shared_memory[index].value = value.encode()


def text_space() -> PromptSpace:
    return PromptSpace(MAX_LENGTH, charset=CHARACTERS)


def in_ascii(text: str) -> str:
    """Any other character becomes the escape that Python would write for it."""
    return _OUTSIDE.sub(lambda found: ascii(found[0])[1:-1], text)


def describe_target(target: Target) -> str:
    """One line on the processor, with what matters to a schedule."""
    near, far, shared = (f"{size // KIB:,} KiB" for size in target.on_chip_bytes)
    if isinstance(target, CudaTarget):
        return (
            f"Target: {target}, a GPU with {target.multiprocessors} multiprocessors, warps of 32 "
            f"threads, {far} of shared memory for a block, and {shared} of L2."
        )
    return (
        f"Target: {target}, a CPU with {counted(target.parallel_units, 'core')}. Each has "
        f"{target.registers} vector registers of {8 * target.vector_bytes} bits, {near} of L1 and "
        f"{far} of L2. They share {shared} of L3."
    )


@lru_cache(maxsize=1024)
def _definition(workload: Workload) -> str:
    return "\n".join(f"  {line}" for line in printer.definitions(initial_graph(workload)))


def describe_workload(workload: Workload) -> str:
    """Its name, its inputs and outputs, and a formula for each stage."""
    return f"Workload: {workload}\n{_definition(workload)}"


def admit(workload: Workload) -> None:
    """Raises `InputError` if the definition leaves too little room for the rest."""
    if (length := len(in_ascii(describe_workload(workload)))) > MAX_DEFINITION:
        raise InputError(
            f"the definition of {workload.name:.100} takes {length:,} characters, and the text "
            f"observation allows it {MAX_DEFINITION:,}"
        )


def _question(episode: Episode, decision: Decision) -> Iterator[str]:
    if not is_part_of_move(decision):
        if answers := ", ".join(f"{asked.name} = {each}" for asked, each in episode.answered):
            yield f"Decided: {answers}"
        extent = f", within an extent of {decision.extent}" if decision.extent else ""
        yield f"Question: What is {decision.name} ({decision.kind}{extent})?"
        return
    move, topic = decision.move, topic_of(decision.move)
    yield f"Moves left: {moves_left(episode.space.workload, decision)}"
    if move:
        names = ("stage", *PRIMITIVES[str(move[0])].arguments)
        values = [*move[1:], "?", *["..."] * len(names)]
        yield f"Move: {move[0]}({', '.join(map('{}={}'.format, names, values))})"
    question = _QUESTIONS.get(topic, f"Which {topic}?")
    if decision.name.rpartition(".")[2] not in (topic, "1"):
        question += " Each choice is the least of a range, which the next question narrows."
    yield f"Question: {question}"


def _choices(decision: Decision) -> Iterator[str]:
    """Without hints, a decision has no weights."""
    total = sum(decision.weights or ())
    is_loop = decision.move and topic_of(decision.move) in ("loop", "to")
    for action, choice in enumerate(decision.choices):
        notes = [] if decision.move else described_effect(decision, choice)
        if is_loop and decision.size and isinstance(choice, str):
            notes.append(f"extent {decision.size(choice)}")
        if decision.weights and total:
            notes.append(f"prior {decision.weights[action] / total:.0%}")
        if isinstance(choice, tuple):
            choice = f"one of {', '.join(map(str, choice))}" if len(choice) <= 32 else (
                f"one of {len(choice)}, from {choice[0]} to {choice[-1]}"
            )  # fmt: skip
        elif choice == OTHER and decision.move and topic_of(decision.move) == "factor":
            choice = "another factor"
        yield f"  {action}: {choice}" + (f" ({', '.join(notes)})" if notes else "")


def _shortened(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return f"{text[: room - 100]}\n... ({len(text) - room + 100:,} more characters are left out)"


def _prompt(episode: Episode) -> str:
    space, decision, nests = episode.space, episode.decision, episode.nests
    if (nest := nests.memo.get(_prompt)) is None:
        nest = nests.memo[_prompt] = in_ascii(printer.render(nests).replace(" × ", " x "))
    heading = "Schedule so far:"
    if not decision:
        heading, rejection = "Schedule:", episode.candidate.rejection
        lines = ["The schedule is finished." if rejection is None else f"Rejected: {rejection}"]
    else:
        if not space.rules.incremental:
            heading = "Schedule so far, with neutral answers to the questions still to come:"
        lines = [*_question(episode, decision), *_choices(decision)]
        lines.append("Answer with the number of one choice.")
    head = in_ascii(
        f"{describe_workload(space.workload)}\n{describe_target(space.target)}\n\n{heading}\n"
    )
    tail = _shortened(in_ascii("\n".join(["", "", *lines])), MAX_LENGTH // 2)
    return head + _shortened(nest, MAX_LENGTH - len(head) - len(tail)) + tail


def observe(env: Any) -> str:
    return remembered(_prompt, env.episode)
