"""From a labelled run, or a results file, to a calibrator that held-out images have checked."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from typing_extensions import Unpack

from edgecal.runtime.adaptation.drift import drift_reference
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.calibration.calibrator import Calibrator, Thresholds
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Report
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.methods import DEFAULT_METHOD, METHODS, RAW, fitter
from edgecal.sdk.methods.samples import Fitted, image_folds
from edgecal.sdk.runs.joining import Runs, load_runs, merge_runs, paths_among, select_images
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.thresholds import Sweep, best_thresholds, guaranteed_threshold
from edgecal.sdk.scoring.validation import CrossValidation, calibrated_scores

TRAINING_NOTE = (
    "Fitted on the detector's own training images: this improves the ranking, but overstates probabilities. "
    "The figures above come from such images too, and are just as optimistic."
)


class FitKeywords(TypedDict, total=False):
    """The fields of `FitOptions`, as the keywords of a public call."""

    method: str
    correct: str | float
    criterion: str | None
    floor_after_scaling: bool
    training_images: bool
    want_precision: float | None
    want_recall: float | None
    guarantee: float


class FitCallKeywords(FitKeywords, LabelKeywords):
    pass


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    method: str = DEFAULT_METHOD
    correct: str | float = "0.5"
    """An IoU threshold, "0.5:0.95" or "iou"."""
    criterion: str | None = None
    """How `box-size` picks its bins."""
    floor_after_scaling: bool = False
    training_images: bool = False
    want_precision: float | None = None
    want_recall: float | None = None
    guarantee: float = 0.9
    """The confidence with which a wanted precision or recall must hold."""

    def __post_init__(self) -> None:
        Correctness.parse(self.correct)
        fitter(self.method, criterion=self.criterion, floor_after_scaling=self.floor_after_scaling)
        if not all(0 < share < 1 for share in (*self.goals.values(), self.guarantee)):
            raise EdgecalError("A wanted precision or recall, and its guarantee, must lie between 0 and 1.")
        if self.goals and self.training_images:
            raise EdgecalError("The detector's own training images cannot guarantee a precision or recall.")

    @property
    def goals(self) -> dict[str, float]:
        wanted = {"precision": self.want_precision, "recall": self.want_recall}
        return {figure: goal for figure, goal in wanted.items() if goal is not None}


@dataclass(frozen=True)
class Fit:
    calibrator: Calibrator
    held_out: Comparison
    report: Report


def labelled_run(
    runs: Runs, detections: PathLike | None, labels: PathLike | None, options: LabelOptions
) -> Run:
    if detections is None and labels is None:
        return merge_runs(load_runs(runs))
    if detections is None or labels is None or runs:
        raise EdgecalError("Give either runs, or --detections together with --labels.")
    return read_results(detections, labels, options).run


def fit(
    runs: Runs = (),
    output: PathLike | None = None,
    *,
    detections: PathLike | None = None,
    labels: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[FitCallKeywords],
) -> Fit:
    """Fit on runs, or on a COCO results file with its labels. `options` are `FitOptions`."""
    check_keywords("fit", options, FitCallKeywords)
    chosen = pick_options(FitOptions, options)
    if output is not None:
        output = Outputs([detections, labels, *paths_among(runs)], overwrite).claim(output, kinds.CALIBRATOR)
    fitted = fit_run(labelled_run(runs, detections, labels, pick_options(LabelOptions, options)), chosen)
    if output is not None:
        fitted.calibrator.save(output)
    return fitted


def fit_run(run: Run, options: FitOptions) -> Fit:
    correctness = Correctness.parse(options.correct)
    # A guarantee holds only on images that had no part in the tables.
    aside = image_folds(np.arange(len(run.image_names)), 2, seed=2) == 0
    matcher = Matcher(select_images(run, ~aside) if options.goals else run)
    folds, notes = CrossValidation(matcher, correctness), run_notes(run, matcher)
    method = options.method
    fit_tables = fitter(method, criterion=options.criterion, floor_after_scaling=options.floor_after_scaling)
    scores = folds.scores(fit_tables)
    # The paper's protocol is judged on other detections than these, so it is reproduced as it is.
    for simpler in () if options.floor_after_scaling else METHODS[method].simpler:
        fit_simpler = (lambda _: Fitted(Tables())) if simpler == RAW else fitter(simpler)
        if folds.is_worse(scores, theirs := folds.scores(fit_simpler)):
            notes.append(f"On held-out images '{method}' was worse than '{simpler}', so it gave way to that.")
            method, fit_tables, scores = simpler, fit_simpler, theirs
    fitted = fit_tables(folds.samples)

    thresholds = best_thresholds(folds.matcher, scores, correctness.iou)
    if options.goals:
        thresholds |= _guaranteed(select_images(run, aside), fitted.tables, correctness, options)
        notes.append(
            "Half of the images were set aside for the guarantee, and the tables fitted on the rest."
        )
        notes += [f"Threshold '{figure}' is {thresholds[figure].description}." for figure in options.goals]
    notes += [TRAINING_NOTE] * options.training_images
    calibrator = Calibrator(
        method=method,
        class_names=run.info.class_names,
        identity=run.info.identity,
        correct=correctness.name,
        fit={"source": run.info.source, "dataset": run.info.dataset, "images": matcher.images, "notes": notes}
        | fitted.details,
        thresholds=thresholds,
        reference=None if run.logits is None else drift_reference(*run_statistics(run)),
        tables=fitted.tables,
        results_tables=fitted.results_tables,
    )
    held_out = Comparison(
        folds.matcher,
        correctness,
        {RAW: folds.raw, "calibrated": scores},
        f"Held out, by {folds.description}",
    )
    summary = f"Method: {method}, temperature {fitted.tables.temperature:g}"
    summary += f", with {', '.join(fitted.tables.context)}." if fitted.tables.context else "."
    return Fit(
        calibrator,
        held_out,
        held_out.report([summary, *notes], method=method, temperature=fitted.tables.temperature),
    )


def run_notes(run: Run, matcher: Matcher) -> list[str]:
    notes = list(run.info.notes.get("messages", []))
    if run.info.shard[1] > 1:
        notes.append(f"This is only shard {run.info.shard[0]} of {run.info.shard[1]}.")
    return notes


def _guaranteed(
    run: Run, tables: Tables, correctness: Correctness, options: FitOptions
) -> dict[str, Thresholds]:
    sweep = Sweep.of(Matcher(run), calibrated_scores(tables, run.survivors), correctness.iou)
    return {
        figure: guaranteed_threshold(sweep, figure, goal, options.guarantee, len(run.info.class_names))
        for figure, goal in options.goals.items()
    }
