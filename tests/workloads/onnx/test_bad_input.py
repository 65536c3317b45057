"""Files and dimensions that cannot be used get an error that names the cause."""

import os
import random
import shutil

import onnx
import pytest

import metaschedule as ms
from metaschedule.workloads import onnx as importing
from support import DATA
from support.onnx_models import Model, assert_matches

SAMPLES = DATA / "onnx"
MUTATIONS = int(os.environ.get("MODEL_MUTATIONS", 60))


def refusal(path, **options):
    with pytest.raises(ms.InputError) as caught:
        ms.tasks_from_onnx(path, **options)
    return str(caught.value)


@pytest.fixture
def external(tmp_path):
    """A model with its weights beside it, and the feeds."""
    m, folder = Model(), tmp_path / "a model"
    folder.mkdir()
    output = m.Relu(m.Reshape(m.MatMul(m.input(2, 8), m.weight(8, 8)), [4, 4]))
    onnx.save(m.proto(output), tmp_path / "whole.onnx")
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 100}
    return m.save(output, folder, **options), m.feeds


def relocated(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())
    return path


def test_external_data_is_read_from_any_working_folder(external, monkeypatch):
    path, feeds = external
    monkeypatch.chdir(path.parent)
    tasks = ms.tasks_from_onnx("model.onnx")
    monkeypatch.chdir("/")
    assert tasks.steps[0].inputs[1].weights().shape == (8, 8)
    assert_matches(path, feeds)


def test_a_download_caches_links_are_followed(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(external[0].with_name(name))
    assert len(ms.tasks_from_onnx(tmp_path / "snapshot/model.onnx")) == 1


def test_missing_or_short_external_data_is_named(external):
    path, weights = external[0], external[0].with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:100])
    assert "'weights.bin', is truncated: it has 100 of 256 bytes" in refusal(path)
    assert "bad offset" in refusal(relocated(path, offset="-4"))
    weights.unlink()
    assert "'weights.bin', is missing" in refusal(path)


def test_external_data_outside_the_folder_is_refused(external, tmp_path):
    path = external[0]
    secret = shutil.copy(path.with_name("weights.bin"), tmp_path / "secret.bin")
    path.with_name("link.bin").symlink_to(secret)
    path.with_name("up").symlink_to(tmp_path)
    for location in ("../secret.bin", str(secret), "link.bin", "up/secret.bin", "x/../../none"):
        assert "is outside the model's folder" in refusal(relocated(path, location=location))


def test_a_file_cut_anywhere_is_refused(external, tmp_path):
    data, path = (tmp_path / "whole.onnx").read_bytes(), tmp_path / "cut.onnx"
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        assert "cut.onnx: it is truncated" in refusal(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"a,b\n1,2\n", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(99), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_file_of_another_kind_is_refused_and_left(content, cause, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(path) and path.read_bytes() == content


def test_a_path_that_is_no_file_is_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "none.onnx")
    assert "not a file" in refusal(tmp_path) and "expected the path" in refusal(3)


@pytest.mark.parametrize(("opset", "cause"), [(6, "oldest that is read is 7"), (999, "ends at")])
def test_an_opset_out_of_range_is_refused(opset, cause, tmp_path):
    m = Model(opset)
    assert cause in refusal(m.save(m.Relu(m.input(2)), tmp_path))


def test_dimensions_are_set_by_name_as_people_type_it(tmp_path):
    m = Model()
    path = m.save(m.Relu(m.input(2, 3, 4, dims=["batch size", None, -1])), tmp_path)
    dims = {" Batch Size": 2, "input0:1": 3, "INPUT0:2": 4}
    assert assert_matches(path, m.feeds, dims=dims)[0].workload.outputs[0].shape == (2, 3, 4)
    unset = refusal(path, dims={"input0:2": 4})
    assert "'batch size' (of the input 'input0'), 'input0:1'" in unset and "--dim" in unset
    assert "unknown dimension 'batch'" in refusal(path, dims=dims | {"batch": 1})
    assert "set to 2 and to 5" in refusal(path, dims=dims | {"batch size": 5})
    for extent in (-1, 1.5, "2", True, 2**70):
        assert "the dimension 'input0:1'" in refusal(path, dims=dims | {"input0:1": extent})
    assert "must be a mapping" in refusal(path, dims=[1])


def test_dimensions_that_the_model_cannot_take_are_refused(tmp_path):
    m = Model()
    x = m.input(2, 4, dims=["n", "k"])
    path = m.save(m.Reshape(m.MatMul(x, m.weight(4, 3), name="layer"), [6], name="flat"), tmp_path)
    assert "'layer' (MatMul) cannot take [2, 5], [4, 3]" in refusal(path, dims={"n": 2, "k": 5})
    assert "'flat'" in refusal(path, dims={"n": 3, "k": 4})


def test_a_graph_that_makes_no_sense_is_refused(tmp_path):
    m = Model()
    assert "needs 'nothing'" in refusal(m.save(m.Relu("nothing"), tmp_path))
    m = Model()
    assert "depends on itself" in refusal(m.save(m.Relu(m.Relu("value1")), tmp_path))
    m = Model()
    output = m.Relu(m.input(2))
    m.nodes *= 2
    assert "twice" in refusal(m.save(output, tmp_path))
    m = Model()
    huge = m.ReduceSum(m.ConstantOfShape([10**6, 10**6]))
    assert "too large for memory" in refusal(m.save(m.Add(m.input(2), huge), tmp_path))


@pytest.mark.parametrize("index", [4, -5])
def test_a_constant_index_out_of_range_is_named(index, tmp_path):
    m = Model()
    with pytest.raises(ms.InputError, match=f"its index is {index}, and must be from -4 to 3"):
        ms.tasks_from_onnx(m.save(m.Gather(m.input(3, 4), index, axis=1), tmp_path))


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(importing, "find_spec", lambda name: None)
    assert "metaschedule-gym[onnx]" in refusal("model.onnx")


@pytest.mark.parametrize("name", ["resnet-dynamo", "bert-dynamo"])
def test_a_damaged_model_is_refused_or_listed(name, tmp_path):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    path, dice, outcomes = tmp_path / f"{name}.onnx", random.Random(0), set()
    original, dims = path.read_bytes(), {"batch": 1} | ({"sequence": 4} if "bert" in name else {})
    for _ in range(MUTATIONS // 2):
        data = bytearray(original)
        data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)
        path.write_bytes(data)
        try:
            outcomes.add(bool(str(ms.tasks_from_onnx(path, dims)).encode()))
        except ms.InputError:
            outcomes.add(False)
    assert outcomes == {True, False}
