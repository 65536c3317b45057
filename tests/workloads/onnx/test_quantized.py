"""Quantised models, as ONNX Runtime's quantiser writes them, give ONNX Runtime's values."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import metaschedule as ms
from metaschedule.codegen.language.definition import definitions_of
from metaschedule.codegen.language.words import byte_product
from support.onnx_models import (
    Model,
    assert_close,
    assert_matches,
    by_reference,
    by_runtime,
    sampled_kernel,
)


def levels(m, *shape, dtype):
    return m.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def integer_products(tasks):
    stages = (e for step in tasks.steps for e in definitions_of(step.task.workload).values())
    return sum(byte_product(each) is not None for each in stages)


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("right", ["uint8", "int8"])
def test_integer_products_are_numpys(left, right, tmp_path):
    m = Model()
    a, za = levels(m, 2, 5, 19, dtype=left), levels(m, 5, dtype=left)
    b, zb = levels(m, 19, 21, dtype=right), levels(m, 21, dtype=right)
    product = m.MatMulInteger(m.input(dtype=left, values=a), b, m.input(dtype=left, values=za), zb)
    tasks = ms.tasks_from_onnx(m.save(product, tmp_path))
    want = (a.astype(int) - za[:, None]) @ (b.astype(int) - zb)
    np.testing.assert_array_equal(ms.Network(tasks, sampled_kernel)(m.feeds)[product], want)


@pytest.mark.parametrize(
    ("depth", "settings"),
    [
        (6, {"pads": [1, 2, 1, 0]}),
        (3, {"pads": [1] * 4, "group": 2, "strides": [2, 1], "dilations": [1, 2]}),
        (1, {"auto_pad": "SAME_UPPER", "group": 6}),
    ],
)
def test_a_padded_convolution_with_zero_points_is_exact(depth, settings, tmp_path):
    m = Model()
    x = m.input(dtype="uint8", values=levels(m, 1, 6, 7, 9, dtype="uint8"))
    weights = levels(m, 12, depth, 3, 3, dtype="uint8")
    sums = m.ConvInteger(x, weights, np.uint8(201), np.uint8(77), **settings)
    assert integer_products(assert_matches(m.save(sums, tmp_path), m.feeds)) == 1


@pytest.mark.parametrize("offset", [0, 5, -5, None], ids=["signed", "above", "below", "zeros"])
def test_dynamic_quantisation_is_exact_and_reads_its_input_twice(offset, tmp_path):
    m = Model()
    values = np.zeros((3, 50)) if offset is None else m.rng.standard_normal((3, 50)) + offset
    results = m.DynamicQuantizeLinear(x := m.input(values=values), outputs=3)
    tasks = ms.tasks_from_onnx(path := m.save(results, tmp_path))
    want = by_runtime(path, m.feeds)
    for name, got in ms.Network(tasks, sampled_kernel)(m.feeds).items():
        np.testing.assert_array_equal(got, want[name], strict=True)
    assert sum(port.name == x for step in tasks.steps for port in step.inputs) == 2


def network():
    """Convolutions with a residual sum and pooling, an embedding, and three kinds of product."""
    m = Model()
    x = m.Relu(m.Conv(m.input(1, 3, 9, 9), m.weight(10, 3, 3, 3), m.weight(10), pads=[1] * 4))
    y = m.Conv(x, m.weight(10, 1, 3, 3), m.weight(10), pads=[1] * 4, group=10)
    x = m.MaxPool(m.Add(x, m.Conv(y, m.weight(10, 10, 1, 1))), kernel_shape=[2, 2])
    x = m.Flatten(m.GlobalAveragePool(m.Concat(x, m.Mul(x, m.Sigmoid(x)), axis=1)))
    x = m.Gemm(x, m.weight(7, 20), m.weight(7), transB=1)
    rows = m.Gather(m.weight(30, 7), m.input(dtype="int64", values=[4, 29, 0, 11, 4]))
    x = m.Add(m.MatMul(m.Add(rows, x), m.weight(7, 6)), m.weight(6))
    scores = m.Mul(m.MatMul(x, m.Transpose(x)), 0.5)  # QLinearMul then has a scalar operand
    return m, m.MatMul(m.Softmax(scores), x)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel", "products"),
    [
        (None, None, QuantType.QInt8, True, 5),
        (None, None, QuantType.QUInt8, False, 5),
        (QuantFormat.QDQ, QuantType.QInt8, QuantType.QInt8, True, 7),
        (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QUInt8, False, 7),
        (QuantFormat.QOperator, QuantType.QUInt8, QuantType.QInt8, True, 7),
        (QuantFormat.QOperator, QuantType.QInt8, QuantType.QInt8, False, 7),
    ],
    ids=str,
)
def test_each_format_of_the_quantiser(form, activations, weights, per_channel, products, tmp_path):
    m, output = network()
    model = onnx.shape_inference.infer_shapes(m.proto(output))
    path, options = tmp_path / "model.onnx", {"weight_type": weights, "per_channel": per_channel}
    # Without VNNI, ONNX Runtime's sums of uint8 times int8 saturate unless the weights have 7 bits.
    is_mixed = weights == QuantType.QInt8 and activations != QuantType.QInt8
    options["reduce_range"] = is_mixed and ms.target("cpu").dot_kinds == ("s16s16",)
    if form is None:
        quantization.quantize_dynamic(model, path, **options)
    else:
        reader = Calibration(m.feeds)
        quantization.quantize_static(
            model, path, reader, form, activation_type=activations, **options
        )
    tasks = assert_matches(path, m.feeds)
    assert integer_products(tasks) == products
    values = by_reference(tasks, m.feeds)
    for step in tasks.steps if form is None else ():
        alone = step.to_onnx()
        feeds = {
            each.name: np.asarray(values[each.name]).reshape(
                [d.dim_value for d in each.type.tensor_type.shape.dim]
            )
            for each in alone.graph.input
        }
        assert_close(values[step.output.name], by_runtime(alone, feeds)[step.output.name], step)


def test_onnx_runtimes_own_copies_of_the_conversions_are_read(tmp_path):
    m, own = Model(), {"domain": "com.microsoft"}
    grid, scales = (0.05, np.uint8(100)), [0.1, 0.2, 0.3]
    x = m.DequantizeLinear(m.QuantizeLinear(m.input(4, 6), *grid, **own), *grid, **own)
    weights = m.DequantizeLinear(levels(m, 3, 6, dtype="int8"), scales, axis=0, **own)
    path = m.save(m.Gemm(x, weights, transB=1), tmp_path)
    assert integer_products(assert_matches(path, m.feeds, compiled=False)) == 1


def test_onnx_runtime_runs_the_step_of_a_convolution_with_a_scale_for_each_channel(tmp_path):
    m = Model()
    x = m.DequantizeLinear(m.input(1, 2, 4, 4, dtype="int8"), 0.1, np.int8(3))
    grid = [0.1, 0.2, 0.3], np.zeros(3, "int8")
    y = m.Conv(x, m.DequantizeLinear(levels(m, 3, 2, 3, 3, dtype="int8"), *grid, axis=0))
    (step,) = assert_matches(path := m.save(y, tmp_path), m.feeds, compiled=False).steps
    assert_close(by_runtime(step.to_onnx(), m.feeds)[y], by_runtime(path, m.feeds)[y])


def test_scales_that_vary_along_a_sum_leave_it_in_floats(tmp_path):
    m = Model()
    x = m.DequantizeLinear(m.input(4, 6, dtype="int8"), 0.1, np.int8(3))
    weights, scales = levels(m, 6, 6, dtype="int8"), m.rng.random(6).astype("float32")
    by_row, by_column = (m.DequantizeLinear(weights, scales, axis=axis) for axis in (0, 1))
    for product, count in [
        (m.MatMul(x, by_row), 0),
        (m.MatMul(x, by_column), 1),
        (m.Gemm(x, by_column, transB=1), 0),
        (m.Gemm(x, by_row, m.weight(6), transB=1, alpha=0.5, beta=-2.0), 1),
        (m.Gemm(x, x, transA=1), 1),
    ]:
        assert integer_products(assert_matches(m.save(product, tmp_path), m.feeds, False)) == count


def test_a_sum_that_could_wrap_stays_in_floats(tmp_path):
    m = Model()
    x = m.DequantizeLinear(m.input(dtype="uint8", values=np.full((1, 40_000), 255)), 0.5)
    tasks = ms.tasks_from_onnx(m.save(m.Gemm(x, x, transB=1), tmp_path))
    (got,) = ms.Network(tasks, ms.build)(m.feeds).values()
    assert got.item() == pytest.approx(40_000 * 127.5**2, rel=1e-4)


def test_moves_and_pools_work_on_the_integers(tmp_path):
    m = Model()
    grid = 0.1, np.uint8(9)

    def again(x, grid=grid):
        return m.DequantizeLinear(m.QuantizeLinear(x, *grid), *grid)

    x = m.DequantizeLinear(
        m.input(dtype="uint8", values=levels(m, 1, 4, 6, 6, dtype="uint8")), *grid
    )
    x = again(m.Flatten(again(m.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]))))
    weights = m.DequantizeLinear(levels(m, 5, 36, dtype="int8"), [0.1, 0.2, 0.3, 0.4, 0.5], axis=0)
    tasks = assert_matches(m.save(m.MatMul(x, m.Transpose(weights)), tmp_path), m.feeds)
    pool, _ = tasks.steps
    assert {each.dtype for each in pool.task.workload.stages} == {"uint8"}
    assert integer_products(tasks) == 1
    for other in [(0.13, np.uint8(9)), (0.1, np.uint8(200)), (0.1, np.int8(9))]:
        assert_matches(m.save(again(x, other), tmp_path), m.feeds, compiled=False)
    negated = m.DequantizeLinear(m.inputs[0].name, -0.1)
    assert_matches(m.save(m.MaxPool(negated, kernel_shape=[2, 2]), tmp_path), m.feeds, False)


def test_a_malformed_setting_is_an_error_that_names_its_node(tmp_path):
    m = Model()
    x = m.DequantizeLinear(m.input(4, 4, dtype="int8"), [0.1, 0.2, 0.3, 0.4])
    with pytest.raises(ms.InputError, match=r"'turn' .* bad setting"):
        ms.tasks_from_onnx(m.save(m.Transpose(x, perm=1, name="turn"), tmp_path))
