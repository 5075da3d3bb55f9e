"""Test-time augmentation: one calibrated model per scale, merged by NMS and calibrated once more."""

from collections.abc import Generator, Iterable
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np

from edgecal.runtime.adaptation.regressor import tables_digest
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.context import ContextReader
from edgecal.runtime.calibration.table_inputs import class_thresholds
from edgecal.runtime.calibration.tables import logit, sigmoid
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike, decode_versioned, read_text
from edgecal.runtime.detections import Detections
from edgecal.runtime.detector import Detector, Threshold
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Budget, class_mask
from edgecal.runtime.frames.images import Frame, Picture, load_picture
from edgecal.runtime.frames.sources import Source
from edgecal.runtime.frames.streaming import StreamResult, stream
from edgecal.runtime.inference.boxes import greedy_nms

VERSION = 1


class EnsembleInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgecal.ensemble"
    version: int = VERSION
    models: dict[str, str]
    """Each file beside this one, with the digest of the tables that it had when the merge was calibrated."""
    calibrator: Calibrator
    context: bytes
    """The ONNX file that `ContextReader` runs on the merged boxes."""


def merged_rows(xyxy: np.ndarray, class_id: np.ndarray, scores: np.ndarray, budget: Budget) -> np.ndarray:
    """The rows, of one frame's detections at every scale, that survive the merge; best first."""
    order = np.argsort(-scores, kind="stable")
    return order[greedy_nms(xyxy[order], budget.nms_iou, class_id[order])][: budget.survivors]


class Ensemble:
    """Called like a `Detector`, on the file that `edgecal tta` wrote."""

    def __init__(self, path: PathLike, *, backend: str | None = None, threads: int | None = None) -> None:
        info = decode_versioned(
            read_text(path, "ensemble"), EnsembleInfo, "ensemble", VERSION, f"The file {path}"
        )
        self.calibrator, self._context = info.calibrator, ContextReader(info.context)
        self.class_names, self._members = info.calibrator.class_names, []
        with ExitStack() as opened:
            for name, digest in info.models.items():
                member = Detector(
                    Path(path).parent / Path(name).name, backend=backend, threads=threads, monitor=False
                )
                self._members.append(opened.enter_context(member))
                if member.calibrator is None or tables_digest(member.calibrator.tables) != digest:
                    raise EdgecalError(
                        f"{name} has changed since {path} was fitted. Run 'edgecal tta' again."
                    )
            self.close = opened.pop_all().close
        self.backend = self._members[0].backend
        self._decode_size = max(member.spec.identity.decode_size for member in self._members)

    def __call__(
        self,
        frame: Frame | Picture,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
    ) -> Detections:
        picture, budget = self._decode(frame), self._members[0].spec.identity.budget
        wanted = defaults.THRESHOLD if threshold is None else threshold
        thresholds = class_thresholds(wanted, self.class_names, self.calibrator)
        shown = class_mask(self.class_names, classes)
        parts = [vars(member(picture, 0.0)) for member in self._members]
        found = Detections(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        found = found[merged_rows(found.xyxy, found.class_id, found.confidence, budget)]
        if len(found):
            logits = logit(found.confidence)
            size, context = self._context(found.xyxy, found.class_id, logits, picture.size)
            found.confidence[:] = sigmoid(
                self.calibrator.tables.logits(logits, found.class_id, size, context)
            )
        found = found[np.argsort(-found.confidence, kind="stable")]
        found = found[(found.confidence >= thresholds[found.class_id]) & shown[found.class_id]]
        return found.one_label_per_box(budget.nms_iou) if one_label else found

    def stream(
        self,
        source: PathLike | int | Iterable[Frame] | Source,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
    ) -> Generator[StreamResult, None, None]:
        return stream(source, self._decode, self, threshold, classes, one_label)

    def __enter__(self) -> "Ensemble":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode(self, frame: Frame | Picture) -> Picture:
        return frame if isinstance(frame, Picture) else load_picture(frame, self._decode_size)
