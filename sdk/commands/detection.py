"""`detect`: a model over images, videos, cameras or a data set, with the results written out."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from edgecal.runtime.common import defaults, kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, refuse_with_detector
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block, with_progress
from edgecal.runtime.common.stopping import fell_short, stoppable, uninterrupted
from edgecal.runtime.detector import Detector, Threshold
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.sources import VIDEO_SUFFIXES, Source, open_source
from edgecal.runtime.frames.streaming import StreamResult
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.classes import match_classes
from edgecal.sdk.datasets.dataset import Dataset, Id
from edgecal.sdk.datasets.options import ClassMap, LabelKeywords, LabelOptions
from edgecal.sdk.runs import picture_writers, row_writers
from edgecal.sdk.runs.watching import Watcher
from edgecal.sdk.runs.writing import Progress, Writer

if TYPE_CHECKING:
    from edgecal.runtime.inference.ensemble import Ensemble
    from edgecal.runtime.prompts.switching import AnyPrompts

STANDARD_OUTPUT = "-"
log = logging.getLogger("edgecal")
Named = PathLike | int


@dataclass(frozen=True)
class Detected:
    """What `detect` did."""

    frames: int
    detections: int
    backend: str
    written: list[str]
    truncated_frames: int
    """Frames that held more objects than the model can return."""
    unverified: bool
    """Whether the calibrator came from a results file, so that only its class names could be checked."""

    @property
    def data(self) -> dict[str, Any]:
        return asdict(self)


def detect(
    model: PathLike | Detector,
    source: Named | Sequence[Named] | Mapping[str, Named],
    *,
    threshold: Threshold = None,
    classes: Iterable[str] | None = None,
    one_label: bool = False,
    prompts: "AnyPrompts | None" = None,
    calibrator: PathLike | None = None,
    adapt: bool = False,
    jsonl: PathLike | None = None,
    coco: PathLike | None = None,
    draw: PathLike | None = None,
    limit: int | None = None,
    reconnect: float = defaults.RECONNECT_SECONDS,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Unpack[LabelKeywords],
) -> Detected:
    """Detect in every frame of one source or several, and write the results.

    Args:
        model: An exported model, an engine, an ensemble or an open `Detector`.
        source: An image, folder, video, camera, URL, pipeline or data set; a list of them; or a
            mapping from names of your choice to them.
        threshold: As for `Detector`; so are `classes`, `one_label`, `adapt`, `backend` and `threads`.
        prompts: What to detect, for a model exported with `max_prompts`; see `Detector.set_prompts`.
        calibrator: A file whose tables take the place of the model's own.
        jsonl: A file for one JSON line per frame, or "-" for standard output. A live source adds to it.
        coco: A file for COCO results.
        draw: A folder for annotated pictures, or by its suffix a video file.
        limit: Stop after this many frames, of all sources together.
        reconnect: For how many seconds a live source may be away.
        overwrite: Replace files that are not earlier outputs of the same kind.
        **options: How to read a data set: the fields of `LabelOptions`.

    Returns:
        The counts, and the files that were written.

    Raises:
        Incomplete: A frame was unreadable, a video cut short, a camera lost or the disk full.
            What was finished is kept, and the message says where.
        KeyboardInterrupt: Ctrl-C or SIGTERM came before the end; the same is kept. For a live source
            without a limit that is the end, and no error.
        EdgecalError: A mistake in the input, found before anything was written.
    """
    check_keywords("detect", options, LabelKeywords)
    label_options = LabelOptions(**options)
    frames, dataset = _open_sources(source, label_options, reconnect, need_labels=coco is not None)
    outputs = Outputs([model, prompts, calibrator, label_options.class_map, *frames.files], overwrite)
    outputs.protect(dataset.files if dataset else ())
    progress = Progress()
    with stoppable(), ExitStack() as stack:
        if isinstance(model, Detector):
            refuse_with_detector(adapt=adapt, backend=backend, threads=threads)
            detector: Detector | Ensemble = model
        else:
            detector = _open(model, adapt, backend, threads)
            stack.callback(detector.close)
        outputs.protect(detector.files)
        if prompts is not None:
            _single(detector, "--prompts").set_prompts(prompts)
        if calibrator is not None:
            _single(detector, "--calibrator").load_calibrator(calibrator)

        writers: list[Writer] = []
        if jsonl is not None:
            writers.append(_lines_writer(jsonl, frames, outputs, progress, overwrite))
        if coco is not None:
            image_ids = dataset.image_ids if dataset else None
            category_ids = _category_ids(detector.class_names, dataset, label_options.class_map)
            results_file = outputs.claim(coco, kinds.RESULTS)
            writers.append(row_writers.coco_results(results_file, progress, image_ids, category_ids))
        if draw is not None:
            writers.append(_drawing_writer(draw, frames, outputs, progress, limit))

        watcher = Watcher(detector, frames)
        results = stack.enter_context(
            closing(detector.stream(frames, threshold, classes=classes, one_label=one_label))
        )
        total = min(filter(None, (limit, frames.count)), default=None)
        shown = with_progress(islice(results, limit), "Detecting", total, show=jsonl != STANDARD_OUTPUT)
        ending = _write_all(shown, writers, watcher, progress, is_endless=frames.live and limit is None)
    if ending is not None:
        raise fell_short(ending, progress.frames, total, progress.written)
    return Detected(
        progress.frames,
        watcher.detections,
        detector.backend,
        progress.written,
        watcher.truncated_frames,
        watcher.unverified,
    )


def render_detected(result: Detected) -> Iterator[Block]:
    written = "".join(f" Wrote {path}." for path in result.written)
    yield f"{result.detections} detections in {result.frames} frames.{written}"


def _write_all(
    results: Iterable[StreamResult],
    writers: list[Writer],
    watcher: Watcher,
    progress: Progress,
    is_endless: bool,
) -> BaseException | None:
    """What ended the job early, if anything did. The writers close properly either way."""
    ending: BaseException | None = None
    closers = [ExitStack() for _ in writers]
    try:
        writes = [closer.enter_context(writer) for closer, writer in zip(closers, writers, strict=True)]
        for result in results:
            with uninterrupted():
                for write in writes:
                    write(result)
                progress.frames += 1
                watcher.see(result)
    except KeyboardInterrupt as interruption:
        ending = None if is_endless else interruption
    except Exception as error:  # Even a fault of ours must not cost the frames that are done.
        ending = error
    ending = ending or watcher.unreadable_error()
    progress.fell_short = ending is not None
    with uninterrupted():
        for closer in closers:
            try:
                closer.close()
            except (EdgecalError, BrokenPipeError) as error:
                ending = ending or error
    return ending


def _open_sources(
    source: Named | Sequence[Named] | Mapping[str, Named],
    options: LabelOptions,
    reconnect: float,
    need_labels: bool,
) -> tuple[Source, Dataset | None]:
    def open_one(named: Named, need_labels: bool) -> tuple[Source, Dataset | None]:
        if isinstance(named, int) or not os.path.exists(named):  # noqa: PTH110 (a pipeline is no path)
            options.refuse("a camera or stream")
            return open_source(named, reconnect), None
        frames, dataset = open_frames(named, options, need_labels=need_labels)
        for note in dataset.notes if dataset else ():
            log.warning(note)
        return frames, dataset

    if isinstance(source, Mapping):
        return open_source({name: open_one(one, False)[0] for name, one in source.items()}), None
    if isinstance(source, str) or not isinstance(source, Sequence):
        return open_one(source, need_labels)
    if len(source) == 1:
        return open_one(source[0], need_labels)
    return open_source([open_one(one, False)[0] for one in source]), None


def _open(model: PathLike, adapt: bool, backend: str | None, threads: int | None) -> "Detector | Ensemble":
    if Path(model).suffix != ".json":
        return Detector(model, backend=backend, threads=threads, adapt=adapt)
    from edgecal.runtime.inference.ensemble import Ensemble

    if adapt:
        raise EdgecalError("An ensemble takes no --adapt. Name one of its models instead.")
    return Ensemble(model, backend=backend, threads=threads)


def _single(detector: "Detector | Ensemble", option: str) -> Detector:
    if not isinstance(detector, Detector):
        raise EdgecalError(
            f"An ensemble takes no {option}. Run 'edgecal tta' again, or name one of its models."
        )
    return detector


def _lines_writer(
    path: PathLike, frames: Source, outputs: Outputs, progress: Progress, afresh: bool
) -> Writer:
    if path == STANDARD_OUTPUT:
        return row_writers.printed_lines()
    output = outputs.claim(path, kinds.JSON_LINES)
    if frames.live:
        return row_writers.logged_lines(output, progress, afresh)
    return row_writers.json_lines(output, progress)


def _drawing_writer(
    path: PathLike, frames: Source, outputs: Outputs, progress: Progress, limit: int | None
) -> Writer:
    if Path(path).suffix.lower() in VIDEO_SUFFIXES:
        return picture_writers.videos(picture_writers.claim_videos(path, frames, outputs), frames, progress)
    return picture_writers.pictures(picture_writers.PictureNames(path, frames, outputs, limit), progress)


def _category_ids(names: tuple[str, ...], dataset: Dataset | None, class_map: ClassMap) -> list[Id | None]:
    if dataset is None:
        return list(range(len(names)))
    match = match_classes(dataset.class_names, names, class_map)
    for note in match.notes:
        log.warning(note)
    ids = dict(zip(match.to_model[::-1].tolist(), dataset.class_ids[::-1], strict=True))
    return [ids.get(index) for index in range(len(names))]
