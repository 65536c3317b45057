"""Random chains of contractions, with what networks put between them, at awkward shapes."""

import math

import metaschedule as ms

SIZES = (3, 5, 8, 13, 16, 20, 32, 35, 48)
MAX_ELEMENTS = 20_000


class Chain:
    """Each method adds a link to `x`, whose last dimension has the features."""

    def __init__(self, dice):
        self.dice, self.inputs, self.earlier = dice, [], []
        sides = [dice.choice(SIZES[: 9 - 3 * n]) for n in range(dice.randint(1, 3))]
        self.x = self.given([*sides[::-1], dice.choice(SIZES[:5])], constant=False)

    def given(self, shape, constant=None):
        constant = self.dice.random() < 0.6 if constant is None else constant
        self.inputs.append(ms.placeholder(shape, name=f"X{len(self.inputs)}", constant=constant))
        return self.inputs[-1]

    def add(self, shape, body):
        self.earlier.append(self.x)
        self.x = ms.compute(shape, body, f"T{len(self.earlier)}")
        return self.x

    def features(self):
        room = MAX_ELEMENTS // math.prod(self.x.shape[:-1])
        return self.dice.choice([n for n in SIZES if n <= room] or SIZES[:1])

    def product(self):
        x, n, k = self.x, self.features(), ms.reduce_axis(self.x.shape[-1], "k")
        batch = int(len(x.shape) > 2 and self.dice.random() < 0.4)
        step = self.dice.choice((1, -1))
        w = self.given([*x.shape[:batch], *(x.shape[-1], n)[::step]])
        self.add(
            (*x.shape[:-1], n),
            lambda *i: ms.sum(x[(*i[:-1], k)] * w[(*i[:batch], *(k, i[-1])[::step])], k),
        )

    def window(self):
        """A depthwise convolution along one dimension, perhaps padded, strided or dilated."""
        x, dim = self.x, self.dice.randrange(len(self.x.shape) - 1)
        stride, gap, extent = self.dice.randint(1, 2), self.dice.randint(1, 2), self.x.shape[dim]

        def moved(values, value):
            return (*values[:dim], value, *values[dim + 1 :])

        def padded(*i, x=x):
            is_inside = (i[dim] >= gap) & (i[dim] < extent + gap)
            return ms.if_then_else(is_inside, x[moved(i, i[dim] - gap)], 0)

        if extent <= 2 * gap or self.dice.random() < 0.7:
            x = self.add(moved(x.shape, extent + 2 * gap), padded)
        r, w = ms.reduce_axis(3, "r"), self.given((3, x.shape[-1]))
        self.add(
            moved(x.shape, (x.shape[dim] - 2 * gap - 1) // stride + 1),
            lambda *i: ms.sum(x[moved(i, i[dim] * stride + r * gap)] * w[r, i[-1]], r),
        )

    def activation(self):
        x, bias = self.x, self.given(self.x.shape[-1:])
        self.add(x.shape, lambda *i: ms.tanh(x[i] * 0.25 + bias[i[-1]]))

    def softmax(self):
        x, k = self.x, ms.reduce_axis(self.x.shape[-1], "k")
        top = self.add(x.shape[:-1], lambda *i: ms.max(x[(*i, k)], k))
        powers = self.add(x.shape, lambda *i: ms.exp((x[i] - top[i[:-1]]) * 0.25))
        total = self.add(x.shape[:-1], lambda *i: ms.sum(powers[(*i, k)], k))
        if self.dice.random() < 0.5:  # the division comes after the next product
            self.x = powers
            self.product()
        y = self.x if self.x is not total else powers
        self.add(y.shape, lambda *i: y[i] / total[i[:-1]])

    def gate(self):
        """Multiplies by an earlier value of the same shape, or by another product of its source."""
        x = self.x
        self.product()
        first, self.x = self.x, x
        w, k = self.given((x.shape[-1], first.shape[-1])), ms.reduce_axis(x.shape[-1], "k")
        second = self.add(first.shape, lambda *i: ms.sum(x[(*i[:-1], k)] * w[k, i[-1]], k))
        self.add(first.shape, lambda *i: ms.tanh(first[i]) * second[i])

    def residual(self):
        x, others = self.x, [e for e in self.earlier if e.shape[:-1] == self.x.shape[:-1]]
        if others:
            y = self.dice.choice(others)
            self.add(x.shape, lambda *i: x[i] + y[(*i[:-1], i[-1] % y.shape[-1])])

    def transpose(self):
        x, dim = self.x, self.dice.randrange(len(self.x.shape) - 1)

        def swapped(values):
            return (*values[:dim], values[dim + 1], values[dim], *values[dim + 2 :])

        self.add(swapped(x.shape), lambda *i: x[swapped(i)] + 1)

    def flatten(self):
        x, n = self.x, self.x.shape[1]
        if len(x.shape) > 2:
            shape = (x.shape[0] * n, *x.shape[2:])
            self.add(shape, lambda *i: x[(i[0] // n, i[0] % n, *i[1:])] * 0.5)


def workload(dice):
    """Two or three contractions. Now and then a value in between is an output too."""
    chain = Chain(dice)
    between = [chain.activation] * 3 + [chain.softmax] * 2
    between += [chain.gate, chain.residual, chain.transpose, chain.flatten]
    for n in range(dice.randint(2, 3)):
        (chain.window if n and dice.random() < 0.4 else chain.product)()
        for _ in range(dice.choice((0, 1, 1, 1, 2))):
            dice.choice(between)()
    computed = [each for each in chain.earlier if each not in chain.inputs]
    others = [dice.choice(computed)] * (dice.random() < 0.15)
    return ms.Workload(chain.inputs, [chain.x, *others])
