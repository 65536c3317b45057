"""The process that is Ray's driver. It hands each job to a free node, and again if that is lost.

It receives the address to connect to, and then jobs. It sends the nodes' `kind`, `note`s, the jobs'
`results`, a final `error`, and at least every second the `room`: how many jobs should be in flight.
One loop changes all the state; other threads only queue calls for it.
"""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from metaschedule.cost_model.measuring.process import Message, Receive, Send, serve
from metaschedule.cost_model.records.stored import target_from_json

START_SECONDS = 60.0  # for a node to start Python and import the package
SURVEY_SECONDS = 1.0
STARTS = 3  # of one node's actor, so that a job that kills them does not do so for ever
AHEAD = 16  # jobs that wait for a node, while an agent thinks about its next round
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a route to 8.8.8.8
    "RAY_gcs_rpc_server_reconnect_timeout_s": "15",
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_gcs_server_request_timeout_seconds": "10",
}


def _actor_class() -> type:
    """Ray pickles a local class by value, so it runs even on a node that lacks the package."""

    class Measuring:
        def call(self, function: str, message: Any) -> Any:
            try:
                from metaschedule.cost_model.measuring.cluster import node
            except ImportError as error:
                return {"broken": f"it needs metaschedule-gym, as on this machine ({error})"}
            return getattr(node, function)(message)

    return Measuring


def _cause(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


@dataclass(eq=False)
class _Node:
    id: str
    name: str
    is_here: bool  # on the machine of the search
    actor: Any
    began: float = field(default_factory=time.monotonic)
    kind: tuple[str, ...] | None = None  # its target, and its own processor; None while it starts
    targets: tuple[str, ...] = ()  # the same with their measured rates, which differ within a kind
    job: Message | None = None


class _Relay:
    def __init__(self, ray: Any, wanted: Message, send: Send) -> None:
        self.ray, self.wanted, self.send = ray, wanted, send
        self.events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.jobs: deque[Message] = deque()
        self.nodes: dict[str, _Node] = {}  # the one that has waited longest is first
        self.starts: Counter[str] = Counter()
        self.kind: tuple[str, ...] | None = None
        self.last_loss = "none of its nodes has a CPU"
        self.room = 0
        self.actor_class = ray.remote(_actor_class())

    def fail(self, cause: str) -> NoReturn:
        self.send({"error": cause})
        os._exit(1)

    def call(self, node: _Node, function: str, message: Message, then: Callable[..., None]) -> None:
        def answered(future: Any) -> None:
            if self.nodes.get(node.id) is not node:
                return
            if error := future.exception():
                is_gone = isinstance(error, self.ray.exceptions.RayActorError)  # and wordy
                cause = type(error).__name__ if is_gone else _cause(error)
                self.drop(node, f"is lost ({cause})", may_return=True)
            elif "unfit" in (reply := future.result()):
                self.drop(node, f"is left out: {reply['unfit']}")
            else:
                then(node, reply)

        future = node.actor.call.remote(function, message).future()
        future.add_done_callback(lambda done: self.events.put(partial(answered, done)))

    def drop(self, node: _Node, why: str, may_return: bool = False) -> None:
        del self.nodes[node.id]  # Ray ends an actor that nothing refers to
        node.actor = None
        if node.job:
            self.jobs.appendleft(node.job)
        if node.kind or self.starts[node.id] == 1:
            self.last_loss = f"the node {node.name} {why}"
            self.send({"note": self.last_loss})
        if not may_return:
            self.starts[node.id] = STARTS

    def survey(self, listed: list[Message]) -> None:
        """Starts an actor on each new node in Ray's list, and drops those that fail to start."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for each in listed:
            key, host = each["NodeID"], each["NodeManagerHostname"]
            is_free = key not in self.nodes and self.starts[key] < STARTS
            if is_free and each["Alive"] and each["Resources"].get("CPU"):
                # It reserves next to nothing, so that several searches can share a node.
                actor = self.actor_class.options(
                    num_cpus=0,
                    num_gpus=0.001 if self.wanted["on_gpu"] and "GPU" in each["Resources"] else 0,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(key, soft=False),
                ).remote()
                name = f"{host} ({each['NodeManagerAddress']}, {key[:8]})"
                node = self.nodes[key] = _Node(key, name, host == self.wanted["here"], actor)
                self.starts[key] += 1
                self.call(node, "describe", self.wanted, self.described)
        for node in list(self.nodes.values()):
            if not node.kind and time.monotonic() > node.began + START_SECONDS:
                self.drop(node, f"is left out: it did not start in {START_SECONDS:.0f} s")
        if not self.nodes:
            self.fail(f"no node is left to measure on: {self.last_loss}")
        self.send({"room": self.room})

    def described(self, node: _Node, reply: Message) -> None:
        if "broken" not in reply:
            node.kind, node.targets = tuple(reply["kind"]), tuple(reply["targets"])
        elif self.kind:
            self.drop(node, f"is left out: {reply['broken']}")
        else:
            self.fail(f"the node {node.name} cannot be used: {reply['broken']}")

    def finished(self, node: _Node, reply: Message) -> None:
        assert node.job
        self.send(reply | {"number": node.job["number"], "node": node.name})
        node.job = None

    def usable(self) -> list[_Node]:
        """A search keeps a core busy, so its own machine measures only if no other can."""
        ready = [node for node in self.nodes.values() if node.kind]
        return [node for node in ready if not node.is_here] or ready

    def choose_kind(self) -> None:
        """Picks the commonest kind of node. Ties always break alike, so that a run can resume."""
        counts = Counter(node.kind for node in self.usable() if node.kind)
        self.kind = max(sorted(counts), key=counts.__getitem__)
        self.send({"kind": min(node.targets for node in self.usable() if node.kind == self.kind)})

    def dispatch(self) -> None:
        if not self.kind and self.nodes and all(node.kind for node in self.nodes.values()):
            self.choose_kind()
        if not self.kind:
            return
        for node in list(self.nodes.values()):
            if node.kind and node.kind != self.kind:
                its, ours = (target_from_json(each[1]).key for each in (node.kind, self.kind))
                how = "has other instruction sets" if its == ours else f"is {its}, and not {ours}"
                self.drop(node, f"is left out: it {how}")
        nodes = self.usable()
        # On the search's own machine one trial is in flight, so the search rests while it is timed.
        room = min(8 * len(nodes), AHEAD + len(nodes)) if nodes and not nodes[0].is_here else 1
        if room != self.room:
            self.room = room
            self.send({"room": room})
        for node in nodes:
            if self.jobs and not node.job:
                node.job, self.nodes[node.id] = self.jobs.popleft(), self.nodes.pop(node.id)
                self.call(node, "run", node.job, self.finished)

    def watch(self) -> None:
        try:
            while True:
                self.events.put(partial(self.survey, self.ray.nodes()))
                time.sleep(SURVEY_SECONDS)
        except Exception as error:
            self.events.put(partial(self.fail, f"its head is lost: {_cause(error)}"))

    def run(self, receive: Receive) -> NoReturn:
        def forward() -> None:
            while True:
                self.events.put(partial(self.jobs.append, receive()))

        for work in (self.watch, forward):
            threading.Thread(target=work, daemon=True).start()
        while True:
            self.events.get()()
            self.dispatch()


def _connect_and_relay(receive: Receive, send: Send) -> None:
    os.environ.update(_SETTINGS)  # Ray reads them as it is imported
    import ray

    wanted = receive()
    try:
        ray.init(wanted["address"], logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        cause = _cause(error)
        if "No node info found" in cause:
            cause = (
                "this machine is none of its nodes; first run: "
                f"ray start --address={wanted['address']} --num-cpus=0"
            )
        send({"error": cause})
    else:
        _Relay(ray, wanted, send).run(receive)


def main() -> None:
    """Runs the relay. When it exits, Ray ends its actors."""
    serve(_connect_and_relay)
