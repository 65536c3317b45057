"""The `onnx` package's own node tests: each gives its values, or is not covered for a known reason.

The cases whose names hold `_expanded` are left out. They are function bodies written out as graphs,
and the importer expands the same bodies when it runs the cases that they come from.
"""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import metaschedule as ms
from metaschedule.workloads.onnx.operators import OPERATORS
from support.onnx_models import by_runtime

# Each case of these operators is covered, unless it has one of the reasons below.
COVERED = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike
    CausalConvWithState Ceil Celu CenterCropPad Clip Concat Constant Conv ConvTranspose Cos Cosh
    CumProd CumSum DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu
    Equal Erf Exp Expand Expm1 Flatten FlexAttention Floor Gather GatherElements GatherND GeGLU
    Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual
    GroupNormalization GroupedMatMul HardSigmoid HardSwish Identity InstanceNormalization IsInf
    IsNaN LRN LayerNormalization LeakyRelu Less LessOrEqual Log Log1p LogCumSumExp LogSoftmax
    LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg
    NegativeLogLikelihoodLoss Not OneHot Or PRelu Pack Pad Pow QuantizeLinear RMSNormalization
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RotaryEmbedding Round Selu Shape
    Shrink Sigmoid Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu Tile Transpose
    Trilu Unpack Unsqueeze Upsample Where Xor
    ConvInteger MatMulInteger QLinearConv QLinearMatMul
""".split()  # noqa: SIM905
ANY_OPERATOR = "its type, (?!(float(16|32|64)|u?int8|int32|int64|bool),)|it has an empty tensor"
LIMITS = {
    "BatchNormalization": "training",
    "Dropout": "training|an output after its first",
    "Identity": "a shape of it is known only at run time",  # of a sequence or an optional
    "MaxPool": "an output after its first",
    "Resize": "cubic|antialias|tf_crop_and_resize|aspect ratio",
}
# Its expected values count the part of a window beyond the padding. No runtime's do.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
OLDEST_OPSET = 7


@functools.cache
def cases_by_operator():
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for case in collect_testcases():
            if "_expanded" not in case.name:
                found[case.model.graph.node[-1].op_type].append(case)
    return found


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def imported(case, folder, fed):
    """Its tasks and its feeds, with every input after the first `fed` made a constant."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for each in model.opset_import:  # a case has the opset in which its operator last changed
        each.version = each.version if each.domain else max(each.version, OLDEST_OPSET)
    feeds = {}
    for n, (port, value) in enumerate(zip(model.graph.input, case.data_sets[0][0], strict=True)):
        array = as_array(value)
        if n >= fed and isinstance(array, np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
            continue
        feeds[port.name] = array
        for dim, extent in zip(port.type.tensor_type.shape.dim, getattr(array, "shape", ())):  # noqa: B905
            dim.dim_value = extent
    onnx.save(model, folder / "model.onnx")
    return ms.tasks_from_onnx(folder / "model.onnx"), feeds


def assert_right(case, outputs, folder):
    names = [each.name for each in case.model.graph.output]
    wanted = dict(zip(names, map(as_array, case.data_sets[0][1]), strict=True))
    if case.name in DISPUTED:
        wanted = by_runtime(case.model, {"x": case.data_sets[0][0][0]})
    for name, want in wanted.items():
        got = outputs[name]
        assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name)
        else:
            np.testing.assert_array_equal(got, want, case.name)


def reason_left_out(case, folder):
    """Checks its values and returns None, or returns why it is not covered.

    Cases feed settings such as axes at run time, where a real model has constants. So inputs are
    made constant, from the last, for as long as that is what stands in the way.
    """
    for fed in reversed(range(len(case.model.graph.input) + 1)):
        tasks, feeds = imported(case, folder, fed)
        if not tasks.uncovered:
            assert_right(case, ms.Network(tasks, ms.build)(feeds), folder)
            return None
        if fed <= 1 or not any("only at run time" in each.reason for each in tasks.uncovered):
            return tasks.uncovered[0].reason


@pytest.mark.parametrize("op", COVERED)
def test_the_cases_of_a_covered_operator_give_their_values(op, tmp_path):
    reasons = {case.name: reason_left_out(case, tmp_path) for case in cases_by_operator()[op]}
    known = re.compile(f"{ANY_OPERATOR}|{LIMITS.get(op, ANY_OPERATOR)}")
    assert {name: why for name, why in reasons.items() if why and not known.search(why)} == {}
    assert None in reasons.values()


def test_every_other_case_is_right_or_says_why_it_is_not_covered(tmp_path):
    known = re.compile(f"{ANY_OPERATOR}|the operator is not supported|only at run time")
    for op in cases_by_operator().keys() - COVERED:
        for case in cases_by_operator()[op]:
            why = reason_left_out(case, tmp_path)
            assert why is None or known.search(why), (case.name, why)


def test_every_lowered_operator_is_held_to_its_cases():
    assert {op for op in OPERATORS if op.isalnum()} <= set(COVERED)
