"""The fuzzer's workloads and hand schedules, for tests that do not build them."""

from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

from fuzz import moves
from fuzz.dice import Dice
from fuzz.graphs import Graph
from fuzz.script import Refused, Script, Writer


def _script(rng):
    outcome = SimpleNamespace(applied=Counter(), refused=Counter())
    graph = Graph(Script(lambda lines: None, outcome))
    for _ in range(rng.randint(1, 6)):
        graph.grow(Dice(rng.randbytes(200)))
    lists = [each.name for each in graph.inputs], graph.outputs(graph.stages)
    arguments = ", ".join(f"[{', '.join(names)}]" for names in lists)
    graph.script.define(f"s = ms.Schedule(ms.Workload({arguments}))")
    return graph.script


def workload(rng):
    return _script(rng).schedule.workload


def schedule(rng, names=None):
    """After random moves: those that `fuzz.moves` has under these names, or any for a CPU."""
    script = _script(rng)
    writer = Writer(script)
    weights = {k: v for k, v in moves.MOVES["cpu"].items() if not names or k.__name__ in names}
    for _ in range(rng.randint(3, 25)):
        dice = Dice(rng.randbytes(20))
        with suppress(Refused):
            dice.weighted(weights)(writer, writer[dice.pick(writer.stages)], dice)
    return script.schedule
