"""A YOLO-World head for any prompts.

The folded class branch is affine in a prompt's unit embedding. So the head of a detector that is
prompted with the unit vectors, and with the first one reversed, gives the head for every prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.exporters.graph.builder import Value
from edgecal.exporters.sources.head import Level, find_head
from edgecal.exporters.sources.source import Source
from edgecal.exporters.tail.layers import ClassProduct
from edgecal.runtime.formats.spec import EMPTY

# As a share of the largest weight.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class LiveLevel:
    """From an embedding to its class's weights, with the bias as one more."""

    matrix: np.ndarray
    """(width, channels + 1)."""
    offset: np.ndarray

    def product(self, text: Value, in_use: Value, slots: int) -> ClassProduct:
        columns = text.graph.op("Gemm", self.matrix.T, text, self.offset[:, None], transB=1)
        weights, bias = columns.split(len(self.offset) - 1, 1)
        return ClassProduct(weights, in_use.where(bias.reshape(-1), EMPTY), slots)


def live_levels(source: Source, head: Sequence[Level]) -> list[LiveLevel] | None:
    """None if the head is not of this kind. `head` is that of the source's own prompts."""
    assert source.text is not None
    if source.text.fixed_count is not None:
        return None
    width = source.text.width
    probes = np.vstack([np.eye(width), -np.eye(1, width)]).astype(np.float32)
    probed = find_head(source.with_embeddings(tuple(map(str, range(len(probes)))), probes).layout)
    if probed is None:
        return None
    levels = []
    for answers, own in zip(map(_weights_and_bias, probed), map(_weights_and_bias, head), strict=True):
        if answers.shape[1] != own.shape[1]:
            return None
        offset = (answers[0] + answers[-1]) / 2
        level = LiveLevel(answers[:-1] - offset, offset)
        error = np.abs(source.text.embeddings @ level.matrix + offset - own).max()
        if error > _TOLERANCE * np.abs(own).max():
            return None
        levels.append(level)
    return levels


def _weights_and_bias(level: Level) -> np.ndarray:
    return np.column_stack([level.classes.weights[:, :, 0, 0], level.classes.bias])
