"""The errors that a user can cause and mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class EdgecalError(Exception):
    """A mistake in the input. The message says what was expected, what arrived and the remedy."""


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
