"""The schedules that are run on other processors."""

import os
import random

import numpy as np

import metaschedule as ms
from support.scramble import scrambled
from support.shapes import EVERY_SHAPE, HALVES

SCHEDULES = int(os.environ.get("RANDOM_SCHEDULES", 1))  # of each shape, from each source
SOURCES = ["default", "legacy", "random primitives"]
DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]
SHAPES = [*EVERY_SHAPE, *HALVES[4:7:2]]
OPERATIONS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: abs(a) - -b,
    "mul": lambda a, b: a * b,
    "unfused": lambda a, b: a * b + a,
    "div": lambda a, b: a / b,
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "maximum": ms.maximum,
    "minimum": ms.minimum,
    "clip": lambda a, b: ms.minimum(3, ms.maximum(a, 0)),
    "order": lambda a, b: ms.if_then_else((a < b) | (a >= 3) & ~(a == b), a, b),
    "unequal": lambda a, b: (a != b) * b + (a <= b),
}
# The second operand goes only to floats, so it may be out of any integer's range.
CASTS = {to: lambda a, b, to=to: (b if "float" in to else a).astype(to) for to in DTYPES}
FUNCTIONS = {
    name: lambda a, b, name=name: getattr(ms, name)(a)
    for name in ("exp", "log", "tanh", "erf", "sqrt", "sin", "cos", "log1p", "expm1")
}


def sampled(source, target, every_shape=False):
    """Without `every_shape`, a ninth of the shapes, and more as RANDOM_SCHEDULES grows."""
    step = 1 if every_shape else max(1, 9 // SCHEDULES)
    for position, workload in list(enumerate(SHAPES))[3 * SOURCES.index(source) % step :: step]:
        if source == "random primitives":
            rng = random.Random(f"{workload} on {target}")
            yield from (scrambled(workload, rng) for _ in range(SCHEDULES))
        else:
            space, rng = ms.Space(workload, target, source), np.random.default_rng(position)
            for n in range(position, position + SCHEDULES):
                yield space.sample(rng, weighted=n % 2).schedule


def elementwise(functions, size, dtype):
    """An output for each function of two inputs."""
    x, y = (ms.placeholder(size, dtype, name) for name in "xy")
    return ms.Workload(
        [x, y],
        [ms.compute(size, lambda i, f=f: f(x[i], y[i]), name) for name, f in functions.items()],
    )


def vectorized(workload):
    """Of a workload whose stages have one loop."""
    s = ms.Schedule(workload)
    for name in s.stages:
        s[name].vectorize(s[name].split("i", factor=16)[1])
    return s


def masked(dtype):
    """Vectors with idle lanes, in each way of loading and storing."""
    x, rows = ms.placeholder((5, 13), dtype), ms.placeholder(13, "int32")
    bodies = {
        "shifted": lambda i, j: ms.if_then_else(j >= i, x[i, j - i], 1),
        "strided": lambda i, j: ms.if_then_else(j < 5, x[j, i], 2),
        "gathered": lambda i, j: x[rows[j], j],
        "scattered": lambda i, j: x[i, j] + 1,
    }
    outputs = [ms.compute((5, 13), body, name) for name, body in bodies.items()]
    s = ms.Schedule(ms.Workload([x, rows], outputs, f"masked {dtype}"))
    s["scattered"].reorder("j", "i")
    for name in bodies:
        lanes = 4 if name == "scattered" else 8
        s[name].vectorize(s[name].split(s[name].loops[1], factor=lanes)[1])
    return s
