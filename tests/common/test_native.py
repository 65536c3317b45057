"""Compiled code against plain Python, and the library's cache."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from importlib import import_module

import pytest

from metaschedule.codegen.compact import forms
from metaschedule.codegen.lowering import unrolling
from metaschedule.common.cache import KEPT_FILES, sealed
from metaschedule.common.native import library
from support import TESTS

SAMPLE = "import numpy, metaschedule as ms; ms.Space('GMM:0').sample(numpy.random.default_rng())"


def python(*arguments, **variables):
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def output(*arguments, **variables):
    done = python(*arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_compiled_code_gives_what_plain_python_gives():
    results = json.loads(output(TESTS / "support/native_sample.py"))
    for name, calls in results.items():
        assert [each for each in calls if each[1] != each[2]] == [], name
    for name in ("items", "searches"):  # these have both results and errors
        assert len({each[1] == "error" for each in results[name]}) == 2


def test_the_version_is_the_same_in_any_process_whatever_it_imports():
    """So `import metaschedule`, which is all that the builder does, marks every function."""
    show = "from metaschedule.common.native import library; print(library.version())"
    marking = [
        f"import metaschedule.{'.'.join(path.relative_to(TESTS.parent).with_suffix('').parts)}; "
        for layer in ("agents", "envs", "cost_model", "workloads", "codegen")
        for path in sorted((TESTS.parent / layer).rglob("*.py"), reverse=True)
        if "common.native" in path.read_text() and path.stem != "__init__"
    ]
    assert len(marking) > 20
    assert output("-c", show, PYTHONHASHSEED="1").strip() == library.version()
    assert output("-c", "".join(marking) + show, PYTHONHASHSEED="2").strip() == library.version()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (forms, "MAX_SIZE", 255),
        (forms, "ZERO", forms.Form([], 1)),
        (forms, "gcd", forms.mixed),
        (forms.below, "__code__", forms.axis.__code__),
        (forms.below, "__annotations__", {}),
        (unrolling, "MAX_FOLD", 3),  # which is read as an attribute of its module
        (library.metadata, "version", lambda package: "0.1"),
    ],
)
def test_the_version_changes_with_the_machine_code(monkeypatch, owner, name, value):
    before = library.version()
    monkeypatch.setattr(owner, name, value)
    assert library.version() != before


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Counts builds, of a made-up library. The cache and the temporary folder are new."""
    made = []
    monkeypatch.setattr(library, "_built", lambda: made.append(1) or b"code")
    monkeypatch.setenv("METASCHEDULE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return made


def test_those_that_start_together_build_once_and_only_they_say_so(builds, caplog):
    threads = [threading.Thread(target=library._object_code) for _ in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert "Compiling" in caplog.text
    caplog.clear()
    assert (library._object_code(), len(builds), caplog.text) == (b"code", 1, "")


@pytest.mark.parametrize("damage", [lambda e: b"", lambda e: e[:-1], lambda e: e[:-1] + b"?"])
def test_a_damaged_library_is_built_again(builds, tmp_path, damage):
    library._object_code()
    (path,) = tmp_path.glob("cache/*.library")
    path.write_bytes(damage(path.read_bytes()))
    assert [library._object_code(), library._object_code(), len(builds)] == [b"code", b"code", 2]


def test_a_private_temporary_folder_stands_in_for_an_unwritable_cache(builds, tmp_path):
    (tmp_path / "cache").touch()  # a file, in which not even root can write another
    assert [library._object_code(), library._object_code(), len(builds)] == [b"code", b"code", 1]
    (path,) = tmp_path.glob("*/*.library")
    path.parent.chmod(0o777)
    assert [library._object_code(), library._object_code(), len(builds)] == [b"code", b"code", 3]


def test_a_read_only_install_plays_from_a_read_only_cache(tmp_path):
    """Root may write anywhere, so the test also checks that nothing has been written."""
    for layer in ("", "agents", "envs", "cost_model", "workloads", "codegen", "common"):
        (source,) = import_module(f"metaschedule.{layer}".rstrip(".")).__path__
        shutil.copytree(source, tmp_path / "metaschedule" / layer, dirs_exist_ok=True)
    (cache := tmp_path / "cache").mkdir()
    (cache / f"{library.version()}.library").write_bytes(sealed(library._object_code()))
    filling = python("-c", "import metaschedule as ms; ms.target('cpu')", METASCHEDULE_CACHE=cache)
    assert not filling.stderr
    script = """
import gymnasium as gym, metaschedule as ms
for target in ("cpu", "cuda:sm_90"):
    env = gym.make("MetaSchedule-v0", workload="GMM:0", target=target, reward="model")
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass
print(ms.__file__)
"""
    times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for path in times:
        path.chmod(0o555)
    places = {"PYTHONPATH": str(tmp_path), "METASCHEDULE_CACHE": str(cache)}
    done = python("-B", "-c", script, **places)
    assert (done.stderr, done.stdout) == ("", f"{tmp_path}/metaschedule/__init__.py\n")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == times


def test_the_cache_keeps_only_so_many_libraries(builds, monkeypatch, tmp_path):
    for number in range(KEPT_FILES + 5):
        monkeypatch.setattr(library, "version", lambda number=number: str(number))
        library._object_code()
    assert len(list(tmp_path.glob("cache/*.library"))) == KEPT_FILES


def test_code_that_has_changed_since_its_import_is_not_built(monkeypatch, tmp_path):
    monkeypatch.setenv("METASCHEDULE_CACHE", str(tmp_path))
    monkeypatch.setattr(forms, "MAX_SIZE", 255)
    with pytest.raises(RuntimeError, match=r"(?s)inner loops failed.*restart Python"):
        library._object_code()
    assert not list(tmp_path.glob("*.library"))


def test_a_build_ends_when_one_of_its_processes_is_killed(tmp_path):
    script = """
import os, sys
from metaschedule.common.native import builder
def die(number): os._exit(9)
builder._bitcode = die
builder.write(sys.argv[1])
"""
    done = python("-c", script, tmp_path / "library.o")
    assert done.returncode and "was killed" in done.stderr


def test_threads_may_be_the_first_to_call_together():
    """All four link a library before any of them calls it."""
    script = f"""
import gc, threading
from concurrent.futures import ThreadPoolExecutor
from metaschedule.common.cache import KEPT_FILES, sealed
from metaschedule.common.native import library
read, barrier = library._object_code, threading.Barrier(4, timeout=300)
library._object_code = lambda: (read(), barrier.wait())[0]
def sample(_):
    for _ in range(3):
        {SAMPLE}; gc.collect()
list(ThreadPoolExecutor(4).map(sample, range(4)))
"""
    output("-c", script)


def test_a_later_process_does_not_import_numba():
    output("-c", SAMPLE)
    assert output("-c", f"{SAMPLE}; import sys; print('numba' in sys.modules)") == "False\n"
