import ctypes
import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from metaschedule.codegen.cuda import driver, runtime
from metaschedule.cost_model.measuring import device_timing, disturbance
from support import faults, tables
from support import load as made_up_load

measuring = importlib.import_module("metaschedule.cost_model.measuring.measure")
# Tests run side by side, so the machine is often busy. Those of disturbed times set their own.
os.environ[disturbance.TOLERANCE_VARIABLE] = "1"


@pytest.fixture
def faulty_worker(monkeypatch):
    measuring.measurer().close()
    monkeypatch.setattr(measuring, "WORKER", faults.WORKER)
    yield
    measuring.measurer().close()


@pytest.fixture
def load(monkeypatch, tmp_path_factory):
    """Gives the switch of a made-up load on the machine, which is calm to begin with."""
    flag = tmp_path_factory.mktemp("load") / "flag"
    measuring.measurer().close()
    monkeypatch.setattr(measuring, "WORKER", made_up_load.WORKER)
    monkeypatch.setenv("LOAD_FLAG", str(flag))
    monkeypatch.delenv(disturbance.TOLERANCE_VARIABLE)
    disturbance.warn_once.cache_clear()
    yield made_up_load.Load(flag)
    measuring.measurer().close()


def _forget_the_device():
    """Returns the modules of PyCUDA that it has taken out."""
    measuring.measurer().close()
    for each in (device_timing._wait, runtime._primary_context, driver._started, driver.gpu):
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


@pytest.fixture(scope="session")
def tiny_table(tmp_path_factory):
    """The path of a table of ten schedules, which the tests must not change."""
    tables.make(path := tmp_path_factory.mktemp("table") / "tiny.json.xz")
    return path
