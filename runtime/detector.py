"""Frames in, calibrated detections out."""

import os
import threading
import time
from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from edgecal.runtime.adaptation.drift import Drift
from edgecal.runtime.adaptation.monitor import Monitor
from edgecal.runtime.adaptation.regressor import Adaptation
from edgecal.runtime.backends import Backend, open_backend
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.calibration.table_inputs import (
    NEVER,
    RESIDUAL,
    TEMPERATURE,
    THRESHOLDS,
    class_thresholds,
    lowest_useful_logit,
    table_inputs,
)
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.detections import Detections
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.identity import as_names, class_mask
from edgecal.runtime.frames.images import Frame, Picture, load_picture
from edgecal.runtime.frames.letterbox import Letterboxed, Placement, as_float_input, letterbox
from edgecal.runtime.inference.observation import ALWAYS_OBSERVED_LOGIT, Observation

if TYPE_CHECKING:
    from edgecal.runtime.frames.sources import Source
    from edgecal.runtime.frames.streaming import StreamResult

Threshold = float | str | None


class Detector:
    """Runs an exported ONNX file or a TensorRT engine. Threads may share one; their frames take turns.

    With `monitor`, it keeps the statistics that `drift` reports. With `adapt`, the model's regressor
    may correct the scores when the frames have drifted; `adaptation` says whether it does, and why.
    """

    def __init__(
        self,
        model: PathLike | Backend,
        *,
        backend: str | None = None,
        threads: int | None = None,
        monitor: bool = True,
        adapt: bool = False,
    ) -> None:
        self._backend = (
            open_backend(model, backend, threads) if isinstance(model, str | os.PathLike) else model
        )
        self._lock = threading.RLock()
        self._closed = False
        self.spec = self._backend.spec
        self.backend = self._backend.name
        self.class_names = self.spec.identity.vocabulary
        self.calibrator = self.spec.calibrator
        self._names = np.array(self.class_names)
        self._placement: Placement | None = None
        self._selection: tuple[float | str, tuple[str, ...] | None] | None = None
        self._inputs: dict[str, np.ndarray] = {}
        self.graph_seconds = 0.0
        """How long the last frame spent in the backend."""
        if adapt:
            self._require_tables("adapt")
        self._monitor = Monitor(self.spec, adapt) if (monitor or adapt) and not self.spec.frozen else None
        if not self.spec.frozen:
            self._set_tables(self.calibrator)
            if self.spec.profile.fixed_shapes:
                self._restart_nms()

    def __call__(
        self,
        frame: Frame | Picture | Letterboxed,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
    ) -> Detections:
        """Detect in a BGR array, an image file or a PIL image.

        `threshold` acts on the calibrated confidence: a number (0.25 unless given) or the name of
        a set that the calibrator stores. `classes` keeps only those names. `one_label` keeps the
        most confident label where several classes claim one box.
        """
        ready = self.prepare(frame)
        if threshold is None:
            threshold = defaults.THRESHOLD if self.spec.threshold is None else self.spec.threshold
        wanted = as_names(classes)
        with self._lock:
            self._select(threshold, wanted)
            start = time.perf_counter()
            outputs = self._run(ready)
            self.graph_seconds = time.perf_counter() - start
            rows = outputs[tensors.DETECTIONS][0, : outputs[tensors.COUNT][0]].copy()
            if self.spec.frozen:
                rows = rows[rows[:, 4] >= self._inputs[THRESHOLDS][rows[:, 5].astype(np.intp)]]
            if self._monitor and self._monitor.see(ready, outputs):
                self._set_inputs(self._adapted_inputs())
        class_id = rows[:, 5].astype(np.int64)
        boxes = ready.placement.to_frame(rows[:, :4])
        found = Detections(boxes, rows[:, 4], rows[:, 6], class_id, self._names[class_id])
        return found.one_label_per_box(self.spec.identity.budget.nms_iou) if one_label else found

    def stream(
        self,
        source: "PathLike | int | Iterable[Frame] | Source",
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
    ) -> "Generator[StreamResult, None, None]":
        """Detect in each frame of a folder, video, camera, URL or iterable, decoding the next meanwhile."""
        from edgecal.runtime.frames.streaming import stream

        return stream(source, self.prepare, self, threshold, classes, one_label)

    def drift(self) -> Drift:
        """Whether the recent distinct frames still look like the calibration data."""
        with self._lock:
            return (
                self._monitor.drift() if self._monitor else Drift(False, "this detector does not monitor", 0)
            )

    @property
    def adaptation(self) -> Adaptation:
        return self._monitor.adaptation if self._monitor else Adaptation(False, "adapting was not asked for")

    def prepare(self, frame: Frame | Picture | Letterboxed) -> Letterboxed:
        """Decode and letterbox. This takes no lock, so another thread can do it ahead of the call."""
        if isinstance(frame, Letterboxed):
            return frame
        picture = frame if isinstance(frame, Picture) else load_picture(frame, self.spec.identity.decode_size)
        return letterbox(picture.pixels, self.spec.identity, picture.size)

    def observe(self, frame: Frame | Picture | Letterboxed) -> Observation:
        """Every NMS survivor with its raw score and features, as `collect` stores them."""
        self._require_tables("give raw detections")
        ready = self.prepare(frame)
        with self._lock:
            self._select(0.0, None)
            return Observation.from_outputs(self._run(ready), ready, self.spec.context)

    def load_calibrator(self, calibrator: PathLike | Calibrator) -> None:
        """Swap the tables between frames. If the new ones are refused, the old ones keep working."""
        self._require_tables("load another calibrator")
        self._set_tables(load_calibrator(calibrator).bound_to(self.spec.identity))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_tables(self, calibrator: Calibrator | None) -> None:
        tables = calibrator.tables if calibrator else Tables()
        inputs = table_inputs(tables, len(self.class_names), self.spec.context)
        with self._lock:
            self._set_inputs(inputs)
            self.calibrator = calibrator
            if self._monitor:
                self._monitor.follow(calibrator)
                self._set_inputs(self._adapted_inputs())

    def _adapted_inputs(self) -> dict[str, np.ndarray]:
        own = self.calibrator.tables.temperature if self.calibrator else 1.0
        return {
            TEMPERATURE: np.array([self.adaptation.temperature or own], np.float32),
            RESIDUAL: np.array([self.adaptation.slope, self.adaptation.offset], np.float32),
        }

    def _set_inputs(self, inputs: dict[str, np.ndarray]) -> None:
        self._refuse_closed()
        self._backend.set_inputs(inputs)
        self._inputs |= inputs
        # The cutoff and any stored thresholds depend on what has just changed.
        self._selection = None

    def _select(self, threshold: float | str, classes: tuple[str, ...] | None) -> None:
        if (threshold, classes) == self._selection:
            return
        thresholds = class_thresholds(threshold, self.class_names, self.calibrator)
        if self.spec.threshold is not None:
            built_in = class_thresholds(self.spec.threshold, self.class_names, self.calibrator)
            if (thresholds < built_in).any():
                raise EdgecalError(
                    f"This model was frozen at threshold {self.spec.threshold} and cannot go down to "
                    f"{threshold}. Export it again with that threshold."
                )
        thresholds[~class_mask(self.class_names, classes)] = NEVER
        self._inputs[THRESHOLDS] = thresholds
        if not self.spec.frozen:
            inputs = {THRESHOLDS: thresholds}
            if not self.spec.profile.fixed_shapes:
                cutoff = min(lowest_useful_logit(self._inputs), ALWAYS_OBSERVED_LOGIT)
                inputs[tensors.CUTOFF] = np.array([max(cutoff, tensors.EMPTY)], np.float32)
            self._set_inputs(inputs)
        self._selection = (threshold, classes)

    def _run(self, ready: Letterboxed) -> Mapping[str, np.ndarray]:
        self._refuse_closed()
        if self.spec.frozen:
            return self._run_frozen(ready)
        if ready.placement != self._placement:
            self._backend.set_inputs({tensors.CONTENT: ready.placement.content})
            self._placement = ready.placement
        outputs = self._backend.run(ready.image)
        return outputs if _settled(outputs) else self._settle(ready, outputs)

    def _settle(self, ready: Letterboxed, outputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Run the frame again, with NMS going on from where it stopped, until it has settled."""
        try:
            # Every round fixes at least one more candidate for good.
            for _ in range(self.spec.identity.budget.candidates):
                self._backend.set_inputs({tensors.NMS_START: outputs[tensors.NMS_STATE].copy()})
                outputs = self._backend.run(ready.image)
                if _settled(outputs):
                    return outputs
        finally:
            self._restart_nms()
        raise EdgecalError(
            "NMS did not settle: the backend's results vary between runs. Run 'edgecal verify'."
        )

    def _restart_nms(self) -> None:
        start = np.ones((1, self.spec.identity.budget.candidates), np.float32)
        self._backend.set_inputs({tensors.NMS_START: start})

    def _run_frozen(self, ready: Letterboxed) -> Mapping[str, np.ndarray]:
        height, width = self.spec.frame_size or self.spec.identity.input_size
        at = ready.placement
        if (at.content != Placement.of(width, height, self.spec.identity).content).any():
            raise EdgecalError(
                f"This model was frozen for frames shaped like {height}x{width} (height x width); got "
                f"{at.frame_height}x{at.frame_width}. Export it with that --frame-size, or without --frozen."
            )
        image = np.repeat(ready.image, self.spec.batch, axis=0)
        if self.spec.input_format == "float":
            image = as_float_input(image, self.spec.identity)
        outputs = self._backend.run(image)
        if not _settled(outputs):
            raise EdgecalError(
                "NMS did not settle on this frame, and a frozen model cannot go on. "
                "Export it with more --nms-rounds, or without --frozen."
            )
        return outputs

    def _require_tables(self, job: str) -> None:
        if self.spec.frozen:
            raise EdgecalError(f"A frozen model cannot {job}. Export it without --frozen.")
        if not self.spec.calibrates:
            raise EdgecalError(f"This model cannot {job}. Export it without --no-calibration.")

    def _refuse_closed(self) -> None:
        if self._closed:
            raise EdgecalError("This Detector is closed. Open another.")


def _settled(outputs: Mapping[str, np.ndarray]) -> bool:
    return tensors.SETTLED not in outputs or bool(outputs[tensors.SETTLED][0])
