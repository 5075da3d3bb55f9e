"""Test-time augmentation: one calibrated model per scale, merged by NMS and calibrated once more."""

from collections.abc import Generator, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from edgecal.runtime.adaptation.regressor import tables_digest
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.context import ContextReader
from edgecal.runtime.calibration.table_inputs import Threshold
from edgecal.runtime.calibration.tables import logit, sigmoid
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike, decode_versioned, read_text
from edgecal.runtime.detections import Detections
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Budget, as_names
from edgecal.runtime.frames.images import Frame, Picture, load_picture
from edgecal.runtime.frames.sources import AnySource, open_source
from edgecal.runtime.frames.streaming import StreamResult
from edgecal.runtime.inference.boxes import greedy_nms
from edgecal.runtime.inference.selection import select
from edgecal.runtime.inference.streams import stream_results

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
    """Test-time augmentation, called like a `Detector`.

    Args:
        path: The file that `edgecal tta` wrote, with its models beside it.
        backend: What runs the models, if not their own backend.
        threads: The most CPU threads to use.

    Raises:
        EdgecalError: A file is missing, or a model has changed since the merge was calibrated.
    """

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
        self.files = [Path(path), *(file for member in self._members for file in member.files)]
        self._decode_size = max(member.spec.identity.decode_size for member in self._members)

    def __call__(
        self,
        frame: Frame | Picture,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
        source: str | None = None,
    ) -> Detections:
        """Detect in one frame, with the arguments, result and errors of `Detector`. `source` is unused."""
        picture, budget = self._decode(frame), self._members[0].spec.identity.budget
        thresholds = select(threshold, as_names(classes), self.class_names, self.calibrator)
        parts = [member(picture, 0.0) for member in self._members]
        found = Detections.joined(parts)
        found = self._calibrated(
            found[merged_rows(found.xyxy, found.class_id, found.confidence, budget)], picture
        )
        # At a threshold of 0 most frames are cut. It matters only if the weakest box that is left would pass.
        weakest = found.confidence.min(initial=1)
        truncated = bool((found.truncated or len(found) == budget.survivors) and weakest >= thresholds.min())
        found = replace(found.passing(thresholds), truncated=truncated)
        return found.one_label_per_box(budget.nms_iou) if one_label else found

    def stream(
        self,
        source: AnySource,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
        reconnect: float = defaults.RECONNECT_SECONDS,
    ) -> Generator[StreamResult, None, None]:
        """As `Detector.stream`."""
        wanted = as_names(classes)

        def detect(pictures: list[Picture], _: object) -> list[Detections]:
            return [self(picture, threshold, classes=wanted, one_label=one_label) for picture in pictures]

        yield from stream_results(open_source(source, reconnect), self._decode, detect)

    def __enter__(self) -> "Ensemble":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _calibrated(self, found: Detections, picture: Picture) -> Detections:
        if not len(found):
            return found
        logits = logit(found.confidence)
        size, context = self._context(found.xyxy, found.class_id, logits, picture.size)
        confidence = sigmoid(self.calibrator.tables.logits(logits, found.class_id, size, context))
        found = replace(found, confidence=confidence.astype(np.float32))
        return found[np.argsort(-found.confidence, kind="stable")]

    def _decode(self, frame: Frame | Picture) -> Picture:
        return frame if isinstance(frame, Picture) else load_picture(frame, self._decode_size)
