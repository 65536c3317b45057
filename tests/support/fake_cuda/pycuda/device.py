"""The driver and the device behind the fake: memory, a queue of work, and two clocks."""

import json
import os
import re
import zlib

import numpy as np

from metaschedule.codegen.cuda.emulator import machine, ptx
from metaschedule.codegen.cuda.emulator.memory import GlobalMemory, KernelFault

SETTINGS = {
    "import_error": None,
    "init_code": 0,
    "version": 12080,
    "capability": (8, 0),
    "shared_bytes": 163 * 1024,
    "memory": 2**28,
    "busy": False,  # another process has the device to itself
    "has_compiler": True,
    "dies_at_start": False,
    "queue_depth": 1024,
    "launch_seconds": 8e-6,  # of the host's time
    "kernel_seconds": None,  # of the device's; by default 2 to 4 µs, by the text of the PTX
} | json.loads(os.environ.get("FAKE_CUDA", "{}"))
HERTZ = 1.4e9


class Error(Exception):
    pass


class LogicError(Error):
    pass


class MemoryError(Error):
    pass


class Device:
    """Work runs only when the host waits for it, so its faults come late, as real ones do."""

    def __init__(self):
        self.process = None  # that called cuInit
        self.allocations, self.next_address = {}, 0x7F00_0000_0000
        self.modules = 0
        self.fault = None
        self.pending = []
        self.done = set()  # launches since the host last wrote, which would only repeat themselves
        self.host_clock = self.device_clock = 0.0
        self.ends = []  # when each launch in the queue will be over

    def cuInit(self, flags):
        if SETTINGS["dies_at_start"] and os.environ.get("CUDA_CACHE_DISABLE"):  # in a worker
            os.abort()
        self.process = self.process or os.getpid()
        return SETTINGS["init_code"] if self.process == os.getpid() else 3

    @property
    def free_bytes(self):
        return SETTINGS["memory"] - sum(each.size for each in list(self.allocations.values()))

    def allocate(self, nbytes):
        if nbytes > self.free_bytes:
            raise MemoryError("cuMemAlloc failed: out of memory")
        address, self.next_address = self.next_address, self.next_address + 2**32
        self.allocations[address] = np.zeros(nbytes, np.uint8)
        return address

    def bytes_at(self, address, nbytes=None):
        """By default, up to the end of the allocation."""
        start = address - address % 2**32
        data = self.allocations.get(start, np.zeros(0, np.uint8))[address - start :]
        if data.size < (nbytes or 1):
            raise LogicError("cuMemcpy failed: invalid argument")
        return data[:nbytes]

    def enqueue(self, seconds):
        self.ends = [end for end in self.ends if end > self.host_clock]
        self.host_clock += SETTINGS["launch_seconds"]
        self.device_clock = max(self.device_clock, self.host_clock) + seconds
        self.ends.append(self.device_clock)
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            self.host_clock = self.device_clock
        elif len(self.ends) > SETTINGS["queue_depth"]:
            self.host_clock = max(self.host_clock, self.ends[0])

    def launch(self, code, name, grid, block, addresses, shared_bytes):
        if name == "wait":
            self.enqueue(addresses[0] / HERTZ)
            return
        self.enqueue(SETTINGS["kernel_seconds"] or code.seconds)
        if (code, name, addresses) not in self.done:
            self.done.add((code, name, addresses))
            self.pending.append((code, name, grid, block, addresses, shared_bytes))

    def _run(self, code, name, grid, block, addresses, shared_bytes):
        if any(address % 16 for address in addresses):
            raise KernelFault("misaligned", "a buffer")
        views = [self.bytes_at(address) for address in addresses]
        before = [view.copy() for view in views]
        arguments = [GlobalMemory("a buffer", view.size, 1) for view in views]
        for memory, view in zip(arguments, views, strict=True):
            memory.fill(view)
            memory.is_input, memory.cells[:, :2] = False, (1, -1)  # written by an earlier launch
        symbols = [symbol for symbol in code.shared if symbol.startswith(f"{name}_")]
        tiles = [machine.SharedTile(symbol, symbol, 0, shared_bytes, 1) for symbol in symbols]
        machine.launch(code.functions[name], grid, block, arguments, tiles)
        for memory, view, old in zip(arguments, views, before, strict=True):
            np.copyto(view, memory.data[: view.size], where=memory.data[: view.size] != old)

    def finish(self, routine):
        self.host_clock = max(self.host_clock, self.device_clock)
        while self.pending and not self.fault:
            try:
                self._run(*self.pending.pop(0))
            except (KernelFault, LogicError):
                self.fault = "an illegal memory access was encountered"
        if self.fault:
            raise LogicError(f"{routine} failed: {self.fault}")


class Code:
    def __init__(self, text):
        failed = "cuModuleLoadDataEx failed: "
        if not SETTINGS["has_compiler"]:
            raise LogicError(f"{failed}PTX JIT compiler library not found")
        self.functions = ptx.parse(text)
        bodies = (basic.body for each in self.functions.values() for basic in each.blocks)
        plain = (instruction for body in bodies for instruction in body)
        needed = divmod(int(re.search(r"\.target sm_(\d+)", text)[1]), 10)
        if needed > tuple(SETTINGS["capability"]) or any(len(each.words) < 2 for each in plain):
            raise LogicError(f"{failed}a PTX JIT compilation failed - ptxas error\nptxas fatal")
        self.shared = re.findall(r"\.extern \.shared .*?(\w+)\[\]", text)
        self.seconds = 2e-6 * (1 + zlib.crc32(text.encode()) / 2**32)
