"""Runs cases and scripts in another process, so that a crash or a hang is just a failure."""

import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path


class Sandbox:
    """`fault` names one to plant. A request that takes `seconds` of processor time is a hang."""

    def __init__(self, fault=None, seconds=20.0):
        self._connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(seconds), *([fault] if fault else [])]
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "fuzz.server", *arguments],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._connection.recv()

    def run(self, request):
        """The `Outcome` of a `Case`, or of a script's lines."""
        self._connection.send(request)
        return self._connection.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()
        self._connection.close()
