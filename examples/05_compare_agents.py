"""Compares the hill climber with the built-in agents on the "test" split, at equal budgets.

The folder "comparison" gets the table, the curves and every run. Run again, it resumes.
"""

import argparse
from pathlib import Path

import metaschedule as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", type=int, default=4, help="the split has 41")
parser.add_argument("--trials", type=int, default=16)
parser.add_argument("--seeds", type=int, default=2)
args = parser.parse_args()

agents = {
    "hill climber": f"{Path(__file__).parent / '04_write_an_agent.py'}:HillClimber",
    "random": "random",
    "evolution": "evolution",
    "shipped policy": "ppo",
}
if Path("policy.json").exists():  # 02_train_and_evaluate.py writes it
    agents["my policy"] = "policy.json"

workloads = ms.dataset("test")[: args.workloads]
board = ms.compare(
    agents, workloads, args.trials, queries=16 * args.trials, seeds=args.seeds, folder="comparison"
)
print(board)
print("the hill climber's speed over random search's:", board.speed("hill climber", "random"))
