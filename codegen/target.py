"""A target is a value: an instruction set, its registers, caches and cores, and nominal rates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, lru_cache

import llvmlite.binding as llvm

from metaschedule.codegen.cuda import driver
from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.definition import definitions_of, main_stage
from metaschedule.codegen.language.dtypes import BYTES, accumulator_type
from metaschedule.codegen.language.workload import Workload
from metaschedule.common import resources
from metaschedule.common.errors import InputError, one_of

KIB = 1024
MIB = 1024 * KIB
CALL_SECONDS = 5e-8  # no kernel, however small, is taken to be quicker than this
LAUNCH_SECONDS = 1e-6  # nor any on a GPU than this


@dataclass(frozen=True)
class Target:
    name: str
    arch: str  # "x86_64", "aarch64" or "nvptx64"
    cpu: str  # LLVM's name for the processor
    features: tuple[str, ...]  # LLVM's names for the instruction sets in use
    vector_bytes: int
    registers: int
    cores: int
    caches: tuple[int, int, int]  # bytes: L1 and L2 of one core, and the shared last level
    hertz: float = 3e9  # nominal, as are the rates below
    vector_pipes: int = 2

    def lanes(self, dtype: str) -> int:
        """How many values of a type one vector holds. Half floats are worked on as singles."""
        return self.vector_bytes // BYTES[accumulator_type(dtype)]

    def bytes_per_cycle(self, level: int) -> float:
        """What one core can draw from L1 (level 0), L2, the last-level cache or memory."""
        return (2.0 * self.vector_bytes, 32.0, 16.0, 5.0)[level]

    @lru_cache(maxsize=4096)  # noqa: B019
    def roofline_seconds(self, workload: Workload) -> float:
        """The least time that the workload's arithmetic, or the traffic of its arguments, needs."""
        stages = definitions_of(workload)
        lanes = self.lanes(stages[main_stage(stages, lambda each: len(each.reduce_axes))].dtype)
        sizes = (self.caches[0] * self.cores, self.caches[1] * self.cores, self.caches[2])
        level = sum(workload.touched_bytes > size for size in sizes)
        arithmetic = workload.flops / (2 * lanes * self.vector_pipes)
        traffic = workload.touched_bytes / self.bytes_per_cycle(level)
        return max(max(arithmetic, traffic) / (self.cores * self.hertz), CALL_SECONDS)

    @property
    def key(self) -> str:
        """Times measured under one key may be compared; no others."""
        caches = "/".join(f"{size // KIB}K" for size in self.caches)
        return f"{self.arch} {self.cpu} {8 * self.vector_bytes}-bit {self.cores} cores {caches}"

    def machine(self) -> Target:
        """What would run the target's code here."""
        return host()

    def require_runnable(self) -> None:
        """Raises unless this machine can execute the target's code."""
        here = host()
        if self.arch != here.arch:
            raise InputError(f"this {here.arch} machine cannot run code for {self.name}")
        if missing := [each for each in self.features if each not in here.features]:
            raise InputError(
                f"this machine cannot run code for {self.name}: it lacks {', '.join(missing)}"
            )

    def narrowed(self, bits: int) -> Target:
        """The same cores and caches with shorter vectors, as other processors have.

        At 256 bits that is AVX2, with its 16 registers.
        """
        if bits >= 8 * self.vector_bytes:
            return self
        like = FROZEN["x86-avx2"] if bits == 256 else self
        return replace(
            self, name=f"{self.name}-{bits}", cpu=like.cpu, features=like.features,
            vector_bytes=bits // 8, registers=like.registers,
        )  # fmt: skip

    def __hash__(self) -> int:
        return hash((self.name, self.vector_bytes, self.cores))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class CudaTarget(Target):
    """`cpu` is the PTX's architecture, `cores` counts multiprocessors, `registers` are a thread's,
    and `caches` are one multiprocessor's shared memory, the most that a block may have, and L2."""

    device: str = ""
    capability: int = 80  # the compute capability, times ten
    multiply_adds: int = 64  # of float32, in a cycle of one multiprocessor
    tensor_multiply_adds: int = 1024  # of float16 into float32, likewise
    bytes_per_second: float = 1.5e12  # of the device's memory
    resident_threads: int = 2048  # on one multiprocessor

    @property
    def shared_bytes(self) -> int:
        return self.caches[1]

    def bytes_per_cycle(self, level: int) -> float:
        """What one multiprocessor can draw from shared memory (level 0), L1, L2 or memory."""
        from_memory = self.bytes_per_second / (self.cores * self.hertz)
        return (128.0, 64.0, max(24.0, 1.5 * from_memory), from_memory)[level]

    @lru_cache(maxsize=4096)  # noqa: B019
    def roofline_seconds(self, workload: Workload) -> float:
        stages = definitions_of(workload)
        main = stages[main_stage(stages)]
        halves = all(tensor.dtype == "float16" for tensor in workload.inputs) and gemm_view(main)
        rate = self.tensor_multiply_adds if halves else self.multiply_adds
        traffic = workload.touched_bytes / self.bytes_per_cycle(
            2 + (workload.touched_bytes > self.caches[2])
        )
        cycles = max(workload.flops / (2 * rate), traffic) / self.cores
        return max(cycles / self.hertz, LAUNCH_SECONDS)

    @property
    def key(self) -> str:
        return f"cuda {self.device} {self.cpu} {self.cores} multiprocessors"

    def machine(self) -> CudaTarget:
        return gpu()

    def require_runnable(self) -> None:
        if (here := gpu()).capability < self.capability:
            raise InputError(f"this machine's {here.device} cannot run code for {self.name}")

    def __hash__(self) -> int:
        return hash((self.name, self.device))


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
FROZEN = {
    target.name: target
    for target in (
        Target(
            "x86-avx2", "x86_64", "x86-64-v3", _AVX2, 32, 16, 8, (32 * KIB, 512 * KIB, 32 * MIB)
        ),
        Target("x86-avx512", "x86_64", "x86-64-v4", _AVX512, 64, 32, 8, (32 * KIB, MIB, 32 * MIB)),
        Target("arm-neon", "aarch64", "generic", ("neon",), 16, 32, 8, (64 * KIB, MIB, 32 * MIB)),
    )
}
_A100 = CudaTarget(
    "cuda:sm_80", "nvptx64", "sm_80", (), 16, 255, 108, (164 * KIB, 163 * KIB, 40 * MIB), 1.41e9,
    device="A100", bytes_per_second=1.555e12,
)  # fmt: skip
_H100 = replace(
    _A100, name="cuda:sm_90", cpu="sm_90", cores=132, caches=(228 * KIB, 227 * KIB, 50 * MIB),
    hertz=1.83e9, device="H100", capability=90, multiply_adds=128, tensor_multiply_adds=2048,
    bytes_per_second=3.35e12,
)  # fmt: skip
FROZEN |= {target.name: target for target in (_A100, _H100)}


@cache
def host() -> Target:
    """This machine. Its cores are the physical ones, as far as the process may use them."""
    arch = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    features = tuple(sorted(name for name, on in llvm.get_host_cpu_features().items() if on))
    if arch == "aarch64":
        like, features = FROZEN["arm-neon"], tuple(sorted({"neon", *features}))
    elif arch == "x86_64":
        like = FROZEN["x86-avx512" if "avx512vl" in features else "x86-avx2"]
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


@cache
def gpu() -> CudaTarget:
    """This machine's first CUDA device."""
    found = driver.describe()
    if found.capability < _A100.capability:
        raise InputError(
            f"this machine's {found.name} has compute capability {found.capability / 10}; "
            "CUDA targets need 8.0 or later"
        )
    like = _H100 if found.capability >= _H100.capability else _A100
    for_servers = found.capability in (80, 90, 100, 103)  # the others have smaller tensor cores
    return replace(
        like, name="cuda", device=found.name, capability=found.capability,
        cores=found.multiprocessors, hertz=found.hertz, bytes_per_second=found.bytes_per_second,
        caches=(found.shared_bytes, found.block_shared_bytes, found.l2_bytes),
        resident_threads=found.resident_threads,
        multiply_adds=64 if found.capability == 80 else 128,
        tensor_multiply_adds=like.tensor_multiply_adds if for_servers else 512,
    )  # fmt: skip


def as_target(given: Target | str) -> Target:
    """`"cpu"` is this machine, and `"cpu-256"` and `"cpu-128"` the same with vectors no longer than
    that. `"cuda"` is its GPU. The other names mean the same on every machine."""
    if isinstance(given, Target):
        return given
    name = one_of("target", given, ["cpu", "cpu-256", "cpu-128", "cuda", *FROZEN])
    if name == "cuda":
        return gpu()
    if name in FROZEN:
        return FROZEN[name]
    return host() if name == "cpu" else host().narrowed(int(name.removeprefix("cpu-")))
