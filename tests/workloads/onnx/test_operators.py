"""Every operator, under the settings that change its meaning, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from metaschedule.workloads.onnx.operators import OPERATORS
from metaschedule.workloads.onnx.operators.quantization import DYNAMIC_SCALE
from metaschedule.workloads.onnx.operators.registry import CONSTANT_POWER, SELECT
from support.onnx_models import Model, assert_matches

ODD = [0.0, -0.0, 1.0, -1.0, 2.5, -2.5, 1e-9, -30.0, 90.0, 3e20, -3e20, np.inf, -np.inf]
BIG = 2**63 - 1


def unary(op, values=ODD, **settings):
    return lambda m: getattr(m, op)(m.input(values=values), **settings)


def binary(op, dtype="float32", **settings):
    return lambda m: getattr(m, op)(
        m.input(2, 1, 5, dtype=dtype),
        m.input(3, 1, dtype=dtype, values=[[-3], [0], [2]]),
        **settings,
    )


def on(op, shape, *settings, dtype="float32", **attributes):
    return lambda m: getattr(m, op)(m.input(*shape, dtype=dtype), *settings, **attributes)


def weighted(op, shape, *weights, dtype="float32", **attributes):
    return lambda m: getattr(m, op)(
        m.input(*shape, dtype=dtype), *(m.weight(*e, dtype=dtype) for e in weights), **attributes
    )


def looked_up(op, shape, indices, **attributes):
    return lambda m: getattr(m, op)(
        m.input(*shape), m.input(dtype="int64", values=indices), **attributes
    )


def resize(sizes, mode, coordinates, **attributes):
    return on(
        "Resize", (1, 2, 4, 6), "", "", [1, 2, *sizes], mode=mode,
        coordinate_transformation_mode=coordinates, **attributes,
    )  # fmt: skip


def halves(m, value, *shape):
    return m.input(dtype="float16", values=np.full(shape, value))


def batch_norm(m):
    positive = m.constant([0.5, 2.0, 0.0])
    return m.BatchNormalization(
        m.input(2, 3, 4, 5), m.weight(3), m.weight(3), m.weight(3), positive
    )


IMAGE, CUBE, FINITE = (2, 4, 7, 8), (3, 4, 5), ODD[:9]
CASES = {
    20: [
        *map(unary, ["Neg", "Abs", "Relu", "Sigmoid", "Tanh", "Erf", "Floor", "Ceil", "Sign"]),
        *map(unary, ["Sqrt", "Log", "Reciprocal", "Softplus", "Identity", "Dropout", "IsInf"]),
        *(unary(op, FINITE) for op in ["HardSwish", "HardSigmoid", "Gelu", "Elu", "LeakyRelu"]),
        *(unary(op, ODD[:8]) for op in ["Exp", "Mish", "Selu", "Softsign", "ThresholdedRelu"]),
        unary("Gelu", FINITE, approximate="tanh"), unary("LeakyRelu", alpha=0.3),
        unary("IsInf", detect_negative=0), unary("IsNaN", [1, np.nan, np.inf]),
        *(unary("Cast", FINITE, to=to) for to in (TensorProto.BOOL, TensorProto.INT32, 10, 11)),
        *map(binary, ["Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Equal", "Less", "Greater"]),
        *(binary(op, "int64") for op in ["LessOrEqual", "GreaterOrEqual", "Mul", "Max"]),
        *(binary(op, "bool") for op in ["And", "Or", "Xor", "Equal"]),
        on("Not", CUBE, dtype="bool"), on("Cast", CUBE, dtype="bool", to=1), on("Neg", ()),
        on("Div", CUBE, np.int32([-4, 3, 1, -1, 7]), dtype="int32"),
        on("Mod", CUBE, [-4, 3, 1, -1, 7], dtype="int64"),
        on("Mod", CUBE, [-4, 3, 1, -1, 7], dtype="int64", fmod=1),
        *(on("Pow", CUBE, power) for power in (0.0, 2.0, 3, 0.5, -0.5, -1.0, 1.7)),
        *(lambda m, y=y: m.Pow(m.input(values=ODD), y) for y in (0.5, -0.5, 1.7, -3, 65, [[2]])),
        binary("Pow"), on("Pow", CUBE, [0, 1, 2, 3, 5], dtype="int32"),
        lambda m: m.Pow(2.0, m.input(4)), on("Pow", CUBE, np.int64([-2, -1, 0, 3, 70])),
        *map(unary, ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh"]),
        *map(unary, ["Acosh", "Atanh", "Round"]), unary("Celu", FINITE, alpha=2.0),
        unary("Shrink", lambd=1.5, bias=0.5), binary("Mod", fmod=1),
        *(binary(f"Bitwise{op}", "int32") for op in ("And", "Or", "Xor")),
        on("BitwiseNot", CUBE, dtype="uint8"), on("SpaceToDepth", (2, 3, 4, 6), blocksize=2),
        on("OneHot", (3, 4), 12, [0.5, 2.0], dtype="int64", axis=1),
        on("Pad", CUBE, [0, -1, 2, 0, 2, -1], mode="reflect"),
        on("QuantizeLinear", CUBE, 0.01, np.uint8(100)),
        on("QuantizeLinear", CUBE, [0.01, 0.1, 0.2, 0.5], np.int8([0, -3, 100, 7])),
        on("MatMulInteger", (3, 2), np.int8([[1, -128], [127, 5]]), np.uint8(9), dtype="uint8"),
        on("ConvInteger", (1, 1, 3, 4), np.uint8([[[[1, 255]]]]), np.uint8(9), dtype="uint8",
           pads=[0, 1, 1, 0]),
        on("DequantizeLinear", CUBE, [0.1, 2.0, 3.0], np.int8([127, 0, -99]), dtype="int8", axis=0),
        *(on(op, IMAGE, dtype=dtype, axis=axis, keepdims=last, select_last_index=last)
          for op in ("ArgMax", "ArgMin") for dtype, axis, last in
          [("float32", 1, 0), ("int32", -1, 1), ("int32", 2, 0)]),
        *(on("CumSum", CUBE, axis, exclusive=exclusive, reverse=reverse)
          for axis, exclusive, reverse in [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (1, 1, 1)]),
        on("CumSum", (2, 1500), 1, dtype="int64", reverse=1), on("CumSum", (1, 3), 0, exclusive=1),
        on("ReduceMean", CUBE, [1], dtype="int32"), on("ReduceL2", CUBE, [1], dtype="int32"),
        on("LpPool", IMAGE, kernel_shape=[2, 3], pads=[1] * 4, p=3), on("GlobalLpPool", IMAGE),
        on("LpNormalization", CUBE, axis=1), on("LpNormalization", CUBE, p=1),
        on("LRN", IMAGE, size=3, alpha=0.5), on("MeanVarianceNormalization", IMAGE),
        lambda m: m.LayerNormalization(m.input(*CUBE), m.weight(5), outputs=3),
        lambda m: m.Neg(m.LayerNormalization(m.Relu(m.input(*CUBE)), m.weight(5), outputs=3)[2]),
        weighted("GroupNormalization", IMAGE, (2,), (2,), num_groups=2),
        resize((3, 9), "linear", "half_pixel_symmetric"),
        on("Clip", CUBE, -0.5, 0.7), on("Clip", CUBE, "", 0.7), on("Clip", CUBE),
        on("CastLike", CUBE, np.float16(0)), weighted("PRelu", IMAGE, (4, 1, 1)), batch_norm,
        lambda m: m.Mean(m.input(3, 4), m.input(3, 4), m.weight(3, 4)),
        lambda m: m.Where(m.input(4, 1, dtype="bool"), m.input(*CUBE), -np.inf),
        on("Transpose", CUBE), on("Transpose", IMAGE, perm=[0, 2, 3, 1]),
        on("Reshape", CUBE, [0, -1]), on("Flatten", IMAGE, axis=-1), on("Unsqueeze", CUBE, [0, -1]),
        on("Squeeze", (1, 3, 1)), on("Expand", (4, 1), [2, 1, 3]), on("Tile", CUBE, [1, 2, 3]),
        on("Slice", CUBE, [1, -4], [BIG, -1], [0, -1], [1, 2]),
        on("Slice", CUBE, [-1, 9], [-BIG, 0], [1, 2], [-1, -2]),
        on("Slice", CUBE, [-9], [-BIG], [0], [-BIG]),
        on("Split", CUBE, [1, 4], axis=-1, outputs=2),
        on("Split", (7, 2), num_outputs=3, outputs=3),
        on("DepthToSpace", IMAGE, blocksize=2), on("DepthToSpace", (1, 8, 2, 3), blocksize=2),
        on("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode="CRD"),
        weighted("Concat", CUBE, (3, 1, 5), (3, 0, 5), (3, 6, 5), axis=-2),
        on("Pad", CUBE, [1, 0, -1, 0, 2, 3], 1.5), on("Pad", CUBE, [2, 1], "", [-1]),
        *(on("Pad", CUBE, [0, 2, 1, 0, 1, 3], mode=mode) for mode in ("edge", "reflect", "wrap")),
        on("Trilu", CUBE), on("Trilu", CUBE, -1, upper=0), on("Trilu", CUBE, 2, dtype="bool"),
        on("Gather", CUBE, -1, axis=1), on("Gather", CUBE, [[0, -1], [2, 1]], axis=-1),
        looked_up("Gather", CUBE, [[0, -3, 2], [-1, 1, 1]]), looked_up("Gather", CUBE, 3, axis=2),
        looked_up("GatherElements", (3, 4), [[0, -1], [3, 2], [1, -4]], axis=1),
        looked_up("GatherND", CUBE, [[0, -1], [2, 1]]),
        looked_up("GatherND", CUBE, [[1], [0], [-1]], batch_dims=1),
        on("Resize", IMAGE, "", [1.0, 1.0, 2.0, 0.5]),
        on("Resize", (1, 1, 10, 10), "", [1.0, 1.0, 0.7, 0.9], mode="linear"),
        on("Resize", IMAGE, "", [1.0, 1.0, 1.5, 2.0], mode="linear"),
        resize((8, 9), "nearest", "asymmetric", nearest_mode="floor"),
        resize((2, 12), "nearest", "half_pixel", nearest_mode="round_prefer_ceil"),
        resize((8, 3), "nearest", "asymmetric", nearest_mode="ceil"),
        resize((7, 11), "linear", "align_corners"), resize((1, 9), "linear", "pytorch_half_pixel"),
        *(weighted("MatMul", *shapes) for shapes in [
            [(3, 4), (4, 5)], [(4,), (2, 4, 5)], [CUBE, (5,)], [(4,), (4,)], [(3, 1), (1, 4)],
            [(2, 1, 3, 4), (5, 4, 2)],
        ]),
        weighted("Gemm", (4, 3), (5, 4), (5,), transA=1, transB=1, alpha=0.5, beta=-2.0),
        weighted("Gemm", (3, 4), (4, 5), (3, 1)), weighted("Gemm", (3, 4), (4, 5)),
        weighted("Gemm", (3, 4), (4, 5), (5,), dtype="float16"),
        lambda m: m.Gemm(halves(m, 200, 2, 4), halves(m, 200, 4, 2), alpha=1 / 64),
        lambda m: m.Mean(halves(m, 6e4, 3), halves(m, 6e4, 3)),
        weighted("ConvTranspose", IMAGE, (4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER",
                 output_padding=[1, 1]),
        weighted("Einsum", IMAGE, (2, 4, 3, 8), equation="bhid, bhjd -> bhij"),
        weighted("Einsum", CUBE, (3, 5, 2), equation="...ij,...jk"),
        on("Einsum", (3, 4, 4), equation="bii->i"),
        weighted("Conv", IMAGE, (6, 4, 3, 2), (6,), pads=[1, 0, 2, 1], strides=[2, 1]),
        weighted("Conv", IMAGE, (6, 2, 3, 3), group=2, dilations=[2, 1]),
        weighted("Conv", IMAGE, (8, 1, 3, 3), (8,), group=4, pads=[1] * 4),
        weighted("Conv", IMAGE, (3, 4, 2, 3), auto_pad="SAME_UPPER", strides=[1, 2]),
        weighted("Conv", IMAGE, (3, 4, 2, 3), auto_pad="SAME_LOWER", strides=[1, 2]),
        weighted("Conv", IMAGE, (3, 4, 1, 1), auto_pad="VALID", strides=[2, 2]),
        weighted("Conv", (1, 3, 9), (2, 3, 3), pads=[1, 1]),
        weighted("Conv", (1, 2, 4, 5, 4), (3, 2, 2, 3, 1), pads=[0, 1, 0] * 2),
        weighted("ConvTranspose", IMAGE, (4, 3, 4, 3), (3,), strides=[2, 2], pads=[1, 0, 1, 1]),
        weighted("ConvTranspose", IMAGE, (4, 3, 3, 2), group=2, strides=[2, 3],
                 output_padding=[1, 2]),
        weighted("ConvTranspose", IMAGE, (4, 2, 3, 3), dilations=[2, 1], pads=[3, 0, 0, 1]),
        weighted("ConvTranspose", IMAGE, (4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
        weighted("ConvTranspose", IMAGE, (4, 2, 3, 3), strides=[2, 2], output_shape=[14, 16]),
        on("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        on("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 3], dilations=[2, 1], ceil_mode=1),
        on("MaxPool", (1, 2, 5, 5), kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
        *(on("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 0, 1],
             count_include_pad=border, ceil_mode=ceil) for border in (0, 1) for ceil in (0, 1)),
        on("AveragePool", IMAGE, kernel_shape=[2, 3], dilations=[2, 2], pads=[1, 1, 1, 2]),
        on("AveragePool", IMAGE, kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
        on("GlobalAveragePool", IMAGE), on("GlobalMaxPool", CUBE),
        *(on(f"Reduce{kind}", CUBE, [0, -1], keepdims=0) for kind in
          ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp", "LogSum", "Prod"]),
        on("ReduceSum", CUBE), on("ReduceSum", CUBE, noop_with_empty_axes=1),
        on("ReduceSum", CUBE, [1], dtype="int64"),
        on("Softmax", CUBE), on("Softmax", CUBE, axis=1), on("LogSoftmax", CUBE, axis=0),
        on("Softmax", CUBE, dtype="float16"), on("Softmax", CUBE, dtype="float64"),
        weighted("LayerNormalization", CUBE, (5,), (5,)),
        weighted("LayerNormalization", CUBE, (4, 5), axis=1, epsilon=0.3),
        weighted("LayerNormalization", CUBE, (5,), (5,), dtype="float16"),
        weighted("InstanceNormalization", IMAGE, (4,), (4,)),
    ],
    23: [
        weighted("RMSNormalization", CUBE, (5,)),
        weighted("GroupNormalization", IMAGE, (4,), (4,), num_groups=2),
        lambda m: m.RotaryEmbedding(
            m.input(1, 2, 3, 8), m.weight(5, 4), m.weight(5, 4), np.int64([[0, 4, 2]])
        ),
        lambda m: m.Attention(*(m.input(1, 2, 5, 4) for _ in "qkv"), is_causal=1),
    ],
    11: [
        on("Softmax", CUBE), on("LogSoftmax", CUBE, axis=-1), on("ReduceMean", CUBE, axes=[-1]),
        batch_norm,
        on("Unsqueeze", CUBE, axes=[-2, -1]), on("Squeeze", (1, 2, 1, 3), axes=[2, 0]),
        on("Split", CUBE, axis=1, split=[3, 1], outputs=2),
    ],
    9: [
        on("Clip", CUBE, min=0.0, max=0.6), on("Pad", CUBE, pads=[0, 1, 0, 0, 0, 2], value=3.0),
        on("Slice", CUBE, starts=[1], ends=[3], axes=[2]), on("Upsample", IMAGE, [1.0, 1, 2, 3]),
        on("Upsample", IMAGE, [1.0, 1, 2, 2], mode="linear"),
    ],
}  # fmt: skip


def models():
    for opset, cases in CASES.items():
        for case in cases:
            m = Model(opset)
            outputs = case(m)
            yield pytest.param(m, outputs, id=f"{m.nodes[-1].op_type}-{opset}")


@pytest.mark.parametrize(("m", "outputs"), list(models()))
def test_an_operator_gives_the_values_of_onnx_runtime(m, outputs, tmp_path):
    assert_matches(m.save(outputs, tmp_path), m.feeds)


@pytest.mark.parametrize(("m", "outputs"), list(models()))
def test_an_operator_on_constants_is_folded_to_the_same_values(m, outputs, tmp_path):
    m.weights += [numpy_helper.from_array(array, name) for name, array in m.feeds.items()]
    m.inputs.clear()
    assert not assert_matches(m.save(outputs, tmp_path), {}, compiled=False).steps


def test_every_operator_has_a_case():
    tried = {node.op_type for each in models() for node in each.values[0].nodes}
    newer_than_the_runtime = {"Log1p", "Expm1", "CumProd", "LogCumSumExp"}  # see test_accuracy.py
    assert set(OPERATORS) - tried == {
        SELECT,
        CONSTANT_POWER,
        DYNAMIC_SCALE,
        *newer_than_the_runtime,
    }
