"""Writes an export's files, all or none, and overwrites nothing but an earlier export."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from metaschedule.common.errors import InputError

MARK = "Exported by metaschedule"  # a header and weights start with it; an object has it too
_ELF, _RELOCATABLE = b"\x7fELF", slice(16, 18)


def _is_export(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
        if path.suffix == ".h":
            return start.startswith(f"/* {MARK}".encode())
        if path.suffix == ".weights":
            return start.startswith(f"{MARK}\0".encode())
        is_object = start.startswith(_ELF) and start[_RELOCATABLE] == b"\1\0"
        return is_object and f"\0{MARK} as {path.stem}\0".encode() in file.read()


def _require_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_file() or not _is_export(path):
        raise InputError(f"{path} exists, and is no earlier export; it is left as it is")
    if not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only")


def _put_in_place(staging: Path, paths: list[Path]) -> None:
    """Moves all old files away first, so that a crash cannot pair a header with a wrong object."""
    with ExitStack() as undo:
        for path in filter(os.path.lexists, paths):
            undo.callback(path.replace(staging / f"{path.name}.old").replace, path)
        for path in paths:
            undo.callback((staging / path.name).replace(path).unlink)
        undo.pop_all()


def write_all(
    given: str | os.PathLike[str], contents: Mapping[str, bytes | memoryview]
) -> list[Path]:
    """Writes the files into the folder `given`, which is created if needed."""
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise InputError(f"the folder must be a path, got {given!r}")
    folder = Path(os.path.expanduser(given))
    paths = [folder / name for name in contents]
    try:
        for path in paths:
            _require_replaceable(path)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
            for name, data in contents.items():
                with Path(staging, name).open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file)
            _put_in_place(Path(staging), paths)
    except FileExistsError:
        raise InputError(f"cannot export to {folder}: it is not a folder") from None
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}") from None
    return paths
