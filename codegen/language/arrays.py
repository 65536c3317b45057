"""Callers' tensors as NumPy arrays over the same memory, through DLPack."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language.dtypes import Array

_REFUSALS = (AssertionError, BufferError, RuntimeError, TypeError, ValueError)  # libraries differ


def _plain(what: str, given: Any, written: bool) -> Any:
    """DLPack carries neither PyTorch's gradients nor a negation that it has put off."""
    if getattr(given, "requires_grad", False):
        if written:
            raise InputError(f"{what} requires a gradient, which a kernel cannot give; detach it")
        given = given.detach()
    if hasattr(given, "is_neg") and given.is_neg():
        if written:
            raise InputError(f"{what} is a negated view, which cannot be written")
        given = given.resolve_neg()
    return given


def _unlocked(given: Any, view: Array) -> Array:
    """NumPy takes all that comes by DLPack before 1.0 as read-only. That protocol has no such
    flag, so its producers refuse to give what must not be written."""
    with suppress(*_REFUSALS):
        given.__dlpack__()
        layout = view.__array_interface__ | {"data": (view.ctypes.data, False)}
        return np.asarray(SimpleNamespace(__array_interface__=layout, owner=view))
    return view


def viewed(what: str, given: Any, written: bool = False) -> Array:
    """`what` names the argument in an error."""
    if isinstance(given, np.ndarray) or (isinstance(given, np.generic) and not written):
        return np.asarray(given)
    if not hasattr(given, "__dlpack__"):
        kind = type(given).__name__
        raise InputError(f"{what} must be a NumPy array, got {kind}; a DLPack tensor will do too")
    given = _plain(what, given, written)
    try:
        view = np.from_dlpack(given)
    except _REFUSALS as error:
        facts = [
            f"{key} {getattr(given, key)}" for key in ("device", "dtype") if hasattr(given, key)
        ]
        raise InputError(
            f"{what} must be a dense tensor in the CPU's memory, of a dtype that NumPy has; "
            f"got {', '.join([type(given).__name__, *facts])} ({error})"
        ) from None
    if view.flags.owndata and view.size:  # for a null pointer, NumPy makes up some memory
        raise InputError(
            f"{what} has no memory of its own; this {type(given).__name__} is fake, has been "
            "freed, or wraps other tensors"
        )
    if not written:
        return view
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.Tensor):
        torch.autograd.graph.increment_version(given)  # or a backward pass would use what we write
    return view if view.flags.writeable else _unlocked(given, view)


def overlaps_itself(array: Array) -> bool:
    """Whether a step along some dimension stays within the span of those with shorter steps."""
    span = array.itemsize
    for step, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and step < span:
            return True
        span += step * (extent - 1)
    return False
