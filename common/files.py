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
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from metaschedule.common.documents import Size, integer, items, members, require_known, string
from metaschedule.common.errors import Error, InputError

PathLike: TypeAlias = str | os.PathLike[str]
SIZE = Size(mebibytes=2048, values=2**26)  # of a file or an array, once it is decompressed
MAX_DICTIONARY = 2**27  # bytes that xz may use; its highest preset needs half
_CHUNK = 2**22
_LARGE = 2**26  # a file past this is measured before more of it is held
_XZ = b"\xfd7zXZ\x00"
_DAMAGE = (
    OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError,
    RecursionError, lzma.LZMAError, zlib.error, Error,
)  # fmt: skip


def _decompressed(file: BinaryIO) -> Iterator[bytes]:
    """`lzma.open` takes no limit on memory, and ignores junk at the end."""
    stream = lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_DICTIONARY)
    while not stream.eof:
        more = file.read(_CHUNK) if stream.needs_input else b""
        if stream.needs_input and not more:
            raise EOFError("it is cut short")
        yield stream.decompress(more, _CHUNK)
    if stream.unused_data or file.read(1):
        raise ValueError("more follows the end of its compressed data")


def _chunks(path: PathLike) -> Iterator[bytes]:
    with Path(path).expanduser().open("rb") as file:
        SIZE.require_bytes(os.fstat(file.fileno()).st_size)
        is_xz = file.peek(len(_XZ)).startswith(_XZ)
        yield from _decompressed(file) if is_xz else iter(partial(file.read, _CHUNK), b"")


def _start(data: bytes | bytearray) -> str:
    return data[:4096].decode(json.detect_encoding(data), "ignore").lstrip()


def _json_text(path: PathLike) -> str:
    data = bytearray()
    for chunk in _chunks(path):
        if not data and _start(chunk)[:1] not in ("", "{"):
            raise InputError("it is a file of another kind")
        if len(data) <= _LARGE < len(data) + len(chunk):
            for total in accumulate(map(len, _chunks(path))):
                SIZE.require_bytes(total)
        data += chunk
    if not data:
        raise InputError("it is empty")
    return data.decode(json.detect_encoding(data))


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
        try:
            text = SIZE.checked(json.dumps(whole, separators=(",", ":"))).encode()
        except InputError as error:
            raise InputError(f"cannot write {path}: {error}") from None
        write_whole(path, lzma.compress(text) if Path(path).suffix.lower() == ".xz" else text)

    @contextmanager
    def read(self, path: PathLike) -> Iterator[dict[str, Any]]:
        """Whatever goes wrong in making sense of the data is put down to the file."""
        try:
            data = SIZE.parsed(_json_text(path))
            if (kind := data.get("kind")) != self.label:
                raise InputError("it is a file of another kind" + f", {kind!r:.60}" * bool(kind))
            require_known("its format", data["format"], self.format)
            yield data
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None) or str(error)
            if isinstance(error, KeyError):
                cause = f"it is damaged: {cause} is missing"
            elif not isinstance(error, Error | OSError):
                cause = f"it is damaged ({type(error).__name__}: {cause})"
            raise InputError(f"cannot load the {self.noun} {path}: {cause}") from None

    def require_writable(self, path: PathLike) -> None:
        """Before long work: it must be writable, and no file of another kind be in the way."""
        path = _writable(path)
        with suppress(*_DAMAGE):
            if not path.exists() or f'"{self.label}"' in _start(next(_chunks(path), b""))[:200]:
                return
        with suppress(InputError), self.read(path):  # its keys may have been sorted
            return
        raise InputError(f"{path} exists, and is no {self.noun}; it is left as it is")


def packed(array: NDArray[Any]) -> dict[str, Any]:
    """Compact, and with zlib's checksum."""
    data = zlib.compress(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return {"shape": list(array.shape), "zlib": base64.b64encode(data).decode()}


def shape_of(data: Any) -> list[int]:
    """Of a packed array."""
    shape = items("an array's shape", members("an array", data, "shape", "zlib")[0], 8)
    return [integer("an array's extent", each, 1, 2**63) for each in shape]


def unpacked(data: Any, dtype: str) -> NDArray[Any]:
    shape, stored = shape_of(data), np.dtype(dtype).newbyteorder("<")
    size, stream = math.prod(shape) * stored.itemsize, zlib.decompressobj()
    if size > SIZE.nbytes:
        raise ValueError(f"an array has the shape {shape}; the limit is {SIZE.mebibytes} MiB")
    rest, raw = base64.b64decode(string("`zlib`", data["zlib"]), validate=True), bytearray()
    for start in range(0, len(rest), 2**12):  # each piece grows at most a thousandfold
        raw += stream.decompress(rest[start : start + 2**12])
        if len(raw) > size or stream.unused_data:
            raise ValueError(f"an array holds more than its shape, {shape}")
    if not stream.eof or len(raw) < size:
        raise ValueError("an array is cut short")
    array: NDArray[Any] = np.frombuffer(raw, stored).astype(dtype, copy=False).reshape(shape)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("an array is not finite")
    return array
