"""Judging raw scores, a calibrator or every method on labelled detections."""

from typing_extensions import Unpack

from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Report, with_progress
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.commands.fitting import labelled_run, run_notes
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.methods import METHODS, RAW, fitter
from edgecal.sdk.runs.joining import Runs, paths_among
from edgecal.sdk.scoring.binding import tables_for
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.validation import CrossValidation, calibrated_scores


def evaluate(
    runs: Runs = (),
    *,
    detections: PathLike | None = None,
    labels: PathLike | None = None,
    calibrator: PathLike | Calibrator | None = None,
    compare: bool = False,
    correct: str | float | None = None,
    html: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[LabelKeywords],
) -> Report:
    """Raw figures; before and after `calibrator`; or with `compare`, every method by cross-validation."""
    check_keywords("evaluate", options, LabelKeywords)
    if compare and calibrator is not None:
        raise EdgecalError("--compare fits every method on this run, so it takes no calibrator.")
    if html is not None:
        html = Outputs([detections, labels, calibrator, *paths_among(runs)], overwrite).claim(
            html, kinds.REPORT
        )
    loaded = calibrator if calibrator is None else load_calibrator(calibrator)
    run = labelled_run(runs, detections, labels, LabelOptions(**options))
    matcher, correctness = Matcher(run), Correctness.parse(correct or (loaded.correct if loaded else "0.5"))
    if not matcher.judged.any() or not matcher.objects.any():
        raise EdgecalError(f"{run.info.source} has no labelled objects, or no detections of their classes.")
    notes, tables, title = run_notes(run, matcher), None, run.info.source
    if compare:
        folds = CrossValidation(matcher, correctness)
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
    comparison = Comparison(matcher, correctness, scores, title)
    if html is not None:
        from edgecal.sdk.reports.html_report import write_html

        write_html(html, comparison, tables, notes)
    return comparison.report(notes)
