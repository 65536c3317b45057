"""The cost models of a comparison in which nothing is timed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.cost_model.features.rows import Scorable
from metaschedule.cost_model.model import CostModel, teach
from metaschedule.cost_model.records.record import Record

BITS = 32  # of a prediction that are kept


class Portable:
    """Rounds a model's predictions, since processors differ in the last bit of `exp` and `log`.

    The model stays frozen unless it `learns`.
    """

    def __init__(self, model: CostModel, learns: bool) -> None:
        self.model, self.learns = model, learns

    def predict(self, candidates: Iterable[Scorable]) -> Array:
        fractions, exponents = np.frexp(np.asarray(self.model.predict(candidates), float))
        return np.asarray(np.ldexp(np.rint(fractions * 2**BITS), exponents - BITS))

    def update(self, records: Sequence[Record]) -> None:
        if self.learns:
            teach(self.model, records)
