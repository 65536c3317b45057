"""Makes the workload of one step, from the nodes behind its output.

Nothing of the model's names or weights goes into a definition, so equal subgraphs give equal ones.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from metaschedule.codegen.language.expr import const
from metaschedule.codegen.language.tensor import Tensor, placeholder
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, LimitError
from metaschedule.workloads.onnx.graph import Node, Unsupported, Value
from metaschedule.workloads.onnx.operators import Kind, Operator, operator_of
from metaschedule.workloads.onnx.views import View, memory_order


class Builder:
    """Lowers the nodes behind one value, as far back as the values that are stored in memory.

    `memory_of` returns the stored value that holds a given one, or None if it must be computed.
    The scalar constants of elementwise nodes are collected in `scalars`. Those whose positions are
    in `literal` become part of the code, and the others are inputs of the workload. Each value
    in `staged` gets a stage of that shape, as it would if it were stored. Once the step has reached
    one, an elementwise node reads a constant from its `diagonals`, if that returns any.
    """

    def __init__(
        self,
        operators: Mapping[Node, Operator],
        memory_of: Callable[[Value], Value | None],
        literal: Collection[int] = (),
        staged: Mapping[Value, Sequence[int]] | None = None,
        diagonals: Callable[[Value], Value | None] = lambda value: None,
    ) -> None:
        self._staged, self._diagonals = staged or {}, diagonals
        self._is_chain = False
        self._operators, self._memory_of, self._literal = operators, memory_of, literal
        self._views: dict[Value, View] = {}
        self._output: Value | None = None
        self._counts = {"x": 0, "w": 0}
        self.nodes: list[Node] = []
        self.inputs: dict[Tensor, Value] = {}
        self.scalars: dict[tuple[int, int], Value] = {}  # by position, and the inputs before

    def _input(self, value: Value, memory: Value) -> View:
        dtype, letter = value.element_type, "w" if value.fetch else "x"
        if not value.size:
            return View(value.shape, lambda at: const(0, dtype), plain=True)
        last = memory.channels_last
        shape = [value.shape[dim] for dim in memory_order(len(value.shape), last)]
        tensor = placeholder(shape, dtype, f"{letter}{self._counts[letter]}", bool(value.fetch))
        self._counts[letter] += 1
        self.inputs[tensor] = memory
        return View.of(tensor, last)

    def _operand(self, node: Node, value: Value) -> View:
        if value.fetch:
            is_elementwise = self._operators[node].kind is Kind.ELEMENTWISE
            if is_elementwise and self._is_chain and (compact := self._diagonals(value)):
                kept, last_row = self._input(compact, compact), value.shape[-2] - 1
                return View(
                    value.shape, lambda at: kept[[*at[:-2], at[-1] - at[-2] + last_row]], plain=True
                )
            if value.size == 1 and is_elementwise:
                self.scalars[len(self.scalars), len(self.inputs)] = value
                if len(self.scalars) - 1 in self._literal:
                    number = const(value.fetch().item(), value.element_type)
                    return View(value.shape, lambda at: number, plain=True)
            return self._input(value, value)
        if value not in self._views:
            if memory := self._memory_of(value):
                self._views[value] = self._input(value, memory)
            else:
                self._lower(value)
        return self._views[value]

    def _lower(self, value: Value) -> None:
        node = value.producer
        assert node is not None
        self._is_chain |= value in self._staged
        operator = self._operators[node]
        given = node.inputs[: operator.operands]
        if node.op in ("Add", "Mul"):  # exporters differ in which comes first
            given.sort(key=lambda e: (bool(e and e.fetch), bool(e and self._memory_of(e))))
        made = operator.lower(node, *[each and self._operand(node, each) for each in given])
        views = [made] if isinstance(made, View) else made
        if any(each in (value, *node.results) for each in node.outputs[len(views) :]):
            raise Unsupported("an output after its first is used")
        for result, view in zip(node.outputs, views, strict=False):
            if result and (result is value or not self._memory_of(result)):
                _ = result.element_type  # raises if it is unsupported
                if view.shape != result.shape:
                    raise Unsupported(f"its shape is {result.shape}, where {view.shape} is due")
                if view.tensor is None:
                    view.name, view.channels_last = node.op.lower(), result.channels_last
                kinds = [self._operators[e].kind for e in result.users if e in self._operators]
                twice = len(kinds) > 1 and Kind.REDUCTION in kinds and result is not self._output
                if result in self._staged and result is not self._output:
                    view = view.reshaped(self._staged[result]).shared().reshaped(result.shape)
                self._views[result] = view.shared() if twice else view
        self.nodes.append(node)

    def workload(self, output: Value, frame: Sequence[int], name: str | None = None) -> Workload:
        """Builds a workload whose only output holds `output`, in the shape `frame`."""
        self._output = output
        self._lower(output)
        view = self._views[output].reshaped(frame)
        is_stage = view.tensor is not None and view.tensor.body is not None
        if not (is_stage and view.channels_last == output.channels_last):
            view = View(frame, view.__getitem__)
            view.name, view.channels_last = "y", output.channels_last
        return Workload(list(self.inputs), view.store(), name)


def built_alone(node: Node, output: Value) -> tuple[Builder, Workload]:
    """Builds the workload of one node, or raises `Unsupported` if no task can hold the node.

    Any other failure is an error, since a fault in a lowering must not pass for a lack of coverage.
    """
    operator = operator_of(node)
    operands = [each for each in node.inputs[: operator.operands] if each]
    if not all(each.fetch for each in node.sources[len(operands) :]):
        raise Unsupported("a setting of it is known only at run time")
    if not all(each.is_static for each in [*node.sources, output]):
        raise Unsupported("a shape of it is known only at run time")
    if not output.size or (node.op != "Concat" and not all(each.size for each in operands)):
        raise Unsupported("it has an empty tensor")
    if operator.kind is Kind.RESHAPE and operands[0].size != node.output.size:
        raise InputError(
            f"the node {node.name!r} cannot reshape {list(operands[0].shape)} to "
            f"{list(node.output.shape)}; the model may be fixed to other dimensions"
        )
    for value in (*operands, output):
        _ = value.element_type  # raises if it is unsupported
    builder = Builder({node: operator}, lambda value: value)
    try:
        return builder, builder.workload(output, output.shape)
    except LimitError as error:
        raise Unsupported(f"it is too large for a workload: {error}") from None
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise InputError(
            f"the node {node.name!r} ({node.op}) failed to build, with {type(error).__name__}: "
            f"{error}. Either its settings are invalid, or this is a bug in metaschedule-gym"
        ) from error
