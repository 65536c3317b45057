"""What the commands print: under any locale, to a terminal, and into a log."""

import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from support import command

SMALL = "matmul(m=8, n=8, k=8)"
COMMANDS = r"""
import os, sys
import metaschedule as ms
from metaschedule.cli import app as cli

odd = os.fsdecode(b"\xb1\xff")  # two letters in Latin-2, and no text in UTF-8 or ASCII
x = ms.placeholder((8, 8), name="\u884c")
own = ms.Workload([x], [ms.compute((8, 8), lambda i, j: x[i, j] + 1, name="Y")], "\u884c")
ms.tune(own, 1, "random", database=f"{odd}.db")
print(ms.tune_tasks(["softmax(8, 8)"], 1, "random"), ms.Schedule("softmax(8, 8)"))
with open(f"{odd}.py", "w", encoding="utf-8") as file:
    file.write("class A:\n    def propose(self, search):\n        raise KeyError('\u884c')\n")
for arguments in [
    ["tune", sys.argv[1], "--trials=1", f"--database={odd}.db"],
    ["report", f"{odd}.db", f"--output={odd}.html"],
    ["export", f"{odd}.db", f"--output={odd}"],
    ["compare", sys.argv[1], f"--agent={odd}.py:A", "--seeds=1", f"--output={odd}-runs"],
    ["workloads"],
    ["tune", "--help"],
]:
    sys.argv[1:] = arguments
    try:
        cli.main()
    except SystemExit as stop:
        assert not stop.code, stop.code
"""


@pytest.mark.parametrize("encoding", ["iso8859-2", "ascii"])
def test_every_command_works_whatever_the_encoding(tmp_path, encoding):
    """The warning is for any file that would be opened in the locale's encoding."""
    strict = "-X", "warn_default_encoding", "-W", "always::EncodingWarning"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": f"{encoding}:strict"}
    done = subprocess.run(
        [sys.executable, *strict, "-c", COMMANDS, SMALL],
        capture_output=True, cwd=tmp_path, env=os.environ | locale, encoding=encoding,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    warned = [line for line in done.stderr.splitlines() if "EncodingWarning" in line]
    assert not [line for line in warned if "metaschedule" in line or "-packages" not in line]
    assert done.stdout.count(" us") >= 3 and r"KeyError: '\u884c'" in done.stdout
    (table,) = tmp_path.glob("*-runs/table.md")
    assert "\u884c" in table.read_text("utf-8")


def test_the_progress_bar_is_drawn_only_on_a_terminal(tmp_path):
    arguments = "tune", SMALL, "--trials=2e0", "--agent=random"
    logged = command(*arguments, cwd=tmp_path)
    assert logged.returncode == 0 and "trials    2," in logged.stdout
    assert "2/2" not in logged.stderr and "%|" not in logged.stderr

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with subprocess.Popen(
        [sys.executable, "-m", "metaschedule", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
    ):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"100%|" in shown and b"2/2" in shown
