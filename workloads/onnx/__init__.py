"""From an ONNX model to tasks. The `onnx` package is imported only when a model is read.

| module | job |
| --- | --- |
| `loading` | reads the file, and checks its external data |
| `resolving`, `folding` | give every value a shape, and fold whatever is constant |
| `expanding` | replaces an operator by the function body that ONNX defines it with |
| `quantized` | spells out a quantised model's nodes around products of integers |
| `operators` | says what each node computes, in `views` |
| `fusion` | chooses the values that lie in memory; each is the output of one step |
| `chains` | finds the steps that are better run as one, such as those of an attention |
| `diagonals` | shrinks a chain's causal mask to one value for each diagonal |
| `building` | makes a step's workload |
| `finding` | runs all of the above, and merges equal steps into tasks |
| `surroundings` | tells a large model's tasks that their weights are cold, and finite |
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec

from metaschedule.common.errors import InputError, true_or_false
from metaschedule.common.files import PathLike
from metaschedule.workloads.onnx.model_tasks import ModelTasks


def tasks_from_onnx(
    path: PathLike,
    dims: Mapping[str, int] | None = None,
    channels_last: bool = True,
    chains: bool = True,
) -> ModelTasks:
    """Splits an ONNX model into tuning tasks: its distinct fused subgraphs.

    Args:
        path: The model's file.
        dims: The extent of each symbolic dimension of the model's inputs, by name.
        channels_last: Whether images that pass from one task to another have their channels
            last, which is faster. The model's own inputs and outputs keep ONNX's layout.
        chains: Whether a chain of contractions, such as an attention, is one task, which a CPU can
            compute block by block. Otherwise each contraction has a task of its own.

    Returns:
        A sequence of tasks, each with its `workload` and the `count` of its runs in a forward pass.
            Nodes that no task can hold are listed in its `uncovered`.

    Raises:
        InputError: If the `onnx` package is missing, the model is unreadable or invalid, or a
            symbolic dimension is left unset.
    """
    if find_spec("onnx") is None:
        raise InputError("reading an ONNX model needs: pip install 'metaschedule-gym[onnx]'")
    from metaschedule.workloads.onnx.finding import find_tasks
    from metaschedule.workloads.onnx.surroundings import with_surroundings

    dims = {} if dims is None else dims
    unchained = partial(tasks_from_onnx, path, dims, channels_last, chains=False)
    joins = true_or_false("chains", chains)
    return with_surroundings(find_tasks(path, dims, channels_last, unchained if joins else None))
