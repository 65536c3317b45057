"""Runs the machine code of kernels in a process of its own, on a processor that QEMU emulates."""

import mmap
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from processors import toolchain

import metaschedule as ms
from metaschedule.codegen.backends import require_runnable
from metaschedule.cost_model.measuring.checks.host import POISON, STRAY_WRITE
from support import checker

PAGE = mmap.PAGESIZE


class Processor(NamedTuple):
    target: ms.Target
    model: str | None  # QEMU's name; with none, the code runs on this machine as it is
    fenced: bool = True  # or else the fences may be read

    def __str__(self):
        return f"{self.target} {'emulated' if self.model else 'native'}"

    def emulator(self):
        if self.model:
            return [toolchain.program(f"qemu-{self.target.arch}", "qemu-user"), "-cpu", self.model]
        try:
            require_runnable(self.target)
        except ms.InputError as error:
            pytest.skip(str(error))
        return []


NEON = Processor(ms.target("arm-neon"), "cortex-a53")  # ARMv8.0, the first
# What "cpu" is on a recent Arm host, where LLVM may use SVE and arithmetic on halves.
NEOVERSE = Processor(
    replace(NEON.target, name="neoverse-v2", cpu="neoverse-v2"), "max,sve-max-vq=1"
)
# QEMU 7.2 reads a whole vector for a masked load or a scalar multiply-add, and would hit a fence.
HASWELL = Processor(ms.target("x86-avx2"), "Haswell", fenced=False)
if ms.target("cpu").arch == "aarch64":
    FOREIGN, NATIVE = HASWELL, [Processor(NEON.target, None)]
else:
    FOREIGN, NATIVE = NEON, [Processor(ms.target(n), None) for n in ("x86-avx2", "x86-avx512")]


class Fault(Exception):
    pass


class Guest:
    """One process that holds many kernels, and that is started again after a crash."""

    def __init__(self, processor, kernels, folder, seconds=60):
        emulator = processor.emulator()
        self.processor, self.kernels, self.seconds = processor, list(kernels), seconds
        driver = toolchain.link([kernel.image for kernel in self.kernels], processor.target, folder)
        self._command, self._folder = [*emulator, driver], folder
        self._process = None
        self.thread_blocks = []  # each thread's scratch, as the last run left it

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.communicate()

    def _exchange(self, request, arena):
        pipe = subprocess.PIPE
        self._process = process = self._process or subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=self._folder
        )
        with suppress(BrokenPipeError):
            process.stdin.write(np.array(request, np.int64).tobytes() + arena.tobytes())
            process.stdin.flush()
        if process.stdout.readinto(arena) < arena.size:
            errors, self._process = process.communicate()[1].decode(), None
            code = process.returncode
            raise Fault(f"it ended with {signal.Signals(-code).name if code < 0 else errors}")

    def run(self, kernel, inputs, outputs, fence_first=False):
        """Fills `outputs`. Each buffer has an unreadable page right after it, or right before, and
        a guard band on its other side. The scratch starts as NaN."""
        shared, private = kernel._code.scratch["kernel"]
        scratch = np.full(shared + toolchain.THREADS * private, POISON, np.uint8)
        arrays, starts, fences, end = [scratch, *inputs, *outputs], [], [], 0
        for array in arrays:
            begin, end = end, end + (-(-array.nbytes // PAGE) + 3) * PAGE
            starts.append(begin + PAGE if fence_first else end - PAGE - array.nbytes)
            fences.append(begin if fence_first else end - PAGE)
        arena = np.full(end, POISON, np.uint8)
        places = [
            np.ndarray(a.shape, a.dtype, arena, at) for a, at in zip(arrays, starts, strict=True)
        ]
        for place, array in zip(places, arrays, strict=True):
            place[...] = array
        before = arena.copy()
        protection = 0 if self.processor.fenced else mmap.PROT_READ
        header = [self.kernels.index(kernel), end, PAGE, len(arrays), self.seconds, protection]
        self._exchange([*header, *starts, *fences], arena)
        for n in (0, *range(1 + len(inputs), len(arrays))):
            arrays[n][...] = places[n]
            places[n][...] = np.ndarray(arrays[n].shape, arrays[n].dtype, before, starts[n])
        self.thread_blocks = np.split(scratch[shared:], toolchain.THREADS)
        if not np.array_equal(arena, before):
            raise Fault(STRAY_WRITE)

    def fault(self, kernel):
        """Says what the kernel gets wrong, if anything, with the fences on either side."""
        check = checker(kernel.workload)
        for fence_first in (False, True):
            check.poison_outputs()
            try:
                self.run(kernel, check.inputs, check.outputs, fence_first)
            except Fault as fault:
                return str(fault)
            if mismatch := check.mismatch(check.outputs, kernel.schedule.trace.is_relaxed):
                return mismatch
        return None


def assert_all_right(processor, schedules, folder):
    kernels = (ms.build(schedule, processor.target) for schedule in schedules)
    with Guest(processor, kernels, folder) as guest:
        faults = [
            f"{kernel.workload}: {fault}\n{kernel.schedule.trace}"
            for kernel in guest.kernels
            if (fault := guest.fault(kernel))
        ]
    assert guest.kernels
    assert not faults, f"{len(faults)} of {len(guest.kernels)}:\n" + "\n\n".join(faults)
