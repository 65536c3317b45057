"""Chooses the values that lie in memory, and their layouts.

Each is the output of one step, which holds the nodes behind it as far as the next such values.

1. Every contraction, window and reduction takes the elementwise work after it, for as long as that
   leaves one output. A reduction also takes further ones, as in a layer norm that is spelled out.
2. An operand that could be read only by dividing its indices is stored.
3. What is left joins the step that reads it. Read by several, a view is repeated in each and
   anything else is stored.
4. Steps that form one of the `chains` become one.

A reshape of a stored value is the same memory, and costs nothing.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping

from metaschedule.codegen.affine import Part
from metaschedule.codegen.language.expr import Expr, const
from metaschedule.workloads.onnx.chains import Chains
from metaschedule.workloads.onnx.graph import Graph, Node, Value
from metaschedule.workloads.onnx.operators import Kind, Operator
from metaschedule.workloads.onnx.views import Point, View, any_point

MAX_NODES = 32  # that a step takes after its anchor, and again before it
MAX_REDUCTIONS = 4
_ANCHORS = (Kind.CONTRACTION, Kind.WINDOW)


def _source_point(node: Node, operator: Operator, value: Value, at: Point) -> Point:
    """Where a view or a reshape reads its input, for `value` at `at`."""
    seen = []

    def note(point: Point) -> Expr:
        seen.append(point)
        return const(0, "float32")

    views = operator.lower(node, View(node.sources[0].shape, note, plain=True))
    (views if isinstance(views, View) else views[node.outputs.index(value)])[at]
    return seen[0]


class Fusion:
    """The result of those rules: the `stored` values, and the `channels_last` of each value."""

    def __init__(
        self, graph: Graph, covered: Mapping[Node, Operator], channels_last: bool, chains: bool
    ) -> None:
        self.covered = covered
        self.kinds = {node: operator.kind for node, operator in covered.items()}
        self.positions = {node: n for n, node in enumerate(graph.nodes)}
        outside = [node for node in graph.nodes if node not in covered]
        shared = [value for node in outside for value in node.sources + node.results]
        # Values that the caller or an uncovered node sees keep ONNX's layout.
        self.public = set(map(self.memory_of, [*graph.inputs, *graph.outputs.values(), *shared]))
        self.stored = set(self.public)
        self.frames: dict[Value, tuple[int, ...]] = {}  # the shape that a value is computed in
        self.chained: dict[Value, tuple[int, ...]] = {}  # the frames of the values inside chains
        self._taken: set[Node] = set()
        self._anchors: dict[Value, Node] = {}
        self._readers: dict[Value, set[Value]] = {}  # the outputs of the steps that read each value
        heavy = [
            node
            for kinds in (_ANCHORS, [Kind.REDUCTION])
            for node in covered
            if self.kinds[node] in kinds
        ]
        for node in heavy:
            if node not in self._taken:
                self._grow(node)
        for node in heavy:
            for value in self.operands(node):
                self._store_if_not_affine(value)
        self._place_remaining_nodes()
        if channels_last:
            self._choose_layouts()
        if chains:
            self._join_chains()

    def operands(self, node: Node) -> list[Value]:
        return [e for e in node.inputs[: self.covered[node].operands] if e and not e.fetch]

    def memory_of(self, value: Value) -> Value:
        """Follows reshapes back to the value whose memory `value` shares."""
        while value.producer and self.kinds.get(value.producer) is Kind.RESHAPE:
            value = value.producer.sources[0]
        return value

    def _stays_narrow(self, node: Node) -> bool:
        """Whether each reader should repeat the node, since its operand takes far less memory."""
        return node.op == "DequantizeLinear" and node.output not in self.public

    def _may_follow(
        self, anchor: Node, node: Node, frames: Mapping[Value, tuple[int, ...]]
    ) -> bool:
        kind, inside = self.kinds.get(node), [each for each in node.sources if each in frames]
        if kind is None or node in self._taken or not set(inside) <= set(self.operands(node)):
            return False
        if kind is Kind.RESHAPE:
            return True
        if self.kinds[anchor] in _ANCHORS:
            if node.op == "Transpose":
                return frames[inside[0]] == inside[0].shape
            return kind is Kind.ELEMENTWISE and node.output.size == anchor.output.size
        if kind is Kind.REDUCTION:
            spelled_out = anchor.op.startswith("Reduce") and node.op.startswith("Reduce")
            return spelled_out and node.sources[0].shape == anchor.sources[0].shape
        return kind is Kind.ELEMENTWISE and node.output.size <= anchor.sources[0].size

    def _grow(self, anchor: Node) -> None:
        """Fuses with `anchor` the longest run of following nodes that has a single output."""
        region, best, reductions = list[Node](), 1, 0
        frames: dict[Value, tuple[int, ...]] = {}
        waiting: dict[Value, set[Node | None]] = {}  # the users that the region lacks
        queue = [(self.positions[anchor], anchor)]
        while queue and len(region) <= MAX_NODES:
            node = heapq.heappop(queue)[1]
            if node in region or (region and not self._may_follow(anchor, node, frames)):
                continue
            kind, value = self.kinds[node], node.output
            if (reductions := reductions + (kind is Kind.REDUCTION)) > MAX_REDUCTIONS:
                break
            region.append(node)
            before = [frames[each] for each in node.sources if each in frames]
            keeps = self.kinds[anchor] in _ANCHORS and node.op != "Transpose" and before
            frames[value] = before[0] if keeps else value.shape
            waiting = {each: users - {node} for each, users in waiting.items() if users != {node}}
            if not waiting and kind is not Kind.RESHAPE and not self._stays_narrow(node):
                best = len(region)
            waiting[value] = {*value.users, *[None] * (value in self.public)}
            for user in value.users:
                heapq.heappush(queue, (self.positions[user], user))
        self._taken.update(region[:best])
        last = region[best - 1].output
        self.stored.add(last)
        self.frames[last], self._anchors[last] = frames[last], anchor

    def _store_if_not_affine(self, value: Value) -> None:
        at, last_good = any_point(value.shape), value
        while value not in self.stored and (node := value.producer) and node not in self._taken:
            kind, operands = self.kinds[node], self.operands(node)
            if kind in (Kind.RESHAPE, Kind.VIEW):
                at = list(_source_point(node, self.covered[node], value, at))
            elif kind is not Kind.ELEMENTWISE or [e.shape for e in operands] != [value.shape]:
                break
            value = operands[0]
            if not any(isinstance(atom, Part) for index in at for atom in index.terms):
                last_good = value
        if last_good is not value:
            self.stored.add(self.memory_of(last_good))

    def _place_remaining_nodes(self) -> None:
        steps: dict[Value, set[Value]] = {}  # the outputs of the steps that compute each value
        sizes: dict[Value, int] = {}
        for node in reversed(list(self.covered)):
            kind = self.kinds[node]
            for value in node.results:
                users = [e for e in value.users if e in self.covered and value in self.operands(e)]
                readers = {step for user in users for each in user.results for step in steps[each]}
                if kind is not Kind.RESHAPE and node not in self._taken:
                    in_step = {self.kinds[e] for e in users} <= {Kind.ELEMENTWISE, Kind.REDUCTION}
                    repeated = len(readers) > 1 or (len(users) > 1 and not in_step)
                    full = any(sizes.get(step, 0) >= MAX_NODES for step in readers)
                    if full or (
                        repeated and kind is not Kind.VIEW and not self._stays_narrow(node)
                    ):
                        self.stored.add(value)
                steps[value] = {value} if value in self.stored else readers
                self._readers[value] = readers
                for step in steps[value] if node not in self._taken else ():
                    sizes[step] = sizes.get(step, 0) + 1

    def _is_behind(self, value: Value, node: Node) -> bool:
        """Whether a stored value reaches a node's operands through no other stored value."""
        left, seen = self.operands(node), set[Value]()
        while left:
            if (each := left.pop()) not in seen and each not in self.stored and each.producer:
                left += self.operands(each.producer)
            seen.add(each)
        return value in seen

    def _join_chains(self) -> None:
        anchors = dict(sorted(self._anchors.items(), key=lambda each: self.positions[each[1]]))
        following = {
            value: step
            for value in anchors
            if value not in self.public and len(self._readers.get(value, ())) == 1
            for step in self._readers[value]
            if step in anchors and self._is_behind(value, anchors[step])
        }
        for value in Chains(anchors, self.kinds, following).inner:
            self.stored.remove(value)
            self.chained[value] = self.frames[value]

    def _choose_layouts(self) -> None:
        """Images are what windows read and write, and whatever is made from them in place."""
        windows = [node for node, kind in self.kinds.items() if kind is Kind.WINDOW]
        images = {value for node in windows for value in (node.sources[0], node.output)}
        for node, kind in self.kinds.items():
            if kind not in (Kind.RESHAPE, Kind.CONTRACTION) and node.op != "Transpose":
                ranks = {len(each.shape) for each in self.operands(node) if each in images}
                images.update(each for each in node.results if len(each.shape) in ranks)
        for value in images - self.public:
            reshaped = Kind.RESHAPE in map(self.kinds.get, value.users)
            differs = len(value.shape) > 2 and 1 not in (value.shape[1], math.prod(value.shape[2:]))
            own_frame = self.frames.get(value, value.shape) == value.shape
            value.channels_last = differs and own_frame and not (reshaped or value.fetch)
            value.channels_last &= self.memory_of(value) is value
        for node in reversed(list(self.covered)):  # an epilogue need not transpose
            if node in self._taken and self.kinds[node] is Kind.ELEMENTWISE:
                for value in set(self.operands(node)) - self.stored:
                    value.channels_last &= node.output.channels_last
