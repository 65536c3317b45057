"""A real Ray cluster on the loopback address, which a process of its own starts and stops."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# The measuring workers on its nodes are those of `support.faults`.
HOOK = """
import sys
if "worker import main" in " ".join(sys.orig_argv):
    from support import faults
    faults.install()
"""


def client_settings():
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, and seeks no outside route
    }


class LocalCluster:
    """Its head measures nothing. `folder` needs a short path, since sockets are made there."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "sitecustomize.py").write_text(HOOK)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks which cloud this is
        settings = {
            "HOME": str(folder), "TMPDIR": str(folder), "RAY_TMPDIR": str(folder),
            "FAULTS_FOLDER": str(folder), "RAY_USAGE_STATS_REPORT_URL": "",
            "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])]),
            "RAY_worker_niceness": "0", "RAY_enable_worker_prestart": "0",
            "RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500",
        }  # fmt: skip
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            text=True, env=os.environ | settings, cwd=folder,
        )  # fmt: skip
        self.address = self._ask()

    def _ask(self, **request):
        if request:
            print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def add(self, cores=None, first_on_path=None):
        """Returns the node's id. With fewer `cores` than the machine's it is of another kind."""
        return self._ask(add=cores, path=first_on_path and str(first_on_path))

    def kill(self, node="head"):
        self._ask(kill=node)

    def close(self):
        self.process.communicate(timeout=60)


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster, cores = Cluster(), sorted(os.sched_getaffinity(0))
    started = set()  # a killed node's agents would linger
    try:
        nodes = {"head": cluster.add_node(num_cpus=0, include_dashboard=False, no_monitor=True)}
        print(json.dumps(cluster.address), file=replies)
        for request in map(json.loads, sys.stdin):
            if key := request.get("kill"):
                started.update(psutil.Process().children(recursive=True))
                cluster.remove_node(nodes[key], allow_graceful=False)
            else:
                os.sched_setaffinity(
                    0, (cores[::-1] if len(nodes) % 2 else cores)[: request["add"]]
                )
                path = os.pathsep.join(filter(None, [request["path"], os.environ["PYTHONPATH"]]))
                node = cluster.add_node(env_vars={"PYTHONPATH": path})
                nodes[key := node.node_id] = node
            print(json.dumps(key), file=replies)
    finally:
        for process in started.union(psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    main()
