"""These tests need a GPU, and are skipped where there is none."""

import pytest

import metaschedule as ms


@pytest.fixture(autouse=True)
def target():
    try:
        return ms.target("cuda")
    except ms.InputError as error:
        pytest.skip(str(error).partition(". With no GPU")[0])
