"""Every kind of reduction, and workloads that compute it with a planted fault.

A faulty workload has the inputs and outputs of the right one, so its kernel can stand for a
miscompiled kernel of that.
"""

import math
from typing import NamedTuple

import metaschedule as ms
from support.programs import ARGMAX, PRODUCT, WELFORD


def _log_add(a, b):
    top = ms.maximum(a, b)
    return ms.if_then_else(top == -math.inf, top, top + ms.log(ms.exp(a - top) + ms.exp(b - top)))


ALL = ms.reducer(lambda a, b: a & b, 1, "all")
ANY = ms.reducer(lambda a, b: a | b, 0, "any")
LOG_SUM_EXP = ms.reducer(_log_add, -math.inf, "logsumexp")


class Fault(NamedTuple):
    """Of `n` terms, those that are `dropped(k, n)`; or one more, which is a term or a number."""

    dropped: object = None
    repeated: object = None
    wrong_identity: bool = False


RIGHT = Fault()
FAULTS = {
    "only a sixteenth": Fault(lambda k, n: k >= n // 16),
    "no first term": Fault(lambda k, n: k == 0),
    "no last term": Fault(lambda k, n: k == n - 1),
    "no first tenth": Fault(lambda k, n: k < n // 10),
    "no tail": Fault(lambda k, n: k >= n - 1 - (n - 1) % 8),
    "no lane": Fault(lambda k, n: k % 16 == 11),
    "a lost partial result": Fault(lambda k, n: k * 16 // n == 6),
    "no inner term": Fault(lambda k, n: k == n * 5 // 13),
    "the last term twice": Fault(repeated=lambda n: n - 1),
    "an inner term twice": Fault(repeated=lambda n: n * 5 // 13),
    "a wrong identity": Fault(wrong_identity=True),
}


def _wide(x):
    return x.astype("float32") if x.dtype != "float64" else x


def _lowest(dtype):
    return {"int8": -128, "uint8": 0, "int32": -(2**31), "int64": -(2**63)}.get(dtype, -math.inf)


def _highest(dtype):
    return -_lowest(dtype) - 1 if dtype != "uint8" else 255


def _reduced(reducer, term, n, fault, identity, wrong):
    """`reducer` over `term(k)`. A wrong identity acts as one more term, of the value `wrong`."""
    k = ms.reduce_axis(n + bool(fault.repeated or fault.wrong_identity))
    at = k if k.value.extent == n else ms.if_then_else(k < n, k, (fault.repeated or abs)(n) % n)
    value = term(at)
    if fault.dropped or fault.wrong_identity:
        test, other = (fault.dropped(k, n), identity) if fault.dropped else (k == n, wrong)
        if isinstance(value, tuple):
            return reducer(tuple(map(lambda a, b: ms.if_then_else(test, a, b), other, value)), k)
        value = ms.if_then_else(test, other, value)
    return reducer(value, k)


def _bare(reducer, identity, wrong, term=lambda x, k: x, finish=None):
    def define(x, fault):
        (m, n), start = x.shape, identity(x.dtype) if callable(identity) else identity
        result = ms.compute(
            m, lambda i: _reduced(reducer, lambda k: term(x[i, k], k), n, fault, start, wrong), "R"
        )
        return ms.compute(m, lambda i: finish(result, i, x), "Y") if finish else result

    return define


def _softmax(faulty):
    def define(x, fault):
        (m, n), low = x.shape, _lowest(x.dtype)
        first, second = (fault, RIGHT) if faulty == "max" else (RIGHT, fault)
        top = ms.compute(m, lambda i: _reduced(ms.max, lambda k: x[i, k], n, first, low, 0), "max")
        e = ms.compute((m, n), lambda i, j: ms.exp(_wide(x[i, j]) - top[i]), "exp")
        total = ms.compute(m, lambda i: _reduced(ms.sum, lambda k: e[i, k], n, second, 0, 1), "sum")
        return ms.compute((m, n), lambda i, j: (e[i, j] / total[i]).astype(x.dtype), "Y")

    return define


def _pool(reducer, identity, wrong, finish):
    """Padded windows of `n` terms, half a window apart."""

    def define(x, fault):
        m, n = x.shape
        start = identity(x.dtype) if callable(identity) else identity
        padded = ms.compute(
            (m, n + n // 2), lambda i, j: ms.if_then_else(j < n, _wide(x[i, j]), start), "pad"
        )
        pooled = ms.compute(
            (m, 2),
            lambda i, j: _reduced(
                reducer, lambda k: padded[i, j * (n // 2) + k], n, fault, start, wrong
            ),
            "pool",
        )
        return ms.compute((m, 2), lambda i, j: finish(pooled[i, j], n), "Y")

    return define


def _scan(combine, wrong):
    """Along the rows of `x`."""

    def define(x, fault):
        m, n = x.shape
        state = ms.placeholder((n, m), x.dtype, "state")

        def update(t, i):
            once = combine(state[t - 1, i], x[i, t])
            if fault.repeated:
                return ms.if_then_else(t == fault.repeated(n), combine(once, x[i, t]), once)
            if fault.dropped:
                return ms.if_then_else(fault.dropped(t, n), state[t - 1, i], once)
            return once

        def first(t, i):
            if fault.dropped:
                return ms.if_then_else(fault.dropped(t, n), wrong, x[i, 0])
            return combine(x[i, 0], wrong) if fault.wrong_identity else x[i, 0]

        return ms.scan(ms.compute((1, m), first, "first"), ms.compute((n, m), update, "U"), state)

    return define


KINDS = {
    "sum": _bare(ms.sum, 0, 1),
    "mean": _bare(ms.sum, 0, 1, lambda x, k: _wide(x), lambda r, i, x: r[i] / x.shape[1]),
    "norm": _bare(
        ms.sum, 0, 1, lambda x, k: _wide(x) * _wide(x),
        lambda r, i, x: ms.sqrt(r[i]).astype(x.dtype),
    ),
    "max": _bare(ms.max, _lowest, 1),
    "min": _bare(ms.min, _highest, 0),
    "product": _bare(PRODUCT, 1, 0),
    "all": _bare(ALL, 1, 0, lambda x, k: x > 0),
    "any": _bare(ANY, 0, 1, lambda x, k: x > 0),
    "argmax": _bare(
        ARGMAX, lambda dtype: (_lowest(dtype), 2**31 - 1), (0, 0),
        lambda x, k: (x, k.astype("int32")), lambda r, i, x: r[1][i],
    ),
    "variance": _bare(
        WELFORD, (0, 0, 0), (1, 0, 0), lambda x, k: (1.0, _wide(x), 0.0),
        lambda r, i, x: r[2][i] / r[0][i],
    ),
    "log-sum-exp": _bare(LOG_SUM_EXP, -math.inf, 0, lambda x, k: _wide(x)),
    "softmax's max": _softmax("max"),
    "softmax's sum": _softmax("sum"),
    "max pool": _pool(ms.max, -math.inf, 0, lambda top, n: top),
    "average pool": _pool(ms.sum, 0, 1, lambda total, n: total / n),
    "running sum": _scan(lambda a, b: a + b, 1),
    "running max": _scan(ms.maximum, 0),
    "running product": _scan(lambda a, b: a * b, 0),
}  # fmt: skip
_IDEMPOTENT = ("max", "min", "all", "any", "argmax", "softmax's max", "max pool", "running max")


def workload(kind, m, n, dtype="float32", fault=RIGHT):
    x = ms.placeholder((m, n), dtype, "X")
    return ms.Workload(x, KINDS[kind](x, fault))


def faults_of(kind, dtype="float32"):
    """Those that change its result. A maximum may count a term twice."""
    zero_is_lowest = dtype == "uint8" and kind in ("argmax", "max pool", "running max")
    return {
        name: fault
        for name, fault in FAULTS.items()
        if not (fault.repeated and kind in _IDEMPOTENT)
        and not (fault.wrong_identity and zero_is_lowest)
    }
