"""Files that are made once for a machine, and kept in the user's cache folder."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir

import platformdirs
from filelock import FileLock

KEPT_FILES = 16  # of each suffix; the oldest go first


def sealed(data: bytes) -> bytes:
    return hashlib.sha256(data).digest() + data


def _stored(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    with suppress(OSError):
        data = path.read_bytes()
        return data[32:] if sealed(data[32:]) == data else None
    return None


def _folders() -> Iterator[Path]:
    """The user's cache, and then a temporary folder, if nobody else can have put code in that."""
    yield Path(os.environ.get("METASCHEDULE_CACHE") or platformdirs.user_cache_path("metaschedule"))
    with suppress(OSError):
        spare = Path(gettempdir(), f"metaschedule-{os.getuid()}.cache")
        spare.mkdir(0o700, exist_ok=True)
        found = spare.lstat()
        if found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o77:
            yield spare


def cached(name: str, make: Callable[[], bytes], on_miss: Callable[[], object] = tuple) -> bytes:
    """Returns the contents of a file in the cache, which `make` gives if there is none yet.

    Processes that start together make it once. Where nothing can be written, each makes its own.
    """
    data = None
    for folder in _folders():
        if data := _stored(folder / name):
            return data
    on_miss()
    for path in (folder / name for folder in _folders()):
        with suppress(OSError, NotImplementedError):  # the latter where files cannot be locked
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(path.with_suffix(".lock"), timeout=300):
                if stored := _stored(path):
                    return stored
                path.write_bytes(sealed(data := data or make()))
                alike = sorted(path.parent.glob(f"*{path.suffix}"), key=os.path.getmtime)
                for old in alike[:-KEPT_FILES]:
                    old.unlink()
                    old.with_suffix(".lock").unlink(missing_ok=True)
                return data
    return data or make()
