"""Networks of matrix products: transformers, mixers, perceptrons and their gradients.

Each function returns the last layer of `depth` blocks. A matrix has the axes i (rows) and j
(features), and attention adds h (heads) and d (a head's features).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from metaschedule.workloads.generator import layers
from metaschedule.workloads.generator.draws import Draws
from metaschedule.workloads.generator.layers import Layer, activation, add, contraction

WIDTHS = (128, 192, 256, 312, 320, 384, 512, 576, 640, 768, 896, 960, 1024, 1280, 2048)
LENGTHS = (16, 32, 49, 50, 64, 77, 100, 128, 196, 197, 256, 257, 384, 512)
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
CLASSES = (2, 10, 21, 80, 100, 365, 1000, 4096)


@dataclass
class _Style:
    """What all the linear layers of a network share."""

    biased: bool
    transposed: bool  # whether weights are stored as (out, in), as PyTorch's are

    def linear(self, x: Layer, features: int) -> Layer:
        if self.transposed:
            subscripts, shape = "ik,jk->ij", (features, x.shape[1])
        else:
            subscripts, shape = "ik,kj->ij", (x.shape[1], features)
        return self.finished(contraction("matmul", subscripts, x, Layer("W", "", shape)))

    def finished(self, product: Layer) -> Layer:
        return layers.bias(product, product.axes[1:]) if self.biased else product


def _matrix(rows: int, features: int) -> Layer:
    return Layer("X", "ij", (rows, features))


def _attention(draws: Draws, style: _Style, x: Layer, heads: int, size: int, cache: int) -> Layer:
    """Multi-head attention. Its keys and values are inputs if their `cache` has a length."""

    def projection(name: str) -> Layer:
        weights = Layer("W", "", (x.shape[1], heads, size))
        return style.finished(contraction(name, "ik,khd->ihd", x, weights))

    queries, q = projection("query"), "ihd"
    if cache:
        keys, values, kv = *(Layer(n, "", (heads, cache, size)) for n in "KV"), "hjd"
    else:
        keys, values, kv = projection("key"), projection("value"), "jhd"
    if not cache and draws.chance(0.4):  # as frameworks do it, with the heads outermost
        moved = (contraction("transpose", "ihd->hid", each) for each in (queries, keys, values))
        queries, keys, values, q, kv = *moved, "hid", "hjd"
    scores = contraction("scores", f"{q},{kv}->hij", queries, keys)
    scores.growth, scale = 1, 1 / math.sqrt(size)  # the next layer undoes the growth
    if draws.chance(0.5):
        mask = scores.parameter("M", draws.pick("j", "ij", "hij"))
        logits = layers.elementwise("mask", lambda e, m: e * scale + m, scores, mask)
    else:
        logits = layers.elementwise("scale", lambda e: e * scale, scores)
    context = contraction("context", f"hij,{kv}->ihd", layers.softmax(logits), values)
    weights = Layer("W", "", (heads, size, x.shape[1]))
    return style.finished(contraction("merge_heads", "ihd,hdj->ij", context, weights))


def _feed_forward(style: _Style, x: Layer, hidden: int, kind: str) -> Layer:
    inner = activation(kind, style.linear(x, hidden))
    if kind == "silu":
        inner = layers.gate(inner, style.linear(x, hidden))
    return style.linear(inner, x.shape[1])


def _residual(
    x: Layer, norm: Callable[[Layer], Layer], before: bool, branch: Callable[[Layer], Layer]
) -> Layer:
    return add(branch(norm(x)), x) if before else norm(add(branch(x), x))


def transformer(draws: Draws, depth: int) -> Layer:
    """An encoder like BERT or ViT, or a decoder like GPT-2 or Llama, at prefill or at decode."""
    llama, decodes = draws.chance(0.4), draws.chance(0.25)
    style = _Style(biased=not llama, transposed=draws.chance(0.8 if llama else 0.3))
    norm = layers.rms_norm if llama else layers.layer_norm
    before = draws.chance(0.5) or llama
    width, size = draws.size(*WIDTHS), draws.size(32, 64, 64, 64, 80, 128)
    heads = max(width // size, 2)
    length = draws.size(*LENGTHS, *(draws.between(5, 400) for _ in range(4)))
    cache = length * draws.pick(1, 2, 4) if decodes else 0
    kind = "silu" if llama else draws.pick("gelu", "gelu", "relu")
    hidden = width * draws.pick(8, 11, 14, 16) // 4
    x = _matrix(draws.pick(1, 1, 1, 4) if decodes else length, width)
    for _ in range(depth):
        x = _residual(x, norm, before, lambda x: _attention(draws, style, x, heads, size, cache))
        x = _residual(x, norm, before, lambda x: _feed_forward(style, x, hidden, kind))
    return x


def mixer(draws: Draws, depth: int) -> Layer:
    """MLP-Mixer, which transposes its matrix to mix the rows."""
    style = _Style(biased=True, transposed=draws.chance(0.5))
    x = _matrix(draws.size(49, 64, 196, 256), draws.size(*WIDTHS[:10]))
    for _ in range(depth):
        rows = contraction("transpose", "ji->ij", layers.layer_norm(x))
        mixed = _feed_forward(style, rows, draws.size(256, 384, 512), "gelu")
        x = add(contraction("transpose", "ji->ij", mixed), x)
        x = add(_feed_forward(style, layers.layer_norm(x), 4 * x.shape[1], "gelu"), x)
    return x


def perceptron(draws: Draws, depth: int) -> Layer:
    """A classifier or a recommender, some of whose layers have a low-rank adapter or a gate."""
    style = _Style(biased=draws.chance(0.8), transposed=draws.chance(0.5))
    kind = draws.pick("relu", "relu", "tanh", "gelu")
    x = _matrix(draws.size(*BATCHES), draws.size(13, 39, 784, *WIDTHS))
    for _ in range(2 * depth):
        y = style.linear(x, draws.size(32, 64, *WIDTHS))
        if draws.chance(0.2):
            adapter = _Style(biased=False, transposed=style.transposed)
            y = add(y, adapter.linear(adapter.linear(x, draws.size(4, 8, 16)), y.shape[1]))
        if draws.chance(0.15):
            x = layers.gate(y, activation("sigmoid", style.linear(x, y.shape[1])))
        else:
            x = activation(kind, y)
    return classifier(draws, x)


def classifier(draws: Draws, features: Layer) -> Layer:
    style = _Style(biased=True, transposed=draws.chance(0.5))
    return layers.softmax(style.linear(features, draws.size(*CLASSES)))


def gradients(draws: Draws, depth: int) -> Layer:
    """The backward pass of a perceptron, up to the update of a layer's weights or its bias."""
    x = _matrix(draws.size(*BATCHES[3:], 2048, 4096), draws.size(*WIDTHS))
    for _ in range(2 * depth - 1):
        x = _Style(biased=False, transposed=True).linear(x, draws.size(*WIDTHS))
        output = x.parameter("Y", "ij")
        x = layers.elementwise("tanh_gradient", lambda e, y: e * (1.0 - y * y), x, output)
        x = add(x, x.parameter("G", "ij")) if draws.chance(0.3) else x
    if draws.chance(0.3):
        x = contraction("sum", "ij->j", x)
    else:
        x = contraction("matmul", "ki,kj->ij", _matrix(x.shape[0], draws.size(*WIDTHS)), x)
    return layers.elementwise("update", lambda e, w: w - 0.01 * e, x, x.parameter("W", x.axes))
