"""What is tried on one engine. Each trial gives whether it passed, and its figures."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx

from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.runtime.backends.tensorrt import TensorRTBackend
from edgecal.runtime.common import defaults
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.detector import Detector
from edgecal.runtime.diagnostics.timing import interleaved
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.compiler import Compiler
from edgecal.runtime.engine.description import EngineInfo
from edgecal.runtime.engine.reference import detection_rows
from edgecal.runtime.engine.verification import judge
from edgecal.runtime.formats.identity import is_padding
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.frames.letterbox import letterbox
from edgecal.runtime.inference.boxes import greedy_nms
from edgecal.runtime.inference.inputs import input_values
from edgecal.sdk.gpucheck.models import made_up_calibrator

# A crowd is whichever of these grids of frames holds the most objects.
_CROWD_GRIDS = (2, 3, 5, 8)
_WARM_UP_RUNS = 5


@dataclass(frozen=True)
class Outcome:
    passed: bool
    summary: str
    figures: dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """An engine, with the model that it was built from."""

    model: Path
    engine: Path
    frames: Sequence[np.ndarray]
    timed_frames: int
    timing_cache: Path

    def swap_tables(self) -> Outcome:
        calibrator = made_up_calibrator(read_spec(self.model))
        return self._agreement(self.frames, lambda detector: detector.load_calibrator(calibrator))

    def swap_prompts(self) -> Outcome:
        """To fewer prompts in another order, which needs no text encoder."""
        names = [name for name in read_spec(self.model).identity.vocabulary if not is_padding(name)]
        return self._agreement(self.frames, lambda detector: detector.set_prompts(names[:0:-1] or names))

    def crowd(self) -> Outcome:
        with Detector(self.model, monitor=False) as plain:
            mosaics = (_mosaic(self.frames, side, plain.spec.identity.input_size) for side in _CROWD_GRIDS)
            crowd = max(mosaics, key=lambda frame: len(plain(frame)))
        agreement = self._agreement([crowd], lambda detector: None)
        with Detector(self.engine, monitor=False) as detector:
            found = detector(crowd)
            (ms,) = self._median_ms([detector], [crowd])
        figures = agreement.figures | {"objects": len(found), "truncated": found.truncated, "frame_ms": ms}
        return Outcome(agreement.passed, f"{len(found)} objects in {ms:.2f} ms; {agreement.summary}", figures)

    def speed(self) -> Outcome:
        """This also shows that frames which go up ahead of their run give the same results."""
        with Detector(self.engine) as detector:
            (ms,) = self._median_ms([detector], self.frames)
            expected = [detector(frame).confidence for frame in self.frames]
            ahead = [detector(detector.prepare_ahead(frame)).confidence for frame in self.frames]
        same = all(
            a.shape == b.shape and np.allclose(a, b, atol=1e-3) for a, b in zip(expected, ahead, strict=True)
        )
        summary = (
            f"{ms:.2f} ms from frame to detections" if same else "frames uploaded ahead give other results"
        )
        return Outcome(same, summary, {"frame_ms": ms})

    def tail_share(self, network: onnx.ModelProto) -> Outcome:
        """Single runs of the engine beside those of `network`, which is its model without the tail."""
        with self._engine_of(network) as bare, closing(TensorRTBackend(self.engine)) as whole:
            spec = whole.spec
            values = input_values(spec, defaults.THRESHOLD, None)
            whole.set_inputs(values)
            bare.set_inputs({x.name: values[x.name] for x in network.graph.input if x.name in values})
            images = [np.repeat(letterbox(x, spec.identity).image, spec.batch, axis=0) for x in self.frames]
            whole_ms, network_ms = self._median_ms([whole.run, bare.run], images)
        share = 1 - network_ms / whole_ms
        figures = {"engine_ms": whole_ms, "network_ms": network_ms, "tail_share": share}
        return Outcome(True, f"{whole_ms - network_ms:.2f} of {whole_ms:.2f} ms, or {share:.0%}", figures)

    def host_nms(self, network: onnx.ModelProto) -> Outcome:
        """The usual pipeline beside ours: all of `network`'s scores come back, and OpenCV does the NMS."""
        with self._engine_of(network) as plain, Detector(self.engine, monitor=False) as detector:
            identity = detector.spec.identity

            def on_host(frame: np.ndarray) -> np.ndarray:
                ready = letterbox(frame, identity)
                outputs = plain.run(ready.image)
                anchors, classes = np.divmod(
                    np.flatnonzero(outputs[SCORES] >= defaults.THRESHOLD), outputs[SCORES].shape[1]
                )
                order = np.argsort(-outputs[SCORES][anchors, classes])
                boxes = outputs[BOXES][anchors[order]]
                return ready.placement.to_frame(
                    boxes[greedy_nms(boxes, identity.budget.nms_iou, classes[order])]
                )

            pipelines: list[Callable[[np.ndarray], Sized]] = [detector, on_host]
            ours_ms, host_ms = self._median_ms(pipelines, self.frames)
            ours, host = (sum(len(detect(frame)) for frame in self.frames) for detect in pipelines)
        figures = {
            "edgecal_ms": ours_ms,
            "host_nms_ms": host_ms,
            "edgecal_boxes": ours,
            "host_nms_boxes": host,
        }
        return Outcome(
            True, f"{host_ms:.2f} ms for {host} boxes; edgecal {ours_ms:.2f} ms for {ours}", figures
        )

    def _agreement(self, frames: Sequence[np.ndarray], change: Callable[[Detector], None]) -> Outcome:
        """The engine against ONNX Runtime, after the same change to both."""
        sides = []
        for path in (self.model, self.engine):
            with Detector(path, monitor=False) as detector:
                # The first frame captures the CUDA graph, which must then follow the change.
                detector(frames[0])
                change(detector)
                sides.append([detection_rows(detector, frame) for frame in frames])
        result = judge(sides[0], sides[1], detector.spec.precision)
        return Outcome(result.verdict == "passed", result.summary, result.data)

    def _median_ms(
        self, calls: Sequence[Callable[[np.ndarray], object]], frames: Sequence[np.ndarray]
    ) -> list[float]:
        turns = [frames[turn % len(frames)] for turn in range(_WARM_UP_RUNS + self.timed_frames)]
        return (np.median(interleaved(calls, turns)[:, _WARM_UP_RUNS:], axis=1) * 1e3).tolist()

    @contextmanager
    def _engine_of(self, network: onnx.ModelProto) -> Iterator[TensorRTBackend]:
        library, spec = nvidia.load_tensorrt(), read_spec(self.model)
        compiler = Compiler(library, defaults.WORKSPACE_MIB)
        cache = as_output(self.timing_cache, compiler.timing_caches)
        plan, _ = compiler.compile(network.SerializeToString(), spec.precision, cache)
        info = EngineInfo.of(plan, nvidia.describe(library), nvidia.current_gpu(), spec)
        with closing(TensorRTBackend("the engine to compare with", (plan, info))) as backend:
            yield backend


def _mosaic(frames: Sequence[np.ndarray], side: int, size: tuple[int, int]) -> np.ndarray:
    tile = (size[1] // side, size[0] // side)
    tiles = [cv2.resize(frame, tile, interpolation=cv2.INTER_AREA) for frame in frames]
    return np.block(
        [[[tiles[(row * side + column) % len(tiles)]] for column in range(side)] for row in range(side)]
    )
