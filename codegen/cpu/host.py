"""Describes this machine's processor, and says what code it can run."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from metaschedule.codegen.target import AVX2, AVX512, NEON, CpuTarget
from metaschedule.common import cgroups, resources
from metaschedule.common.errors import InputError

_ARM_DOT_PRODUCTS = {"asimddp": "dotprod", "i8mm": "i8mm"}  # Linux's names, and LLVM's


def _arm_dot_products(triple: str) -> set[str]:
    """The instruction sets for dot products, which LLVM does not look for on Arm."""
    if "apple" in triple:
        return {"dotprod"}
    listed = " ".join(cgroups.read_lines(resources.ROOT / "proc/cpuinfo")).split()
    return {name for flag, name in _ARM_DOT_PRODUCTS.items() if flag in listed}


@cache
def host() -> CpuTarget:
    """This machine. Its cores are the physical ones, as far as the process may use them."""
    triple = llvm.get_process_triple()
    arch = triple.split("-")[0].replace("arm64", "aarch64")
    features = tuple(sorted(name for name, on in llvm.get_host_cpu_features().items() if on))
    if arch == "aarch64":
        like, features = NEON, tuple(sorted({"neon", *features, *_arm_dot_products(triple)}))
    elif arch == "x86_64":
        like = AVX512 if "avx512vl" in features else AVX2
    else:
        raise InputError(f"this processor, {arch}, is not supported; x86-64 and AArch64 are")
    return replace(
        like,
        name="cpu",
        cpu=llvm.get_host_cpu_name(),
        features=features,
        vector_bytes=like.vector_bytes if "avx" in features else 16,
        cores=resources.usable_cores(),
        caches=resources.cache_sizes(like.caches),
    )


def require_runnable(target: CpuTarget) -> None:
    here = host()
    if target.arch != here.arch:
        raise InputError(f"this {here.arch} machine cannot run code for {target}")
    if missing := [each for each in target.features if each not in here.features]:
        raise InputError(
            f"this machine cannot run code for {target}: it lacks {', '.join(missing)}"
        )
