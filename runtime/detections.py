"""One frame's detections."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edgecal.runtime.errors import needs_extra
from edgecal.runtime.inference.boxes import greedy_nms

if TYPE_CHECKING:
    import supervision


_COLUMNS = ("xyxy", "confidence", "raw_confidence", "class_id", "class_name", "estimated")


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, most confident first. They own their memory, so later calls leave them alone."""

    xyxy: np.ndarray
    """float32 (n, 4), in the frame's own pixels."""
    confidence: np.ndarray
    raw_confidence: np.ndarray
    class_id: np.ndarray
    class_name: np.ndarray
    estimated: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """bool: the class had neither labels nor answers, so its confidence is only an estimate."""
    truncated: bool = False
    """Whether the frame may hold more objects that would pass the threshold than the model could give."""

    def __post_init__(self) -> None:
        if not len(self.estimated):
            object.__setattr__(self, "estimated", np.zeros(len(self), bool))

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        """The rows of one or more results, end to end."""
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS
        }
        return cls(**columns, truncated=any(part.truncated for part in parts))

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, rows: Any) -> "Detections":
        """Select by mask, slice, index or indices: `found[found.class_name == "person"]`."""
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return replace(self, **{name: getattr(self, name)[chosen] for name in _COLUMNS})

    def passing(self, thresholds: np.ndarray) -> "Detections":
        """The rows that reach the threshold of their class. `thresholds` has one per class id."""
        return self[self.confidence >= thresholds[self.class_id]]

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
            "estimated": self.estimated,
        }
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def to_supervision(self) -> "supervision.Detections":
        """The same rows as `supervision.Detections`, with the other columns in its `data`."""
        with needs_extra("supervision", "to_supervision"):
            import supervision
        data: dict[str, Any] = {
            name: getattr(self, name) for name in ("class_name", "raw_confidence", "estimated")
        }
        return supervision.Detections(
            self.xyxy, confidence=self.confidence, class_id=self.class_id, data=data
        )
