"""An opening that fuses a graph's chains of contractions, as the default rules would."""

from dataclasses import replace

import metaschedule as ms
from metaschedule.codegen.language.contraction import gemm_view


def may_have_chain(schedule):
    return sum(bool(gemm_view(each.definition)) for each in schedule.graph.stages.values()) > 1


def fuse_chains(script, dice):
    """Takes the rules' steps, so that later moves work on the fused nests."""

    def choose(decision):
        return dice.pick(decision.choices[decision.name.endswith(".chain") :])

    target = replace(ms.target(dice.pick(["x86-avx2", "arm-neon"])), cores=dice.pick([1, 2, 3]))
    candidate = ms.Space(script.schedule.workload, target).build(choose)
    assert candidate.rejection is None, candidate.rejection
    if any(name.endswith(".chain") for name in candidate.decisions):
        script.outcome.applied["FuseChains"] += 1
        for step in candidate.schedule.trace:
            script.apply(str(step), printing=False)
