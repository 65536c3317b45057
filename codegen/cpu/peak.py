"""Measures this processor's peak arithmetic rate, with a loop of nothing but multiply-adds."""

from __future__ import annotations

import ctypes
import timeit
from functools import cache

from metaschedule.codegen.cpu import machine
from metaschedule.codegen.target import CpuTarget

STEPS, REPEATS = 200_000, 300  # each run is short, so that some are never interrupted


@cache
def core_flops(target: CpuTarget) -> float:
    """Returns one core's best float32 operations a second, in the instructions of `target`."""
    lanes, chains = target.lanes("float32"), range(target.registers * 3 // 4)
    v, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    lines = [f"declare {v} {fma}({v}, {v}, {v})", "define void @spin(ptr %data) {", "entry:"]
    lines += [
        f"%{name} = load volatile {v}, ptr %data, align 4"
        for name in ("a", *(f"s{n}" for n in chains))
    ]
    lines += ["br label %loop", "loop:", "%i = phi i64 [0, %entry], [%next, %loop]"]
    lines += [f"%x{n} = phi {v} [%s{n}, %entry], [%y{n}, %loop]" for n in chains]
    lines += [f"%y{n} = call {v} {fma}({v} %a, {v} %a, {v} %x{n})" for n in chains]
    lines += ["%next = add i64 %i, 1", f"%more = icmp ne i64 %next, {STEPS}"]
    lines += ["br i1 %more, label %loop, label %done", "done:"]
    lines += [*(f"store volatile {v} %y{n}, ptr %data, align 4" for n in chains), "ret void", "}"]
    library = machine.load(machine.compile_ir("\n".join(lines), target), "spin")
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
    data = (ctypes.c_float * lanes)()
    seconds = min(timeit.repeat(lambda: spin(data), number=1, repeat=REPEATS))
    return 2 * lanes * len(chains) * STEPS / seconds
