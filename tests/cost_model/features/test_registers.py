import pytest

import metaschedule as ms


def tiled(rows, columns):
    schedule = ms.Schedule("matmul(m=48, n=96, k=128)")
    stage = schedule["C"]
    i_0, i_1 = stage.split("i", rows)
    j_0, j_1 = stage.split("j", columns)
    stage.reorder(i_0, j_0, "k", i_1, j_1)
    stage.unroll(i_1)
    stage.vectorize(j_1)
    return ms.Candidate(schedule, ms.target("x86-avx2"))


@pytest.mark.parametrize(
    ("rows", "columns", "registers"), [(6, 16, 15), (4, 24, 16), (3, 32, 17), (1, 64, 10)]
)
def test_a_tile_needs_its_accumulators_and_the_vectors_that_its_rows_share(
    rows, columns, registers
):
    (row,), names = ms.feature_matrix([tiled(rows, columns)])
    assert row[names.index("main.register_pressure")] == pytest.approx(registers / 16)


@pytest.mark.parametrize("model", [ms.CostModel, ms.CostModel.pretrained], ids=["cold", "shipped"])
def test_one_register_too_many_is_predicted_to_be_much_slower(model):
    fitting, spilling = model("x86-avx2").predict([tiled(6, 16), tiled(3, 32)])
    assert spilling > 1.2 * fitting
