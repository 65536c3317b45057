"""Random workloads, each a piece of a random network.

A network is drawn as a graph of layers that have only shapes (`dense_networks`,
`convolutional_networks`). A connected group of them is cut out and fused (`fusing`). It is drawn
again at a smaller size if it is too large, and dropped if it has a held-out shape (`held_out`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, whole_number
from metaschedule.workloads.generator import convolutional_networks as convolutional
from metaschedule.workloads.generator import dense_networks as dense
from metaschedule.workloads.generator.draws import Draws
from metaschedule.workloads.generator.fusing import cut, fused
from metaschedule.workloads.generator.held_out import has_held_out_shape
from metaschedule.workloads.generator.layers import Layer

NETWORKS = {  # with their weights
    dense.transformer: 7,
    dense.perceptron: 2,
    dense.mixer: 1,
    dense.gradients: 1,
    convolutional.resnet: 4,
    convolutional.mobilenet: 3,
    convolutional.plain_network: 2,
    convolutional.convnext: 1,
    convolutional.audio_network: 1,
    convolutional.video_network: 1,
}
_LOTS = [network for network, weight in NETWORKS.items() for _ in range(weight)]
USUAL_STAGES, MOST_STAGES = 12, 64
LEAST_FLOPS = 1000  # for each stage
MOST_ELEMENTS = 2**23
MOST_HALVINGS = 12
ELEMENTWISE_SHARE = 0.15  # of the groups with only elementwise layers, the share that is kept
NAMED_LAYERS = 12


def _excess(layers: Sequence[Layer], max_flops: int) -> int:
    """How many whole times the layers exceed their limits, which is 0 if they are within them."""
    definitions = [layer.definition for layer in layers]
    # A gain adds one operation for each source of an elementwise layer.
    gains = sum(len(e.sources) * math.prod(e.shape) for e in layers if e.is_elementwise)
    flops = gains + sum(each.flops for each in definitions)
    elements = max(math.prod(tensor.shape) for each in definitions for tensor in each.names)
    return max((flops - 1) // max_flops, (elements - 1) // min(max_flops, MOST_ELEMENTS))


def drawn_layers(seed: int, stages: int, max_flops: int) -> list[Layer] | None:
    """The group of layers for a seed, halved until it fits, or None if the seed gives none."""
    halvings = 0
    while halvings <= MOST_HALVINGS:
        draws = Draws(seed, halvings)
        keeps_elementwise = draws.chance(ELEMENTWISE_SHARE)
        layers = cut(draws, draws.pick(*_LOTS)(draws, 1 + stages // 6), stages)
        if not layers or (all(each.is_elementwise for each in layers) and not keeps_elementwise):
            return None
        if not (excess := _excess(layers, max_flops)):
            return layers
        halvings += max(excess.bit_length() // 3, 1)  # a halving divides a product's work by 8
    return None


def _name(layers: Sequence[Layer], key: str) -> str:
    names = [layer.name for layer in layers]
    if len(names) > NAMED_LAYERS:
        names[NAMED_LAYERS - 2 : -1] = ["..."]
    return f"{'+'.join(names)} {'x'.join(map(str, layers[-1].shape))} #{key[:6]}"


def generate(
    rng: np.random.Generator, stages: int | None = None, *, max_flops: float = 10**9
) -> Workload:
    """Draws a realistic workload: a connected piece of a random neural network, in float32.

    No stage has the shape of a workload in `"validation"`, `"test"` or `"suite"`. The function
    itself can be an environment's `workload`, which then has a new one in each episode.

    Args:
        rng: The source of randomness. The same state gives the same workload on every machine.
        stages: The exact number of stages, from 1 to 64. By default it is drawn from 1 to 12.
        max_flops: A limit on the workload's `flops`, and on the elements of each tensor. A larger
            piece has its sizes halved until it fits. It must allow 1,000 for each stage.

    Returns:
        A workload with one output, named after its layers, its output's shape and its key.

    Raises:
        InputError: If `rng` is not a NumPy generator, or `stages` or `max_flops` is out of range.
    """
    if not isinstance(rng, np.random.Generator):
        raise InputError(
            f"rng must be a numpy.random.Generator, such as default_rng(0), got {rng!r}"
        )
    if stages is not None and (stages := whole_number("stages", stages)) > MOST_STAGES:
        raise InputError(f"stages must be at most {MOST_STAGES}, got {stages}")
    if isinstance(max_flops, float) and math.isfinite(max_flops):
        max_flops = int(max_flops)
    max_flops = whole_number("max_flops", max_flops, LEAST_FLOPS * (stages or 1))
    # NumPy keeps a bit generator's raw stream the same in all versions, unlike its distributions.
    seeds = Draws(int(rng.bit_generator.random_raw()))
    stages = stages or seeds.between(1, min(USUAL_STAGES, max_flops // LEAST_FLOPS))
    while True:
        layers = drawn_layers(seeds.between(0, 2**53 - 1), stages, max_flops)
        if layers and not any(has_held_out_shape(layer.definition) for layer in layers):
            workload = fused(layers)
            workload.name = _name(layers, workload.key)
            return workload
