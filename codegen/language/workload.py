"""A workload: a graph of tensors, with its inputs and outputs."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metaschedule.codegen.language import gathers, recurrence, reference, serial
from metaschedule.codegen.language.arrays import overlaps_itself, viewed
from metaschedule.codegen.language.dtypes import BOOL, BYTE_TYPES, BYTES, INDEX, Array, fields
from metaschedule.codegen.language.expr import (
    ARITHMETIC,
    UNARY,
    Expr,
    Reducer,
    axes_in,
    node_count,
    walk,
)
from metaschedule.codegen.language.reads import ProofBudget, check_reads
from metaschedule.codegen.language.tensor import Tensor, checked_name
from metaschedule.common import documents
from metaschedule.common.errors import InputError, one_of, true_or_false, whole_number
from metaschedule.common.resources import require_memory


def _tensor_list(what: str, given: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    tensors = tuple(given) if isinstance(given, Sequence) else (given,)
    seen: set[Tensor] = set()
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise InputError(f"{what} must be tensors, got {tensor!r}")
        if tensor in seen:
            raise InputError(f"{tensor.name} is listed twice among the {what}")
        seen.add(tensor)
        if (tensor.body is None) != (what == "inputs"):
            maker = "placeholder" if what == "inputs" else "compute"
            raise InputError(f"{what} must be made by {maker}, and {tensor.name} is not")
        if "," in tensor.dtype:
            raise InputError(f"{tensor.name} has several values; list their tensors as outputs")
    return tensors


def _sorted_stages(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The computed tensors, each after those that it reads."""
    order: dict[Tensor, None] = {}
    read: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in outputs[::-1]]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            order[tensor] = None
        elif tensor.body is None:
            read[tensor] = None
        elif tensor not in order:
            stack += [(tensor, True), *((source, False) for source in tensor.sources[::-1])]
    known = {*inputs, *recurrence.states_of(order)}
    serial.require_few("stages", len(order), serial.MAX_STAGES)
    serial.require_few("placeholders", len(known), serial.MAX_INPUTS)
    nodes = sum(_node_count(each.body) for each in order if each.body is not None)
    serial.require_few("nodes", nodes, serial.MAX_NODES)
    for tensor in read:
        if tensor not in known:
            raise InputError(f"the placeholder {tensor.name} is read but is not in `inputs`")
    return tuple(order)


def _node_count(root: Expr) -> int:
    reducer = root.value[0] if root.op == "reduce" else None
    return node_count(root) + (node_count(reducer.combine) if isinstance(reducer, Reducer) else 0)


def _unique_names(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    counts: Counter[str] = Counter()
    for tensor in tensors:
        name = tensor.name
        while name in named:
            counts[tensor.name] += 1
            name = f"{tensor.name}_{counts[tensor.name]}"
        named[checked_name(name)] = tensor
    return named


def _operations(root: Expr) -> int:
    count = 0
    for node in walk(root):
        if node.op == "reduce" and isinstance(node.value[0], Reducer):
            count += _operations(node.value[0].combine)
        elif node.op in (*ARITHMETIC, *UNARY, "reduce"):
            count += node.dtype not in (INDEX, BOOL)
    return count


def _zero_points(root: Expr) -> int:
    """Counts the factors of an int32 sum that are a byte with an offset that can leave the sum."""
    if root.op != "reduce" or root.value[0] != "add" or root.dtype != "int32":
        return 0
    (term,), summed = root.args, set(root.value[1])
    factors = set(term.args) if term.op == "mul" else set()
    shifted = [each.args for each in factors if each.op in ("add", "sub")]
    return sum(
        byte.op == "cast" and byte.args[0].dtype in BYTE_TYPES and summed.isdisjoint(axes_in(zero))
        for byte, zero in shifted
    )


class Workload:
    """The computation that a kernel performs: a graph of tensors, from inputs to outputs.

    It is immutable, and two workloads with the same definition are equal. Tensors that share a name
    get the suffixes `_1`, `_2` and so on, in the order in which they are computed.

    Args:
        inputs: The placeholders, in the order in which a kernel takes them.
        outputs: The computed tensors that a kernel returns.
        name: A label for reports. By default it lists the outputs and their shapes.

    Attributes:
        stages: All the computed tensors, each after those that it reads.
        constants: The inputs that are marked constant.
        variables: The other inputs.
        working_set: The bytes that pass through the caches between two calls; see `in_model`.
        finite_constants: Whether its constants are promised to be finite; see `in_model`.

    Raises:
        InputError: If a placeholder is read but not listed, an index may be out of bounds, a scan
            reads a step that is not yet computed, or the workload exceeds a size limit.
    """

    working_set, finite_constants = 0, False

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        name: str | None = None,
    ) -> None:
        self.inputs = _tensor_list("inputs", inputs)
        self.constants = tuple(tensor for tensor in self.inputs if tensor.constant)
        self.variables = tuple(tensor for tensor in self.inputs if not tensor.constant)
        self.outputs = _tensor_list("outputs", outputs)
        if not self.outputs:
            raise InputError("a workload needs at least one output")
        self.stages = _sorted_stages(self.inputs, self.outputs)
        self.cells = recurrence.checked_cells(self.inputs, self.stages, self.outputs)
        states = recurrence.states_of(self.stages)
        self.tensors = _unique_names([*self.inputs, *states, *self.stages])
        self.names = {tensor: name for name, tensor in self.tensors.items()}
        self.first_steps = {each: cell.start for cell in self.cells for each in cell.stages}
        budget = ProofBudget()
        for tensor in self.stages:
            check_reads(tensor, self.first_steps.get(tensor, 0), budget)
        shapes = ", ".join(f"{t.name}{list(t.shape)}" for t in self.outputs)
        self.name = shapes if name is None else documents.string("a workload's name", name)
        if not self.name:
            raise InputError("a name must be a string that is not empty, got ''")

    @cached_property
    def flops(self) -> int:
        """The arithmetic operations in one call, counting a multiply-add as two.

        Copies, index arithmetic and work that depends only on constants are not counted. Nor are
        the zero points of a product of 8-bit integers, which are not subtracted in each term.
        """
        total, known = 0, set(self.constants)
        for tensor in self.stages:
            assert tensor.body is not None
            if known and known.issuperset(tensor.sources) and tensor not in self.outputs:
                known.add(tensor)
                continue
            total += (_operations(tensor.body) - _zero_points(tensor.body)) * tensor.iterations
        return total

    @cached_property
    def nbytes(self) -> int:
        """The total size of the inputs and the outputs, in bytes."""
        return sum(tensor.nbytes for tensor in self.inputs + self.outputs)

    @cached_property
    def touched_bytes(self) -> int:
        """Like `nbytes`, but counting only the part of each input that a call can read."""
        reads: Counter[Tensor] = Counter()
        for tensor in self.stages:
            assert tensor.body is not None
            for node in walk(tensor.body):
                if node.op == "load":
                    reads[node.value] += tensor.iterations * BYTES[node.dtype]
        read = sum(min(reads[tensor], tensor.nbytes) for tensor in self.inputs)
        return read + sum(tensor.nbytes for tensor in self.outputs)

    @cached_property
    def reference_bytes(self) -> int:
        """The memory that `reference` needs: all tensors, plus the largest stage in float64."""
        widest = max(math.prod(each.shape) * len(fields(each.dtype)) for each in self.stages)
        return sum(tensor.nbytes for tensor in self.names) + 8 * widest

    def with_constants(self, *inputs: str | Tensor) -> Workload:
        """Marks more inputs as constant, so that a kernel can preprocess them once.

        Args:
            *inputs: The inputs, as tensors or by name.

        Returns:
            A workload with the same computation.

        Raises:
            InputError: If one of them is not an input of this workload.
        """
        known = [self.names[tensor] for tensor in self.inputs]
        names = [self.names.get(e, e.name) if isinstance(e, Tensor) else e for e in inputs]
        marked = [each if each in known else one_of("input", each, known) for each in names]
        data = json.loads(self._definition)
        for tensor in data["tensors"]:
            if tensor["name"] in marked:
                tensor["constant"] = True
        name = f"{self.name} with constant {', '.join(marked)}"
        return Workload.from_json(json.dumps(data), name) if marked else self

    def in_model(self, working_set: int = 0, finite_constants: bool = False) -> Workload:
        """Describes the workload as a step of a model. With no arguments, it stands alone again.

        The result is another workload, with trials of its own, since its times differ.

        Args:
            working_set: The bytes of weights that the model reads in one pass. A search then times
                each call with constants, and large outputs, that were last used that long ago.
            finite_constants: A promise that no constant holds an infinity or a NaN. A kernel may
                then leave out their products with a padded border's zeros.

        Returns:
            A workload with the same computation and name.

        Raises:
            InputError: If `working_set` is not a whole number.
        """
        data = json.loads(self._definition) | {
            "working_set": whole_number("working_set", working_set, least=0),
            "finite_constants": true_or_false("finite_constants", finite_constants),
        }
        return Workload.from_json(json.dumps(data), self.name)

    def _role(self, tensor: Tensor) -> str:
        return f"{'input' if tensor.body is None else 'output'} {self.names[tensor]}"

    def views(self, given: Sequence[Any], inputs: Sequence[Tensor] | None = None) -> list[Array]:
        """Views the arrays `given` for `inputs`, or else for the outputs, as NumPy arrays."""
        if inputs is None and len(given) != len(self.outputs):
            raise InputError(f"`out` must hold {len(self.outputs)} arrays, got {len(given)}")
        if inputs is not None and len(given) != len(inputs):
            names = ", ".join(self.names[tensor] for tensor in inputs)
            raise InputError(f"expected {len(inputs)} inputs ({names}), got {len(given)}")
        pairs = zip(self.outputs if inputs is None else inputs, given, strict=True)
        return [viewed(self._role(tensor), each, inputs is None) for tensor, each in pairs]

    def _require_like(self, tensors: Sequence[Tensor], arrays: Sequence[Array]) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            what = self._role(tensor)
            if array.shape != tensor.shape:
                raise InputError(f"{what} must have shape {tensor.shape}, got {array.shape}")
            if array.dtype.name != tensor.dtype:
                raise InputError(f"{what} must have dtype {tensor.dtype}, got {array.dtype}")

    def checked_inputs(
        self, given: Sequence[Any], inputs: Sequence[Tensor] | None = None
    ) -> list[Array]:
        """Checks arrays against `inputs` (by default all), and returns them contiguous."""
        inputs = self.inputs if inputs is None else inputs
        arrays = self.views(given, inputs)
        self._require_like(inputs, arrays)
        return [np.require(e, t.dtype, ["C", "A"]) for t, e in zip(inputs, arrays, strict=True)]

    def checked_outputs(self, given: Sequence[Any]) -> list[Array]:
        """Checks that results can be written to the arrays `given`, and returns views of them."""
        arrays = self.views(given)
        self._require_like(self.outputs, arrays)
        for n, (tensor, array) in enumerate(zip(self.outputs, arrays, strict=True)):
            if not array.flags.writeable:
                raise InputError(f"{self._role(tensor)} is read-only")
            if overlaps_itself(array):
                raise InputError(f"{self._role(tensor)} is broadcast, or its elements overlap")
            if any(np.shares_memory(array, other) for other in arrays[:n]):
                raise InputError(f"{self._role(tensor)} overlaps another output")
        return arrays

    def reference(self, *arrays: Array) -> Any:
        """Computes the result with NumPy, independently of any schedule.

        Args:
            *arrays: An array for each input, with its exact shape and dtype.

        Returns:
            The output array, or a tuple of arrays if there are several outputs.

        Raises:
            InputError: If an array does not match, a gather is out of range, or memory is short.
        """
        require_memory(self.name, self.reference_bytes)
        inputs = dict(zip(self.inputs, self.checked_inputs(arrays), strict=True))
        values = reference.run(self.stages, inputs)
        self.require_in_range(values)
        results = tuple(values[tensor] for tensor in self.outputs)
        return results if len(results) > 1 else results[0]

    def require_in_range(self, values: Mapping[Tensor, Array]) -> None:
        """Raises `InputError` if a gather's index is out of range, given every tensor's values."""
        for stage in self.stages:
            gathers.require_in_range(stage, self.first_steps.get(stage, 0), self.names, values)

    @cached_property
    def _definition(self) -> str:
        around = serial.Surroundings(self.working_set, self.finite_constants)
        return serial.to_json(self.names, self.outputs, around)

    @cached_property
    def key(self) -> str:
        """A digest of the definition, without the name. It is the same in every process."""
        return hashlib.sha256(self._definition.encode()).hexdigest()[:32]

    def to_json(self) -> str:
        """Returns the definition as JSON text, which `from_json` reads."""
        return self._definition

    @staticmethod
    def from_json(text: str | bytes, name: str | None = None) -> Workload:
        """Reads a workload's definition.

        Args:
            text: The result of `to_json`.
            name: The workload's name, which the definition does not include.

        Returns:
            A workload equal to the one that was written.

        Raises:
            InputError: If the text is not a valid definition.
        """
        try:
            tensors, outputs, around = serial.from_json(text)
            states = set(recurrence.states_of(tensors))
            inputs = [each for each in tensors if each.body is None and each not in states]
            workload = Workload(inputs, outputs, name)
            workload.working_set, workload.finite_constants = around
            if unused := [each for each in tensors if each not in workload.names]:
                raise InputError(f"no output needs {unused[0].name}")
        except ValueError as error:
            raise InputError(f"not a workload's definition: {error}") from None
        return workload

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Callable[[str, str], Workload], tuple[str, str]]:
        return Workload.from_json, (self._definition, self.name)

    def __deepcopy__(self, memo: object) -> Workload:
        return self

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Workload {self.name}>"
