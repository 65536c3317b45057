"""The benchmark's cases as PyTorch and NumPy compute them.

Each function takes a case's inputs and returns the calls to time, by library. Filters are moved
to PyTorch's order, and batch norm is folded into them, outside the timed call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

Calls = dict[str, Callable[[], Any]]
Prepare = Callable[..., Calls]
tensor = torch.as_tensor  # on the default device; on the CPU it shares the array's memory
torch.set_grad_enabled(False)


def product(a: Any, b: Any, flip_a: bool = False, flip_b: bool = False) -> Calls:
    a, b = a.T if flip_a else a, b.T if flip_b else b
    return {
        "numpy": partial(np.matmul, a, b, out=a @ b),
        "torch": partial(torch.matmul, tensor(a), tensor(b), out=tensor(a @ b)),
    }


def _last(array: Any) -> torch.Tensor:
    """An array whose channels are last, with them second as PyTorch counts, and not moved."""
    return tensor(np.ascontiguousarray(array)).movedim(-1, 1)


def conv(x: Any, w: Any, bias: Any = None, **options: int) -> Calls:
    function = getattr(functional, f"conv{x.ndim - 2}d")
    call = partial(function, _last(x), _last(np.moveaxis(w, -1, 0)), bias, **options)
    return {"torch": lambda: call().movedim(1, -1)}


def conv_channels_first(x: Any, w: Any, **options: Any) -> Calls:
    return {"torch": partial(functional.conv2d, tensor(x), tensor(w), **options)}


def conv_bn_relu(x: Any, w: Any, bias: Any, offset: Any, scale: Any) -> Calls:
    call = conv(x, w * scale, tensor(bias * scale + offset), stride=2, padding=3)["torch"]
    return {"torch": lambda: call().relu_()}


def capsule(x: Any, w: Any) -> Calls:
    """The capsule's rows become the batch, and its columns join the channels."""
    side = x.shape[3]
    filters = _last(np.einsum("rskjco->jorskc", w).reshape(side * w.shape[-1], 3, 3, -1))
    rows = tensor(x)[0].flatten(3).movedim(2, 0)

    def call() -> torch.Tensor:
        out = functional.conv2d(rows.contiguous().movedim(-1, 1), filters, stride=2, padding=1)
        return out.permute(2, 3, 0, 1).contiguous().view(1, *out.shape[2:], side, side, -1)

    return {"torch": call}


def conv_transpose(x: Any, w: Any) -> Calls:
    call = partial(functional.conv_transpose2d, _last(x), _last(np.moveaxis(w, 2, 0)), None, 2, 1)
    return {"torch": lambda: call().movedim(1, -1)}


def norm(x: Any) -> Calls:
    flat = x.ravel()
    return {
        "numpy": lambda: np.sqrt(flat @ flat),
        "torch": partial(torch.linalg.vector_norm, tensor(x), dim=(1, 2)),
    }


def scores(q: Any, k: Any) -> Calls:
    return {"torch": partial(torch.matmul, tensor(q).transpose(1, 2), tensor(k).movedim(1, 3))}


def reduction(name: str, axis: int, x: Any) -> Calls:
    return {
        "numpy": partial(getattr(x, name), axis=axis),
        "torch": partial(torch.amax if name == "max" else torch.sum, tensor(x), axis),
    }


def softmax(x: Any) -> Calls:
    return {"torch": partial(torch.softmax, tensor(x), 1)}


def layer_norm(x: Any, gamma: Any, beta: Any) -> Calls:
    return {
        "torch": partial(functional.layer_norm, tensor(x), x.shape[1:], tensor(gamma), tensor(beta))
    }


_stem = partial(conv, stride=2, padding=3)
SUITE: dict[str, Prepare] = {
    "C1D:0": partial(conv, stride=2, padding=1),
    "C2D:0": _stem,
    "C2D:2": partial(conv, padding=1),
    "C3D:0": _stem,
    "CAP:0": capsule,
    "CBR:0": conv_bn_relu,
    "DEP:0": lambda x, w: conv(x, np.moveaxis(w, 0, 2), padding=1, groups=x.shape[-1]),
    "DIL:0": partial(_stem, dilation=2),
    "GMM:0": product,
    "GMM:3": product,
    "GRP:0": partial(conv, stride=2, padding=1, groups=4),
    "NRM:0": norm,
    "SFM:0": softmax,
    "T2D:0": conv_transpose,
    "TBG:0": scores,
}
_first = "channels_first=true"
OTHERS: dict[str, Prepare] = {
    "matmul(m=509, n=521, k=503)": product,
    "matmul(m=97, n=101, k=103)": product,
    "matmul(m=1, n=2048, k=1024)": product,
    "matmul(m=4096, n=1, k=512)": product,
    "matmul(m=8, n=1000, k=2048)": product,
    "matmul(m=3000, n=7, k=300)": product,
    "matmul(m=24, n=24, k=20000)": product,
    "matmul(m=384, n=512, k=640, transpose_a=true)": partial(product, flip_a=True),
    "matmul(m=384, n=512, k=640, transpose_b=true)": partial(product, flip_b=True),
    "matmul(m=4, n=1024, k=1024, transpose_b=true)": partial(product, flip_b=True),
    f"conv2d(h=56, w=56, ci=64, co=64, padding=1, {_first})": partial(
        conv_channels_first, padding=1
    ),
    f"conv2d(h=7, w=7, ci=256, co=256, padding=1, {_first})": partial(
        conv_channels_first, padding=1
    ),
    f"conv2d(h=14, w=14, ci=512, co=256, kernel=1, {_first})": conv_channels_first,
    f"conv2d(h=57, w=57, ci=32, co=48, stride=2, {_first})": partial(conv_channels_first, stride=2),
    "einsum('ij->i', (1000, 1003))": partial(reduction, "sum", 1),
    "einsum('ij->i', (20000, 13))": partial(reduction, "sum", 1),
    "einsum('ij->j', (2000, 500))": partial(reduction, "sum", 0),
    "softmax(m=127, n=1009)": softmax,
    "layer_norm(m=197, n=768)": layer_norm,
}
