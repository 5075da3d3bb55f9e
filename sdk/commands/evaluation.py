"""Judging raw scores, a calibrator or every method: on labels, on answers, or by drift alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from zipfile import is_zipfile

import numpy as np
from typing_extensions import Unpack

from edgecal.exporters.options import GraphOptions
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.calibration.table_inputs import Threshold, class_thresholds
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.common import defaults, kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run, RunInfo
from edgecal.sdk.commands.collection import collect, opened_model
from edgecal.sdk.commands.fitting import checked_run, run_notes
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.labelcheck import check_labels
from edgecal.sdk.labelcheck.options import CheckKeywords, CheckOptions
from edgecal.sdk.methods import METHODS, RAW, fitter
from edgecal.sdk.reports.drift import DriftCheck, check_drift
from edgecal.sdk.reports.evaluation import Evaluation, stored_thresholds
from edgecal.sdk.reports.rendering import Findings, write_report
from edgecal.sdk.runs.collecting import observe_in_parts
from edgecal.sdk.runs.joining import Runs, join_runs, paths_among
from edgecal.sdk.scoring.binding import bound_to_run, images_seen
from edgecal.sdk.scoring.comparison import CALIBRATED, Comparison
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.validation import CrossValidation, calibrated_scores

_MODEL_SUFFIXES = (".onnx", ".engine")
# As many frames as a Detector's own drift window holds.
_DRIFT_FRAMES = 200


class EvaluateKeywords(LabelKeywords, CheckKeywords):
    pass


def evaluate(
    runs: Runs = (),
    *,
    detections: PathLike | None = None,
    labels: PathLike | None = None,
    model: PathLike | None = None,
    calibrator: PathLike | Calibrator | None = None,
    threshold: Threshold = None,
    compare: bool = False,
    correct: str | float | None = None,
    html: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[EvaluateKeywords],
) -> Findings:
    """Measure how true the scores are or, without labels, whether the frames have drifted.

    Args:
        runs: One or more runs from `collect`. With `model`, one data set, folder, video or stream.
        detections: A COCO results file, in place of runs.
        labels: The labels of `detections`.
        model: A model to run. An .onnx or .engine file may also come first in `runs`.
        calibrator: The one to judge against the raw scores. With `model`, by default the model's own.
        threshold: Where to measure precision and recall: a number, a stored name or a mapping of classes.
        compare: Cross-validate every method, in place of judging a calibrator.
        correct: An IoU threshold, "0.5:0.95" or "iou". By default the calibrator's, or 0.5.
        html: Where to write the report with its plots, if anywhere.
        overwrite: Whether `html` may replace a file that is not an earlier report.
        **options: The fields of `LabelOptions` and `CheckOptions`.

    Returns:
        An `Evaluation` from boxed labels, an `AnswersReport` from answers, or else a `DriftCheck`.

    Raises:
        EdgecalError: The calibrator is for another detector, the labels do not match the detections,
            an option needs labels that are not there, or a file cannot be read or written.
    """
    check_keywords("evaluate", options, EvaluateKeywords)
    if compare and calibrator is not None:
        raise EdgecalError("--compare fits every method on this run, so it takes no calibrator.")
    paths = paths_among(runs)
    outputs = Outputs([detections, labels, model, calibrator, *paths], overwrite)
    page = None if html is None else outputs.claim(html, kinds.REPORT)
    loaded = None if calibrator is None else load_calibrator(calibrator)
    if model is None and paths and Path(paths[0]).suffix in _MODEL_SUFFIXES:
        model, *paths = paths
    if model is None:
        _refuse_footage(paths)
        run = checked_run(runs, detections, labels, options, outputs, html)
    elif len(paths) != 1 or detections is not None or labels is not None:
        raise EdgecalError("With a model, name one data set, folder, video or stream to run it on.")
    else:
        run, own = _run_model(model, paths[0], options, outputs, html)
        loaded = None if compare else loaded or own

    result: Findings
    if run.labels is not None and run.answers is None:
        result = _evaluate_boxes(run, loaded, threshold, compare, correct)
    elif compare or threshold is not None:
        option = "--compare" if compare else "--threshold"
        raise EdgecalError(f"{option} needs labelled boxes on every image, which {run.info.source} lacks.")
    elif run.answers is not None:
        from edgecal.sdk.reviewing.fitting import evaluate_answers

        result = evaluate_answers(run, loaded, correct=correct)
    else:
        result = _evaluate_drift(run, loaded)
    if page is not None:
        write_report(page, result)
    return result


def _refuse_footage(paths: Sequence[PathLike]) -> None:
    for path in map(Path, paths):
        if path.suffix != ".npz" and (path.is_dir() or (path.is_file() and not is_zipfile(path))):
            raise EdgecalError(
                f"{path} is not a run. For a data set or footage, name the model first: "
                "'edgecal evaluate MODEL FOOTAGE'. For a results file, use --detections and --labels."
            )


def _run_model(
    model: PathLike,
    dataset: PathLike,
    options: Mapping[str, object],
    outputs: Outputs,
    beside: PathLike | None,
) -> tuple[Run, Calibrator | None]:
    """A run on all of a data set, or on frames spread over unlabelled footage; and the model's calibrator."""
    label_options = pick_options(LabelOptions, options)
    source, data = open_frames(dataset, label_options)
    outputs.protect([label_options.class_map, *source.files, *(data.files if data else ())])
    with opened_model(model, (), None, None, GraphOptions(), outputs) as detector:
        if data is not None:
            run, checks = collect(detector, data, **vars(label_options)), pick_options(CheckOptions, options)
            return check_labels(
                run, checks, dataset=data, outputs=outputs, beside=beside
            ), detector.calibrator
        from edgecal.sdk.reviewing.footage import spread_frames

        info = RunInfo(class_names=detector.class_names, identity=detector.spec.identity, source=source.name)
        frames = islice(spread_frames(source), _DRIFT_FRAMES)
        total = min(source.count or _DRIFT_FRAMES, _DRIFT_FRAMES)
        return join_runs(list(observe_in_parts(detector, frames, info, total))), detector.calibrator


def _evaluate_drift(run: Run, calibrator: Calibrator | None) -> DriftCheck:
    if calibrator is None or run.logits is None:
        raise EdgecalError(
            f"{run.info.source} has no labels, so only its drift from a calibrator's data can be checked. "
            "Name one with --calibrator, or get labels with 'edgecal review MODEL FOOTAGE -o answers.json'."
        )
    notes = run_notes(run)
    return check_drift(run, bound_to_run(calibrator, run, notes), tuple(notes))


def _evaluate_boxes(
    run: Run, calibrator: Calibrator | None, threshold: Threshold, compare: bool, correct: str | float | None
) -> Evaluation:
    matcher, notes = Matcher(run), run_notes(run)
    if correct is None:
        correct = calibrator.correct if calibrator else defaults.CORRECT
    correctness = Correctness.parse(correct)
    if not matcher.judged.any() or not matcher.objects.any():
        raise EdgecalError(f"{run.info.source} has no labelled objects, or no detections of their classes.")
    bound = None if calibrator is None else bound_to_run(calibrator, run, notes)
    points = _operating_points(threshold, run, bound)
    seen = 0 if bound is None else images_seen(bound, run)
    cautions = _cautions(seen, matcher.images)
    if compare:
        folds, methods = (
            CrossValidation(matcher, correctness),
            with_progress(METHODS, "Fitting", len(METHODS)),
        )
        comparison = folds.comparison({name: folds.scores(fitter(name)) for name in methods})
        cautions = folds.cautions
    else:
        scores = {RAW: sigmoid(run.survivors.logit.astype(float))}
        if bound is not None:
            scores[CALIBRATED] = calibrated_scores(bound.tables, run.survivors)
        comparison = Comparison(matcher, correctness, scores, run.info.source)
    return replace(
        Evaluation.of(comparison, bound, points),
        threshold_given=threshold is not None,
        cross_validated=compare,
        fitted_images=seen,
        cautions=cautions,
        notes=tuple(notes),
    )


def _operating_points(
    threshold: Threshold, run: Run, calibrator: Calibrator | None
) -> dict[str, tuple[str, np.ndarray]]:
    if threshold is None and calibrator is not None and (stored := stored_thresholds(calibrator)):
        return stored
    values = class_thresholds(threshold, run.info.class_names, calibrator)
    if isinstance(threshold, Mapping):
        name = ",".join(f"{class_name}={value}" for class_name, value in threshold.items())
    else:
        name = str(defaults.THRESHOLD if threshold is None else threshold)
    named = calibrator.thresholds.get(name) if calibrator else None
    return {name: (named.description if named else "", values)}


def _cautions(seen: int | None, images: int) -> tuple[str, ...]:
    if seen is None:
        return (
            "The calibrator was fitted on this data set, by a release that did not record which images. "
            "If they include these, the figures flatter it.",
        )
    if not seen:
        return ()
    which = "these very images" if seen == images else f"{seen} of these {images} images"
    return (f"The calibrator was fitted on {which}, so these figures flatter it.",)
