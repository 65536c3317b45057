"""Times the kinds of work that the suite lacks, beside PyTorch, NumPy and ONNX Runtime.

    python benchmarks/unusual.py                 every case
    python benchmarks/unusual.py argmax cumsum   the cases whose names hold one of these words

Each case is one ONNX node, so it takes the way that a model's node would. Tuning runs are kept in
--database, and a later run only times them again.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import suite
import torch
import typer
from torch.nn import functional

import metaschedule as ms

torch.set_grad_enabled(False)
ROUNDS, REST_SECONDS = 3, 0.1


class Case(NamedTuple):
    """A node over the inputs `x` and `y`, and the same function in the libraries that have it."""

    node: str
    shapes: list[tuple[int, ...]]
    torch: Callable[..., Any]
    numpy: Callable[..., Any] | None = None
    dtype: str = "float32"
    is_image: bool = False  # PyTorch then also gets it with the channels last


def _product(*shapes: tuple[int, ...], dtype: str = "float32") -> Case:
    numpy = np.matmul if dtype in ("float32", "float64") else None  # the others have no BLAS
    return Case("MatMul(x, y)", list(shapes), torch.matmul, numpy, dtype)


def _conv(image: tuple[int, ...], filters: tuple[int, ...], dtype: str = "float32") -> Case:
    pad, groups = filters[-1] // 2, image[1] // filters[1]
    node = f"Conv<pads={[pad] * 4}, group={groups}>(x, y)"
    call = partial(functional.conv2d, padding=pad, groups=groups)
    return Case(node, [image, filters], call, dtype=dtype, is_image=True)


def _pool(kind: str, image: tuple[int, ...], size: int, stride: int) -> Case:
    pad = (size - 1) // 2
    settings = f"kernel_shape={[size] * 2}, strides={[stride] * 2}, pads={[pad] * 4}"
    call = partial(functional.avg_pool2d, count_include_pad=False)
    call = partial(functional.max_pool2d) if kind == "Max" else call
    call = partial(call, kernel_size=size, stride=stride, padding=pad)
    return Case(f"{kind}Pool<{settings}>(x)", [image], call, is_image=True)


def _along(node: str, name: str, shape: tuple[int, ...], axis: int, dtype: str = "float32") -> Case:
    in_torch = getattr(torch, {"max": "amax"}.get(name, name))
    in_numpy = getattr(np, name, None)
    node = node.format(axis=axis)
    return Case(
        node, [shape], partial(in_torch, dim=axis), in_numpy and partial(in_numpy, axis=axis), dtype
    )


def _mapped(node: str, name: str, *shapes: tuple[int, ...], dtype: str = "float32") -> Case:
    return Case(node, list(shapes), getattr(torch, name), getattr(np, name, None), dtype)


def _transpose(shape: tuple[int, ...], order: list[int], dtype: str = "float32") -> Case:
    return Case(
        f"Transpose<perm={order}>(x)",
        [shape],
        lambda x: x.permute(order).contiguous(),
        lambda x: x.transpose(order).copy(),
        dtype,
    )


_argmax = partial(_along, "ArgMax<axis={axis}, keepdims=0>(x)", "argmax")
_cumsum = partial(_along, "CumSum(x, axis{axis})", "cumsum")
_sum = partial(_along, "ReduceSum<keepdims=0>(x, axes{axis})", "sum")
_max = partial(_along, "ReduceMax<keepdims=0>(x, axes{axis})", "max")
_softmax = partial(_along, "Softmax<axis={axis}>(x)", "softmax")
CASES = {
    "float64 product": _product((384, 640), (640, 512), dtype="float64"),
    "float64 exp": _mapped("Exp(x)", "exp", (256, 1024), dtype="float64"),
    "float64 tanh": _mapped("Tanh(x)", "tanh", (256, 1024), dtype="float64"),
    "float64 softmax": _softmax((256, 1000), 1, "float64"),
    "float16 softmax": _softmax((256, 1000), 1, "float16"),
    "float16 add": _mapped("Add(x, y)", "add", (512, 1024), (1024,), dtype="float16"),
    "int32 product": _product((256, 256), (256, 256), dtype="int32"),
    "int64 maximum": _max((512, 1000), 1, "int64"),
    "uint8 maximum": _max((512, 1000), 1, "uint8"),
    "uint8 transpose": _transpose((1024, 1024), [1, 0], "uint8"),
    "uint8 image to planes": _transpose((480, 640, 3), [2, 0, 1], "uint8"),
    "batch of 64 products": _product((64, 64, 96), (64, 96, 64)),
    "batch of 64 convolutions": _conv((64, 32, 16, 16), (64, 32, 3, 3)),
    "batch of 64 depthwise": _conv((64, 96, 14, 14), (96, 1, 5, 5)),
    "batch of tiny products": _product((8192, 4, 4), (8192, 4, 4)),
    "cumsum of rows": _cumsum((512, 1000), 1),
    "cumsum of columns": _cumsum((1000, 512), 0),
    "cumsum of a vector": _cumsum((1_000_000,), 0),
    "max pool": _pool("Max", (1, 64, 112, 112), 3, 2),
    "wide max pool": _pool("Max", (1, 256, 20, 20), 9, 1),
    "average pool": _pool("Average", (8, 96, 35, 35), 3, 1),
    "global pool": Case(
        "GlobalAveragePool(x)",
        [(8, 1280, 7, 7)],
        partial(functional.adaptive_avg_pool2d, output_size=1),
        is_image=True,
    ),
    "argmax of rows": _argmax((512, 1000), 1),
    "argmax of short rows": _argmax((50_000, 10), 1),
    "argmax of columns": _argmax((21, 65_536), 0),
    "argmax of a vector": _argmax((150_000,), 0),
    "softmax of columns": _softmax((21, 65_536), 0),
    "softmax of short rows": _softmax((50_000, 10), 1),
    "softmax of one row": _softmax((1, 150_000), 1),
    "tiny product": _product((4, 4), (4, 4)),
    "tiny add": _mapped("Add(x, y)", "add", (16,), (16,)),
    "huge add": _mapped("Add(x, y)", "add", (4096, 4096), (4096, 4096)),
    "huge sum": _sum((4096, 8192), 1),
    "huge transpose": _transpose((4096, 4096), [1, 0]),
    "huge matrix by vector": _product((8192, 4096), (4096, 1)),
}


def model_of(case: Case) -> onnx.ModelProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype))
    kind = onnx.TensorProto.DataType.Name(element).lower()
    inputs = ", ".join(f"{kind}{list(s)} {n}" for n, s in zip("xy", case.shapes, strict=False))
    axes = [f"int64 axis{n} = {{{n}}}, int64[1] axes{n} = {{{n}}}" for n in range(2)]
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> node ({inputs}) => (z) '
        f"<{', '.join(axes)}> {{ z = {case.node} }}"
    )
    return onnx.shape_inference.infer_shapes(model)


def library_calls(case: Case, inputs: list[Any]) -> dict[str, Callable[[], Any]]:
    tensors = [torch.as_tensor(each) for each in inputs]
    calls = {"PyTorch": partial(case.torch, *tensors)}
    if case.is_image:
        moved = [each.contiguous(memory_format=torch.channels_last) for each in tensors]
        calls["PyTorch, channels last"] = partial(case.torch, *moved)
    if case.numpy:
        calls["NumPy"] = partial(case.numpy, *inputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = ms.target("cpu").cores, 4
    with contextlib.suppress(onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented):
        session = onnxruntime.InferenceSession(model_of(case).SerializeToString(), options)
        fed = dict(zip("xy", inputs, strict=False))
        calls["ONNX Runtime"] = lambda: session.run(None, fed)[0]
    return calls


def compare(case: Case, trials: int, database: Path) -> tuple[dict[str, float], float, float]:
    """Returns each contender's seconds, our relative error, and the seconds of tuning."""
    onnx.save(model_of(case), path := database.with_suffix(".onnx"))
    (task,) = ms.tasks_from_onnx(path)
    start = time.perf_counter()
    schedule = ms.tune(task.workload, trials=trials, database=database).schedule
    tuning, rng = time.perf_counter() - start, np.random.default_rng(0)
    draw = rng.standard_normal if case.dtype.startswith("float") else partial(rng.integers, 0, 99)
    inputs = [draw(shape).astype(case.dtype) for shape in case.shapes]
    shaped = [x.reshape(t.shape) for x, t in zip(inputs, task.workload.inputs, strict=True)]
    calls = library_calls(case, inputs) | {"ours": suite.kernel_call(schedule, shaped)}
    expected = np.ravel(case.torch(*[torch.as_tensor(each).double() for each in inputs]))
    error = np.abs(calls["ours"]().ravel() - expected).max() / np.abs(expected).max()
    timers = {who: partial(suite.bursts, call) for who, call in calls.items()}
    return suite.take_turns(timers, ROUNDS, REST_SECONDS), error, tuning


def main(
    words: Annotated[list[str] | None, typer.Argument(help="Parts of the cases' names.")] = None,
    trials: int = 32,
    database: Path = Path("build/unusual.db"),
) -> None:
    database.parent.mkdir(parents=True, exist_ok=True)
    print("| case | ours, µs | fastest library | × library | error | tuning, s |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    ratios = []
    for name in [each for each in CASES if not words or any(word in each for word in words)]:
        seconds, error, tuning = compare(CASES[name], trials, database)
        ours, best = seconds.pop("ours"), min(seconds, key=seconds.__getitem__)
        ratios.append(seconds[best] / ours)
        figures = f"{ratios[-1]:.2f} | {error:.0e} | {tuning:.1f}"
        print(f"| {name} | {ours * 1e6:,.1f} | {best} | {figures} |", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    typer.run(main)
