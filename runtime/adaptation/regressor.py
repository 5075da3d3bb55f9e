"""Predicting a correction from unlabelled frames, and the guards that decide whether to trust it."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from edgecal.runtime.adaptation.drift import Drift, Summary
from edgecal.runtime.adaptation.statistics import BIN_WIDTH, LOGIT_EDGES, TRAITS
from edgecal.runtime.backends.ort import open_session
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike, decode_versioned, read_bytes
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity

VERSION = 1
METADATA_KEY = "edgecal.regressor"
INPUT, OUTPUT = "features", "prediction"
LEAST_FRAMES = 100
QUANTILES = {f"q{eighths / 8:g}": eighths / 8 for eighths in range(1, 8)}
FEATURES = ("mean", "std", "cv", "skewness", "kurtosis", "iqr", *QUANTILES, *TRAITS)
# A feature may pass the training sets' extremes by this share of their range.
_RANGE_MARGIN = 0.1
LEAST_CHANGE = 0.15
# The IoU thresholds that a temperature is predicted for, in the order of the outputs.
TEMPERATURE_IOUS = ("0.5", "0.75")
# A prediction is held within these.
_TEMPERATURE_LIMITS, _SLOPE_LIMITS, _OFFSET_LIMITS = (0.4, 2.0), (0.5, 1.5), (-2.0, 2.0)


def summary_features(summary: Summary) -> dict[str, float]:
    """FEATURES by name: the paper's statistics of the logits, then the mean traits."""
    share = (summary.histogram + 1e-12) / (summary.histogram + 1e-12).sum()
    centres = LOGIT_EDGES[:-1] + BIN_WIDTH / 2
    mean = share @ centres
    std = np.sqrt(share @ (centres - mean) ** 2) + 1e-9
    skewness, kurtosis = (share @ ((centres - mean) / std) ** power for power in (3, 4))
    quantiles = np.interp(list(QUANTILES.values()), np.r_[0, share.cumsum()], LOGIT_EDGES)
    values = [
        mean,
        std,
        std / (mean or 1),
        skewness,
        kurtosis - 3,
        quantiles[5] - quantiles[1],
        *quantiles,
        *summary.traits,
    ]
    return dict(zip(FEATURES, map(float, values), strict=True))


def tables_digest(tables: Tables) -> str:
    return hashlib.sha256(msgspec.json.encode(tables)).hexdigest()


def is_temperature_only(calibrator: Calibrator | None) -> bool:
    return calibrator is None or calibrator.tables == Tables(temperature=calibrator.tables.temperature)


def takes_temperature(calibrator: Calibrator | None) -> bool:
    """Whether a predicted temperature may stand in for this calibrator's own."""
    return calibrator is None or (is_temperature_only(calibrator) and calibrator.correct in TEMPERATURE_IOUS)


@dataclass(frozen=True)
class Adaptation:
    """What the detector does to its scores on top of the calibrator. Inactive, that is nothing."""

    active: bool
    reason: str
    temperature: float | None = None
    """In place of the calibrator's."""
    slope: float = 1.0
    offset: float = 0.0
    """With `slope`, applied to the calibrated logit."""


class RegressorInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgecal.regressor"
    version: int = VERSION
    predicts: Literal["temperature", "residual"]
    """The best temperatures at IoU 0.5 and 0.75, or a slope and an offset for the calibrated logit."""
    model: str
    features: tuple[str, ...]
    lowest: tuple[float, ...]
    highest: tuple[float, ...]
    identity: Identity
    tables: str | None = None
    """For a residual, the digest of the tables that it was trained on top of."""
    correct: str | None = None
    """For a residual, what counted as correct. The first release left it to the digest to imply."""
    validated: bool
    validation: str

    @property
    def predicted_values(self) -> tuple[str, ...]:
        """The names of the outputs."""
        if self.predicts == "residual":
            return ("slope", "offset")
        return tuple(f"temperature at IoU {iou}" for iou in TEMPERATURE_IOUS)

    def inputs(self, summary: Summary) -> np.ndarray:
        known = summary_features(summary)
        return np.array([[known[name] for name in self.features]])

    def decide(
        self, summary: Summary, drift: Drift, prediction: np.ndarray, correct: str = defaults.CORRECT
    ) -> Adaptation:
        """Act on `prediction`, or abstain with the reason. `correct` is the calibrator's."""
        if not self.validated:
            return Adaptation(False, f"validation did not beat leaving the scores alone: {self.validation}")
        if other_iou := self.iou_mismatch(correct):
            return Adaptation(False, other_iou)
        if summary.frames < LEAST_FRAMES:
            return Adaptation(False, f"too few distinct frames: {summary.frames} of {LEAST_FRAMES}")
        if drift.distance is not None and not drift.alarm:
            return Adaptation(False, drift.reason)
        values, margin = self.inputs(summary)[0], _RANGE_MARGIN * np.subtract(self.highest, self.lowest)
        for name, value, low, high in zip(
            self.features, values, self.lowest - margin, self.highest + margin, strict=True
        ):
            if not low <= value <= high:
                return Adaptation(
                    False, f"{name} is {value:.2f}, outside the training range of {low:.2f} to {high:.2f}"
                )
        adaptation = self.unguarded(prediction, correct)
        change = max(abs(adaptation.offset), abs(adaptation.slope - 1))
        if self.predicts == "residual" and change < LEAST_CHANGE:
            return Adaptation(False, "the predicted change is too small to tell from noise")
        return adaptation

    def unguarded(self, prediction: np.ndarray, correct: str = defaults.CORRECT) -> Adaptation:
        if self.predicts == "temperature":
            temperature = float(np.clip(prediction[TEMPERATURE_IOUS.index(correct)], *_TEMPERATURE_LIMITS))
            return Adaptation(True, f"the temperature is now {temperature:.2f}", temperature)
        slope = float(np.clip(prediction[0], *_SLOPE_LIMITS))
        offset = float(np.clip(prediction[1], *_OFFSET_LIMITS))
        reason = f"logits now get slope {slope:.2f} and offset {offset:+.2f}"
        return Adaptation(True, reason, slope=slope, offset=offset)

    def iou_mismatch(self, correct: str) -> str | None:
        """Why this regressor says nothing of confidences that mean `correct`, if that is so."""
        trained_for = TEMPERATURE_IOUS if self.predicts == "temperature" else (self.correct or correct,)
        if correct in trained_for:
            return None
        return (
            f"it was trained for --correct {' and '.join(trained_for)}, and the calibrator was fitted for "
            f"--correct {correct}; train one with this --calibrator"
        )


class Regressor:
    def __init__(self, model: bytes, what: str = "The regressor") -> None:
        self._session = open_session(model, threads=1)
        text = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if text is None:
            raise EdgecalError(f"{what} was not made by 'edgecal regressor fit'.")
        self.info = decode_versioned(text, RegressorInfo, "regressor", VERSION, what)

    @classmethod
    def load(cls, path: PathLike) -> "Regressor":
        return cls(read_bytes(path, "regressor"), f"The regressor {path}")

    def predict(self, summary: Summary) -> np.ndarray:
        return self._session.run([OUTPUT], {INPUT: self.info.inputs(summary)})[0][0]

    def mismatch(self, identity: Identity, calibrator: Calibrator | None) -> str | None:
        """Why this regressor must not drive that detector and calibrator, if there is a reason."""
        if differences := identity.differences(self.info.identity):
            return f"it was trained for another detector ({'; '.join(differences)})"
        if self.info.predicts == "temperature":
            if not is_temperature_only(calibrator):
                return (
                    "it predicts a temperature, and this calibrator has tables; train one with --calibrator"
                )
        elif calibrator is None or tables_digest(calibrator.tables) != self.info.tables:
            return "it was trained on top of another calibrator; train one with this --calibrator"
        return self.info.iou_mismatch(calibrator.correct if calibrator else defaults.CORRECT)
