"""What a detector learns from its own frames: drift, and with a regressor, a correction."""

import random
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edgecal.runtime.adaptation.drift import Drift, Window, measure_drift
from edgecal.runtime.adaptation.regressor import Adaptation, Regressor
from edgecal.runtime.adaptation.statistics import frame_appearance, frame_traits
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.inference.observation import Observation

# A sample costs over 1% of a fast frame, and neighbouring frames say much the same.
FRAMES_PER_SAMPLE = 2
# Each takes 0.4 MB. Past this many, the one that was heard from longest ago is forgotten.
MOST_SOURCES = 64
_SAMPLES_PER_DECISION = 10
_VOID = "Stored thresholds no longer carry their guarantee"


class _SourceState:
    """One source's recent frames, and the choice of which to sample."""

    def __init__(self) -> None:
        self.window = Window()
        self._frames = self._chosen = 0
        self._random = random.Random(0)

    def wants_next_frame(self) -> bool:
        """One frame of each group, at random: a fixed step could miss a camera that takes turns."""
        place = self._frames % FRAMES_PER_SAMPLE
        self._frames += 1
        if place == 0:
            self._chosen = self._random.randrange(FRAMES_PER_SAMPLE)
        return place == self._chosen


class Monitor:
    def __init__(self, spec: ModelSpec, adapt: bool) -> None:
        if adapt and spec.regressor is None:
            raise EdgecalError("Adapting needs a regressor in the model. Export it with --regressor.")
        self._spec = spec
        self._sources: dict[str | None, _SourceState] = {}
        self._regressor = Regressor(spec.regressor) if adapt and spec.regressor else None
        self.follow(spec.calibrator)

    def follow(self, calibrator: Calibrator | None) -> None:
        """Measure against this calibrator from now on."""
        self._calibrator = calibrator
        self._mismatch = self._regressor and self._regressor.mismatch(self._spec.identity, calibrator)
        self.adaptation = self._decide()

    def see(self, frame: Letterboxed, outputs: Mapping[str, np.ndarray], source: str | None = None) -> bool:
        """Take in one frame. True if `adaptation` has just changed."""
        is_new_source = source not in self._sources
        state = _SourceState() if is_new_source else self._sources.pop(source)
        self._sources[source] = state
        if len(self._sources) > MOST_SOURCES:
            del self._sources[next(iter(self._sources))]
        was_added = state.wants_next_frame() and self._sample(frame, outputs, state.window)
        is_due = is_new_source or (was_added and state.window.added % _SAMPLES_PER_DECISION == 0)
        if self._regressor is None or not is_due:
            return False
        before, self.adaptation = self.adaptation, self._decide()
        return self.adaptation != before

    def window(self, source: str | None = None) -> Window:
        return self._sources[source].window if source in self._sources else Window()

    def drift(self, source: str | None = None) -> Drift:
        """Of the named source. With no name, of whichever source has drifted most."""
        reference = self._calibrator.reference if self._calibrator else None
        names = [source] if source is not None or not self._sources else list(self._sources)
        drifts = [
            replace(measure_drift(self.window(name).summary(), reference), source=name) for name in names
        ]
        return max(drifts, key=lambda drift: (drift.alarm, drift.distance or 0))

    def _sample(self, frame: Letterboxed, outputs: Mapping[str, np.ndarray], window: Window) -> bool:
        appearance, thumbnail = frame_appearance(frame)
        if not window.is_new(thumbnail):
            return False
        seen = Observation.from_outputs(outputs, frame, self._spec.context)
        traits = frame_traits(seen.logits, seen.survivors, slice(0, len(seen.survivors)), appearance)
        window.add(seen.logits, traits, thumbnail)
        return True

    def _decide(self) -> Adaptation:
        if self._regressor is None:
            return Adaptation(False, "adapting was not asked for")
        if self._mismatch:
            return Adaptation(False, f"the regressor is switched off: {self._mismatch}")
        if len(self._sources) > 1:
            return Adaptation(False, "one correction cannot suit several sources; give each its own Detector")
        summary, calibrator = self.window(next(iter(self._sources), None)).summary(), self._calibrator
        correct = calibrator.correct if calibrator else "0.5"
        prediction = self._regressor.predict(summary)
        decision = self._regressor.info.decide(summary, self.drift(), prediction, correct)
        has_promise = calibrator and any(stored.guaranteed for stored in calibrator.thresholds.values())
        if decision.active and has_promise:
            return replace(decision, reason=f"{decision.reason}. {_VOID}")
        return decision
