"""Compiles all that is marked into one object file. It runs in a process of its own.

Numba would optimise each function again with every caller. Here it only writes each one's LLVM IR,
which is then optimised once, as a whole.
"""

from __future__ import annotations

import gc
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import (
    codegen,
    compiler,
    inline_closurecall,
    ir_utils,
    typed_passes,
    types,
    untyped_passes,
)
from numba.core.compiler_machinery import PassManager
from numba.core.ir import SetItem

from metaschedule.common.native import extension, library, marks
from metaschedule.common.native.extension import I64
from metaschedule.common.resources import usable_cores

MOST_PROCESSES = 4
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.InlineClosureLikes,  # comprehensions
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
)
# A thread's `memory.Thread` is the same throughout a call, so LLVM may look it up as it likes.
_THREADS = """
@key = internal global i64 0
declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_setspecific(i64, i64)
declare i64 @pthread_getspecific(i64) memory(none) nounwind willreturn

define void @start() {
  call i32 @pthread_key_create(ptr @key, ptr null)
  ret void
}
define i64 @enter(i64 %thread) {
  %key = load i64, ptr @key
  call i32 @pthread_setspecific(i64 %key, i64 %thread)
  ret i64 0
}
define i64 @this_thread() {
  %key = load i64, ptr @key, !invariant.load !{}
  %thread = call i64 @pthread_getspecific(i64 %key)
  ret i64 %thread
}
"""


def _remove_dead_code(function: Any) -> None:
    """Numba does this after it has inlined a comprehension. Left to itself it would also remove
    `owner.items[n] = value`, as a store into a temporary list that nothing reads."""
    stores = [each for block in function.blocks.values() for each in block.find_insts(SetItem)]
    ir_utils.dead_code_elimination(function, None, {}, {each.target.name for each in stores})


inline_closurecall.dead_code_elimination = _remove_dead_code


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        passes = PassManager("to LLVM IR")
        for each in _PASSES:
            passes.add_pass(each)
        passes.finalize()
        return [passes]


class _Modules(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Collects IR, where Numba's own library would optimise it."""

    def add_ir_module(self, module: Any) -> None:
        self.text = str(module)


def _bitcode(number: int) -> bytes:
    function, (typing_context, context) = marks.FUNCTIONS[number], extension.install()
    flags, signature = compiler.Flags(), extension.signature_of(function)
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    found = _Modules(context.codegen(), function.__name__)
    pipeline = _Pipeline(
        typing_context, context, found, signature.args, signature.return_type, flags, {}
    )
    name = pipeline.compile_extra(function).fndesc.mangled_name
    symbol = f'@"{extension.symbol_of(function)}"('
    text = re.sub(f"declare [^@]*{re.escape(symbol)}.*", "", found.text)  # if it calls itself
    module = llvm.parse_assembly(text.replace(f'@"{name}"(', symbol))
    for other in dict.fromkeys(found._linking_libraries):
        module.link_in(other._get_module_for_linking(), preserve=True)
    return bytes(module.as_bitcode())


def _all_bitcode() -> list[bytes]:
    with multiprocessing.get_context("fork").Pool(min(usable_cores(), MOST_PROCESSES)) as pool:
        workers = multiprocessing.active_children()
        result = pool.map_async(_bitcode, range(len(marks.FUNCTIONS)), chunksize=8)
        while not result.ready():  # the pool would wait for ever for a worker that has died
            result.wait(1)
            if not all(each.is_alive() for each in workers):
                raise SystemExit("a compiling process was killed, perhaps for lack of memory")
        return result.get()


def _entry(function: Callable[..., Any], context: Any) -> Any:
    """A C function of the thread and one word for each argument, which returns a word."""
    signature, module = extension.signature_of(function), context.create_module("entry")
    kind = ir.FunctionType(I64, [I64] * (1 + len(signature.args)))
    outer = ir.Function(module, kind, library.symbol_of(function))
    builder = ir.IRBuilder(outer.append_basic_block())
    thread, *words = outer.args
    extension.call_c(builder, "enter", thread)
    given = zip(signature.args, words, strict=True)
    arguments = [extension.from_word(context, builder, kind, word) for kind, word in given]
    status, result = extension.attempt(context, builder, function, arguments)
    module.get_global(extension.symbol_of(function)).attributes.add("noinline")
    word = I64(0) if signature.return_type == types.none else extension.to_word(builder, result)
    builder.ret(builder.select(status.is_error, I64(library.FAILED), word))
    return llvm.parse_assembly(str(module))


def _object_code() -> bytes:
    _, context = extension.install()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(opt=2, reloc="pic", codemodel="small")
    whole = context.codegen()._create_empty_module("library")
    whole = llvm.parse_assembly(str(whole) + _THREADS)
    for code in _all_bitcode():
        whole.link_in(llvm.parse_bitcode(code))
    for function in library.ENTRIES:
        whole.link_in(_entry(function, context))
        whole.get_function(extension.symbol_of(function)).add_function_attribute("noinline")
    public = {"start", *map(library.symbol_of, library.ENTRIES)}
    for value in (*whole.functions, *whole.global_variables):
        if not value.is_declaration and value.name not in public:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = False  # the loops are short
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(whole, passes)
    return bytes(machine.emit_object(whole))


def write(path: str, expected_version: str = "") -> None:
    """Refuses to compile other code than the caller has imported, which would crash the caller."""
    if expected_version and expected_version != library.version():
        raise SystemExit("metaschedule has changed since it was imported; restart Python")
    gc.disable()  # the process is short-lived, and collecting would take a third of its time
    Path(path).write_bytes(_object_code())
