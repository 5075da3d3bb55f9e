"""`detect`: a model over images, a video, a camera or a data set, with the results written out."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import Unpack

from edgecal.runtime.common.files import PathLike, check_output
from edgecal.runtime.common.keywords import check_keywords
from edgecal.runtime.common.reports import Report, with_progress
from edgecal.runtime.detector import Detector, Threshold
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.sources import VIDEO_SUFFIXES
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.classes import match_classes
from edgecal.sdk.datasets.dataset import Dataset, Id
from edgecal.sdk.datasets.options import ClassMap, LabelKeywords, LabelOptions
from edgecal.sdk.runs import writers

if TYPE_CHECKING:
    from edgecal.runtime.inference.ensemble import Ensemble

_FRAMES_PER_LOOK = 50
log = logging.getLogger("edgecal")


def detect(
    model: PathLike | Detector,
    source: PathLike,
    *,
    threshold: Threshold = None,
    classes: Iterable[str] | None = None,
    one_label: bool = False,
    calibrator: PathLike | None = None,
    adapt: bool = False,
    jsonl: PathLike | None = None,
    coco: PathLike | None = None,
    draw: PathLike | None = None,
    limit: int | None = None,
    backend: str | None = None,
    threads: int | None = None,
    **options: Unpack[LabelKeywords],
) -> Report:
    """`jsonl` may be "-" for standard output. `draw` is a folder, or a video file by its suffix."""
    check_keywords("detect", options, LabelKeywords)
    label_options = LabelOptions(**options)
    frames, dataset = open_frames(source, label_options)
    to_video = draw is not None and Path(draw).suffix.lower() in VIDEO_SUFFIXES
    for output in (None if jsonl == "-" else jsonl, coco, draw if to_video else None):
        if output is not None:
            check_output(
                output,
                None if isinstance(model, Detector) else model,
                calibrator,
                *([] if frames.live else [source]),
            )
    count = found = 0
    with ExitStack() as stack:
        detector = model if isinstance(model, Detector) else _open(model, adapt, backend, threads)
        if detector is not model:
            stack.callback(detector.close)
        if calibrator is not None:
            if not isinstance(detector, Detector):
                raise EdgecalError("An ensemble takes no other calibrator. Run 'edgecal tta' again.")
            detector.load_calibrator(calibrator)
        outputs = [writers.json_lines(jsonl, frames.live)] if jsonl else []
        if coco is not None:
            ids = _category_ids(detector.class_names, dataset, label_options.class_map)
            outputs.append(writers.coco_results(coco, dataset.image_ids if dataset else None, ids))
        if draw is not None:
            outputs.append(writers.video(draw, frames.rate) if to_video else writers.pictures(draw, frames))
        sinks = [stack.enter_context(output) for output in outputs]
        results = stack.enter_context(
            closing(detector.stream(frames, threshold, classes=classes, one_label=one_label))
        )
        state = (False, False)
        try:
            for result in with_progress(
                islice(results, limit), "Detecting", limit or frames.count, show=jsonl != "-"
            ):
                for sink in sinks:
                    sink(result)
                count, found = count + 1, found + len(result.detections)
                if count % _FRAMES_PER_LOOK == 0 and isinstance(detector, Detector):
                    state = _announce(detector, state)
        except KeyboardInterrupt:
            # A live source has no other end, so what it gave is kept.
            if not frames.live:
                raise
    written = [str(path) for path in (jsonl, coco, draw) if path not in (None, "-")]
    data = {"frames": count, "detections": found, "backend": detector.backend, "written": written}
    return Report(
        data, [f"{found} detections in {count} frames." + "".join(f" Wrote {path}." for path in written)]
    )


def _open(model: PathLike, adapt: bool, backend: str | None, threads: int | None) -> "Detector | Ensemble":
    if Path(model).suffix == ".json":
        from edgecal.runtime.inference.ensemble import Ensemble

        if adapt:
            raise EdgecalError("An ensemble cannot adapt.")
        return Ensemble(model, backend=backend, threads=threads)
    return Detector(model, backend=backend, threads=threads, adapt=adapt)


def _category_ids(names: tuple[str, ...], dataset: Dataset | None, class_map: ClassMap) -> list[Id | None]:
    if dataset is None:
        return list(range(len(names)))
    match = match_classes(dataset.class_names, names, class_map)
    for note in match.notes:
        log.warning(note)
    ids = dict(zip(match.to_model[::-1].tolist(), dataset.class_ids[::-1], strict=True))
    return [ids.get(index) for index in range(len(names))]


def _announce(detector: Detector, before: tuple[bool, bool]) -> tuple[bool, bool]:
    drift, adaptation = detector.drift(), detector.adaptation
    if drift.alarm != before[0]:
        log.warning("Drift: %s.", drift.reason)
    if adaptation.active != before[1] or (drift.alarm and not before[0] and detector.spec.regressor):
        log.warning("%s: %s.", "Adapting" if adaptation.active else "Not adapting", adaptation.reason)
    return drift.alarm, adaptation.active
