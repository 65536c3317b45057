"""`PARSER_FUZZ_SCALE=100 PARSER_FUZZ_SEED=1 pytest tests/parsers/test_fuzz.py` is a long run."""

import json
import lzma
import os
import sqlite3
from contextlib import closing, suppress

import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from parsers import readers, samples
from parsers.mutation import ODD, dice, examples, spoiled_call, spoiled_file, spoiled_json


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: None)
        yield tmp_path_factory.mktemp("fuzz") / "file"


def note(result):
    """`--hypothesis-show-statistics` gives the shares."""
    event("refused" if result is None else "accepted")


def written(path, content):
    path.write_bytes(content)
    return path


def spoiled(samples):
    return dice.map(lambda rng: spoiled_json(rng, rng.choice(samples())))


def test_the_samples_are_accepted(path):
    assert all(map(readers.string, samples.STRINGS))
    assert all(readers.definition(json.dumps(each)) for each in samples.definitions())
    assert all(readers.trace(w, target, json.dumps(data)) for w, target, data in samples.traces())
    assert all(readers.target(json.dumps(each)) for each in samples.targets())
    assert len(readers.records(samples.database(path))) == 4
    assert len(readers.records(written(path, json.dumps(samples.archive()).encode()))) == 2
    assert readers.model(written(path, json.dumps(samples.model()).encode())).prior
    assert readers.policy(written(path, json.dumps(samples.policy()).encode()))


@examples(300)
@given(dice.map(lambda rng: spoiled_call(rng, rng.choice(samples.STRINGS), samples.WORDS)))
def test_workload_strings(text):
    note(readers.string(text))


@examples(200)
@given(spoiled(samples.definitions))
def test_definitions(text):
    note(readers.definition(text))


def _spoiled_trace(rng):
    workload, target, data = rng.choice(samples.traces())
    return workload, target, spoiled_json(rng, data)


@examples(300)
@given(dice.map(_spoiled_trace))
def test_traces(case):
    note(readers.trace(*case))


@examples(100)
@given(spoiled(samples.targets))
def test_targets(text):
    note(readers.target(text))


@examples(80)
@given(spoiled(lambda: [samples.archive()]))
def test_archives(path, text):
    note(readers.records(written(path, text)))


@examples(20)
@given(dice)
def test_compressed_archives(path, rng):
    """A checksum guards all of it."""
    raw = lzma.compress(json.dumps(samples.archive()).encode(), preset=0)
    damaged = spoiled_file(rng, raw)
    assert (readers.records(written(path, damaged)) is None) == (damaged != raw)


@examples(40)
@given(spoiled(lambda: [samples.model()]))
def test_models(path, text):
    note(readers.model(written(path, text)))


@examples(80)
@given(spoiled(lambda: [samples.policy()]))
def test_policies(path, text):
    note(readers.policy(written(path, text)))


@examples(40)
@given(dice)
def test_rows_of_a_database(path, rng):
    with closing(sqlite3.connect(samples.database(path))) as db, db:
        table = rng.choice(["records", "records", "workloads", "targets"])
        rows = db.execute(f"SELECT rowid, * FROM {table}")
        row, n = rng.choice(rows.fetchall()), rng.randrange(1, len(rows.description))
        new = rng.choice([b"\xff", *(each for each in ODD if not isinstance(each, list | dict))])
        if str(row[n]).startswith("{") and rng.random() < 0.8:
            new = spoiled_json(rng, json.loads(row[n])).decode(errors="replace")
        update = f"UPDATE {table} SET {rows.description[n][0]} = ? WHERE rowid = ?"
        with suppress(sqlite3.IntegrityError, OverflowError, UnicodeError):
            db.execute(update, (new, row[0]))
    found = readers.records(path)
    assert found is None or len(found) == 4
    note(found)


@examples(40)
@given(dice)
def test_bytes_of_a_database(path, rng):
    note(readers.records(written(path, spoiled_file(rng, samples.database(path).read_bytes()))))


@examples(30)
@given(st.binary() | st.binary().map(b'{"'.__add__))
def test_raw_bytes(path, raw):
    readers.string(raw.decode(errors="surrogateescape"))
    assert readers.definition(raw) is readers.target(raw) is None
    assert readers.trace("GMM:0", "x86-avx2", raw) is None
    for reader in (readers.records, readers.model, readers.policy):
        assert reader(written(path, raw)) is None
