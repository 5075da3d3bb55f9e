"""Choosing the tables of a calibrator that fit a run's classes and features."""

import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import name_key
from edgecal.runtime.formats.run import Run


def tables_for(calibrator: Calibrator, run: Run, notes: list[str]) -> Tables:
    """The calibrator's tables in the run's class order. What is worth knowing is added to `notes`."""
    if run.info.identity is not None:
        calibrator = calibrator.bound_to(run.info.identity)
    else:
        known = set(map(name_key, calibrator.class_names))
        used = [run.info.class_names[index] for index in np.unique(run.survivors.class_id)]
        strangers = [name for name in used if name_key(name) not in known]
        if len(strangers) > len(used) / 2:
            raise EdgecalError(
                f"The calibrator was fitted for another vocabulary: it lacks {len(strangers)} of the "
                f"{len(used)} classes detected, such as {strangers[0]!r}."
            )
        if strangers:
            notes.append(
                f"{len(strangers)} classes, such as {strangers[0]!r}, are new to it and get the shared curve."
            )
        calibrator = calibrator.for_classes(run.info.class_names)
    if run.info.identity is None or calibrator.identity is None:
        notes.append(
            "Unverified: a results file does not say which detector made it, "
            "so only class names were checked."
        )
    for tables in (calibrator.tables, calibrator.results_tables):
        if tables is not None and tables.context.keys() <= run.survivors.context.keys():
            return tables
    raise EdgecalError("The calibrator uses context features that these detections lack. Collect them again.")
