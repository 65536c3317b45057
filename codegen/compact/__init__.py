"""A schedule in the form that compiled code works on, for the search's inner loops.

`export` turns any `Schedule` into a compact graph. The compiled rules then apply `primitives` to
that, and the features read its `bounds`. Nothing here is lowered: the primitives only note their
steps, and `export.replay` takes those on a real `Schedule` when one is wanted.

So bounds, legality and a few primitives are derived twice, here and in `codegen.schedule`, which is
the reference and has the explanations. `tests/codegen/compact` holds the two equal on fuzzed
schedules, and `tests/envs/space/test_compiled.py` on those that the rules make.
"""
