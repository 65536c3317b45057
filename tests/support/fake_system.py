"""Trees that stand in for /proc and /sys, laid out as containers and batch jobs have them."""

V2 = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"


def version_1(top):
    mounts = [("cpuset", "cpuset"), ("cpu", "cpu,cpuacct"), ("memory", "memory")]
    return "".join(
        f"4{n} 30 0:4{n} {top} /sys/fs/cgroup/{folder} ro master:{n} - cgroup cgroup rw,{options}\n"
        for n, (folder, options) in enumerate(mounts)
    )


def groups(membership, mounts, files):
    tree = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    return tree | {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


def in_version_1(path):
    return f"5:cpuset:/other\n4:cpu,cpuacct:{path}\n3:memory:{path}\n0::/\n"


# Each tree with the cores that its quota allows, of 64.
QUOTAS = {
    "no groups": ({}, 64),
    "no quota": (groups("0::/\n", V2, {"cpu.max": "max 100000"}), 64),
    "docker": (groups("0::/\n", V2, {"cpu.max": "200000 100000"}), 2),
    "fractional": (groups("0::/\n", V2, {"cpu.max": "175000 50000"}), 3),
    "under one": (groups("0::/\n", V2, {"cpu.max": "25000 100000"}), 1),
    "over the machine": (groups("0::/\n", V2, {"cpu.max": "10000000 100000"}), 64),
    "nested": (
        groups("0::/pods/a b:c/job\n", V2, {
            "pods/cpu.max": "800000 100000", "pods/a b:c/cpu.max": "300000 100000",
            "pods/a b:c/job/cpu.max": "max 100000", "pods/a/cpu.max": "100000 100000",
        }),
        3,
    ),
    "version 1, no quota": (groups(in_version_1("/"), version_1("/"), quota("cpu", -1)), 64),
    "version 1, docker": (
        groups(in_version_1("/docker/f00"), version_1("/docker/f00"), quota("cpu", 250000)), 2,
    ),
    "version 1, nested": (
        groups(
            in_version_1("/slurm/job"), version_1("/"),
            quota("cpu/slurm", 400000) | quota("cpu/slurm/job", 300000) | quota("cpu/other", 1000),
        ),
        3,
    ),
}  # fmt: skip


def write(root, tree):
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
