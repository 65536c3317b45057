"""Finds PyCUDA, the driver and a device, or says which is missing, and describes the device."""

from __future__ import annotations

import ctypes
import os
from dataclasses import replace
from functools import cache
from typing import Any

from metaschedule.codegen.target import A100, H100, CudaTarget
from metaschedule.common.errors import InputError

OLDEST_DRIVER = 11080  # CUDA 11.8, the first to take PTX ISA 7.8
WITHOUT = (
    'With no GPU, the targets "cuda:sm_80" and "cuda:sm_90" still build, run in `kernel.emulate`, '
    'and train agents with reward="model"'
)
_FORKED = (
    "CUDA does not work in a process that was forked after CUDA had started: "
    'start processes by the "spawn" method'
)
_IMPORT_CAUSES = {  # by a part of the message
    "No module named 'pycuda'": 'PyCUDA is not installed: `pip install ".[cuda]"`',
    "libcuda.so": "there is no NVIDIA driver: install one, or give the container its GPU",
    "undefined symbol: cu": "PyCUDA was built for a newer CUDA than the driver's: update the "
    "driver, or build PyCUDA with an older toolkit",
    "": "PyCUDA cannot be imported: install it again",
}
_START_CAUSES = {  # by the driver's error code
    3: f"the NVIDIA driver did not start. {_FORKED}",
    34: "libcuda is the toolkit's stub, and no driver: install the NVIDIA driver, and take the "
    "`stubs` folder off LD_LIBRARY_PATH",
    100: "there is no CUDA device: check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
    803: "libcuda and the NVIDIA kernel module differ in version: restart after a driver's update",
}


@cache
def _started() -> tuple[Any, int]:
    """Starts the driver. Returns `pycuda.driver`, and the id of the process that started it."""
    try:
        import pycuda.driver as module
    except ImportError as error:
        cause = next(text for part, text in _IMPORT_CAUSES.items() if part in str(error))
        raise InputError(f"{cause} ({error}). {WITHOUT}") from None
    # Not PyCUDA's `init`, which can crash as it asks the stub for an error's text.
    if code := ctypes.cdll["libcuda.so.1"].cuInit(0):
        cause = _START_CAUSES.get(code, "the NVIDIA driver did not start: check `nvidia-smi`")
        raise InputError(f"{cause} (CUDA error {code}). {WITHOUT}")
    if (version := module.get_driver_version()) < OLDEST_DRIVER:
        raise InputError(
            f"the NVIDIA driver is too old: it is for CUDA {version // 1000}.{version % 1000 // 10}"
            f", and PTX ISA 7.8 needs 11.8. Install release 520 or later. {WITHOUT}"
        )
    return module, os.getpid()


def cuda() -> Any:
    """`pycuda.driver`, initialised, with at least one device."""
    module, process = _started()
    if process != os.getpid():
        raise InputError(_FORKED)
    return module


@cache
def gpu() -> CudaTarget:
    """This machine's first device. This makes no context, so it takes none of its memory."""
    device, names = cuda().Device(0), cuda().device_attribute
    major, minor = device.compute_capability()
    capability = 10 * major + minor
    if capability < A100.capability:
        raise InputError(
            f"this machine's {device.name()} has compute capability {capability / 10}; "
            "CUDA targets need 8.0 or later"
        )

    def read(name: str) -> int:
        return int(device.get_attribute(getattr(names, name)))

    like = H100 if capability >= H100.capability else A100
    for_servers = capability in (80, 90, 100, 103)  # the others have smaller tensor cores
    return replace(
        like,
        name="cuda",
        device=device.name(),
        capability=capability,
        multiprocessors=read("MULTIPROCESSOR_COUNT"),
        hertz=1e3 * read("CLOCK_RATE"),
        bytes_per_second=2e3 * read("MEMORY_CLOCK_RATE") * read("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        multiprocessor_shared_bytes=read("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        shared_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=read("L2_CACHE_SIZE"),
        resident_threads=read("MAX_THREADS_PER_MULTIPROCESSOR"),
        multiply_adds=64 if capability == 80 else 128,
        tensor_multiply_adds=like.tensor_multiply_adds if for_servers else 512,
    )


def require_runnable(target: CudaTarget) -> None:
    if (here := gpu()).capability < target.capability:
        raise InputError(f"this machine's {here.device} cannot run code for {target}")
