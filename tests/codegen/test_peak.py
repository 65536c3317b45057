"""The loop that measures a core's peak rate."""

import pytest

import metaschedule as ms
from metaschedule.codegen.cpu import machine, peak


@pytest.mark.parametrize("name", ["cpu", "cpu-128"])
def test_the_rate_counts_the_multiply_adds_that_the_loop_runs(name, monkeypatch):
    target, sources, compile_ir = ms.target(name), [], machine.compile_ir

    def one_second(spin, **_):
        spin()
        return [1.0]

    monkeypatch.setattr(peak.timeit, "repeat", one_second)
    monkeypatch.setattr(machine, "compile_ir", lambda *a: sources.append(a[0]) or compile_ir(*a))
    flops = peak.core_flops.__wrapped__(target)
    lines = compile_ir(sources[0], target, assembly=True).splitlines()
    count = sum(line.lstrip().startswith(("vfmadd", "fmla")) for line in lines)
    assert flops == 2 * target.lanes("float32") * count * peak.STEPS
