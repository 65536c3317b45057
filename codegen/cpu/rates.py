"""Measures how fast this processor is, with a small loop for each of a target's `Rates`."""

from __future__ import annotations

import ctypes
import hashlib
import json
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from metaschedule.codegen.cpu import machine
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.cpu.runtime import LLVM_LOCK, aligned_bytes, runtime
from metaschedule.codegen.target import LAUNCH_CYCLES, MIB, CpuTarget, Rates, Target
from metaschedule.common.cache import cached
from metaschedule.common.resources import available_memory

STEPS, REPEATS = 200_000, 100  # each run is short, so that some are never interrupted
LAUNCHES, TASK_STEPS = 20, 16_000
READS = 4  # vectors, in a step
MOST_BYTES = 256 * MIB
VERSION = 1  # of these measurements, which names their file in the cache
Loop = Callable[[int, int], None]


def _loop(target: CpuTarget, kind: str, step: Sequence[str], declarations: str = "") -> Loop:
    """Compiles `loop(data, steps)`. Each item of `step` takes one of the values, `%x0` and so on,
    to its next, `%y0`. Those and `%a` are of the type `kind`, and start as what `data` holds."""
    chains = range(len(step))
    lines = [declarations, "define void @loop(ptr %data, i64 %steps) {", "entry:"]
    lines += [f"%{e} = load volatile {kind}, ptr %data" for e in ("a", *(f"s{n}" for n in chains))]
    lines += ["br label %loop", "loop:", "%i = phi i64 [0, %entry], [%next, %loop]"]
    lines += [f"%x{n} = phi {kind} [%s{n}, %entry], [%y{n}, %loop]" for n in chains]
    lines += [*step, "%next = add i64 %i, 1", "%more = icmp ne i64 %next, %steps"]
    lines += ["br i1 %more, label %loop, label %done", "done:"]
    lines += [*(f"store volatile {kind} %y{n}, ptr %data" for n in chains), "ret void", "}"]
    library = machine.load(machine.compile_ir("\n".join(lines), target), "loop")
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["loop"])
    vars(function)["library"] = library  # which keeps the code alive
    return function


def _step_seconds(loop: Loop, steps: int, nbytes: int = 64, repeats: int = REPEATS) -> float:
    data = aligned_bytes(nbytes)
    data[:] = 0
    address = data.ctypes.data
    return min(timeit.repeat(lambda: loop(address, steps), number=1, repeat=repeats)) / steps


@cache
def core_flops(target: CpuTarget) -> float:
    """Returns one core's best float32 operations a second, in the instructions of `target`."""
    lanes, chains = target.lanes("float32"), range(target.registers * 3 // 4)
    v, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    step = [f"%y{n} = call {v} {fma}({v} %a, {v} %a, {v} %x{n})" for n in chains]
    loop = _loop(target, v, step, f"declare {v} {fma}({v}, {v}, {v})")
    return 2 * lanes * len(chains) / _step_seconds(loop, STEPS)


def _hertz(target: CpuTarget) -> float:
    """Two integer operations take a cycle each, if each needs the other's result."""
    loop = _loop(target, "i64", ["%sum = add i64 %x0, %a\n%y0 = xor i64 %sum, %i"])
    return 2 / _step_seconds(loop, STEPS)


def _read_rates(target: CpuTarget) -> list[float]:
    """The bytes a second that one core reads from L2, from the last level and from memory."""
    v, stride = f"<{target.vector_bytes // 4} x i32>", READS * target.vector_bytes
    step = [
        f"%at{n} = getelementptr [{READS} x {v}], ptr %data, i64 %i, i64 {n}\n"
        f"%v{n} = load volatile {v}, ptr %at{n}\n%y{n} = or {v} %x{n}, %v{n}"
        for n in range(READS)
    ]
    loop, (_, l2, l3), rates = _loop(target, v, step), target.caches, []
    for wanted in (l2 // 2, max(min(4 * l2, l3 // 2), 2 * l2), 4 * max(l2, l3)):
        nbytes = min(wanted, MOST_BYTES, max(available_memory() // 4, l2))
        repeats = min(max(MOST_BYTES // nbytes, 3), REPEATS)
        rates.append(stride / _step_seconds(loop, nbytes // stride, nbytes, repeats))
    return rates


def _launch_seconds(target: CpuTarget) -> float | None:
    """What a parallel loop with an iteration for each core takes, beyond one iteration alone.

    An iteration is long enough for the other threads to arrive before this one has taken theirs.
    The result is None if they never did, because their cores were busy, or if there are none.
    """
    if target.cores == 1:
        return None
    with LLVM_LOCK:
        launch = f"inttoptr (i64 {runtime().launch} to ptr)"
    task = f"""define internal void @task(ptr %data, i64 %first, i64 %stop, i64 %thread) {{
        entry: br label %loop
        loop: %i = phi i64 [0, %entry], [%next, %loop]
        load volatile i64, ptr %data
        %next = add i64 %i, 1
        %more = icmp ne i64 %next, {TASK_STEPS}
        br i1 %more, label %loop, label %done
        done: ret void
    }}"""
    times = []
    for count in (1, target.cores):
        call = f"call void {launch}(ptr @task, ptr %data, i64 {count}, i64 {count})"
        times.append(
            _step_seconds(_loop(target, "i64", [f"{call}\n%y0 = add i64 %x0, 1"], task), LAUNCHES)
        )
    alone, together = times
    return together - alone if 1.005 * alone < together < 1.9 * alone else None


def measured_rates(target: CpuTarget) -> Rates:
    """Measures this machine, with the vectors and the cores of `target`."""
    hertz = _hertz(target)
    multiply_adds = core_flops(target) / (2 * target.lanes("float32"))
    per_cycle = [each / hertz for each in (multiply_adds, *_read_rates(target))]
    launch = (_launch_seconds(target) or LAUNCH_CYCLES / hertz) * hertz
    return Rates(*(float(f"{each:.2g}") for each in (hertz, *per_cycle, launch)))


@lru_cache(maxsize=16)
def _with_rates(target: CpuTarget) -> CpuTarget:
    """The cache keeps the rates, so that all processes on a machine predict the same times."""
    name = hashlib.sha256(f"{VERSION} {target.key}".encode()).hexdigest()[:32]
    stored = cached(f"{name}.rates", lambda: json.dumps(measured_rates(target)).encode())
    return replace(target, rates=Rates(*json.loads(stored)))


def measured_host(bits: int = 512) -> CpuTarget:
    """This machine with its rates, and with vectors of at most that many bits."""
    return _with_rates(host().narrowed(bits))


def with_rates_if_here(target: Target) -> Target:
    """Gives this machine's rates to a stored description of it that has none."""
    if not isinstance(target, CpuTarget) or target.rates:
        return target
    if target.name.partition("-")[0] != "cpu":
        return target
    bits = 8 * target.vector_bytes
    is_here = target.key == host().narrowed(bits).key
    return replace(target, rates=measured_host(bits).rates) if is_here else target
