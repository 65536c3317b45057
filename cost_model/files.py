"""Files of JSON that name their kind and format. They are data: reading one never runs code."""

from __future__ import annotations

import base64
import json
import lzma
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from filelock import FileLock, Timeout

from metaschedule.codegen.errors import Error, InputError
from metaschedule.codegen.language.dtypes import Array

PathLike: TypeAlias = str | os.PathLike[str]
MAX_BYTES = 2**31  # of a file or an array, once it is decompressed
_XZ = b"\xfd7zXZ\x00"
_DAMAGE = (
    OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError,
    RecursionError, lzma.LZMAError, zlib.error, Error,
)  # fmt: skip


def _contents(path: PathLike, limit: int) -> bytes:
    with (
        Path(path).expanduser().open("rb") as file,
        lzma.LZMAFile(file) if file.peek(len(_XZ)).startswith(_XZ) else file as stream,
    ):
        data = bytearray()
        while len(data) < limit and (chunk := stream.read(min(limit, 2**22))):
            data += chunk
        return bytes(data)


def why_unwritable(path: Path) -> str | None:
    """What is in the way of changing a file safely, which takes another file beside it."""
    path = Path(os.path.realpath(path))
    if not os.path.isdir(path.parent):
        return f"there is no folder {path.parent}"
    if os.path.exists(path) and not path.is_file():
        return "it is not a file"
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return "it is read-only"
    return None if os.access(path.parent, os.W_OK | os.X_OK) else "its folder is read-only"


def _writable(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if cause := why_unwritable(path):
        raise InputError(f"cannot write {path}: {cause}")
    return path


def write_whole(path: PathLike, data: bytes) -> None:
    """The file is either as it was or complete, whenever the process or the machine stops."""
    real = Path(os.path.realpath(_writable(path)))
    try:
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".writing-") as folder:
            with (new := Path(folder, "file")).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file)
            if real.exists():
                shutil.copymode(real, new)
            new.replace(real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def output_folder(path: PathLike) -> Iterator[Path]:
    """Makes the folder, and keeps other runs out of it meanwhile."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"another run is using the folder {path}") from None
    except OSError as error:
        raise InputError(f"cannot use the folder {path}: {error.strerror}") from None
    with held:
        yield folder


class Kind(NamedTuple):
    noun: str
    format: int  # the one that this release writes

    @property
    def label(self) -> str:
        return f"metaschedule {self.noun}"

    def write(self, path: PathLike, data: dict[str, Any]) -> None:
        """A name that ends in `.xz` gets compressed."""
        whole = {"kind": self.label, "format": self.format, **data}
        text = json.dumps(whole, separators=(",", ":")).encode()
        write_whole(path, lzma.compress(text) if Path(path).suffix == ".xz" else text)

    @contextmanager
    def read(self, path: PathLike) -> Iterator[dict[str, Any]]:
        """Whatever goes wrong in making sense of the data is put down to the file."""
        try:
            text = _contents(path, MAX_BYTES)
            if not text.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
                raise InputError("it is a file of another kind" if text else "it is empty")
            data = json.loads(text)
            if data.get("kind") != self.label:
                raise InputError("it is a file of another kind")
            if data["format"] > self.format:
                raise InputError(f"its format, {data['format']}, is from a newer release")
            yield data
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None) or str(error)
            if not isinstance(error, Error | OSError):
                cause = f"it is damaged ({type(error).__name__}: {cause})"
            raise InputError(f"cannot load the {self.noun} {path}: {cause}") from None

    def require_writable(self, path: PathLike) -> None:
        """Before long work: it must be writable, and no file of another kind be in the way."""
        path = _writable(path)
        try:
            if not path.exists() or f'"{self.label}"'.encode() in _contents(path, 200):
                return
        except _DAMAGE:
            pass
        raise InputError(f"{path} exists, and is no {self.noun}; it is left as it is")


def packed(array: Array) -> dict[str, Any]:
    """Compact, and with zlib's checksum."""
    data = zlib.compress(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return {"shape": array.shape, "zlib": base64.b64encode(data).decode()}


def unpacked(data: dict[str, Any], dtype: str) -> Array:
    shape, stored = data["shape"], np.dtype(dtype).newbyteorder("<")
    size, stream = math.prod(map(int, shape)) * stored.itemsize, zlib.decompressobj()
    if not 0 < size < MAX_BYTES:
        raise ValueError(f"an array has the shape {shape}")
    raw = stream.decompress(base64.b64decode(data["zlib"], validate=True), size + 1)
    array: Array = np.frombuffer(raw, stored).astype(dtype).reshape(shape)
    if not stream.eof or not np.isfinite(array).all():
        raise ValueError("an array is cut short, or not finite")
    return array
