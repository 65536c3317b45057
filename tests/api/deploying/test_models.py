"""Whole models as one native call: in Python, and exported to a C program."""

import ctypes
import functools
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from processors.toolchain import program

import metaschedule as ms
from metaschedule.cli.export import export
from metaschedule.codegen.cpu.entries import WHOLE, Scratch
from metaschedule.codegen.cpu.model.plan import ARENA, Bound, Call, Plan
from support import command, on_gpu
from support.onnx_models import Model, assert_close, by_runtime, sampled_kernel
from support.stored import add

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
UNREADABLE, TRUNCATED, WRONG = 6, 7, 8
kernel_of = functools.cache(sampled_kernel)


def save(folder, seed=0):
    """It has a residual, shared weights, a gather, and outputs that no step computes."""
    m = Model(seed=seed)
    image, ids = m.input(1, 3, 12, 12), m.input(values=[0, 6, -1, 2, 2], dtype="int64")
    first = m.Relu(m.Conv(image, m.weight(8, 3, 3, 3), m.weight(8), pads=[1] * 4))
    shared = m.weight(8, 8, 1, 1)
    x = m.Add(m.Conv(m.Relu(m.Conv(m.Relu(m.Conv(first, shared)), shared)), shared), first)
    table = m.weight(7, 8)
    rows = m.Mul(m.Gather(table, ids), m.Flatten(m.GlobalAveragePool(x)))
    scores = m.MatMul(rows, m.weight(8, 10))
    outputs = [scores, m.Reshape(scores, [50]), m.Identity(image), m.Identity(table)]
    return m.save([*outputs, m.Greater(scores, 0.0)], folder), m.feeds


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    path, feeds = save(folder)
    tasks = ms.tasks_from_onnx(path)
    return SimpleNamespace(folder=folder, feeds=feeds, tasks=tasks, wanted=by_runtime(path, feeds))


@pytest.fixture(scope="module")
def built(model):
    paths = ms.export_model(model.tasks, kernel_of, model.folder, "net")
    assert [each.name for each in paths] == ["net.o", "net.h", "net.weights"]
    source = Path(__file__).with_name("model.c")
    arguments = ["-std=c99", *STRICT, "-I.", source, "net.o", "-lm", "-lpthread"]
    subprocess.run([program("cc", "gcc"), *arguments], cwd=model.folder, check=True)
    return model.folder


def status_of(folder, *arguments):
    done = subprocess.run(["./a.out", *arguments], cwd=folder, capture_output=True, timeout=60)
    assert not done.stderr
    return done.returncode


def assert_right(outputs, model):
    assert outputs.keys() == model.wanted.keys()
    for name, want in model.wanted.items():
        assert_close(outputs[name], want, name)


def test_a_c_program_gets_onnx_runtimes_values(model, built):
    for name, array in zip(("image", "ids"), model.feeds.values(), strict=True):
        array.tofile(built / name)
    assert status_of(built) == 0
    with (built / "outputs").open("rb") as file:
        read = {
            k: np.fromfile(file, v.dtype, v.size).reshape(v.shape) for k, v in model.wanted.items()
        }
    assert_right(read, model)
    check = [program("c++", "g++"), "-std=c++11", *STRICT, "-fsyntax-only", "-xc++", "net.h"]
    subprocess.run(check, cwd=built, check=True)


def test_weights_that_are_missing_cut_short_or_not_the_exports_give_a_status(built, tmp_path):
    ms.export_model(ms.tasks_from_onnx(save(tmp_path, seed=1)[0]), kernel_of, tmp_path, "net")
    good, retrained = ((each / "net.weights").read_bytes() for each in (built, tmp_path))
    assert len(good) == len(retrained)
    cases = [
        (good, 0), (b"", TRUNCATED), (good[:10], TRUNCATED), (good[:-1], TRUNCATED),
        (retrained, WRONG), (good + b"\0", WRONG), (b"no weights", WRONG),
        (good[:999] + bytes([good[999] ^ 1]) + good[1000:], WRONG),
        (good[:64] + good[72:80] + good[64:72] + good[80:], WRONG),
    ]  # fmt: skip
    for n, (contents, status) in enumerate(cases):
        (tmp_path / "given").write_bytes(contents)
        assert status_of(built, tmp_path / "given") == status, n
    assert status_of(built, tmp_path / "missing") == status_of(built, tmp_path) == UNREADABLE


def test_an_export_replaces_only_its_own_files_and_refuses_what_it_cannot_write(model, tmp_path):
    (tmp_path / "model.weights").write_text("mine")
    for message, (kernels, name) in {
        r"model\.weights exists, and is no earlier export": (kernel_of, None),
        "no C identifier": (kernel_of, "a-b"),
        "for one CPU": (lambda w: ms.build(w, "cpu-128" if w.constants else "x86-avx2"), "mixed"),
        "needs its kernel": (lambda _: kernel_of(model.tasks[0].workload), "same"),
    }.items():
        with pytest.raises(ms.InputError, match=message):
            ms.export_model(model.tasks, kernels, tmp_path, name)
    assert [(e.name, e.read_text()) for e in tmp_path.iterdir()] == [("model.weights", "mine")]


def test_the_command_exports_a_tuned_model_for_any_processor(tmp_path):
    m = Model()
    path = m.save(m.MatMul(m.input(2, 4, dims=["batch", 4]), m.weight(4, 3)), tmp_path)
    path = path.rename(tmp_path / "main.onnx")
    (task,), arm = ms.tasks_from_onnx(path, {"batch": 2}), ms.target("arm-neon")
    record = ms.Record(task.workload, arm, ms.Schedule(task.workload).trace.to_json(), "ok", 1.0)
    ms.Database(tmp_path / "main.tuning.db", arm).add(record)
    done = command("export", "main.onnx", "--dim", "batch=2", "--target", "arm-neon", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("kernels/model_main_c.{o,h,weights}  1 step  main\n", "")
    assert (tmp_path / "kernels/model_main_c.o").read_bytes()[18] == 183  # ELF's number for Arm
    given = {"database": tmp_path / "main.tuning.db", "target": "arm-neon"}
    export(path, tmp_path / "kernels", dim=["batch=2"], **given)  # over the earlier export
    for message, (source, options) in {
        "no records of MatMul 3x3": (path, given | {"dim": ["batch=3"]}),
        "exported whole": (path, {"workload": "MatMul"}),
        "--dim is for a model": (given["database"], {"dim": ["batch=2"]}),
    }.items():
        with pytest.raises(ms.InputError, match=message):
            export(source, tmp_path / "none", **options)
    assert not (tmp_path / "none").exists()


def test_a_pass_calls_no_python_between_its_steps(model):
    network, seen = ms.Network(model.tasks, kernel_of), []
    sys.setprofile(lambda frame, event, _: seen.append(frame.f_code.co_filename))
    try:
        outputs = network(model.feeds)
    finally:
        sys.setprofile(None)
    assert_right(outputs, model)
    assert any(e.endswith("running.py") for e in seen) and not any("calling" in e for e in seen)
    seconds = network.profile(model.feeds)
    assert len(seconds) == len(model.tasks.steps) and all(0 <= each < 60 for each in seconds)


def test_outputs_are_the_callers_own_and_any_input_layout_will_do(model):
    network, (image, ids) = ms.Network(model.tasks, kernel_of), model.feeds
    first = network({image: np.asfortranarray(model.feeds[image]), ids: model.feeds[ids].tolist()})
    with pytest.raises(ms.InputError, match="dimension 0 is 7,"):
        network(model.feeds | {ids: np.array([0, 0, 7, 0, 0])})
    arrays = [*first.values(), *network(model.feeds).values(), *model.feeds.values()]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
    assert_right(first, model)


def test_bad_arguments_are_errors_that_name_them(model):
    network, (image, ids) = ms.Network(model.tasks, kernel_of), model.feeds
    for message, call in {
        "what tasks_from_onnx returns, got str": lambda: ms.Network("model.onnx", kernel_of),
        "kernel_of must be a function": lambda: ms.export_model(model.tasks, "tuning.db", "out"),
        f"{ids!r} is no array": lambda: network(model.feeds | {ids: [[1], [1, 2]]}),
    }.items():
        with pytest.raises(ms.InputError, match=message):
            call()
    learnt = torch.tensor(model.feeds[image], requires_grad=True)
    assert_right(network(model.feeds | {image: learnt}), model)


def test_a_model_falls_back_on_the_kernels_of_its_contractions(tmp_path):
    m = Model()
    x = m.input(1, 256, 16)
    y = m.MatMul(m.Softmax(m.MatMul(x, m.Transpose(x, perm=[0, 2, 1]))), x)
    tasks = ms.tasks_from_onnx(m.save([y, m.Relu(m.input(3))], tmp_path))
    split, store = tasks.unchained(), ms.Database(tmp_path / "a.db")
    stored = functools.partial(ms.best_kernel, database=store.path)
    for task in split[:-1]:
        add(store, task.workload, [1.0])
    with pytest.raises(ms.InputError, match="no records of Relu"):  # and not of the chain
        ms.Network(tasks, stored)
    add(store, split[-1].workload, [1.0])
    network = ms.Network(tasks, stored)
    assert len(network.profile(m.feeds)) == len(network.tasks.steps) > len(tasks.steps)


def test_an_empty_tensor_may_be_at_any_address(tmp_path):
    m = Model()
    empty, x = m.input(0, 3), m.input(2, 3)
    tasks = ms.tasks_from_onnx(m.save([m.Concat(empty, x, axis=0), m.Relu(empty)], tmp_path))
    code, _, file = ms.export_model(tasks, kernel_of, tmp_path, "net")
    subprocess.run([program("cc", "gcc"), "-shared", "-o", tmp_path / "net.so", code], check=True)
    library, weights = ctypes.CDLL(tmp_path / "net.so"), ctypes.c_void_p()
    assert library.net_load(bytes(file), ctypes.byref(weights)) == 0
    got = np.zeros((2, 3), "float32")
    for anywhere in (None, got[1:].ctypes):
        assert library.net_run(weights, anywhere, m.feeds[x].ctypes, got.ctypes, anywhere) == 0
    assert library.net_run(weights, None, None, got.ctypes, None) == 1
    library.net_free(weights)
    np.testing.assert_array_equal(got, m.feeds[x])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_call_can_call(model):
    network = ms.Network(model.tasks, kernel_of)
    network(model.feeds)
    with network._lock:  # as another thread's call would hold it
        if not (child := os.fork()):
            status = 1
            try:
                assert not network._lock.locked()
                assert_right(network(model.feeds), model)
                status = 0
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_model_runs_with_kernels_for_a_gpu(fake_gpu, tmp_path):
    m = Model()
    x = m.MatMul(m.input(4, 4), m.weight(4, 4))
    path = m.save([x, m.Greater(m.MatMul(m.MatMul(x, x), x), 0.0)], tmp_path)
    network = ms.Network(ms.tasks_from_onnx(path), lambda w: ms.build(on_gpu.threaded(w), "cuda"))
    assert_right(network(m.feeds), SimpleNamespace(wanted=by_runtime(path, m.feeds)))


class Sized:
    """As much of a kernel as a plan reads."""

    def __init__(self, nbytes, scratch):
        self.workload = SimpleNamespace(outputs=[SimpleNamespace(nbytes=nbytes)])
        self.code = SimpleNamespace(scratch={WHOLE: scratch})


@pytest.mark.parametrize("seed", range(20))
def test_no_step_writes_over_a_value_that_is_still_to_be_read(seed):
    dice, calls, sizes = random.Random(seed), [], {"input": 0}
    for n in range(40):
        inputs = tuple(dice.choices([*sizes][-dice.choice([1, 3, 40]) :], k=dice.randint(1, 3)))
        sizes[f"v{n}"] = dice.randint(1, 9000)
        kernel = Sized(sizes[f"v{n}"], Scratch(4096 * dice.randrange(3), 4096 * dice.randrange(3)))
        calls.append(Call(Bound(kernel, ()), inputs, f"v{n}"))
    table = Plan(calls, ["input", "v20", "v39"]).running()
    words, writers = iter(table.words[2:]), np.full(table.arena.total(3), "", object)
    for call in calls:
        (kernel, entry), scratch, count = table.entries[next(words)], next(words), next(words)
        places = [(next(words), next(words)) for _ in range(count)]
        scratch_end = scratch + kernel.code.scratch[entry].total(3)
        assert kernel is call.bound.kernel and 0 <= scratch <= scratch_end <= writers.size
        held = zip((*call.inputs, call.output), places, strict=True)
        spans = {name: slice(at, at + sizes[name]) for name, (k, at) in held if k == ARENA}
        writers[spans.get(call.output, slice(0))] = call.output
        writers[scratch:scratch_end] = "scratch"
        for name, span in spans.items():
            assert [*writers[span]] == [name] * sizes[name]


def test_a_chain_needs_room_for_two_values_and_one_scratch():
    kernel = Sized(8192, Scratch(4096, 12288))
    calls = [Call(Bound(kernel, ()), (f"v{n}",), f"v{n + 1}") for n in range(30)]
    assert Plan(calls, ["v0", "v30"]).running().arena == Scratch(2 * 8192 + 4096, 12288)
