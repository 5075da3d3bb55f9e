"""Saying so when a stored threshold is used where its promise does not hold."""

import logging
from collections.abc import Mapping
from functools import lru_cache

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.table_inputs import Threshold, split_threshold


def warn_of_pooled_promise(
    calibrator: Calibrator | None, threshold: Threshold, classes: tuple[str, ...] | None
) -> None:
    """A promise for all classes together says nothing of some of them."""
    if calibrator is None:
        return
    parts = split_threshold(threshold)
    if isinstance(parts, Mapping):
        # Whichever classes take a stored threshold here, they are not its whole pool.
        uses = [(value, ()) for value in parts.values()]
    else:
        uses = [] if parts is None or classes is None else [(parts, classes)]
    for name, kept in uses:
        if message := calibrator.filter_warning(str(name), kept):
            _warn_once(message)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logging.getLogger("edgecal").warning("%s", message)
