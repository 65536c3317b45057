"""Targets: plain descriptions of the processors that code is generated for.

Nothing here looks at the machine. `cpu.host` and `cuda.driver` describe the one that is running.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.definition import definitions_of, main_stage
from metaschedule.codegen.language.dtypes import BYTES, accumulator_type
from metaschedule.codegen.language.words import KINDS, byte_product
from metaschedule.codegen.language.workload import Workload

KIB = 1024
MIB = 1024 * KIB
LEAST_CPU_SECONDS, LEAST_GPU_SECONDS = 5e-8, 1e-6  # no kernel is taken to be quicker
LEVELS = ("L1", "L2", "L3", "memory")  # of a CPU
LAUNCH_CYCLES = 1800  # of a parallel loop, nominally


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """An immutable description of a CPU or a GPU, which `target(name)` returns.

    A CPU's also has `cores`, `caches`, the instruction sets in `features`, and, if it is this
    machine, the measured `rates` that the cost model uses. A GPU's has
    `multiprocessors`, `shared_bytes`, `l2_bytes` and its compute `capability`. Use
    `dataclasses.replace` to change a field, as in `replace(target("cpu"), cores=1)`.

    Attributes:
        backend: `"cpu"` or `"cuda"`.
        name: The name that `target` takes.
        arch: `"x86_64"`, `"aarch64"` or `"nvptx64"`.
        vector_bytes: The width of a vector.
        registers: The vector registers of a CPU's core, or the most that a GPU's thread may have.
        hertz: The nominal clock rate.
        vector_pipes: The vector instructions that can start in one cycle.
    """

    backend: ClassVar[str]
    name: str
    arch: str
    vector_bytes: int
    registers: int
    hertz: float = 3e9
    vector_pipes: int = 2

    def lanes(self, dtype: str) -> int:
        """How many values of a type one vector holds. float16 is computed as float32."""
        return self.vector_bytes // BYTES[accumulator_type(dtype)]

    @property
    def dot_kinds(self) -> tuple[str, ...]:
        """The kinds of `Schedule.to_dot` for which it has an instruction, the fastest first."""
        return ()

    @property
    @abstractmethod
    def parallel_units(self) -> int:
        """The cores of a CPU, or the multiprocessors of a GPU."""

    @property
    @abstractmethod
    def on_chip_bytes(self) -> tuple[int, int, int]:
        """The sizes of two memories that each parallel unit has, and of the cache that all share.

        Those are a CPU's three caches. On a GPU they are the shared memory of a multiprocessor,
        that of a block, and L2.
        """

    @property
    @abstractmethod
    def key(self) -> str:
        """The kind of machine, in words. Only times measured under one key may be compared."""

    @property
    def expected_rates(self) -> Rates:
        """Its measured rates, or else the nominal ones."""
        l2, l3, memory = map(self.bytes_per_cycle, (1, 2, 3))
        return Rates(self.hertz, self.vector_pipes, l2, l3, memory, LAUNCH_CYCLES)

    @abstractmethod
    def bytes_per_cycle(self, level: int) -> float:
        """What one parallel unit can read from level 0 (the nearest) to 3 (main memory)."""

    @abstractmethod
    def roofline_bounds(self, workload: Workload) -> dict[str, float]:
        """The least seconds that a workload's arithmetic, its traffic and one call each need.

        The traffic's key is the memory that the arguments fit, such as `"L2"`.
        """

    @lru_cache(maxsize=1024)  # noqa: B019
    def roofline_seconds(self, workload: Workload) -> float:
        """The least time that a workload needs at the nominal rates: the largest of its bounds."""
        return max(self.roofline_bounds(workload).values())

    def to_data(self) -> dict[str, Any]:
        """The fields under the names that stored files give them."""
        return dict(vars(self))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """The target that `to_data` described."""
        return cls(**data)

    def __str__(self) -> str:
        return self.name


class Rates(NamedTuple):
    """How fast a CPU really is, which only the cost model's estimate uses."""

    hertz: float
    multiply_adds: float  # of whole vectors, in a cycle
    l2_bytes: float  # that one core reads in a cycle, as are the next two
    l3_bytes: float
    memory_bytes: float
    launch_cycles: float  # to hand a loop to the other threads, and to wait for them


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    """An x86-64 or AArch64 processor."""

    backend = "cpu"
    cpu: str  # LLVM's name for the processor
    features: tuple[str, ...]  # LLVM's names for the instruction sets in use
    cores: int
    caches: tuple[int, int, int]  # bytes: L1 and L2 of one core, and the shared last level
    rates: Rates | None = None  # None if they have not been measured

    @property
    def expected_rates(self) -> Rates:
        return self.rates or super().expected_rates

    @property
    def dot_kinds(self) -> tuple[str, ...]:
        if self.arch == "aarch64":
            kinds = ("s8s8", "u8u8") * ("dotprod" in self.features)
            return kinds + ("u8s8",) * ("i8mm" in self.features)
        has_vnni = {"avx512vnni", "avx512vl"}.issubset(self.features) or (
            "avxvnni" in self.features and self.vector_bytes <= 32
        )
        return ("u8s8",) * has_vnni + ("s16s16",)

    @property
    def parallel_units(self) -> int:
        return self.cores

    @property
    def on_chip_bytes(self) -> tuple[int, int, int]:
        return self.caches

    @property
    def key(self) -> str:
        caches = "/".join(f"{size // KIB}K" for size in self.caches)
        return f"{self.arch} {self.cpu} {8 * self.vector_bytes}-bit {self.cores} cores {caches}"

    def bytes_per_cycle(self, level: int) -> float:
        """The levels are L1, L2, the last-level cache and memory."""
        return (2.0 * self.vector_bytes, 32.0, 16.0, 5.0)[level]

    def roofline_bounds(self, workload: Workload) -> dict[str, float]:
        stages = definitions_of(workload)
        main = stages[main_stage(stages, lambda each: len(each.reduce_axes))]
        lanes = self.lanes(main.dtype)
        if self.dot_kinds and byte_product(main):
            lanes = max(lanes, self.lanes("int32") * KINDS[self.dot_kinds[0]].parts)
        sizes = (self.caches[0] * self.cores, self.caches[1] * self.cores, self.caches[2])
        level = sum(workload.touched_bytes > size for size in sizes)
        cycles = self.cores * self.hertz
        return {
            "arithmetic": workload.flops / (2 * lanes * self.vector_pipes) / cycles,
            LEVELS[level]: workload.touched_bytes / self.bytes_per_cycle(level) / cycles,
            "call": LEAST_CPU_SECONDS,
        }

    def narrowed(self, bits: int) -> CpuTarget:
        """The same cores and caches with shorter vectors. At 256 bits that is AVX2."""
        if bits >= 8 * self.vector_bytes:
            return self
        like = AVX2 if bits == 256 else self
        return replace(
            self, name=f"{self.name}-{bits}", cpu=like.cpu, features=like.features,
            vector_bytes=bits // 8, registers=like.registers,
        )  # fmt: skip

    def to_data(self) -> dict[str, Any]:
        data = {key: value for key, value in vars(self).items() if key != "rates"}
        return data | ({"rates": self.rates._asdict()} if self.rates else {})

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        rates: dict[str, Any] = {"rates": Rates(**data["rates"])} if "rates" in data else {}
        return cls(**data | rates)

    def __hash__(self) -> int:  # caches ask for it often, and `features` is long
        return hash((self.name, self.vector_bytes, self.cores))


@dataclass(frozen=True, kw_only=True)
class CudaTarget(Target):
    """An NVIDIA GPU."""

    backend = "cuda"
    ptx_arch: str  # such as "sm_80"
    multiprocessors: int
    multiprocessor_shared_bytes: int
    shared_bytes: int  # the most shared memory that a block may have
    l2_bytes: int
    device: str = ""
    capability: int = 80  # the compute capability, times ten
    multiply_adds: int = 64  # of float32, in a cycle of one multiprocessor
    tensor_multiply_adds: int = 1024  # of float16 into float32, likewise
    bytes_per_second: float = 1.5e12  # of the device's memory
    resident_threads: int = 2048  # on one multiprocessor

    @property
    def parallel_units(self) -> int:
        return self.multiprocessors

    @property
    def on_chip_bytes(self) -> tuple[int, int, int]:
        return self.multiprocessor_shared_bytes, self.shared_bytes, self.l2_bytes

    @property
    def key(self) -> str:
        return f"cuda {self.device} {self.ptx_arch} {self.multiprocessors} multiprocessors"

    def bytes_per_cycle(self, level: int) -> float:
        """The levels are shared memory, L1, L2 and the device's memory."""
        from_memory = self.bytes_per_second / (self.multiprocessors * self.hertz)
        return (128.0, 64.0, max(24.0, 1.5 * from_memory), from_memory)[level]

    def roofline_bounds(self, workload: Workload) -> dict[str, float]:
        stages, nbytes = definitions_of(workload), workload.touched_bytes
        halves = all(tensor.dtype == "float16" for tensor in workload.inputs)
        on_tensor_cores = halves and gemm_view(stages[main_stage(stages)])
        rate = self.tensor_multiply_adds if on_tensor_cores else self.multiply_adds
        memory, level = ("memory", 3) if nbytes > self.l2_bytes else ("L2", 2)
        cycles = {
            "tensor cores" if on_tensor_cores else "arithmetic": workload.flops / (2 * rate),
            memory: nbytes / self.bytes_per_cycle(level),
        }
        bounds = {name: count / self.multiprocessors / self.hertz for name, count in cycles.items()}
        return bounds | {"call": LEAST_GPU_SECONDS}

    def to_data(self) -> dict[str, Any]:
        """Stored files describe a GPU under the keys of a CPU, as far as those go."""
        data = dict(vars(self), features=())
        data["cpu"], data["cores"] = data.pop("ptx_arch"), data.pop("multiprocessors")
        data["caches"] = tuple(map(data.pop, _STORED_AS_CACHES))
        return data

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        own = {key: value for key, value in data.items() if key != "features"}
        own["ptx_arch"], own["multiprocessors"] = own.pop("cpu"), own.pop("cores")
        own.update(zip(_STORED_AS_CACHES, own.pop("caches"), strict=True))
        return cls(**own)


_STORED_AS_CACHES = ("multiprocessor_shared_bytes", "shared_bytes", "l2_bytes")
AVX2 = CpuTarget(
    name="x86-avx2", arch="x86_64", cpu="x86-64-v3", vector_bytes=32, registers=16, cores=8,
    features=("avx", "avx2", "bmi", "bmi2", "f16c", "fma"), caches=(32 * KIB, 512 * KIB, 32 * MIB),
)  # fmt: skip
AVX512 = replace(
    AVX2, name="x86-avx512", cpu="x86-64-v4", vector_bytes=64, registers=32,
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    caches=(32 * KIB, MIB, 32 * MIB),
)  # fmt: skip
NEON = CpuTarget(
    name="arm-neon", arch="aarch64", cpu="generic", vector_bytes=16, registers=32, cores=8,
    features=("neon",), caches=(64 * KIB, MIB, 32 * MIB),
)  # fmt: skip
A100 = CudaTarget(
    name="cuda:sm_80", arch="nvptx64", ptx_arch="sm_80", device="A100", vector_bytes=16,
    registers=255, hertz=1.41e9, multiprocessors=108, multiprocessor_shared_bytes=164 * KIB,
    shared_bytes=163 * KIB, l2_bytes=40 * MIB, bytes_per_second=1.555e12,
)  # fmt: skip
H100 = replace(
    A100, name="cuda:sm_90", ptx_arch="sm_90", device="H100", capability=90, hertz=1.83e9,
    multiprocessors=132, multiprocessor_shared_bytes=228 * KIB, shared_bytes=227 * KIB,
    l2_bytes=50 * MIB, bytes_per_second=3.35e12, multiply_adds=128, tensor_multiply_adds=2048,
)  # fmt: skip
FROZEN: dict[str, Target] = {each.name: each for each in (AVX2, AVX512, NEON, A100, H100)}
