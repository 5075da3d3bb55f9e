"""Frames in, calibrated detections out."""

import threading
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

import numpy as np

from edgecal.runtime import spec as tensors
from edgecal.runtime.backends import open_backend
from edgecal.runtime.calibrator import Calibrator
from edgecal.runtime.detections import Detections
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.files import PathLike
from edgecal.runtime.identity import is_padding, name_key
from edgecal.runtime.images import Frame, Picture, load_picture
from edgecal.runtime.letterbox import Letterboxed, Placement, as_float_input, letterbox
from edgecal.runtime.observation import ALWAYS_OBSERVED_LOGIT, Observation
from edgecal.runtime.table_inputs import (
    NEVER,
    THRESHOLDS,
    class_thresholds,
    lowest_useful_logit,
    table_inputs,
)
from edgecal.runtime.tables import Tables

DEFAULT_THRESHOLD = 0.25
Threshold = float | str | None


class Detector:
    """Runs an exported ONNX file or a TensorRT engine. Threads may share one; their frames take turns."""

    def __init__(self, model: PathLike, *, backend: str | None = None, threads: int | None = None) -> None:
        self._backend = open_backend(model, backend, threads)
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
        if not self.spec.frozen:
            self._set_tables(self.calibrator)
            if self.spec.target == "tensorrt":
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
            threshold = DEFAULT_THRESHOLD if self.spec.threshold is None else self.spec.threshold
        wanted = None if classes is None else (classes,) if isinstance(classes, str) else tuple(classes)
        with self._lock:
            self._select(threshold, wanted)
            outputs = self.run_graph(ready)
            rows = outputs[tensors.DETECTIONS][0, : outputs[tensors.COUNT][0]].copy()
            if self.spec.frozen:
                rows = rows[rows[:, 4] >= self._inputs[THRESHOLDS][rows[:, 5].astype(np.intp)]]
        class_id = rows[:, 5].astype(np.int64)
        boxes = ready.placement.to_frame(rows[:, :4])
        found = Detections(boxes, rows[:, 4], rows[:, 6], class_id, self._names[class_id])
        return found.one_label_per_box(self.spec.identity.budget.nms_iou) if one_label else found

    @property
    def decode_size(self) -> int:
        """The long side down to which a large JPEG may be decoded without a visible loss."""
        return max(self.spec.identity.input_size) * 3 // 2

    def prepare(self, frame: Frame | Picture | Letterboxed) -> Letterboxed:
        """Decode and letterbox. This takes no lock, so another thread can do it ahead of the call."""
        if isinstance(frame, Letterboxed):
            return frame
        picture = frame if isinstance(frame, Picture) else load_picture(frame, self.decode_size)
        return letterbox(picture.pixels, self.spec.identity, picture.size)

    def observe(self, frame: Frame | Picture | Letterboxed) -> Observation:
        """Every NMS survivor with its raw score and features, as `collect` stores them."""
        self._refuse_frozen("give raw detections")
        ready = self.prepare(frame)
        with self._lock:
            self._select(0.0, None)
            return Observation.from_outputs(self.run_graph(ready), ready.placement, self.spec.context)

    def load_calibrator(self, calibrator: PathLike | Calibrator) -> None:
        """Swap the tables between frames. If the new ones are refused, the old ones keep working."""
        self._refuse_frozen("load another calibrator")
        loaded = calibrator if isinstance(calibrator, Calibrator) else Calibrator.load(calibrator)
        self._set_tables(loaded.bound_to(self.spec.identity))

    def run_graph(self, ready: Letterboxed) -> Mapping[str, np.ndarray]:
        """The graph's outputs under the last call's threshold. The next run may overwrite them."""
        with self._lock:
            self._refuse_closed()
            if self.spec.frozen:
                return self._run_frozen(ready)
            if ready.placement != self._placement:
                self._backend.set_inputs({tensors.CONTENT: ready.placement.content})
                self._placement = ready.placement
            outputs = self._backend.run(ready.image)
            return outputs if _settled(outputs) else self._settle(ready, outputs)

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
        if classes is not None:
            thresholds[~self._class_mask(classes)] = NEVER
        self._inputs[THRESHOLDS] = thresholds
        if not self.spec.frozen:
            inputs = {THRESHOLDS: thresholds}
            if self.spec.target == "cpu":
                cutoff = min(lowest_useful_logit(self._inputs), ALWAYS_OBSERVED_LOGIT)
                inputs[tensors.CUTOFF] = np.array([max(cutoff, tensors.EMPTY)], np.float32)
            self._set_inputs(inputs)
        self._selection = (threshold, classes)

    def _class_mask(self, classes: tuple[str, ...]) -> np.ndarray:
        keys = [name_key(name) for name in self.class_names]
        for name in classes:
            if is_padding(str(name)) or name_key(str(name)) not in keys:
                close = get_close_matches(str(name), self.class_names)
                hint = f"Did you mean {close[0]!r}?" if close else "'edgecal inspect' lists its classes."
                raise EdgecalError(f"The model has no class {name!r}. {hint}")
        return np.isin(keys, [name_key(name) for name in classes])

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

    def _refuse_frozen(self, job: str) -> None:
        if self.spec.frozen:
            raise EdgecalError(f"A frozen model cannot {job}. Export it without --frozen.")

    def _refuse_closed(self) -> None:
        if self._closed:
            raise EdgecalError("This Detector is closed. Open another.")


def _settled(outputs: Mapping[str, np.ndarray]) -> bool:
    return tensors.SETTLED not in outputs or bool(outputs[tensors.SETTLED][0])
