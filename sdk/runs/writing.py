"""What every writer of `detect`'s results has in common: it keeps what is finished, however the job ends."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from edgecal.runtime.common.outputs import Output
from edgecal.runtime.frames.streaming import StreamResult

Write = Callable[[StreamResult], None]


@dataclass
class Progress:
    """How far a job has got. Its writers read this as they close."""

    frames: int = 0
    fell_short: bool = False
    written: list[str] = field(default_factory=list)


Writer = AbstractContextManager[Write]


@contextmanager
def drafted(output: Output, progress: Progress) -> Iterator[Path]:
    """A path to write to, which is published at the end. Unfinished work replaces no earlier file."""
    with output.draft() as draft:
        yield draft.path
        if progress.frames:
            destination = output.for_unfinished_work() if progress.fell_short else output
            draft.publish(destination)
            progress.written.append(str(destination))
