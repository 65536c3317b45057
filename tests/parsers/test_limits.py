"""Past a limit, the refusal fits under caps on memory and time. At it, the input is read."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import metaschedule as ms
from metaschedule.codegen.schedule import trace
from metaschedule.common import files
from metaschedule.common.documents import Size
from parsers import samples
from parsers.mutation import SCALE
from parsers.worst import CASES

# Reading these at their limits takes seconds, so only a long run does.
LARGE = {
    "nodes", "branches", "conditions", "enumerations", "enumerated index", "steps", "added stages",
    "file bytes", "file values", "records", "trees", "model records", "layer width",
}  # fmt: skip
capped = pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore RLIMIT_AS")


def outcomes(*args):
    command = [sys.executable, "-m", "parsers.worst", *args]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    found = {each["name"]: each for each in map(json.loads, result.stdout.splitlines())}
    assert not result.returncode and not any(e["status"] for e in found.values()), result
    return {name: each["refusal"] for name, each in found.items()}


@capped
def test_past_each_limit_the_refusal_names_it():
    found = outcomes("over")
    assert not {n: found[n] for n in CASES if not re.search(CASES[n].refusal, found[n] or "")}


@capped
def test_at_each_limit_the_input_is_read():
    names = [name for name, case in CASES.items() if case.at and (SCALE > 1 or name not in LARGE)]
    assert outcomes("at", *names) == dict.fromkeys(names)


@pytest.mark.parametrize("text", [",[{" * 9, '\\"' * 9, "\\\\", '",', "é"])
def test_what_is_inside_a_string_is_no_value(text):
    data = [text, {text: text}, text]
    assert Size(1, 5).parsed(json.dumps(data)) == data
    with pytest.raises(ms.InputError, match="too many values"):
        Size(1, 4).parsed(json.dumps(data))


def test_a_definition_in_python_has_the_same_limits():
    inputs = [ms.placeholder(1) for _ in range(4001)]
    output = ms.compute(1, lambda i: inputs[0][i])
    assert list(ms.Workload(inputs[:-1], output).tensors)[-2] == "input_3999"
    with pytest.raises(ms.InputError, match="4001 placeholders"):
        ms.Workload(inputs, output)
    with pytest.raises(ms.InputError, match="1,002 characters"):
        ms.Workload([inputs[0], *[ms.placeholder(1, name="x" * 1000) for _ in "12"]], output)


def test_nothing_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    path, records = tmp_path / "records.json", ms.load_records(samples.DATA / "archive-1.json.xz")
    ms.save_records(path, records[:1])
    monkeypatch.setattr(files, "SIZE", Size(1, 100))
    with pytest.raises(ms.InputError, match=r"cannot write .* too many values"):
        ms.save_records(path, records)
    assert [each.trace for each in ms.load_records(path)] == [records[0].trace]
    schedule = records[0].schedule
    monkeypatch.setattr(trace, "MAX_STEPS", 1)
    with pytest.raises(ms.InputError, match="the limit is 1"):
        schedule.trace.to_json()
