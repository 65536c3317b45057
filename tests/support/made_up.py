"""Records whose times follow a rule, so that tests of learning do not depend on the machine."""

import numpy as np

import metaschedule as ms

TARGET = "x86-avx2"


def samples(workload, count, seed=0):
    space, rng = ms.Space(workload, TARGET), np.random.default_rng(seed)
    return [space.sample(rng, weighted=False) for _ in range(count)]


def true_seconds(candidates):
    """The analytic estimate, with a liking for unrolling that must be learned."""
    unrolls = np.array([each.decisions["C.unroll"] for each in candidates])
    return ms.CostModel(TARGET).predict(candidates) * 4 / unrolls


def records(candidates, noise=0.0):
    """`noise` may differ for each."""
    shake = np.exp(np.random.default_rng(0).normal(size=len(candidates)) * noise)
    pairs = zip(candidates, true_seconds(candidates) * shake, strict=True)
    return [ms.Record.of(each, ms.Measurement("ok", float(t)), "default") for each, t in pairs]
