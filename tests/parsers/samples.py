"""Valid inputs of each parser, to be mutated."""

import json
import lzma
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np

import metaschedule as ms
from metaschedule.common.documents import dumps
from metaschedule.cost_model.features import rows as features
from metaschedule.cost_model.forest import Forest
from metaschedule.cost_model.prior import Prior
from metaschedule.cost_model.records.stored import target_to_json
from metaschedule.workloads.operators.registry import OPERATORS
from support import programs

DATA = Path(__file__).parents[1] / "data"
STRINGS = [
    "matmul(m=4, n=6, k=5, transpose_a=true)",
    "batch_matmul(2, 3, 4, 5, dtype=float16)",
    "dense(m=4, n=6, k=5, bias=false, activation=gelu)",
    "attention_scores(b=1, length=4, heads=2, d=3)",
    "einsum('bij,bjk->bik', (2, 3, 4), (2, 4, 5), dtype=int32)",
    "conv1d(w=9, ci=4, co=6, groups=2, dilation=2, padding=1)",
    "conv2d(h=5, w=6, ci=2, co=3, kernel=(3, 2), stride=2, padding=1, channels_first=true)",
    "conv3d(d=3, h=4, w=4, ci=2, co=2, kernel=2)",
    "conv1d_transpose(w=4, ci=2, co=3, kernel=3, stride=2, padding=1)",
    "conv2d_transpose(h=3, w=3, ci=2, co=2, kernel=(3, 4), padding=1)",
    "conv3d_transpose(d=2, h=2, w=2, ci=1, co=2, kernel=3)",
    "conv_bn_relu(h=4, w=4, ci=2, co=3, padding=1)",
    "depthwise_conv2d(h=4, w=4, c=3, multiplier=2, padding=1)",
    "capsule_conv2d(h=3, w=3, ci=2, co=2, capsule=2)",
    "pool2d(h=5, w=5, c=3, kernel=3, stride=2, padding=1, kind=avg)",
    "softmax(m=3, n=7)",
    "layer_norm(m=3, n=7, epsilon=1e-3, dtype=float64)",
    "norm(m=3, n=4, b=2)",
    "transpose(shape=(2, 3, 4), axes=(1, 2, 0), dtype=uint8)",
    "elementwise(shape=[3, 4], ops=(add, silu, max))",
    "GMM:0",
]
WORDS = [*sorted(OPERATORS), "int8", "float16", "max", "exp", "none", "true", "false", "train"]


def stored(name):
    raw = (DATA / name).read_bytes()
    return json.loads(lzma.decompress(raw) if name.endswith(".xz") else raw)


def _gather():
    x, at = ms.placeholder(9, name="X"), ms.placeholder(4, "int32", "at")
    k = ms.reduce_axis((2, 5))

    def body(i):
        term = ms.if_then_else(~(i * k > 8) | (i == 0), x[i * k], x[at[i]])
        return ms.min(term + (i < k).astype("float32"), k)

    return ms.Workload([x, at], ms.compute(4, body, "Y"))


@cache
def definitions():
    library = [ms.workload(STRINGS[n]) for n in (0, 6, 8, 15)]
    own = [programs.argmax(3, 5), programs.variance(3, 5), programs.recurrent(3, 2, 4), _gather()]
    return [json.loads(each.to_json()) for each in (*library, *own, programs.diffusion(4, 5))]


def _searched(text, target, rules, seed):
    return ms.Space(text, target, rules).sample(np.random.default_rng(seed)).schedule


@cache
def traces():
    """Each is a workload, a target's name and a trace. Between them they have every primitive."""
    found = [
        (ms.Workload.from_json(json.dumps(each["workload"])), each["target"], each["trace"])
        for each in stored("traces-1.json").values()
    ]
    for seed, (text, target, rules) in enumerate([
        ("dense(m=12, n=40, k=9)", "x86-avx2", "default"),
        ("softmax(m=5, n=64)", "x86-avx2", "legacy"),
        ("conv2d(h=6, w=6, ci=4, co=16, padding=1)", "arm-neon", "default"),
        ("matmul(m=64, n=64, k=64, dtype=float16)", "cuda:sm_80", "default"),
        ("matmul(m=5, n=9, k=14, dtype=int8)", "x86-avx2", "default"),
        ("matmul(m=16, n=16, k=3, dtype=float16)", "x86-avx2", "default"),
    ]):  # fmt: skip
        schedule = _searched(text, target, rules, seed)
        found.append((schedule.workload, target, json.loads(schedule.trace.to_json())))
    relaxed = ms.Schedule("conv2d(h=5, w=6, ci=2, co=3)")
    relaxed.winograd("conv", tile=2)
    found.append((relaxed.workload, "x86-avx2", json.loads(relaxed.trace.to_json())))
    return found


def targets():
    return [json.loads(target_to_json(ms.target(name))) for name in ("x86-avx2", "cuda:sm_90")]


def archive():
    data = stored("archive-1.json.xz")
    failed = [*data["records"][0][:3], None, "timeout", "legacy", {"unroll": 16}, "after 10 s"]
    return data | {"records": [data["records"][0], failed]}


def forest(trees=3, depth=2):
    shape, rng = (2**depth, trees), np.random.default_rng(0)
    columns = rng.integers(0, features.CPU.width, shape, "uint8")
    return Forest(
        0.1, columns, rng.random(shape, "float32"), rng.integers(-999, 999, shape, "int32")
    )


def model():
    prior = json.loads(dumps(Prior(forest(), forest(), None).to_stored()))
    return archive() | {"kind": "metaschedule cost model", "prior": prior}


def policy():
    return stored("policy-1.json")


def database(path, *statements):
    """Four records of the stored one. Each statement comes with its parameters."""
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.executescript((DATA / "records-1.sql").read_text())
        db.execute("DELETE FROM records WHERE id NOT IN (1, 3, 5, 7)")
        for statement, *parameters in statements:
            db.execute(statement, parameters)
    return path
