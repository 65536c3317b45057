"""Tries out the code of a user's tensor intrinsic against its workload."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from metaschedule.codegen.cpu import foreign, machine
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.language.dtypes import FLOATS, Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.schedule.intrinsic import Intrinsic, trusted
from metaschedule.common.errors import InputError
from metaschedule.common.resources import require_memory

MARGIN = 64  # elements before and after each array
_COMBINE: dict[object, Any] = {"add": np.add, "max": np.maximum, "min": np.minimum}


def _strided_tile(tensor: Tensor, rng: np.random.Generator, signed: bool) -> tuple[Array, Array]:
    """Returns random memory, and a tile inside it that has gaps between its rows."""
    wider = [extent + int(rng.integers(1, 4)) for extent in tensor.shape]
    values = rng.integers(1, 9, int(np.prod(wider)) + 2 * MARGIN)
    if signed and tensor.dtype in ("int8", "uint8"):
        values = rng.integers(0, 256, values.size)
    elif signed:
        values *= rng.choice([-1, 1], values.size)
    memory = (values / 4 if tensor.dtype in FLOATS else values).astype(tensor.dtype)
    corner: Any = (*map(slice, tensor.shape), ...)
    return memory, memory[MARGIN:-MARGIN].reshape(wider)[corner]


def _try_out(intrinsic: Intrinsic) -> None:
    workload, symbol, name = intrinsic.workload, foreign.symbol_of(intrinsic), intrinsic.name
    require_memory(name, 16 * workload.nbytes)
    try:
        code = machine.load(machine.compile_ir(foreign.standalone_ir(intrinsic), host()), symbol)
    except RuntimeError as error:
        raise InputError(f"the code of {name} calls what this process lacks: {error}") from None
    rng = np.random.default_rng(0)
    for signed in (False, True):
        pairs = [_strided_tile(each, rng, signed) for each in workload.inputs + workload.outputs]
        *inputs, result = tiles = [tile for _, tile in pairs]
        before, old = [memory.copy() for memory, _ in pairs], result.copy()
        wanted = workload.reference(*inputs)
        if reducer := intrinsic.definition.reducer:
            wanted = _COMBINE[reducer](old, wanted)
        args = [n for e in tiles for n in (e.ctypes.data, *np.array(e.strides[:-1]) // e.itemsize)]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(args))(code[symbol])(*map(int, args))
        slack = 4e-3 * (result.dtype.kind == "f")
        got, result[...] = result.copy(), old
        if not all(map(np.array_equal, before, [memory for memory, _ in pairs])):
            raise InputError(f"the code of {name} writes outside its result")
        if (wrong := ~np.isclose(got, wanted, slack, slack, equal_nan=True)).any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            held = f", since it held {old[at]} and the code must go on from that" if reducer else ""
            raise InputError(
                f"the code of {name} is not its workload: result{list(map(int, at))} is {got[at]}, "
                f"and should be {wanted[at]}{held}"
            )


def admit(intrinsic: Intrinsic) -> None:
    """Lets kernels call the intrinsic's code. If this machine can run it, it must first agree."""
    if not foreign.missing_features(intrinsic, host()):
        _try_out(intrinsic)
    trusted.add(intrinsic.digest)
