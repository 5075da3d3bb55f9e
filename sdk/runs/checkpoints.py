"""The finished parts of a long collection, kept on disk so that a killed job can go on."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from edgecal.runtime.formats.run import Run, RunInfo


class Checkpoints:
    """Each part is a small run of consecutive frames, written atomically."""

    def __init__(self, output: Path, info: RunInfo, setting: str, files: Sequence[Path]) -> None:
        """`files` holds each frame's file, or one video for all. A part is stale once its files change."""
        self._folder = output.with_name(f"{output.name}.parts")
        self._job = msgspec.json.encode(info) + setting.encode()
        self._files = files

    def finished(self) -> list[Run]:
        parts: list[Run] = []
        done = 0
        for path in sorted(self._folder.glob(f"{'[0-9]' * 9}-*.npz")):
            first, last = map(int, path.stem.split("-")[:2])
            if first == done and path == self._path(first, last):
                parts.append(Run.load(path))
                done = last
        return parts

    def keep(self, part: Run, first: int) -> None:
        part.save(self._path(first, first + len(part.image_names)))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, first: int, last: int) -> Path:
        files = self._files if len(self._files) == 1 else self._files[first:last]
        states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        stamp = hashlib.sha256(self._job + ascii(states).encode()).hexdigest()[:16]
        return self._folder / f"{first:09}-{last:09}-{stamp}.npz"
