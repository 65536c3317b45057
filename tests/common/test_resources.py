"""The target describes the part of the machine that the process may use."""

import os

import pytest

import metaschedule as ms
from metaschedule.codegen.cpu.host import host
from metaschedule.common import resources
from support.fake_system import QUOTAS, V2, groups, in_version_1, version_1, write

MIB = 2**20


def processors(cores):
    """Processors n and n + `cores` share a core. The second half of the cores has other caches."""
    tree = {}
    for n in range(2 * cores):
        folder, core = f"sys/devices/system/cpu/cpu{n}", n % cores
        tree[f"{folder}/topology/thread_siblings_list"] = f"{core},{core + cores}\n"
        data, second = (48, 2048) if core < cores // 2 else (32, 4096)
        caches = [(1, "Data", data), (1, "Instruction", 64), (2, "Unified", second)]
        for index, (level, kind, size) in enumerate([*caches, (3, "Unified", 30720)]):
            for name, text in {"level": level, "type": kind, "size": f"{size}K"}.items():
                tree[f"{folder}/cache/index{index}/{name}"] = f"{text}\n"
    return tree


@pytest.fixture
def target_on(tmp_path, monkeypatch):
    def target(tree, allowed=(0,)):
        write(tmp_path, tree)
        monkeypatch.setattr(resources, "ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
        return host.__wrapped__()

    host()  # the real one is cached before anything is faked
    return target


@pytest.mark.parametrize(("tree", "cores"), QUOTAS.values(), ids=QUOTAS)
def test_a_cpu_quota_limits_the_cores(target_on, tree, cores):
    topology = {k: v for k, v in processors(64).items() if "topology" in k}
    assert target_on(topology | tree, range(128)).cores == cores


@pytest.mark.parametrize(
    ("allowed", "cores", "first_level"),
    [(range(8), 4, 48), ({0, 4}, 1, 48), ({0, 1}, 2, 48), ({2, 3, 6}, 2, 32), ({7}, 1, 32)],
)
def test_siblings_are_one_core_and_the_caches_are_an_allowed_cores(
    target_on, allowed, cores, first_level
):
    target = target_on(processors(4), allowed)
    second_level = {48: 2048, 32: 4096}[first_level]
    assert target.key.endswith(f" {cores} cores {first_level}K/{second_level}K/30720K")


def test_a_system_that_describes_nothing_still_has_a_target(target_on):
    target = target_on({"sys/devices/system/cpu/cpu0/cache/index0/level": "1\n"})
    assert target.cores == 1 and min(target.caches) >= 32 * 1024


@pytest.mark.parametrize(
    "tree",
    [
        groups("0::/\n", V2, {"memory.max": 100 * MIB, "memory.current": 36 * MIB}),
        groups("0::/\n", V2, {"memory.max": "max", "memory.high": 64 * MIB}),
        groups("0::/../elsewhere\n", V2, {"memory.max": 64 * MIB}),
        groups("0::/pod/job\n", V2, {
            "pod/job/memory.max": 200 * MIB, "pod/job/memory.current": 10 * MIB,
            "pod/memory.max": 300 * MIB, "pod/memory.current": 290 * MIB,
            "pod/memory.stat": f"anon 5\nactive_file {50 * MIB}\ninactive_file {4 * MIB}",
        }),
        groups(in_version_1("/docker/f00"), version_1("/docker/f00"), {
            "memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": 90 * MIB,
            "memory/memory.stat": f"inactive_file 0\nhierarchical_memory_limit {100 * MIB}\n"
            f"total_inactive_file {54 * MIB}",
        }),
        groups("0::/\n", V2.replace("cgroup ", r"cgroup/a\040b "), {"a b/memory.max": 64 * MIB}),
    ],
)  # fmt: skip
def test_a_memory_limit_refuses_what_would_be_killed(target_on, tree):
    target_on(tree)
    assert resources.available_memory() == 64 * MIB
    with pytest.raises(ms.InputError, match="under the memory limit of this container"):
        ms.build("matmul(m=8192, n=8192, k=1)").load()
