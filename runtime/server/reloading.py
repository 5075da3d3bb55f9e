"""Following a calibrator file as it changes."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError

_SECONDS_PER_CHECK = 0.25
log = logging.getLogger("edgecal")


class Reloader:
    def __init__(self, detector: Detector, path: Path) -> None:
        self._detector, self._path = detector, path
        self._loaded = self._file_state()
        self.error: str | None = None
        """Why the file's present content was refused, if it was."""
        detector.load_calibrator(path)

    async def watch(self, count: Callable[[str], None]) -> None:
        """Until cancelled. `count` gets the outcome of each reload."""
        while True:
            await asyncio.sleep(_SECONDS_PER_CHECK)
            if (state := self._file_state()) == self._loaded:
                continue
            self._loaded = state
            try:
                await asyncio.to_thread(self._detector.load_calibrator, self._path)
                self.error = None
            except EdgecalError as error:
                self.error = str(error)
                log.warning("Keeping the old calibrator. %s", error)
            count("refused" if self.error else "loaded")

    def _file_state(self) -> tuple[int, int, int] | None:
        try:
            state = self._path.stat()
        except OSError:
            return None
        return state.st_ino, state.st_size, state.st_mtime_ns
