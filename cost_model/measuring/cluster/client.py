"""The search's side of a Ray cluster: it sends jobs to the relay, and collects the results."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import socket
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import intrinsic
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError
from metaschedule.cost_model.measuring.backends import BACKENDS
from metaschedule.cost_model.measuring.cluster.node import release
from metaschedule.cost_model.measuring.disturbance import tolerance
from metaschedule.cost_model.measuring.measure import MeasurementError, warn_if_disturbed
from metaschedule.cost_model.measuring.patience import options_for
from metaschedule.cost_model.measuring.process import Message, Process
from metaschedule.cost_model.records.record import REJECTED, Measurable, Measurement
from metaschedule.cost_model.records.stored import target_from_json, target_to_json
from metaschedule.workloads.compiling import Schedule

RELAY = "from metaschedule.cost_model.measuring.cluster.relay import main; main()"
PORT = 6379  # Ray's default
REACH_SECONDS = 5.0  # for the head's port to answer
SILENCE_SECONDS = 30.0  # the relay sends a message every second while the head is alive
_ADDRESS = re.compile(r"(\[[\da-f:]+\]|[\w.-]+)(?::(\d{1,5}))?", re.ASCII)
_ALONE = -1  # the number of a job whose result is waited for at once
log = logging.getLogger("metaschedule")


def _reachable(given: object) -> str:
    """Normalises an address and tries its port, which Ray itself would retry for minutes."""
    address = "".join(given.split()).lower() if isinstance(given, str) else ""
    if address == "auto":
        ray: Any = sys.modules.get("ray")
        own = ray and ray.is_initialized() and ray.get_runtime_context().gcs_address
        address = own or os.environ.get("RAY_ADDRESS") or "auto"
        if address == "auto":
            return address
    match = _ADDRESS.fullmatch(address)
    if not match or address == "local" or int(match[2] or PORT) > 65535:
        raise InputError(
            f"ray must be auto, or HOST:PORT of the cluster's head; got {address or given!r}"
        )
    host, port = match[1], int(match[2] or PORT)
    try:
        socket.create_connection((host.strip("[]"), port), REACH_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MeasurementError(f"cannot reach the Ray cluster at {host}:{port}: {cause}") from None
    return f"{host}:{port}"


def _wanted(target: Target | str) -> Message:
    if isinstance(target, Target):
        return {"description": target_to_json(target), "on_gpu": BACKENDS[target.backend].on_device}
    if isinstance(target, str) and "".join(target.split()).lower() == "cuda":
        return {"name": target, "on_gpu": True}  # this machine need not have one
    return {"name": target, "on_gpu": BACKENDS[as_target(target).backend].on_device}


def _here() -> str:
    return socket.gethostname()


class Cluster:
    """The `Machines` of a running cluster. It starts no cluster, and nothing that outlives it."""

    def __init__(self, address: str, target: Target | str) -> None:
        if not importlib.util.find_spec("ray"):
            raise InputError("a cluster needs Ray: pip install 'metaschedule-gym[ray]'")
        wanted = _wanted(target) | {"release": release(), "here": _here()}
        self.address = _reachable(address)
        self.kind: Target | None = None
        self.room = 1
        self._ended: list[tuple[int, list[Measurement]]] = []
        self._relay = Process(RELAY)
        try:
            self._relay.send(wanted | {"address": self.address})
            while not self.kind:
                self._poll(wait=True)
        except BaseException:
            self.close()
            raise

    def _error(self, cause: str) -> MeasurementError:
        what = "lost" if self.kind else "cannot use"
        return MeasurementError(f"{what} the Ray cluster at {self.address}: {cause}")

    def _poll(self, wait: bool) -> bool:
        """Handles one message from the relay, and returns whether there was one."""
        try:
            message = self._relay.receive(SILENCE_SECONDS if wait else 0)
        except TimeoutError:
            if wait:
                raise self._error(f"it has not answered for {SILENCE_SECONDS:.0f} s") from None
            return False
        except EOFError:
            words = textwrap.shorten(self._relay.cause_of_death(), 200)
            raise self._error(f"Ray ended with {words}") from None
        match message:
            case {"error": cause}:
                raise self._error(cause)
            case {"refused": cause, "node": node}:
                raise InputError(f"on the node {node}, {cause}")
            case {"note": note}:
                log.warning("%s", note)
            case {"kind": kind}:
                self.target, self.kind = map(target_from_json, kind)
            case {"room": room}:
                self.room = room
            case {"number": number, "results": results}:
                measurements = [Measurement(*each) for each in results]
                self._ended.append((number, warn_if_disturbed(measurements)))
        return True

    def _submit(
        self, number: int, workload: Workload, schedules: Sequence[Schedule], **options: float
    ) -> None:
        self._relay.send({
            "number": number, "workload": workload.to_json(), "name": workload.name,
            "target": target_to_json(self.target), "trusted": list(intrinsic.trusted),
            "traces": [each.trace.to_json() for each in schedules],
            "options": options | {"tolerance": tolerance()},
        })  # fmt: skip

    def _result(self) -> list[Measurement]:
        while not self._ended:
            self._poll(wait=True)
        return self._ended.pop()[1]

    def require_measurable(self, workload: Workload) -> None:
        self._submit(_ALONE, workload, [])
        self._result()

    def send(self, number: int, candidate: Measurable, rival: float) -> None:
        if candidate.rejection is not None:
            self._ended.append((number, [Measurement(REJECTED, detail=candidate.rejection)]))
        else:
            options = options_for(candidate, rival)
            self._submit(number, candidate.schedule.workload, [candidate.schedule], **options)

    def receive(self, wait: bool) -> Iterator[tuple[int, Measurement]]:
        """Yields each result as it arrives, so that a later error loses none of them."""
        while self._ended or self._poll(wait):
            wait = False
            if self._ended:
                number, (measurement,) = self._ended.pop()
                yield number, measurement

    def compare(self, schedules: Sequence[Schedule], seconds_each: float) -> list[Measurement]:
        self._submit(_ALONE, schedules[0].workload, schedules, seconds_each=seconds_each)
        return self._result()

    def check(self, schedule: Schedule) -> Measurement:
        self._submit(_ALONE, schedule.workload, [schedule], untimed=True)
        return self._result()[0]

    def close(self) -> None:
        self._relay.stop()
