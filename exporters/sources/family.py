"""What a detector family states about itself. Each file in families/ is one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from edgecal.exporters.graph.builder import Value
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.checkpoints.weights import Weights
from edgecal.exporters.sources.layouts import Grid
from edgecal.runtime.formats.identity import NAME, Preprocessing


@dataclass(frozen=True)
class Output:
    """An output of a user's graph."""

    value: Value
    shape: tuple[int, ...]

    def by_anchor(self, anchors: int) -> "Output | None":
        """As (anchors, columns), if it is such a table or its transpose."""
        if len(self.shape) != 3 or anchors not in self.shape[1:]:
            return None
        if self.shape[2] == anchors:
            rows = self.value.transpose(0, 2, 1).reshape(-1, self.shape[1])
            return Output(rows, (anchors, self.shape[1]))
        return Output(self.value.reshape(-1, self.shape[2]), self.shape[1:])


@dataclass(frozen=True)
class Reading:
    """One thing that a graph's outputs may mean."""

    name: str
    scores: Value
    """Probabilities, (anchors, classes)."""
    boxes: Value
    """x1, y1, x2, y2 in the input's pixels, (anchors, 4)."""


@dataclass(frozen=True, kw_only=True)
class Network:
    """An open-vocabulary detector whose graph is written from its weights."""

    name: str
    write: Callable[[Value, Value, tuple[int, int]], tuple[Value, Value]]
    """From the image, the prompts' embeddings and the input size, to class logits and boxes by anchor."""
    weights: Weights
    """Those of the detector alone."""
    input_size: tuple[int, int]
    """The one to use unless the user gives another."""
    strides: tuple[int, ...]
    """Of each level at which it predicts one box per cell."""
    has_grid: bool
    """Whether those boxes are decoded from distances to their cell's centre, or may lie anywhere."""
    text_width: int
    prompts_interact: bool
    """Whether one prompt's scores depend on the others."""
    template: str = NAME
    wants_padding: bool = False
    """Whether it was trained with blank prompts, and so needs one."""


@dataclass(frozen=True, kw_only=True)
class Family:
    preprocessing: Preprocessing
    readings: Callable[[Sequence[Output], Grid], Iterable[Reading]] = lambda outputs, grid: ()
    """What an ONNX file's outputs may mean, going by their shapes. Their values then settle it."""
    network: Callable[[Checkpoint], Network | None] = lambda checkpoint: None
    """The detector in a checkpoint, or None if that is of another family."""
