"""A full disk, and files and folders that are read-only or gone."""

import ctypes
import os
import resource
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

import metaschedule as ms
from metaschedule.cli import app as cli
from support import faults, made_up

SMALL = "matmul(m=24, n=40, k=56)"
RECORDS = made_up.records(made_up.samples(SMALL, 6))
LIBC = ctypes.CDLL(None)
NEW_MOUNTS, NEW_USERS, ALL_PRIVATE = 0x20000, 0x10000000, 0x44000  # unshare's and mount's flags
NO_NEW_PRIVILEGES, CAPABILITIES_V3, OVERRIDES_PERMISSIONS = 38, 0x20080522, 1 << 1


def mount_a_small_disk(path):
    """Only this process and its children see it. Returns whether that was allowed."""
    if sys.platform != "linux":
        return False
    maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
    if LIBC.unshare(NEW_MOUNTS):
        if LIBC.unshare(NEW_MOUNTS | NEW_USERS):
            return False
        with suppress(PermissionError):
            for name, text in maps.items():
                Path("/proc/self", name).write_text(text)
    return not (
        LIBC.mount(b"none", b"/", None, ALL_PRIVATE, None)
        or LIBC.mount(b"tmpfs", bytes(path), b"tmpfs", 0, b"size=2m")
    )


@contextmanager
def full_disk(path, room=0):
    with suppress(OSError), (path / "ballast").open("wb") as file:
        file.write(bytes(2**22))
    os.truncate(path / "ballast", (path / "ballast").stat().st_size - room)
    yield
    (path / "ballast").unlink()


@contextmanager
def size_limit(path, room=0):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def with_disk(tmp_path, in_children, monkeypatch):
    """Runs a function in a child. It gets a context, in which `tmp_path` has only `room` left: a
    real disk where one may be mounted, and else a limit on the size of files."""

    def child(function, may_mount=True):
        mounted = may_mount and mount_a_small_disk(tmp_path)
        function(partial(full_disk if mounted else size_limit, tmp_path))

    monkeypatch.delenv("FAULTS_FOLDER")
    monkeypatch.setattr("metaschedule.tuning.finalists.FINALIST_MARGIN", 1)
    return lambda *args: in_children(partial(child, *args))


def command(*args):
    """In a child, whose own streams it uses. Returns the exit status or the error."""
    sys.argv, sys.stdout, sys.stderr = (
        ["metaschedule", *map(str, args)],
        sys.__stdout__,
        sys.__stderr__,
    )
    with pytest.raises(SystemExit) as caught:
        cli.main()
    return caught.value.code


def test_a_run_that_fills_the_disk_says_so_keeps_its_trials_and_resumes(with_disk, tmp_path):
    def child(full):
        path, reported = tmp_path / "a.db", []
        tune = partial(ms.tune, SMALL, agent="random", database=path)
        with full(), pytest.raises(ms.InputError, match=r"a\.db: .*full"):
            tune(1)
        with full(room=64 * 1024):
            with pytest.raises(ms.InputError, match=r"a\.db: .*full") as caught:
                tune(1000, on_trial=lambda history: reported.append([r.trace for r in history]))
            assert [record.trace for record in ms.load_records(path)] == reported[-1] != []
        assert caught.value.__notes__ == [f"{len(reported[-1])} finished trials are in {path}"]
        assert tune(len(reported[-1]) + 1).new_trials == 1

    with_disk(child)


@pytest.mark.parametrize("may_mount", [True, False])
def test_a_file_that_does_not_fit_leaves_the_old_one_whole(with_disk, tmp_path, may_mount):
    def child(full):
        database = ms.Database(tmp_path / "a.db")
        database.add(RECORDS[0])
        ms.CostModel().save(tmp_path / "model.json")
        ms.save_records(tmp_path / "archive.json", RECORDS[:1])
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with full(room=4096):
            with pytest.raises(ms.InputError, match=r"model\.json: (No space|File too large)"):
                ms.CostModel.pretrained().save(tmp_path / "model.json")
            with pytest.raises(ms.InputError, match=r"archive\.json: (No space|File too large)"):
                ms.save_records(tmp_path / "archive.json", RECORDS * 9)
            with pytest.raises(ms.InputError, match="full"):
                database.add(*RECORDS[1:])
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        assert [record.id for record in RECORDS[1:]] == [None] * 5

    with_disk(child, may_mount)


def test_measuring_needs_no_room_in_the_temporary_folder(with_disk, tmp_path):
    def child(full):
        os.environ["TMPDIR"], tempfile.tempdir = str(tmp_path), None
        with full():
            (result,) = ms.measure([faults.marked(ms.Schedule(SMALL), faults.RAISES)])
        assert result.detail.endswith("MemoryError")
        assert list(tmp_path.glob("metaschedule-*.lock"))  # where other runs look for it

    with_disk(child)


def test_a_log_that_cannot_be_written_does_not_end_a_run_but_a_result_is_an_error(
    in_children, tmp_path
):
    def child():
        closed, log = os.pipe()
        os.close(closed)
        os.dup2(log, 2)
        arguments = "tune", SMALL, "--agent=random", "--trials=1", f"--database={tmp_path}/a.db"
        assert not command(*arguments)
        os.dup2(os.open(tmp_path / "out", os.O_WRONLY | os.O_CREAT), 1)
        with size_limit(tmp_path):
            assert command("workloads") == "error: cannot write the output: File too large"

    in_children(child)
    assert len(ms.load_records(tmp_path / "a.db")) == 1


def obey_permissions():
    """Root keeps its number, and so can read its Python, but loses its leave to write anywhere."""
    if os.geteuid():
        return
    if sys.platform != "linux":
        pytest.skip("needs an ordinary user, or Linux's capabilities")
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    assert LIBC.capget(header, sets) == 0
    sets[:3] = [each & ~OVERRIDES_PERMISSIONS for each in sets[:3]]
    assert LIBC.capset(header, sets) == LIBC.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0


@pytest.fixture(params=["file", "folder"])
def read_only(request, tmp_path):
    """A database of two trials, a model and an archive. Gives the cause that errors must name."""
    measured = ms.Measurement("ok", 1e-5), ms.Measurement("crash")
    candidate = ms.Candidate(ms.Schedule(SMALL), ms.target("cpu"))
    ms.Database(tmp_path / "a.db").add(*(ms.Record.of(candidate, each) for each in measured))
    ms.CostModel().save(tmp_path / "model.json")
    ms.save_records(tmp_path / "archive.json", RECORDS)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before if request.param == "file" else [tmp_path]:
        path.chmod(0o555)
    yield "it is read-only" if request.param == "file" else "its folder is read-only"
    tmp_path.chmod(0o755)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_is_read_only_is_refused_before_any_work_and_can_still_be_read(
    in_children, read_only, tmp_path, folder
):
    def child():
        obey_permissions()
        os.chdir(tmp_path)
        for attempt in (
            lambda: ms.tune(SMALL, 3, database="a.db"),
            lambda: gym.make("MetaSchedule-v0", database="a.db"),
            lambda: ms.Database("a.db").add(*RECORDS),
            lambda: ms.Database("a.db").save_tasks("net", [(SMALL, 1)]),
            lambda: ms.CostModel.pretrained().save("model.json"),
            lambda: ms.save_records("archive.json", []),
        ):
            with pytest.raises(ms.InputError, match=read_only):
                attempt()
        elsewhere = f"--database={folder}/b.db"
        assert read_only in command("collect", SMALL, elsewhere, "--archive=archive.json")
        assert read_only in command("fit", "missing.json", "--output=model.json")
        assert not faults.journal(folder)
        assert ms.tune(SMALL, 2, database="a.db").failures == {"crash": 1}
        assert ms.best_kernel(SMALL, "a.db").workload == ms.workload(SMALL)
        assert "10.0 µs" in ms.write_report("a.db", folder / "a.html", "cold").read_text()

    in_children(child)


def test_a_read_only_folder_is_named_where_a_database_or_the_lock_would_be_made(
    in_children, tmp_path
):
    def child():
        obey_permissions()
        with pytest.raises(ms.InputError, match="its folder is read-only"):
            ms.Database(tmp_path / "new.db")
        os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path)
        with pytest.raises(ms.MeasurementError, match=r"Permission denied.*TMPDIR"):
            ms.measure([ms.Schedule(SMALL)])

    tmp_path.chmod(0o555)
    in_children(child)


def test_a_database_that_is_removed_is_missed_and_not_made_anew(tmp_path):
    database = ms.Database(tmp_path / "a.db")
    database.path.unlink()
    with pytest.raises(ms.InputError, match="it has been removed"):
        database.add(*RECORDS)
    assert not database.path.exists()


def test_saving_goes_through_a_link_keeps_permissions_and_replaces_only_files(tmp_path):
    real, link, pipe = (tmp_path / name for name in ("real.json", "link.json", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    ms.save_records(link, RECORDS)
    assert len(ms.load_records(real)) == 6 and real.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with pytest.raises(ms.InputError, match="it is not a file"):
        ms.save_records(pipe, RECORDS)
    assert pipe.is_fifo()
