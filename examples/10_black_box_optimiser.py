"""SciPy's differential evolution searches a space on the cost model, and its winner is measured."""

import argparse

import numpy as np
from scipy.optimize import differential_evolution

import metaschedule as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--generations", type=int, default=30)
generations = parser.parse_args().generations

space, model = ms.Space("matmul(m=256, n=256, k=256)"), ms.CostModel.pretrained()


def log_seconds(points):
    """SciPy gives a column for each point, so that the model scores a generation at once."""
    return np.log(model.predict([space.from_unit(x) for x in points.T]))


found = differential_evolution(
    log_seconds, [(0, 1)] * space.dimensions, maxiter=generations, popsize=4, seed=0, tol=0,
    polish=False, vectorized=True, updating="deferred",
)  # fmt: skip
best = space.from_unit(found.x)
(measured,) = ms.measure([best])
print(best.schedule)
print(f"predicted {np.exp(found.fun) * 1e6:.1f} µs, measured {measured.seconds * 1e6:.1f} µs")
