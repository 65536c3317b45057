"""Finds the steps that are better run as one, because a CPU can compute them block by block.

A value between two steps is taken out of memory if the second step alone reads it, as the operand
of its contraction or reduction, and the steps are one of these chains:

- attention: two products with a softmax between them; or a product of two computed values and then
  another, if reductions come between them or the value between them is large;
- a depthwise convolution, with the dense one before it and the pointwise one after it;
- two products with constant weights, around a value that is larger than those weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.workloads.onnx.graph import Node, Value
from metaschedule.workloads.onnx.operators import Kind

MAX_REDUCING_STEPS = 2  # between the products of an attention
LEAST_ELEMENTS = 2**17  # of a value that a product with weights is worth following for


def _is_product(node: Node) -> bool:
    return node.op in ("MatMul", "Gemm", "Einsum") and len(node.sources) > 1


def _is_depthwise(node: Node) -> bool:
    return node.op == "Conv" and node.get("group", 1) == node.sources[0].shape[1] > 1


def _is_dense(node: Node) -> bool:
    return node.op == "Conv" and node.get("group", 1) == 1


def _weights(node: Node) -> int:
    """How many a product or a pointwise convolution has, and 0 for any other node."""
    is_pointwise = _is_dense(node) and math.prod(node.sources[1].shape[2:]) == 1
    is_pointwise = is_pointwise and node.output.shape[2:] == node.sources[0].shape[2:]
    has_weights = (is_pointwise or _is_product(node)) and node.sources[1].fetch
    return node.sources[1].size if has_weights else 0


class Chains:
    """The values that chains keep to themselves, in `inner`. A step goes by its output.

    Args:
        anchors: The heavy node of each step that has one, in the order of the steps.
        kinds: Those of the nodes.
        following: For a value that only one step's anchor reads, that step.
    """

    def __init__(
        self,
        anchors: Mapping[Value, Node],
        kinds: Mapping[Node, Kind],
        following: Mapping[Value, Value],
    ) -> None:
        self.anchors, self.kinds = anchors, kinds
        self.following = {k: v for k, v in following.items() if k.dtype in FLOATS}
        self.inner: set[Value] = set()
        taken: set[Value] = set()
        for find in (self._attention, self._around_depthwise, self._feed_forward):
            for step in anchors:
                chain = [] if step in taken else find(step)
                if len(chain) > 1 and taken.isdisjoint(chain):
                    taken.update(chain)
                    self.inner.update(chain[:-1])

    def _after(self, step: Value) -> Iterator[tuple[Value, Node]]:
        while step in self.following:
            step = self.following[step]
            yield step, self.anchors[step]

    def _is_wide(self, inner: Value, last: Value) -> bool:
        """Whether a product's result is large, and larger than what comes before and after it."""
        around = self.anchors[inner].sources[0].size, last.size
        return inner.size >= LEAST_ELEMENTS and inner.size > max(around)

    def _attention(self, first: Value) -> list[Value]:
        anchor, between = self.anchors[first], dict[Value, Node]()
        for step, node in self._after(first) if _is_product(anchor) else ():
            if self.kinds[node] is Kind.REDUCTION and len(between) < MAX_REDUCING_STEPS:
                between[step] = node
                continue
            is_computed = not any(each.fetch for each in anchor.sources[:2])
            has_softmax = any(each.op == "Softmax" for each in between.values())
            pays = has_softmax or (is_computed and (between or self._is_wide(first, step)))
            return [first, *between, step] if _is_product(node) and pays else []
        return []

    def _around_depthwise(self, first: Value) -> list[Value]:
        steps = [(first, self.anchors[first])]
        for step, node in self._after(first):
            before, last = steps[-1]
            if _is_depthwise(node) and _is_dense(last) and len(steps) == 1:
                steps.append((step, node))
                continue
            if _is_depthwise(last) and _weights(node) and before.size >= LEAST_ELEMENTS:
                steps.append((step, node))
            break
        return [step for step, _ in steps]

    def _feed_forward(self, first: Value) -> list[Value]:
        for step, node in self._after(first):
            weights = _weights(self.anchors[first]), _weights(node)
            pays = self._is_wide(first, step) and first.size >= 2 * sum(weights)
            return [first, step] if all(weights) and pays else []
        return []
