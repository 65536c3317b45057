"""Workloads with constants, in the layouts that models have."""

import metaschedule as ms


def conv(size=7, ci=5, co=19):
    """Channels last, with (out, in, height, width) weights, a bias and a ReLU."""
    x = ms.placeholder((1, size + 2, size + 2, ci), name="X")
    w = ms.placeholder((co, ci, 3, 3), name="W", constant=True)
    bias = ms.placeholder(co, name="bias", constant=True)
    r, s, c = ms.reduce_axis(3, "r"), ms.reduce_axis(3, "s"), ms.reduce_axis(ci, "c")
    summed = ms.compute(
        (1, size, size, co),
        lambda n, y, z, o: ms.sum(x[n, y + r, z + s, c] * w[o, c, r, s], [r, s, c]),
        "conv",
    )
    relu = ms.compute(summed.shape, lambda *i: ms.maximum(summed[i] + bias[i[3]], 0), "relu")
    return ms.Workload([x, w, bias], relu)


def quantized(m=5, n=37, k=21):
    """The weights are bytes, with a scale for each column. The constants do not come last."""
    q = ms.placeholder((n, k), "int8", "Q", constant=True)
    a = ms.placeholder((m, k), name="A")
    scale = ms.placeholder(n, name="scale", constant=True)
    b = ms.compute((n, k), lambda j, r: q[j, r].astype("float32") * scale[j], "B")
    r = ms.reduce_axis(k, "k")
    c = ms.compute((m, n), lambda i, j: ms.sum(a[i, r] * b[j, r], r), "C")
    return ms.Workload([q, a, scale], c)


def adapted(n=23, rank=6):
    """X plus a product of constants, which is an output too, negated."""
    x = ms.placeholder((n, n), name="X")
    u = ms.placeholder((n, rank), name="U", constant=True)
    v = ms.placeholder((rank, n), name="V", constant=True)
    k = ms.reduce_axis(rank, "k")
    product = ms.compute((n, n), lambda i, j: ms.sum(u[i, k] * v[k, j], k), "UV")
    total = ms.compute((n, n), lambda i, j: x[i, j] + product[i, j], "total")
    return ms.Workload([x, u, v], [total, ms.compute((n, n), lambda *i: -product[i], "negated")])


def parted(workload, arrays):
    """The constants, and the others."""
    pairs = list(zip(workload.inputs, arrays, strict=True))
    return [[array for t, array in pairs if t.constant == wanted] for wanted in (True, False)]
