"""A policy that is a plain function of the observation, as the agent of a search."""

import argparse

import metaschedule as ms

VECTOR_USE, REGISTERS = 10, 11  # columns of a choice's row


def fill_the_vectors(observation, action_mask, rng):
    """Prefers choices that use the vectors' lanes and about three quarters of the registers."""
    rows = observation["choices"].reshape(len(action_mask), -1)[action_mask]
    merit = rows[:, VECTOR_USE] - abs(rows[:, REGISTERS] - 0.75)
    return (merit + 0.1 * rng.gumbel(size=len(rows))).argmax()  # the legal actions come first


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=16)
trials = parser.parse_args().trials
result = ms.tune("matmul(m=256, n=256, k=256)", trials, agent=fill_the_vectors, hints=False)
print(result)
print(f"queries   {result.queries}")
