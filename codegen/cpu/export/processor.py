"""Writes `@processor_fits`, which tests that the processor has a target's instruction sets.

It tests only the sets that LLVM may use in a kernel, and so ignores cryptography, for example.
"""

from __future__ import annotations

from metaschedule.codegen.target import CpuTarget

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID = {  # the leaf, its part and the register, with the bit of each set
    (1, 0, _ECX): {
        "sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23,
        "avx": 28, "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21,
        "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, _ECX): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "egpr": 21},
    (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}  # fmt: skip
_SAVED = {"avx": 0x06, "avx512f": 0xE6}  # the registers that the system must keep, as XCR0's bits
_HWCAP = {  # the argument of `getauxval`, with the bit of each set
    (16,): {
        "neon": 1, "fullfp16": 10, "rdm": 12, "sha3": 17, "dotprod": 20, "sve": 22, "fp16fml": 23,
    },
    (26,): {"sve2": 1, "i8mm": 13, "bf16": 14},
}  # fmt: skip

# LLVM has no intrinsic for `cpuid`, and llvmlite assembles only for the machine that it is on.
_CPUID_CODE = bytes.fromhex(
    "4989d0"  # mov r8, rdx
    "4989d9"  # mov r9, rbx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "4c89cb"  # mov rbx, r9
)
_PROLOGUE = f"[{len(_CPUID_CODE)} x i8] [{', '.join(f'i8 {byte}' for byte in _CPUID_CODE)}]"
_X86 = f"""
define internal void @cpuid(i32 %leaf, i32 %part, ptr %registers) noinline prologue {_PROLOGUE} {{
  ret void
}}

define internal i1 @has(i32 %leaf, i32 %part, i32 %register, i32 %mask) {{
  %registers = alloca [4 x i32]
  %first = and i32 %leaf, u0x80000000
  call void @cpuid(i32 %first, i32 0, ptr %registers)
  %last = load i32, ptr %registers
  %known = icmp ule i32 %leaf, %last
  call void @cpuid(i32 %leaf, i32 %part, ptr %registers)
  %bits.at = getelementptr i32, ptr %registers, i32 %register
  %bits = load i32, ptr %bits.at
  %set = and i32 %bits, %mask
  %all = icmp eq i32 %set, %mask
  %has = and i1 %known, %all
  ret i1 %has
}}

define internal i1 @saves(i64 %mask) {{
  %may_ask = call i1 @has(i32 1, i32 0, i32 {_ECX}, i32 {1 << 27})
  br i1 %may_ask, label %ask, label %no
ask:
  %bits = call i64 @llvm.x86.xgetbv(i32 0)
  %set = and i64 %bits, %mask
  %all = icmp eq i64 %set, %mask
  ret i1 %all
no:
  ret i1 false
}}
"""
_ARM = """
declare i64 @getauxval(i64)

define internal i1 @has(i32 %question, i32 %mask) {
  %wide = zext i32 %question to i64
  %answer = call i64 @getauxval(i64 %wide)
  %bits = trunc i64 %answer to i32
  %set = and i32 %bits, %mask
  %all = icmp eq i32 %set, %mask
  ret i1 %all
}
"""
_TABLES: dict[str, list[tuple[tuple[int, ...], dict[str, int]]]] = {
    "x86_64": [*_CPUID.items()],
    "aarch64": [*_HWCAP.items()],
}


def checked_sets(target: CpuTarget) -> list[str]:
    return [name for _, bits in _TABLES[target.arch] for name in bits if name in target.features]


def source(target: CpuTarget) -> str:
    tests = []
    for place, bits in _TABLES[target.arch]:
        if mask := sum(1 << bit for name, bit in bits.items() if name in target.features):
            tests.append(f"@has({', '.join(f'i32 {number}' for number in (*place, mask))})")
    tests += [f"@saves(i64 {mask})" for name, mask in _SAVED.items() if name in target.features]
    lines = ["define internal i1 @processor_fits() {", "%fits0 = and i1 true, true"]
    for n, test in enumerate(tests):
        lines += [f"%has{n} = call i1 {test}", f"%fits{n + 1} = and i1 %fits{n}, %has{n}"]
    helpers = _X86 if target.arch == "x86_64" else _ARM
    return "\n".join([helpers, *lines, f"ret i1 %fits{len(tests)}", "}"])
