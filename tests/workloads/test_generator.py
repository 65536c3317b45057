import functools
import hashlib
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import metaschedule as ms
from metaschedule.workloads import generator
from metaschedule.workloads.generator import fusing, layers
from metaschedule.workloads.generator.held_out import has_held_out_shape
from metaschedule.workloads.generator.layers import Layer
from support import assert_right, random_inputs
from support.shapes import shape

ELEMENTWISE = {
    "add": torch.add,
    "bias": torch.add,
    "gate": torch.mul,
    "batch_norm": lambda x, gamma, beta: torch.addcmul(beta, x, gamma),
    "tanh_gradient": torch.ops.aten.tanh_backward,
    "update": lambda gradient, w: torch.add(w, gradient, alpha=-0.01),
    **{name: getattr(F, name) for name in ("relu", "relu6", "gelu", "silu", "sigmoid", "tanh")},
}
CONTRACTIONS = {"matmul", "sum", "transpose", "query", "key", "value", "scores", "context"}
CONTRACTIONS |= {"merge_heads"}
KINDS = {*ELEMENTWISE, *CONTRACTIONS, "scale", "mask", "softmax", "layer_norm", "rms_norm", "conv"}
KINDS |= {"grouped_conv", "depthwise", "max_pool", "avg_pool", "global_pool"}


def sample(count, seed=0, **options):
    rng = np.random.default_rng(seed)
    return [ms.generate(rng, **options) for _ in range(count)]


usual = functools.cache(lambda: sample(150))


def torch_convolution(layer, x, w):
    given = layer.define.keywords
    options = {name: given[name] for name in ("stride", "padding", "dilation")}
    function = getattr(F, f"conv{x.ndim - 2}d")
    if layer.axes[1] == "c":
        return function(x, w, groups=given["groups"], **options)
    w = w[0].unsqueeze(-2) if layer.name == "depthwise" else w
    x, w = x.movedim(-1, 1), w.movedim((-1, -2), (0, 1))
    return function(x, w, groups=x.shape[1] // w.shape[1], **options).movedim(1, -1)


def torch_elementwise(layer, *operands):
    x, *others = (
        value.reshape([each.extent(a) if a in each.axes else 1 for a in layer.axes])
        for each, value in zip(layer.sources, operands, strict=True)
    )
    if layer.name in ("scale", "mask"):
        return x / math.sqrt(layer.sources[0].sources[0].shape[-1]) + sum(others)
    return ELEMENTWISE[layer.name](x, *others)


def torch_operator(layer, x, *others):
    if layer.name in CONTRACTIONS:
        return torch.einsum(layer.define.args[0], x, *others)
    if layer.name == "softmax":
        return x.softmax(-1)
    if layer.name.endswith("_norm"):
        return getattr(F, layer.name)(x, x.shape[-1:], *others, eps=1e-5)
    if layer.name == "global_pool":
        return x.mean((1, 2), keepdim=True)
    if layer.name.endswith("_pool"):
        given, function = layer.define.keywords, getattr(F, f"{layer.name}2d")
        return function(x.movedim(-1, 1), given["kernel"], 2, given["padding"]).movedim(1, -1)
    return torch_convolution(layer, x, *others)


def in_torch(group, arrays):
    inputs = zip(fusing.inputs_of(group), arrays, strict=True)
    values = {layer: torch.from_numpy(array).double() for layer, array in inputs}
    gains = fusing.gains_of(group)
    for layer in group:
        if layer.is_elementwise:
            operands = [values[each] * gains.get(each, 1) for each in layer.sources]
            values[layer] = torch_elementwise(layer, *operands)
        else:
            values[layer] = torch_operator(layer, *(values[each] for each in layer.sources))
    return values[group[-1]].numpy()


def test_every_kind_of_layer_gives_pytorchs_values():
    torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
    seen = set()
    for seed in range(2000):
        if seed >= 120 and seen == KINDS:
            break
        group = generator.drawn_layers(seed, 1 + seed % (16 if seed < 120 else 4), 200_000)
        if group and (seed < 120 or {layer.name for layer in group} - seen):
            workload = fusing.fused(group)
            arrays = random_inputs(workload, seed)
            expected = in_torch(group, arrays)
            margin = 1e-4 * np.abs(expected).max()
            np.testing.assert_allclose(workload.reference(*arrays), expected, 0, margin)
            seen |= {layer.name for layer in group}
    assert seen == KINDS


def test_values_stay_near_one_on_inputs_near_one():
    for workload in sample(40, stages=12, max_flops=3e6) + sample(4, stages=40, max_flops=3e6):
        result = workload.reference(*random_inputs(workload))
        terms = math.prod(axis.extent for axis in workload.outputs[0].reduce_axes)
        assert 1e-4 < np.sqrt(np.mean(result**2)) < 100 * math.sqrt(terms), workload


def test_a_state_always_gives_the_same_workloads():
    digest = hashlib.sha256("".join(w.key + w.name for w in usual()).encode()).hexdigest()
    assert digest[:16] == "7e0921a132469468"
    assert sample(5) == usual()[:5] != sample(5, seed=1)


def test_the_usual_workloads_vary():
    assert len(set(usual())) == len({workload.name for workload in usual()}) == 150
    assert {len(workload.stages) for workload in usual()} == set(range(1, 13))
    flops = np.array([workload.flops for workload in usual()])
    assert np.median(flops) > 1e7 and flops.max() <= 1e9
    awkward = [w for w in usual() if any(n > 300 and n % 2 for n in w.outputs[0].shape)]
    assert 3 <= len(awkward) <= 40


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 7, 12, 64])
def test_the_stages_are_exact_and_the_size_is_bounded(stages):
    for max_flops in (1000 * stages, 10**7):
        for workload in sample(1 + 24 // stages, stages=stages, max_flops=max_flops):
            assert len(workload.stages) == stages and workload.flops <= max_flops
            assert max(math.prod(tensor.shape) for tensor in workload.names) <= max_flops
            read = {source for stage in workload.stages for source in stage.sources}
            assert {*workload.inputs, *workload.stages} - read == {*workload.outputs}


def test_a_held_out_shape_is_recognised_in_any_form():
    assert all(map(has_held_out_shape, ms.dataset("test") + ms.dataset("suite")))
    assert all(map(has_held_out_shape, ms.dataset("validation")))
    for same_work in (
        "matmul(m=576, n=145, k=192, transpose_a=true)",
        "matmul(m=400, n=40, k=120)",  # a 1×1 convolution of MnasNet
        "einsum('ik,khd->ihd', (96, 256), (256, 4, 64))",
        "conv2d(h=48, w=48, ci=64, co=64, kernel=3, padding=1, channels_first=true)",
    ):
        assert has_held_out_shape(ms.workload(same_work))
    logits = Layer("X", "hij", (3, 145, 145))
    weights = layers.softmax(logits)
    context = layers.contraction("context", "hij,hjd->hid", weights, Layer("V", "", (3, 145, 500)))
    assert has_held_out_shape(fusing.fused([weights, context]))
    assert not has_held_out_shape(fusing.fused([context]))


def test_a_held_out_shape_is_never_generated(monkeypatch):
    held_out = {shape(w) for name in ("validation", "test", "suite") for w in ms.dataset(name)}
    assert not held_out & set(map(shape, [*usual(), *sample(1, seed=1586, stages=1)]))
    monkeypatch.setattr(generator, "has_held_out_shape", lambda workload: False)
    assert shape(*sample(1, seed=1586, stages=1)) in held_out


@pytest.mark.parametrize("seed", range(8))
def test_samples_build_and_match(seed):
    rng = np.random.default_rng(seed)
    workload = ms.generate(rng, stages=seed + 5, max_flops=1e6)
    assert_right(ms.Space(workload).sample(rng).schedule)
    ms.build(ms.Space(workload, target="cuda:sm_90").sample(rng).schedule, "cuda:sm_90")


def test_it_can_be_pickled_tuned_stored_and_rendered(tmp_path):
    (workload,) = sample(1, stages=4, max_flops=1e5)
    copy = pickle.loads(pickle.dumps(workload))
    assert (copy, copy.name) == (workload, workload.name)
    ms.tune(workload, trials=2, database=tmp_path / "records.db")
    stored = ms.Database(tmp_path / "records.db").everything()
    assert {(each.workload, each.workload.name) for each in stored} == {(workload, workload.name)}
    with gym.make("MetaSchedule-v0", workload=workload, reward="model", render_mode="ansi") as env:
        env.reset(seed=0)
        assert workload.name in env.render()


def test_an_environment_takes_the_function_itself():
    with gym.make("MetaSchedule-v0", workload=ms.generate, reward="model") as env:
        names = [env.reset(seed=seed)[1]["workload"] for seed in (0, None, None, 0)]
    assert len(set(names)) == 3 and names[0] == names[3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rng": 0}, "rng must be a numpy.random.Generator"),
        ({"stages": 0}, "stages must be positive"),
        ({"stages": 2.5}, "stages must be an integer"),
        ({"stages": 65}, "stages must be at most 64"),
        ({"stages": 4, "max_flops": 3999}, "max_flops must be at least 4000"),
        ({"max_flops": math.nan}, "max_flops must be an integer"),
    ],
)
def test_bad_arguments_are_refused_and_draw_nothing(options, message):
    rng = np.random.default_rng(0)
    with pytest.raises(ms.InputError, match=message):
        ms.generate(**{"rng": rng} | options)
    assert rng.random() == np.random.default_rng(0).random()
