"""Views a caller's tensors as NumPy arrays, without a copy, through DLPack.

An output needs more care than an input. Some libraries export a copy, and a result written there
would be lost silently, so `viewed` refuses such a tensor.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError

_DLPACK_ERRORS = (AssertionError, BufferError, RuntimeError, TypeError, ValueError)


def _detached(what: str, given: Any, written: bool) -> Any:
    """Removes PyTorch's gradient and lazy negation, which DLPack cannot carry."""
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
    """Imports a tensor. With `in_place`, a library that supports it is asked not to copy."""
    view, must_copy = None, False
    if in_place:
        try:
            view = np.from_dlpack(given, copy=False)
        except _DLPACK_ERRORS as error:  # only a BufferError says that the option was understood
            must_copy = isinstance(error, BufferError)
    try:
        view = np.from_dlpack(given) if view is None else view
    except _DLPACK_ERRORS as error:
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


def _made_writable(what: str, given: Any, view: Array) -> Array:
    """Returns a writable view of a tensor that came through a DLPack version before 1.0.

    NumPy marks all such tensors read-only. The old protocol has no such flag, so its libraries
    refuse to export what must not be written, or export a copy.
    """
    try:
        capsule = given.__dlpack__()
    except _DLPACK_ERRORS:
        return view
    again = view
    with suppress(*_DLPACK_ERRORS):  # a wrapper around one capsule has nothing more to give
        again = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    if again.ctypes.data != view.ctypes.data:
        raise _copy_error(what, given)
    layout = view.__array_interface__ | {"data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=view))


def _keeps_writes(what: str, given: Any, view: Array) -> bool:
    """Whether a byte written through `view` shows in the next export, so that it is no copy."""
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
    """Returns a NumPy view of `given`. `what` names the argument in error messages."""
    if isinstance(given, np.ndarray) or (isinstance(given, np.generic) and not written):
        return np.asarray(given)
    if not hasattr(given, "__dlpack__"):
        kind = type(given).__name__
        raise InputError(f"{what} must be a NumPy array, got {kind}; a DLPack tensor will do too")
    given = _detached(what, given, written)
    if not written:
        return _imported(what, given)
    torch = sys.modules.get("torch")
    may_copy = not torch or type(given) is not torch.Tensor  # a subclass may export in its own way
    view = _imported(what, given, in_place=may_copy)
    view = view if view.flags.writeable else _made_writable(what, given, view)
    if may_copy and view.flags.writeable and view.size and not _keeps_writes(what, given, view):
        raise _copy_error(what, given)
    if torch and isinstance(given, torch.Tensor):
        torch.autograd.graph.increment_version(given)  # so that autograd notices the write
    return view


def overlaps_itself(array: Array) -> bool:
    """Whether the strides let two elements share memory, as they do in a broadcast array."""
    span = array.itemsize
    for step, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and step < span:
            return True
        span += step * (extent - 1)
    return False
