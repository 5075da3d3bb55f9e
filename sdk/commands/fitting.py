"""From a labelled run, or a results file, to a calibrator that held-out images have checked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from typing_extensions import Unpack

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.promises import Figure
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common import defaults, kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.labelcheck import check_labels
from edgecal.sdk.labelcheck.options import CheckKeywords, CheckOptions
from edgecal.sdk.methods import METHODS, RAW, fitter
from edgecal.sdk.methods.samples import Fitted, Samples
from edgecal.sdk.reports.drift import reference_for
from edgecal.sdk.reports.evaluation import Evaluation, stored_thresholds
from edgecal.sdk.reports.rendering import render_findings
from edgecal.sdk.runs.joining import Runs, load_runs, merge_runs, paths_among
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.scoring.binding import fitted_on
from edgecal.sdk.scoring.comparison import CALIBRATED
from edgecal.sdk.scoring.guarantees import Goal, goals_by_class, parse_goal, promised_thresholds
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.thresholds import best_thresholds
from edgecal.sdk.scoring.validation import CrossValidation

if TYPE_CHECKING:
    from edgecal.sdk.reviewing.report import AnswersReport

TRAINING_NOTE = (
    "Fitted on the detector's own training images: this improves the ranking, but overstates probabilities. "
    "The figures here come from such images too, and are just as optimistic."
)


class FitKeywords(TypedDict, total=False):
    """The fields of `FitOptions`, as the keywords of a public call."""

    method: str
    correct: str | float
    want_precision: Goal | str | None
    want_recall: Goal | str | None
    guarantee: float
    prior: PathLike | Calibrator | None
    training_images: bool
    criterion: str | None
    floor_after_scaling: bool


class FitCallKeywords(FitKeywords, LabelKeywords, CheckKeywords):
    pass


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    method: str = defaults.METHOD
    correct: str | float = defaults.CORRECT
    """An IoU threshold, "0.5:0.95" or "iou"."""
    want_precision: Goal | str | None = None
    """For all classes pooled, or by class: as a mapping, or as text such as "person=0.8,car=0.6"."""
    want_recall: Goal | str | None = None
    guarantee: float = defaults.GUARANTEE
    """The confidence with which each wanted precision or recall must hold."""
    prior: PathLike | Calibrator | None = None
    """For a fit to answers, the calibrator to start from."""
    training_images: bool = False
    criterion: str | None = None
    """How `box-size` picks its bins."""
    floor_after_scaling: bool = False

    def __post_init__(self) -> None:
        Correctness.parse(self.correct)
        self.fitter()
        if not 0.5 <= self.guarantee < 1:
            raise EdgecalError(f"--guarantee is a confidence from 0.5 to under 1; got {self.guarantee}.")
        if self.goals and self.training_images:
            raise EdgecalError("The detector's own training images cannot guarantee a precision or recall.")

    @property
    def goals(self) -> dict[Figure, Goal]:
        wanted: dict[Figure, Goal | str | None] = {
            "precision": self.want_precision,
            "recall": self.want_recall,
        }
        return {figure: parse_goal(figure, goal) for figure, goal in wanted.items() if goal is not None}

    def fitter(self) -> Callable[[Samples], Fitted]:
        return fitter(self.method, criterion=self.criterion, floor_after_scaling=self.floor_after_scaling)


@dataclass(frozen=True)
class Fit:
    """A calibrator, and how it did on images or answers that it had not seen."""

    calibrator: Calibrator
    report: "Evaluation | AnswersReport"
    output: str | None = None
    """Where the calibrator was saved, if it was."""

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self.report.data


def fit(
    runs: Runs = (),
    output: PathLike | None = None,
    *,
    detections: PathLike | None = None,
    labels: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[FitCallKeywords],
) -> Fit:
    """Fit a calibrator, and check it by cross-validation over scenes.

    Args:
        runs: One or more runs from `collect`, with boxed labels, answers or both.
        output: Where to save the calibrator, if anywhere.
        detections: A COCO results file, in place of runs.
        labels: The labels of `detections`.
        overwrite: Whether `output` may replace a file that is not an earlier calibrator.
        **options: The fields of `FitOptions`, `LabelOptions` and `CheckOptions`.

    Returns:
        The calibrator, and a report of its figures on held-out images.

    Raises:
        EdgecalError: The labels are too few or do not match the detections, they cannot support a
            wanted precision or recall, or a file cannot be read or written.
    """
    check_keywords("fit", options, FitCallKeywords)
    chosen = pick_options(FitOptions, options)
    outputs = Outputs([detections, labels, chosen.prior, *paths_among(runs)], overwrite)
    file = None if output is None else outputs.claim(output, kinds.CALIBRATOR)
    fitted = fit_run(checked_run(runs, detections, labels, options, outputs, output), chosen)
    if file is None:
        return fitted
    fitted.calibrator.save(file)
    return replace(fitted, output=str(file))


def render_fit(result: Fit, details: bool = False) -> list[Block]:
    blocks = render_findings(result.report, details)
    return [*blocks, f"Wrote {result.output}."] if result.output else blocks


def checked_run(
    runs: Runs,
    detections: PathLike | None,
    labels: PathLike | None,
    options: Mapping[str, object],
    outputs: Outputs,
    beside: PathLike | None,
) -> Run:
    """The runs as one, or the results file as a run, once any labels have passed their check."""
    label_options, dataset = pick_options(LabelOptions, options), None
    if detections is None and labels is None:
        label_options.refuse("a run")
        run = merge_runs(load_runs(runs))
    elif detections is None or labels is None or runs:
        raise EdgecalError("Give either runs, or --detections together with --labels.")
    else:
        outputs.protect([label_options.class_map])
        results = read_results(detections, labels, label_options)
        run, dataset = results.run, results.dataset
        outputs.protect(dataset.files)
    return check_labels(
        run, pick_options(CheckOptions, options), dataset=dataset, outputs=outputs, beside=beside
    )


def fit_run(run: Run, options: FitOptions) -> Fit:
    if run.answers is not None:
        from edgecal.sdk.reviewing.fitting import fit_answers

        plain = replace(options, prior=None, want_precision=None, want_recall=None)
        return Fit(*fit_answers(run, options, fit_boxes=lambda boxed: fit_boxes(boxed, plain)[0]))
    if options.prior is not None:
        raise EdgecalError(f"--prior is where a fit to answers starts, but {run.info.source} has no answers.")
    return Fit(*fit_boxes(run, options))


def fit_boxes(run: Run, options: FitOptions) -> tuple[Calibrator, Evaluation]:
    """The tables come from all of the images; the thresholds and the figures from held-out scores."""
    correctness, matcher = Correctness.parse(options.correct), Matcher(run)
    for goal in options.goals.values():
        goals_by_class(goal, matcher)  # A misspelt class is refused before the work, not after it.
    folds, notes = CrossValidation(matcher, correctness), run_notes(run)
    method, fit_tables, scores = _chosen_method(folds, options, notes)
    thresholds = best_thresholds(folds.matcher, scores, correctness.iou)
    for figure, goal in options.goals.items():
        thresholds[figure] = promised_thresholds(
            folds.matcher, scores, correctness.iou, figure, goal, options.guarantee, thresholds["f1"]
        )
    fitted = fit_tables(folds.samples)
    cautions = (TRAINING_NOTE, *folds.cautions) if options.training_images else folds.cautions
    notes += fitted.notes
    origin = {"source": run.info.source, "images": matcher.images, "scenes": matcher.scene_count}
    calibrator = Calibrator(
        method=method,
        class_names=run.info.class_names,
        identity=run.info.identity,
        correct=correctness.name,
        fit=origin | {"notes": [*cautions, *notes]} | fitted.details,
        fitted_on=fitted_on(run),
        basis=tuple("labels" if objects else "estimated" for objects in matcher.objects),
        thresholds=thresholds,
        reference=reference_for(run, matcher.scenes),
        tables=fitted.tables,
        results_tables=fitted.results_tables,
        portable_tables=fitted.portable_tables,
    )
    held_out = folds.comparison({CALIBRATED: scores})
    report = Evaluation.of(held_out, calibrator, stored_thresholds(calibrator))
    notes += _promise_notes(report, options.goals)
    return calibrator, replace(report, cross_validated=True, cautions=cautions, notes=tuple(notes))


def run_notes(run: Run) -> list[str]:
    notes = list(run.info.messages)
    if run.info.shard[1] > 1:
        notes.append(f"This is only shard {run.info.shard[0]} of {run.info.shard[1]}.")
    return notes


def _chosen_method(
    folds: CrossValidation, options: FitOptions, notes: list[str]
) -> tuple[str, Callable[[Samples], Fitted], np.ndarray]:
    """The method asked for or a simpler one that beats it, with its held-out scores."""
    method, fit_tables = options.method, options.fitter()
    scores = folds.scores(fit_tables)
    # The paper's protocol is judged on other detections than these, so it is reproduced as it is.
    for simpler in () if options.floor_after_scaling else METHODS[method].simpler:
        fit_simpler = (lambda _: Fitted(Tables())) if simpler == RAW else fitter(simpler)
        if folds.is_worse(scores, theirs := folds.scores(fit_simpler)):
            notes.append(f"On held-out images '{method}' was worse than '{simpler}', so it gave way to that.")
            method, fit_tables, scores = simpler, fit_simpler, theirs
    return method, fit_tables, scores


def _promise_notes(report: Evaluation, goals: Mapping[Figure, Goal]) -> Iterator[str]:
    points = {point.name: point for point in report.operating_points}
    for figure, goal in goals.items():
        point = points[figure]
        yield f"--threshold {figure} promises {point.description}."
        if isinstance(goal, Mapping):
            continue
        shares = [share for own in point.classes.values() if (share := getattr(own, figure)) is not None]
        if short := sum(share < goal for share in shares):
            yield (
                f"Taken alone, {short} of {len(shares)} classes were under {goal:g} here, so that promise "
                f"does not hold under a class filter. For one that does, use --want-{figure} CLASS={goal:g}."
            )
