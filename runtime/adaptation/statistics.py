"""Label-free statistics of a frame, computed alike on the desktop and on the device."""

import cv2
import numpy as np

from edgecal.runtime.formats.run import Run, Survivors
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.inference.observation import ALWAYS_OBSERVED_LOGIT

# The histogram of candidate logits. The last bin takes all above it, and the first all below.
LOWEST_LOGIT, BIN_WIDTH, BINS = -14.0, 0.0625, 384
LOGIT_EDGES = LOWEST_LOGIT + BIN_WIDTH * np.arange(BINS + 1)

APPEARANCE = ("brightness", "contrast", "sharpness", "grain")
TRAITS = (
    "candidates",
    "best logit",
    "weak detections",
    "strong detections",
    "box size",
    "cluster size",
    "cluster tightness",
    "class rivalry",
    *APPEARANCE,
)
_SAMPLES = 48
_THUMBNAIL = 16
THUMBNAIL_LENGTH = _THUMBNAIL**2 + 1
_CLUSTER_FEATURES = ("suppressed_mass", "suppressed_iou", "rival_gap")
_USUAL_DETECTION = np.array([-1.8, 1.0, 0.8, 0.2])


def logit_histogram(logits: np.ndarray) -> np.ndarray:
    bins = ((logits - LOWEST_LOGIT) * (1 / BIN_WIDTH)).astype(np.intp)
    return np.bincount(np.minimum(np.maximum(bins, 0), BINS - 1), minlength=BINS)


def frame_appearance(frame: Letterboxed) -> tuple[np.ndarray, np.ndarray]:
    """APPEARANCE and a unit-length thumbnail, from a sparse grid of the frame's green pixels."""
    at = frame.placement
    green = frame.image[0, at.top : at.top + at.height, at.left : at.left + at.width, 1]
    if min(green.shape) < 3:
        green = np.pad(green, 1, mode="edge")
    rows = green[:: max(len(green) // _SAMPLES, 1)]
    step = max(rows.shape[1] // _SAMPLES, 1)
    left, middle, right = (rows[:, i : rows.shape[1] - 2 + i : step].astype(np.float32) for i in range(3))
    mean, deviation = (float(value[0, 0]) for value in cv2.meanStdDev(middle))
    bend = np.abs(left + right - 2 * middle)
    # Edges raise the mean bend. Noise raises it everywhere, which the mean of its logarithm shows.
    sharpness, grain = cv2.mean(bend)[0], cv2.mean(np.log1p(bend))[0]
    appearance = np.array([*np.log1p([mean, deviation, sharpness]), grain], np.float32)
    thumbnail = cv2.resize(middle, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA).ravel() - mean
    # The constant makes all blank frames alike.
    thumbnail = np.append(thumbnail, np.float32(8))
    return appearance, thumbnail / np.linalg.norm(thumbnail)


def frame_traits(logits: np.ndarray, found: Survivors, rows: slice, appearance: np.ndarray) -> np.ndarray:
    """TRAITS of the frame that owns `rows` of `found`. No threshold of the user's changes them."""
    own = found.logit[rows]
    weak = np.count_nonzero(own > ALWAYS_OBSERVED_LOGIT)
    seen = slice(rows.start, rows.start + weak)
    columns = (np.log(found.size[seen] + 0.01), *(found.context[name][seen] for name in _CLUSTER_FEATURES))
    # One usual detection is mixed in, so that an empty frame has values too.
    means = (np.array(columns).sum(axis=1) + _USUAL_DETECTION) / (weak + 1)
    many, several, few = np.log1p(np.array([len(logits), weak, np.count_nonzero(own > 0)]))
    return np.array([many, logits[0] if len(logits) else -7.0, several, few, *means, *appearance])


def run_statistics(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Each image's logit histogram and TRAITS, for a run that `collect` made."""
    assert run.logits is not None and run.logit_counts is not None and run.appearance is not None
    starts = np.searchsorted(run.survivors.image, np.arange(len(run.image_names) + 1))
    logits = np.split(run.logits, np.cumsum(run.logit_counts)[:-1])
    traits = [
        frame_traits(own, run.survivors, slice(starts[image], starts[image + 1]), run.appearance[image])
        for image, own in enumerate(logits)
    ]
    return np.array([logit_histogram(own).astype(np.uint16) for own in logits]), np.array(traits)
