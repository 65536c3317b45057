"""Operators that only move elements."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language.expr import Expr, const, if_then_else
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators.registry import SELECT, Kind, register
from metaschedule.workloads.onnx.views import Point, View, all_hold, index_expr


def _with(at: Point, dim: int, index: Affine) -> list[Affine]:
    return [*at[:dim], index, *at[dim + 1 :]]


def strip(x: View, dim: int, start: int, extent: int, step: int = 1) -> View:
    """A strided slice of `x` along one dimension."""
    shape = [*x.shape[:dim], extent, *x.shape[dim + 1 :]]
    return x.moved(shape, lambda at: _with(at, dim, at[dim] * step + start))


def _joined(parts: Sequence[View], dim: int) -> View:
    parts = [part for part in parts if part.shape[dim]]
    *starts, total = itertools.accumulate([part.shape[dim] for part in parts], initial=0)

    def read(at: Point, first: int, last: int) -> Expr:
        if first == last:
            return parts[first][_with(at, dim, at[dim] - starts[first])]
        middle = (first + last + 1) // 2
        sides = read(at, first, middle - 1), read(at, middle, last)
        return if_then_else(index_expr(at[dim]) < starts[middle], *sides)

    def part_of(index: int) -> int:
        return max(bisect.bisect(starts, index) - 1, 0)

    shape = [*parts[0].shape[:dim], total, *parts[0].shape[dim + 1 :]]
    return View(shape, lambda at: read(at, part_of(at[dim].lo), part_of(at[dim].hi)))


def bordered(x: View, before: Sequence[int], shape: Sequence[int], fill: Expr) -> View:
    """Pads `x` to `shape` with `fill`, of which `before` elements come first in each dimension."""

    def read(at: Point) -> Expr:
        inner = [index - low for index, low in zip(at, before, strict=True)]
        inside = all_hold([*inner, *map(affine.below, inner, x.shape)])
        return x[inner] if inside is None else if_then_else(inside, x[inner], fill)

    return View(shape, read)


@register("Reshape, Flatten, Squeeze, Unsqueeze, Identity, Dropout", Kind.RESHAPE)
def _reshape(node: Node, x: View) -> View:
    if node.op == "Dropout" and node.get("training_mode", False, 2):
        raise Unsupported("it is set up for training")
    return x.reshaped(node.output.shape)


@register("Transpose", Kind.VIEW)
def _transpose(node: Node, x: View) -> View:
    return x.transposed(node.get("perm") or range(len(x.shape))[::-1])


@register("Expand", Kind.VIEW)
def _expand(node: Node, x: View) -> View:
    return x.broadcast(node.output.shape)


@register("Tile", Kind.VIEW)
def _tile(node: Node, x: View) -> View:
    return x.moved(node.output.shape, lambda at: [i % n for i, n in zip(at, x.shape, strict=True)])


@register("Slice", Kind.VIEW)
def _slice(node: Node, x: View) -> View:
    starts, ends = node.get("starts", position=1), node.get("ends", position=2)
    axes, steps = node.get("axes", range(len(starts)), 3), node.get("steps", [1] * len(starts), 4)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = x.shape[axis]
        taken = range(extent)[max(start, -extent) : end : step]
        x = strip(x, axis % len(x.shape), taken.start, len(taken), step if len(taken) > 1 else 1)
    return x


@register("Split", Kind.VIEW)
def _split(node: Node, x: View) -> list[View]:
    if not all(node.outputs):
        raise Unsupported("one of its outputs is left out")
    dim = node.get("axis", 0) % len(x.shape)
    extents = [each.shape[dim] for each in node.outputs if each]
    starts = itertools.accumulate(extents, initial=0)
    return [strip(x, dim, start, extent) for extent, start in zip(extents, starts, strict=False)]


@register("DepthToSpace", Kind.VIEW)
def _depth_to_space(node: Node, x: View) -> View:
    (n, _, h, w), size, c = x.shape, node.get("blocksize"), node.output.shape[1]
    if node.get("mode", "DCR") == "DCR":
        blocks = x.reshaped([n, size, size, c, h, w]).transposed([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshaped([n, c, size, size, h, w]).transposed([0, 1, 4, 2, 5, 3])
    return blocks.reshaped(node.output.shape)


@register("SpaceToDepth", Kind.VIEW)
def _space_to_depth(node: Node, x: View) -> View:
    (n, c, h, w), size = x.shape, node.get("blocksize")
    order = [0, 3, 5, 1, 2, 4] if node.get("mode", "DCR") == "DCR" else [0, 1, 3, 5, 2, 4]
    blocks = x.reshaped([n, c, h // size, size, w // size, size]).transposed(order)
    return blocks.reshaped(node.output.shape)


@register(SELECT, Kind.VIEW)
def _select(node: Node, x: View) -> View:
    dim, index = node.get("axis", 0) % len(x.shape), node.get("indices", position=1)
    return strip(x, dim, index % x.shape[dim], 1).reshaped(node.output.shape)


@register("Concat", Kind.COPY, None)
def _concat(node: Node, *parts: View) -> View:
    return _joined(parts, node.get("axis") % len(node.output.shape))


@register("Pad", Kind.COPY)
def _pad(node: Node, x: View) -> View:
    pads, mode, rank = node.get("pads", position=1), node.get("mode", "constant"), len(x.shape)
    axes, before = [each % rank for each in node.get("axes", range(rank), 3)], [0] * rank
    for dim, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[dim] = low
        if mode == "constant" or not (low or high):
            continue
        extent = x.shape[dim] + min(low, 0) + min(high, 0)  # a negative border is cut off first
        x, low, high = strip(x, dim, max(-low, 0), extent), max(low, 0), max(high, 0)
        if extent < 1 or (mode != "edge" and max(low, high) >= extent):
            raise Unsupported(f"its `{mode}` border is as wide as its input")
        first, last, step = {
            "edge": (0, extent - 1, 0),
            "reflect": (low, extent - 2, -1),
            "wrap": (extent - low, 0, 1),
        }[mode]
        x = _joined([strip(x, dim, first, low, step), x, strip(x, dim, last, high, step)], dim)
    if mode != "constant":
        return x
    fill = [*np.ravel(node.get("value", 0, 2)).tolist(), 0][0]
    dtype = node.output.element_type
    return bordered(x, before, node.output.shape, const(fill, dtype))


@register("OneHot", Kind.COPY)
def _one_hot(node: Node, indices: View) -> View:
    shape, dtype = node.output.shape, node.output.element_type
    dim = node.get("axis", -1) % len(shape)
    off, on = (const(each, dtype) for each in node.get("values", position=2))

    def read(at: Point) -> Expr:
        index = indices.shared()[[*at[:dim], *at[dim + 1 :]]].astype("int64")
        hot = (index == index_expr(at[dim])) | (index == index_expr(at[dim] - shape[dim]))
        return if_then_else(hot, on, off)

    return View(shape, read)


@register("Trilu", Kind.COPY)
def _triangle(node: Node, x: View) -> View:
    shift, sign = int(np.ravel(node.get("k", 0, 1))[0]), 1 if node.get("upper", 1) else -1

    def read(at: Point) -> Expr:
        kept = all_hold([(at[-1] - at[-2] - shift) * sign])
        return x[at] if kept is None else if_then_else(kept, x[at], 0)

    return View(x.shape, read)


@register("Gather", Kind.COPY, 2)
def _gather(node: Node, x: View, indices: View) -> View:
    dim = node.get("axis", 0) % len(x.shape)
    end = dim + len(indices.shared().shape)

    def read(at: Point) -> Expr:
        return x.gathered([*at[:dim], indices[at[dim:end]], *at[end:]])

    return View(node.output.shape, read)


@register("GatherElements", Kind.COPY, 2)
def _gather_elements(node: Node, x: View, indices: View) -> View:
    dim = node.get("axis", 0) % len(x.shape)

    def read(at: Point) -> Expr:
        return x.gathered([*at[:dim], indices[at], *at[dim + 1 :]])

    return View(indices.shape, read)


@register("GatherND", Kind.COPY, 2)
def _gather_nd(node: Node, x: View, indices: View) -> View:
    batch, outer = node.get("batch_dims", 0), len(indices.shared().shape) - 1

    def read(at: Point) -> Expr:
        found = [indices[[*at[:outer], affine.constant(n)]] for n in range(indices.shape[-1])]
        return x.gathered([*at[:batch], *found, *at[outer:]])

    return View(node.output.shape, read)
