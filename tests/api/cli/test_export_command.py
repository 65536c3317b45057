import re
from dataclasses import replace

import pytest

import metaschedule as ms
from metaschedule.cli.export import export
from metaschedule.deploying.export import c_name
from support import command
from support.stored import add, doubling

NAMES = ["exp", "main", "/layer.0/Conv", "/LAYER_0/conv", "3x3", "卷积", "*/ \x1b[2J\n", "x" * 1000]
MATMUL = "matmul(m=8, n=8, k=8)"


@pytest.fixture
def store(tmp_path):
    return ms.Database(tmp_path / "a.db")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_each_workload_gets_a_name_of_its_own_that_lasts(store, tmp_path, capsys):
    workloads = [doubling(name, size) for size, name in enumerate([*NAMES, "exp"], 8)]
    for workload in workloads[:-1]:
        add(store, workload, [1e-6])
    export(store.path, tmp_path / "out")
    earlier = capsys.readouterr().out.splitlines()
    add(store, workloads[-1], [1e-6])
    export(store.path, tmp_path / "out")
    lines = capsys.readouterr().out.splitlines()
    assert lines[:-1] == earlier and lines[6].endswith(r"1.00 µs  */ \x1b[2J\n")
    names = [re.search(r"/out/([a-z][a-z0-9_]{8,62})\.\{o,h\} ", line)[1] for line in lines]
    assert set(files(tmp_path / "out")) == {f"{name}.{end}" for name in names for end in "oh"}
    assert len(set(names)) == len(workloads)


def test_the_command_exports_the_best_and_lists_what_it_cannot(store, tmp_path):
    _, best, _ = add(store, MATMUL, [2.0, 1.0, "crash"])
    add(store, doubling("broken"), ["timeout"])
    store.save_tasks("net", [(MATMUL, 1), (doubling("waiting", 9), 1)])
    store.save_tasks("another", [(doubling("unrelated", 10), 1)])
    done = command("export", "a.db", "--output", "out", cwd=tmp_path)
    assert (done.returncode, done.stderr.splitlines()) == (1, [
        "error: 2 of 3 workloads could not be exported:",
        "  broken has no working kernel: 1 timeout",
        "  waiting has no working kernel: it has had no trial",
    ])  # fmt: skip
    name = f"matmul_m_8_n_8_k_8_{best.workload.key[:8]}"
    assert done.stdout == f"out/{name}.{{o,h}}  1.00 s  {MATMUL}\n"
    ms.build(best).export(tmp_path / "wanted", name=name)
    assert files(tmp_path / "out") == files(tmp_path / "wanted")


def test_one_workload_is_picked_by_its_string_or_a_name(store, tmp_path):
    twins = doubling("twin", 8), doubling("twin", 9)
    for workload in (MATMUL, doubling("/fc/Gemm"), *twins):
        add(store, workload, [1.0])
    for n, text in enumerate([" MatMul(8, 8, 8)", "/fc/Gemm ", c_name(twins[1]).upper()]):
        export(store.path, tmp_path / str(n), text, "gemm")
        assert set(files(tmp_path / str(n))) == {"gemm.o", "gemm.h"}
    assert "/fc/Gemm" in (tmp_path / "1/gemm.h").read_text()
    for message, options in {
        f"give one of: {c_name(twins[0])}; {c_name(twins[1])}": {"workload": "twin"},
        "no workload named 'fc'": {"workload": "fc"},
        "no records of 'GMM:0'": {"workload": "GMM:0"},
        "--name needs --workload": {"name": "gemm"},
        "C identifier": {"workload": MATMUL, "name": "a-b"},
        "no target 'm4'": {"target": "m4"},
    }.items():
        with pytest.raises(ms.InputError, match=message):
            export(store.path, tmp_path / "none", **options)
    assert not (tmp_path / "none").exists()


def test_another_machines_kernels_are_built_for_it(store, tmp_path):
    for name, machine in (("arm-neon", 183), ("x86-avx512", 62)):  # ELF's numbers
        node = replace(ms.target(name), name="cpu", cores=machine)
        add(ms.Database(store.path, node), MATMUL, [1.0], node)
        export(store.path, tmp_path / name, name="gemm", target=f"{machine} cores")
        assert files(tmp_path / name)["gemm.o"][18] == machine
