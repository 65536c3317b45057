"""The sandbox's other side. It imports the compiler once, and forks a child to run scripts.

A child that crashes or hangs leaves its script in shared memory, which becomes the failure. A
child is also replaced after some hundreds of requests, because LLVM leaks.
"""

import gc
import mmap
import os
import resource
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from .messages import Case, Failure, Outcome
from .planted import FAULTS, plant

REQUESTS_PER_CHILD = 500
PATIENCE = 30  # times the limit of processor time, on the clock, for a child that is blocked
RETIRED, FINISHED = 70, 71
WARM_UP = (  # so that a child starts with the compiler imported, and its runtimes loaded
    "s = ms.Schedule('matmul(m=1, n=1, k=1)')",
    "check(s, 'cpu')",
    "check(s, 'cuda:sm_80')",
)
_journal = mmap.mmap(-1, 2**20)


def _note(lines):
    _journal.seek(0)
    _journal.write("\n".join(lines).encode() + b"\0")


def _noted():
    return tuple(_journal[: _journal.find(b"\0", 0)].decode().splitlines())


def _answer(request):
    from . import cases, checks, script  # these import the compiler, so after any fault is planted

    outcome, start = Outcome(), time.process_time()
    try:
        if isinstance(request, Case):
            cases.run(request, _note, outcome)
        else:
            script.Script(_note, outcome).replay(request)
    except checks.Violation as error:
        outcome.failure = Failure(error.kind, error.detail, _noted())
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        kind = f"{type(error).__name__} in {frames[-1].name} of {Path(frames[-1].filename).name}"
        path = " > ".join(f"{frame.name}:{frame.lineno}" for frame in frames[-6:])
        outcome.failure = Failure(kind, f"{str(error)[:500]}\n{path}", _noted())
    outcome.seconds = time.process_time() - start
    return outcome


def _serve(connection, seconds):
    """The default action of either timer's signal ends the child, even inside native code."""
    for _ in range(REQUESTS_PER_CHILD):
        try:
            request = connection.recv()
        except EOFError:
            return FINISHED
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_REAL, seconds * PATIENCE)
        outcome = _answer(request)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(outcome)
        if outcome.failure:  # its kernel may have written anywhere
            break
    return RETIRED


def _cause(code):
    if -code in (signal.SIGPROF, signal.SIGALRM):
        return "a hang"
    return f"a crash: {signal.Signals(-code).name if code < 0 else f'exit status {code}'}"


def main(descriptor, seconds, fault=None):
    if fault:
        plant(FAULTS[fault])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _answer(WARM_UP)
    gc.freeze()
    connection = Connection(int(descriptor))
    connection.send("ready")
    while True:
        if not (child := os.fork()):
            try:
                os._exit(_serve(connection, float(seconds)))
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == FINISHED:
            return
        if code != RETIRED:
            connection.send(Outcome(Failure(_cause(code), "", _noted())))


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # the fuzzer has been killed
        main(*sys.argv[1:])
