"""Fits the values of a workload string to an operator's parameters, by their declared types.

So `'8'` and `1e3` become integers and `yes` becomes true, but only where the parameter is of that
type. One that takes strings, or has no annotation, gets what was written.
"""

from __future__ import annotations

import re
from inspect import Parameter, Signature
from typing import Any

from metaschedule.common.errors import InputError
from metaschedule.workloads.syntax import Call, Dotted, Grouped, Size, parse_value, unquoted

_FLAGS = {"yes": True, "y": True, "on": True, "no": False, "n": False, "off": False}
_SEQUENCE_TYPES = {"Ints", "Sequence", "Iterable", "tuple", "list", "Tuple", "List"}
_MAX_LENGTH = 100  # characters in an integer on the command line
_LARGEST_EXACT = 2**53  # a float holds every integer up to this


def _types(parameter: Parameter) -> set[str]:
    """Returns the type names in a parameter's annotation, without evaluating it."""
    declared = parameter.annotation
    if declared is parameter.empty:
        # A default such as 1 does not rule out 0.5 or a word, but true or false makes a flag.
        declared = bool if isinstance(parameter.default, bool) else ""
    names = set(re.findall(r"\w+", declared.__name__ if type(declared) is type else str(declared)))
    return (names | {"int"} if "Ints" in names else names) - {"None", "typing", "Optional"}


def _converted(name: str, value: Any, types: set[str]) -> Any:
    if isinstance(value, str) and "str" not in types and types & {"int", "float", "bool"}:
        value = parse_value(value)
        if isinstance(value, str) and "bool" in types:
            value = _FLAGS.get(value, value)
    if isinstance(value, Size) and types == {"int"}:
        raise InputError(f"{name} takes one integer, and {value!r} is {len(value)} of them")
    if isinstance(value, Grouped) and types & _SEQUENCE_TYPES:
        raise InputError(
            f"{name}={value:,} could be one number or several; write {name}={value:d} or "
            f"{name}=({f'{value:,}'.replace(',', ', ')})"
        )
    if isinstance(value, tuple):
        return tuple(_converted(name, each, types) for each in value)
    if isinstance(value, float) and "int" in types and "float" not in types:
        if isinstance(value, Dotted):
            raise InputError(
                f"{name}={value:.3f} could be {value:.0f} or {1000 * value:.0f}; write one of those"
            )
        if value.is_integer() and abs(value) <= _LARGEST_EXACT:
            return int(value)
    if isinstance(value, Grouped | Dotted):
        return int(value) if isinstance(value, int) else float(value)
    return value


def parse_integer(name: str, text: str) -> int:
    """Parses an integer as people write it, such as `1,024`, `1_024` or `1e6`."""
    value = _converted(name, unquoted(text.strip()), {"int"}) if len(text) <= _MAX_LENGTH else text
    if type(value) is not int:
        raise InputError(f"{name} must be an integer, got {text!r}")
    return value


def _spread(positional: list[Any], signature: Signature) -> list[Any]:
    """Spreads a leading size over as many required integers, as in `matmul(64x32x16)`."""
    if positional and isinstance(size := positional[0], Size):
        filled = list(signature.parameters.values())[: len(size)]
        if sum(_types(p) == {"int"} and p.default is p.empty for p in filled) == len(size):
            return [*size, *positional[1:]]
    return positional


def arguments_for(call: Call, signature: Signature) -> tuple[list[Any], dict[str, Any]]:
    """Returns the converted positional and named arguments. The caller checks that they bind."""
    parameters = signature.parameters
    in_order = [p for p in parameters.values() if p.kind <= Parameter.VAR_POSITIONAL]
    positional = []
    for n, value in enumerate(_spread(call.positional, signature)):
        if n < len(in_order) or (in_order and in_order[-1].kind is Parameter.VAR_POSITIONAL):
            parameter = in_order[min(n, len(in_order) - 1)]
            value = _converted(parameter.name, value, _types(parameter))
        positional.append(value)
    named = {
        name: _converted(name, value, _types(parameters[name]) if name in parameters else set())
        for name, value in call.named.items()
    }
    return positional, named
