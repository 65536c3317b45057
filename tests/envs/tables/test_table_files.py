"""A table's file, when it is damaged, of another kind or from a newer release."""

import base64
import json
import pickle

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.common.files import Packed
from support import tables


def packed(values, dtype="int32"):
    array = Packed.of(np.array(values, dtype))
    return {"shape": array.shape, "zlib": base64.b64encode(array.zlib).decode()}


def changed(data, place, value):
    *path, last = place.split(".")
    for key in path:
        data = data[int(key) if isinstance(data, list) else key]
    data[int(last) if isinstance(data, list) else last] = value


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("format", 2, "format, 2, is from a newer release"),
        ("kind", "metaschedule policy", "another kind, 'metaschedule policy'"),
        ("definition", "__import__('os')", "cannot load the table"),
        ("target", "{}", "not a target's description"),
        ("tree.asks", packed([99] * 20), "`asks` has an entry outside"),
        ("tree.asks", packed([0] * 20), "too few nodes"),
        ("tree.asks", packed([-1] * 20), "too many nodes"),
        ("tree.settles", packed([0]), "`settles` has the shape"),
        ("tree.questions.0.2", [1, 1, 2], "choices of 'rows' repeat"),
        ("tree.questions.0.3", [1.0], "do not match their weights"),
        ("tree.observations", {}, "must have the keys"),
        ("tree.observations.target.columns", packed([[2]] * 8, "float32"), "outside 0 to 1"),
        ("seconds", packed([0] * 5, "float32"), "`seconds` has an entry outside"),
        ("seconds", packed([np.nan] * 5, "float32"), "not finite"),
        ("seconds.zlib", "AAAA", "damaged"),
        ("kernels", packed([5] * 11), "`kernels` has an entry outside"),
        ("passes", packed([1] * 5), "`timings` has the shape"),
        ("searched", 0, "no schedule that works"),
        ("failures.0.0", "ok", "a failure has the status"),
    ],
)
def test_damage_is_named(place, value, message, tiny_table, tmp_path):
    changed(data := tables.read(tiny_table), place, value)
    (path := tmp_path / "damaged.json").write_text(json.dumps(data))
    with pytest.raises(ms.InputError, match=message):
        ms.Table.load(path)


def test_other_files_are_refused_and_never_run(tiny_table, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    whole, path = tiny_table.read_bytes(), tmp_path / "table.json.xz"
    for data in (b"", whole[:-20], whole[:99] + b"?" + whole[100:], pickle.dumps(Payload()), b"{}"):
        path.write_bytes(data)
        with pytest.raises(ms.InputError, match="cannot load the table"):
            tables.env_of(path)
    assert not (tmp_path / "ran").exists()
