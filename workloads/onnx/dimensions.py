"""Sets the symbolic dimensions of a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from metaschedule.codegen.language.tensor import MAX_ELEMENTS
from metaschedule.common.errors import InputError, one_of, whole_number


def _symbolic(value: onnx.ValueInfoProto) -> dict[int, str]:
    """The names of the dimensions that have no extent. An unnamed one is `input:position`."""
    return {
        n: str(dim.dim_param).strip("?") or f"{value.name}:{n}"
        for n, dim in enumerate(value.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value") or dim.dim_value < 0
    }


def checked_extents(inputs: Sequence[onnx.ValueInfoProto], dims: object) -> dict[str, int]:
    """Checks the user's `dims`, and returns them under the names that the model uses."""
    if not isinstance(dims, Mapping):
        raise InputError(f'dims must be a mapping, as in {{"batch": 1}}, got {dims!r}')
    owners = {name: value.name for value in reversed(inputs) for name in _symbolic(value).values()}
    spellings = {"".join(name.split()): name for name in owners}
    extents: dict[str, int] = {}
    for given, extent in dims.items():
        if not owners:
            raise InputError(f"the dimension {given!r} is set, but the model's shapes are fixed")
        name = given if given in owners else spellings[one_of("dimension", given, spellings)]
        number = whole_number(f"the dimension {name!r}", extent, least=0)
        if number > MAX_ELEMENTS:
            raise InputError(f"the dimension {name!r} is {number}; the limit is 2^40")
        if extents.setdefault(name, number) != number:
            raise InputError(f"the dimension {name!r} is set to {extents[name]} and to {number}")
    if unset := [name for name in owners if name not in extents]:
        listed = ", ".join(f"{name!r} (of the input {owners[name]!r})" for name in unset)
        raise InputError(
            f"the model has a symbolic dimension left unset: {listed}; set each with "
            "--dim NAME=EXTENT, or with dims={NAME: EXTENT}"
        )
    for value in inputs:
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            raise InputError(f"the model does not state the shape of its input {value.name!r}")
    return extents


def fixed(value: onnx.ValueInfoProto, extents: Mapping[str, int]) -> onnx.TypeProto:
    """The type of `value`, with its symbolic dimensions replaced by `extents`."""
    result = onnx.TypeProto()
    result.CopyFrom(value.type)
    for n, name in _symbolic(value).items():
        dim = result.tensor_type.shape.dim[n]
        dim.Clear()
        if name in extents:
            dim.dim_value = extents[name]
    return result
