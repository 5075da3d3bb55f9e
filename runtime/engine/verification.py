"""Checking an engine against what ONNX Runtime found in the same frames."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from edgecal.runtime.backends import ENGINE_SUFFIXES
from edgecal.runtime.backends.tensorrt import TensorRTBackend
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Block, Table
from edgecal.runtime.detector import Detector
from edgecal.runtime.engine.nvidia import CudaError
from edgecal.runtime.engine.reference import (
    BOX,
    CLASS,
    CONFIDENCE,
    RAW_CONFIDENCE,
    Reference,
    detection_rows,
    reference_for,
)
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.targets import Precision
from edgecal.runtime.inference.boxes import paired_iou

Verdict = Literal["passed", "failed", "unverified"]
LEAST_MATCHED = 20
_SAME_BOX_IOU = 0.7


class Limits(NamedTuple):
    matched_share: float
    raw_drift: float
    drift: float


LIMITS = {"fp32": Limits(0.97, 0.01, 0.02), "fp16": Limits(0.93, 0.05, 0.1), "int8": Limits(0.8, 0.25, 0.5)}


class Check(NamedTuple):
    name: str
    measured: str
    limit: str
    passed: bool


@dataclass(frozen=True, kw_only=True)
class Verification:
    """How closely an engine's detections follow ONNX Runtime's."""

    precision: Precision
    frames: int
    expected: int
    """The boxes that ONNX Runtime found."""
    matched: int
    matched_share: float
    """The share of both sides' raw score that lies on matched boxes."""
    drift: float
    """How far the matched boxes' confidences moved, as a share of their sum."""
    raw_drift: float
    largest_change: float
    capture_failure: str | None = None
    """Why the engine runs by plain enqueues and not as a CUDA graph, if it does."""
    fault: str | None = None
    """Why the engine gave no detections at all, if it did not."""

    @property
    def checks(self) -> list[Check]:
        limits = LIMITS[self.precision]
        return [
            Check(
                "Matched boxes",
                f"{self.matched} of {self.expected}",
                f"at least {LEAST_MATCHED}",
                self.matched >= LEAST_MATCHED,
            ),
            Check(
                "Share of score matched",
                f"{self.matched_share:.1%}",
                f"at least {limits.matched_share:.0%}",
                self.matched_share >= limits.matched_share,
            ),
            _at_most("Raw score drift", self.raw_drift, limits.raw_drift),
            _at_most("Confidence drift", self.drift, limits.drift),
        ]

    @property
    def verdict(self) -> Verdict:
        return "passed" if all(check.passed for check in self.checks) else "failed"

    @property
    def summary(self) -> str:
        if self.fault:
            return self.fault
        return f"{self.matched} of {self.expected} boxes matched, confidences moved by {self.drift:.2%}"

    @property
    def data(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "backend": TensorRTBackend.name,
            "frames": self.frames,
            "matched": self.matched,
            "matched_share": self.matched_share,
            "drift": self.drift,
            "raw_drift": self.raw_drift,
            "largest_change": self.largest_change,
            "capture_failure": self.capture_failure,
            "fault": self.fault,
        }


def verify(model: PathLike, engine: PathLike, *, images: PathLike | None = None) -> Verification:
    """Check that an engine detects what its model does.

    Args:
        model: The ONNX file that the engine was built from, with its reference file beside it.
        engine: The engine.
        images: Frames to check on, in place of the reference file. They need ONNX Runtime.

    Returns:
        The agreement, whose `verdict` is "passed" or "failed".

    Raises:
        EdgecalError: If a file is missing or belongs to another model, or the engine cannot run here.
    """
    if not str(engine).endswith(ENGINE_SUFFIXES):
        raise EdgecalError(f"Expected the ONNX file and then its engine, from 'edgecal build'; got {engine}.")
    reference = reference_for(model, images)
    return compare(reference, model, TensorRTBackend(engine))


def compare(reference: Reference, model: PathLike, backend: TensorRTBackend) -> Verification:
    """This closes `backend`."""
    with closing(backend), Detector(backend, monitor=False) as detector:
        spec = read_spec(model)
        if differences := spec.identity.differences(backend.spec.identity):
            raise EdgecalError(f"The engine was not built from {model} ({'; '.join(differences)}).")
        if spec.calibrator and not backend.spec.frozen:
            detector.load_calibrator(spec.calibrator)
        try:
            found, fault = [detection_rows(detector, frame) for frame in reference.frames], None
        except CudaError:
            raise
        except EdgecalError as error:  # Such as scores that are NaN, which is the engine's own failure.
            found, fault = [rows[:0] for rows in reference.rows], str(error)
    agreement = judge(reference.rows, found, backend.spec.precision)
    return replace(agreement, capture_failure=backend.capture_failure, fault=fault)


def judge(expected: Sequence[np.ndarray], found: Sequence[np.ndarray], precision: Precision) -> Verification:
    """Shares are weighted by raw score, so that thousands of near-zero boxes cannot outvote the real ones."""
    pairs = [_pair(ours, theirs) for ours, theirs in zip(expected, found, strict=True)]
    ours, theirs = (np.vstack(side) for side in zip(*pairs, strict=True))
    moved = np.abs(ours - theirs)

    def score(*sides: np.ndarray) -> float:
        return sum(float(rows[:, RAW_CONFIDENCE].sum()) for rows in sides)

    def drift(column: int) -> float:
        return float(moved[:, column].sum() / max(ours[:, column].sum(), 1e-9))

    return Verification(
        precision=precision,
        frames=len(found),
        expected=sum(map(len, expected)),
        matched=len(ours),
        matched_share=score(ours, theirs) / max(score(*expected, *found), 1e-9),
        drift=drift(CONFIDENCE),
        raw_drift=drift(RAW_CONFIDENCE),
        largest_change=float(moved[:, CONFIDENCE].max(initial=0)),
    )


def render_verification(result: Verification) -> Iterator[Block]:
    rows = [[x.name, x.measured, x.limit, "ok" if x.passed else "FAILED"] for x in result.checks]
    title = f"The engine against ONNX Runtime, on {result.frames} frames"
    yield Table(title, ["Check", "Measured", "Limit", ""], rows)
    yield f"Verdict: {result.verdict}."
    if result.fault:
        yield result.fault
    if result.capture_failure:
        yield "It runs by plain enqueues, since it cannot be captured as a CUDA graph."
    if result.expected < LEAST_MATCHED:
        yield "These frames hold too few detections to judge by. Name frames with objects in them: --images."


def _at_most(name: str, share: float, limit: float) -> Check:
    return Check(name, f"{share:.2%}", f"at most {limit:.0%}", share <= limit)


def _pair(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of one class that are each other's best overlap."""
    if not len(ours) or not len(theirs):
        return ours[:0], theirs[:0]
    same_class = ours[:, None, CLASS] == theirs[:, CLASS]
    iou = np.where(same_class, np.nan_to_num(paired_iou(ours[:, None, BOX], theirs[:, BOX])), 0)
    best, rows = iou.argmax(axis=1), np.arange(len(ours))
    mutual = (iou.argmax(axis=0)[best] == rows) & (iou[rows, best] >= _SAME_BOX_IOU)
    return ours[mutual], theirs[best[mutual]]
