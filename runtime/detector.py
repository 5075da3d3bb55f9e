"""Frames in, calibrated detections out."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, overload

import numpy as np
from msgspec.structs import replace

from edgecal.runtime.adaptation.drift import Drift
from edgecal.runtime.adaptation.monitor import Monitor
from edgecal.runtime.adaptation.regressor import Adaptation
from edgecal.runtime.backends import Backend, open_backend
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.calibration.table_inputs import RESIDUAL, TEMPERATURE, Threshold
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.detections import Detections
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import as_names
from edgecal.runtime.formats.spec import BOX, DetectionColumn, ModelSpec
from edgecal.runtime.frames.images import Frame, Picture, load_picture
from edgecal.runtime.frames.letterbox import Letterboxed, letterbox
from edgecal.runtime.inference.inputs import vocabulary_inputs
from edgecal.runtime.inference.observation import Observation
from edgecal.runtime.inference.runner import FrameResult, Runner
from edgecal.runtime.inference.selection import select

if TYPE_CHECKING:
    from edgecal.runtime.frames.sources import AnySource
    from edgecal.runtime.frames.streaming import StreamResult
    from edgecal.runtime.prompts.switching import AnyPrompts, PromptBook

AnyFrame = Frame | Picture | Letterboxed
OneKind = TypeVar("OneKind", bound=AnyFrame)


class Detector:
    """Runs an exported ONNX file or a TensorRT engine. Threads may share one; their frames take turns.

    Args:
        model: The file, or a backend that has opened it.
        backend: What runs the file, if not its own backend.
        threads: The most CPU threads to use.
        prompts: What to look for in place of the exported classes, as for `set_prompts`.
        monitor: Keep the statistics that `drift` reports.
        adapt: Let the model's regressor correct the scores when the frames have drifted.

    Raises:
        EdgecalError: The file is not an exported model, or its backend is missing.
    """

    def __init__(
        self,
        model: PathLike | Backend,
        *,
        backend: str | None = None,
        threads: int | None = None,
        prompts: "AnyPrompts | None" = None,
        monitor: bool = True,
        adapt: bool = False,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            self._file: Path | None = Path(model)
            opened = open_backend(model, backend, threads)
        else:
            self._file, opened = None, model
        self._runner, self._threads, self._adapt = Runner(opened), threads, adapt
        self._selection: object = None
        self._book: PromptBook | None = None
        # The last one loaded, from which each set of prompts takes its own.
        self._loaded = opened.spec.calibrator
        self.backend = opened.name
        self.spec = opened.spec
        """The model's description, with the prompts and the calibrator that are in use."""
        try:
            if adapt:
                self._require_tables("adapt")
            self._monitor = Monitor(self.spec, adapt) if (monitor or adapt) and not self.spec.frozen else None
            self._use(self.spec)
            if prompts is not None:
                self.set_prompts(prompts)
        except BaseException:
            self.close()
            raise

    @property
    def class_names(self) -> tuple[str, ...]:
        """The prompts in use, by class id."""
        return self.spec.identity.vocabulary

    @property
    def calibrator(self) -> Calibrator | None:
        """The calibrator in use. Without one, confidences are the raw scores."""
        return self.spec.calibrator

    @property
    def adaptation(self) -> Adaptation:
        """Whether the regressor is correcting the scores, and why."""
        return self._monitor.adaptation if self._monitor else Adaptation(False, "adapting was not asked for")

    @property
    def files(self) -> list[Path]:
        """The model, and the files beside it that belong to it."""
        if self._file is None:
            return []
        from edgecal.runtime.engine.description import info_path
        from edgecal.runtime.formats.text_encoder import encoder_path

        return [
            path for path in (self._file, info_path(self._file), encoder_path(self._file)) if path.exists()
        ]

    @property
    def graph_seconds(self) -> float:
        """How long the last frame, or batch, spent in the backend."""
        return self._runner.seconds

    @overload
    def __call__(
        self,
        frame: AnyFrame,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
        source: str | None = None,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        frame: list[OneKind] | tuple[AnyFrame, ...],
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
        source: str | Sequence[str | None] | None = None,
    ) -> list[Detections]: ...

    def __call__(
        self,
        frame: AnyFrame | Sequence[AnyFrame],
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
        source: str | Sequence[str | None] | None = None,
    ) -> Detections | list[Detections]:
        """Detect in a frame, or in each of a list of frames.

        Args:
            frame: A BGR array, an image file or a PIL image. A list runs in batches of the export's size.
            threshold: On the calibrated confidence: a number, the name of a set that the calibrator
                stores, or a mapping from class names to either.
            classes: Keep only these names.
            one_label: Keep the most confident label where several classes claim one box.
            source: The camera's name, or one for each frame. Drift is kept per source.

        Returns:
            The detections, or a list of them for a list of frames.

        Raises:
            EdgecalError: A frame is unreadable, or the model has no such class or threshold.
        """
        frames: Sequence[AnyFrame] = frame if isinstance(frame, list | tuple) else [frame]  # type: ignore[list-item]
        sources = [source for _ in frames] if source is None or isinstance(source, str) else source
        if len(sources) != len(frames):
            raise EdgecalError(f"Expected one source for each of {len(frames)} frames; got {len(sources)}.")
        wanted, found = as_names(classes), []
        for first in range(0, len(frames), self.spec.batch):
            batch = slice(first, first + self.spec.batch)
            found += self._detect([self.prepare(x) for x in frames[batch]], sources[batch], threshold, wanted)
        if one_label:
            found = [each.one_label_per_box(self.spec.identity.budget.nms_iou) for each in found]
        return found if frames is frame else found[0]

    def stream(
        self,
        source: "AnySource",
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        one_label: bool = False,
        reconnect: float = defaults.RECONNECT_SECONDS,
    ) -> "Generator[StreamResult, None, None]":
        """Detect in each frame of a source, preparing the next frames meanwhile.

        Args:
            source: A folder, video, camera, URL or iterable of frames, or a list of several sources.
            threshold: As for one frame, and so are `classes` and `one_label`.
            reconnect: For how many seconds to try to reach a live source that has dropped.

        Returns:
            One result per frame, with its source and timestamp.

        Raises:
            EdgecalError: The source cannot be opened, is cut short, or stays away too long.
        """
        from edgecal.runtime.frames.sources import open_source
        from edgecal.runtime.inference.streams import stream_results

        wanted = as_names(classes)

        def detect(frames: list[Letterboxed], names: list[str | None]) -> list[Detections]:
            return self(frames, threshold, classes=wanted, one_label=one_label, source=names)

        yield from stream_results(open_source(source, reconnect), self.prepare_ahead, detect, self.spec.batch)

    def drift(self, source: str | None = None) -> Drift:
        """Whether a source's recent frames look like the calibration data; by default, the worst one's."""
        if self._monitor is None:
            return Drift(False, "this detector does not monitor", 0)
        with self._runner.lock:
            return self._monitor.drift(source)

    def prepare(self, frame: AnyFrame) -> Letterboxed:
        """Decode and letterbox. This takes no lock, so another thread can do it ahead of the call."""
        if isinstance(frame, Letterboxed):
            return frame
        picture = frame if isinstance(frame, Picture) else load_picture(frame, self.spec.identity.decode_size)
        return letterbox(picture.pixels, self.spec.identity, picture.size)

    def prepare_ahead(self, frame: AnyFrame) -> Letterboxed:
        """As `prepare`, and on TensorRT also upload the frame while an earlier one runs."""
        ready = self.prepare(frame)
        self._runner.stage(ready)
        return ready

    def observe(self, frame: AnyFrame) -> Observation:
        """Every NMS survivor with its raw score and features, as `collect` stores them."""
        self._require_tables("give raw detections")
        ready = self.prepare(frame)
        with self._runner.lock:
            self._select(0.0, None)
            return Observation.from_outputs(self._runner.run([ready])[0].outputs, ready, self.spec.context)

    def load_calibrator(self, calibrator: PathLike | Calibrator) -> None:
        """Swap the tables between frames.

        Args:
            calibrator: A calibrator of this detector, or its file. After `set_prompts`, it may be one
                for the prompts in use or for the exported ones.

        Raises:
            EdgecalError: It is unreadable or belongs to another detector. The old tables keep working.
        """
        self._require_tables("load another calibrator")
        loaded = load_calibrator(calibrator)
        with self._runner.lock:
            exported = self._runner.spec.identity
            if loaded.identity == exported != self.spec.identity:
                from edgecal.runtime.prompts.switching import carried_over

                self._use(replace(self.spec, calibrator=carried_over(loaded, self.spec)))
            else:
                loaded = loaded.bound_to(self.spec.identity)
                self._use(replace(self.spec, calibrator=loaded))
            self._loaded = loaded

    def set_prompts(self, prompts: "AnyPrompts") -> None:
        """Change what a model that was exported with `max_prompts` looks for, between frames.

        Kept prompts keep their calibration. New ones get the shared curve and are marked as estimated.

        Args:
            prompts: Names, as a list or as text with commas between; a text file of them; a file from
                `edgecal encode`; or `Prompts`. Only names that are new need the text encoder.

        Raises:
            EdgecalError: The model's prompts are fixed, there are too many, or the text encoder is
                needed and missing. The old prompts keep working.
        """
        from edgecal.runtime.prompts.switching import PromptBook

        self._book = self._book or PromptBook(self._runner.spec, self._file, self._threads)
        # Other threads' frames go on while the words are encoded.
        embedded = self._book.embed(prompts)
        with self._runner.lock:
            spec = self._book.spec_for(embedded, self._loaded)
            if self._monitor and spec.identity != self.spec.identity:
                self._monitor = Monitor(spec, self._adapt)
            self._use(spec)

    def close(self) -> None:
        """Release the backend. Leaving a `with` block does the same."""
        self._runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _detect(
        self,
        frames: list[Letterboxed],
        sources: Sequence[str | None],
        threshold: Threshold,
        classes: tuple[str, ...] | None,
    ) -> list[Detections]:
        with self._runner.lock:
            self._select(threshold, classes)
            results = self._runner.run(frames)
            found = [self._detections(*pair) for pair in zip(results, frames, strict=True)]
            if self._monitor:
                outputs = (result.outputs for result in results)
                adapted = [self._monitor.see(*seen) for seen in zip(frames, outputs, sources, strict=True)]
                if any(adapted):
                    self._apply_adaptation()
            return found

    def _detections(self, result: FrameResult, frame: Letterboxed) -> Detections:
        class_id = result.rows[:, DetectionColumn.CLASS].astype(np.int64)
        found = Detections(
            xyxy=frame.placement.to_frame(result.rows[:, BOX]),
            confidence=result.rows[:, DetectionColumn.CONFIDENCE],
            raw_confidence=result.rows[:, DetectionColumn.RAW_CONFIDENCE],
            class_id=class_id,
            class_name=self._names[class_id],
            estimated=self._estimated[class_id],
            truncated=result.truncated,
        )
        return found.passing(self._thresholds) if self.spec.frozen else found

    def _use(self, spec: ModelSpec) -> None:
        """Take up the prompts and the calibrator of `spec`, or raise and change nothing."""
        if not spec.frozen:
            self._runner.set_inputs(vocabulary_inputs(spec))
        self.spec, self._selection = spec, None
        self._names = np.array(self.class_names)
        estimated = spec.calibrator.estimated_classes if spec.calibrator else self.class_names
        self._estimated = np.isin(self._names, estimated)
        if self._monitor:
            self._monitor.follow(spec.calibrator)
            self._apply_adaptation()

    def _apply_adaptation(self) -> None:
        own = self.calibrator.tables.temperature if self.calibrator else 1.0
        self._runner.set_inputs(
            {
                TEMPERATURE: np.array([self.adaptation.temperature or own], np.float32),
                RESIDUAL: np.array([self.adaptation.slope, self.adaptation.offset], np.float32),
            }
        )
        self._selection = None

    def _select(self, threshold: Threshold, classes: tuple[str, ...] | None) -> None:
        # A copy, since the caller may change the mapping between frames.
        selection = (dict(threshold) if isinstance(threshold, Mapping) else str(threshold), classes)
        if selection == self._selection:
            return
        thresholds = select(threshold, classes, self.class_names, self.calibrator, self.spec.threshold)
        if not self.spec.frozen:
            self._runner.set_thresholds(thresholds)
        self._thresholds, self._selection = thresholds, selection

    def _require_tables(self, job: str) -> None:
        if self.spec.frozen:
            raise EdgecalError(f"A frozen model cannot {job}. Export it without --frozen.")
        if not self.spec.calibrates:
            raise EdgecalError(f"This model cannot {job}. Export it without --no-calibration.")
