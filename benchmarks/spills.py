"""How often a sample of the default CUDA space spills registers, by `ptxas -v`. It needs no GPU.

Each workload of the suite, and a 4096³ product, is sampled in float32 and in float16: half by the
rules' weights, and half with all choices equal. It needs the `test` extra, for ptxas.
"""

import sys
from pathlib import Path

import numpy as np
import typer
from tqdm import tqdm

import metaschedule as ms
from metaschedule.workloads.names import SUITE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.ptxas import assemble

TARGETS = ("cuda:sm_80", "cuda:sm_90")


def assembled(kernel: ms.Kernel) -> tuple[int, int]:
    """The bytes that are spilled, and how many arrays are in local memory."""
    return assemble(kernel), kernel.source("ptx").count(".local .align")


def main(samples: int = 8, seed: int = 0) -> None:
    rng, texts = np.random.default_rng(seed), [*SUITE.values(), "matmul(m=4096, n=4096, k=4096)"]
    print("| target | type | kernels | that spill | most bytes | with a local array |")
    print("| --- | --- | --- | --- | --- | --- |")
    for target in TARGETS:
        for dtype in ("float32", "float16"):
            spaces = [ms.Space(f"{text[:-1]}, dtype={dtype})", target) for text in texts]
            candidates = [
                e.sample(rng, weighted=n % 2 == 0) for e in spaces for n in range(samples)
            ]
            found = np.array(
                [assembled(ms.build(e, target)) for e in tqdm(candidates, leave=False)]
            )
            spills, arrays = (found > 0).sum(axis=0)
            print(
                f"| {target} | {dtype} | {len(found)} | {spills} | {found[:, 0].max()} | {arrays} |"
            )


if __name__ == "__main__":
    typer.run(main)
