"""The values of an exported graph's inputs, in groups by what makes them change."""

from collections.abc import Mapping, Sequence

import numpy as np

from edgecal.runtime.calibration.table_inputs import (
    CONTEXT_LIMIT,
    NEVER,
    THRESHOLDS,
    Threshold,
    class_thresholds,
    lowest_useful_logit,
    table_inputs,
)
from edgecal.runtime.calibration.tables import NO_CONTEXT_LIMIT, Tables
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import EMPTY, ModelSpec
from edgecal.runtime.frames.letterbox import Placement
from edgecal.runtime.inference.observation import ALWAYS_OBSERVED_LOGIT

Inputs = dict[str, np.ndarray]

# How many times its budget a CPU takes from a crowd in one run.
_CROWD_FACTOR = 16
# Both are zero for a box so weak that no candidate lies under it.
_SUPPRESSION_FEATURES = ("suppressed_mass", "suppressed_iou")


def input_values(spec: ModelSpec, threshold: Threshold, frame_size: tuple[int, int] | None) -> Inputs:
    """A value for every input but the image."""
    height, width = frame_size or spec.identity.input_size
    values = vocabulary_inputs(spec)
    thresholds = class_thresholds(threshold, spec.identity.vocabulary, spec.calibrator)
    frame = frame_inputs(spec, Placement.of(width, height, spec.identity))
    frames = [frame for _ in range(spec.batch)]
    return values | threshold_inputs(spec, values, thresholds) | batch_inputs(frames)


def vocabulary_inputs(spec: ModelSpec) -> Inputs:
    """The calibrator's tables, and any live prompts."""
    tables = spec.calibrator.tables if spec.calibrator else Tables()
    values = table_inputs(tables, spec.class_slots, spec.context)
    if spec.version == 1 and values.pop(CONTEXT_LIMIT)[0] < NO_CONTEXT_LIMIT:
        raise EdgecalError(
            "The calibrator limits its context offsets, which a model of format version 1 cannot do. "
            "Export the model again from its source."
        )
    if spec.prompts is not None:
        used = len(spec.identity.vocabulary)
        embeddings = spec.prompts.rows(used)
        # Text attention takes the best match with any prompt, which a repeated prompt cannot change.
        values[tensors.TEXT] = np.pad(embeddings, [(0, spec.class_slots - used), (0, 0)], mode="edge")
        values[tensors.SLOTS_IN_USE] = (np.arange(spec.class_slots) < used).astype(np.float32)
    return values


def threshold_inputs(spec: ModelSpec, tables: Mapping[str, np.ndarray], thresholds: np.ndarray) -> Inputs:
    """One threshold per class, and how far down the graph must look for boxes that could pass."""
    values = {THRESHOLDS: np.pad(thresholds, (0, spec.class_slots - len(thresholds)), constant_values=NEVER)}
    both = {**tables, **values}
    useful = max(lowest_useful_logit(both), EMPTY)
    if spec.version > 1:
        places = [place for place, name in enumerate(spec.context) if name in _SUPPRESSION_FEATURES]
        useful_alone = max(lowest_useful_logit(both, places), EMPTY)
        values[tensors.USEFUL_LOGITS] = np.array([useful, useful_alone], np.float32)
    elif not spec.profile.fixed_shapes:
        values[tensors.CUTOFF] = np.array([min(useful, ALWAYS_OBSERVED_LOGIT)], np.float32)
    return values


def frame_inputs(spec: ModelSpec, placement: Placement) -> Inputs:
    """For one frame's first run."""
    budget = spec.identity.budget
    values = {tensors.CONTENT: placement.content}
    if spec.profile.fixed_shapes:
        values[tensors.NMS_START] = np.ones((1, budget.candidates), np.float32)
    if spec.version == 1:
        return values
    values[tensors.LONG_SIDE] = np.array([placement.long_side], np.float32)
    if spec.profile.fixed_shapes:
        values[tensors.GIVEN_PAIRS] = np.full((1, budget.candidates), tensors.NO_PAIR, np.int32)
        values[tensors.GIVEN_SURVIVORS] = np.zeros(1, np.int32)
        values[tensors.GIVEN_SUMS] = np.zeros((1, 2, budget.survivors), np.float32)
    else:
        values[tensors.MOST_CANDIDATES] = np.array([_CROWD_FACTOR * budget.candidates], np.int32)
    return values


def batch_inputs(frames: Sequence[Inputs]) -> Inputs:
    return {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]}
