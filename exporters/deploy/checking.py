"""Checking that a batched or frozen model detects what the plain one does."""

from collections.abc import Iterator

import numpy as np
import onnx

from edgecal.exporters.graph.editing import runner
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import DetectionColumn, ModelSpec
from edgecal.runtime.frames.letterbox import as_float_input, letterbox
from edgecal.runtime.frames.patterns import pattern_frames
from edgecal.runtime.inference.inputs import input_values

# The share by which a frame's confidences may move, as kernels for another shape round differently.
_MOST_CHANGE = {"fp32": 0.02, "fp16": 0.25, "int8": 0.25}


def same_detections(
    model: onnx.ModelProto, spec: ModelSpec, original: onnx.ModelProto, original_spec: ModelSpec
) -> bool:
    """On one batch of distinct frames."""
    identity = spec.identity
    images = [letterbox(frame, identity).image for frame in pattern_frames(*identity.input_size, spec.batch)]
    # In a frozen model, both of these are built in.
    threshold, frame_size = spec.threshold or 0.0, spec.frame_size

    def confidences(graph: onnx.ModelProto, described: ModelSpec) -> Iterator[np.ndarray]:
        run, inputs = runner(graph), input_values(described, threshold, frame_size)
        for first in range(0, len(images), described.batch):
            image = np.concatenate(images[first : first + described.batch])
            if described.input_format == "float":
                image = as_float_input(image, identity)
            yield from run(inputs | {tensors.IMAGE: image})[tensors.DETECTIONS][
                ..., DetectionColumn.CONFIDENCE
            ]

    try:
        found = np.array(list(confidences(model, spec)))
    except Exception:  # ONNX Runtime's errors share no other base class.
        return False
    expected = np.array(list(confidences(original, original_spec)))
    change = np.abs(found - expected).sum(axis=1) / np.maximum(
        expected.sum(axis=1), 1.0 if spec.frozen else 1e-3
    )
    return bool(change.max() < _MOST_CHANGE[spec.precision])
