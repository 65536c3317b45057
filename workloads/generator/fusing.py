"""Cuts a connected group of layers out of a network, and fuses it into one workload."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from metaschedule.codegen.language.expr import Expr, rewrite
from metaschedule.codegen.language.tensor import Tensor, placeholder
from metaschedule.codegen.language.workload import Workload
from metaschedule.workloads.generator.draws import Draws
from metaschedule.workloads.generator.layers import Layer


def _in_order(last: Layer) -> list[Layer]:
    """The operators that `last` depends on, each after those that it reads."""
    order: dict[Layer, None] = {}
    stack = [last]
    while stack:
        missing = [each for each in stack[-1].sources if each.define and each not in order]
        if missing:
            stack += missing[::-1]
        else:
            order[stack.pop()] = None
    return list(order)


def cut(draws: Draws, last: Layer, stages: int) -> list[Layer] | None:
    """Picks a layer of a network, and adds the nearest that it depends on, up to `stages` stages.

    Returns:
        The layers in order, or None if they do not add up to exactly that many stages.
    """
    layers = _in_order(last)
    end = draws.between(min(stages // 2, len(layers) - 1), len(layers) - 1)
    chosen, wanted = [], {layers[end]}
    for layer in layers[end::-1]:
        if stages and layer in wanted and (count := len(layer.definition.stages)) <= stages:
            chosen.append(layer)
            wanted.update(layer.sources)
            stages -= count
    return None if stages else chosen[::-1]


def inputs_of(layers: Sequence[Layer]) -> list[Layer]:
    """What the layers read from outside the group, in the order of first use."""
    return list(dict.fromkeys(s for layer in layers for s in layer.sources if s not in layers))


def gains_of(layers: Sequence[Layer]) -> dict[Layer, float]:
    """The power of two by which an elementwise layer multiplies each sum that it reads.

    A trained network's weights are small enough to keep its values near 1. A workload's weights
    are inputs, usually drawn near 1, so without these gains a few products would overflow or
    saturate every activation.
    """
    mean_squares: dict[Layer, float] = {}
    for layer in layers:
        if not layer.is_elementwise:
            read = math.prod(mean_squares.get(source, 1) for source in layer.sources)
            mean_squares[layer] = layer.growth * read
    halvings = {layer: int(square).bit_length() // 2 for layer, square in mean_squares.items()}
    return {layer: math.ldexp(1, -count) for layer, count in halvings.items() if count}


def _grafted(layer: Layer, operands: Sequence[Tensor], gains: Mapping[Tensor, float]) -> Tensor:
    """Copies the stages of a layer, so that they read `operands`, and returns the last one."""
    definition = layer.definition
    copies = dict(zip(definition.inputs, operands, strict=True))
    assert all(original.shape == operand.shape for original, operand in copies.items())

    def redirected(node: Expr) -> Expr:
        if node.op != "load":
            return node
        load = Expr("load", node.dtype, node.args, copies[node.value])
        return load * gains[load.value] if layer.is_elementwise and load.value in gains else load

    for stage in definition.stages:
        assert stage.body is not None
        name = layer.name if stage in definition.outputs else f"{layer.name}_{stage.name}"
        copies[stage] = dataclasses.replace(stage, name=name, body=rewrite(stage.body, redirected))
    return copies[definition.outputs[0]]


def fused(layers: Sequence[Layer]) -> Workload:
    """The workload that computes the last of `layers`."""
    tensors = {
        each: placeholder(each.shape, name="X" if each.define else each.name)
        for each in inputs_of(layers)
    }
    inputs, gains = list(tensors.values()), gains_of(layers)
    for layer in layers:
        operands = [tensors[source] for source in layer.sources]
        scaled = {tensors[source]: gains[source] for source in layer.sources if source in gains}
        tensors[layer] = _grafted(layer, operands, scaled)
    return Workload(inputs, tensors[layers[-1]])
