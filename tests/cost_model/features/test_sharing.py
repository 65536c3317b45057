from collections import namedtuple

import pytest

import metaschedule as ms

LINES = 64 * 128 * 4 / 64  # of B
Lines = namedtuple("Lines", "kept moved cut resident")


def exchanged(producer, consumer, fused=False):
    """On eight cores, where each stage is parallel over the loop that is named for it."""
    a = ms.placeholder((64, 128), name="A")
    b = ms.compute((64, 128), lambda i, j: a[i, j] * 2, "B")
    s = ms.Schedule(ms.Workload(a, ms.compute((64, 128), lambda i, j: b[i, j] + 1, "C")))
    for name, loop in (("B", producer), ("C", consumer)):
        if loop:
            s[name].reorder(loop, *{"i", "j"} - {loop})
            s[name].parallel(s[name].fuse(*s[name].loops) if fused else loop)
    (row,), names = ms.feature_matrix([s], "x86-avx2")
    named = dict(zip(names, row, strict=True))
    counts = ("lines_kept", "lines_moved", "rows_cut", "lines_per_core")
    return Lines(*[round(named[f"per_cycle.{each}"] * named["cycles"]) for each in counts])


@pytest.mark.parametrize(
    ("producer", "consumer", "kept", "moved"),
    [
        (None, None, 0, 0),
        ("i", "i", LINES, 0),
        ("j", "j", LINES, 0),
        ("i", "j", 0, LINES / 2),
        (None, "i", 0, LINES / 2),
        ("i", None, 0, LINES / 2),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_lines_move_unless_both_stages_are_cut_alike(producer, consumer, kept, moved, fused):
    assert exchanged(producer, consumer, fused)[:2] == (kept, moved)


def test_a_core_holds_its_share_and_a_cut_across_rows_ends_each_of_them():
    serial, rows, columns = (exchanged(loop, loop) for loop in (None, "i", "j"))
    assert (serial.resident, rows.resident, columns.resident) == (3 * LINES, *[3 * LINES / 8] * 2)
    assert (serial.cut, rows.cut, columns.cut) == (0, 2, 2 * 64)
