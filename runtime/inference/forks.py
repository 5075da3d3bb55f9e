"""Objects that own threads, in a forked child: it has none of them, and would wait for them forever."""

import ctypes
import os
import weakref
from typing import Protocol


class ThreadOwner(Protocol):
    def after_fork(self) -> None:
        """Replace any lock, which another of the parent's threads may have held."""


_OWNERS: "weakref.WeakSet[ThreadOwner]" = weakref.WeakSet()


def guard_against_forks(owner: ThreadOwner) -> None:
    _OWNERS.add(owner)


def _after_fork() -> None:
    for owner in _OWNERS:
        # Freeing a session joins its workers, so it must outlive even the interpreter's exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
