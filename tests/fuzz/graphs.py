"""The kinds of stage that a graph is made of. Each maker writes one `ms.compute`, or a few.

Every stage holds whole numbers, which keeps sums exact. An axis is a pair of its text and extent.
"""

import math
import zlib
from typing import Any, NamedTuple

SIZES = (2, 1, 3, 4, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 15, 16, 16, 17, 24, 31, 32, 33, 65)
DTYPES = {"float32": 8, "int32": 2, "float16": 3, "float64": 1, "int8": 1, "uint8": 1, "int64": 1}
REDUCERS = {"sum": 3, "max": 1, "min": 1}
MAX_ELEMENTS = 700
CONSTANTS = 4  # one input in so many is constant
MAKERS = {}


class Named(NamedTuple):
    name: str  # in the script
    shape: tuple[int, ...]
    dtype: str
    tensor: Any


def maker(weight):
    def add(function):
        MAKERS[function] = weight
        return function

    return add


def axes_of(shape):
    return list(zip("ijlmn", shape, strict=False))


def plus(index, offset):
    return f"{index} {'-+'[offset > 0]} {abs(offset)}" if offset else index


def at(tensor, indices):
    return f"{tensor.name}[{', '.join(indices) or '()'}]"


def texts(axes):
    return [text for text, _ in axes]


def extents(axes):
    return tuple(extent for _, extent in axes)


def replaced(items, position, *new):
    return [*items[:position], *new, *items[position + 1 :]]


class Graph:
    def __init__(self, script):
        self.script, self.dice, self.dtype = script, None, None
        self.inputs, self.stages = [], []

    def grow(self, dice):
        self.dice = dice
        make = dice.weighted(MAKERS)
        self.dtype = self.dtype or dice.weighted(DTYPES)
        make(self, dice)

    def define(self, prefix, expression):
        name = f"{prefix}{len(self.script.lines)}"
        self.script.define(f"{name} = {expression.replace('NAME', repr(name))}")
        return name

    def size(self, room):
        return self.dice.pick([n for n in SIZES if n <= max(room, 1)])

    def shape(self, rank, room=MAX_ELEMENTS):
        sizes = []
        for left in reversed(range(rank)):
            sizes.append(self.size(room // math.prod(sizes) // 2**left))
        return tuple(self.dice.shuffled(sizes))

    def tensors(self, prefix, expression):
        """Those that the expression gives: one, or a tuple."""
        name = self.define(prefix, expression)
        made = self.script.names[name]
        if isinstance(made, tuple):
            return [Named(f"{name}[{n}]", e.shape, e.dtype, e) for n, e in enumerate(made)]
        return [Named(name, made.shape, made.dtype, made)]

    def placeholder(self, prefix, shape, dtype, constant=False):
        mark = ", constant=True" * constant
        return self.tensors(prefix, f"ms.placeholder({tuple(shape)}, {dtype!r}, NAME{mark})")[0]

    def input(self, shape, dtype=None):
        dtype = dtype or (self.dice.weighted(DTYPES) if self.dice.chance(0.1) else self.dtype)
        constant = zlib.crc32(f"{shape}{len(self.script.lines)}".encode()) % CONSTANTS == 0
        self.inputs.append(self.placeholder("x", shape, dtype, constant))
        return self.inputs[-1]

    def compute(self, axes, body):
        """Out of the sight of other makers."""
        names = ", ".join(texts(axes))
        return self.tensors("t", f"ms.compute({extents(axes)}, lambda {names}: {body}, NAME)")

    def stage(self, axes, body):
        self.stages += self.compute(axes, body)
        return self.stages[-1]

    def reduce_axis(self, extent):
        """Its name, and an index that runs from 0 wherever the axis starts."""
        start = self.dice.pick([0, 0, 0, 1, -1, -2, 5])
        span = (start, start + extent) if start else extent
        name = self.define("k", f"ms.reduce_axis({span}, NAME)")
        return name, f"({plus(name, -start)})" if start else name

    def reduced(self, term, names):
        return f"ms.{self.dice.weighted(REDUCERS)}({term}, [{', '.join(names)}])"

    def source(self, ranks=(1, 2, 3, 4), room=2 * MAX_ELEMENTS):
        """Mostly the last stage, so that graphs are deep."""
        fit = [
            each
            for each in (*self.stages[::-1], *self.inputs)
            if len(each.shape) in ranks and math.prod(each.shape) <= room
        ]
        if fit:
            return self.dice.pick(fit) if self.dice.chance(0.3) else fit[0]
        rank = self.dice.weighted({n: (1, 2, 6, 3, 1)[n] for n in ranks})
        return self.input(self.shape(rank, min(room, MAX_ELEMENTS)))

    def fitted(self, axis, size):
        """An index in `range(size)` that is made of the axis."""
        (text, extent), dice = axis, self.dice
        if extent > size:
            return dice.pick([f"{text} % {size}", f"{text} // {-(-extent // size)}"])
        step = dice.between(1, min((size - 1) // max(extent - 1, 1), 3) or 1)
        first = dice.between(0, size - 1 - (extent - 1) * step)
        scaled = f"{text} * {step}" if step > 1 else text
        return f"{size - 1 - first} - {scaled}" if dice.chance(0.15) else plus(scaled, first)

    def operand(self, axes):
        """A read over some of the axes: of a new input, or of any tensor, which makes a diamond."""
        dice, known = self.dice, [*self.stages[::-1], *self.inputs]
        if not (axes and known and dice.chance(0.55)):
            used = dice.some(axes, 0) if dice.chance(0.5) else axes
            return at(self.input(extents(used)), texts(used))
        tensor, free, indices = dice.pick(known), list(axes), []
        for size in tensor.shape:
            axis = next((each for each in free if each[1] == size), None) or dice.pick(free or axes)
            free = [each for each in free if each != axis]
            indices.append(self.fitted(axis, size))
        return at(tensor, indices)

    def whole(self, ranks=(1, 2, 3, 4), room=2 * MAX_ELEMENTS):
        """A tensor, its axes, and one dimension."""
        tensor = self.source(ranks, room)
        return tensor, axes_of(tensor.shape), self.dice.between(0, max(len(tensor.shape) - 1, 0))

    def computed(self, tensor):
        """Mostly a stage in place of an input, which leaves more to schedule."""
        if tensor in self.stages or self.dice.chance(0.25):
            return tensor
        axes = axes_of(tensor.shape)
        return self.stage(axes, f"{at(tensor, texts(axes))} + 1")

    def outputs(self, stages):
        """Those that nothing reads, and some that are read too."""
        read = [source for stage in stages for source in stage.tensor.sources]
        for tensor in read:
            read += [source for source in tensor.sources if source not in read]
        return [e.name for e in stages if e.tensor not in read or self.dice.chance(0.12)]


UNARY = ("{} + 1", "{} * 2", "-{}", "abs({})", "ms.maximum({}, 0)", "{} ** 2", "{} // 2", "{} % 5")
BINARY = (
    "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * 3 + {1}", "ms.maximum({0}, {1})",
    "ms.minimum({0}, {1})", "ms.if_then_else({0} > 1, {1}, {0})",
    "ms.if_then_else(({0} < {1}) | ({1} == 2), {0} + 1, {1})",
)  # fmt: skip
ROUNDED = (  # at whole numbers, these are far from the next step of the conversion that follows
    "{} / 3", "ms.sqrt(abs({}.astype('float32')))", "ms.tanh({}) * 8 + 0.4", "ms.erf({}) * 8 + 0.4",
    "ms.exp(ms.minimum({}, 3)) + 0.4", "ms.log(ms.minimum(ms.maximum({}, 1), 6)) * 2 + 0.3",
    "ms.sin(ms.minimum(ms.maximum({}, 0), 6)) * 2 + 0.5",
    "ms.cos(ms.minimum(ms.maximum({}, 0), 6)) * 2 + 0.5",
    "ms.log1p(ms.minimum(ms.maximum({}, 0), 5)) * 2 + 0.3", "ms.expm1(ms.minimum({}, 3)) + 0.4",
    "ms.minimum(ms.maximum({}, 0), 6) ** 1.5 + 0.5", "1.5 ** ms.minimum({}, 4) + 0.3",
)  # fmt: skip


@maker(4)
def unary(g, dice):
    x, axes, _ = g.whole((1, 2, 3, 4, 0))
    g.stage(axes, dice.pick(UNARY).format(at(x, texts(axes))))


@maker(6)
def binary(g, dice):
    x, axes, _ = g.whole()
    g.stage(axes, dice.pick(BINARY).format(at(x, texts(axes)), g.operand(axes)))


@maker(0.7)
def function(g, dice):
    x, axes, _ = g.whole()
    value = dice.pick(ROUNDED).format(at(x, texts(axes)))
    g.stage(axes, f"({value}).astype('int32').astype({x.dtype!r})")


@maker(1.5)
def cast(g, dice):
    x, axes, _ = g.whole()
    g.stage(axes, f"{at(x, texts(axes))}.astype({dice.pick(list(DTYPES))!r})")


@maker(1.5)
def of_indices(g, dice):
    x, axes, _ = g.whole()
    (a, _), (b, n), value = dice.pick(axes), dice.pick(axes), at(x, texts(axes))
    number = dice.pick([a, f"({a} * 3 - {b}) // 2", f"({a} - {b}) % 3"])
    test = dice.pick([f"{a} <= {b}", f"({a} + {b}) % 2 == 0", f"{b} // 2 != 1", f"{b} * 2 > {n}"])
    masked = f"ms.if_then_else({test}, {value}, {g.operand(axes)})"
    g.stage(axes, dice.pick([masked, f"{value} + ({number}).astype({x.dtype!r})"]))


@maker(1.5)
def broadcast(g, dice):
    x = g.source((1, 2, 3, 0), MAX_ELEMENTS // 2)
    dim, shape = dice.between(0, len(x.shape)), list(x.shape)
    shape.insert(dim, g.size(MAX_ELEMENTS // math.prod(shape)))
    axes = axes_of(shape)
    value = at(x, replaced(texts(axes), dim))
    g.stage(axes, f"{value} + {g.operand(axes)}" if dice.chance(0.7) else value)


@maker(2)
def transpose(g, dice):
    x, axes, _ = g.whole((2, 3, 4))
    g.stage(dice.shuffled(axes)[::-1], at(x, texts(axes)))


@maker(3)
def sliced(g, dice):
    """Cropped, strided, reversed, repeated or wrapped around."""
    x, axes, dim = g.whole()
    name, size = axes[dim]
    most = 2 * size + 1 if math.prod(x.shape) < MAX_ELEMENTS // 2 and dice.chance(0.3) else size
    axis = name, most + 1 - dice.between(1, most)
    rolled = f"({name} * {dice.between(1, 3)} - {dice.between(0, 5)}) % {size}"
    index = rolled if dice.chance(0.2) else g.fitted(axis, size)
    g.stage(replaced(axes, dim, axis), at(x, replaced(texts(axes), dim, index)))


@maker(1.5)
def reshape(g, dice):
    x, axes, dim = g.whole((2, 1, 3))
    name, size = axes[dim]
    if dim and dice.chance(0.6):
        merged = [*axes[: dim - 1], (name, axes[dim - 1][1] * size), *axes[dim + 1 :]]
        g.stage(
            merged, at(x, replaced(texts(merged), dim - 1, f"{name} // {size}, {name} % {size}"))
        )
    else:
        inner = dice.between(1, min(size, 8))
        cut = replaced(axes, dim, (name, size // inner), ("p", inner))
        g.stage(cut, at(x, replaced(texts(axes), dim, f"{name} * {inner} + p")))


@maker(4)
def stencil(g, dice):
    x, axes, _ = g.whole()
    x = g.computed(x)
    reach = [dice.between(0, min(size - 1, 3)) for size in x.shape]
    middle = [dice.between(0, n) for n in reach]
    offsets = dice.shuffled([[0] * len(reach), reach, middle])[: dice.between(2, 3)]
    taps = [at(x, map(plus, texts(axes), each)) for each in offsets]
    inner = [(name, size - n) for (name, size), n in zip(axes, reach, strict=True)]
    g.stage(inner, " - ".join(taps))


@maker(2)
def read_twice(g, dice):
    """At indices that may move apart: mirrored, at two strides, or transposed."""
    x, axes, dim = g.whole()
    name, size = axes[dim]
    axes[dim] = name, dice.pick([size, -(-size // 2), -(-size // 3)])
    first, second = (replaced(texts(axes), dim, g.fitted(axes[dim], size)) for _ in range(2))
    mirrored = replaced(first, dim, f"{size - 1} - ({first[dim]})")
    crossed = [g.fitted(axis, n) for axis, n in zip(dice.shuffled(axes), x.shape, strict=True)]
    g.stage(axes, f"{at(x, first)} * 2 - {at(x, dice.pick([second, mirrored, crossed]))}")


@maker(1.5)
def siblings(g, dice):
    """Two readers of one stage, which a third may join."""
    x, axes, _ = g.whole()
    x = g.computed(x)
    pair = [g.stage(axes, dice.pick(UNARY).format(at(x, texts(axes)))) for _ in range(2)]
    if dice.chance(0.5):
        g.stage(axes, " - ".join(at(each, texts(axes)) for each in pair))


@maker(3)
def padded(g, dice):
    x, axes, _ = g.whole(room=MAX_ELEMENTS)
    indices, tests = texts(axes), []
    for dim in dice.some(range(len(axes)))[:2]:
        (name, size), before, after = axes[dim], dice.between(0, 2), dice.between(0, 2)
        axes[dim], indices[dim] = (name, before + size + after), plus(name, -before)
        tests += [f"({name} >= {before})", f"({name} < {before + size})"]
    inside, value, fill = " & ".join(tests), at(x, indices), dice.pick([0, 0, 9])
    ways = f"{inside}, {value}, {fill}", f"~({inside}), {fill}, {value}"
    g.stage(axes, f"ms.if_then_else({dice.pick(ways)})")


@maker(1.5)
def concatenated(g, dice):
    x, axes, dim = g.whole(room=MAX_ELEMENTS)
    name, size = axes[dim]
    more = dice.between(1, size + 1)
    rest = g.operand(replaced(axes, dim, (f"({name} - {size})", more)))
    body = f"ms.if_then_else({name} < {size}, {at(x, texts(axes))}, {rest})"
    g.stage(replaced(axes, dim, (name, size + more)), body)


@maker(1.5)
def gather(g, dice):
    """Some of the indices are negative, and in small tensors some are out of range."""
    x, axes, dim = g.whole()
    name, size = axes[dim]
    axes[dim] = name, g.size(MAX_ELEMENTS * size // math.prod(x.shape))
    used = dice.some(axes) if dice.chance(0.3) else [axes[dim]]
    table = g.input(extents(used), dice.pick(["int32", "int64", "int8", "uint8"]))
    index = plus(at(table, texts(used)), min(size // 2, 100))
    if dice.chance(0.3):
        index = at(g.stage(used, index), texts(used))
    g.stage(axes, at(x, replaced(texts(axes), dim, index)))


@maker(6)
def reduction(g, dice):
    x, axes, _ = g.whole()
    indices, names, kept = texts(axes), [], list(axes)
    for dim in dice.some(range(len(axes)))[: dice.pick([1, 1, 2, 3])]:
        name, indices[dim] = g.reduce_axis(axes[dim][1])
        names.append(name)
        kept.remove(axes[dim])
    term = dice.pick(["{}", "{}", "{}", "{} - 8", *UNARY[:4]]).format(at(x, indices))
    total = g.reduced(term, names)
    result = g.stage(kept, f"{total} + {g.operand(kept)}" if dice.chance(0.15) else total)
    if dice.chance(0.3):  # as in softmax
        g.stage(axes, f"{at(x, texts(axes))} - {at(result, texts(kept))}")


OWN_REDUCERS = (  # the combine, the identity, and the term, of a value and its index
    ("ms.maximum(a, b)", "-float('inf')", "{0}"),
    ("a * b", "1", "({0}.astype('int64') | 1)"),
    ("(ms.minimum(a[0], b[0]), a[1] + b[1])", "(float('inf'), 0)", "({0}, {0} * 2)"),
    (
        "(ms.maximum(a[0], b[0]), ms.if_then_else(a[0] == b[0], ms.minimum(a[1], b[1]), "
        "ms.if_then_else(a[0] > b[0], a[1], b[1])))",
        "(-float('inf'), float('inf'))",
        "({0}, {1})",
    ),
    (
        "(a[0] + b[0], a[1] + b[1] + a[0] * b[0], a[2] | b[2])",
        "(0, 0, 0)",
        "({0}.astype('int32'), 0, {0}.astype('int32').astype('uint8'))",
    ),
)


@maker(2.5)
def own_reduction(g, dice):
    x, axes, _ = g.whole()
    dims = dice.shuffled(range(len(axes)))[: dice.pick([1, 1, 2])]
    indices, names = texts(axes), []
    for dim in dims:
        name, indices[dim] = g.reduce_axis(axes[dim][1])
        names.append(name)
    combine, identity, term = dice.pick(OWN_REDUCERS)
    reducer = g.define("r", f"ms.reducer(lambda a, b: {combine}, {identity})")
    body = f"{reducer}({term.format(at(x, indices), names[0])}, [{', '.join(names)}])"
    g.stage([axis for dim, axis in enumerate(axes) if dim not in dims], body)


@maker(3)
def scan(g, dice):
    """Over the first axis, with one state or two. A step may look further back, or sideways."""
    x, axes, _ = g.whole((2, 1, 3), MAX_ELEMENTS // 2)
    (now, steps), *rest = axes
    start, count = dice.between(1, min(steps, 2)), dice.pick([1, 1, 2])
    states = [g.placeholder("u", x.shape, x.dtype) for _ in range(count)]

    def earlier(state):
        place, when = texts(rest), f"{now} - {dice.between(1, start)}"
        if not rest or dice.chance(0.5):
            return at(state, [when, *place])
        dim = dice.between(0, len(rest) - 1)
        name, size = rest[dim]
        if dice.chance(0.6):
            there = dice.pick([f"({name} + 1) % {size}", f"{size - 1} - {name}", f"{name} // 2"])
            return at(state, [when, *replaced(place, dim, there)])
        k, there = g.reduce_axis(size)
        term = at(state, [when, *replaced(place, dim, there)])
        return at(g.compute(axes, g.reduced(f"{term} + {at(x, texts(axes))}", [k]))[0], texts(axes))

    inits, updates = [], []
    for _ in states:
        first = [(now, start), *rest]
        given = dice.chance(0.5) and g.input(extents(first), x.dtype)
        inits.append(given or g.compute(first, at(x, texts(axes)))[0])
        value = f"{earlier(dice.pick(states))} + {at(dice.pick([x, *updates]), texts(axes))}"
        if dice.chance(0.5):
            value = f"{at(g.compute(axes, value)[0], texts(axes))} - {earlier(dice.pick(states))}"
        updates += g.compute(axes, f"({value}) % 23")
    lists = [", ".join(each.name for each in tensors) for tensors in (inits, updates, states)]
    arguments = ", ".join(lists if count == 1 else [f"[{each}]" for each in lists])
    g.stages += g.tensors("t", f"ms.scan({arguments}, NAME)")


@maker(4)
def window(g, dice):
    """Pooling or a convolution along one dimension, which may pad as it reads."""
    x, axes, dim = g.whole((2, 1, 3))
    x = g.computed(x)
    (name, size), pad = axes[dim], dice.pick([0, 0, 1, 2])
    taps = dice.between(1, min(size + 2 * pad, 5))
    dilation = 2 if 2 * taps <= size and dice.chance(0.2) else 1
    stride, (k, tap) = dice.pick([1, 1, 2, 3]), g.reduce_axis(taps)
    axes[dim] = name, (size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
    index = plus(f"{name} * {stride} + {tap} * {dilation}".replace(" * 1", ""), -pad)
    term = at(x, replaced(texts(axes), dim, index))
    if pad:
        term = f"ms.if_then_else(({index} >= 0) & ({index} < {size}), {term}, 0)"
    if dice.chance(0.5):
        filters = [("p", g.size(MAX_ELEMENTS // math.prod(extents(axes))))][: dice.between(0, 1)]
        weights = g.input((taps, *extents(filters)))
        g.stage(axes + filters, f"ms.sum({term} * {at(weights, [tap, *texts(filters)])}, {k})")
    else:
        g.stage(axes, g.reduced(term, [k]))


@maker(0.7)
def triangular(g, dice):
    x, axes, dim = g.whole((1, 2), 200)
    k, index = g.reduce_axis(axes[dim][1])
    value = at(x, replaced(texts(axes), dim, index))
    g.stage(axes, g.reduced(f"ms.if_then_else({index} <= {axes[dim][0]}, {value}, 1)", [k]))


@maker(5)
def contraction(g, dice, dtype=None):
    x, axes, _ = g.whole((2, 3, 1))
    indices, summed, names, kept = texts(axes), [], [], list(axes)
    for dim in dice.shuffled(range(len(axes)))[: 1 + (len(axes) > 2 and dice.chance(0.4))]:
        name, indices[dim] = g.reduce_axis(axes[dim][1])
        summed.append((indices[dim], axes[dim][1]))
        names.append(name)
        kept.remove(axes[dim])
    batch = kept[: len(kept) > 1 and dice.chance(0.5)]
    largest = max(math.prod(extents(kept)), math.prod(extents(batch + summed)))
    column = "p", g.size(2 * MAX_ELEMENTS // largest)
    own = dice.shuffled([*batch, *summed, column])
    right = g.operand(own) if dice.chance(0.3) else at(g.input(extents(own), dtype), texts(own))
    wide = "float32" if "float" in x.dtype else "int32"
    widened = f".astype({wide!r})" if dice.chance(0.3) else ""
    term = f"{at(x, indices)}{widened} * {right}{widened}"
    g.stage([*kept, column], f"ms.sum({term}, [{', '.join(names)}])")


@maker(2.5)
def of_bytes(g, dice):
    """A product of bytes that fill their range, less zero points. It may slide along its sum."""
    x, axes, dim = g.whole((2, 3, 1))
    left, right = (dice.pick(["int8", "uint8"]) for _ in range(2))
    x = g.stage(axes, f"({at(x, texts(axes))}.astype('int32') * 37).astype({left!r})")
    (name, size), kept = axes[dim], replaced(axes, dim)
    depth = dice.between(1, size) if dice.chance(0.3) else size
    k, step = g.reduce_axis(depth)
    stride, index = dice.pick([1, 2, depth]), step
    if depth < size:
        kept.append((name, (size - depth) // stride + 1))
        index = f"{name} * {stride} + {step}"
    column = "p", g.size(2 * MAX_ELEMENTS // max(math.prod(extents(kept)), depth))
    own = dice.shuffled([(step, depth), column])
    reads = at(x, replaced(texts(axes), dim, index)), at(g.input(extents(own), right), texts(own))
    a, b = f"{reads[0]}.astype('int32')", f"({reads[1]} * 37).astype('int32')"
    a = f"({a} - 99)" if dice.chance(0.4) else a
    b = f"({b} - {at(g.input(column[1:], right), 'p')})" if dice.chance(0.4) else b
    g.stage([*kept, column], f"ms.sum({a} * {b}, {k})")


@maker(2)
def for_tensor_cores(g, dice):
    x, axes, _ = g.whole((2, 3))
    if x.dtype != "float16":
        g.stage(axes, f"{at(x, texts(axes))}.astype('float16')")
    contraction(g, dice, "float16")
