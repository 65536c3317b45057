"""Turns bytes into choices. A smaller byte is a simpler choice, so that bytes can be shrunk."""

import random
from bisect import bisect
from itertools import accumulate


class Dice:
    """Each choice spends a byte. When there is none left, they all seed further choices."""

    def __init__(self, data):
        self._bytes = iter(data)
        self._more = random.Random(data)

    def _fraction(self):
        byte = next(self._bytes, None)
        return self._more.random() if byte is None else (byte + self._more.random()) / 256

    def pick(self, options):
        return options[int(self._fraction() * len(options))]

    def between(self, least, most):
        return self.pick(range(least, most + 1))

    def chance(self, probability):
        return self._fraction() >= 1 - probability

    def weighted(self, weights):
        """One of the keys of `weights`."""
        totals = list(accumulate(weights.values()))
        return list(weights)[bisect(totals, self._fraction() * totals[-1])]

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.between(0, len(left) - 1)) for _ in range(len(left))]

    def some(self, items, least=1):
        """At least `least` of the items, if there are so many, in any order."""
        return self.shuffled(items)[: self.between(min(least, len(items)), len(items))]
