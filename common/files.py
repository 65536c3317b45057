"""Files of JSON that name their kind and format. They are data: reading one never runs code."""

from __future__ import annotations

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
from typing import Annotated, Any, BinaryIO, NamedTuple, TypeAlias, TypeVar

import numpy as np
from filelock import FileLock, Timeout
from msgspec import Meta
from numpy.typing import NDArray

from metaschedule.common import documents
from metaschedule.common.documents import Document, Size
from metaschedule.common.errors import Error, InputError

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
SIZE = Size(mebibytes=2048, values=2**26)  # of a file or an array, once it is decompressed
MAX_DICTIONARY = 2**27  # bytes that xz may use; its highest preset needs half
_CHUNK = 2**22
_PIECE = 2**12  # of an array's compressed bytes; each piece grows at most a thousandfold
_LARGE = 2**26  # bytes past which a file's whole size is checked before more of it is kept
_XZ = b"\xfd7zXZ\x00"
_DAMAGE = (
    OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError,
    RecursionError, lzma.LZMAError, zlib.error, Error,
)  # fmt: skip


def _decompressed(file: BinaryIO) -> Iterator[bytes]:
    """Decompresses xz. Unlike `lzma.open`, it limits memory and refuses junk at the end."""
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
    """Why a file cannot be changed safely, or None. That needs a second file in its folder."""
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
    """Writes a file atomically: after a crash it is either complete or as it was."""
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
    """A kind of JSON file, which begins with the keys `kind` and `format`."""

    noun: str
    format: int  # the one that this release writes

    @property
    def label(self) -> str:
        return f"metaschedule {self.noun}"

    def write(self, path: PathLike, contents: object) -> None:
        """Writes a struct or a dict. The file is compressed if its name ends in `.xz`."""
        whole = {"kind": self.label, "format": self.format, **documents.plain(contents)}
        try:
            text = SIZE.checked(documents.dumps(whole)).encode()
        except InputError as error:
            raise InputError(f"cannot write {path}: {error}") from None
        write_whole(path, lzma.compress(text) if Path(path).suffix.lower() == ".xz" else text)

    @contextmanager
    def read(self, path: PathLike, declared: type[T]) -> Iterator[T]:
        """Yields the file's contents. An error in the block is reported as the file's fault."""
        try:
            data = SIZE.parsed(_json_text(path))
            if (kind := data.get("kind")) != self.label:
                raise InputError("it is a file of another kind" + f", {kind!r:.60}" * bool(kind))
            documents.require_known_format(data, self.format)
            data = documents.convert(data, declared)  # which frees the parsed form
            yield data
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None) or str(error)
            if isinstance(error, KeyError):
                cause = f"it is damaged: {cause} is missing"
            elif not isinstance(error, Error | OSError):
                cause = f"it is damaged ({type(error).__name__}: {cause})"
            raise InputError(f"cannot load the {self.noun} {path}: {cause}") from None

    def is_kind_of(self, path: PathLike) -> bool:
        """Whether a file says that it is of this kind. It may still be damaged."""
        with suppress(*_DAMAGE):
            if f'"{self.label}"' in _start(next(_chunks(path), b""))[:200]:
                return True
        with suppress(InputError), self.read(path, object):  # its keys may have been sorted
            return True
        return False

    def require_writable(self, path: PathLike) -> None:
        """Raises if the path is not writable, or if a file of another kind is there."""
        path = _writable(path)
        if os.path.exists(path) and not self.is_kind_of(path):
            raise InputError(f"{path} exists, and is no {self.noun}; it is left as it is")


class Packed(Document):
    """A stored array: its little-endian bytes, compressed by zlib, which adds a checksum."""

    shape: Annotated[list[Annotated[int, Meta(ge=1, le=2**63 - 1)]], Meta(max_length=8)]
    zlib: bytes

    @staticmethod
    def of(array: NDArray[Any]) -> Packed:
        raw = array.astype(array.dtype.newbyteorder("<")).tobytes()
        return Packed(list(array.shape), zlib.compress(raw))

    def unpack(self, dtype: str) -> NDArray[Any]:
        """Raises `ValueError` unless the bytes are a finite array of exactly the stored shape."""
        shape, stored = self.shape, np.dtype(dtype).newbyteorder("<")
        size = math.prod(shape) * stored.itemsize
        if size > SIZE.nbytes:
            raise ValueError(f"an array has the shape {shape}; the limit is {SIZE.mebibytes} MiB")
        stream, raw = zlib.decompressobj(), bytearray()
        for start in range(0, len(self.zlib), _PIECE):
            raw += stream.decompress(self.zlib[start : start + _PIECE])
            if len(raw) > size or stream.unused_data:
                raise ValueError(f"an array holds more than its shape, {shape}")
        if not stream.eof or len(raw) < size:
            raise ValueError("an array is cut short")
        array: NDArray[Any] = np.frombuffer(raw, stored).astype(dtype, copy=False).reshape(shape)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError("an array is not finite")
        return array
