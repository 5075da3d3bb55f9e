"""Running an exported graph on a backend: its inputs, batches, reruns and frozen form."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.backends import Backend
from edgecal.runtime.calibration.table_inputs import lowest_useful_logit
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import Status, SurvivorColumn
from edgecal.runtime.frames.letterbox import Letterboxed, Placement, as_float_input
from edgecal.runtime.inference.forks import guard_against_forks
from edgecal.runtime.inference.inputs import Inputs, batch_inputs, frame_inputs, threshold_inputs
from edgecal.runtime.inference.reruns import (
    MOST_STEPS,
    FrameOutputs,
    Progress,
    is_finished,
    is_settled,
    status_of,
)


@dataclass(frozen=True)
class FrameResult:
    rows: np.ndarray
    """The rows of DETECTIONS in use, as a copy."""
    truncated: bool
    outputs: Mapping[str, np.ndarray]
    """With a batch axis of one. They last until the next run."""


class Runner:
    """Callers hold `lock` from setting the inputs until they have read the outputs."""

    def __init__(self, backend: Backend) -> None:
        self.lock = threading.RLock()
        self.spec = backend.spec
        self.seconds = 0.0
        """How long the last batch spent in the backend."""
        self._backend, self._closed, self._inherited = backend, False, False
        self._values: Inputs = {}
        self._placements: list[Placement] | None = None
        self._useful_logit = -np.inf
        guard_against_forks(self)

    def set_inputs(self, values: Inputs) -> None:
        """Set the tables, or some of them. The thresholds must be set again afterwards."""
        self._refuse_closed()
        self._backend.set_inputs(values)
        self._values |= values

    def set_thresholds(self, thresholds: np.ndarray) -> None:
        self.set_inputs(threshold_inputs(self.spec, self._values, thresholds))
        if self.spec.version == 1:
            self._useful_logit = max(lowest_useful_logit(self._values), tensors.EMPTY)

    def stage(self, frame: Letterboxed) -> None:
        """Start a frame's upload while another runs. This needs no lock."""
        if self.spec.batch == 1 and self.spec.input_format == "uint8" and not self._closed:
            self._backend.stage(frame.image)

    def run(self, frames: Sequence[Letterboxed]) -> list[FrameResult]:
        """Up to `spec.batch` frames, as one run."""
        self._refuse_closed()
        start = time.perf_counter()
        filled = [*frames, *(frames[-1] for _ in range(self.spec.batch - len(frames)))]
        image = filled[0].image if len(filled) == 1 else np.concatenate([frame.image for frame in filled])
        if self.spec.input_format == "float":
            image = as_float_input(image, self.spec.identity)
        placements = [frame.placement for frame in filled]
        self._place(placements)
        outputs = self._backend.run(image)
        shares = [FrameOutputs(outputs, place) for place in range(len(frames))]
        if not self.spec.frozen and not all(is_finished(share) for share in shares):
            shares = self._run_until_finished(image, placements, outputs)[: len(frames)]
        self.seconds = time.perf_counter() - start
        return [self._result(share) for share in shares]

    def close(self) -> None:
        with self.lock:
            if not (self._closed or self._inherited):
                self._backend.close()
            self._closed = True

    def after_fork(self) -> None:
        self.lock, self._placements, self._inherited = threading.RLock(), None, True

    def _place(self, placements: list[Placement]) -> None:
        if placements == self._placements:
            return
        if self.spec.frozen:
            self._refuse_other_shapes(placements)
        else:
            self._backend.set_inputs(batch_inputs([frame_inputs(self.spec, at) for at in placements]))
        self._placements = placements

    def _run_until_finished(
        self, image: np.ndarray, placements: list[Placement], outputs: Mapping[str, np.ndarray]
    ) -> list[FrameOutputs]:
        """A frame that is finished keeps its inputs, and so gives the same again."""
        self._placements = None
        frames = [Progress(self.spec, frame_inputs(self.spec, at)) for at in placements]
        # Every run of NMS fixes at least one more candidate for good.
        for _ in range(self.spec.identity.budget.candidates + MOST_STEPS):
            go_on = [frame.advance(FrameOutputs(outputs, place)) for place, frame in enumerate(frames)]
            if not any(go_on):
                return [FrameOutputs(outputs, place, frame.kept) for place, frame in enumerate(frames)]
            self._backend.set_inputs(batch_inputs([frame.inputs for frame in frames]))
            outputs = self._backend.run(image)
        raise EdgecalError(
            "The backend gives different results each time that it runs the same frame, so NMS cannot "
            "finish. Check the engine with 'edgecal verify'."
        )

    def _result(self, outputs: FrameOutputs) -> FrameResult:
        rows = outputs[tensors.DETECTIONS][0, : outputs[tensors.COUNT][0]].copy()
        if tensors.STATUS in outputs:
            finite = not status_of(outputs) & Status.NOT_FINITE
            truncated = bool(outputs[tensors.TRUNCATED][0])
        elif self.spec.frozen:
            finite = True
            truncated = len(rows) == self.spec.identity.budget.survivors or not is_settled(outputs)
        else:
            # A graph of version 1 neither goes on nor says that it should, but its last rows show it.
            logits = outputs[tensors.LOGITS][0]
            finite = bool(np.isfinite(logits).all())
            weakest = max(logits[-1], outputs[tensors.SURVIVORS][0, -1, SurvivorColumn.LOGIT])
            truncated = bool(weakest > self._useful_logit)
        if not (finite and np.isfinite(rows).all()):
            raise EdgecalError(
                "The network gave scores or boxes that are NaN or infinite. Its weights are damaged, or it "
                "overflows at this precision. Export it again from the source model, with --precision fp32."
            )
        return FrameResult(rows, truncated, outputs)

    def _refuse_other_shapes(self, placements: list[Placement]) -> None:
        height, width = self.spec.frame_size or self.spec.identity.input_size
        built_in = Placement.of(width, height, self.spec.identity)
        for at in placements:
            if (at.content != built_in.content).any():
                raise EdgecalError(
                    f"This model was frozen for frames shaped like {height}x{width} (height x width); got "
                    f"{at.frame_height}x{at.frame_width}. Export it with that --frame-size, "
                    "or without --frozen."
                )

    def _refuse_closed(self) -> None:
        if self._closed:
            raise EdgecalError("This Detector is closed. Open another.")
