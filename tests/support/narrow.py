"""Products of 8-bit integers, with inputs that reach both ends of their types."""

import numpy as np

import metaschedule as ms


def product(m, n, k, left="uint8", right="int8", zeros=False, constant=True, dtype="int32"):
    """With `zeros`, A has one zero point, and B has one for each column."""
    a, b = ms.placeholder((m, k), left, "A"), ms.placeholder((k, n), right, "B", constant)
    za, zb = ms.placeholder((), left, "za"), ms.placeholder(n, right, "zb", constant)
    r = ms.reduce_axis(k, "k")

    def body(i, j):
        x, y = a[i, r].astype(dtype), b[r, j].astype(dtype)
        return ms.sum((x - za[()]) * (y - zb[j]) if zeros else x * y, r)

    name = f"{left} by {right} into {dtype}, {m}x{n}x{k}, {zeros=}, {constant=}"
    return ms.Workload([a, b, za, zb][: 4 if zeros else 2], ms.compute((m, n), body, "C"), name)


def conv(size=6, ci=10, co=12, groups=2, stride=1):
    """Channels last. The image is padded with its zero point, so the border adds nothing."""
    x, zero = ms.placeholder((size, size, ci), "uint8", "X"), ms.placeholder((), "uint8", "zero")
    w = ms.placeholder((co, ci // groups, 3, 3), "int8", "W", constant=True)
    r, s, c = ms.reduce_axis(3, "r"), ms.reduce_axis(3, "s"), ms.reduce_axis(ci // groups, "c")

    def bordered(y, z, i):
        inside = (y >= 1) & (y <= size) & (z >= 1) & (z <= size)
        return ms.if_then_else(inside, x[y - 1, z - 1, i], zero[()])

    pad, out = ms.compute((size + 2, size + 2, ci), bordered, "pad"), (size - 1) // stride + 1

    def body(y, z, o):
        pixel = pad[y * stride + r, z * stride + s, o // (co // groups) * (ci // groups) + c]
        return ms.sum((pixel.astype("int32") - zero[()]) * w[o, c, r, s].astype("int32"), [r, s, c])

    name = f"quantised convolution, {size=}, {ci=}, {co=}, {groups=}, {stride=}"
    return ms.Workload([x, w, zero], ms.compute((out, out, co), body, "C"), name)


def guarded(n=19, ci=7, co=9):
    """A 1-D convolution that leaves out the terms beyond its signal's ends."""
    x, w = ms.placeholder((n, ci), "int8", "X"), ms.placeholder((3, ci, co), "int8", "W")
    r, c = ms.reduce_axis((-1, 2), "r"), ms.reduce_axis(ci, "c")

    def body(i, o):
        term = x[i + r, c].astype("int32") * w[r + 1, c, o].astype("int32")
        return ms.sum(ms.if_then_else((i + r >= 0) & (i + r < n), term, 0), [r, c])

    return ms.Workload([x, w], ms.compute((n, co), body, "C"), "guarded convolution")


def centered_first(zero, n=19, ci=7, co=9):
    """A 1-D convolution that widens its operands in stages, and pads after it has subtracted."""
    x, w = ms.placeholder((n, ci), "uint8", "X"), ms.placeholder((3, ci, co), "int8", "W")
    given = ms.placeholder((), "uint8", "zero")
    level = given[()] if zero is None else zero
    wide = ms.compute((n, ci), lambda i, j: x[i, j].astype("int32") - level, "wide")
    pad = ms.compute(
        (n + 2, ci), lambda i, j: ms.if_then_else((i >= 1) & (i <= n), wide[i - 1, j], 0), "pad"
    )
    taps = ms.compute(w.shape, lambda *i: w[i].astype("int32"), "taps")
    r, c = ms.reduce_axis(3, "r"), ms.reduce_axis(ci, "c")
    out = ms.compute((n, co), lambda i, o: ms.sum(pad[i + r, c] * taps[r, c, o], [r, c]), "C")
    return ms.Workload([x, w, given], out, f"centred convolution, {zero=}")


def quantizing(m=5, n=20, k=70):
    """The left operand is quantised from floats in a stage of its own."""
    x, b = ms.placeholder((m, k), name="X"), ms.placeholder((n, k), "int8", "B", constant=True)
    a = ms.compute(
        (m, k), lambda i, j: ms.minimum(ms.maximum(x[i, j] + 128, 0), 255).astype("uint8"), "A"
    )
    r = ms.reduce_axis(k, "k")
    c = ms.compute((m, n), lambda i, j: ms.sum(a[i, r].astype("int32") * b[j, r], r), "C")
    return ms.Workload([x, b], c, "quantising product")


PRODUCTS = [
    product(7, 35, 64),
    product(13, 19, 29, "int8", "int8", constant=False),
    product(9, 33, 22, "uint8", "uint8", zeros=True),
    product(1, 40, 131, "int8", "uint8", zeros=True, constant=False),
    product(5, 17, 18, "int8", "int8", dtype="float32"),
    product(5, 17, 18, "uint8", "uint8", dtype="uint8"),
    conv(),
    conv(7, 3, 17, groups=1, stride=2),
    guarded(),
    quantizing(),
]


def extreme_inputs(workload, seed=0):
    """Half of each input is the least or the greatest value, whose products would saturate."""
    rng = np.random.default_rng(seed)

    def draw(tensor):
        ends = np.iinfo("int8" if "float" in tensor.dtype else tensor.dtype)
        half = (ends.max - ends.min) // 2
        values = rng.integers(ends.min - half, ends.max + half, tensor.shape)
        return np.asarray(values.clip(ends.min, ends.max), tensor.dtype)

    return [draw(tensor) for tensor in workload.inputs]
