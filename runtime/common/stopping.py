"""Ctrl-C and SIGTERM, as an exception that arrives only where work can stop cleanly."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from edgecal.runtime.errors import EdgecalError, Incomplete


class Stopped(KeyboardInterrupt):
    """The user, or a service manager, asked the job to stop. Any message says what was kept."""

    def __init__(self, message: str = "Stopped.", number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.number = number


def fell_short(cause: BaseException, done: int, wanted: int | None, kept: Sequence[object]) -> BaseException:
    """The error for a job that `cause` ended after `done` frames, whose work is in the files `kept`."""
    extent = f"{done} of {wanted} frames" if wanted else f"{done} frames"
    summary = f"Finished {extent}" + (f", and kept them in {', '.join(map(str, kept))}." if kept else ".")
    if isinstance(cause, KeyboardInterrupt):
        return Stopped(f"Stopped. {summary}", cause.number if isinstance(cause, Stopped) else signal.SIGINT)
    if isinstance(cause, EdgecalError) and done:
        return Incomplete(f"{cause} {summary}")
    return cause


class _Signals:
    holds = 0
    pending: int | None = None


@contextmanager
def stoppable() -> Iterator[None]:
    """In this block the signals raise `Stopped`. One that the program handles or ignores is left alone."""
    previous = {}
    if _in_main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous[number] = signal.signal(number, _stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A first signal waits for the end of this block. A second does not, in case the block is stuck."""
    if not _in_main_thread():
        yield
        return
    _Signals.holds += 1
    try:
        yield
    finally:
        _Signals.holds -= 1
        number = None
        if not _Signals.holds:
            number, _Signals.pending = _Signals.pending, None
    if number is not None:
        raise Stopped(number=number)


def _stop(number: int, _: FrameType | None) -> None:
    if _Signals.holds and _Signals.pending is None:
        _Signals.pending = number
    else:
        raise Stopped(number=number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
