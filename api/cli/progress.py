"""The progress bar, and the handling of Ctrl-C while it runs."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Never

from tqdm import tqdm

from metaschedule.common.formatting import never_fail_to_encode


class _Lossy(io.FileIO):
    """A file that ignores write errors, so that a closed terminal does not end a run."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            super().write(data)
        return len(data)


def with_notes(message: str, error: BaseException) -> str:
    return "\n".join([message, *getattr(error, "__notes__", ())])


@contextmanager
def progress(unit: str) -> Iterator[Callable[..., None]]:
    """Yields `show(done, total, note)`, which draws a bar if standard error is a terminal.

    The bar appears at the first call, when the command's arguments are known to be good. Python
    drops a Ctrl-C that lands in a finaliser, so the next call raises it again.
    """
    bars: list[tqdm[Never]] = []
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def show(done: int, total: int, note: str = "") -> None:
        if interrupted:
            raise KeyboardInterrupt
        if not os.isatty(2):
            return
        if not bars:
            raw, encoding = _Lossy(2, "w", closefd=False), sys.stderr.encoding
            file = io.TextIOWrapper(raw, encoding, write_through=True)
            never_fail_to_encode(file)
            bar = tqdm(total=total, initial=done, unit=unit, file=file, dynamic_ncols=True)
            bars.append(stack.enter_context(bar))
        if total != bars[0].total:  # another step has begun
            bars[0].reset(total)
        bars[0].set_postfix_str(note, refresh=False)
        bars[0].update(min(done, total) - bars[0].n)

    try:
        with ExitStack() as stack:
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                previous = signal.signal(signal.SIGINT, interrupt)
                stack.callback(signal.signal, signal.SIGINT, previous)
            yield show
    except KeyboardInterrupt as stop:
        print(with_notes("interrupted", stop), file=sys.stderr)
        raise
