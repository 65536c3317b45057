"""Each parser, with what must work on whatever it accepts."""

import json
import math
import re
from contextlib import suppress

import numpy as np

import metaschedule as ms
from metaschedule.agents import Policy
from metaschedule.cost_model.records.stored import target_from_json, target_to_json
from metaschedule.envs.observation import SIZES
from parsers import samples
from support import random_inputs

# The wording of Python's own errors, which name no cause that a user could mend.
_UNHELPFUL = re.compile(
    "not subscriptable|not iterable|unhashable|has no attribute|out of range|to unpack|"
    "unsupported operand|not supported between|recursion depth|indices must be"
)


def attempt(parser, *args):
    """None if it refuses."""
    try:
        return parser(*args)
    except ms.Error as error:
        assert 10 < len(str(error).encode()) < 50_000
        assert not _UNHELPFUL.search(str(error))
        return None


def same(a, b):
    """True, 1 and 1.0 differ."""
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def _predicts(model, schedule):
    seconds, uncertainty = model.predict_with_uncertainty([schedule])
    may_not_launch = model.target.arch == "nvptx64"
    assert seconds[0] > 0 and (seconds[0] < math.inf or may_not_launch)
    assert 0 < uncertainty[0] < math.inf


def _works(workload):
    again = ms.Workload.from_json(workload.to_json(), workload.name)
    assert again == workload and again.flops == workload.flops
    schedule = ms.Schedule(workload)
    assert str(schedule).encode()
    _predicts(ms.CostModel("x86-avx2"), schedule)
    points = sum(math.prod(a.extent for a in t.axes + t.reduce_axes) for t in workload.stages)
    if points + workload.reference_bytes < 10**5:
        try:
            results = workload.reference(*random_inputs(workload))
        except ms.InputError as error:  # random integers make poor indices for a gather
            assert "a gather from" in str(error)
            return
        results = results if isinstance(results, tuple) else [results]
        wanted = [(each.shape, each.dtype) for each in workload.outputs]
        assert [(each.shape, each.dtype.name) for each in results] == wanted


def string(text):
    if workload := attempt(ms.workload, text):
        _works(workload)
        assert len(workload.name) > 2000 or ms.workload(workload.name) == workload
    return workload


def definition(text):
    if workload := attempt(ms.Workload.from_json, text):
        _works(workload)
        given, kept = (
            {t["name"]: [t["shape"], t.get("axes"), t.get("reduce")] for t in data["tensors"]}
            for data in (json.loads(text), json.loads(workload.to_json()))
        )
        assert same(given, kept)
    return workload


def trace(workload, target, text):
    if schedule := attempt(ms.Schedule.from_json, workload, text):
        again, fresh = (
            ms.Schedule.from_json(workload, schedule.trace.to_json()),
            ms.Schedule(workload),
        )
        assert str(again) == str(schedule)
        exec(schedule.trace.as_python(), {"s": fresh})
        assert fresh.trace.to_json() == schedule.trace.to_json()
        with suppress(ms.ScheduleError):  # such as a GPU's primitive, for a CPU
            _predicts(ms.CostModel(target), schedule)
    return schedule


def target(text):
    if found := attempt(target_from_json, text):
        given, kept = json.loads(text), json.loads(target_to_json(found))
        assert same(given, {key: kept[key] for key in given})
        assert found.key.encode() and 0 < found.roofline_seconds(ms.workload("GMM:0")) < math.inf
        for workload, name, data in samples.traces()[-4:]:
            if ("cuda" in name) == (found.arch == "nvptx64"):
                _predicts(ms.CostModel(found), ms.Schedule.from_json(workload, json.dumps(data)))
    return found


def _fields(record):
    return [
        record.workload.key, record.workload.name, vars(record.target), record.trace, record.status,
        record.seconds, record.rules, record.decisions, record.detail,
    ]  # fmt: skip


def records(path):
    """An archive or a database."""
    before, found = path.read_bytes(), attempt(ms.load_records, path)
    assert path.read_bytes() == before
    if found is None:
        return None
    for record in found:
        assert 0 < record.seconds < math.inf if record.ok else record.seconds == math.inf
        assert repr(record).encode() and record.detail.encode() is not None
        assert dict(frozenset(record.decisions.items())).keys() == record.decisions.keys()
        attempt(lambda record=record: str(record.schedule))
    ms.save_records(path.with_name("again.json"), found)
    again = ms.load_records(path.with_name("again.json"))
    assert same([_fields(each)[2:] for each in again], [_fields(each)[2:] for each in found])
    assert [each.workload for each in again] == [each.workload for each in found]
    return found


def model(path):
    if found := attempt(ms.CostModel.load, path):
        schedule = ms.Schedule("matmul(m=8, n=8, k=8)")
        _predicts(found, schedule)
        found.save(path.with_name("again.json"))
        again = ms.CostModel.load(path.with_name("again.json"))
        assert again.predict([schedule]) == found.predict([schedule])
    return found


def policy(path):
    if found := attempt(Policy.load, path):
        observation = {key: np.ones(size, "float32") for key, size in SIZES.items()}
        logits = found.logits(observation)
        assert np.isfinite(logits).all() and 0 <= found.act(observation) < len(logits)
        found.save(path.with_name("again.json"))
        assert (Policy.load(path.with_name("again.json")).logits(observation) == logits).all()
    return found
