"""Binutils and the C library of an architecture. A test that lacks one is skipped."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from metaschedule.codegen.cpu import machine, runtime

THREADS = 4
LOADERS = {"aarch64": "ld-linux-aarch64.so.1", "x86_64": "ld-linux-x86-64.so.2"}
DEBIAN = {"aarch64": "arm64", "x86_64": "amd64"}


def _missing(what, package):
    message = f"{what} is missing; Debian has it in {package}"
    (pytest.fail if os.environ.get("REQUIRE_QEMU") else pytest.skip)(message)


def program(name, package):
    return shutil.which(name) or _missing(name, package)


def binutil(arch, name, *args, cwd):
    path = program(f"{arch}-linux-gnu-{name}", f"binutils-{arch.replace('_', '-')}-linux-gnu")
    return subprocess.run([path, *args], capture_output=True, text=True, cwd=cwd)


def _succeed(arch, name, *args, cwd):
    done = binutil(arch, name, *args, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _libraries(arch):
    for folder in (Path(f"/lib/{arch}-linux-gnu"), Path(f"/usr/{arch}-linux-gnu/lib")):
        if (folder / LOADERS[arch]).exists():
            return folder
    return _missing(f"the C library for {arch}", f"libc6-{DEBIAN[arch]}-cross")


def undefined_symbols(arch, image, folder):
    (folder / "symbols.o").write_bytes(image)
    return set(_succeed(arch, "nm", "-u", "symbols.o", cwd=folder).split()[1::2])


@cache
def _runtime(target):
    """The object file of the pool and the call stub, and what the stub wants from Python."""
    source = runtime.source(replace(target, cores=THREADS))
    return machine.compile_ir(source, target), re.findall(r"^declare .*@(Py\w+)", source, re.M)


def link(images, target, folder):
    """Makes a program of `driver.ll`, the thread pool and these kernels, with only libc and libm.

    The kernels' object files are changed in nothing but their symbols.
    """
    arch, libraries = target.arch, _libraries(target.arch)
    names = [f"kernel{n}" for n in range(len(images))]
    for name, image in zip(names, images, strict=True):
        (folder / f"{name}.o").write_bytes(image)
        renaming = f"--redefine-sym=kernel={name}", f"--keep-global-symbol={name}"
        _succeed(arch, "objcopy", *renaming, f"{name}.o", cwd=folder)
    driver = [
        Path(__file__).with_name("driver.ll").read_text(),
        *(f"declare void @{name}(ptr, ptr, ptr)" for name in names),
        f"@kernels = constant [{len(names)} x ptr] [{', '.join(f'ptr @{n}' for n in names)}]",
    ]
    (folder / "driver.o").write_bytes(machine.compile_ir("\n".join(driver), target))
    pool, from_python = _runtime(target)
    (folder / "pool.o").write_bytes(pool)
    _succeed(
        arch, "ld", "-o", "driver", "driver.o", "pool.o", *(f"{name}.o" for name in names),
        libraries / "libm.so.6", libraries / "libc.so.6", libraries / LOADERS[arch],
        f"--dynamic-linker={libraries / LOADERS[arch]}", f"-rpath={libraries}",
        *(f"--defsym={name}=_start" for name in from_python), cwd=folder,
    )  # fmt: skip
    return folder / "driver"
