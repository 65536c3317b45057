"""Times products of 8-bit integers and of float16, beside our float32 and ONNX Runtime's integers.

    python benchmarks/narrow_types.py
    python benchmarks/narrow_types.py --target cpu-256     AVX2's instructions, on any later x86
    python benchmarks/narrow_types.py 0 3                  only those cases

Each case is an ONNX model of one node. Trials are kept in --folder, so a run resumes.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import onnx
import typer
from models import in_turns, onnx_runtime
from onnx import helper, numpy_helper

import metaschedule as ms

Arrays = dict[str, Any]
RNG = np.random.default_rng(0)


class Case(NamedTuple):
    """A product of `x` and `w`. With four dimensions, it is a convolution with channels last."""

    name: str
    x: tuple[int, ...]
    w: tuple[int, ...]
    types: tuple[str, str] = ("uint8", "int8")
    constant: bool = True  # whether `w` is


def product(m: int, n: int, k: int, note: str = "", **options: Any) -> Case:
    return Case(f"{m} × {n} × {k}{note}", (m, k), (k, n), **options)


def convolution(size: int, ci: int, co: int, kernel: int, depth: int | None = None) -> Case:
    name = f"{kernel} × {kernel}{' depthwise' * bool(depth)}, {size}² × {ci} to {co}"
    return Case(name, (1, size, size, ci), (co, depth or ci, kernel, kernel))


CASES = [
    product(128, 1536, 384),
    product(512, 768, 3072),
    product(197, 1000, 333),
    product(1, 2048, 2048),
    product(512, 512, 512, ", both variable", constant=False),
    product(512, 512, 512, ", both signed and variable", types=("int8", "int8"), constant=False),
    convolution(56, 64, 64, 3),
    convolution(14, 1024, 256, 1),
    convolution(56, 144, 144, 3, depth=1),
]


def draw(shape: tuple[int, ...], dtype: str) -> Any:
    if "float" in dtype:
        return RNG.standard_normal(shape).astype(dtype)
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def write(case: Case, types: tuple[str, str], path: Path) -> Arrays:
    """Writes the model, and returns its inputs. An integer convolution is quantised again."""
    arrays = {"x": draw(case.x, types[0]), "w": draw(case.w, types[1])}
    is_float = "float" in types[0]
    nodes = [helper.make_node("MatMul" if is_float else "MatMulInteger", ["x", "w"], ["y"])]
    if len(case.x) == 4:
        scales = {"one": 1, "step": 1e4 * np.sqrt(arrays["w"][0].size) / 40}
        arrays |= {name: np.float32(value) for name, value in scales.items() if not is_float}
        arrays |= {} if is_float else {"middle": np.uint8(128), "zero": np.int8(0)}
        inputs = ["image", "one", "middle", "w", "one", "zero", "step", "middle"]
        op, inputs = ("Conv", ["image", "w"]) if is_float else ("QLinearConv", inputs)
        settings = {"pads": [case.w[2] // 2] * 4, "group": case.x[3] // case.w[1]}
        nodes = [
            helper.make_node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
            helper.make_node(op, inputs, ["result"], **settings),
            helper.make_node("Transpose", ["result"], ["y"], perm=[0, 2, 3, 1]),
        ]
    feeds = {name: arrays.pop(name) for name in ("x" if case.constant else "xw")}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(e.dtype), e.shape)
        for name, e in feeds.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(e), name) for name, e in arrays.items()]
    outputs = [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph(nodes, "case", ports, outputs, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path
    )
    return feeds


def tuned(path: Path, feeds: Arrays, target: str, trials: int) -> tuple[Callable[[], Any], Any]:
    """The bound call of the model's one task, and the reference's result."""
    (step,) = ms.tasks_from_onnx(path).steps
    workload = step.task.workload
    kernel = ms.tune(
        workload, trials, target=target, database=path.with_name(f"{target}.db")
    ).kernel
    pairs = list(zip(step.inputs, workload.inputs, strict=True))
    arrays = [e.to_kernel(e.weights() if e.weights else feeds[e.name], t) for e, t in pairs]
    bound = kernel.bind(*[a for a, (port, _) in zip(arrays, pairs, strict=True) if port.weights])
    inputs = [a for a, (port, _) in zip(arrays, pairs, strict=True) if not port.weights]
    return partial(bound, *inputs, out=bound(*inputs)), workload.reference(*arrays)


def main(
    cases: Annotated[list[int] | None, typer.Argument(help="Positions among the cases.")] = None,
    target: str = "cpu",
    trials: int = 48,
    rounds: int = 9,
    halves: Annotated[bool, typer.Option(help="Time float16 too.")] = True,
    folder: Path = Path("build/narrow_types"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path, speeds = folder / "case.onnx", list[list[float]]()
    titles = ["against ONNX Runtime", "against float32", *["float16 against float32"] * halves]
    print(f"| case | int8, µs | {' | '.join(titles)} | ONNX Runtime's result |")
    print(f"| --- |{' ---: |' * (1 + len(titles))} --- |")
    for case in [CASES[n] for n in cases] if cases else CASES:
        calls = {}
        for dtype in ["float32", *["float16"] * halves, "int8"]:
            feeds = write(case, case.types if dtype == "int8" else (dtype, dtype), path)
            calls[dtype], want = tuned(path, feeds, target, trials)
            allowed = {"float32": 1e-5, "float16": 1e-3, "int8": 0}[dtype] * np.abs(want).max()
            np.testing.assert_allclose(calls[dtype](), want, 0, float(allowed))
        calls["theirs"] = onnx_runtime(path, {}, feeds)
        is_exact = np.array_equal(calls["theirs"]()["y"].reshape(want.shape), want)
        times = in_turns(calls, rounds)
        pairs = [("theirs", "int8"), ("float32", "int8"), *[("float32", "float16")] * halves]
        speeds.append([times[slow] / times[fast] for slow, fast in pairs])
        cells = [case.name, f"{1e6 * times['int8']:,.1f}", *(f"{e:.2f}" for e in speeds[-1])]
        print(f"| {' | '.join(cells)} | {'the same' if is_exact else 'differs'} |", flush=True)
    means = [f"{statistics.geometric_mean(each):.2f}" for each in zip(*speeds, strict=True)]
    print(f"| geometric mean | | {' | '.join(means)} | |")


if __name__ == "__main__":
    typer.run(main)
