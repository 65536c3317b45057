"""Spends a case's dice: makes its graph, plays its moves, and checks the schedule."""

import hashlib
import math
from contextlib import suppress
from functools import cache, lru_cache

import metaschedule as ms
from metaschedule.codegen.backends import require_runnable
from metaschedule.codegen.cuda import plan
from metaschedule.codegen.language.words import byte_product
from metaschedule.codegen.schedule.primitives.binding import half_factors
from metaschedule.codegen.schedule.primitives.winograd import convolution

from . import corners, gpu_moves
from .chains import fuse_chains, may_have_chain
from .checks import TooLarge
from .data import Inexact, samples
from .dice import Dice
from .graphs import Graph
from .moves import MOVES, OPENINGS, to_dot, winograd
from .script import Code, Refused, Script, Writer, primitive_of

TARGETS = {
    "cpu": ("cpu", "cpu", "x86-avx2", "x86-avx2", "cpu-128"),
    "cuda": ("cuda:sm_80", "cuda:sm_90"),
}
MAX_ITERATIONS = {"cpu": 1_000_000, "cuda": 30_000}
MAX_LINES = (400, 400, 400, 400, 700, 700, 2000)  # of IR, by which LLVM's time goes
LINES_PER_OPERATION = 4
BAD = (
    "None", "0", "-1", "2**40", "2**70", "1.5", "True", "''", "'nothing'", "'i'", "'x0'", "b'i'",
    "[]", "['i']", "[0]", "[None, 2, 2]", "[[]]", "(2, 2, 2**40)", "{}", "s", "float('nan')",
    "lambda: 0", "lambda *a: a[:1]", "lambda *a: None", "lambda *a: [n * n for n in a]",
    "lambda *a: [n // 0 for n in a]", "lambda *a: [n % -2 for n in a]", "lambda *a: [*a, 0.5]",
)  # fmt: skip


@cache
def _runnable(target):
    try:
        require_runnable(ms.target(target))
    except ms.InputError:
        return target if target.startswith("cuda") else "cpu"
    return target


@lru_cache(maxsize=2)
def _graph(stages, note):
    """The script up to a fresh schedule. Stages are left off the end until all are exact."""
    graph = Graph(Script(note, None))
    ends = []
    for data in stages:
        graph.grow(Dice(data))
        ends.append((len(graph.script.lines), len(graph.inputs), len(graph.stages)))
    for lines, inputs, computed in reversed(ends):
        script = Script(note, None, graph.script.lines[:lines], graph.script.names)
        lists = [e.name for e in graph.inputs[:inputs]], graph.outputs(graph.stages[:computed])
        arguments = ", ".join(f"[{', '.join(names)}]" for names in lists)
        promise = ".in_model(finite_constants=True)" * (lines % 3 > 0)
        script.define(f"s = ms.Schedule(ms.Workload({arguments}){promise})")
        script.about_to_check("cpu")
        with suppress(Inexact):
            samples(script.schedule.workload)
            return script
    return None


def _copies(loops):
    """About how often the code repeats the statement under these loops."""
    copies, vectors = 1, [var for var, loop in loops if loop.kind == "vectorize" and var.hi]
    for var, loop in loops:
        if var in vectors:
            copies *= min(-(-var.extent // 4) if len(vectors) == 1 else var.extent, 8)
        elif loop.kind in ("unroll", "vthread"):
            copies *= min(loop.unroll_factor or var.extent, var.extent)
    return copies


def _is_affordable(schedule, backend, max_lines):
    iterations = code = 0
    for nest in schedule.nests.all():
        loops = (*nest.outer, *nest.loops)
        warp = 16**2 if any(loop.kind == "mma" for _, loop in loops) else 1
        iterations += math.prod([var.extent for var, _ in loops]) // warp
        iterations += math.prod(nest.stage.definition.stored_shape)
        iterations += sum(factor for _, factor, _ in nest.stage.settings.alignments)
        code += _copies(loops) * len(nest.stage.definition.nodes)
    return iterations <= MAX_ITERATIONS[backend] and code * LINES_PER_OPERATION <= max_lines


def _launches(schedule, target):
    try:
        for launch in plan.launches(schedule.nests) if target.startswith("cuda") else ():
            plan.check_limits(launch, ms.target(target))
    except ms.ScheduleError:
        return False
    return True


def _spoiler(dice):
    def spoil(values):
        at = dice.between(0, max(len(values) - 1, 0))
        return [Code(dice.pick(BAD)) if n == at else each for n, each in enumerate(values)]

    return spoil


def _plays(case, script, dice):
    """Each move with its arguments, chosen when the one before has been played."""
    s = Writer(script)
    if case.backend == "cpu" and may_have_chain(script.schedule) and dice.chance(0.6):
        yield fuse_chains, script, dice
    for name, stage in script.schedule.graph.stages.items() if not script.schedule.trace else ():
        if case.backend == "cuda" and half_factors(stage.definition) and dice.chance(0.6):
            yield gpu_moves.on_tensor_cores, s, s[name], dice
        elif byte_product(stage.definition) and dice.chance(0.7):
            yield to_dot, s, s[name], dice
        elif name in s.stages and convolution(s.graph, s.graph.stages[name]) and dice.chance(0.7):
            yield winograd, s, s[name], dice
        elif stage.definition.reduce_axes and dice.chance(0.4):
            yield dice.weighted(OPENINGS[case.backend]), s, s[name], dice
    name = None
    for dice in map(Dice, filter(any, case.moves)):
        move = dice.weighted(MOVES[case.backend])
        if name not in s.stages or dice.chance(0.6):
            name = dice.pick(s.stages)
        writer = Writer(script, _spoiler(dice)) if dice.chance(0.06) else s
        yield move, writer, writer[name], dice


def run(case, note, outcome):
    """A move is taken back if the kernel would be slow to check, and mostly if it cannot launch.
    A schedule that is refused, or is too large, is tried again without its last moves."""
    if not (graph := _graph(case.stages, note)):
        return
    script, dice = Script(note, outcome, graph.lines, graph.names), Dice(case.opening)
    marks = [graph.mark()]
    script.return_to(marks[0])
    target, max_lines = _runnable(dice.pick(TARGETS[case.backend])), dice.pick(MAX_LINES)
    max_lines += 30 * len(script.schedule.stages)
    careless = dice.chance(0.05)
    for move, *arguments in _plays(case, script, dice):
        max_lines += 2000 * (move in (gpu_moves.on_tensor_cores, to_dot))
        max_lines += 4000 * (move in (winograd, fuse_chains))
        with suppress(Refused):
            move(*arguments)
        if len(script.lines) > marks[-1][1]:
            script.about_to_check(target)
            s = script.schedule
            if _is_affordable(s, case.backend, max_lines) and (careless or _launches(s, target)):
                marks.append(script.mark())
            else:
                script.return_to(marks[-1])
    while True:
        with suppress(TooLarge):
            if script.check(target, max_lines if marks[1:] else math.inf):
                break
            outcome.refused["build"] += 1
        del marks[-1 - len(marks) // 4 :]
        script.return_to(marks[-1])
    text = f"{script.schedule.workload.key}{script.schedule}"
    outcome.checked = target, hashlib.sha256(text.encode()).digest()[:12]
    outcome.corners.update(corners.reached(script.schedule, case.backend))
    outcome.built.update(filter(None, map(primitive_of, script.lines)))
