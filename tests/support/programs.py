"""Workloads that the operator library does not have: users' reducers, scans and stencil chains."""

import math

import metaschedule as ms


def _larger(a, b):
    first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return ms.if_then_else(first, a[0], b[0]), ms.if_then_else(first, a[1], b[1])


def _pooled(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / ms.maximum(count, 1)
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


ARGMAX = ms.reducer(_larger, (-math.inf, math.inf), "argmax")
WELFORD = ms.reducer(_pooled, (0, 0, 0), "welford")
PRODUCT = ms.reducer(lambda a, b: a * b, 1, "product")


def argmax(m=13, n=101, dtype="float32"):
    x, k = ms.placeholder((m, n), dtype, "X"), ms.reduce_axis(n)
    return ms.Workload([x], ms.compute(m, lambda i: ARGMAX((x[i, k], k), k), "R"))


def variance(m=13, n=101, dtype="float32"):
    x, k = ms.placeholder((m, n), dtype, "X"), ms.reduce_axis(n)
    count, mean, squares = ms.compute(m, lambda i: WELFORD((1.0, x[i, k], 0.0), k), "R")
    return ms.Workload([x], [mean, ms.compute(m, lambda i: squares[i] / count[i], "var")])


def product(m=13, n=11, dtype="int64"):
    x, k = ms.placeholder((m, n), dtype, "X"), ms.reduce_axis(n)
    return ms.Workload([x], [ms.compute(m, lambda i: PRODUCT(x[i, k], k), "R")])


def running_sum(steps=19, n=37, dtype="float32"):
    x, state = (ms.placeholder((steps, n), dtype, name) for name in ("X", "state"))
    init = ms.compute((1, n), lambda t, i: x[0, i], "init")
    update = ms.compute((steps, n), lambda t, i: state[t - 1, i] + x[t, i], "update")
    return ms.Workload([x], [ms.scan(init, update, state)])


def recurrent(steps=7, batch=3, n=21):
    """A cell with two states, whose product couples the last axis, and not the batch."""
    shape, k = (steps, batch, n), ms.reduce_axis(n)
    x, h, c = (ms.placeholder(shape, name=name) for name in "Xhc")
    w, h0 = ms.placeholder((n, n), name="W"), ms.placeholder((1, batch, n), name="H0")
    c0 = ms.compute((1, batch, n), lambda t, b, j: 0.0, "c0")
    mixed = ms.compute(shape, lambda t, b, j: ms.sum(h[t - 1, b, k] * w[k, j], k), "mixed")
    new_c = ms.compute(
        shape, lambda t, b, j: c[t - 1, b, j] / 2 + ms.tanh(mixed[t, b, j] + x[t, b, j]), "new_c"
    )
    new_h = ms.compute(shape, lambda t, b, j: ms.tanh(new_c[t, b, j]) / 4, "new_h")
    return ms.Workload([x, w, h0], ms.scan([h0, c0], [new_h, new_c], [h, c]))


def diffusion(steps=9, n=41):
    """It looks two steps back, and at its neighbours."""
    x, u = ms.placeholder((2, n), name="X"), ms.placeholder((steps, n), name="u")
    flux = ms.compute((steps, n - 1), lambda t, i: (u[t - 1, i + 1] - u[t - 1, i]) / 4, "flux")

    def step(t, i):
        inside = u[t - 2, i] + flux[t, i] - flux[t, i - 1]
        return ms.if_then_else((i > 0) & (i < n - 1), inside, 1.0)

    return ms.Workload([x], [ms.scan(x, ms.compute((steps, n), step, "update"), u)])


def blurs(h=23, w=37, count=3, dtype="float32"):
    """Stages B0, B1 and so on, each a weighted 3 × 3 window of the last."""
    x = last = ms.placeholder((h + 2 * count, w + 2 * count), dtype, "X")
    for n in range(count):

        def window(y, x, last=last):
            return sum(last[y + r, x + c] * (r - 2 * c + 3) for r in range(3) for c in range(3))

        last = ms.compute([extent - 2 for extent in last.shape], window, f"B{n}")
    return ms.Workload([x], [last])
