"""What a parsed call means: a primitive of the `Schedule` API, on stages and loops that exist.

A typed name only ever selects an entry of the tables here.
"""

from __future__ import annotations

import inspect
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from metaschedule.codegen.schedule.handle import StageHandle
from metaschedule.codegen.schedule.index_map import IndexMap
from metaschedule.codegen.schedule.stage import GLOBAL, SCOPES
from metaschedule.codegen.schedule.trace import SCHEDULE_PRIMITIVES, STAGE_PRIMITIVES
from metaschedule.common.errors import InputError, as_tuple, one_of, whole_number
from metaschedule.common.formatting import visible
from metaschedule.envs.space.open.limits import full_extents
from metaschedule.envs.space.open.moves import PRIMITIVES
from metaschedule.envs.tools.syntax import Call, Value, Word, integer_of
from metaschedule.workloads.compiling import Schedule

Variables = Mapping[str, str]
# Rules round a short loop's factor up to a vector or a block of threads. It is cut to the extent.
MAX_PADDED = 1024


def _split(
    s: Schedule, stage: str, loop: str, factor: Any = None, nparts: Any = None, factors: Any = None
) -> tuple[str, ...]:
    if isinstance(factor, list) and factors is None:
        factor, factors = None, factor
    if isinstance(factors, list) and factors[:1] == [None]:  # as TVM marks the outer loop
        factors = factors[1:]
    extent = full_extents(s.graph.stages[stage])[loop]
    for each in (factor, nparts, *as_tuple(factors)):
        if isinstance(each, int) and each > max(2 * extent, MAX_PADDED):
            raise InputError(f"{each} is far more than the {extent} iterations of {loop}")
    return s[stage].split(loop, factor, nparts, factors)


def _fuse(s: Schedule, stage: str, *loops: str) -> object:
    """One loop is fused with the next, as in the open space."""
    if len(loops) != 1:
        return s[stage].fuse(*loops)
    if loops[0] == s[stage].loops[-1]:
        raise InputError(f"{loops[0]} is the innermost loop, and has none to be fused with")
    return PRIMITIVES["fuse"].apply(s, stage, *loops)


def _cache(s: Schedule, stage: str, tensor: str, scope: str = GLOBAL) -> object:
    return PRIMITIVES["cache"].apply(s, stage, tensor, scope)


def _cache_read(s: Schedule, tensor: str, scope: str = GLOBAL, readers: Any = None) -> str:
    stages = s.graph.stages.values()
    all_readers = [each.name for each in stages if tensor in each.definition.sources]
    return s.cache_read(tensor, scope, all_readers if readers is None else readers)


def _cache_write(s: Schedule, stage: str, scope: str = GLOBAL) -> str:
    return s.cache_write(stage, scope)


def _widen(s: Schedule, tensor: str, readers: Any = None) -> str:
    if len(found := as_tuple(readers or s.graph.wiring.readers.get(tensor, []))) != 1:
        raise InputError(f"widen takes a tensor and one stage that reads it, not {len(found)}")
    return s.widen(tensor, found[0])


def _pack(s: Schedule, stage: str, loop: str, factor: int, to: str | None = None) -> object:
    own = s.graph.stages[stage].definition
    axes = own.axis_names[: len(own.axes)]
    source, place = (_find("axis", each, axes) for each in (loop, to or loop))
    return PRIMITIVES["pack"].apply(s, stage, source, whole_number("factor", factor), place)


def _compute_at(s: Schedule, stage: str, host: str, loop: str) -> None:
    s[stage].compute_at(host, loop)


def _reverse_compute_at(s: Schedule, stage: str, host: str, loop: str) -> None:
    s[stage].reverse_compute_at(host, loop)


_METHODS: list[Callable[..., Any]] = [
    StageHandle.reorder, StageHandle.tile, StageHandle.parallel, StageHandle.vectorize,
    StageHandle.unroll, StageHandle.bind, StageHandle.set_scope, StageHandle.compute_inline,
    StageHandle.reverse_compute_inline, StageHandle.compute_root, StageHandle.transform_layout,
    StageHandle.decompose_reduction,
]  # fmt: skip
# Each takes a stage's handle.
_OF_STAGE = {method.__name__: method for method in _METHODS} | {
    "inline": StageHandle.compute_inline, "add_unit_loop": lambda handle: handle.fuse(),
}  # fmt: skip
# Each takes the schedule.
_OF_SCHEDULE: dict[str, Callable[..., Any]] = {
    "split": _split, "fuse": _fuse, "cache": _cache, "cache_read": _cache_read,
    "cache_write": _cache_write, "pack": _pack, "rfactor": Schedule.rfactor,
    "compute_at": _compute_at, "reverse_compute_at": _reverse_compute_at,
    "to_dot": Schedule.to_dot, "widen": _widen,
}  # fmt: skip
_SIGNATURES = {name: inspect.signature(each) for name, each in (_OF_STAGE | _OF_SCHEDULE).items()}
_SCHEDULE_NAMES = ("s", "sch", "sched", "schedule")
_LOOP_PARAMETERS = ("loop", "loops", "names", "x", "y", "to")


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).split()).casefold()


def _matches(typed: str, known: Collection[str]) -> list[str]:
    if typed in known:
        return [str(typed)]
    wanted = _folded(typed)
    return [each for each in known if _folded(each) == wanted]


def _find(what: str, typed: object, known: Collection[str]) -> str:
    """The one of the `known` names that is meant, whatever the letter case and the spaces."""
    if isinstance(typed, str) and len(found := _matches(typed, known)) == 1:
        return found[0]
    raise InputError(f"{visible(repr(typed), 60)} is no {what}; choose from {', '.join(known)}")


def _primitive(typed: str) -> str:
    for name in _SIGNATURES:
        if name.replace("_", "") == typed.replace("_", ""):
            return name
    if typed in ("measure", "undo"):
        raise InputError(f"{typed} is a tool of its own, and cannot be applied")
    if typed in (*STAGE_PRIMITIVES, *SCHEDULE_PRIMITIVES):
        raise InputError(f"the open space has no {typed}")
    raise InputError(f"there is no primitive {visible(typed, 40)}")


class Invocation:
    """Carries out one call on a schedule.

    Attributes:
        stage: The stage that the call is about, once that is known.
        primitive: Its primitive, once that is known.
    """

    def __init__(self, call: Call, schedule: Schedule, variables: Variables) -> None:
        self.call, self.schedule, self.variables = call, schedule, variables
        self.stage: str | None = None
        self.primitive: str | None = None

    def _read(self, typed: Value) -> Value:
        return self.variables.get(typed, typed) if isinstance(typed, Word) else typed

    def _stage(self, typed: Value) -> str:
        typed, graph = self._read(typed), self.schedule.graph
        if isinstance(typed, str) and typed in graph.inputs:
            raise InputError(f"{typed} is an input; the stages are {', '.join(graph.stages)}")
        return _find("stage", typed, graph.stages)

    def _receiver(self) -> str | None:
        """The stage before the primitive. There is none in `s.cache_read(...)`."""
        receiver = self.call.receiver
        if isinstance(receiver, Word) and receiver not in self.variables:
            is_stage = receiver in self.schedule.stages
            is_stage &= receiver != "s" or self.call.primitive not in SCHEDULE_PRIMITIVES
            first, _, rest = receiver.partition(".")
            if first.lower() in _SCHEDULE_NAMES and not is_stage:
                return self._stage(rest) if rest else None
        return None if receiver is None else self._stage(receiver)

    def _means(self, typed: Value, stage: str) -> bool:
        """A loop `c` of the stage `C` comes before that stage in another letter case."""
        name, known = self._read(typed), [stage, *self.schedule[stage].loops]
        return isinstance(name, str) and set(_matches(name, known)) == {stage}

    def _own_stage(self, positional: list[Value], named: dict[str, Value]) -> str:
        """Takes the stage from the arguments, as in `split("C", "i", 8)`, unless it is evident."""
        stages = self.schedule.stages
        if "stage" in named:
            return self._stage(named.pop("stage"))
        if len(stages) == 1 and not (positional and self._means(positional[0], stages[0])):
            return stages[0]
        if not positional:
            raise InputError(f"the call names no stage; the stages are {', '.join(stages)}")
        return self._stage(positional.pop(0))

    def _argument(self, parameter: str, typed: Any, owner: str | None) -> Any:
        """Checks a value by its parameter's name. `owner` is the stage whose loops are meant."""
        typed, graph = self._read(typed), self.schedule.graph
        if parameter in ("loops", "names"):
            flat = [each for item in typed for each in as_tuple(item)]
            return tuple(self._argument("loop", each, owner) for each in flat)
        if parameter in _LOOP_PARAMETERS and owner:
            return _find(f"loop of {owner}", typed, self.schedule[owner].loops)
        if parameter in ("stage", "host"):
            return self._stage(typed)
        if parameter == "readers":
            return [self._stage(each) for each in as_tuple(typed)]
        if parameter == "tensor":
            return _find("tensor", typed, [*graph.inputs, *graph.stages])
        if parameter == "scope":
            return one_of("scope", typed, SCOPES)
        if parameter == "index_map" and not isinstance(typed, IndexMap):
            raise InputError("a layout is a lambda, such as lambda i, j: (j // 8, i, j % 8)")
        if isinstance(typed, list):
            return [self._argument(parameter, each, owner) for each in typed]
        number = integer_of(typed.strip()) if isinstance(typed, str) else None
        return (str(typed) if isinstance(typed, str) else typed) if number is None else number

    def _bound(self, name: str, given: Sequence[Any], named: dict[str, Value]) -> Any:
        signature = _SIGNATURES[name]
        other_names = {"axis": "factor_axis" if name == "rfactor" else "loop", "stage": "host"}
        other_names["reader"] = "readers"
        keywords = {other_names.get(key, key): value for key, value in named.items()}
        try:
            if len(keywords) < len(named):
                raise TypeError("an argument is given twice")
            return signature.bind(*given, **keywords)
        except TypeError as error:
            taken = ", ".join([each for each in signature.parameters if each != "stage"][1:])
            raise InputError(f"{visible(error, 100)}; {name} takes {taken or 'nothing'}") from None

    def run(self) -> tuple[str, ...]:
        """Applies the call to the schedule, and returns the names that the primitive returns.

        Raises:
            InputError: The call names something that does not exist, or has the wrong arguments.
            ScheduleError: The primitive refuses it.
        """
        positional, named = list(self.call.positional), dict(self.call.named)
        self.stage = self._receiver()
        if not self.call.primitive:
            return (self.stage or self._stage(self.call.receiver),)
        self.primitive = name = _primitive(self.call.primitive)
        if name not in ("cache_read", "widen"):
            self.stage = self.stage or self._own_stage(positional, named)
            positional = positional if name in _OF_STAGE else [self.stage, *positional]
        elif self.stage and len(positional) < (2 if name == "widen" else 3):
            named.setdefault("readers", self.stage)
        first = self.schedule[str(self.stage)] if name in _OF_STAGE else self.schedule
        bound = self._bound(name, [first, *positional], named)
        for parameter, typed in list(bound.arguments.items())[1:]:
            owner = bound.arguments.get("host", self.stage)
            bound.arguments[parameter] = self._argument(parameter, typed, owner)
        result = (_OF_STAGE | _OF_SCHEDULE)[name](*bound.args, **bound.kwargs)
        return as_tuple(result or ())
