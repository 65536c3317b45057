"""Workloads by name: operator strings, the cases of the suite, and datasets."""

from __future__ import annotations

import inspect
import re
import tomllib
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, as_tuple, one_of
from metaschedule.workloads.arguments import arguments_for
from metaschedule.workloads.operators.registry import OPERATORS
from metaschedule.workloads.syntax import Malformed, parse_call, unquoted

MAX_LENGTH = 2000
_STEM = "h=224, w=224, ci=3, co=64, kernel=7, stride=2, padding=3"
SUITE = {  # the shapes of Apache TVM's MetaSchedule benchmarks, under its names for them
    "C1D:0": "conv1d(w=256, ci=64, co=128, kernel=3, stride=2, padding=1)",
    "C2D:0": f"conv2d({_STEM})",
    "C2D:2": "conv2d(h=14, w=14, ci=256, co=256, kernel=3, padding=1)",
    "C3D:0": f"conv3d(d=16, {_STEM})",
    "CAP:0": "capsule_conv2d(h=16, w=16, ci=32, co=32, kernel=3, stride=2, padding=1)",
    "CBR:0": f"conv_bn_relu({_STEM})",
    "DEP:0": "depthwise_conv2d(h=112, w=112, c=32, kernel=3, padding=1)",
    "DIL:0": f"conv2d({_STEM}, dilation=2)",
    "GMM:0": "batch_matmul(b=1, m=128, n=128, k=128)",
    "GMM:3": "batch_matmul(b=1, m=1024, n=1024, k=1024)",
    "GRP:0": "conv2d(h=56, w=56, ci=64, co=128, kernel=3, stride=2, padding=1, groups=4)",
    "NRM:0": "norm(m=256, n=256)",
    "SFM:0": "softmax(m=256, n=256)",
    "T2D:0": "conv2d_transpose(h=4, w=4, ci=512, co=256, kernel=4, stride=2, padding=1)",
    "TBG:0": "attention_scores(b=1, length=128, heads=12, d=64)",
}
SPLITS, VERSION = ("train", "validation", "test"), 1  # a bare name means the latest version
DATASETS = ("suite", *SPLITS, *(f"{split}-v{n + 1}" for n in range(VERSION) for split in SPLITS))
Workloads: TypeAlias = Workload | str | Sequence[Workload | str]


def _as_written(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_written, value))}{',' * (len(value) == 1)})"
    return value.lower() if isinstance(value, str) and value.isidentifier() else repr(value)


def _with_constants(plain: Workload, given: Any) -> Workload:
    """Applies the argument `constant=B` or `constant=(W, bias)`, which every operator takes."""
    result = plain.with_constants(*as_tuple(given))
    names = [result.names[tensor] for tensor in result.constants]
    listed = ", ".join(name if name.isidentifier() else repr(name) for name in names)
    start = plain.name.removesuffix(")")
    start += "" if start.endswith("(") else ", "
    result.name = f"{start}constant={listed if len(names) == 1 else f'({listed})'})"
    return result


def _call(text: str) -> Workload:
    try:
        call = parse_call(text)
    except Malformed as cause:
        raise InputError(
            f"malformed workload {text!r}: {cause}; "
            "expected the like of 'matmul(m=64, n=64, k=64)' or 'C2D:0'"
        ) from None
    if call.name in DATASETS and "(" not in text:
        raise InputError(f"{text} is a dataset; name one workload, such as C2D:0")
    name = one_of("operator", call.name, sorted(OPERATORS))
    signature = inspect.signature(OPERATORS[name])
    args, keywords = arguments_for(call, signature)
    constants = None if "constant" in signature.parameters else keywords.pop("constant", None)
    try:
        signature.bind_partial(*args, **keywords)
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise InputError(f"{name}: {error}; it takes {', '.join(signature.parameters)}") from None
    result = OPERATORS[name](*args, **keywords)
    if not result.name.startswith(f"{name}("):
        result.name = f"{name}({', '.join(f'{k}={_as_written(v)}' for k, v in given.items())})"
    return result if constants in (None, ()) else _with_constants(result, constants)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Workload:
    if len(text) > MAX_LENGTH:
        raise InputError(f"a workload string has {len(text)} characters; the limit is {MAX_LENGTH}")
    text = unquoted(" ".join(text.removeprefix("\ufeff").split()))
    if ":" not in text or "(" in text:
        return _call(text)
    case = one_of("case of the suite", text, SUITE)
    result = _call(SUITE[case])
    result.name = case
    return result


def as_workload(given: Workload | str) -> Workload:
    """Returns the workload that a string names.

    The string is parsed, never evaluated. Letter case and spaces do not matter, and values may be
    written as in `kernel=3x3`, `m=1,024`, `m=1e3` or `transpose_a=yes`.

    Args:
        given: An operator call such as `"matmul(m=64, n=64, k=64)"`, or a case of the benchmark
            suite such as `"C2D:0"`. A `Workload` is returned as it is.

    Raises:
        InputError: If the string is malformed, or its operator or an argument is invalid.
    """
    if isinstance(given, str):
        return _parse(given)
    if not isinstance(given, Workload):
        raise InputError(f"expected a Workload or its string, got {type(given).__name__}")
    return given


@cache
def networks(name: str) -> dict[str, list[str]]:
    """The workload strings of a dataset, by the network that they come from."""
    split, _, version = one_of("dataset", name, DATASETS).partition("-v")
    if split == "suite":
        return {"suite": list(SUITE)}
    text = Path(__file__).with_name(f"datasets-v{version or VERSION}.toml").read_text("utf-8")
    return dict(tomllib.loads(text)[split])


def dataset(given: Workloads) -> list[Workload]:
    """Returns the list of workloads in a dataset.

    Args:
        given: `"train"`, `"validation"`, `"test"` or `"suite"`. A suffix, as in `"train-v1"`, pins
            a split's version. It may also be a workload or its string, or a list of those.

    Raises:
        InputError: If the name is unknown, the list is empty, or a workload's string is invalid.
    """
    if isinstance(given, str):
        word = unquoted(given.removeprefix("\ufeff").strip()).lower()
        if re.fullmatch(r"[a-z]+(-v\d+)?", word) and word not in OPERATORS:
            given = [text for texts in networks(word).values() for text in texts]
    if not (members := as_tuple(given)):
        raise InputError("the list of workloads is empty")
    return [as_workload(each) for each in members]
