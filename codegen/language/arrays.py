"""Callers' tensors as NumPy arrays over the same memory, through DLPack."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError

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


def _copy_error(what: str, given: Any) -> InputError:
    return InputError(
        f"{what} cannot be written, since this {type(given).__name__} hands over a copy of its "
        "memory through DLPack; pass a tensor that shares its memory, or use the returned array"
    )


def _imported(what: str, given: Any, in_place: bool = False) -> Array:
    """With `in_place`, a producer that knows the option is asked to make no copy."""
    view, must_copy = None, False
    if in_place:
        try:
            view = np.from_dlpack(given, copy=False)
        except _REFUSALS as error:  # only a BufferError says that the option was understood
            must_copy = isinstance(error, BufferError)
    try:
        view = np.from_dlpack(given) if view is None else view
    except _REFUSALS as error:
        facts = [
            f"{key} {getattr(given, key)}" for key in ("device", "dtype") if hasattr(given, key)
        ]
        raise InputError(
            f"{what} must be a dense tensor in the CPU's memory, of a dtype that NumPy has; "
            f"got {', '.join([type(given).__name__, *facts])} ({error})"
        ) from None
    if must_copy:
        raise _copy_error(what, given)
    if view.flags.owndata and view.size:  # for a null pointer, NumPy makes up some memory
        raise InputError(
            f"{what} has no memory of its own; this {type(given).__name__} is fake, has been "
            "freed, or wraps other tensors"
        )
    return view


def _unlocked(what: str, given: Any, view: Array) -> Array:
    """NumPy takes all that comes by DLPack before 1.0 as read-only. That protocol has no such
    flag, so its producers refuse to give what must not be written, or give a copy of it."""
    try:
        capsule = given.__dlpack__()
    except _REFUSALS:
        return view
    again = view
    with suppress(*_REFUSALS):  # a wrapper around one capsule has nothing more to give
        again = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    if again.ctypes.data != view.ctypes.data:
        raise _copy_error(what, given)
    layout = view.__array_interface__ | {"data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=view))


def _keeps_writes(what: str, given: Any, view: Array) -> bool:
    """Whether a byte that is changed through `view` shows in the producer's next export.

    It does not if the producer makes a fresh copy each time, or fills one staging buffer again.
    """
    first: Array = np.lib.stride_tricks.as_strided(view, (1,), (view.itemsize,)).view("uint8")
    before = first[0]
    first[0] = ~before
    try:
        again = _imported(what, given, in_place=True)
        return bool(again.ctypes.data == view.ctypes.data and first[0] != before)
    except InputError:  # it lends its memory only once, so it has made no copy for this call
        return True
    finally:
        first[0] = before


def viewed(what: str, given: Any, written: bool = False) -> Array:
    """`what` names the argument in an error."""
    if isinstance(given, np.ndarray) or (isinstance(given, np.generic) and not written):
        return np.asarray(given)
    if not hasattr(given, "__dlpack__"):
        kind = type(given).__name__
        raise InputError(f"{what} must be a NumPy array, got {kind}; a DLPack tensor will do too")
    given = _plain(what, given, written)
    if not written:
        return _imported(what, given)
    torch = sys.modules.get("torch")
    may_copy = not torch or type(given) is not torch.Tensor  # a subclass may export in its own way
    view = _imported(what, given, in_place=may_copy)
    view = view if view.flags.writeable else _unlocked(what, given, view)
    if may_copy and view.flags.writeable and view.size and not _keeps_writes(what, given, view):
        raise _copy_error(what, given)
    if torch and isinstance(given, torch.Tensor):
        torch.autograd.graph.increment_version(given)  # or a backward pass would use what we write
    return view


def overlaps_itself(array: Array) -> bool:
    """Whether a step along some dimension stays within the span of those with shorter steps."""
    span = array.itemsize
    for step, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and step < span:
            return True
        span += step * (extent - 1)
    return False
