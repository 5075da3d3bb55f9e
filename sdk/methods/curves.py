"""What the methods that fit each class apart have in common."""

from collections.abc import Iterator

import numpy as np

from edgecal.runtime.calibration.tables import Curve
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.scoring.ranking import by_class

# With fewer correct detections a class's own curve is noise, so it takes the shared one.
LEAST_CORRECT = 5


def classes_with_evidence(samples: Samples) -> Iterator[tuple[int, np.ndarray]]:
    """Each class that can carry a curve of its own, with its rows from the lowest score up."""
    for index, rows in by_class(samples.class_id, -samples.logit):
        if samples.outcome[rows].sum() >= LEAST_CORRECT:
            yield index, rows


def through_supports(x: np.ndarray, y: np.ndarray) -> Curve:
    """A curve through sorted points. Of those that float32 cannot tell apart, the last stays."""
    distinct = np.r_[np.diff(x.astype(np.float32)) > 0, True]
    return Curve(tuple(x[distinct].tolist()), tuple(y[distinct].tolist()))
