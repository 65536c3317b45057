"""Exported object files run on other processors, and refuse those that they do not suit."""

from dataclasses import replace

import numpy as np
import pytest
from processors import toolchain
from processors.guest import HASWELL, NEON, Guest
from processors.samples import OPERATIONS, elementwise, vectorized

import metaschedule as ms
from metaschedule.codegen.cpu import machine
from support import weights

# As an entry that `Guest` runs. It aborts if it is told that the processor is the wrong one. The
# first function is from the static part of the C library, which comes only with a cross compiler.
CALLER = """
define i32 @pthread_atfork(ptr %before, ptr %parent, ptr %child) {{
  ret i32 0
}}
declare void @abort()
declare ptr @malloc(i64)
declare i32 @tested(...)
declare i32 @tested_pack(...)
declare i32 @tested_run(...)
define i64 @kernel(ptr %arguments, ptr %scratch, ptr %launch) {{
  {}
  %refused = icmp eq i32 %status, 3
  br i1 %refused, label %abort, label %done
abort:
  call void @abort()
  unreachable
done:
  ret i64 0
}}
"""


def through_its_export(kernel, processor, folder):
    tensors = kernel.workload.inputs + kernel.workload.outputs
    lines = [
        f"%at{n} = getelementptr ptr, ptr %arguments, i64 {n}\n%given{n} = load ptr, ptr %at{n}"
        for n in range(len(tensors))
    ]
    constants, others = (
        ", ".join(f"ptr %given{n}" for n, each in enumerate(tensors) if each.constant == wanted)
        for wanted in (True, False)
    )
    if constants:
        lines.append(f"%block = call ptr @malloc(i64 {kernel.packed_bytes})")
        lines.append(f"call i32 @tested_pack({constants}, ptr %block)")
    callee = "tested_run(ptr %block, " if constants else "tested("
    caller = CALLER.format("\n".join([*lines, f"%status = call i32 @{callee}{others})"]))
    (folder / "caller.o").write_bytes(machine.compile_ir(caller, processor.target))
    kernel.export(folder, "tested")
    arguments = "-r", "-o", "both.o", "caller.o", "tested.o"
    assert not toolchain.binutil(processor.target.arch, "ld", *arguments, cwd=folder).stderr
    kernel.image = (folder / "both.o").read_bytes()
    with Guest(processor, [kernel], folder) as guest:
        return guest.fault(kernel)


@pytest.mark.parametrize("processor", [NEON, HASWELL], ids=str)
def test_an_export_gives_the_references_values(processor, tmp_path):
    searched = ms.Space(weights.conv(14, 16, 35), processor.target).sample(np.random.default_rng(0))
    assert "parallel" in str(searched.schedule)
    for schedule in (searched.schedule, vectorized(elementwise(OPERATIONS, 17, "float16"))):
        kernel = ms.build(schedule, processor.target)
        assert through_its_export(kernel, processor, tmp_path) is None


BEFORE_AVX = HASWELL._replace(
    target=replace(HASWELL.target, name="core2", cpu="core2", features=()), model="core2duo"
)


@pytest.mark.parametrize(
    ("processor", "later"),
    [
        (HASWELL, ms.target("x86-avx512")),
        (BEFORE_AVX, HASWELL.target),
        (NEON, replace(NEON.target, name="sve2", features=("neon", "sve", "sve2"))),
    ],
    ids=str,
)
def test_an_export_refuses_an_earlier_processor(processor, later, tmp_path):
    kernel = ms.build(vectorized(elementwise(OPERATIONS, 16, "float32")), later)
    assert through_its_export(kernel, processor, tmp_path) == "it ended with SIGABRT"
