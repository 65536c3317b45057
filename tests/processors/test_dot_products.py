"""Each processor's dot-product instructions are used, and are exact at the ends of their types."""

from dataclasses import replace

import numpy as np
import pytest
from processors.guest import HASWELL, NEON, Guest, Processor
from processors.test_exports import through_its_export

import metaschedule as ms
from metaschedule.codegen.cpu import host
from metaschedule.common import resources
from support import narrow


def with_features(name, *features):
    target = ms.target(name)
    return replace(target, name="+".join([name, *features]), features=target.features + features)


DOTPROD = Processor(with_features("arm-neon", "dotprod"), "neoverse-n1")
INSTRUCTIONS = [
    (DOTPROD, ["sdot", "udot"]),
    (Processor(with_features("arm-neon", "dotprod", "i8mm"), "max,sve-max-vq=1"), ["usdot"]),
    (HASWELL, ["vpmaddwd"]),
    (Processor(ms.target("x86-avx2"), None), ["vpmaddwd"]),
    (Processor(ms.target("x86-avx512"), None), ["vpmaddwd"]),
    (Processor(with_features("x86-avx2", "avxvnni"), None), ["vpdpbusd"]),
    (Processor(with_features("x86-avx512", "avx512vnni"), None), ["vpdpbusd"]),
]


@pytest.mark.parametrize(("processor", "instructions"), INSTRUCTIONS, ids=str)
def test_sampled_schedules_are_exact(processor, instructions, tmp_path):
    rng, target = np.random.default_rng(0), processor.target
    workloads = [
        *narrow.PRODUCTS[:2],
        narrow.product(9, 33, 22, "uint8", "uint8"),
        narrow.PRODUCTS[2],
        narrow.conv(),
        narrow.quantizing(),
    ]
    kernels = [ms.build(ms.Space(each, target).sample(rng).schedule, target) for each in workloads]
    assert set(instructions) <= {word for e in kernels[:3] for word in e.source("asm").split()}
    with Guest(processor, kernels, tmp_path) as guest:
        for kernel in kernels:
            inputs = narrow.extreme_inputs(kernel.workload)
            want = kernel.workload.reference(*inputs)
            for fence_first in (False, True):
                guest.run(kernel, inputs, [got := ~want], fence_first)
                np.testing.assert_array_equal(got, want, str(kernel.schedule))


def test_a_schedule_with_dot_products_runs_where_there_is_no_instruction(tmp_path):
    schedule = (
        ms.Space(narrow.PRODUCTS[2], DOTPROD.target).sample(np.random.default_rng(0)).schedule
    )
    with Guest(NEON, [kernel := ms.build(schedule, NEON.target)], tmp_path) as guest:
        assert guest.fault(kernel) is None


def test_an_export_refuses_a_processor_that_lacks_the_instruction(tmp_path):
    for processor, target, fault in [
        (DOTPROD, DOTPROD.target, None),
        (NEON, DOTPROD.target, "it ended with SIGABRT"),
        (HASWELL, with_features("x86-avx2", "avxvnni"), "it ended with SIGABRT"),
    ]:
        space = ms.Space(narrow.product(3, 8, 8, constant=False), target)
        kernel = ms.build(space.sample(np.random.default_rng(0)).schedule, target)
        assert through_its_export(kernel, processor, tmp_path) == fault


@pytest.mark.parametrize(
    ("listed", "kinds"),
    [("", ()), ("asimddp", ("s8s8", "u8u8")), ("asimddp i8mm", ("s8s8", "u8u8", "u8s8"))],
)
def test_an_arm_host_learns_its_instructions_from_the_system(listed, kinds, tmp_path, monkeypatch):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\nFeatures\t: fp asimd {listed}\n")
    monkeypatch.setattr(resources, "ROOT", tmp_path)
    monkeypatch.setattr(host.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", dict)
    assert host.host.__wrapped__().dot_kinds == kinds
