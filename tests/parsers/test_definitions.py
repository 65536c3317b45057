"""Workloads' strings and definitions, and traces, that could be taken for something else."""

import copy
import json

import llvmlite.binding as llvm
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.schedule.trace import SCHEDULE_PRIMITIVES, STAGE_PRIMITIVES
from parsers import samples
from parsers.mutation import places


def with_each_integer_disguised(data):
    """As a float, a string or a boolean. The changes are made in place, and undone."""
    for holder, key in list(places(data)):
        if type(old := holder[key]) is int:
            for holder[key] in [float(old), str(old), *[bool(old)] * (old in (0, 1))]:
                yield json.dumps(data)
            holder[key] = old


def test_only_integers_are_integers_in_a_definition():
    texts = list(with_each_integer_disguised(samples.stored("workload-2.json")))
    assert len(texts) > 100
    for text in texts:
        with pytest.raises(ms.InputError):
            ms.Workload.from_json(text)


@pytest.mark.parametrize("name", ["group", "gemm", "threads", "scan"])
def test_only_integers_are_integers_in_a_trace(name):
    stored = samples.stored("traces-1.json")[name]
    workload = ms.Workload.from_json(json.dumps(stored["workload"]))
    for text in with_each_integer_disguised(stored["trace"]):
        with pytest.raises(ms.Error):
            ms.Schedule.from_json(workload, text)


def test_the_sampled_traces_have_every_primitive():
    used = {step[0] for *_, trace in samples.traces() for step in trace["steps"]}
    assert used == {*STAGE_PRIMITIVES, *SCHEDULE_PRIMITIVES}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":-1', "its format must be an integer from 1 to 5"),
        ('"format":1', '"format":99,"new":0', "newer release"),
        ('"name":"B"', '"name":"B","constant":1', "in B: `constant` must be a boolean"),
        ('"name":"C"', '"name":"C","constant":true', "in C: it has the unknown key `constant`"),
        ('"format":1', '"format":1,"format":1', "the key 'format' twice"),
        ('"name":"B"', '"name":"A"', "two tensors are called A"),
        ('"name":"A"', '"name":"\\ud800"', "a name must be text"),
        ('"body"', '"bdoy"', "in C: it has the unknown key `axes`"),
        ('["axis","index",[],0]', '["axis","index",[],-3]', "an axis must be one of 3 positions"),
        ('[2,4],null', '[2,-1],null', "an operand must be one of 5 positions"),
        ('[2,4],null', '[2,4,4],null', "node 5, .* is no operation"),
        ('["mul","float32"', '["mul","float64"', "node 5 is float32, not 'float64'"),
        ('[2,3],"dtype":"float32"', '[2,3],"dtype":"int32"', "it computes float32 .* not 'int32'"),
        (',["reduce","float32",[5],"add"]', "", "its last node is no reduction"),
        ('"axes":["i","j"]', '"axes":"ij"', "`axes` must be a list"),
        ('["k",0,4]', f'["k",{2**70},4]', r"`reduce\[0\]\[1\]` must be an integer <="),
        ('"outputs":["C"]', '"outputs":"C"', "`outputs` must be a list"),
        ('["C"]}', '["C"]} {}', "Extra data"),
    ],
)  # fmt: skip
def test_a_wrong_definition_is_refused(old, new, message):
    text = ms.workload("matmul(m=2, n=3, k=4)").to_json()
    assert old in text
    with pytest.raises(ms.InputError, match=message):
        ms.Workload.from_json(text.replace(old, new, 1))


def test_keywords_may_have_capitals_and_spaces():
    workload = ms.workload("matmul(m=2, n=3, k=4)")
    text = workload.to_json().replace("float32", "Float32 ").replace("add", "ADD")
    assert ms.Workload.from_json(text.replace("load", " Load")) == workload
    trace = '{"format": 1, "steps": [[" Split", "C", ["k"], {"factor": 2}]]}'
    assert ms.Schedule.from_json(workload, trace)["C"].loops == ["i", "j", "k_0", "k_1"]


def test_no_stage_of_a_definition_is_dropped():
    data = json.loads(ms.workload("softmax(m=2, n=3)").to_json())
    with pytest.raises(ms.InputError, match="no output needs Y"):
        ms.Workload.from_json(json.dumps(data | {"outputs": ["sum"]}))


def test_a_stored_reducer_must_keep_the_laws():
    x, k = ms.placeholder(9), ms.reduce_axis(9)
    total = ms.reducer(lambda a, b: a + b, 0)
    text = ms.Workload(x, ms.compute(1, lambda i: total(x[k], k))).to_json()
    assert ms.Workload.from_json(text).reference(np.ones(9, "float32")) == 9
    with pytest.raises(ms.InputError, match="would depend on the schedule"):
        ms.Workload.from_json(text.replace('"add"', '"sub"'))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matmul(m=2, n=3, k=4) # ,\nsoftmax(m=2, n=3)", "it has a #"),
        ("matmul(2, 3, 4, transpose_a=1.0)", "must be true or false"),
        ("layer_norm(2, 3, epsilon=true)", "epsilon must be a number"),
        ("dense(2, 3, 4, activation=())", "unknown activation"),
        (f"conv2d({2**20}, {2**20}, 1, 1, {2**19})", r"too many iterations; the limit is 2\^62"),
    ],
)
def test_a_wrong_string_is_refused(text, message):
    with pytest.raises(ms.InputError, match=message):
        ms.workload(text)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (["split", "exp", ["i0"], {"factor": 10**400}], "in step 2, `keywords.* an integer <="),
        (["reorder", "exp", [[["i0"]]], {}], r"in step 2, `args\[0\]\[0\]` must be"),
        (["transform_layout", "exp", [{"rank": 1, "indices": [["axis", -1]]}], {}], "an axis must"),
        (["transform_layout", "exp", [{"rank": 1, "indices": [0]}], {"x": 1}], "an argument"),
        (["tensorize", "exp", ["i0", {"name": "f", "workload": "", "code": "", "requires": [1]}],
          {}], r"`requires\[0\]` must be text"),
    ],
)  # fmt: skip
def test_a_wrong_step_is_refused(step, message):
    text = json.dumps({"format": 1, "steps": [["compute_root", "exp", [], {}], step]})
    with pytest.raises(ms.InputError, match=message):
        ms.Schedule.from_json("elementwise(8, (exp, neg))", text)


@pytest.mark.parametrize("changed", ["code", "name", "requires"])
def test_llvm_never_sees_a_traces_code_unless_the_program_made_it(changed, monkeypatch):
    stored = copy.deepcopy(samples.stored("traces-1.json")["intrinsic"])
    workload = ms.Workload.from_json(json.dumps(stored["workload"]))
    given, seen, parse = stored["trace"]["steps"][-1][2][1], [], llvm.parse_assembly
    ms.TensorIntrinsic(ms.Workload.from_json(given["workload"]), given["code"], given["name"])
    monkeypatch.setattr(llvm, "parse_assembly", lambda ir, *a: seen.append(ir) or parse(ir, *a))
    ms.build(ms.Schedule.from_json(workload, json.dumps(stored["trace"])))
    assert any("%stored" in each for each in seen)

    seen.clear()
    given[changed] += ["sse2"] if changed == "requires" else "_" if changed == "name" else ";\n"
    schedule = ms.Schedule.from_json(workload, json.dumps(stored["trace"]))
    assert "by axpy" in str(schedule) and ms.CostModel().predict([schedule]) > 0
    for target in ("cpu", "arm-neon", "cuda:sm_80"):
        with pytest.raises(ms.ScheduleError):
            ms.build(schedule, target)
    assert not any("%stored" in each for each in seen)
