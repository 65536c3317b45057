"""Chooses how far each stage is parallelized, vectorized and unrolled."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect, Plan


@dataclass(frozen=True)
class ParallelizeVectorizeUnroll:
    """Chooses how far each stage is parallelized, vectorized and unrolled.

    `RewriteParallelVectorizeUnroll` applies the choices once every stage is in its place. Sampling
    always takes the most parallel jobs; fewer are offered for `MutateParallel` and for agents.

    Args:
        max_jobs_per_core: Outer loops are fused until each core has this many iterations. With 0,
            nothing is parallelized.
        max_vectorize_extent: The longest vectorized loop. With 0, nothing is vectorized.
        unroll_max_steps: The choices for how many statements unrolling may make. One choice serves
            the whole schedule.
    """

    max_jobs_per_core: int = 16
    max_vectorize_extent: int = 32
    unroll_max_steps: tuple[int, ...] = (0, 16, 64, 512)

    def __call__(self, draft: Draft) -> Asking[None]:
        steps = yield Decision("unroll", "unroll", self.unroll_max_steps or (0,))
        most = self.max_jobs_per_core * draft.target.parallel_units
        for name in draft.consumers_first():
            stage, jobs = draft.schedule.graph.stages[name], most
            if name in draft.tilings and most:
                counts = [1]
                extents = draft.schedule[name].extents.values()
                for extent, loop in zip(extents, stage.loops, strict=True):
                    if loop.reduces or counts[-1] > most:
                        break
                    counts += [counts[-1] * extent] * (extent > 1)
                choices = [count for count in counts[1:-1] if count < most] + [most]
                jobs = yield Decision(
                    f"{name}.jobs", "parallel", choices, [n == most for n in choices], name,
                    effect=lambda n: Effect(jobs=n),
                )  # fmt: skip
            draft.plans[name] = Plan(jobs, self.max_vectorize_extent, steps)
