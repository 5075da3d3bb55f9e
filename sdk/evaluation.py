"""Judging raw scores, a calibrator or every method on labelled detections, and rescoring results files."""

import numpy as np

from edgecal.runtime.calibrator import Calibrator, load_calibrator
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.files import PathLike, check_output
from edgecal.runtime.identity import name_key
from edgecal.runtime.reports import Report, with_progress
from edgecal.runtime.run import Run
from edgecal.runtime.tables import Tables, sigmoid
from edgecal.sdk.comparison import Comparison
from edgecal.sdk.fitting import labelled_run, run_notes
from edgecal.sdk.matching import Matcher, Target
from edgecal.sdk.methods import METHODS, RAW, fitter
from edgecal.sdk.results import read_results, write_rescored
from edgecal.sdk.runs import Runs, paths_among
from edgecal.sdk.validation import CrossValidation, calibrated_scores


def evaluate(
    runs: Runs = (),
    *,
    detections: PathLike | None = None,
    labels: PathLike | None = None,
    calibrator: PathLike | Calibrator | None = None,
    compare: bool = False,
    correct: str | float | None = None,
    html: PathLike | None = None,
) -> Report:
    """Raw figures; before and after `calibrator`; or with `compare`, every method by cross-validation."""
    if compare and calibrator is not None:
        raise EdgecalError("--compare fits every method on this run, so it takes no calibrator.")
    if html is not None:
        check_output(html, detections, labels, *paths_among(runs))
    loaded = calibrator if calibrator is None else load_calibrator(calibrator)
    run = labelled_run(runs, detections, labels)
    matcher, target = Matcher(run), Target.parse(correct or (loaded.target if loaded else "0.5"))
    if not matcher.judged.any() or not matcher.objects.any():
        raise EdgecalError(f"{run.info.source} has no labelled objects, or no detections of their classes.")
    notes, tables, title = run_notes(run, matcher), None, run.info.source
    if compare:
        folds = CrossValidation(matcher, target)
        matcher, title = folds.matcher, f"Held out, by {folds.description}"
        methods = with_progress(METHODS, "Fitting", len(METHODS))
        scores = {RAW: folds.raw} | {name: folds.scores(fitter(name)) for name in methods}
    else:
        scores = {RAW: sigmoid(run.survivors.logit.astype(float))}
    if loaded is not None:
        tables = tables_for(loaded, run, notes)
        scores["calibrated"] = calibrated_scores(tables, run.survivors)
        if loaded.fit.get("dataset") == run.info.dataset:
            notes.append("The calibrator was fitted on these very images, so these figures flatter it.")
    comparison = Comparison(matcher, target, scores, title)
    if html is not None:
        from edgecal.sdk.html_report import write_html

        write_html(html, comparison, tables, notes)
    return comparison.report(notes)


def apply(
    calibrator: PathLike | Calibrator, detections: PathLike, labels: PathLike, output: PathLike
) -> Report:
    """Rescore a COCO results file, keeping every row. Of `labels` it uses only names and image sizes."""
    check_output(output, detections, labels, None if isinstance(calibrator, Calibrator) else calibrator)
    loaded, results = load_calibrator(calibrator), read_results(detections, labels)
    notes: list[str] = []
    scores = np.empty(len(results.rows))
    scores[results.rows] = calibrated_scores(tables_for(loaded, results.run, notes), results.run.survivors)
    write_rescored(detections, scores.round(9), output)
    data = {"output": str(output), "detections": len(scores), "notes": notes}
    return Report(data, [f"Wrote {len(scores)} detections to {output}.", *notes])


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
