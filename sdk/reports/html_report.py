"""The HTML report of `calibrate` and `evaluate`: the verdict first, the specialist's parts folded."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common.files import PathLike
from edgecal.sdk.methods import RAW
from edgecal.sdk.reports import plots, text
from edgecal.sdk.reports.evaluation import Evaluation
from edgecal.sdk.reports.page import Block, Callout, Glossary, Plots, Section, write_page
from edgecal.sdk.reports.verdict import verdict
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.metrics import WORKING_SCORE
from edgecal.sdk.scoring.thresholds import LEAST_OBJECTS

_MAIN_TERMS = {
    "Right, or correct": (
        "A box is right if it matches a labelled object of its class that no higher-scored box has taken. "
        "IoU measures the match: the area that two boxes share, over the area that they cover together."
    ),
    "Working ECE": (
        f"The mean gap between confidence and share right, among the boxes above {WORKING_SCORE}: "
        "those that you would act on. Lower is better. Chance alone keeps it above zero."
    ),
    "Brier score": (
        "The mean squared gap between each box's confidence and its outcome. Lower is better. "
        "Compare it only between scorings of the same boxes."
    ),
    "AP50 and mAP": (
        "How well right boxes are ranked above wrong ones: at IoU 0.5, and averaged over IoU 0.5 to 0.95. "
        "Higher is better."
    ),
    "± and scenes": (
        "The true figure lies within this range with 95% confidence. "
        "Near-duplicate frames form one scene, and the range comes from resampling whole scenes."
    ),
}
_CLASS_TERMS = {
    "Threshold, precision and recall": (
        "Boxes scored under the threshold are dropped. Precision is the share of the rest that are right. "
        "Recall is the share of the labelled objects that they find. F1 weighs the two equally."
    ),
    "thin": f"Under {LEAST_OBJECTS} objects, so the class's figures are mostly chance.",
    "estimated": "The calibrator had no labels for the class, and gives it the curve that all classes share.",
    "from answers": "The class's scores rest on yes-or-no answers, not on labelled boxes.",
    "worse": "The class's Brier score is worse than with the raw scores, by more than chance explains.",
}
_SPECIALIST_TERMS = {
    "Size ECE": "Working ECE with small (under 32 pixels), medium and large (over 96) boxes kept apart.",
    "Noise floor": "What perfect scores would show on this many boxes, by chance.",
    "ECE, cross-entropy": "Of all detections, where the many scores near zero swamp the rest.",
    "D-ECE": "Working ECE, always at IoU 0.5.",
    "LaECE0, LaACE0": (
        "The gap between confidence and IoU, in bins and box by box, averaged over the classes. "
        "Each class is cut at its best LRP threshold. Only a fit with --correct iou aims at these."
    ),
    "Optimal LRP": "Loose, false and missed boxes in one error, at each class's best threshold.",
}


def write_evaluation(path: PathLike, result: Evaluation, notes: Sequence[str] = ()) -> None:
    comparison = result.comparison
    reliability = Plots(
        "Do the confidences come true?",
        "Each point is a group of boxes with about the same confidence (across), and the share of them that "
        "was right (up). True confidences lie on the dotted line: points above it are too modest, and points "
        "below it too sure. The bars show what chance allows.",
        plots.reliability(comparison),
    )
    blocks: list[Block] = [
        Callout(verdict(result)),
        Section("Main figures", [text.main_table(result), Glossary(_MAIN_TERMS), *result.notes, *notes]),
        reliability,
        Section("Choosing a threshold", list(_thresholds(result))),
        Section(
            "Confidence by kind of box, and by class",
            [text.kinds_table(result), text.class_table(result)],
            folded=True,
        ),
        Section("For specialists", [text.specialist_table(result), Glossary(_SPECIALIST_TERMS)], folded=True),
        Section("Inside the calibration", list(_inside(result)), folded=True),
    ]
    write_page(path, f"Calibration on {comparison.matcher.run.info.source}", blocks)


def _thresholds(result: Evaluation) -> Iterator[Block]:
    yield Plots(
        "All classes pooled",
        "A higher threshold (across) keeps fewer wrong boxes, and finds fewer objects.",
        plots.precision_and_recall(result.comparison),
    )
    yield Glossary(_CLASS_TERMS)
    if result.cross_validated and result.calibrator:
        yield "The thresholds below were chosen on these images, so new images may do a little worse."
    first, *others = (text.threshold_table(result, point) for point in result.operating_points)
    yield first
    if others:
        yield Section("The other stored thresholds", others, folded=True)


def _inside(result: Evaluation) -> Iterator[Block]:
    if result.calibrator is not None:
        yield text.method_summary(result)
        yield from _fitted_curves(result.comparison, result.calibrator.tables)
    yield Plots(
        "A temperature alone",
        "The calibration error (up) if every raw logit were only divided by one number (across).",
        [plots.temperature_curve(result.comparison)],
    )


def _fitted_curves(comparison: Comparison, tables: Tables) -> Iterator[Block]:
    run, raw = comparison.matcher.run, comparison.scores[RAW]
    commonest = np.argsort(-comparison.matcher.objects)[:2].tolist()
    classes = {"Shared by all classes": -1} | {run.info.class_names[index]: index for index in commonest}
    confident = raw >= min(WORKING_SCORE, raw.max())
    usual = {name: float(np.median(run.survivors.context[name][confident])) for name in tables.context}
    yield Plots(
        "Fitted curves",
        "What a raw score (across) becomes (up), for a box in the usual surroundings of a confident one. "
        "Size is the root of the box's area over the frame's long side.",
        [plots.fitted_curve(tables, title, index, usual) for title, index in classes.items()],
    )
    if tables.context:
        yield Plots(
            "Context terms",
            "How each feature of a box's surroundings (across) raises or lowers its score (up).",
            [plots.context_curve(tables, name) for name in tables.context],
        )
