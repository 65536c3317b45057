"""Exported kernels in C programs, their headers, and what an export refuses."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from processors.toolchain import program

import metaschedule as ms
from support import checker, weights
from support.fake_system import QUOTAS, write

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wtrigraphs"]
PROGRAM = Path(__file__).with_name("exported.c")
SMALL = "matmul(m=2, n=3, k=4)"


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def cc(*args, cwd):
    return run(program("cc", "gcc"), *args, cwd=cwd)


def dense():
    """It has a pack, scratch that threads share, and some for each."""
    s = ms.Schedule("dense(m=24, n=40, k=32, constant=(B, bias))")
    io, jo, ii, ji = s["C"].tile("i", "j", 3, 16)
    s["C"].reorder(io, jo, "k", ii, ji)
    s["C"].vectorize(ji)
    s["C"].parallel(io)
    s[s.cache_read("A", "global", "C")].compute_at("C", io)
    pack = s[s.cache_read("B", "global", "C")]
    pack.parallel(pack.transform_layout(lambda k, j: (j // 16, k, j % 16))[1])
    return s


def rows():
    x, k = ms.placeholder((24, 40), name="X"), ms.reduce_axis(40)
    largest = ms.compute(24, lambda i: ms.max(x[i, k], k), "largest")
    halves = ms.compute(x.shape, lambda i, j: x[i, j] / 2, "halves")
    narrow = ms.compute(x.shape, lambda i, j: x[i, j].astype("float16") * 3, "narrow")
    s = ms.Schedule(ms.Workload([x], [largest, halves, narrow]))
    s["halves"].parallel("i")
    return s


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    ms.build(dense()).export(folder, name="dense")
    ms.build(rows(), "cpu-128").export(folder, name="rows")
    return folder


@pytest.mark.parametrize(
    ("options", "environment"),
    [
        (["-fPIE", "-pie"], {}),
        (["-fno-pie", "-no-pie"], {"METASCHEDULE_THREADS": "3"}),
        (["-static"], {}),
    ],
)
def test_a_c_program_gets_the_references_values(exports, tmp_path, options, environment):
    workload, rng = dense().workload, np.random.default_rng(0)
    inputs = [rng.integers(-4, 5, tensor.shape).astype("f") for tensor in workload.inputs]
    for tensor, array in zip(workload.inputs, inputs, strict=True):
        array.tofile(tmp_path / tensor.name)
    names = ("calloc", "open", "pthread_create", "sched_getaffinity")
    wrapped = [f"-Wl,--wrap={name}" for name in names]
    cc(
        "-std=c99", *STRICT, *options, *wrapped, f"-I{exports}", PROGRAM,
        exports / "dense.o", exports / "rows.o", "-lm", "-lpthread", cwd=tmp_path,
    )  # fmt: skip
    run("./a.out", cwd=tmp_path, **environment)
    first = workload.reference(*inputs)
    expected = first, *rows().workload.reference(first)
    for name, want in zip(("dense", "largest", "halves", "narrow"), expected, strict=True):
        assert np.array_equal(np.fromfile(tmp_path / name, want.dtype), want.ravel()), name
    for n, (tree, cores) in enumerate(QUOTAS.values() if not environment else ()):
        if cores > 1:  # the program expects a helper thread
            (tmp_path / str(n)).mkdir()
            write(tmp_path / str(n), tree)
            for tensor in workload.inputs:
                (tmp_path / str(n) / tensor.name).symlink_to(tmp_path / tensor.name)
            run("../a.out", cwd=tmp_path / str(n), QUOTA=str(min(cores, 5)))


def test_searched_kernels_are_right_in_one_shared_library(tmp_path):
    workloads = {
        "kernel": weights.conv(14, 16, 35),
        "launch": weights.adapted(),
        "llvm": "softmax(m=13, n=101, dtype=float64)",
        "task0": "matmul(m=70, n=90, k=66, transpose_b=true, dtype=float16, constant=B)",
    }
    for name, workload in workloads.items():
        ms.build(ms.Space(workload).sample(np.random.default_rng(0))).export(tmp_path, name)
    objects = [f"{name}.o" for name in workloads]
    cc(
        "-shared",
        "-Wl,-z,defs",
        "-nodefaultlibs",
        *objects,
        "-lm",
        "-lpthread",
        "-lc",
        cwd=tmp_path,
    )
    library = ctypes.CDLL(tmp_path / "a.out")

    def call(name, *arrays):
        assert library[name](*[ctypes.c_void_p(each.ctypes.data) for each in arrays]) == 0

    for name, workload in workloads.items():
        check = checker(ms.workload(workload))
        check.poison_outputs()
        call(name, *check.inputs, *check.outputs)
        assert check.mismatch(check.outputs) is None
        if check.constants:
            size = (tmp_path / f"{name}.h").read_text().partition("_PACKED_BYTES ")[2].split()[0]
            blocks = [np.full(int(size), fill, np.uint8) for fill in (0xFF, 0x5A)]
            for block in blocks:
                call(f"{name}_pack", *check.constants, block)
            check.poison_outputs()
            call(f"{name}_run", blocks[0], *check.variables, *check.outputs)
            assert check.mismatch(check.outputs) is None and np.array_equal(*blocks)


UNLOADING = """
#include <dlfcn.h>
#include <unistd.h>
static float x[960], largest[24], halves[960], narrow[480];
int main(void) {
    void *library = dlopen("./rows.so", RTLD_NOW);
    int status = ((int (*)(void *, void *, void *, void *))dlsym(library, "rows"))(
        x, largest, halves, narrow);
    dlclose(library);
    usleep(20000);
    return status || !dlopen("./rows.so", RTLD_NOW | RTLD_NOLOAD);
}
"""


def test_a_library_stays_loaded_under_its_threads(exports, tmp_path):
    (tmp_path / "main.c").write_text(UNLOADING)
    cc("-shared", exports / "rows.o", "-o", "rows.so", "-lm", "-lpthread", cwd=tmp_path)
    cc("main.c", "-ldl", cwd=tmp_path)
    run("./a.out", cwd=tmp_path)


def test_any_names_stay_text_in_c_and_in_cpp(tmp_path):
    names = [
        "*/ #error x /*",
        "a\nb\\",
        "??/",
        "é\u202e\x00",
        "int",
        "a.b",
        "a_b",
        "{{ 1 }}",
        "/" * 999,
    ]
    inputs = [ms.placeholder(2, name=name, constant=n == 1) for n, name in enumerate(names)]
    total = ms.compute(2, lambda i: sum(each[i] for each in inputs), "packed")
    _, header = ms.build(ms.Workload(inputs, total, "*/\r\n#error ??/")).export(tmp_path, "Add")
    assert header.read_bytes().isascii() and "in_a_b_1," in header.read_text()
    arguments = ", ".join(["x"] * len(names))
    (tmp_path / "main.c").write_text(
        '#include "Add.h"\n#include "Add.h"\n'
        f"int main(void) {{ float x[2] = {{1, 2}}, y[2];\n"
        f"return Add({arguments}, y) || y[1] != 18; }}\n"
    )
    for compiler in (["cc", "-std=c99"], [program("c++", "g++"), "-std=c++11", "-xc++"]):
        run(*compiler, *STRICT, "main.c", "-xnone", "Add.o", "-lm", "-lpthread", cwd=tmp_path)
        run("./a.out", cwd=tmp_path)


def test_unfit_names_are_refused_before_anything_is_written(tmp_path):
    kernel = ms.build(SMALL)
    for names, cause in [
        (["", "2d", "a b", "a-b", "../a", "é", "a\n", None], "no C identifier"),
        (["int", "class", "restrict"], "keyword"),
        (
            ["_a", "a__b", "main", "int8_t", "INT8_MAX", "pthread_atfork", "MetaSchedule_x"],
            "reserved",
        ),
        (["exp", "free", "memset", "fmodf", "printf"], "the C library has that symbol"),
        (["a" * 300], "limit is 200"),
    ]:
        for name in names:
            with pytest.raises(ms.InputError, match=cause):
                kernel.export(tmp_path / "out", name=name)
    with pytest.raises(ms.InputError, match="only a CPU kernel is exported"):
        space = ms.Space(SMALL, "cuda:sm_80")
        ms.build(space.sample(np.random.default_rng(0)), space.target).export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_only_an_earlier_export_is_replaced(exports, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    kernel, folder = ms.build(SMALL), tmp_path / "new" / "out"
    ms.build(rows()).export("~/new/out/", name="gemm")
    assert kernel.export(folder, "gemm") == (folder / "gemm.o", folder / "gemm.h")
    assert SMALL in (folder / "gemm.h").read_text() and len(contents(folder)) == 2
    (folder / "a.h").write_text("/* mine */")
    (folder / "b.o").write_bytes((exports / "rows.o").read_bytes())
    (folder / "c.h").mkdir()
    (folder / "d.o").symlink_to(tmp_path / "nowhere")
    before = contents(folder)
    for name in "abcd":
        with pytest.raises(ms.InputError, match=f"{name}.[ho] exists, and is no earlier export"):
            kernel.export(folder, name)
    with pytest.raises(ms.InputError, match=r"a\.h: it is not a folder"):
        kernel.export(folder / "a.h")
    assert contents(folder) == before


@pytest.mark.parametrize("successes", range(4))
def test_a_failure_leaves_the_earlier_export(tmp_path, monkeypatch, successes):
    ms.build(SMALL).export(tmp_path)
    before, replace, count = contents(tmp_path), os.replace, iter(range(99))

    def failing(*paths):
        if next(count) == successes:
            raise OSError(28, "No space left on device")
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(ms.InputError, match=r"cannot export to .*: No space left"):
        ms.build("matmul(m=1, n=1, k=1)").export(tmp_path)
    assert contents(tmp_path) == before
