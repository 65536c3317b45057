"""The harness finds faults that are put into a kernel."""

import pytest
from processors.guest import FOREIGN, HASWELL, NEON, NEOVERSE, Guest
from processors.samples import OPERATIONS, elementwise, vectorized

import metaschedule as ms
from metaschedule.codegen.cpu import machine
from metaschedule.cost_model.measuring.checks.host import STRAY_WRITE

WORKLOAD = "matmul(m=3, n=5, k=7)"


def touching(argument, offset, access):
    return (
        f"%bad.at = getelementptr ptr, ptr %arguments, i64 {argument}\n"
        "%bad.start = load ptr, ptr %bad.at\n"
        f"%bad = getelementptr float, ptr %bad.start, i64 {offset}\n{access}, ptr %bad\nret i64 0"
    )


READ, WRITE = "load volatile float", "store float 0.0"
FAULTS = {  # what ends the kernel instead of its return, and what is said of that
    "a wrong value": (touching(2, 7, WRITE), "C[1, 2] is 0.0"),
    "a write before the output": (touching(2, -1, WRITE), STRAY_WRITE),
    "a write to an input": (touching(0, 3, WRITE), STRAY_WRITE),
    "a write before the scratch": (
        "%bad = getelementptr i8, ptr %scratch, i64 -1\nstore i8 0, ptr %bad\nret i64 0",
        STRAY_WRITE,
    ),
    "a read after an input": (touching(1, 35, READ), "SIGSEGV"),
    "a read before an input": (touching(1, -1, READ), "SIGSEGV"),
    "a hang": ("br label %hang\nhang:\nbr label %hang", "SIGALRM"),
}


def ending_with(text, target):
    kernel = ms.build(WORKLOAD, target)
    kernel.image = machine.compile_ir(kernel.source().replace("ret i64 0", text), target)
    return kernel


def test_each_fault_is_named_and_the_next_kernel_still_runs(tmp_path):
    kernels = {name: ending_with(text, NEON.target) for name, (text, _) in FAULTS.items()}
    sound = ms.build(WORKLOAD, NEON.target)
    with Guest(NEON, [*kernels.values(), sound], tmp_path, seconds=1) as guest:
        for name, kernel in kernels.items():
            assert FAULTS[name][1] in str(guest.fault(kernel)), name
        assert guest.fault(sound) is None


@pytest.mark.parametrize(
    ("processor", "later"), [(HASWELL, ms.target("x86-avx512")), (NEON, NEOVERSE.target)], ids=str
)
def test_an_instruction_of_a_later_processor_is_a_fault(processor, later, tmp_path):
    kernel = ms.build(vectorized(elementwise(OPERATIONS, 16, "float16")), later)
    with Guest(processor, [kernel], tmp_path) as guest:
        assert guest.fault(kernel) == "it ended with SIGILL"


def test_a_symbol_outside_libc_and_libm_does_not_link(tmp_path):
    kernel = ms.build(WORKLOAD, FOREIGN.target)
    ir = kernel.source().replace("ret i64 0", "call void @__truncdfhf2()\nret i64 0")
    kernel.image = machine.compile_ir(f"{ir}\ndeclare void @__truncdfhf2()", FOREIGN.target)
    with pytest.raises(AssertionError, match="__truncdfhf2"):
        Guest(FOREIGN, [kernel], tmp_path)
