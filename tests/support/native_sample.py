"""Functions that use all that compiled code may. As a program, this builds them into a library of
their own, and prints what each gives, compiled and as plain Python."""

from __future__ import annotations

import json
import math

from metaschedule.common.native import builder, library, marks, memory, numbers
from metaschedule.common.native.image import Image
from metaschedule.common.native.marks import Paused, blanks, compiled, compiled_class, empty


@compiled_class
class Link:
    value: int
    weight: float = 0.5
    rest: Link | None = None

    @property
    def length(self) -> int:
        return 1 + self.rest.length if self.rest else 1

    def scaled(self, by: int = 3) -> float:
        return by * self.value * self.weight


CHAIN = Link(7, 1.5, Link(-2))


@compiled
def arithmetic(a: int, b: int) -> list[int]:
    by = b or 5
    root = int(1000 * math.sqrt(abs(a)) + max(a, 0.5))
    return [a // by, a % by, numbers.ceil_div(a, by), numbers.gcd(a, b), min(a, b), root]


@compiled
def hashes(a: int, b: int) -> list[int]:
    return [numbers.mixed(a, b), numbers.mixed(numbers.mixed(b, a << 50), b << 50)]


@compiled
def slices(a: int, b: int) -> list[int]:
    values = [n * n for n in range(6)]
    return values[a:b] + values[:a] + values[b:] + values[::-1] + [b, 1] * a


@compiled
def items(a: int, b: int) -> list[int]:
    values = [10 * n for n in range(4)]
    values[a] = values.pop(b)
    values.append(values[b] + int(30 in values))
    return values


@compiled
def searches(a: int, b: int) -> list[int]:
    values = [3, 0, -1, 3, b]
    return [values.index(a), int(-b in values), int(not values[:b])]


@compiled
def growth(a: int, b: int) -> list[int]:
    """Outgrows the first chunk of an arena."""
    first, second = empty(int), empty(int)
    for n in range(1000 * abs(a)):
        first.append(n)
        second.append(n * b)
    return first[-3:] + second[:3] + second[-3:]


@compiled
def objects(a: int, b: int) -> list[int]:
    links = blanks(Link, 3)
    links[a % 3] = made = Link(a, rest=CHAIN if b > 0 else None)
    made.weight += b
    found = [n for n, each in enumerate(links) if each is made]
    more = [made.length, int(made.scaled()), int(CHAIN.scaled(b)), int(made.rest is None)]
    return found + more


@compiled_class
class Tally:
    counts: list[int]


@compiled
def stores(a: int, b: int) -> list[int]:
    """Beside a comprehension, Numba would take this store for dead code."""
    tally = Tally([n * b for n in range(3)])
    tally.counts[a % 3] = a
    return tally.counts


@compiled
def _pause_at_zero(link: Link) -> None:
    if not link.value:
        raise Paused
    link.value += 1


@compiled
def pauses(a: int, b: int) -> list[int]:
    link = Link(a)
    return [int(marks.completes(_pause_at_zero, link)), link.value]


@compiled
def images(link: Link, b: int) -> list[int]:
    return [link.length, int(link.scaled(b)), link.rest.value if link.rest else 0]


@compiled
def _clear() -> None:
    memory.use_scratch()


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except (IndexError, ValueError, RuntimeError):
        return "error"


def main():
    functions = [arithmetic, hashes, slices, items, searches, growth, objects, stores, pauses]
    for marked in (marks.FUNCTIONS, marks.CLASSES, marks.CONSTANTS, library.ENTRIES):
        marked[:] = [e for e in marked if e.__module__ == __name__ or ".native." in e.__module__]
    clear, *entries, of_image = map(library.Entry, [_clear, *functions, images])
    library._object_code = builder._object_code
    results = {}

    def natively(entry, *arguments):
        clear()
        return library.items_at(entry(*arguments), "q")

    pairs = [(a, b) for a in range(-8, 9) for b in range(-8, 9)]
    for function, entry in zip(functions, entries, strict=True):
        results[function.__name__] = [
            (pair, _outcome(natively, entry, *pair), _outcome(function, *pair)) for pair in pairs
        ]
    image = Image(Link(4, 2.0, Image(CHAIN)))
    results["images"] = [((), natively(of_image, image.address, 5), images(Link(4, 2.0, CHAIN), 5))]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
