"""Checking an engine against ONNX Runtime on the same frames."""

from itertools import islice

import numpy as np

from edgecal.runtime.backends.ort import read_spec
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Report, Table
from edgecal.runtime.detector import Detector
from edgecal.runtime.engine.reference import Reference, detection_rows
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.sources import open_source
from edgecal.runtime.inference.boxes import paired_iou

PASSED, FAILED, UNVERIFIED = "passed", "failed", "unverified"
LEAST_MATCHED = 20
_MOST_FRAMES = 32
_SAME_BOX = 0.7
# By precision: the least share of score that must find its box, and the most that scores may move.
_LIMITS = {"fp32": (0.97, 0.01), "fp16": (0.93, 0.05), "int8": (0.8, 0.25)}


def verify(model: PathLike, engine: PathLike, *, images: PathLike | None = None) -> Report:
    """`data["verdict"]` is "passed" or "failed"."""
    return compare(reference_for(model, images), model, engine)


def reference_for(model: PathLike, images: PathLike | None) -> Reference:
    if images is None:
        return Reference.of(model)
    return Reference.record(model, [item.frame for item in islice(open_source(images), _MOST_FRAMES)])


def compare(reference: Reference, model: PathLike, engine: PathLike) -> Report:
    spec = read_spec(model)
    with Detector(engine, monitor=False) as detector:
        if differences := spec.identity.differences(detector.spec.identity):
            raise EdgecalError(f"{engine} was not built from {model} ({'; '.join(differences)}).")
        if spec.calibrator and not detector.spec.frozen:
            detector.load_calibrator(spec.calibrator)
        found = [detection_rows(detector, frame) for frame in reference.frames]
        return judge(reference.rows, found, detector.spec.precision, detector.backend)


def judge(expected: list[np.ndarray], found: list[np.ndarray], precision: str, backend: str) -> Report:
    """Shares are weighted by raw score, so that thousands of near-zero boxes cannot outvote the real ones."""
    pairs = [_pair(ours, theirs) for ours, theirs in zip(expected, found, strict=True)]
    ours, theirs = (np.vstack(side) for side in zip(*pairs, strict=True))
    everything = sum(rows[:, 5].sum() for rows in (*expected, *found))
    share = float((ours[:, 5].sum() + theirs[:, 5].sum()) / max(everything, 1e-9))
    moved = np.abs(ours - theirs)[:, 4:6]
    drift, raw_drift = (moved.sum(axis=0) / np.maximum(ours[:, 4:6].sum(axis=0), 1e-9)).tolist()
    least_share, most_drift = _LIMITS[precision]
    checks = [
        (
            "Matched boxes",
            f"{len(ours)} of {sum(map(len, expected))}",
            f"at least {LEAST_MATCHED}",
            len(ours) >= LEAST_MATCHED,
        ),
        ("Share of score matched", f"{share:.1%}", f"at least {least_share:.0%}", share >= least_share),
        ("Raw score drift", f"{raw_drift:.2%}", f"at most {most_drift:.0%}", raw_drift <= most_drift),
        ("Confidence drift", f"{drift:.2%}", f"at most {2 * most_drift:.0%}", drift <= 2 * most_drift),
    ]
    verdict = PASSED if all(check[3] for check in checks) else FAILED
    data = {
        "verdict": verdict,
        "backend": backend,
        "frames": len(found),
        "matched": len(ours),
        "matched_share": share,
    }
    data |= {"drift": drift, "raw_drift": raw_drift, "largest_change": float(moved[:, 0].max(initial=0))}
    rows = [[*check[:3], "ok" if check[3] else "FAILED"] for check in checks]
    blocks: list[Table | str] = [
        Table(
            f"{backend} against ONNX Runtime, {len(found)} frames", ["Check", "Measured", "Limit", ""], rows
        ),
        f"Verdict: {verdict}.",
    ]
    if sum(map(len, expected)) < LEAST_MATCHED:
        blocks.append(
            "These frames hold too few detections to judge by. Name frames with objects in them: --images."
        )
    return Report(data, blocks)


def _pair(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of one class that are each other's best overlap."""
    if not len(ours) or not len(theirs):
        return ours[:0], theirs[:0]
    iou = np.nan_to_num(paired_iou(ours[:, None, :4], theirs[:, :4])) * (ours[:, None, 6] == theirs[:, 6])
    best, rows = iou.argmax(axis=1), np.arange(len(ours))
    mutual = (iou.argmax(axis=0)[best] == rows) & (iou[rows, best] >= _SAME_BOX)
    return ours[mutual], theirs[best[mutual]]
