"""A threshold whose precision the answers vouch for."""

from collections.abc import Mapping

import numpy as np

from edgecal.runtime.calibration.promises import Promise, Thresholds
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import class_mask, is_padding
from edgecal.sdk.reviewing.answers import detector_digest
from edgecal.sdk.reviewing.model.estimates import precise_threshold
from edgecal.sdk.reviewing.model.evidence import Answered


def promised_precision(
    answered: Answered, scores: np.ndarray, wanted: float | Mapping[str, float], confidence: float
) -> Thresholds:
    """`scores` has one for each answer, from a fit that never saw it. Unsure counts as wrong."""
    run, answers = answered.run, answered.answers
    names = run.info.class_names
    ours = answers.detector == detector_digest(run.info.identity)
    if not ours.all():
        raise EdgecalError(
            f"{(~ours).sum()} of the answers are on another model's boxes. They serve a fit, "
            "but not a promise: this model may draw boxes that could never have been asked about. "
            "Review with this very model into a new file, or leave out --want-precision."
        )
    if isinstance(wanted, Mapping):
        groups = [(class_mask(names, [name]), goal) for name, goal in wanted.items()]
    else:
        groups = [(answers.eligible, wanted)]
    values, promises = np.full(len(names), defaults.THRESHOLD), []
    for classes, goal in groups:
        rows = classes[answers.class_id]
        covered = tuple(names[index] for index in np.flatnonzero(classes) if not is_padding(names[index]))
        threshold, supported = precise_threshold(answered.sample[rows], scores[rows], goal, confidence)
        if threshold is None:
            subject = f" on {covered[0]!r}" if len(covered) == 1 else ""
            raise EdgecalError(
                f"The {rows.sum()} answers{subject} cannot support a precision of {goal:g} "
                f"with {confidence:.0%} confidence; they support {np.floor(supported * 100) / 100:.2f}. "
                "Ask for less, or answer more with 'edgecal review --questions'."
            )
        values[classes] = threshold
        scenes = len(np.unique(answered.scene[rows]))
        promises.append(
            Promise(figure="precision", goal=goal, confidence=confidence, classes=covered, scenes=scenes)
        )
    return Thresholds.promising(values.tolist(), promises)
