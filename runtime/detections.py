"""One frame's detections."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from edgecal.runtime.errors import needs_extra
from edgecal.runtime.inference.boxes import greedy_nms

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, most confident first. They own their memory, so later calls leave them alone."""

    xyxy: np.ndarray
    """float32 (n, 4), in the frame's own pixels."""
    confidence: np.ndarray
    raw_confidence: np.ndarray
    class_id: np.ndarray
    class_name: np.ndarray

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, rows: Any) -> "Detections":
        """Select by mask, slice, index or indices: `found[found.class_name == "person"]`."""
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return Detections(**{name: values[chosen] for name, values in vars(self).items()})

    def one_label_per_box(self, iou: float = 0.7) -> "Detections":
        """Of boxes that overlap by more than `iou`, whatever their class, keep the most confident."""
        return self[greedy_nms(self.xyxy, iou)]

    def to_records(self) -> list[dict[str, Any]]:
        """One dictionary of plain values per detection, ready for JSON."""
        columns = {
            "xyxy": self.xyxy.astype(float).round(2),
            "confidence": self.confidence.astype(float).round(7),
            "raw_confidence": self.raw_confidence.astype(float).round(7),
            "class_id": self.class_id,
            "class_name": self.class_name,
        }
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def to_supervision(self) -> "supervision.Detections":
        with needs_extra("supervision", "to_supervision"):
            import supervision
        data: dict[str, Any] = {"class_name": self.class_name, "raw_confidence": self.raw_confidence}
        return supervision.Detections(
            self.xyxy, confidence=self.confidence, class_id=self.class_id, data=data
        )
