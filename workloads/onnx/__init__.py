"""From an ONNX model to tasks. Only a call needs the `onnx` package.

| module | job |
| --- | --- |
| `loading` | reads the file, and checks its external data |
| `resolving`, `folding` | give every value a shape, and fold whatever is constant |
| `expanding` | replaces an operator by the function body that ONNX defines it with |
| `operators` | says what each node computes, in `views` |
| `fusion` | chooses the values that lie in memory; each is the output of one step |
| `building` | makes a step's workload |
| `finding` | runs those, and merges equal steps into tasks |
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec

from metaschedule.common.errors import InputError
from metaschedule.common.files import PathLike
from metaschedule.workloads.onnx.model_tasks import ModelTasks


def tasks_from_onnx(
    path: PathLike, dims: Mapping[str, int] | None = None, channels_last: bool = True
) -> ModelTasks:
    """The distinct fused subgraphs of a model, each with its `workload` and its `count`.

    Args:
        dims: the extent of each symbolic dimension of the model's inputs.
        channels_last: whether images that pass from one task to another have their channels
            last, which is faster. The model's own inputs and outputs are always as ONNX has them.
    """
    if find_spec("onnx") is None:
        raise InputError("reading an ONNX model needs: pip install 'metaschedule-gym[onnx]'")
    from metaschedule.workloads.onnx.finding import find_tasks

    return find_tasks(path, {} if dims is None else dims, channels_last)
