"""NVIDIA's assembler, from the wheel that the `test` extra installs."""

import os
import re
import subprocess
import sys
from functools import cache
from importlib import metadata

import pytest


@cache
def _program():
    if sys.platform != "linux":
        pytest.skip("ptxas is only for Linux")
    return next(e for e in metadata.files("nvidia-cuda-nvcc-cu12") if e.name == "ptxas").locate()


def report(kernel):
    """Fails unless ptxas accepts the kernel. Returns what it says of its registers and memory."""
    command = [_program(), "-v", "-arch", kernel.target.ptx_arch, "-o", os.devnull, "-"]
    done = subprocess.run(command, input=kernel.source("ptx"), capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\n{kernel.schedule.trace}"
    return done.stderr


def assemble(kernel):
    """Fails unless ptxas accepts the kernel. Returns the bytes that it spills."""
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", report(kernel))))
