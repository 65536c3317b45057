"""Faults that the fuzzer must find. Each changes a module's text as it is imported."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader
from typing import NamedTuple


class Fault(NamedTuple):
    module: str  # within metaschedule.codegen
    right: str
    wrong: str

    def applied(self, source):
        if (count := source.count(self.right)) != 1:
            raise LookupError(f"{self.module} has {self.right!r} {count} times, not once")
        return source.replace(self.right, self.wrong)


FAULTS = {
    "no guard below a producer's box": Fault(
        "schedule.bounds", "if value.lo < 0:", "if value.lo < -1:"
    ),
    "a hull of reads that move apart": Fault(
        "schedule.bounds", "start.terms != terms for", "start.terms.keys() != terms.keys() for"
    ),
    "a ragged tile taken for a box": Fault(
        "schedule.bounds",
        "and all(name in axes or spatial.isdisjoint(c.vars) for name, c in host.overflows.items())",
        "",
    ),
    "a buffer sized for its innermost follower": Fault(
        "schedule.bounds",
        "depth = min([stage.position(place.loop) + 1 for place in followers])",
        "depth = max([stage.position(place.loop) + 1 for place in followers])",
    ),
    "a first pass under a mixed loop": Fault(
        "lowering.build", " or any(e.loop.spatial for e in passes)", ""
    ),
    "a vector load one past the end": Fault(
        "cpu.memory", "(last + 1) * BYTES[buffer.dtype] <=", "last * BYTES[buffer.dtype] <="
    ),
    "no barrier between iterations": Fault(
        "cuda.passes", "if _clash(tail, head):", "if _clash(tail, head) and not waits:"
    ),
    "a shuffle from the next group": Fault(
        "cuda.exchange", "affine.below(rank + by, size)", "affine.below(rank + by, size + 1)"
    ),
    "a follower of a stencil": Fault(
        "schedule.legality", "or any(indices[dim] != index for indices in reads)", ""
    ),
    "a producer inside one consumer's loop": Fault(
        "schedule.legality",
        "around[name].get(at.host, 0) < depth:",
        "around[name].get(at.host, 0) < max(depth - 1, 1):",
    ),
}


def plant(fault):
    """For the rest of this process, which must not have imported the compiler yet."""

    class Loader(SourceFileLoader):
        def get_code(self, name):  # never through cached bytecode
            return compile(fault.applied(self.get_source(name)), self.path, "exec")

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            if name != f"metaschedule.codegen.{fault.module}":
                return None
            spec = PathFinder.find_spec(name, path)
            spec.loader = Loader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder)
