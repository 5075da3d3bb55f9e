"""Size and context for boxes that did not come out of an exported graph, by the graph's own nodes."""

import numpy as np

from edgecal.runtime.backends.ort import open_session
from edgecal.runtime.inference.boxes import relative_sizes

FrameSize = np.ndarray | tuple[int, int]


class ContextReader:
    """Several threads may use one at a time."""

    def __init__(self, model: bytes) -> None:
        """`model` is `exporters.tail.context.survivor_features_model`, serialised."""
        self._session = open_session(model, threads=1)
        self.names = [output.name for output in self._session.get_outputs()]
        # An ensemble holds the model of the release that wrote it, which may take fewer inputs.
        self._inputs = [entry.name for entry in self._session.get_inputs()]

    def __call__(
        self, xyxy: np.ndarray, class_id: np.ndarray, logits: np.ndarray, frame_size: FrameSize
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The sizes and features of one frame's boxes, at least one and best first."""
        boxes = np.clip(xyxy, 0, np.tile(frame_size, 2)).astype(np.float32)
        return relative_sizes(boxes, float(max(frame_size))), self.features(
            boxes, class_id, logits, frame_size
        )

    def features(
        self, clipped: np.ndarray, class_id: np.ndarray, logits: np.ndarray, frame_size: FrameSize
    ) -> dict[str, np.ndarray]:
        columns = {"xyxy": clipped, "classes": class_id, "logits": logits, "ranks": np.arange(len(clipped))}
        columns["content"] = np.array([0, 0, *frame_size])
        feed = {name: np.asarray(columns[name], np.float32) for name in self._inputs}
        return dict(zip(self.names, self._session.run(self.names, feed), strict=True))
