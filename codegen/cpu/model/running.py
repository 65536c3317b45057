"""A planned model in this process: its packed weights, its arena, and the one call that runs it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.cpu.model.plan import Plan
from metaschedule.codegen.cpu.runtime import LLVM_LOCK, runtime, zeroed_pages
from metaschedule.codegen.language import gathers
from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.resources import require_memory

_RunSteps = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 7)


class LoadedModel:
    """It has one arena, so it must not be called from two threads at once."""

    def __init__(self, plan: Plan, name: str) -> None:
        self._plan, table = plan, plan.running()
        arena_bytes = table.arena.total(host().cores)
        require_memory(name, plan.packed_bytes + arena_bytes)
        self._table = np.array(table.words, np.int64)
        self._entries = np.array([k.address_of(entry) for k, entry in table.entries], np.uint64)
        self._arena, self._packed = zeroed_pages(arena_bytes), zeroed_pages(plan.packed_bytes)
        for (kernel, constants), start in plan.blocks.items():
            block = self._packed[start : start + kernel.packed_bytes]
            if status := kernel.pack([each.read() for each in constants], block):
                raise gathers.error_of(status, kernel.workload.names)
        with LLVM_LOCK:
            native = runtime()
        self._run_steps, self._reached = _RunSteps(native.run_steps), ctypes.c_int64()
        self._pointers = (ctypes.c_void_p * (1 + len(plan.arguments)))(self._packed.ctypes.data)
        self._settings = (
            self._pointers, self._arena.ctypes.data, native.launch, self._table.ctypes.data,
            self._entries.ctypes.data, ctypes.addressof(self._reached),
        )  # fmt: skip

    def run(self, arguments: Sequence[Array], clocks: int | None = None) -> None:
        """Runs one pass on contiguous arrays, with the GIL released."""
        self._pointers[1:] = [each.ctypes.data for each in arguments]
        if status := self._run_steps(*self._settings, clocks):
            failed = self._plan.calls[self._reached.value]
            raise gathers.error_of(status, failed.bound.kernel.workload.names)

    def profile(self, arguments: Sequence[Array]) -> list[float]:
        """Runs one pass, and returns the seconds of each step."""
        clocks = np.zeros(len(self._plan.calls) + 1, np.int64)
        self.run(arguments, clocks.ctypes.data)
        return [each / 1e9 for each in np.diff(clocks).tolist()]
