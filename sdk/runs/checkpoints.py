"""The finished parts of a long collection, kept on disk so that a killed job can go on."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run

_PART_NAME = f"{'[0-9]' * 9}-{'[0-9]' * 9}-{'[0-9a-f]' * 16}.npz"


class Checkpoints:
    """Each part is a small run of consecutive frames, without labels, so mended labels can reuse it."""

    def __init__(self, output: Path, job: bytes, files: Sequence[Path]) -> None:
        """`files` holds each frame's file, or one video for all. A part is stale once its files change."""
        self.folder = output.with_name(f"{output.name}.parts")
        self._job, self._files = job, files

    def finished(self) -> list[Run]:
        parts: list[Run] = []
        done = 0
        for path in sorted(self.folder.glob(_PART_NAME)):
            first, last = map(int, path.stem.split("-")[:2])
            if first == done and path == self._path(first, last):
                # A power cut can leave the newest part unwritten. It is collected again.
                with suppress(EdgecalError):
                    parts.append(Run.load(path))
                    done = last
        return parts

    def keep(self, part: Run, first: int) -> None:
        part.save(self._path(first, first + len(part.image_names)), overwrite=True)

    def discard(self) -> None:
        """Only the parts: anything else in a folder of that name is the user's."""
        with suppress(OSError):
            for path in self.folder.glob(_PART_NAME):
                path.unlink()
            self.folder.rmdir()

    def _path(self, first: int, last: int) -> Path:
        files = self._files if len(self._files) == 1 else self._files[first:last]
        stamp = hashlib.sha256(self._job + ascii(list(map(_state, files))).encode()).hexdigest()[:16]
        return self.folder / f"{first:09}-{last:09}-{stamp}.npz"


def _state(file: Path) -> tuple[str, int, int] | None:
    if not os.path.isfile(file):  # noqa: PTH113 (never raises)
        return None
    status = file.stat()
    return file.name, status.st_size, status.st_mtime_ns
