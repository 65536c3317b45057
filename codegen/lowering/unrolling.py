"""Which loops the CPU back end unrolls, and which partial results it keeps in registers.

Lowering follows these rules, and the features and the search space predict the code by them. Each
is a pure function of integers.
"""

from __future__ import annotations

from metaschedule.common.native.marks import compiled

MAX_ACCUMULATORS = 64
MAX_UNROLLED_VECTORS = 8
MIN_FOLD, MAX_FOLD = 4, 128


@compiled
def vector_count(extent: int, lanes: int) -> int:
    """The vectors that cover a vectorized loop. The last may be partly full."""
    return -(-extent // lanes)


@compiled
def unrolls_vectors(extent: int, lanes: int) -> bool:
    """Whether a vectorized loop becomes straight code. A longer one stays a loop over vectors."""
    return vector_count(extent, lanes) <= MAX_UNROLLED_VECTORS


@compiled
def vector_copies(extent: int, lanes: int) -> int:
    """The copies of its body that a vectorized loop leaves in the code."""
    return vector_count(extent, lanes) if unrolls_vectors(extent, lanes) else 1


@compiled
def most_vector_copies(extent: int, lanes: int) -> int:
    """The most copies of its body that any part of a loop leaves, if that part is vectorized."""
    return min(vector_count(extent, lanes), MAX_UNROLLED_VECTORS)


@compiled
def unrolled_copies(extent: int, factor: int) -> int:
    """The copies of its body that an unrolled loop leaves. A factor of 0 unrolls all of it."""
    return min(factor, extent) if factor else extent


@compiled
def holds_accumulators(unrolled: bool, accumulators: int) -> bool:
    """Whether a reduction stays in registers across a data-parallel loop inside it.

    `unrolled` says that nothing of the loop is left in the code, and `accumulators` counts the
    vectors of this loop and of those inside it.
    """
    return unrolled and accumulators <= MAX_ACCUMULATORS


def folds(extent: int) -> bool:
    """Whether an unrolled reduction over this many neighbours is reduced as one vector."""
    return MIN_FOLD <= extent <= MAX_FOLD and extent & (extent - 1) == 0
