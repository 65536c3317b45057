"""The fuzzer can fail: its faults can be planted, and a crash or a hang is shrunk like the rest."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .campaign import Campaign
from .planted import FAULTS
from .sandbox import Sandbox
from .shrink import shrunk

RIGHT = (
    "x0 = ms.placeholder((5, 7), 'float32', 'x0')",
    "t1 = ms.compute((5, 7), lambda i, j: x0[i, j] + 1, 't1')",
    "s = ms.Schedule(ms.Workload([x0], [t1]))",
    "s['t1'].unroll('i')",
    "s['t1'].vectorize('j')",
    "check(s, 'cpu')",
)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_still_applies_to_its_module(name):
    module = importlib.import_module(f"metaschedule.codegen.{FAULTS[name].module}")
    source = inspect.getsource(module)
    assert compile(FAULTS[name].applied(source), name, "exec") != compile(source, name, "exec")


def test_a_planted_fault_is_found_and_its_script_passes_without_it(tmp_path):
    with Sandbox("a first pass under a mixed loop") as sandbox:
        failure = next(Campaign(sandbox, 0, ["cpu"] * 5).run(2000, shrinking=3))
        assert failure.kind == "wrong values" and sandbox.run(failure.lines).failure
    (script := tmp_path / "script.py").write_text(str(failure))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    assert subprocess.run([sys.executable, script], env=environment).returncode == 0


def test_a_read_past_the_end_is_a_crash_that_shrinks():
    with Sandbox("a vector load one past the end") as sandbox:
        failure = shrunk(sandbox.run(RIGHT).failure, sandbox)
    assert failure.kind == "a crash: SIGSEGV"
    assert [line for line in failure.lines if line.startswith("s[")] == ["s['t1'].vectorize('j')"]
    assert "+ 1" not in str(failure)


def test_a_hang_in_native_code_is_a_failure_and_the_next_script_runs():
    endless = "import itertools; sum(itertools.repeat(0))"
    with Sandbox(seconds=1) as sandbox:
        failure = sandbox.run((endless, *RIGHT)).failure
        assert (failure.kind, failure.lines) == ("a hang", (endless,))
        assert sandbox.run(RIGHT).failure is None
