"""From a `Schedule` to a compact graph, and from the graph's steps back to the schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.backends import BACKENDS
from metaschedule.codegen.compact import forms, graph, terms
from metaschedule.codegen.compact.names import Json, word
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BOOL, BYTES, INDEX, accumulator_type
from metaschedule.codegen.language.expr import TRANSCENDENTAL, Expr, Reducer, walk
from metaschedule.codegen.language.words import DOTS, WORD
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import stage as state
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.schedule.index_map import IndexMap
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import LAUNCH_CYCLES, Target
from metaschedule.common.native.image import Image
from metaschedule.common.native.marks import compiled

_INSTRUCTIONS = {  # on vectors, for each operation. Any other takes one
    "div": 9, "sqrt": 12, "exp": 15, "log": 24, "tanh": 36, "erf": 40, "floordiv": 40, "mod": 40,
    "log1p": 40, "expm1": 32, "sin": 80, "cos": 80, "pow": 130, "max": 2, "min": 2,
    "select": terms.SELECT_COST, "load": 0, "const": 0, "tuple": 0, "field": 0, "operand": 0,
    WORD: 0,
    "transform": 0.125,  # its rows share their sums, so loads and stores set its pace
}  # fmt: skip
_OPERATIONS = {name: 1 << n for n, name in enumerate(terms.OPERATIONS)}
_OPERATIONS |= dict.fromkeys(TRANSCENDENTAL, terms.TRANSCENDENTAL) | dict.fromkeys(DOTS, terms.MUL)
_KINDS = {state.SERIAL: graph.SERIAL, state.PARALLEL: graph.PARALLEL}
_KINDS |= {state.VECTOR: graph.VECTOR, state.UNROLL: graph.UNROLL}


def image(value: Any) -> Any:
    """An `Image`, typed so that it may stand for its object inside another."""
    return Image(value)


@lru_cache(maxsize=4096)
def name(text: str) -> Any:
    return image(word(text))


spelled = lru_cache(maxsize=4096)(word)  # for where Python reads the name too


def _form(form: Affine, levels: Mapping[Var, int]) -> forms.Form:
    made = forms.constant(form.const)
    for atom, k in form.terms.items():
        if isinstance(atom, Part):
            made.add(forms.part(_form(atom.arg, levels), atom.by, atom.is_quotient), k)
        else:
            made.add(forms.variable(levels[atom.vars[0]], atom.hi + 1), k)
    return made


def _cost(node: Expr) -> float:
    return 0.0 if node.dtype in (INDEX, BOOL) else float(_INSTRUCTIONS.get(node.op, 1))


def _combining(given: Definition) -> float:
    combined = walk(given.reducer.combine) if isinstance(given.reducer, Reducer) else ()
    return sum(map(_cost, combined), 0.0)


def instructions_of(given: Definition) -> float:
    """Its compact form's `instructions`, without the cost of making that."""
    multiplies = not given.ops.isdisjoint(("mul", *DOTS))
    reducing = terms.reducing_cost(given.reducer == "add", multiplies)
    return sum(map(_cost, given.nodes)) + _combining(given) + reducing * bool(given.reducer)


def _term(definition: Definition, levels: Mapping[Var, int]) -> terms.Node:
    made: dict[Expr, terms.Node] = {}
    for each in definition.nodes:
        args = [made[arg] for arg in each.args]
        node = terms.Node(_OPERATIONS.get(each.op, terms.OTHER), args, _cost(each))
        node.is_bool = each.dtype == BOOL
        if each.op in ("index", "test"):
            node.form = _form(each.value, levels)
        elif all(arg.identity for arg in args):
            node.identity = id(each)
        if each.op == "load":
            node.tensor = spelled(each.value)
        elif each.op in ("const", "field"):
            node.value = int(each.value if each.op == "field" else bool(each.value))
        made[each] = terms.summarised(node)
    return made[definition.term]


def compact_definition(given: Definition) -> terms.Definition:
    levels = {axis: -1 - n for n, axis in enumerate(given.axes + given.reduce_axes)}
    made = terms.Definition(
        [name(each) for each in given.axis_names], list(given.shape), list(given.reduce_shape),
        BYTES[given.dtype], BYTES[accumulator_type(given.dtype)], _term(given, levels),
        [_form(each, levels) for each in given.where],
    )  # fmt: skip
    if given.reducer:
        made.reducer = terms.ADD if given.reducer == "add" else terms.OTHER
    if isinstance(given.reducer, Reducer):
        made.combining = _combining(given)
        made.start = _OPERATIONS.get(given.reducer.identity.op, terms.OTHER)
    if given.scatter:
        made.stored_shape = list(given.scatter.shape)
        made.stored_at = [_form(each, levels) for each in given.scatter.indices]
    if given.states:
        made.states = [spelled(each).key for each in given.states]
    return terms.defined(made)


_images: WeakKeyDictionary[Definition, Any] = WeakKeyDictionary()


def definition_of(given: Definition) -> Any:
    """The `Image` of its compact form."""
    return _images.get(given) or _images.setdefault(given, image(compact_definition(given)))


@lru_cache(maxsize=64)
def _rates(target: Target) -> Any:
    hertz, multiply_adds, *fill_bytes, launch = map(float, target.expected_rates)
    speed = hertz * multiply_adds / (target.hertz * target.vector_pipes)
    # A launch's cost varies fivefold as a virtual machine's cores move, so it is only half trusted.
    launch = (launch * LAUNCH_CYCLES) ** 0.5
    return image(graph.Rates(hertz, multiply_adds, fill_bytes, launch, speed))


def machine_of(target: Target) -> graph.Machine:
    return graph.Machine(
        int(target.vector_bytes), int(target.registers), int(target.parallel_units),
        int(target.vector_pipes), [int(size) for size in target.on_chip_bytes],
        [float(target.bytes_per_cycle(n)) for n in range(4)], _rates(target),
    )  # fmt: skip


@lru_cache(maxsize=1024)
def _program(workload: Workload, target: Target) -> Any:
    nothing = terms.literal(False)
    tensors, constants = [], set(workload.constants if BACKENDS[target.backend].precomputes else ())
    for tensor, text in workload.names.items():
        width, wide = BYTES[tensor.dtype], BYTES[accumulator_type(tensor.dtype)]
        stored = terms.Definition([], list(tensor.shape), [], width, wide, nothing, [])
        tensors.append(graph.Stage(spelled(text), stored, [], [], [], scheduled=False))
        tensors[-1].is_ahead = tensor in constants
    limit = float(target.roofline_seconds(workload))
    return image(graph.Program(machine_of(target), graph.table_of(tensors), bool(constants), limit))


@lru_cache(maxsize=4096)
def _loop(loop: state.Loop, slot: int, axes: tuple[str, ...]) -> Any:
    feeds = sum(1 << n for n, axis in enumerate(axes) if axis in loop.feeds)
    kind, factor = _KINDS.get(loop.kind, graph.OTHER_KIND), loop.unroll_factor or 0
    return image(graph.Loop(name(loop.name), slot, feeds, loop.spatial, loop.reduces, kind, factor))


@lru_cache(maxsize=1024)
def _loops(loops: state.Loops, names: tuple[str, ...], rank: int) -> tuple[Any, Any]:
    """A stage's loops, and the keys of the names that they have had. `names` are by slot."""
    slots = {each: n for n, each in enumerate(names)}
    made = [_loop(loop, slots[loop.name], names[:rank]) for loop in loops]
    return image(made), image([spelled(each).key for each in loops.taken])


@lru_cache(maxsize=1024)
def _relation(whole: int, parts: tuple[int, ...], factors: tuple[int, ...]) -> Any:
    return image(graph.Relation(whole, list(parts), list(factors)))


def _window(nests: LoopNest, stage: str) -> graph.Window | None:
    nest, (box, outer, _) = nests[stage], nests.storage(stage)
    levels = {var: n for n, (var, _) in enumerate(nest.outer)}
    stored = graph.Box([_form(each, levels) for each in box.base], list(box.extents))
    return nest.window and graph.Window(
        float(nest.window.share), len(nest.guards), stored, len(outer)
    )


def _stage(given: state.Stage) -> graph.Stage:
    definition, relations = given.definition, []
    slots = {each: n for n, each in enumerate(definition.axis_names)}
    for each in given.relations:
        if isinstance(each, state.Split):
            parts = tuple([slots.setdefault(child, len(slots)) for child in each.children])
            relations.append(_relation(slots[each.parent], parts, each.extents))
        else:
            whole = slots.setdefault(each.fused, len(slots))
            relations.append(_relation(whole, tuple([slots[part] for part in each.parts]), ()))
    loops, taken = _loops(given.loops, tuple(slots), len(definition.axes))
    return graph.Stage(name(given.name), definition_of(definition), loops, relations, taken)


def graph_of(nests: LoopNest, target: Target) -> graph.Graph:
    """It is to be put in an `Image`, of which compiled code takes a `copy`."""
    given = nests.graph
    stages = {text: _stage(each) for text, each in given.stages.items()}
    for rank, (text, each) in enumerate(given.stages.items()):
        made = stages[text]
        made.rank, made.is_output = rank, text in given.outputs
        if place := each.attachment:
            made.host, made.after = stages[place.host], place.after
            made.depth = given.stages[place.host].position(place.loop) + 1
        if each.init_before:
            made.init_depth = each.position(each.init_before)
        if each.settings.rolls:
            made.window = _window(nests, text)
    return graph.Graph(_program(given.workload, target), list(stages.values()))


def exported(nests: LoopNest, target: Target) -> Any:
    """The `Image` of its graph, which rules, postprocessors and features share."""
    key = exported, target
    return nests.memo.get(key) or nests.memo.setdefault(key, image(graph_of(nests, target)))


@compiled
def write_steps(steps: list[graph.Step], text: Json) -> None:
    """Writes a list of what `replay` takes."""
    text.put(word("["))
    for step in steps:
        text.put(word("["))
        for each in [step.primitive, step.stage] + step.names:
            text.string(each)
        for number in step.numbers:
            text.integer(number)
        text.close(word("]"))
    text.close(word("]"))


@lru_cache(maxsize=512)
def _index_map(numbers: tuple[int, ...]) -> IndexMap:
    """From the fields of each `Dimension`, one after another."""
    dimensions = list(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))
    return IndexMap.of(
        lambda *i: [
            i[old] if not by else i[old] // by if is_quotient else i[old] % by
            for old, by, is_quotient in dimensions
        ],
        len(set(numbers[::3])),
    )


def replay(schedule: Schedule, step: Sequence[Any]) -> None:
    """Takes a step of a compact graph on the schedule that it was exported from."""
    primitive, stage, *arguments = step
    if primitive == "split_levels":
        schedule[stage].split(arguments[0], factors=arguments[1:])
    elif primitive == "rfactor":
        schedule.rfactor(stage, *arguments)
    elif primitive == "cache_write":
        schedule.cache_write(stage, "global")
    elif primitive == "pack":
        copy = schedule.cache_read(arguments[0], "global", [stage])
        schedule[copy].transform_layout(_index_map(tuple(arguments[1:])))
    else:
        getattr(schedule[stage], primitive)(*arguments)
