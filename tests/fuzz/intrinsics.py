"""Tensor intrinsics for a CPU, in plain scalar code, for any small tile."""

import itertools
from functools import cache

import metaschedule as ms

ELEMENTS = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64"}


class _Code:
    """A function of matrices, each a pointer and the stride of its rows."""

    def __init__(self, dtype, *matrices):
        self.type, self.prefix = ELEMENTS[dtype], "f" * ("float" in dtype)
        arguments = ", ".join(f"ptr %{each}, i64 %ld{each}" for each in matrices)
        self.lines = [f"define void @tile({arguments}) {{"]

    def _value(self, instruction):
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def _address(self, matrix, row, column):
        start = self._value(f"mul i64 %ld{matrix}, {row}")
        offset = self._value(f"add i64 {start}, {column}")
        return self._value(f"getelementptr {self.type}, ptr %{matrix}, i64 {offset}")

    def load(self, *place):
        return self._value(f"load {self.type}, ptr {self._address(*place)}")

    def store(self, value, *place):
        self.lines.append(f"store {self.type} {value}, ptr {self._address(*place)}")

    def apply(self, op, a, b):
        return self._value(f"{self.prefix}{op} {self.type} {a}, {b}")

    def intrinsic(self, inputs, output):
        text = "\n".join([*self.lines, "ret void", "}"])
        return ms.TensorIntrinsic(ms.Workload(inputs, [output]), text, "tile")


@cache
def product(m, n, k, dtype):
    code = _Code(dtype, *"abc")
    for i, j, r in itertools.product(range(m), range(n), range(k)):
        term = code.apply("mul", code.load("a", i, r), code.load("b", r, j))
        code.store(code.apply("add", code.load("c", i, j), term), "c", i, j)
    a, b = ms.placeholder((m, k), dtype), ms.placeholder((k, n), dtype)
    r = ms.reduce_axis(k)
    return code.intrinsic([a, b], ms.compute((m, n), lambda i, j: ms.sum(a[i, r] * b[r, j], r)))


@cache
def copy(m, n, dtype):
    code = _Code(dtype, *"ab")
    for i, j in itertools.product(range(m), range(n)):
        code.store(code.load("a", i, j), "b", i, j)
    a = ms.placeholder((m, n), dtype)
    return code.intrinsic([a], ms.compute((m, n), lambda i, j: a[i, j]))
