"""Stages with a 3 × 3 window, which Winograd's algorithm computes, and some that only nearly do."""

import math

from metaschedule.codegen.language.expr import walk

from .graphs import MAX_ELEMENTS, at, axes_of, extents, maker, plus, texts


@maker(3)
def convolution(g, dice):
    """Two dimensions slide. Each other one is a batch, a group or an input channel."""
    x = g.source((3, 4, 2), MAX_ELEMENTS) if dice.chance(0.4) else None
    if not x or min(x.shape) < 2:
        shape = [dice.between(2, 9), dice.between(2, 7), dice.pick([1, 2, 3, 5]), dice.pick([1, 2])]
        dtype = g.dtype if "float" in g.dtype else "float32"
        x = g.input(dice.shuffled(shape[: dice.between(2, 4)]), dtype)
    axes = axes_of(x.shape)
    sliding = sorted(range(len(axes)), key=lambda dim: -x.shape[dim])[:2]
    indices, kept, own, summed, inside = texts(axes), [], [], [], []
    for dim, (name, size) in enumerate(axes):
        role = "window" if dim in sliding else dice.pick(["channel", "channel", "batch", "group"])
        if role == "window":
            k, tap = g.reduce_axis(3)
            step, stride = dice.pick([1, 1, 1, 2]), 2 if dice.chance(0.04) else 1
            pad = max(dice.pick([0, 1, 1, 2]), step + 1 - size // 2)
            moved = f"(2 - {tap})" if dice.chance(0.2) else tap
            indices[dim] = plus(f"{name} * {stride} + {moved} * {step}".replace(" * 1", ""), -pad)
            inside += [f"({indices[dim]} >= 0)", f"({indices[dim]} < {size})"] * bool(pad)
            kept.append((name, (size + 2 * pad - 2 * step - 1) // stride + 1))
            own.append((tap, 3))
        elif role == "channel":
            k, indices[dim] = g.reduce_axis(size)
            own.append((indices[dim], size))
        else:
            kept.append((name, size))
            own += [(name, size)] * (role == "group")
            continue
        summed.append(k)
    column = "p", min(g.size(2 * MAX_ELEMENTS // math.prod(extents(kept))), 17)
    own = dice.shuffled([*own, column])
    pixel, weight = at(x, indices), at(g.input(extents(own), x.dtype), texts(own))
    padded = f"ms.if_then_else({' & '.join(inside)}, {{}}, 0)" if inside else "{}"
    term = " * ".join(dice.shuffled([padded.format(pixel), weight]))
    term = padded.format(f"{pixel} * {weight}") if dice.chance(0.25) else term
    axes = dice.shuffled([*kept, column]) if dice.chance(0.5) else [*kept, column]
    g.stage(axes, f"ms.sum({term}, [{', '.join(dice.shuffled(summed))}])")


def is_continuous(workload):
    """Whether a small error in a float stays small, since nothing compares or truncates one."""
    for stage in workload.stages:
        if stage.reduce_axes and not isinstance(stage.body.value[0], str):
            return False
        for node in walk(stage.body):
            jumps = node.op in ("floordiv", "mod") or "float" not in node.dtype
            if jumps and any("float" in each.dtype for each in node.args):
                return False
    return True
