import ctypes
import importlib
import json
import sys
from pathlib import Path

import pytest

from metaschedule.codegen import target
from metaschedule.codegen.cuda import driver, runtime
from metaschedule.cost_model import device_timing
from support import faults

measuring = importlib.import_module("metaschedule.cost_model.measure")


@pytest.fixture
def faulty_worker(monkeypatch):
    measuring.measurer().close()
    monkeypatch.setattr(measuring, "WORKER", faults.WORKER)
    yield
    measuring.measurer().close()


def _forget_the_device():
    """Returns the modules of PyCUDA that it has taken out."""
    measuring.measurer().close()
    for each in (device_timing._wait, runtime._primary_context, driver._started, target.gpu):
        each.cache_clear()
    vars(ctypes.cdll).pop("libcuda.so.1", None)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("pycuda")}


@pytest.fixture
def fake_gpu(monkeypatch):
    """Puts the fake PyCUDA before any real one, here and in workers. Gives a function that
    changes its `SETTINGS`, which must be called before the device is first used."""
    real = _forget_the_device()
    folder = Path(faults.__file__).with_name("fake_cuda")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    yield lambda **settings: monkeypatch.setenv("FAKE_CUDA", json.dumps(settings))
    _forget_the_device()
    sys.modules.update(real)
