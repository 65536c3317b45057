"""Scores an agent of your own on the tables, where the optimum is known and nothing is compiled."""

import argparse

import metaschedule as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--task", default="hard", help="a table's name, all, hard or easy")
args = parser.parse_args()


class Climber:
    """Samples four schedules, and then measures the model's favourite mutant of the best."""

    def propose(self, search):
        yield from search.fresh_samples(count=4)
        while True:
            ((best, _),) = search.fastest(1)
            mutants = [search.space.mutate(best, search.rng) for _ in range(16)]
            new = [*filter(search.is_new, mutants)] or [*search.fresh_samples(count=1)]
            yield new[search.predict(new).argmin()]


agents = {"climber": Climber, "evolution": "evolution", "random": "random"}
board = ms.compare(agents, f"table:{args.task}", seeds=args.seeds)
print(board)
print(f"\nThe climber scores {board.score('climber')}.")
