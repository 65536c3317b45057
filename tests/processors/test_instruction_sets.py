"""A target's code needs no more than the target declares, and a host that has less refuses it."""

from dataclasses import replace

import numpy as np
import pytest
from processors import toolchain
from processors.samples import CASTS, DTYPES, OPERATIONS, elementwise, masked, sampled, vectorized

import metaschedule as ms
from metaschedule.codegen.cpu import host as this_machine
from support import random_inputs


def refusal(kernel, declared, folder):
    """What GNU's assembler says of the code, if it is allowed only `declared`'s features."""
    (folder / "kernel.s").write_text(kernel.source("asm"))
    features = "+".join(["generic64", *declared.features])
    allowed = "armv8-a" if declared.arch == "aarch64" else features
    done = toolchain.binutil(declared.arch, "as", f"-march={allowed}", "kernel.s", cwd=folder)
    return done.stderr if done.returncode else None


@pytest.mark.parametrize("name", ["x86-avx2", "x86-avx512"])
def test_the_code_assembles_with_only_the_declared_features(name, tmp_path):
    target = ms.target(name)
    schedules = [*sampled("default", target), *sampled("random primitives", target)]
    for dtype in DTYPES:
        schedules += [masked(dtype), vectorized(elementwise(OPERATIONS | CASTS, 19, dtype))]
    for schedule in schedules:
        assert refusal(ms.build(schedule, target), target, tmp_path) is None, schedule.trace


@pytest.mark.parametrize(
    ("built_for", "declared"),
    [
        (ms.target("x86-avx512"), "x86-avx2"),
        (replace(ms.target("x86-avx512"), cpu="sapphirerapids"), "x86-avx512"),
    ],
    ids=["AVX-512", "AVX-512 FP16"],
)
def test_the_assembler_refuses_what_is_not_declared(built_for, declared, tmp_path):
    kernel = ms.build(vectorized(elementwise(OPERATIONS, 16, "float16")), built_for)
    assert "Error" in refusal(kernel, ms.target(declared), tmp_path)


@pytest.mark.parametrize(
    ("host", "name", "message"),
    [
        ("x86-avx2", "x86-avx512", "cannot run code for x86-avx512: it lacks avx512f, "),
        ("x86-avx512", "arm-neon", "this x86_64 machine cannot run code for arm-neon"),
        ("arm-neon", "x86-avx2", "this aarch64 machine cannot run code for x86-avx2"),
    ],
)
def test_a_lesser_host_refuses_the_call_and_writes_nothing(host, name, message, monkeypatch):
    kernel, out = ms.build("matmul(m=4, n=16, k=4)", name), np.zeros((4, 16), "float32")
    monkeypatch.setattr(this_machine, "host", lambda: ms.target(host))
    with pytest.raises(ms.InputError, match=message):
        kernel(*random_inputs(kernel.workload), out=out)
    assert not out.any()
