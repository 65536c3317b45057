"""Compiles the search's inner loops with Numba: the default CPU rules, features and observations.

Reading guide. A function or class that is marked `@compiled` stays plain Python, which can be
called, debugged and type-checked as such. `builder` also compiles all of them, once for each
version of the code, into one library, and `library` keeps that on disk and calls it.

Compiled code takes its types from the annotations, and may use:

- `int`, `float`, `bool`, tuples of results, and other compiled classes, which may be `None`;
- lists of numbers or of such objects, with comprehensions, slices, `+`, `*`, `in`, `index`,
  `append` and `pop`. `empty(kind)` is a list that nothing is appended to;
- `math`'s scalar functions, `min` and `max` of two numbers, `abs`, `range`, `enumerate` and `zip`;
- `Ints`, `Floats`, `Floats32` and `Bytes`, which point into flat arrays, with no bounds check.

Objects and lists are never freed one by one. They go to the thread's current `memory.Arena`, which
is cleared as a whole, so making one costs a few instructions. An object must not point into an
arena that is cleared sooner than its own.
"""
