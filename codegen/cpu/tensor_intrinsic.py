"""`TensorIntrinsic`: a user's computation and its code, which is tried out when it is made."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from metaschedule.codegen.cpu import foreign, machine
from metaschedule.codegen.language.dtypes import FLOATS, Array
from metaschedule.codegen.language.tensor import Tensor, checked_name
from metaschedule.codegen.language.workload import Workload, as_workload
from metaschedule.codegen.schedule.intrinsic import Intrinsic, trusted
from metaschedule.codegen.target import host
from metaschedule.common.errors import InputError
from metaschedule.common.resources import require_memory

MARGIN = 64  # elements before and after each array
_COMBINE: dict[object, Any] = {"add": np.add, "max": np.maximum, "min": np.minimum}


def _spaced(tensor: Tensor, rng: np.random.Generator, signed: bool) -> tuple[Array, Array]:
    """Random values, and a tile among them whose rows are not neighbours."""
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
        code = machine.load(machine.compile_ir(foreign.standing_alone(intrinsic), host()), symbol)
    except RuntimeError as error:
        raise InputError(f"the code of {name} calls what this process lacks: {error}") from None
    rng = np.random.default_rng(0)
    for signed in (False, True):
        pairs = [_spaced(each, rng, signed) for each in workload.inputs + workload.outputs]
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


class TensorIntrinsic(Intrinsic):
    """A workload of one stage, and LLVM IR that computes it, for `tensorize` on a CPU.

        for i_1: for j_1: for k_1: C[i, j] += A[i, k] * B[k, j]
            →    tile(&A[i, k], 64, &B[k, j], 32, &C[i, j], 32)

    `code` defines `void @<name>`. For each input and then the result, it takes a `ptr`, and the
    `i64` stride in elements of each dimension but the last, which is contiguous. A reduction goes
    on from what the result holds. `requires` has LLVM's names for the instruction sets it needs.

    If this machine has those, the code is run at once, and refused unless it agrees.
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
        if not foreign.lacking(self, host()):
            _try_out(self)
        trusted.add(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorIntrinsic, (self.workload, self.code, self.name, self.requires)
