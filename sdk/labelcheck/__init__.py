"""Checking labels against the detector, so that wrong ones never reach a fit."""

import csv
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs, is_stream
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import name_key
from edgecal.runtime.formats.run import Run
from edgecal.sdk.datasets.classes import with_hint
from edgecal.sdk.datasets.dataset import Dataset, first_few
from edgecal.sdk.labelcheck.agreement import copied_labels, unrelated_labels
from edgecal.sdk.labelcheck.evidence import Evidence, Problem
from edgecal.sdk.labelcheck.gaps import missing_labels
from edgecal.sdk.labelcheck.misreadings import DETECTIONS, FEW_PAIRS, LABELS, misread_boxes, mistaken_classes
from edgecal.sdk.labelcheck.options import CheckOptions
from edgecal.sdk.runs.joining import join_runs, select_images, split_answers


def check_labels(
    run: Run,
    options: CheckOptions,
    *,
    dataset: Dataset | None = None,
    outputs: Outputs | None = None,
    beside: PathLike | None = None,
) -> Run:
    """The run to fit or evaluate on, with `options` applied. Raises an EdgecalError if its labels are wrong.

    Where pictures help, they are written beside the job's main output `beside`, or else to a
    temporary file. They show the photos if `dataset` is the one that the run came from.
    """
    if run.labels is None:
        return run
    if run.answers is not None:
        boxed, reviewed = split_answers(run)
        if boxed is None:
            if options != CheckOptions():
                raise EdgecalError(
                    "--unlabelled, --absent, --empty-images and --reviewed apply to boxes, "
                    "and not to answers."
                )
            return run
        return join_runs(
            [check_labels(boxed, options, dataset=dataset, outputs=outputs, beside=beside), reviewed]
        )
    names = run.info.class_names
    unlabelled, absent = (
        _classes(options.unlabelled, "--unlabelled", names),
        _classes(options.absent, "--absent", names),
    )
    if (unlabelled & absent).any():
        raise EdgecalError(
            f"{names[np.argmax(unlabelled & absent)]!r} cannot be both --unlabelled and --absent."
        )
    run = _with_options_applied(run, unlabelled, absent, options.empty_images == "skip")
    problem = find_problem(run, options, dataset.class_names if dataset else names)
    if problem is None:
        return run
    shown = "" if problem.images is None else " " + _show(run, problem, dataset, outputs or Outputs(), beside)
    raise EdgecalError(problem.message + shown)


def find_problem(run: Run, options: CheckOptions, listed: Sequence[str]) -> Problem | None:
    """The first that shows. A misreading comes first, since it would set off the other checks too.

    `listed` is the data set's class list, in its own order.
    """
    labels, found, names = run.labels, run.survivors, run.info.class_names
    assert labels is not None
    images, counted = len(run.image_names), labels.labelled[found.class_id]
    sides = (LABELS,) if run.info.identity is not None else (LABELS, DETECTIONS)
    if problem := misread_boxes(
        Evidence.of(found, labels, images, counted, FEW_PAIRS), sides, run.image_sizes
    ):
        return problem
    evidence = Evidence.of(found, labels, images, counted)
    if problem := mistaken_classes(evidence, names, listed):
        return problem
    if labels.checked is not None or len(labels.partial):
        evidence = Evidence.of(found, labels, images, counted & _are_judged(run))
    absent = _classes(options.absent, "--absent", names)
    return (
        unrelated_labels(evidence, run.image_sizes)
        or (None if options.reviewed else copied_labels(evidence))
        or missing_labels(evidence, run, absent, options.empty_images is not None)
    )


def _are_judged(run: Run) -> np.ndarray:
    """The detections whose class was looked for in their image, and boxed wherever it was seen."""
    labels, classes = run.labels, len(run.info.class_names)
    assert labels is not None
    keys = run.survivors.image.astype(np.int64) * classes + run.survivors.class_id
    judged = ~np.isin(keys, labels.partial.astype(np.int64) @ [classes, 1])
    return (
        judged
        if labels.checked is None
        else judged & np.isin(keys, labels.checked.astype(np.int64) @ [classes, 1])
    )


def _with_options_applied(run: Run, unlabelled: np.ndarray, absent: np.ndarray, skips_empty: bool) -> Run:
    labels, notes = run.labels, []
    assert labels is not None
    if skips_empty:
        has_boxes = np.isin(np.arange(len(run.image_names)), labels.image)
        if not has_boxes.any():
            raise EdgecalError(
                "--empty-images skip leaves nothing: no image has a box of the model's classes."
            )
        if empty := run.image_names[~has_boxes].tolist():
            notes.append(f"Left out the images without a box ({len(empty)}): {first_few(empty)}.")
        run = select_images(run, has_boxes)
        labels = run.labels
        assert labels is not None
    for chosen, note in (
        (unlabelled, "Left out as unlabelled"),
        (absent, "Taken as absent wherever not boxed"),
    ):
        if chosen.any():
            notes.append(
                f"{note}: {', '.join(repr(run.info.class_names[c]) for c in np.flatnonzero(chosen))}."
            )
    # The few boxes of an unlabelled class would count as objects that were missed.
    kept = ~np.isin(labels.class_id, np.flatnonzero(unlabelled))
    boxes = {name: getattr(labels, name)[kept] for name in ("image", "class_id", "xyxy", "crowd")}
    labels = replace(labels, **boxes, labelled=(labels.labelled | absent) & ~unlabelled)
    if labels.checked is not None and absent.any():
        everywhere = np.argwhere(np.broadcast_to(absent, (len(run.image_names), len(absent))))
        labels = replace(labels, checked=np.vstack([labels.checked, everywhere]).astype(np.int32))
    info = msgspec.structs.replace(run.info, messages=(*run.info.messages, *notes))
    return replace(run, info=info, labels=labels)


def _classes(given: Sequence[str] | str, option: str, names: Sequence[str]) -> np.ndarray:
    wanted = (
        next(csv.reader([given.replace("\n", " ")], skipinitialspace=True), [])
        if isinstance(given, str)
        else given
    )
    keys, chosen = [name_key(name) for name in names], set(map(name_key, wanted))
    for name in wanted:
        if name_key(name) not in keys:
            raise EdgecalError(f"{option}: the model has no class {with_hint(name, names)}.")
    return np.array([key in chosen for key in keys], bool)


def _show(
    run: Run, problem: Problem, dataset: Dataset | None, outputs: Outputs, beside: PathLike | None
) -> str:
    """Write the pictures, and say where they are. Failing to must not hide the problem itself."""
    from edgecal.sdk.labelcheck.pictures import draw_sheet

    try:
        if beside is None or is_stream(Path(beside)):
            handle, name = tempfile.mkstemp(".jpg", "edgecal-labels-")
            os.close(handle)
            place = Path(name)
        else:
            place = Path(beside).with_suffix(".labels.jpg")
        outputs.claim(place, kinds.PICTURE).write(draw_sheet(run, problem, dataset))
    except (EdgecalError, OSError) as error:
        return f"No pictures could be written: {error}"
    photos = "" if dataset else " A run holds no photos: 'edgecal calibrate' on the data set shows them too."
    return f"{place} shows a few images' labels beside their detections.{photos}"
