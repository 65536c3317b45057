"""Finds PyCUDA, the driver and a device, or says which of them is missing."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from metaschedule.codegen.errors import InputError

WITHOUT = (
    'With no GPU, the targets "cuda:sm_80" and "cuda:sm_90" still build, run in `kernel.emulate`, '
    'and train agents with reward="model"'
)


class Description(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    hertz: float
    bytes_per_second: float
    shared_bytes: int
    block_shared_bytes: int
    l2_bytes: int
    resident_threads: int


@cache
def cuda() -> Any:
    """`pycuda.driver`, initialised, with at least one device."""
    try:
        import pycuda.driver as module
    except ImportError as error:
        if error.name and error.name.partition(".")[0] == "pycuda":
            raise InputError(
                f'PyCUDA is not installed: `pip install ".[cuda]"`. {WITHOUT}'
            ) from None
        raise InputError(f"there is no NVIDIA driver ({error}): install one. {WITHOUT}") from None
    module.init()
    if not module.Device.count():
        raise InputError(f"there is no CUDA device. {WITHOUT}")
    return module


def describe() -> Description:
    device, names = cuda().Device(0), cuda().device_attribute
    major, minor = device.compute_capability()

    def read(name: str) -> int:
        return int(device.get_attribute(getattr(names, name)))

    return Description(
        device.name(), 10 * major + minor, read("MULTIPROCESSOR_COUNT"), 1e3 * read("CLOCK_RATE"),
        2e3 * read("MEMORY_CLOCK_RATE") * read("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        read("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"), read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        read("L2_CACHE_SIZE"), read("MAX_THREADS_PER_MULTIPROCESSOR"),
    )  # fmt: skip
