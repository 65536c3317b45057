"""What keeps tensor cores busy: swizzled tiles, and a loop whose waits overlap its products."""

import re

import numpy as np
import pytest

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.cuda import memory
from metaschedule.codegen.cuda.lower import lower
from support import assert_emulates
from support.on_gpu import on_tensor_cores


def halves(k, more=""):
    return f"matmul(m=64, n=64, k={k}, dtype=float16{more})"


@pytest.mark.parametrize("pitch", [8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512])
def test_any_eight_rows_of_a_swizzled_tile_are_in_different_banks(pitch):
    offsets = np.arange(32 * pitch).reshape(32, pitch)
    shift, mask, period = memory.for_pitch(pitch) or (0, 0, 1)
    moved = offsets ^ (offsets >> shift & mask)
    np.testing.assert_array_equal(np.sort(moved), offsets)  # each row keeps its own elements
    np.testing.assert_array_equal(
        moved - offsets, (offsets % period >> shift & mask ^ offsets) - offsets
    )
    banks = moved[:, ::8].reshape(4, 8, -1) // 8 % 8
    assert (np.sort(banks, axis=1) == np.arange(8)[:, None]).all()


@pytest.mark.parametrize(
    ("more", "padded", "pitches"),
    [("", True, []), ("", False, [32, 64]), (", transpose_a=true", False, [64, 64])],
)
def test_only_tiles_whose_rows_would_conflict_are_swizzled(more, padded, pitches):
    schedule = on_tensor_cores(halves(96, more), "C", padded=padded)
    (entry,) = lower(schedule.nests, as_target("cuda:sm_80")).entries
    assert list(memory.swizzles(entry).values()) == list(map(memory.for_pitch, pitches))
    assert_emulates(schedule)


@pytest.mark.parametrize(("buffers", "steps"), [(2, 5), (3, 1), (4, 2), (4, 4), (4, 5)])
def test_a_pipeline_is_right_however_few_its_steps(buffers, steps):
    assert_emulates(on_tensor_cores(halves(32 * steps), "C", buffers, padded=False))


def test_products_follow_the_barrier_while_the_next_fragments_load():
    text = assert_emulates(on_tensor_cores(halves(256), "C", padded=False)).source("ptx")
    order = " ".join(re.findall(r"bar(?=\.sync|rier)|ldmatrix|mma(?=\.sync)", text))
    assert re.fullmatch(r"bar( ldmatrix)+( mma)+( ldmatrix)+ bar( mma)+( ldmatrix)+", order)
