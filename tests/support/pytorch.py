"""PyTorch's functions in the layouts of the operator library."""

import torch
from torch.nn import functional as F


def last(function, **options):
    """A convolution with channels last and the filter as (spatial..., in, out)."""
    order = (-2, -1) if "transpose" in function.__name__ else (-1, -2)
    return lambda x, w: function(x.movedim(-1, 1), w.movedim(order, (0, 1)), **options).movedim(
        1, -1
    )


def capsule(x, w):
    windows = F.pad(x, (0, 0) * 3 + (1, 1) * 2).unfold(1, 3, 2).unfold(2, 3, 2)
    return torch.einsum("nhwikcrs,rskjco->nhwijo", windows, w)


def pool(function, *args):
    return lambda x: function(x.movedim(-1, 1), *args).movedim(1, -1)


def feed_forward(activation):
    return lambda x, w1, bias1, w2, bias2: activation(x @ w1 + bias1) @ w2 + bias2


def inverted_residual(stride=1):
    def block(x, w1, bias1, w2, bias2, *rest):
        depthwise = last(F.conv2d, stride=stride, padding=len(w2) // 2, groups=len(bias2))
        y = F.relu6(depthwise(F.relu6(x @ w1 + bias1), w2[:, :, None]) + bias2)
        y = y @ rest[0] + rest[1] if rest else y
        return y + x if rest and y.shape == x.shape else y

    return block
