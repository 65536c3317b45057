"""A gather counts a negative index from the end, as NumPy does, and refuses one out of range."""

import subprocess
from functools import partial

import numpy as np
import pytest
import torch
from processors.toolchain import program

import metaschedule as ms
from support import on_gpu
from support.onnx_models import Model, assert_matches, by_runtime
from support.ptxas import assemble

GPU = "cuda:sm_80"
TABLE = np.arange(10, 15, dtype="float32")


def lookup(count=3, dtype="int64", constant=False):
    table = ms.placeholder(5, name="T", constant=constant)
    at = ms.placeholder(count, dtype, "at", constant)
    return ms.Workload([table, at], ms.compute(count, lambda i: table[at[i]], "Y"))


def ways(workload, samples=3):
    """The reference, the plain schedule, and sampled schedules on both back ends."""
    found, rng = [workload.reference, ms.build(workload)], np.random.default_rng(0)
    for target in ("cpu", GPU):
        space = ms.Space(workload, target)
        kernels = [ms.build(space.sample(rng), target) for _ in range(samples)]
        found += [each.emulate if target == GPU else each for each in kernels]
    return found


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_a_negative_index_counts_from_the_end(dtype):
    at = np.arange(-5, 5).astype(dtype)
    for run in ways(lookup(10, dtype)):
        assert run(TABLE, at).tolist() == TABLE[at].tolist()


def test_an_index_out_of_range_is_an_error_of_that_call():
    for run in ways(lookup(19)):
        for place, index in [(0, 7), (18, 5), (9, -6), (17, 2**32), (3, -(2**40))]:
            at = np.zeros(19, "int64")
            at[place] = index
            with pytest.raises(ms.InputError, match=f"from T .* is {index}, .* from -5 to 4"):
                run(TABLE, at)
        for index in (2**63 - 1, -(2**63)):
            with pytest.raises(ms.InputError, match="or beyond"):
                run(TABLE, np.full(19, index))
        assert run(TABLE, np.full(19, -1)).tolist() == [14] * 19


@pytest.mark.parametrize("by_lane", [False, True])
def test_every_thread_reports_the_dimension_that_it_left(by_lane):
    table, rows = ms.placeholder((37, 300), name="table"), ms.placeholder(301, "int32", "rows")
    shape, order = ((300, 301), -1) if by_lane else ((301, 300), 1)
    y = ms.compute(shape, lambda *i: table[rows[i[::order][0]], i[::order][1]])
    a, at = np.random.default_rng(0).random((37, 300), "f"), np.arange(301, dtype="i4") % 74 - 37
    for run in ways(ms.Workload([table, rows], y), samples=2):
        np.testing.assert_array_equal(run(a, at), a[at].T if by_lane else a[at])
        for place in (0, 300):
            with pytest.raises(ms.InputError, match=r"from table .* dimension 0 is 37,"):
                run(a, np.where(np.arange(301) == place, 37, at))


@pytest.mark.parametrize("inlined", [False, True])
def test_an_index_on_the_side_not_taken_is_no_error(inlined):
    """As for a loss that ignores the label -100. A table that is inlined is still checked."""
    table, at = ms.placeholder(5, name="T"), ms.placeholder(19, "int64", "at")
    source = ms.compute(5, lambda i: i + 10.0, "T") if inlined else table
    y = ms.compute(19, lambda i: ms.if_then_else(at[i] == -100, 0, source[at[i]]))
    labels = np.array([-100, 3, -1] * 6 + [-100])
    for run in ways(ms.Workload([table, at], y)):
        assert run(TABLE, labels).tolist() == [0, 13, 14] * 6 + [0]
        with pytest.raises(ms.InputError, match="is -99"):
            run(TABLE, labels + 1)


def test_an_index_that_a_scan_computes_is_checked():
    moves, state = ms.placeholder(5, "int32", "moves"), ms.placeholder((6, 1), "int32")
    start = ms.compute((1, 1), lambda t, i: i, "start")
    walked = ms.scan(start, ms.compute((6, 1), lambda t, i: moves[state[t - 1, i]], "U"), state)
    for run in ways(ms.Workload([moves], walked), samples=1):
        assert run(np.array([2, 9, -1, 9, 0], "i4")).ravel().tolist() == [0, 2, -1, 0, 2, -1]
        with pytest.raises(ms.InputError, match=r"from moves .* is 9"):
            run(np.array([2, 9, 1, 9, 0], "i4"))


def test_every_kind_of_argument_gets_the_error():
    kernel, bad = ms.build(lookup()), np.array([0, 7, 1])
    strided = np.zeros(6, "f")
    for call in (
        partial(kernel, torch.tensor(TABLE), torch.tensor(bad)),
        partial(kernel, TABLE, bad[::-1]),
        partial(kernel, TABLE, bad, out=strided[::2]),
        partial(kernel.bind(), TABLE, bad),
    ):
        with pytest.raises(ms.InputError, match="is 7"):
            call()


def test_a_constant_index_is_refused_when_it_is_bound():
    base, x = lookup(constant=True), ms.placeholder(3, name="X")
    y = ms.compute(3, lambda i: x[i] + base.outputs[0][i], "Z")
    kernel, ones = ms.build(ms.Workload([*base.inputs, x], y)), np.ones(3, "f")
    assert kernel.bind(TABLE, np.array([0, -1, 1]))(ones).tolist() == [11, 15, 12]
    with pytest.raises(ms.InputError, match="is 7"):
        kernel.bind(TABLE, np.array([0, 7, 1]))
    with pytest.raises(ms.InputError, match="is 7"):
        kernel(TABLE, np.array([0, 7, 1]), ones)


def test_a_workload_is_measured_whatever_its_made_up_indices_are():
    table, at = ms.placeholder(5, name="T"), ms.placeholder(64, name="at")
    y = ms.compute(64, lambda i: table[(at[i] * 0 + 1000).astype("int32")])
    assert ms.measure([ms.Schedule(ms.Workload([table, at], y))])[0].ok


def test_a_device_reports_the_index_and_can_go_on(fake_gpu):
    kernel = ms.build(on_gpu.threaded(lookup()), "cuda")
    with pytest.raises(ms.InputError, match="is 7"):
        kernel(TABLE, np.array([0, 7, 1]))
    assert kernel(TABLE, np.array([0, -1, 1])).tolist() == [10, 14, 11]


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
def test_a_model_refuses_what_onnx_runtime_refuses(op, tmp_path):
    m, shape = Model(), (2, 1) if op == "GatherND" else (2,)
    table, at = m.input(values=TABLE), m.input(values=np.reshape([-1, 2], shape), dtype="int64")
    path = m.save(getattr(m, op)(table, at), tmp_path)
    network = ms.Network(assert_matches(path, m.feeds), ms.build)
    for index in (5, -6):
        feeds = m.feeds | {at: np.reshape([0, index], shape)}
        with pytest.raises(Exception, match=r"(?i)indices element|out of range|invalid index"):
            by_runtime(path, feeds)
        with pytest.raises(ms.InputError, match=f"is {index},"):
            network(feeds)


def test_nvidias_assembler_takes_the_check():
    assert assemble(ms.build(on_gpu.threaded(lookup(70)), GPU)) == 0


C_PROGRAM = r"""
#include <stdio.h>
#include "lookup.h"

int main(void) {
    static int64_t block[lookup_PACKED_BYTES / 8];
    const float table[5] = {10, 11, 12, 13, 14};
    const int64_t good[3] = {0, -1, 2}, bad[3] = {0, 7, 2};
    float y[3];
    printf("%d ", lookup(table, bad, y) == METASCHEDULE_BAD_INDEX);
    lookup_pack(table, block);
    printf("%d ", lookup_run(block, bad, y) == METASCHEDULE_BAD_INDEX);
    printf("%d ", lookup_run(block, good, y) == METASCHEDULE_OK);
    printf("%g %g %g", y[0], y[1], y[2]);
    return 0;
}
"""


def test_a_c_program_gets_a_status(tmp_path):
    schedule = ms.Schedule(lookup().with_constants("T"))
    schedule["Y"].parallel("i")
    ms.build(schedule).export(tmp_path, "lookup")
    (tmp_path / "main.c").write_text(C_PROGRAM)
    command = [program("cc", "gcc"), "-Wall", "-Werror", "main.c", "lookup.o", "-lm", "-lpthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output(["./a.out"], cwd=tmp_path, text=True) == "1 1 1 10 14 12"
