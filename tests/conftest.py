import importlib

import pytest

from support import faults

measuring = importlib.import_module("metaschedule.cost_model.measure")


@pytest.fixture
def faulty_worker(monkeypatch):
    measuring.measurer().close()
    monkeypatch.setattr(measuring, "WORKER", faults.WORKER)
    yield
    measuring.measurer().close()
