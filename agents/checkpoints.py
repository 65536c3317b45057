"""What both kinds of training share: a torch learner's state as JSON, which holds no pickle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from metaschedule.common.documents import Count
from metaschedule.common.errors import InputError
from metaschedule.common.files import Packed


class TrainingState(Struct):
    """The key `training`, which makes a policy's file a checkpoint."""

    steps: Count
    network: dict[str, Packed]
    optimizer: list[dict[str, Packed]]
    task: dict[str, Any]  # what a run must share with this one, to resume from it

    def require_task(self, task: Mapping[str, Any]) -> None:
        if other := [key for key, each in task.items() if self.task.get(key) != each]:
            raise InputError(f"its run differs in {', '.join(other)}; use another folder")

    def restore(
        self, network: torch.nn.Module, optimizer: torch.optim.Optimizer, keys: Sequence[str]
    ) -> None:
        """Raises `ValueError` unless the state fits. The optimizer has `keys` for each weight."""
        try:
            network.load_state_dict(_tensors(self.network))
        except RuntimeError as error:
            raise ValueError(error) from None
        moments = dict(enumerate(map(_tensors, self.optimizer)))
        shapes = [each.shape for each in network.parameters()] if moments else []
        wanted = [{key: () if key == "step" else shape for key in keys} for shape in shapes]
        if [{key: e.shape for key, e in each.items()} for each in moments.values()] != wanted:
            raise ValueError("its optimizer's state does not fit the network")
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def _tensors(data: Mapping[str, Packed]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(each.unpack("float32")) for name, each in data.items()}


def _packed(state: Mapping[str, torch.Tensor]) -> dict[str, Packed]:
    return {name: Packed.of(each.numpy()) for name, each in state.items()}


def learner_state(
    network: torch.nn.Module, optimizer: torch.optim.Optimizer, path: Path
) -> dict[str, Any]:
    """The fields `network` and `optimizer`, for the checkpoint at `path`."""
    if not all(each.half().isfinite().all() for each in network.parameters()):
        raise InputError(f"training has diverged; {path} is left as it was")
    moments = optimizer.state_dict()["state"].values()
    return {"network": _packed(network.state_dict()), "optimizer": list(map(_packed, moments))}


@contextmanager
def one_thread() -> Iterator[None]:
    """The matrices are too small to share."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
