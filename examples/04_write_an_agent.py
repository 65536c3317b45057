"""A search agent: a hill climber that lets the cost model choose which neighbour to measure."""

import argparse

import numpy as np

import metaschedule as ms


class HillClimber:
    """Measures the candidate that the model likes best among mutants of the fastest trial."""

    def __init__(self, pool=16):
        self.pool = pool

    def propose(self, search):
        while True:
            mutants = [
                search.space.mutate(best, search.rng)
                for best, _seconds in search.fastest(1)
                for _ in range(self.pool // 2)
            ]
            pool = [each for each in mutants if search.is_new(each)]
            pool += search.fresh_samples(count=self.pool - len(pool))
            if not pool:
                return  # every candidate of the space has been tried

            # Each prediction is a query, so the queries that are left are shared among the trials.
            affordable = int(min(len(pool), search.queries_left / search.trials_left))
            choice = np.argmin(search.predict(pool[:affordable])) if affordable else 0
            yield pool[choice]  # it is measured, and its record joins `search.history`


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32)
    trials = parser.parse_args().trials
    print(ms.tune("matmul(m=256, n=256, k=256)", trials=trials, agent=HillClimber()))
