"""The errors that a user can cause and mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class EdgecalError(Exception):
    """A mistake in the input. The message says what was expected, what arrived and the remedy."""


class UnreadableImage(EdgecalError):
    """One frame cannot be used. Those after it may be sound."""


class Incomplete(EdgecalError):
    """A job fell short. The message says why, how far it got and where its finished work is."""


@contextmanager
def needs_extra(extra: str, job: str) -> Iterator[None]:
    """Turn a missing optional library into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise EdgecalError(
            f"{job} needs the '{extra}' extra ({error.name} is not installed). "
            f"In edgecal's checkout, run: pip install '.[{extra}]'"
        ) from error
