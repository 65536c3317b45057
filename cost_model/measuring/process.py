"""Both ends of the channel to a child process: the measuring worker, or a cluster's relay.

The channel is a socket on the child's standard input, with one JSON message on each line.
"""

from __future__ import annotations

import json
import os
import queue
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, NoReturn

import psutil

from metaschedule.codegen.language.workload import Workload

LOG_BYTES = 4096  # how much of the end of the child's output is kept
MAX_REQUESTS, MAX_GROWTH_BYTES = 2000, 2**30  # then the worker is replaced, since LLVM leaks
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Candidates would crowd the driver's cache on disk, and launches that wait could not be timed.
_DRIVER = {"CUDA_CACHE_DISABLE": "1", "CUDA_LAUNCH_BLOCKING": "0"}

Message = dict[str, Any]
Receive = Callable[[], Message]
Send = Callable[[Message], None]


def serve(work: Callable[[Receive, Send], object]) -> NoReturn:
    """Runs `work` in the child, which exits as soon as the parent closes the channel."""
    replies, lines = os.fdopen(os.dup(0), "w", buffering=1), queue.SimpleQueue[str]()

    def listen() -> None:
        try:
            for line in sys.stdin:
                lines.put(line)
        finally:
            os._exit(0)  # the parent has gone, and the main thread may be hanging

    threading.Thread(target=listen, daemon=True).start()
    try:
        work(lambda: json.loads(lines.get()), lambda each: print(json.dumps(each), file=replies))
    except Exception:
        traceback.print_exc()
    os._exit(1)  # an orderly exit could hang, or print over the cause


class Process:
    """The parent's end. The child is a plain subprocess, so even a daemon process may start it."""

    def __init__(self, program: str) -> None:
        script = f"import sys; sys.path[:] = sys.argv[1:]; {program}"
        self.channel, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", script, *map(str, sys.path)],
                stdin=theirs.fileno(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0,
                env=os.environ | _DRIVER | _ONE_THREAD,  # idle BLAS threads spin, and spoil timings
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )  # fmt: skip
        assert self.process.stdout
        self.output = self.process.stdout
        self.channel.setblocking(False)
        self.unsent = self.pending = self.log = b""
        self.busy = False  # whether the child owes a reply
        self.requests = 0
        self.resident: dict[str, int] = {}  # its memory after each workload's first request

    def send(self, request: Message) -> None:
        """Queues a request. It is written during `receive`, under that call's time limit."""
        self.busy = True
        self.requests += 1
        self.unsent += json.dumps(request).encode() + b"\n"

    def receive(self, seconds: float) -> Message:
        """Returns the next message. Raises `TimeoutError`, or `EOFError` if the child has died."""
        deadline = time.monotonic() + min(seconds, 1e6)
        with selectors.PollSelector() as selector:
            selector.register(self.output, EVENT_READ)
            selector.register(self.channel, EVENT_READ)
            while b"\n" not in self.pending:
                selector.modify(self.channel, EVENT_READ | EVENT_WRITE * bool(self.unsent))
                late = time.monotonic() > deadline
                ready = {
                    key.fileobj: how for key, how in selector.select(deadline - time.monotonic())
                }
                if self.output in ready and not self._read_log():
                    selector.unregister(self.output)
                if self.channel in ready:
                    self._transfer(ready[self.channel])
                elif late:
                    raise TimeoutError
        line, _, self.pending = self.pending.partition(b"\n")
        return dict(json.loads(line))

    def _transfer(self, how: int) -> None:
        with suppress(ConnectionError):
            if not how & EVENT_READ:
                self.unsent = self.unsent[self.channel.send(self.unsent) :]
                return
            if data := self.channel.recv(65536):
                self.pending += data
                return
        raise EOFError

    def _read_log(self) -> bool:
        data = self.output.read(65536)
        self.log = (self.log + data)[-LOG_BYTES:]
        return bool(data)

    def needs_replacing(self, workload: Workload) -> bool:
        """Whether the worker has served too many requests, or leaked too much memory."""
        try:
            now = psutil.Process(self.process.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return True
        first = self.resident.setdefault(workload.key, now)
        return self.requests >= MAX_REQUESTS or now - first > MAX_GROWTH_BYTES

    def cpu_seconds(self) -> float:
        """The processor time that the child has used."""
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def cause_of_death(self) -> str:
        """Waits for the child, and returns how it ended and the last line that it printed."""
        while self._read_log():
            pass
        code, lines = self.process.wait(), self.log.decode(errors="replace").strip().splitlines()
        how = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit status {code}"
        return f"{how}: {lines[-1]}" if lines else how

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.release()

    def release(self) -> None:
        self.channel.close()
        self.output.close()
