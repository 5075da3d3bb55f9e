"""From a user's threshold and class filter to one threshold per class, with what must be said about them."""

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.table_inputs import Threshold, class_thresholds, split_threshold
from edgecal.runtime.errors import EdgecalError


def select(
    threshold: Threshold,
    classes: Sequence[str] | None,
    vocabulary: Sequence[str],
    calibrator: Calibrator | None,
    built_in: Threshold = None,
) -> np.ndarray:
    """`built_in` is a frozen model's threshold: its default, and the lowest that it can give."""
    thresholds = class_thresholds(threshold, vocabulary, calibrator, classes, default=built_in)
    if built_in is not None and (thresholds < class_thresholds(built_in, vocabulary, calibrator)).any():
        raise EdgecalError(
            f"This model was frozen at threshold {built_in} and cannot go down to {threshold}. "
            "Export it again with that threshold."
        )
    if calibrator is not None:
        _warn_of_pooled_promise(calibrator, built_in if threshold is None else threshold, classes)
    return thresholds


def _warn_of_pooled_promise(
    calibrator: Calibrator, threshold: Threshold, classes: Sequence[str] | None
) -> None:
    """A promise for all classes together says nothing of some of them."""
    parts = split_threshold(threshold)
    if isinstance(parts, Mapping):
        # Whichever classes take a stored threshold here, they are not taken to be its whole pool.
        messages = [calibrator.filter_warning(str(name), ()) for name in parts.values()]
    else:
        messages = [] if classes is None else [calibrator.filter_warning(str(parts), classes)]
    for message in filter(None, messages):
        _warn_once(message)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logging.getLogger("edgecal").warning("%s", message)
