"""A differential fuzzer: random compute graphs, under random primitives, against NumPy.

    PYTHONPATH=tests python -m fuzz run --count 100000 --seed 1
    PYTHONPATH=tests python -m fuzz planted

Reading guide. `campaign` has Hypothesis draw a case, which is only bytes. In a process that may
crash (`sandbox`, `server`), `cases` spends those as `dice`, on the tables in `graphs`, `moves` and
`gpu_moves`. Each entry writes lines of a `script`, which run as they are written. `checks` holds
the property, with `data` and `fences`. A failure is a script, which `shrink` makes short. `planted`
has faults that the fuzzer must find.

A new kind of stage, or a new primitive, is one function in one of the tables.
"""
