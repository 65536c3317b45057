"""Random graphs against ONNX Runtime: whatever is fused, and in whichever layout, values hold.

`RANDOM_GRAPHS=5000 pytest tests/workloads/onnx/test_random_graphs.py` tries more.
"""

import math
import os
import random

import pytest

from support.onnx_models import Model, assert_close, assert_matches, by_reference, by_runtime

COUNT = int(os.environ.get("RANDOM_GRAPHS", 60))


class Grower:
    """Each move takes a value and its shape, and returns new ones, or None if it does not apply."""

    def __init__(self, seed):
        self.m, self.dice = Model(seed=seed), random.Random(seed)
        shape = [self.dice.choice([1, 2, 3, 4, 6]) for _ in range(self.dice.choice([2, 3, 4, 4]))]
        self.values = [(self.m.input(*shape), shape)]

    def like(self, shape):
        earlier = [name for name, each in self.values if each == shape]
        narrow = [n if self.dice.random() < 0.6 else 1 for n in shape[self.dice.randrange(2) :]]
        if earlier and self.dice.random() < 0.7:
            return self.dice.choice(earlier)
        return self.dice.choice([self.m.weight, self.m.input])(*self.dice.choice([narrow, ()]))

    def unary(self, x, shape):
        return getattr(self.m, self.dice.choice(["Relu", "Tanh", "Neg", "Identity"]))(x), shape

    def binary(self, x, shape):
        operands = self.dice.sample([x, self.like(shape)], 2)
        return getattr(self.m, self.dice.choice(["Add", "Sub", "Mul", "Max"]))(*operands), shape

    def transpose(self, x, shape):
        order = self.dice.sample(range(len(shape)), len(shape))
        return self.m.Transpose(x, perm=order), [shape[dim] for dim in order]

    def reshape(self, x, shape):
        left, new = math.prod(shape), []
        for _ in range(self.dice.choice([1, 2, 3, 3])):
            new.append(self.dice.choice([n for n in range(1, 9) if left % n == 0]))
            left //= new[-1]
        return self.m.Reshape(x, [*new, -1]), [*new, left]

    def split(self, x, shape):
        if shape[dim := self.dice.randrange(len(shape))] % 2 == 0:
            half = [n // 2 if d == dim else n for d, n in enumerate(shape)]
            first, second = self.m.Split(x, axis=dim, num_outputs=2, outputs=2)
            self.values.append((first, half))
            return second, half

    def concat(self, x, shape):
        dim, other = self.dice.randrange(len(shape)), [e for e, s in self.values if s == shape]
        joined = [2 * n if d == dim else n for d, n in enumerate(shape)]
        return self.m.Concat(x, self.dice.choice(other), axis=dim), joined

    def gather(self, x, shape):
        dim = self.dice.randrange(len(shape))
        return self.m.Gather(x, [-1, 0, 0], axis=dim), [*shape[:dim], 3, *shape[dim + 1 :]]

    def matmul(self, x, shape):
        if self.dice.random() < 0.5:
            return self.m.MatMul(x, self.m.weight(shape[-1], 4)), [*shape[:-1], 4]
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        other = self.dice.choice([name for name, each in self.values if each == shape])
        product = self.m.MatMul(x, self.m.Transpose(other, perm=order))
        return self.m.Tanh(product), [*shape[:-1], shape[-2]]

    def conv(self, x, shape):
        if len(shape) > 2:
            k, rank = self.dice.choice([1, 3]), len(shape) - 2
            weights = self.m.weight(4, shape[1], *[k] * rank), self.m.weight(4)
            given = weights[: self.dice.choice([1, 2])]
            return self.m.Conv(x, *given, pads=[k // 2] * 2 * rank), [shape[0], 4, *shape[2:]]

    def pool(self, x, shape):
        if (rank := len(shape) - 2) > 0:
            pool = getattr(self.m, self.dice.choice(["MaxPool", "AveragePool"]))
            return pool(x, kernel_shape=[3] * rank, pads=[1] * 2 * rank), shape

    def centre(self, x, shape):
        dim = self.dice.randrange(len(shape))
        mean = getattr(self.m, self.dice.choice(["ReduceMean", "ReduceMax"]))(x, [dim])
        self.values.append((mean, [*shape[:dim], 1, *shape[dim + 1 :]]))
        return self.m.Sub(x, mean), shape

    def softmax(self, x, shape):
        return self.m.Softmax(x, axis=self.dice.randrange(len(shape))), shape

    def running(self, x, shape):
        settings = {name: self.dice.randrange(2) for name in ("exclusive", "reverse")}
        return self.m.CumSum(x, self.dice.randrange(len(shape)), **settings), shape

    def group_norm(self, x, shape):
        if len(shape) > 2 and shape[1] % 2 == 0:
            weights = self.m.weight(2), self.m.weight(2)
            return self.m.GroupNormalization(x, *weights, num_groups=2, epsilon=0.5), shape

    def log_sum_exp(self, x, shape):
        dim = self.dice.randrange(len(shape))
        return self.m.ReduceLogSumExp(x, [dim]), [*shape[:dim], 1, *shape[dim + 1 :]]

    def grow(self):
        moves = [self.unary, self.binary, self.conv, self.transpose, self.reshape] * 2
        moves += [self.binary, self.split, self.concat, self.gather, self.matmul, self.pool]
        moves += [self.running, self.group_norm, self.log_sum_exp]
        for _ in range(self.dice.randint(3, 16)):
            source = self.dice.choice(self.values + self.values[-1:] * 2 * len(self.values))
            made = self.dice.choice([*moves, self.centre, self.softmax])(*source)
            if made and math.prod(made[1]) < 3000:
                self.values.append(made)
        self.values.append((self.m.Neg(self.values[-1][0]), None))
        others = [name for name, _ in self.values[1:-1] if self.dice.random() < 0.1]
        return [*others, self.values[-1][0]]


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_graph_and_each_of_its_steps_match_onnx_runtime(seed, tmp_path):
    grower = Grower(seed)
    path, feeds = grower.m.save(grower.grow(), tmp_path), grower.m.feeds
    tasks = assert_matches(path, feeds, compiled=seed % 3 == 0, seed=seed)
    values = by_reference(tasks, feeds)
    for step in tasks.steps:
        model, name = step.to_onnx(), step.output.name
        heavy = [e for e in model.graph.node if e.op_type.endswith(("Conv", "MatMul", "Pool"))]
        assert len(heavy) <= 1
        given = {each.name: values[each.name] for each in model.graph.input}
        assert_close(values[name], by_runtime(model, given)[name], step)
