"""Files that could be taken for something else, and files as other programs save them."""

import json
import lzma
import math
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import Policy
from metaschedule.cost_model.features import rows as features
from metaschedule.cost_model.records.archive import ARCHIVE
from metaschedule.cost_model.records.stored import target_from_json
from parsers import samples
from support import packed

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]


def edited(data, encoding):
    text = json.dumps(data, indent="\t", sort_keys=True, ensure_ascii=False)
    return f" \n{text}\n\n".replace("\n", "\r\n").encode(encoding)


def saved(tmp_path, data):
    (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return tmp_path / "file"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_editors_copy_reads_like_the_original(encoding, tmp_path):
    workload, _, trace = samples.traces()[0]
    definition = edited(json.loads(workload.to_json()), encoding)
    assert ms.Workload.from_json(definition) == workload
    assert ms.Workload.from_json("\ufeff" + definition.decode(encoding)) == workload
    schedule = ms.Schedule.from_json(workload, edited(trace, encoding))
    assert json.loads(schedule.trace.to_json()) == trace
    assert target_from_json(edited(samples.targets()[1], encoding)) == ms.target("cuda:sm_90")

    data = samples.archive()
    data["records"][1][-1] = "nach 10 s überschritten"
    for content in (edited(data, encoding), lzma.compress(edited(data, encoding), preset=0)):
        ARCHIVE.require_writable(saved(tmp_path, content))
        good, failed = ms.load_records(tmp_path / "file")
        assert (good.seconds, failed.detail) == (data["records"][0][3], data["records"][1][-1])
    layers = Policy.load(saved(tmp_path, edited(samples.policy(), encoding))).layers
    assert (layers["join"] == Policy.load(samples.DATA / "policy-1.json").layers["join"]).all()


def test_a_name_in_capitals_is_compressed_too(tmp_path):
    ms.save_records(tmp_path / "RECORDS.JSON.XZ", [])
    assert json.loads(lzma.decompress((tmp_path / "RECORDS.JSON.XZ").read_bytes()))["records"] == []


def test_joined_archives_are_not_taken_for_the_first(tmp_path):
    raw = (samples.DATA / "archive-1.json.xz").read_bytes()
    for more in (raw, b"junk"):
        with pytest.raises(ms.InputError, match="more follows"):
            ms.load_records(saved(tmp_path, raw + more))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (0, -1, "its workload must be one of"),
        (1, False, "its target must be one of"),
        (2, None, "`trace` must be text"),
        (3, True, "`seconds` must be a number"),
        (3, math.nan, "`seconds` must be a number"),
        (3, 1e-320, "`seconds` must be a number"),
        (4, "OK", "it has a time, but its status is 'OK'"),
        (6, [1], "`decisions` must be an object"),
        (6, {"tile": {}}, "`decisions.* must be .*, got `object`"),
    ],
)
def test_a_wrong_record_is_refused(field, value, message, tmp_path):
    data = samples.archive()
    data["records"][0][field] = value
    with pytest.raises(ms.InputError, match=f"in record 1, {message}"):
        ms.load_records(saved(tmp_path, data))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE records SET seconds = NULL WHERE id = 3", "id is 3, `seconds` must be a number"),
        ("UPDATE records SET seconds = '1,5' WHERE id = 3", "id is 3, `seconds` must be a number"),
        ("UPDATE records SET retimed = -1 WHERE id = 3", "id is 3, `retimed` must be"),
        ("UPDATE records SET decisions = '7' WHERE id = 3", "id is 3, `decisions` must be"),
        ("UPDATE records SET target = 'other' WHERE id = 3", "id is 3, .* its target is missing"),
        ("UPDATE workloads SET definition = replace(definition, '101', '99')", "match its key"),
        ("UPDATE records SET workload = 'other' WHERE id = 3", "id is 3, its workload or"),
    ],
)
def test_a_wrong_row_is_named(statement, message, tmp_path):
    with pytest.raises(ms.InputError, match=message):
        ms.load_records(samples.database(tmp_path / "db", [statement]))


def test_a_tuple_among_the_decisions_comes_back_as_one(tmp_path):
    record = replace(
        ms.load_records(saved(tmp_path, samples.archive()))[0], decisions={"t": (1, 2)}
    )
    ms.save_records(tmp_path / "file", [record])
    assert ms.load_records(tmp_path / "file")[0].decisions == {"t": (1, 2)}


def test_a_record_may_hold_numpys_floats(tmp_path):
    record = ms.load_records(saved(tmp_path, samples.archive()))[0]
    record = replace(record, seconds=np.float64(0.5), decisions={"share": np.float64(0.25)})
    ms.save_records(tmp_path / "file", [record])
    ms.Database(tmp_path / "db").add(record)
    for name in ("file", "db"):
        (again,) = ms.load_records(tmp_path / name)
        assert (again.seconds, again.decisions) == (0.5, {"share": 0.25})


def test_a_damaged_index_hides_no_record(tmp_path):
    raw = bytearray(samples.database(tmp_path / "db").read_bytes())
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        query = (
            "SELECT (rootpage - 1) * page_size FROM sqlite_master, pragma_page_size WHERE name = ?"
        )
        (page,) = db.execute(query, ["records_by_task"]).fetchone()
    raw[page + 4] -= 1  # its count of entries
    with pytest.raises(ms.InputError, match="3 of its 4 records"):
        ms.load_records(saved(tmp_path, bytes(raw)))


def test_a_record_that_could_not_be_read_is_not_stored(tmp_path):
    good = ms.load_records(saved(tmp_path, samples.archive()))[0]
    store = ms.Database(tmp_path / "db")
    for bad in (
        replace(good, seconds=math.nan),
        replace(good, trace=good.trace.encode()),
        replace(good, decisions={"t": ((1,),)}),
        replace(good, target=replace(good.target, cores=0)),
    ):
        with pytest.raises(ms.InputError, match="must be"):
            ms.save_records(tmp_path / "file", [good, bad])
        with pytest.raises(ms.InputError, match="must be"):
            store.add(good, bad)
    assert len(ms.load_records(tmp_path / "file")) == 2 and store.everything() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cores": True}, "`cores` must be an integer"),
        ({"features": "avx2"}, "`features` must be a list"),
        ({"caches": [1, 2]}, "`caches` must be a list of length 3"),
        ({"caches": [1, 2, 0]}, r"`caches\[2\]` must be an integer >= 1"),
        ({"vector_bytes": 24}, "`vector_bytes` must be one of: 8, 16, 32"),
        ({"hertz": math.nan}, "`hertz` must be a number"),
        ({"arch": "riscv64"}, "`arch` must be one of"),
        ({"device": "A100"}, "unknown key `device`"),
    ],
)
def test_a_wrong_target_is_refused(change, message):
    with pytest.raises(ms.InputError, match=message):
        target_from_json(json.dumps(samples.targets()[0] | change))


@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        ("columns", np.full((4, 3), features.CPU.width, "uint8"), "a tree asks for feature"),
        ("leaves", np.full((4, 3), -(2**31), "int32"), "its leaves are too large"),
        ("base", np.array([1e300]), "its leaves are too large"),
        ("base", np.zeros(2), "misshapen"),
        ("leaves", np.zeros((4, 3), "int64"), "holds more than its shape"),
        ("leaves", np.zeros((4, 3), "int8"), "cut short"),
    ],
)
def test_a_wrong_forest_is_refused(key, array, message, tmp_path):
    data = samples.model()
    data["prior"]["errors"][key] = packed(array)
    with pytest.raises(ms.InputError, match=message):
        ms.CostModel.load(saved(tmp_path, data))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("join", lambda layer: layer[:, :1], "join has the shape"),
        ("score", lambda layer: np.hstack([layer, layer]), "score has the shape"),
        ("row_1", lambda layer: np.full_like(layer, 3e38), "could overflow"),
    ],
)
def test_a_wrong_layer_is_refused(name, change, message, tmp_path):
    data = samples.policy()
    data["layers"][name] = packed(change(Policy.load(samples.DATA / "policy-1.json").layers[name]))
    with pytest.raises(ms.InputError, match=message):
        Policy.load(saved(tmp_path, data))
