"""Reads an ONNX file. Weights in other files are checked at once, and read only if needed."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner, numpy_helper

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError
from metaschedule.common.files import PathLike

OLDEST_OPSET = 7  # before it, broadcasting had other rules
MAX_BYTES = 2**31  # protobuf's own limit


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (each.t for each in node.attribute if each.HasField("t"))
        for inner in subgraphs(node):
            yield from _tensors(inner)


def _parsed(path: Path) -> onnx.ModelProto:
    if path.exists() and not path.is_file():
        raise InputError("it is not a file")
    if not 0 < (size := path.stat().st_size) < MAX_BYTES:
        raise InputError("it is over ONNX's limit of 2 GiB" if size else "it is empty")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, and not an ONNX model; run `git lfs pull`")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        begins_well = data[0] == 0x08 and data[1:2] < b"\x20"  # the field of the IR's version
        raise InputError("it is truncated or damaged" if begins_well else "it is not an ONNX model")
    try:
        return inliner.inline_local_functions(model, True) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"its functions cannot be expanded: {error}") from None


class ModelFile:
    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"expected the path of an ONNX file, got {type(path).__name__}")
        self.path = Path(path).expanduser().absolute()
        try:
            self.model = _parsed(self.path)
            imports = self.model.opset_import
            self.opsets = {
                e.domain.removeprefix("ai.onnx") and e.domain: e.version for e in imports
            }
            self._check_opset()
            for tensor in _tensors(self.model.graph):
                if tensor.data_location == tensor.EXTERNAL:
                    self._place(tensor)
        except (OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"cannot read the model {os.fspath(path)}: {cause}") from None

    def _check_opset(self) -> None:
        opset, newest = self.opsets.setdefault("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
        if opset < OLDEST_OPSET:
            raise InputError(
                f"its opset is {opset}, and the oldest that is read is {OLDEST_OPSET}; "
                "onnx.version_converter can raise it"
            )
        if opset > newest:
            raise InputError(f"its opset is {opset}, and this onnx package ends at {newest}")

    def _place(self, tensor: onnx.TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of external data.

        A download cache links the model and its data into one other folder, so that counts too.
        """
        entries = {each.key: each.value for each in tensor.external_data}
        location = str(entries.get("location", ""))
        what = f"the external data of {tensor.name!r}, {location!r},"
        file = (self.path.parent / location).resolve()
        folders = self.path.parent.resolve(), self.path.resolve().parent
        climbs = os.path.normpath(location).split(os.sep)[0] in ("", os.pardir)
        if climbs or not any(map(file.is_relative_to, folders)):
            raise InputError(f"{what} is outside the model's folder")
        if not file.is_file():
            raise InputError(f"{what} is missing; it belongs in {self.path.parent}")
        bounds = [str(entries.get(key, 0)).strip() for key in ("offset", "length")]
        if not all(each.isdecimal() for each in bounds):
            raise InputError(f"{what} has a bad offset or length: {bounds}")
        offset, length = map(int, bounds)
        if not length and tensor.data_type in onnx.helper.get_all_tensor_dtypes():
            width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            length = math.prod(tensor.dims) * width
        if offset + length > (size := file.stat().st_size):
            raise InputError(f"{what} is truncated: it has {size:,} of {offset + length:,} bytes")
        return file, offset, length

    def array(self, tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location == tensor.EXTERNAL:
                path, offset, length = self._place(tensor)
                with path.open("rb") as file:
                    file.seek(offset)
                    data = file.read(length)
                return numpy_helper.to_array(
                    onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
                )
            return numpy_helper.to_array(tensor)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"cannot read {tensor.name!r} of {self.path}: {error}") from None
