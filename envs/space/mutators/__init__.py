"""Mutators. Each takes a candidate and a generator, and returns the answers to change, or None.

`Space.mutate` replays the rules with those answers, which keeps every other decision legal.
"""
