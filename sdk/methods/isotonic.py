"""Isotonic regression per class, thinned to the table's knots."""

import numpy as np
from sklearn.isotonic import IsotonicRegression

from edgecal.runtime.calibration.tables import MAX_KNOTS, Surface, Tables
from edgecal.sdk.methods.curves import classes_with_evidence, through_supports
from edgecal.sdk.methods.samples import Fitted, Samples


def fit_isotonic(samples: Samples) -> Fitted:
    classes = {index: _surface(samples[rows]) for index, rows in classes_with_evidence(samples)}
    return Fitted(Tables(space="probability", shared=_surface(samples), classes=classes))


def _surface(samples: Samples) -> Surface:
    scores = np.sort(samples.score)
    steps = IsotonicRegression().fit(samples.score, samples.outcome)
    x, y = steps.X_thresholds_, steps.y_thresholds_
    rank = np.searchsorted(scores, x)
    # Drop, one at a time, the knot whose loss moves the fewest detections the least.
    while len(x) > MAX_KNOTS:
        bridged = y[:-2] + (y[2:] - y[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
        least = 1 + np.argmin((y[1:-1] - bridged) ** 2 * (rank[2:] - rank[:-2]))
        x, y, rank = (np.delete(column, least) for column in (x, y, rank))
    return Surface((1.0,), (through_supports(x, y),))
