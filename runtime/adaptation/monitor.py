"""What a detector learns from its own frames: drift, and with a regressor, a correction."""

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

# A look costs over 1% of a fast frame, and neighbouring frames say much the same.
FRAMES_PER_LOOK = 2
_FRAMES_PER_DECISION = 10
VOID = "Stored thresholds no longer carry their guarantee"


class Monitor:
    def __init__(self, spec: ModelSpec, adapt: bool) -> None:
        if adapt and spec.regressor is None:
            raise EdgecalError("Adapting needs a regressor in the model. Export it with --regressor.")
        self._spec, self._window, self._frames = spec, Window(), 0
        self._regressor = Regressor(spec.regressor) if adapt and spec.regressor else None
        self.follow(spec.calibrator)

    def follow(self, calibrator: Calibrator | None) -> None:
        """Measure against this calibrator from now on."""
        self._calibrator = calibrator
        self._mismatch = self._regressor and self._regressor.mismatch(self._spec.identity, calibrator)
        self.adaptation = self._decide()

    def see(self, frame: Letterboxed, outputs: Mapping[str, np.ndarray]) -> bool:
        """Take in one frame. True if `adaptation` has just changed."""
        self._frames += 1
        if self._frames % FRAMES_PER_LOOK:
            return False
        appearance, thumbnail = frame_appearance(frame)
        if not self._window.is_new(thumbnail):
            return False
        seen = Observation.from_outputs(outputs, frame, self._spec.context)
        traits = frame_traits(seen.logits, seen.survivors, slice(0, len(seen.survivors)), appearance)
        self._window.add(seen.logits, traits, thumbnail)
        if self._regressor is None or self._window.added % _FRAMES_PER_DECISION:
            return False
        before, self.adaptation = self.adaptation, self._decide()
        return self.adaptation != before

    def drift(self) -> Drift:
        return measure_drift(self._window.summary(), self._calibrator.reference if self._calibrator else None)

    def _decide(self) -> Adaptation:
        if self._regressor is None:
            return Adaptation(False, "adapting was not asked for")
        if self._mismatch:
            return Adaptation(False, f"the regressor is switched off: {self._mismatch}")
        summary, calibrator = self._window.summary(), self._calibrator
        correct = calibrator.correct if calibrator else "0.5"
        decision = self._regressor.info.decide(
            summary, self.drift(), self._regressor.predict(summary), correct
        )
        if (
            decision.active
            and calibrator
            and any(stored.guaranteed for stored in calibrator.thresholds.values())
        ):
            return replace(decision, reason=f"{decision.reason}. {VOID}")
        return decision
