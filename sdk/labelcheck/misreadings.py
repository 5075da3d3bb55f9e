"""Files that would agree with the detector if they were read another way."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import name_key
from edgecal.runtime.formats.run import Run
from edgecal.sdk.choices import BOX_FORMATS
from edgecal.sdk.datasets.boxes import from_corners, in_order, to_corners
from edgecal.sdk.datasets.dataset import first_few
from edgecal.sdk.labelcheck.evidence import MATCHING_IOU, Evidence, Problem

LABELS, DETECTIONS = "labels", "detections"
# Enough to tell one reading from another, and few enough to try a dozen of them.
FEW_PAIRS = 40_000
# A reading clearly fits if this many objects speak for it, and several times as many as against it.
_FEWEST_VOTES, _VOTE_RATIO = 6, 3
# By how much an object's best IoU must differ between two readings for it to vote.
_IOU_MARGIN = 0.1
# Up to this share of the objects may find a detection by luck.
_LUCKY_SHARE = 0.2
# Readings within this share of the best one's gain fit alike.
_AS_GOOD = 0.6
# A reading that this share of the votes is for, and this many, shows a file that mixes two formats.
_MIXED_SHARE, _FEWEST_MIXED = 0.25, 20
# What a format prescribes, and what its files hold instead.
_MIX_UPS = (
    ("xywh", "xyxy"),
    ("xywh", "cxcywh"),
    ("xywh", "yxyx"),
    ("cxcywh", "xywh"),
    ("cxcywh", "xyxy"),
    ("xyxy", "xywh"),
    ("xyxy", "cxcywh"),
    ("xyxy", "yxyx"),
)
# A class is taken for another if that is so for this share of at least this many detected objects.
_MISTAKEN_SHARE, _FEWEST_MISTAKEN = 0.8, 6


def clearly_better(votes_for: np.ndarray, votes_against: np.ndarray) -> bool:
    return bool(votes_for.sum() >= _FEWEST_VOTES + _VOTE_RATIO * votes_against.sum())


def refuse_misread_results(run: Run) -> None:
    """For `apply`, which uses the boxes of the detections but not those of the labels."""
    assert run.labels is not None
    everything = np.ones(len(run.survivors), bool)
    evidence = Evidence.of(run.survivors, run.labels, len(run.image_names), everything, FEW_PAIRS)
    if problem := misread_boxes(evidence, (DETECTIONS,), run.image_sizes):
        raise EdgecalError(problem.message)


def misread_boxes(evidence: Evidence, sides: Sequence[str], sizes: np.ndarray) -> Problem | None:
    """`sides` are those that came from a user's file: LABELS, DETECTIONS or both."""
    now = evidence.best_iou()
    readings = {(side, *mix_up): _reread(evidence, side, *mix_up) for side in sides for mix_up in _MIX_UPS}
    ious = {reading: other.best_iou() for reading, other in readings.items()}

    def votes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (first >= MATCHING_IOU) & (first > second + _IOU_MARGIN)

    gains = {reading: iou[votes(iou, now)].sum() for reading, iou in ious.items()}
    leaders = [max(((side, *mix_up) for mix_up in _MIX_UPS), key=gains.__getitem__) for side in sides]
    fitting = [reading for reading in leaders if gains[reading] >= _AS_GOOD * max(gains.values())]
    # Moving the labels one way fits as well as moving the detections the other, but off the image.
    best = min(fitting, key=lambda reading: (_share_outside(readings[reading], sizes), reading[1] != "xywh"))
    (side, taken, meant), then = best, ious[best]
    votes_for, votes_against = votes(then, now), votes(now, then)
    # Among a dozen readings of unrelated labels, one may do better by luck.
    if votes_for.sum() < max(_FEWEST_VOTES, _LUCKY_SHARE * len(now)):
        return None
    if clearly_better(votes_for, votes_against):
        option = "--box-format" if side == LABELS else "--results-box-format"
        return Problem(
            f"The boxes of the {side} seem to be {BOX_FORMATS[meant]}, and not {BOX_FORMATS[taken]}. "
            f"Read that way, {np.sum(then >= MATCHING_IOU)} of {len(now)} labelled objects have a detection; "
            f"as they are, {np.sum(now >= MATCHING_IOU)} do. Add {option} {meant} where the file is read."
        )
    if votes_for.sum() >= max(_FEWEST_MIXED, _MIXED_SHARE * (votes_for.sum() + votes_against.sum())):
        images = np.bincount(evidence.labels.image[~evidence.crowd], votes_for.astype(float) - votes_against)
        return Problem(
            f"The boxes of the {side} seem to mix two formats: "
            f"{votes_for.sum()} fit as {BOX_FORMATS[meant]}, "
            f"and {votes_against.sum()} as {BOX_FORMATS[taken]}. Convert them all to one.",
            np.argsort(-images, kind="stable"),
        )
    return None


def _reread(evidence: Evidence, side: str, taken: str, meant: str) -> Evidence:
    boxes = evidence.labels if side == LABELS else evidence.found
    boxes = replace(boxes, xyxy=in_order(to_corners(from_corners(boxes.xyxy, taken), meant)))
    return replace(evidence, labels=boxes) if side == LABELS else replace(evidence, found=boxes)


def _share_outside(evidence: Evidence, sizes: np.ndarray) -> float:
    """Of the labels' coordinates, in whole percent. Detections stray off the image by themselves."""
    shares = evidence.labels.xyxy / np.tile(sizes[evidence.labels.image], 2)
    return round(float(np.mean(np.abs(shares - 0.5) > 0.51)), 2) if shares.size else 0.0


def mistaken_classes(evidence: Evidence, names: Sequence[str], listed: Sequence[str]) -> Problem | None:
    """Labels whose class numbers point at the wrong names. `listed` is the data set's own class list."""
    labelled, seen = evidence.seen_as()
    place_of = {name_key(name): place for place, name in enumerate(listed)}
    place = np.array([place_of.get(name_key(name), np.nan) for name in names])
    for offset in (-1, 1):
        fits = place[labelled] + offset == place[seen]
        if clearly_better(fits, labelled == seen):
            return Problem(
                "The labels' class numbers seem to be one off: "
                f"boxes labelled {names[labelled[fits][0]]!r} are "
                f"detected as {names[seen[fits][0]]!r}, and so on. As they are, "
                f"{np.sum(labelled == seen)} of "
                f"{len(seen)} detected objects get their labelled class; shifted, {fits.sum()} do. "
                f"Add --class-offset {offset} where the labels are read."
            )
    pairs, counts = np.unique(np.column_stack([labelled, seen]), axis=0, return_counts=True)
    usual = counts >= np.maximum(_FEWEST_MISTAKEN, _MISTAKEN_SHARE * np.bincount(labelled)[pairs[:, 0]])
    taken_for = {own: other for own, other in pairs[usual].tolist() if own != other}
    # A weak detector may take trucks for cars, but then it does not take cars for something else.
    if not any(other in taken_for for other in taken_for.values()):
        return None
    entries = [f"{names[own]}={names[other]}" for own, other in taken_for.items()]
    return Problem(
        "The labels' class names seem to be in another order than their numbers. The detector takes nearly "
        f"every box of these classes for another, as LABEL=MODEL: {first_few(entries, 12)}. "
        "Correct the class list, or give those pairs to --class-map.",
        evidence.labels.image[np.isin(evidence.labels.class_id, list(taken_for))],
        np.array([*taken_for, *taken_for.values()]),
    )
