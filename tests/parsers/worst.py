"""The costliest inputs that we know, at each limit and far over it.

`python -m parsers.worst [at] [over] [NAME...]`, in `tests/`, reads each in a process of its own,
under caps on memory and time, and prints a line of JSON for it.
"""

import base64
import json
import lzma
import os
import resource
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import metaschedule as ms
from metaschedule.agents import Policy
from metaschedule.agents.policy import CONTEXT_WIDTH, LAYERS, ROW_WIDTH
from metaschedule.cost_model.records.stored import target_from_json
from parsers import samples
from support import packed

MIB = 2**20
CAPS = {"over": (2**30, 30), "at": (4 * 2**30, 120)}  # bytes beyond the interpreter's; CPU seconds


class Case(NamedTuple):
    make: Any  # the file's contents, from a size
    read: Any
    at: int
    over: int
    refusal: str


def _string(path):
    return ms.workload(path.read_text())


def _definition(path):
    return ms.Workload.from_json(path.read_text())


def _trace(path):
    workload, _, trace = path.read_text().partition("\n")
    workload = ms.Workload.from_json(workload)
    schedule = ms.Schedule.from_json(workload, trace)
    return str(schedule), ms.CostModel("x86-avx2").predict([schedule])


def _tensor(name, shape, body=None, reduce=()):
    data = {"name": name, "shape": shape, "dtype": "float32"}
    axes = [f"i{n}" for n in range(len(shape))]
    return data | {"axes": axes, "reduce": reduce, "body": body} if body else data


def _workload(*tensors):
    data = {"format": 1, "tensors": tensors, "outputs": [tensors[-1]["name"]]}
    return json.dumps(data, separators=(",", ":"))


class _Body(list):
    """Node 0 is the first axis."""

    def __init__(self):
        super().__init__([["axis", "index", [], 0]])

    def __call__(self, op, dtype, *operands, value=None):
        self.append([op, dtype, operands, value])
        return len(self) - 1

    def number(self, value):
        return self("const", "index", value=value)

    def load(self, index=0, name="X"):
        return self("load", "float32", index, value=name)

    def tree(self, op, dtype, nodes):
        while len(nodes) > 1:
            pairs = zip(nodes[::2], nodes[1::2], strict=False)
            nodes = [self(op, dtype, *pair) for pair in pairs] + nodes[len(nodes) // 2 * 2 :]
        return nodes[0]

    def workload(self, extent=8, reduce=()):
        return _workload(_tensor("X", [extent]), _tensor("Y", [extent], self, reduce))


def stages(n):
    def stage(k):
        body = _Body()
        body("exp", "float32", body.load(name=f"T{k}"))
        return _tensor(f"T{k + 1}", [8], body)

    return _workload(_tensor("T0", [8]), *map(stage, range(n)))


def inputs(n):
    body = _Body()
    body.tree("add", "float32", [body.load(name=f"T{k}") for k in range(n)])
    return _workload(*[_tensor(f"T{k}", [8]) for k in range(n)], _tensor("Y", [8], body))


def nodes(n):
    """Reads that all share one large index."""
    body = _Body()
    index = body("mod", "index", body.tree("add", "index", [0] * (n // 2)), body.number(8))
    body.tree("add", "float32", [body.load(index) for _ in range(n // 4 - 1)])
    return body.workload()


def nesting(n):
    body = _Body()
    body.load()
    for _ in range(n - 1):
        body("neg", "float32", len(body) - 1)
    return body.workload()


def branches(n):
    """Each level doubles the sets of conditions that the read stands under."""
    body = _Body()
    value = body.load()
    for k in range(n):
        condition = body("lt", "bool", 0, body.number(k))
        value = body("select", "float32", condition, value, body("neg", "float32", value))
    return body.workload()


def conditions(n):
    """As many choices as there are parts in the one condition that they share."""
    body = _Body()
    tests = [body("lt", "bool", 0, body.number(k)) for k in range(n)]
    condition, x = body.tree("and", "bool", tests), body.load()
    body.tree("add", "float32", [body("select", "float32", condition, x, x) for _ in range(n)])
    return body.workload()


def enumerations(n, extent=2**26):
    """Reads that are safe, which only trying each point shows."""
    body = _Body()
    square = body("mul", "index", 0, 0)
    indices = [body("mod", "index", square, body.number(extent - k)) for k in range(n)]
    body.tree("add", "float32", list(map(body.load, indices)))
    return body.workload(extent)


def long_index(n):
    body = _Body()
    total = body.tree("add", "index", [body("mul", "index", 0, 0) for _ in range(n // 2)])
    body.load(body("mod", "index", total, body.number(2**20)))
    return body.workload(2**20)


def reduction_axes(n, extent=1):
    body = _Body()
    body("reduce", "float32", body.load(), value="add")
    return body.workload(1, [[f"k{k}", 0, extent] for k in range(n)])


def _steps(workload, steps):
    workload = workload if workload[0] == "{" else ms.workload(workload).to_json()
    return f"{workload}\n{json.dumps({'format': 1, 'steps': steps}, separators=(',', ':'))}"


def steps(n):
    return _steps("GMM:0", [["reorder", "C", ["ij"[k % 2], "k"], {}] for k in range(n)])


def index_map(n):
    text = _steps(stages(2), [["transform_layout", "T1", [{"rank": 1, "indices": ["I"]}], {}]])
    return text.replace('"I"', '["add",' * n + '["axis",0]' + ",0]" * n)


def loops(n):
    return _steps(stages(1), [["split", "T1", ["i0"], {"factors": [1] * (n - 1)}]])


def added_stages(n):
    return _steps(stages(1), [["cache_write", None, ["T1", "local"], {}]] * (n - 1))


def relations(n):
    return _steps(
        stages(1), [["split", "T1", ["i0" + "_0" * k], {"factors": []}] for k in range(n)]
    )


def attachments(n):
    chain = [["compute_at", f"T{k}", [f"T{k + 1}", "i0"], {}] for k in range(n - 1, 0, -1)]
    return _steps(stages(n), chain)


def late_splits(n):
    """The loops are added when the stages are already inside each other."""
    chain = [["reverse_compute_at", f"T{k + 1}", [f"T{k}", "i0"], {}] for k in range(1, n)]
    splits = [["split", f"T{k + 1}", ["i0"], {"factors": [1] * 83}] for k in range(n)]
    return _steps(stages(n), chain + splits)


def layouts(n):
    """Each shuffle doubles the indices."""
    shuffles, size, a, b = [], 8, ["axis", 0], ["axis", 1]
    for k in range(n):
        by = (5, 7, 3)[k % 3]
        rows = -(-size // by)
        shuffles += [
            (1, [["mod", a, by], ["floordiv", a, by]]),
            (2, [["add", ["mul", a, rows], b]]),
        ]
        size = rows * by
    maps = [{"rank": rank, "indices": indices} for rank, indices in shuffles]
    return _steps(stages(2), [["transform_layout", "T1", [each], {}] for each in maps])


def factors(n):
    return _steps(stages(1), [["split", "T1", ["i0"], {"factors": [2**40] * n}]])


def groups(n):
    return _steps(stages(2), [["create_group", None, [["T1"], [], False], {}]] * n)


def _bomb(start, filler, size):
    """An xz stream that never ends, made by repeating one block's data."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0}]
    first, more = (
        lzma.compress(each, lzma.FORMAT_RAW, filters=filters)[:-1]
        for each in (start, filler * (MIB // len(filler)))
    )
    return lzma.compress(b"{", preset=0)[:24] + first + more * (size // MIB)


def _archive(**changes):
    return json.dumps(samples.archive() | changes, separators=(",", ":"))


def archive_bytes(n):
    if n > 2048 * MIB:
        return _bomb(b"{", b" ", n)
    return lzma.compress(_archive().encode().ljust(n), preset=0)


def archive_values(n):
    return lzma.compress(
        _archive(x="X").encode().replace(b'"X"', b"[%s0]" % (b"{}," * (n // 2))), preset=0
    )


def dictionary(n):
    raw = bytearray(lzma.compress(_archive().encode(), preset=0))
    raw[16] = 2 * (n.bit_length() - 13)
    raw[20:24] = zlib.crc32(raw[12:20]).to_bytes(4, "little")
    return raw


def archive_records(n):
    return _archive(records="R").replace('"R"', "[" + ",".join(['[0,0,"",1]'] * n) + "]")


def trees(n):
    data, shape = samples.model(), (256, n)
    parts = {"columns": "uint8", "thresholds": "float32", "leaves": "int32"}
    data["prior"]["errors"] |= {
        name: packed(np.zeros(shape, dtype)) if n <= 10**4 else {"shape": shape, "zlib": ""}
        for name, dtype in parts.items()
    }
    return json.dumps(data)


def array_bytes(n):
    """It says that it is small."""
    stream, data = zlib.compressobj(9), samples.model()
    first, more = (stream.compress(bytes(MIB)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    data["prior"]["errors"]["leaves"]["zlib"] = base64.b64encode(first + more * (n // MIB)).decode()
    return json.dumps(data)


def model_records(n):
    data = samples.model()
    return json.dumps(data | {"records": [[0, 0, '{"format":1,"steps":[]}', 1]] * n})


def layer_width(n):
    rows = (CONTEXT_WIDTH, n, n, ROW_WIDTH, n, n)
    shapes = zip(LAYERS, rows, (n, n, n, n, n, 1), strict=True)
    layers = {
        name: {"shape": [a + 1, b], "zlib": ""}
        if n > 2048
        else packed(np.zeros((a + 1, b), "float32"))
        for name, a, b in shapes
    }
    return json.dumps(samples.policy() | {"layers": layers})


def _database(*statements):
    with tempfile.TemporaryDirectory() as folder:
        return samples.database(Path(folder, "db"), *statements).read_bytes()


def row_bytes(n):
    """The file is small: a view makes the value."""
    return _database(
        ["ALTER TABLE targets RENAME TO kept"],
        [f"CREATE VIEW targets AS SELECT key, hex(zeroblob({n // 2})) AS description FROM kept"],
    )


def endless_view(_):
    return _database(
        ["ALTER TABLE targets RENAME TO kept"],
        ["CREATE VIEW targets AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) "
         "SELECT key, description FROM kept WHERE (SELECT count(*) FROM n)"],
    )  # fmt: skip


def _target(path):
    return target_from_json(path.read_text())


def string_length(n):
    return f"elementwise(8, [{'add,' * (n // 4 - 5)}])"


def target_bytes(n):
    return json.dumps(samples.targets()[0]).ljust(n)


def definition_values(n):
    return f"[{'{},' * (n // 2 - 1)}0]"


CASES = {
    "string length": Case(string_length, _string, 2000, 10**7, "limit is 2000"),
    "string nesting": Case(lambda n: f"transpose({'(' * n}8{')' * n})", _string, 199, 990, "malf"),
    "rank": Case(lambda n: f"transpose([{'1,' * n}])", _string, 16, 990, "limit is 16"),
    "elements": Case(lambda n: f"transpose({n})", _string, 2**40, 10**100, r"2\^40"),
    "iterations": Case(lambda n: reduction_axes(n, 2**31), _definition, 2, 32, r"2\^62"),
    "reduction axes": Case(reduction_axes, _definition, 32, 10**4, "limit is 32"),
    "name": Case(lambda n: stages(1).replace("T0", "T" * n), _definition, 1000, 10**6, "is 1,000"),
    "definition bytes": Case(lambda n: "{}".ljust(n), _definition, 0, 40 * MIB, "16 MiB"),
    "definition values": Case(definition_values, _definition, 0, 10**7, "2,000,000"),
    "JSON nesting": Case(lambda n: "[" * n + "]" * n, _definition, 0, 10**5, "nested too deeply"),
    "stages": Case(stages, _definition, 1000, 4999, "limit is 1000"),
    "inputs": Case(inputs, _definition, 4000, 20_000, "limit is 5,000"),
    "nodes": Case(nodes, _definition, 200_000, 210_000, "limit is 200000"),
    "expression nesting": Case(nesting, _definition, 199, 10**4, "200 deep"),
    "branches": Case(branches, _definition, 14, 90, "counting each branch"),
    "conditions": Case(conditions, _definition, 250, 3000, "counting each branch"),
    "enumerations": Case(enumerations, _definition, 2, 1000, "cannot be shown"),
    "enumerated index": Case(long_index, _definition, 500, 10**4, "cannot be shown"),
    "steps": Case(steps, _trace, 50_000, 100_000, "limit is 50,000"),
    "index map nesting": Case(index_map, _trace, 200, 900, "limit is 200"),
    "loops": Case(loops, _trace, 96, 4000, "limit is 96"),
    "list": Case(loops, _trace, 0, 10**5, "limit is 4,000"),
    "added stages": Case(added_stages, _trace, 524, 10**4, "limit of 524 stages"),
    "relations": Case(relations, _trace, 256, 2000, "limit of 256 splits"),
    "attachments": Case(attachments, _trace, 128, 300, "limit is 256 loops and stages"),
    "late splits": Case(late_splits, _trace, 3, 100, "limit is 256 loops and stages"),
    "layouts": Case(layouts, _trace, 4, 100, "too complex"),
    "factors": Case(factors, _trace, 1, 95, "too many iterations"),
    "groups": Case(groups, _trace, 1000, 10**4, "limit of 1000 groups"),
    "target bytes": Case(target_bytes, _target, MIB, 10 * MIB, "1 MiB"),
    "file bytes": Case(archive_bytes, ms.load_records, 600 * MIB, 8 * 2**30, "2048 MiB"),
    "file values": Case(archive_values, ms.load_records, 2**24, 2**26 + 1000, "67,108,864"),
    "xz dictionary": Case(dictionary, ms.load_records, 64 * MIB, 2**31, "Memory usage limit"),
    "records": Case(archive_records, ms.load_records, 10**6, 4 * 10**6 + 1, "limit is 4,000,000"),
    "trees": Case(trees, ms.CostModel.load, 10**4, 10**9, "limit is 10,000"),
    "array bytes": Case(array_bytes, ms.CostModel.load, 0, 4 * 2**30, "more than its shape"),
    "model records": Case(model_records, ms.CostModel.load, 2**16, 10**5, "limit is 65,536"),
    "layer width": Case(layer_width, Policy.load, 2048, 10**6, "2048 wide"),
    "row bytes": Case(row_bytes, ms.load_records, 0, 9 * 10**8, "64 MiB"),
    "endless view": Case(endless_view, ms.load_records, 0, 1, "recursive view"),
}


def _in_a_child(work):
    """Returns its exit status and its peak of resident memory."""
    if not (child := os.fork()):
        try:
            work()
            sys.stdout.flush()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss // 1024


def run(name, side, path):
    case, report = CASES[name], path.with_name("report")

    def write():
        content = case.make(getattr(case, side))
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def read():
        memory, seconds = CAPS[side]
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + memory,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)
        start, refusal = time.process_time(), None
        try:
            case.read(path)
        except ms.Error as error:
            refusal = str(error)[:400]
        report.write_text(
            json.dumps({"seconds": round(time.process_time() - start, 2), "refusal": refusal})
        )

    report.write_text("{}")
    status, peak = _in_a_child(write)
    status, peak = (status, peak) if status else _in_a_child(read)
    return {"name": name, "side": side, "status": status, "MiB": peak} | json.loads(
        report.read_text()
    )


if __name__ == "__main__":
    sides = [each for each in CAPS if each in sys.argv] or list(CAPS)
    with tempfile.TemporaryDirectory() as folder:
        for name in [each for each in CASES if each in sys.argv] or CASES:
            for side in sides:
                if getattr(CASES[name], side):
                    print(json.dumps(run(name, side, Path(folder, "input"))), flush=True)
