"""Size and context for boxes that did not come out of an exported graph, by the graph's own nodes."""

import numpy as np

from edgecal.runtime.backends.ort import open_session


class ContextReader:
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
        """For one frame's boxes, at least one and best first."""
        boxes = np.clip(xyxy, 0, np.tile(frame_size, 2)).astype(np.float32)
        size = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) / np.float32(max(frame_size))
        columns = {"xyxy": boxes, "classes": class_id, "logits": logits, "ranks": np.arange(len(boxes))}
        columns["content"] = np.array([0, 0, *frame_size])
        feed = {name: columns[name].astype(np.float32) for name in self._inputs}
        features = self._session.run(self.names, feed)
        return size, dict(zip(self.names, features, strict=True))
