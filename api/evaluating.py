"""`evaluate_model`: how well a cost model ranks measured schedules."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.target import Target
from metaschedule.common.documents import word
from metaschedule.common.errors import InputError, one_of
from metaschedule.common.files import PathLike
from metaschedule.cost_model.held_out import SPLITS, held_out_records
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.archive import load_records
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.space.candidate import Candidate
from metaschedule.workloads.compiling import Schedule


class ModelScores(NamedTuple):
    """A cost model's scores, as means over groups: one workload's records on one target.

    Attributes:
        pairwise: The share of pairs of schedules that it puts in their true order. A tie between
            its predictions counts half, so guessing scores 0.5.
        top1: The true speed of its favourite, over that of the fastest schedule.
        top5: The same for the fastest of its five favourites.
        groups: How many groups there are.
        records: How many records they hold.
    """

    pairwise: float
    top1: float
    top5: float
    groups: int
    records: int


def pairwise_accuracy(predicted: Array, true: Array) -> float:
    """The share of pairs with different true times that are predicted in order. A tie is half."""
    right = pairs = 0.0
    for guess, seconds in zip(predicted, true, strict=True):
        slower = predicted[true > seconds]
        right += np.count_nonzero(slower > guess) + np.count_nonzero(slower == guess) / 2
        pairs += len(slower)
    return right / pairs


def _top_score(predicted: Array, true: Array, count: int) -> float:
    """Among equal predictions the slowest comes first, so the records' order cannot help."""
    return float(true.min() / true[np.lexsort((-true, predicted))[:count]].min())


def _predictions(model: CostModel, records: Sequence[Record]) -> Array:
    """The model is shown candidates, which do not hold their times."""
    candidates = [
        Candidate(Schedule.from_json(e.workload, e.trace), e.target, dict(e.decisions))
        for e in records
    ]
    given = model.predict(candidates)
    try:
        seconds = np.asarray(given, float)
    except (TypeError, ValueError):
        raise InputError(f"predict must return numbers, got {type(given).__name__}") from None
    if seconds.shape != (len(records),):
        raise InputError(
            f"predict must return one time for each of {len(records)} candidates, "
            f"got the shape {seconds.shape}"
        )
    if np.isnan(seconds).any():
        raise InputError(f"predict returned NaN for a schedule of {records[0].workload.name}")
    return seconds


def _names_split(text: str) -> bool:
    """A bare word that names no file is taken for a split, so that its error lists the splits."""
    return word(text) in SPLITS or not ({".", os.sep} & set(text) or os.path.exists(text))


def _groups(records: Iterable[Record], rules: str | None) -> list[list[Record]]:
    given = list(records) if isinstance(records, Iterable) else [records]
    if odd := [each for each in given if not isinstance(each, Record)]:
        raise InputError(f"expected a split's name, a path or records, got {type(odd[0]).__name__}")
    if rules is not None and given:
        rules = one_of("rule set of these records", rules, dict.fromkeys(e.rules for e in given))
    groups: dict[object, list[Record]] = {}
    for record in given:
        if record.is_clean and rules in (None, record.rules):
            groups.setdefault((record.workload, record.target), []).append(record)
    found = [own for own in groups.values() if len({each.seconds for each in own}) > 1]
    if not found:
        raise InputError("nothing can be ranked: no workload has two clean and different times")
    return found


def evaluate_model(
    model: ModelSource = "pretrained",
    records: PathLike | Iterable[Record] = "test",
    rules: str | None = None,
    target: Target | str | None = None,
) -> ModelScores:
    """Scores a cost model on measured schedules. Nothing is timed, so every machine agrees.

    Args:
        model: `"pretrained"`, `"cold"`, a path, or any object whose `predict(candidates)` returns
            a number for each, the least for the fastest. It learns nothing here.
        records: `"test"` for the shipped records of the test split, or else a database, an archive
            or a list. Those that failed or were disturbed are left out.
        rules: Only the records of this rule set count. By default that is `"default"` for the
            shipped records, which also have `"legacy"` and `"open"` ones, and otherwise all count.
        target: Selects the shipped records of a CPU or of a GPU. By default it is the own
            target of a `CostModel` or of its file, and else a CPU.

    Returns:
        The pairwise accuracy, and the top-1 and top-5 scores.

    Raises:
        InputError: An argument is invalid, or `predict` does not return a number for each.
    """
    if isinstance(model, str | os.PathLike) and word(model) not in ("pretrained", "cold"):
        model = CostModel.load(model)
    if isinstance(records, str) and _names_split(records):
        own = model.target if isinstance(model, CostModel) else "cpu"
        records, rules = held_out_records(records, target or own), rules or "default"
    elif isinstance(records, str | os.PathLike):
        records = load_records(records)
    groups, scores = _groups(records, rules), []
    model = as_cost_model(model, groups[0][0].target)
    for group in groups:
        pair = _predictions(model, group), np.array([each.seconds for each in group])
        scores.append([pairwise_accuracy(*pair), _top_score(*pair, 1), _top_score(*pair, 5)])
    pairwise, top1, top5 = np.mean(scores, 0).tolist()
    return ModelScores(pairwise, top1, top5, len(groups), sum(map(len, groups)))
