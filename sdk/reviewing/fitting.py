"""`fit` and `evaluate` for a run that holds answers."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edgecal.exporters.tail.context import GRAPH_FEATURES
from edgecal.runtime.calibration.calibrator import AnswersUsed, Basis, Calibrator, load_calibrator
from edgecal.runtime.calibration.promises import Thresholds
from edgecal.runtime.calibration.tables import CROSS_CLASS_FEATURES, Tables
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run
from edgecal.sdk.reports.drift import reference_for
from edgecal.sdk.reviewing.model.correction import Correction, Learner
from edgecal.sdk.reviewing.model.evidence import Answered, answer_keys, has_seen
from edgecal.sdk.reviewing.model.promise import promised_precision
from edgecal.sdk.reviewing.model.starts import Prior, Start, covers_all, general_starts, starts_for
from edgecal.sdk.reviewing.report import AnswersReport
from edgecal.sdk.runs.joining import split_answers
from edgecal.sdk.scoring.binding import fitted_on, tables_for
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.scenes import scene_index
from edgecal.sdk.scoring.validation import calibrated_scores

if TYPE_CHECKING:
    from edgecal.sdk.commands.fitting import FitOptions

METHOD = "answers"
_STARTS = {"calibrator": "the calibrator", "general": "general context terms", "raw": "the raw scores"}


def evaluate_answers(
    run: Run, calibrator: Calibrator | None, correct: str | float | None = None
) -> AnswersReport:
    _require_half_iou(correct or (calibrator.correct if calibrator else defaults.CORRECT))
    boxed, reviewed = split_answers(run)
    answered, scores = Answered.of(reviewed), None
    notes = [] if boxed is None else ["Only the answers are judged here. Evaluate the boxed run on its own."]
    if calibrator is not None:
        tables = tables_for(calibrator, reviewed, notes)
        scores = calibrated_scores(tables, reviewed.survivors, answered.rows[answered.counted])
        if has_seen(calibrator, answered.answers):
            notes.append("The calibrator was fitted on these answers, so these figures flatter it.")
    return AnswersReport.of(answered, scores, reviewed.info.source, notes)


def fit_answers(
    run: Run, options: "FitOptions", fit_boxes: Callable[[Run], Calibrator]
) -> tuple[Calibrator, AnswersReport]:
    """`fit_boxes` fits the run's images with drawn boxes, if it has any. The answers then add to that."""
    boxed, reviewed = split_answers(run)
    _refuse_options(options, has_boxes=boxed is not None)
    answered = Answered.of(reviewed)
    answers, counted = answered.answers, answered.counted
    if boxed is None:
        given = run.info.calibrator if options.prior is None else load_calibrator(options.prior)
        prior, judged = Prior.of(given, reviewed, answers), None
        starts = starts_for(reviewed, prior, answers.eligible)
    else:
        prior = Prior.of(fit_boxes(boxed), reviewed, answers)
        judged = boxed.survivors, np.flatnonzero(Matcher(boxed).judged)
        starts = starts_for(reviewed, prior, answers.eligible)[:1]

    def learner(starts: list[Start]) -> Learner:
        correct = answered.sample.correct[counted]
        return Learner(starts, reviewed.survivors, answered.rows[counted], correct, judged)

    main = learner(starts)
    correction, held_out = main.fit(), main.held_out_scores(answered.scene[counted])
    tables, notes = correction.tables(reviewed), _fit_notes(correction, prior, boxed, run)
    kept = prior if correction.start.origin == "calibrator" else None

    def without(features: Collection[str], of_prior: Tables | None) -> Tables | None:
        """The same fit on fewer context features, if the tables use any of these."""
        if tables.context.keys().isdisjoint(features):
            return None
        if kept is not None:
            return of_prior and learner([kept.start(reviewed, answers.eligible, of_prior)]).fit().tables(
                reviewed
            )
        context = {name: x for name, x in reviewed.survivors.context.items() if name not in features}
        fewer = replace(reviewed.survivors, context=context)
        return learner(general_starts(fewer, len(answers.eligible))).fit().tables(reviewed)

    thresholds: dict[str, Thresholds] = {}
    # The best F1 and its like need recall, so they last only where most scores stay as they were.
    if kept and (boxed is not None or not covers_all(answers.eligible, run.info.class_names)):
        thresholds |= kept.calibrator.without_promises("answers have changed the scores").thresholds
    if goal := options.goals.get("precision"):
        scores = calibrated_scores(tables, reviewed.survivors, answered.rows)
        scores[counted] = held_out
        thresholds["precision"] = promised_precision(answered, scores, goal, options.guarantee)
        notes.append(
            f"As the answers judge, --threshold precision promises {thresholds['precision'].description}."
        )
    report = AnswersReport.of(answered, held_out, "Held out, by cross-validation over scenes", notes)
    origin = {"source": run.info.source, "images": len(run.image_names), "answers": int(counted.sum())}
    calibrator = Calibrator(
        method=METHOD,
        class_names=run.info.class_names,
        identity=run.info.identity,
        fit=origin | {"notes": list(report.notes)},
        fitted_on=fitted_on(run),
        basis=_basis(correction, kept),
        answers=AnswersUsed(answer_keys(answers), prior.tables if prior else None),
        thresholds=thresholds,
        reference=reference_for(run, scene_index(run)),
        tables=tables,
        results_tables=without(GRAPH_FEATURES, kept.calibrator.results_tables if kept else None),
        portable_tables=without(CROSS_CLASS_FEATURES, kept.calibrator.portable_tables if kept else None),
    )
    return calibrator, replace(report, method=METHOD)


def _require_half_iou(correct: str | float) -> None:
    if Correctness.parse(correct).name != "0.5":
        raise EdgecalError(f"Answers judge boxes at IoU 0.5, so they cannot serve --correct {correct}.")


def _refuse_options(options: "FitOptions", has_boxes: bool) -> None:
    _require_half_iou(options.correct)
    if "recall" in options.goals:
        raise EdgecalError(
            "Answers do not show missed objects, so they cannot promise a recall. "
            "Draw boxes on some frames ('edgecal prelabel' helps), and fit on those alone."
        )
    if options.training_images:
        raise EdgecalError("--training-images is for boxed labels, not for answers. Leave it out.")
    if has_boxes and options.prior is not None:
        raise EdgecalError("With boxed labels in the run, the answers build on those. Leave out --prior.")
    if not has_boxes and options.method != defaults.METHOD:
        raise EdgecalError(f"Answers have a fit of their own. Leave out --method {options.method}.")


def _basis(correction: Correction, kept: Prior | None) -> tuple[Basis, ...]:
    basis: list[Basis] = list(kept.calibrator.basis) if kept else ["estimated"] * len(correction.belief.own)
    for index in correction.belief.answered:
        if basis[index] == "estimated":
            basis[index] = "answers"
    return tuple(basis)


def _fit_notes(correction: Correction, prior: Prior | None, boxed: Run | None, run: Run) -> list[str]:
    start = _STARTS[correction.start.origin]
    if boxed is not None:
        notes = [f"The fit started from the {len(boxed.image_names)} images with drawn boxes."]
    elif prior is not None and correction.start.origin != "calibrator":
        notes = [f"The calibrator explained the answers worse than {start}, so the fit started from those."]
    else:
        notes = [f"The fit started from {start}."]
    notes[0] += f" It allowed for {correction.belief.wrong_rate:.0%} of the answers being wrong."
    if not covers_all(correction.start.changeable, run.info.class_names):
        notes.append("Classes that were not reviewed keep their scores.")
    elif prior is None:
        notes.append("A class without answers is marked as estimated: its scores rest on the other classes'.")
    return notes
