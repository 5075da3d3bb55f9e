"""How a calibrator relates to a run: which of its tables fit, and which of the images it has seen."""

import hashlib
from pathlib import PurePosixPath

import numpy as np
from msgspec.structs import replace

from edgecal.runtime.calibration.calibrator import UNVERIFIED, Calibrator, FittedOn
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import name_key
from edgecal.runtime.formats.run import Run


def tables_for(calibrator: Calibrator, run: Run, notes: list[str]) -> Tables:
    """The calibrator's tables in the run's class order. What is worth knowing is added to `notes`."""
    return bound_to_run(calibrator, run, notes).tables


def bound_to_run(calibrator: Calibrator, run: Run, notes: list[str]) -> Calibrator:
    """The calibrator in the run's class order, with the tables that the run's features allow."""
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
                f"{len(strangers)} classes, such as {strangers[0]!r}, are new to the calibrator. "
                "Their scores are estimated from the curve that all classes share."
            )
        calibrator = calibrator.relisted(run.info.class_names)
    if calibrator.identity is None:
        notes.append(UNVERIFIED)
    elif run.info.identity is None:
        notes.append(
            "These detections are unverified: a results file does not say what detector made it, "
            "so only its class names were checked against the calibrator."
        )
    for tables in (calibrator.tables, calibrator.results_tables):
        if tables is not None and tables.context.keys() <= run.survivors.context.keys():
            return replace(calibrator, tables=tables)
    raise EdgecalError("The calibrator uses context features that these detections lack. Collect them again.")


def fitted_on(run: Run) -> FittedOn:
    return FittedOn(run.info.dataset, np.unique(_image_keys(run)).tobytes())


def images_seen(calibrator: Calibrator, run: Run) -> int | None:
    """How many of the run's images the fit saw. None if it saw this data set, but did not record them."""
    record = calibrator.fitted_on
    if not record.image_keys:
        return None if record.dataset and record.dataset == run.info.dataset else 0
    return int(np.isin(_image_keys(run), np.frombuffer(record.image_keys, "<u8")).any(axis=0).sum())


def _image_keys(run: Run) -> np.ndarray:
    """Hashes as (kinds, images), of which one is enough to know an image again.

    Names change between exports of a data set, and recur in unrelated ones. So one hash is of the
    pixels, where the run has seen them, and one is of the labelled boxes.
    """
    assert run.labels is not None
    order = np.argsort(run.labels.image, kind="stable")
    starts = np.searchsorted(run.labels.image[order], np.arange(len(run.image_names) + 1))
    # The odd offset keeps a half pixel from rounding both ways in two label formats.
    boxes = np.floor(run.labels.xyxy[order] + 0.437).astype(int).tolist()
    best = np.searchsorted(run.survivors.image, np.arange(len(run.image_names) + 1))
    by_boxes = []
    for image, (name, size) in enumerate(
        zip(run.image_names.tolist(), run.image_sizes.tolist(), strict=True)
    ):
        own = sorted(boxes[starts[image] : starts[image + 1]])
        traits = [size, own]
        if len(own) < 2:
            traits.append(PurePosixPath(str(name).replace("\\", "/")).stem)
        if not own:
            traits.append(run.survivors.xyxy[best[image] : best[image + 1]][:1].round().tolist())
        by_boxes.append(ascii(traits).encode())
    by_pixels = [] if run.thumbnails is None else [row.tobytes() for row in run.thumbnails]
    digests = b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in by_boxes + by_pixels)
    return np.frombuffer(digests, "<u8").reshape(-1, len(run.image_names))
