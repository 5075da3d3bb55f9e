"""What `detect` tells the user while it runs: drift, crowded frames, unreadable ones and weak calibration."""

import logging
from collections import Counter
from typing import TYPE_CHECKING

from edgecal.runtime.calibration.calibrator import UNVERIFIED
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError, UnreadableImage
from edgecal.runtime.frames.sources import Source, SourceFrame
from edgecal.runtime.frames.streaming import StreamResult

if TYPE_CHECKING:
    from edgecal.runtime.inference.ensemble import Ensemble

_FRAMES_PER_DRIFT_CHECK = 50
_MOST_NAMED = 10
log = logging.getLogger("edgecal")


class Watcher:
    def __init__(self, detector: "Detector | Ensemble", source: Source) -> None:
        self.detections = self.truncated_frames = 0
        self._detector = detector if isinstance(detector, Detector) else None
        self._several = source.several
        self._frames: Counter[str] = Counter()
        self._drifted: set[str] = set()
        self._adapting = False
        self._unreadable = 0
        self._first_unreadable: UnreadableImage | None = None
        source.on_unreadable = self._skip
        calibrator = self._detector.calibrator if self._detector else None
        self.unverified = calibrator is not None and calibrator.identity is None
        if self.unverified:
            log.warning(UNVERIFIED)

    def see(self, result: StreamResult) -> None:
        self.detections += len(result.detections)
        self._frames[result.source] += 1
        if result.detections.truncated:
            self.truncated_frames += 1
            if self.truncated_frames == 1:
                log.warning(
                    "%r holds more objects than this model can return, so its result is marked as truncated. "
                    "Raise the threshold, or export with more --survivors and --candidates.",
                    result.name,
                )
        if self._detector and self._frames[result.source] % _FRAMES_PER_DRIFT_CHECK == 0:
            self._announce_drift(self._detector, result.source)

    def unreadable_error(self) -> EdgecalError | None:
        if self._unreadable <= 1:
            return self._first_unreadable
        return EdgecalError(
            f"{self._unreadable} images could not be read. The first: {self._first_unreadable}"
        )

    def _skip(self, _: SourceFrame, error: UnreadableImage) -> None:
        self._unreadable += 1
        self._first_unreadable = self._first_unreadable or error
        if 1 < self._unreadable <= _MOST_NAMED:
            log.warning("%s", error)

    def _announce_drift(self, detector: Detector, source: str) -> None:
        drift = detector.drift(source if self._several else None)
        has_changed = drift.alarm != (source in self._drifted)
        if has_changed:
            self._drifted ^= {source}
            log.warning("Drift in %r: %s.", source, drift.reason)
        adaptation = detector.adaptation
        could_have_adapted = has_changed and drift.alarm and detector.spec.regressor is not None
        if adaptation.active != self._adapting or could_have_adapted:
            self._adapting = adaptation.active
            log.warning("%s: %s.", "Adapting" if adaptation.active else "Not adapting", adaptation.reason)
