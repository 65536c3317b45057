"""What runs on each node: the same worker, under the same lock, as in a local search."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

import metaschedule.codegen
import metaschedule.cost_model
from metaschedule.codegen.backends import as_target, machine_for, require_runnable
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import intrinsic
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import Error, InputError
from metaschedule.cost_model.measuring.measure import measurer, require_measurable
from metaschedule.cost_model.measuring.process import Message
from metaschedule.cost_model.records.stored import target_from_json, target_to_json

_workload = lru_cache(maxsize=256)(Workload.from_json)


@cache
def release() -> str:
    """Identifies the code that compiles and times kernels, which all nodes must share."""
    digest = hashlib.sha256()
    for package in (metaschedule.codegen, metaschedule.cost_model):
        for path in sorted(Path(*package.__path__).rglob("*")):
            if path.suffix in (".py", ".ll"):
                digest.update(path.read_bytes())
    ours = f"{version('metaschedule-gym')}+{digest.hexdigest()[:8]}"
    return f"metaschedule-gym {ours} with llvmlite {version('llvmlite')}"


def describe(wanted: Message) -> Message:
    """Resolves a target's `name` or `description` on this node, or says why that fails."""
    if release() != wanted["release"]:
        return {"broken": f"it has {release()}, and this machine has {wanted['release']}"}
    try:
        name = wanted.get("name")
        target = as_target(name) if name else target_from_json(wanted["description"])
        require_runnable(target)
        targets = [target, machine_for(target)]
        alike = [replace(e, rates=None) if isinstance(e, CpuTarget) else e for e in targets]
        return {"kind": [*map(target_to_json, alike)], "targets": [*map(target_to_json, targets)]}
    except Error as error:
        return {"unfit": str(error)}


def run(job: Message) -> Message:
    """Measures a job's traces. With none, only checks that the workload could be measured."""
    intrinsic.trusted.update(job["trusted"])
    try:
        workload, target = _workload(job["workload"], job["name"]), target_from_json(job["target"])
        if not job["traces"]:
            require_measurable(workload, target)
            return {"results": []}
        results = measurer().run(workload, job["traces"], target, job["options"])
        return {"results": [list(each) for each in results]}
    except InputError as error:
        return {"refused": str(error)}
    except Error as error:
        return {"unfit": str(error)}
