"""Operators on data of realistic size and range, against PyTorch or NumPy in float64.

Each case runs under the plain schedule, under a sampled one, and folded as a constant.
"""

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch.nn import functional

import metaschedule as ms
from support.onnx_models import Model, sampled_kernel

FLOATS = ["float16", "float32", "float64"]
RELATIVE = {"float16": 1e-3, "float32": 2e-6, "float64": 1e-14}
each_float = pytest.mark.parametrize("dtype", FLOATS)


@pytest.fixture
def check(tmp_path):
    def results(m, output):
        tasks = ms.tasks_from_onnx(m.save(output, tmp_path))
        yield from (ms.Network(tasks, each)(m.feeds)[output] for each in (ms.build, sampled_kernel))
        m.weights += [numpy_helper.from_array(array, name) for name, array in m.feeds.items()]
        m.inputs.clear()
        yield ms.Network(ms.tasks_from_onnx(m.save(output, tmp_path)), ms.build)({})[output]

    def check(m, output, want, atol=0.0, slack=1):
        want = np.asarray(want)
        for got in results(m, output):
            assert got.shape == want.shape
            if got.dtype.kind != "f":
                np.testing.assert_array_equal(got, want)
                continue
            with np.errstate(over="ignore"):
                rounded = want.astype(got.dtype)
            floor = max(atol, 2 * float(np.finfo(got.dtype).tiny) * (got.dtype != "float16"))
            floor += float(np.finfo(got.dtype).smallest_subnormal)
            np.testing.assert_allclose(got, rounded, slack * RELATIVE[got.dtype.name], floor)

    return check


def given(m, values, dtype):
    """A new input, and its exact values."""
    with np.errstate(over="ignore"):
        name = m.input(dtype=dtype, values=values)
    return name, torch.from_numpy(m.feeds[name].astype("float64" if "float" in dtype else dtype))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def standardised(x, dims):
    epsilon = float(np.float32(1e-5))
    return (x - x.mean(dims, keepdim=True)) / (x.var(dims, False, keepdim=True) + epsilon).sqrt()


@pytest.mark.parametrize(
    ("dtype", "offset", "deviation"),
    [
        ("float32", 1234, 0), ("float32", 1234.567, 0), ("float32", 1e4, 1), ("float16", 1234, 0),
        ("float16", 100, 300), ("float64", 1e6, 1),
    ],
)  # fmt: skip
@pytest.mark.parametrize("op", ["Group18", "Group21", "Instance", "Layer", "MeanVariance"])
def test_a_normalisation_is_not_hurt_by_an_offset(op, dtype, offset, deviation, check):
    m, shape = Model(18 if op == "Group18" else 21), (2, 12, 48, 50)
    name, x = given(m, offset + deviation * normal(*shape), dtype)
    count = {"Group18": 3, "Layer": 50}.get(op, 12)
    (gain, g), (bias, b) = (given(m, normal(count, seed=n), dtype) for n in (1, 2))
    if op == "MeanVariance":
        output, centred = m.MeanVarianceNormalization(name), x - x.mean((0, 2, 3), keepdim=True)
        want = centred * bool(deviation) / (x.std((0, 2, 3), False, keepdim=True) + 1e-9)
    elif op == "Layer":
        output, want = m.LayerNormalization(name, gain, bias), standardised(x, -1) * g + b
    else:
        settings = {} if op == "Instance" else {"num_groups": 3}
        output = getattr(m, f"{op.rstrip('128')}Normalization")(name, gain, bias, **settings)
        g, b = (each.repeat_interleave(12 // count)[:, None, None] for each in (g, b))
        groups = x.reshape(2, settings.get("num_groups", 12), -1)
        want = standardised(groups, -1).reshape(shape) * g + b
    check(m, output, want, atol=1e-7 if dtype == "float64" else 1e-4 if deviation else 1e-7)


@each_float
def test_a_root_mean_square_does_not_overflow_or_lose_digits(dtype, check):
    m = Model(23)
    (name, x), (gain, g) = given(m, 300 * normal(3, 4096), dtype), given(m, normal(4096), dtype)
    check(m, m.RMSNormalization(name, gain), functional.rms_norm(x, [4096], g, 1e-5), slack=5)


@each_float
@pytest.mark.parametrize("opset", [13, 18])
def test_a_log_sum_exp_does_not_overflow(opset, dtype, check):
    m, inf = Model(opset), np.inf
    rows = [[1000, 1010, 990], [-1000, -1010, -990], [0, -30, -40], [5, 5, 5], [-inf] * 3]
    name, x = given(m, [*rows, [inf, 1, inf], [-inf, 2, 3], [np.nan, 1, inf]], dtype)
    output = m.ReduceLogSumExp(name, [1]) if opset > 13 else m.ReduceLogSumExp(name, axes=[1])
    with np.errstate(invalid="ignore"):
        check(m, output, np.logaddexp.reduce(x.numpy(), 1, keepdims=True))


@each_float
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("ReduceMean", torch.mean), ("ReduceL2", torch.norm),
        ("ReduceLogSum", lambda x: x.sum().log()), ("GlobalAveragePool", torch.mean),
        ("GlobalLpPool", torch.norm), ("ReduceLogSumExp", lambda x: x.ravel().logsumexp(0)),
    ],
)  # fmt: skip
def test_a_total_may_pass_the_range_of_float16_on_its_way(op, function, dtype, check):
    m = Model()
    name, x = given(m, 300 + normal(1, 1, 56, 56), dtype)
    check(m, getattr(m, op)(name), function(x).reshape(1, 1, 1, 1), slack=5)


@each_float
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_a_softmax_takes_a_whole_vocabulary(op, dtype, check):
    m = Model()
    name, x = given(m, 500 + normal(2, 128256) * [[0], [3]], dtype)
    want = x.softmax(-1) if op == "Softmax" else x.log_softmax(-1)
    check(m, getattr(m, op)(name), want, slack=1 if dtype == "float16" else 100)


ALPHA, GAMMA = float(np.float32(1.67326319)), float(np.float32(1.05070102))
FUNCTIONS = {
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos,
    "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh,
    "Atanh": np.arctanh, "Log1p": np.log1p, "Expm1": np.expm1, "Round": np.round,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Selu": lambda x: GAMMA * np.where(x < 0, ALPHA * np.expm1(x), x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x: x / (1 + np.exp(-x)),
}  # fmt: skip


@each_float
@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_is_accurate_from_tiny_arguments_to_huge_ones(op, dtype, check):
    m, near = Model(29), np.geomspace(1e-12, 1, 100)
    sizes = [np.geomspace(1e-30, 1e30, 600), np.arange(0, 80, 0.25), 1 - near, 1 + near, [89]]
    sizes = np.concatenate(sizes[: -1 if op in ("Mish", "Swish") else None])
    name, x = given(m, np.concatenate([sizes, -sizes, [np.nan]]), dtype)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[op](x.numpy())
    check(m, getattr(m, op)(name), want, atol=1e-35 * (op in ("Mish", "Swish")))


@pytest.mark.parametrize("exponent", [1.7, -2.5, 100.0, 0.5, -0.5, 3.0, None])
@each_float
def test_a_power_is_accurate_for_any_base(exponent, dtype, check):
    m = Model()
    name, x = given(m, [*np.geomspace(1e-12, 1e12, 300), -2, -0.0, 0, -np.inf, np.inf], dtype)
    power, y = given(m, normal(305).round(1) * 3, dtype)
    if exponent:
        power, y = m.constant(np.array(exponent, dtype)), np.full(305, np.array(exponent, dtype))
    with np.errstate(all="ignore"):
        check(m, m.Pow(name, power), np.power(x.numpy(), np.asarray(y, "float64")))


@pytest.mark.parametrize("kind", ["int64", "int32", "float32"])
def test_a_power_of_an_integer_is_exact(kind, check):
    m = Model()
    pairs = [(3, 39), (2**31 + 1, 2), (-7, 21), (2, 62), (-1, 1001), (1, -5), (-1, -3), (0, 0)]
    bases, powers = zip(*pairs, (5, -1), (0, 100), strict=True)
    output = m.Pow(m.input(dtype="int64", values=bases), m.input(dtype=kind, values=powers))
    check(m, output, [int(a**b) for a, b in zip(bases, powers, strict=True)])


@pytest.mark.parametrize(
    ("dtype", "value", "alpha", "beta", "want"),
    [
        ("int32", 2**24 + 1, 2.0, 0.0, 2**25 + 2),
        ("int64", 2**60 + 1, 2.0, -3.0, -(2**60) - 1),
        ("int32", 2**25 + 3, 0.5, 1.0, 3 * 2**24 + 4),
        ("int32", -(2**25) - 3, 1.0, 0.5, -3 * 2**24 - 4),
    ],
)
def test_integers_do_not_pass_through_float32_in_a_gemm(dtype, value, alpha, beta, want, check):
    m = Model()
    a, b, c = (m.input(dtype=dtype, values=[[each]]) for each in (value, 1, value))
    check(m, m.Gemm(a, b, c, alpha=alpha, beta=beta), [[want]])


@pytest.mark.parametrize(
    ("build", "values", "dtype", "want"),
    [
        (lambda m, x: m.Div(x, [3]), [-(3**39) - 4], "int64", [-(3**38) - 1]),
        (lambda m, x: m.ReduceMean(x), [2**31 - 1, 2**31 - 3], "int32", [2**31 - 2]),
        (lambda m, x: m.ReduceMean(x), [2**60 + 1, 2**60 + 3], "int64", [2**60 + 2]),
        (lambda m, x: m.ReduceL2(x), [3 * 10**8, 4 * 10**8], "int32", [5 * 10**8]),
        (lambda m, x: m.ReduceProd(x), [2**31 + 1, 2**31 - 1], "int64", [2**62 - 1]),
        (lambda m, x: m.ReduceProd(x), [1e30, 1e30, 1e-30, 1e-30], "float32", [1.0]),
        (lambda m, x: m.CumSum(x, 0), [2**60, 1], "int64", [2**60, 2**60 + 1]),
        (lambda m, x: m.ArgMax(x), [2**60, 2**60 + 1], "int64", [1]),
        (lambda m, x: m.Shrink(x, bias=1.0), [2**24 + 2], "int32", [2**24 + 1]),
        (lambda m, x: m.Pow(x, 0.5), [7**2, 10**18, 99], "int64", [7, 10**9, 9]),
        (lambda m, x: m.Sum(x, x, m.Neg(x)), [6e4], "float16", [6e4]),
    ],
)  # fmt: skip
def test_values_near_the_limits_of_their_type(build, values, dtype, want, check):
    m = Model()
    check(m, build(m, m.input(dtype=dtype, values=values)), want)


@pytest.mark.parametrize("op", ["Gemm", "Conv", "ConvTranspose"])
def test_a_bias_that_cancels_a_float16_sum_leaves_its_digits(op, check):
    m, ones = Model(), [1, 1] * (op != "Gemm")
    name, x = given(m, 100 + normal(4, 32, *ones), "float16")
    weights, bias = np.ones((32, 32, *ones), "float16"), np.full(32, -3200, "float16")
    check(m, getattr(m, op)(name, weights, bias), (x.sum(1, keepdim=True) - 3200).expand(x.shape))


def test_a_gemm_does_not_wrap_an_integer_sum_that_it_then_halves(check):
    m = Model()
    a, b = (m.input(dtype="int32", values=e) for e in ([[2**30 + 2, 2**30]], [[1], [1]]))
    check(m, m.Gemm(a, b, alpha=0.5), [[2**30 + 1]])


@pytest.mark.parametrize("kernel", [3, 4])
def test_a_transposed_convolution_does_not_round_its_float16_products(kernel, check):
    m, weights = Model(), np.array([[[300] * kernel], [[-299] * kernel]], "float16")
    name, x = given(m, np.full((1, 2, 4), 300), "float16")
    want = functional.conv_transpose1d(x, torch.from_numpy(weights).double(), stride=2)
    check(m, m.ConvTranspose(name, weights, strides=[2]), want)


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 3, 5, 8)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_takes_a_vector_or_a_batch(shape, transposed, check):
    m, swaps = Model(29), transposed and len(shape) > 1
    name, a = given(m, normal(*shape).swapaxes(-1, -2) if swaps else normal(*shape), "float64")
    b, c = normal(8, 4, seed=1), normal(4, seed=2)
    want = 0.5 * (a.mT if swaps else a).numpy() @ b + 2 * c
    check(m, m.Gemm(name, b, c, alpha=0.5, beta=2.0, transA=transposed), want, atol=1e-13)


@pytest.mark.parametrize("scale", [5, 200])
def test_float16_attention_keeps_its_scores_in_float32(scale, check):
    m = Model(23)
    made = [given(m, scale * normal(1, 2, 64, 64, seed=n), "float16") for n in range(3)]
    names, values = zip(*made, strict=True)
    want = functional.scaled_dot_product_attention(*values, is_causal=True)
    check(m, m.Attention(*names, is_causal=1), want, atol=1e-3 * scale)


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("op", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
def test_the_mean_loss_of_a_large_batch_does_not_overflow(op, dtype, check):
    m, rng = Model(), np.random.default_rng(0)
    name, x = given(m, 30 * normal(4096, 10) - 100, dtype)
    labels, y = given(m, rng.integers(0, 10, 4096), "int64")
    weights, w = given(m, rng.uniform(10, 40, 10), dtype)
    loss = functional.cross_entropy if "Softmax" in op else functional.nll_loss
    check(
        m,
        getattr(m, op)(name, labels, weights, ignore_index=3),
        loss(x, y, w, ignore_index=3),
        slack=5,
    )


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_a_long_running_sum_stays_accurate(exclusive, reverse, dtype, check):
    m = Model()
    name, x = given(m, 0.1 + normal(2, 300_001) / 100, dtype)
    x = x.flip(1) if reverse else x
    want = functional.pad(x, (1, -1)).cumsum(1) if exclusive else x.cumsum(1)
    output = m.CumSum(name, 1, exclusive=exclusive, reverse=reverse)
    check(m, output, want.flip(1) if reverse else want)


def test_running_products_and_log_sum_exps(check):
    m = Model(29)
    name, x = given(m, 1 + normal(1500, 3) / 100, "float32")
    check(m, m.CumProd(name, 0), x.cumprod(0))
    m = Model(29)
    name, x = given(m, 1000 * normal(3, 1500), "float32")
    check(m, m.LogCumSumExp(name, axis=1), x.logcumsumexp(1))


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_the_place_of_an_extreme_with_ties_and_nan(op, last, dtype, check):
    m, x = Model(), np.random.default_rng(0).integers(0, 256, (6, 32000)).astype(dtype)
    x[0] = 0
    if dtype != "uint8":
        x[1], x[2], x[3, [70, 31000]], x[4] = -np.inf, np.inf, np.nan, np.nan
    find = getattr(np, op.lower())
    want = 31999 - find(x[:, ::-1], 1) if last else find(x, 1)
    output = getattr(m, op)(m.input(dtype=dtype, values=x), axis=1, select_last_index=last)
    check(m, output, want[:, None])


def test_the_tasks_of_these_operators_pass_the_trial_check(tmp_path):
    m = Model(21)
    x = m.Conv(m.input(1, 4, 12, 12), m.weight(8, 4, 3, 3))
    normalised = m.GroupNormalization(x, m.weight(8), m.weight(8), num_groups=2)
    levels = m.QuantizeLinear(m.MatMul(m.Sin(normalised), m.weight(10, 10)), 0.05)
    outputs = [m.ArgMax(m.LogSoftmax(x, axis=1), axis=1), m.CumSum(m.input(3, 1100), 1), levels]
    outputs += [m.ReduceLogSumExp(m.input(4, 300), [1]), m.ReduceProd(m.input(4, 9), [1])]
    tasks, rng = ms.tasks_from_onnx(m.save(outputs, tmp_path)), np.random.default_rng(0)
    trials = ms.measure([ms.Space(task.workload).sample(rng) for task in tasks])
    assert not tasks.uncovered and [each for each in trials if not each.ok] == []
