"""Size and context for boxes that did not come out of an exported graph, by the graph's own nodes."""

from itertools import pairwise

import numpy as np

from edgecal.runtime.backends.ort import open_session
from edgecal.runtime.inference.boxes import relative_sizes


class ContextReader:
    """Several threads may use one at a time."""

    def __init__(self, model: bytes) -> None:
        """`model` is `exporters.tail.context.survivor_features_model`, serialised."""
        self._session = open_session(model, threads=1)
        self.names = [output.name for output in self._session.get_outputs()]
        # An ensemble holds the model of the release that wrote it, which may take fewer inputs.
        self._inputs = [entry.name for entry in self._session.get_inputs()]

    def __call__(
        self,
        xyxy: np.ndarray,
        class_id: np.ndarray,
        logits: np.ndarray,
        frame_size: np.ndarray | tuple[int, int],
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The sizes and features of one frame's boxes, at least one and best first."""
        boxes = np.clip(xyxy, 0, np.tile(frame_size, 2)).astype(np.float32)
        features = self.features(boxes, class_id, logits, np.array([len(boxes)]), np.array([frame_size]))
        return relative_sizes(boxes, float(max(frame_size))), features

    def features(
        self,
        clipped: np.ndarray,
        class_id: np.ndarray,
        logits: np.ndarray,
        ends: np.ndarray,
        frame_sizes: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """For the boxes of several frames end to end, where `ends` has the row after each frame's last."""
        classes, logits = class_id.astype(np.float32), logits.astype(np.float32)
        ranks = np.arange(len(clipped), dtype=np.float32)
        contents = np.hstack([np.zeros_like(frame_sizes), frame_sizes]).astype(np.float32)
        parts = []
        for (first, last), content in zip(pairwise([0, *ends.tolist()]), contents, strict=True):
            rows = slice(first, last)
            given = {"xyxy": clipped[rows], "classes": classes[rows], "logits": logits[rows]}
            given |= {"ranks": ranks[: last - first], "content": content}
            parts.append(self._session.run(self.names, {name: given[name] for name in self._inputs}))
        return dict(zip(self.names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
