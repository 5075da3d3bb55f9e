"""An evaluation in a few sentences, for someone who will read nothing else."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgecal.sdk.methods import RAW
from edgecal.sdk.reports.evaluation import ABOUT_EIGHT_TENTHS, Evaluation
from edgecal.sdk.scoring.breakdown import Reliability
from edgecal.sdk.scoring.metrics import TITLES, WORKING_SCORE
from edgecal.sdk.scoring.thresholds import LEAST_OBJECTS

_NAMES_SHOWN = 6
_FEW_BOXES = 20
# A fit has most of its gain by this many scenes.
_ENOUGH_SCENES = 100


def verdict(result: Evaluation) -> list[str]:
    lines = [*result.cautions, _about_eight_tenths(result), *_average_gap(result)]
    if result.after:
        lines.append(_what_got_worse(result))
    return [*lines, *_evidence(result), f"Next: {_next_step(result)}"]


def some_of(names: Sequence[str]) -> str:
    shown, hidden = ", ".join(names[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def _about_eight_tenths(result: Evaluation) -> str:
    def outcome(own: Reliability) -> str:
        if own.correct is None:
            return "there were none"
        boxes = f"{own.boxes:,} box{'' if own.boxes == 1 else 'es'}"
        boxes += ", too few to go by" if own.boxes < _FEW_BOXES else ""
        if result.correct == "iou":
            return f"the mean IoU was {own.correct:.2f} ({boxes})"
        return f"{own.correct:.0%} were right ({boxes})"

    low, high = ABOUT_EIGHT_TENTHS
    opening, before = f"Of the boxes scored about 0.8 ({low} to {high})", result.about_eight_tenths[RAW]
    ideal = f"True confidences would give about {'0.8' if result.correct == 'iou' else '80%'}."
    if not result.after:
        return f"{opening}, {outcome(before)}. {ideal}"
    after = outcome(result.about_eight_tenths[result.after])
    return f"{opening}, {outcome(before)} before calibration, and {after} after. {ideal}"


def _average_gap(result: Evaluation) -> Iterator[str]:
    last = result.figures[result.after or RAW]
    before, gap = result.figures[RAW]["working_ece"].value, last["working_ece"].value
    if np.isnan(gap):
        return
    text = f"Above {WORKING_SCORE}, confidence is off by {gap:.1f} points on average"
    if result.after and np.isfinite(before):
        text += f"; the raw scores were off by {before:.1f}"
    floor = last["working_ece_floor"].value
    yield f"{text}." if np.isnan(floor) else f"{text}. Perfect scores would show about {floor:.1f} by chance."


def _what_got_worse(result: Evaluation) -> str:
    assert result.after is not None
    changes = result.changes[result.after]
    worse = [f"{TITLES[metric]} ({changes[metric].text(metric, signed=True)})" for metric in result.worse]
    if classes := [own.name for own in result.classes if own.worse]:
        worse.append(f"the Brier score of {some_of(classes)}")
    if worse:
        return f"Worse than the raw scores: {'; '.join(worse)}."
    if result.scenes < 2:
        return "One scene cannot show whether anything got worse."
    return "Nothing got worse by more than chance explains."


def _evidence(result: Evaluation) -> Iterator[str]:
    if result.scenes < result.images:
        yield (
            f"The {result.images} images show {result.scenes} distinct "
            f"scene{'' if result.scenes == 1 else 's'}. Near-duplicate frames count as one piece of evidence."
        )
    labelled = sum(own.objects > 0 for own in result.classes)
    if thin := result.thin_classes:
        yield (
            f"Too little evidence (under {LEAST_OBJECTS} labelled objects) for {len(thin)} of "
            f"{labelled} labelled classes: {some_of(thin)}."
        )
    else:
        yield f"Every labelled class has at least {LEAST_OBJECTS} objects to go by."
    if estimated := _estimated(result):
        yield (
            f"No labels went into the scores of {some_of(estimated)}: "
            "they are estimated from the curve that all classes share."
        )


def _estimated(result: Evaluation) -> tuple[str, ...]:
    return result.calibrator.estimated_classes if result.calibrator else ()


def _next_step(result: Evaluation) -> str:
    last = result.figures[result.after or RAW]["working_ece"]
    # The interval of a calibration error reaches down to zero unless the scores are measurably off.
    measurably_off = last.value > last.margin
    if not result.after:
        if measurably_off:
            return "calibrate, with 'edgecal fit' on these detections."
        return "no error shows beyond chance here. 'edgecal fit' tells whether calibrating still gains."
    if result.calibrator is None:
        best = min(result.figures, key=lambda name: result.figures[name]["brier"].value)
        if best == RAW:
            return "keep the raw scores, which have the best Brier score here, or label more images."
        return f"fit with --method {best}, which has the best Brier score here."
    if result.fitted_images != 0:
        return "evaluate on images that the fit has not seen."
    if not result.cross_validated and (result.worse or measurably_off):
        return "this calibrator does not suit these images. Fit one on them with 'edgecal fit'."
    if result.scenes < _ENOUGH_SCENES:
        return f"label more varied images. A fit has most of its gain by about {_ENOUGH_SCENES} scenes."
    if result.worse or measurably_off:
        return "see whether another method does better, with 'edgecal evaluate --compare'."
    use = "use the calibrated scores, with --threshold f1 or a confidence of your choice."
    if result.thin_classes or _estimated(result):
        return (
            f"{use} If you rely on a class with too little evidence, label more of it, "
            "or answer a few questions on it with 'edgecal review --classes NAME'."
        )
    return use
