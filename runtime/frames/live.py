"""Cameras and streams, which are read in threads: one that reconnects, and several at once."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.capture import LONGEST_WAIT, Capture
from edgecal.runtime.frames.sources import USUAL_RATE, Source, SourceFrame

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_SECONDS_PER_CHECK = 0.25
log = logging.getLogger("edgecal")


class Live(Source):
    """Always the newest frame. When it drops or stalls, it is opened again for up to `patience` seconds."""

    live = True

    def __init__(self, capture: Capture, patience: float) -> None:
        super().__init__(capture.address.name, None)
        self.rate = capture.rate or USUAL_RATE
        self._capture, self._patience = capture, patience
        self._last_frame_at: float | None = None

    def __iter__(self) -> Iterator[SourceFrame]:
        return in_turns([self])

    def every_frame(self, stop: threading.Event) -> Iterator[SourceFrame]:
        capture: Capture | None = self._capture
        index, is_away = 0, False
        self._last_frame_at = time.monotonic()
        while capture is not None:
            with capture:
                while not stop.is_set() and (pixels := capture.read()) is not None:
                    if is_away:
                        log.warning("%s is back after %.1f s.", self.name, self._seconds_away())
                    is_away, self._last_frame_at = False, time.monotonic()
                    yield SourceFrame(index, f"{self.name}#{index}", pixels, self.name, time.time())
                    index += 1
            if not (is_away or stop.is_set()) and self._seconds_away() < self._patience:
                log.warning("Lost %s. Reconnecting for up to %g s.", self.name, self._patience)
            is_away = True
            capture = self._reconnect(stop)

    def check_not_stuck(self) -> None:
        """Some readers block for ever, whatever time-out they are given."""
        if self._seconds_away() > self._patience + 2 * self._capture.wait:
            raise self._lost()

    def _reconnect(self, stop: threading.Event) -> Capture | None:
        while not stop.is_set():
            away = self._seconds_away()
            if away >= self._patience:
                raise self._lost()
            # Pausing for as long as it has been away doubles the pause each time.
            if stop.wait(min(max(away, _FIRST_PAUSE), _LONGEST_PAUSE, self._patience - away)):
                break
            try:
                return Capture(self._capture.address, self._patience)
            except EdgecalError:
                continue
        return None

    def _seconds_away(self) -> float:
        return 0.0 if self._last_frame_at is None else time.monotonic() - self._last_frame_at

    def _lost(self) -> EdgecalError:
        return EdgecalError(
            f"Lost {self.name}: it has given no frame for {self._seconds_away():.0f} s. "
            "Check the camera and its connection, or wait longer with --reconnect SECONDS."
        )


class Several(Source):
    """Sources that take turns. Each keeps a name of its own, and a slow one holds no other up."""

    several = True

    def __init__(self, sources: Sequence[Source], names: Sequence[str] | None = None) -> None:
        if not sources or any(source.several for source in sources):
            raise EdgecalError("Expected a list of one or more sources, with no such list inside it.")
        for source, name in zip(sources, names or _distinct_names(sources), strict=True):
            source.name = name
        counts = [source.count for source in sources if source.count is not None]
        name = ", ".join(source.name for source in sources)
        super().__init__(name, sum(counts) if len(counts) == len(sources) else None)
        self.sources, self.live = sources, any(source.live for source in sources)

    def __iter__(self) -> Iterator[SourceFrame]:
        for item in in_turns(self.sources):
            # An image's own name may recur in another folder.
            is_named = item.name == item.source or item.name.startswith(f"{item.source}#")
            yield item if is_named else replace(item, name=f"{item.source}/{item.name}")

    @property
    def files(self) -> list[Path]:
        return [path for source in self.sources for path in source.files]

    @property
    def parts(self) -> Sequence[Source]:
        return self.sources


@dataclass
class _Slot:
    """What one source's thread has ready."""

    source: Source
    frame: SourceFrame | None = None
    has_ended: bool = False
    error: Exception | None = None


def in_turns(sources: Sequence[Source]) -> Iterator[SourceFrame]:
    """A frame from each source that has one, in turn. Only live sources drop the frames that nobody took.

    A live source's error ends the stream at once. Any other's waits until the rest are done.
    """
    changed, stop = threading.Condition(), threading.Event()
    slots = [_Slot(source) for source in sources]
    readers = [threading.Thread(target=_fill, args=(slot, changed, stop), daemon=True) for slot in slots]
    for reader in readers:
        reader.start()
    try:
        while True:
            with changed:
                frame = _take(slots)
                if frame is None and all(slot.has_ended for slot in slots):
                    break
                if frame is None:
                    changed.wait(_SECONDS_PER_CHECK)
                    continue
                changed.notify_all()
            yield frame
        if error := next((slot.error for slot in slots if slot.error), None):
            raise error
    finally:
        stop.set()
        with changed:
            changed.notify_all()
        deadline = time.monotonic() + LONGEST_WAIT
        for reader in readers:
            reader.join(max(deadline - time.monotonic(), 0))


def _take(slots: list[_Slot]) -> SourceFrame | None:
    """The frame of the source that has waited longest, which then goes to the back."""
    for slot in slots:
        if slot.frame is None and slot.error and slot.source.live:
            raise slot.error
        if slot.frame is None and isinstance(slot.source, Live):
            slot.source.check_not_stuck()
    for place, slot in enumerate(slots):
        if slot.frame is not None:
            frame, slot.frame = slot.frame, None
            slots.append(slots.pop(place))
            return frame
    return None


def _fill(slot: _Slot, changed: threading.Condition, stop: threading.Event) -> None:
    source = slot.source
    try:
        for frame in source.every_frame(stop) if isinstance(source, Live) else source:
            with changed:
                changed.wait_for(lambda: source.live or slot.frame is None or stop.is_set())
                slot.frame = frame
                changed.notify_all()
            if stop.is_set():
                break
    except Exception as error:  # It is raised again in the thread that asks for frames.
        slot.error = error
    with changed:
        slot.has_ended = True
        changed.notify_all()


def _distinct_names(sources: Sequence[Source]) -> list[str]:
    uses = Counter(source.name for source in sources)
    return [
        source.name if source.name and uses[source.name] == 1 else f"{source.name or 'source'} ({number})"
        for number, source in enumerate(sources, 1)
    ]
