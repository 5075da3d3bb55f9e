"""`collect`: a model's raw detections on a data set, or on frames without labels."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Unpack

from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.exporters.sources.naming import is_checkpoint
from edgecal.runtime.calibration.tables import logit
from edgecal.runtime.common import defaults, kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options, refuse_with_detector
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.common.stopping import fell_short, stoppable, uninterrupted
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError, needs_extra
from edgecal.runtime.formats.descriptions import describe_run
from edgecal.runtime.formats.metadata import NotExported
from edgecal.runtime.formats.run import Run
from edgecal.runtime.frames.images import Frame
from edgecal.runtime.frames.sources import Frames, open_source
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.runs.collecting import Collection

# Frames whose proportions differ by less than this share count as one shape.
_SAME_SHAPE = 0.02


class CollectKeywords(LabelKeywords, GraphKeywords):
    pass


@dataclass(frozen=True)
class Collected:
    """A run, and where it was saved."""

    run: Run
    path: PathLike

    @property
    def data(self) -> dict[str, Any]:
        return describe_run(self.run)


def collect(
    model: PathLike | Detector,
    dataset: PathLike | Dataset,
    output: PathLike | None = None,
    *,
    shard: tuple[int, int] = (1, 1),
    limit: int | None = None,
    reconnect: float = defaults.RECONNECT_SECONDS,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Unpack[CollectKeywords],
) -> Run:
    """Collect a run from a data set, or without labels from a folder, video or camera.

    Args:
        model: An exported model, an engine or a `Detector`, used as it is; or a source model to export first.
        dataset: A data set, or any one source that `detect` takes.
        output: Where to save the run. With it, the same call goes on where a killed job stopped.
        shard: Collect only part I of N, as (I, N).
        limit: Stop after this many frames. A live source needs it.
        reconnect: For how many seconds a live source may be away.
        backend: As `Detector` takes it, and so is `threads`.
        overwrite: Replace `output` even if it is not an earlier run.
        **options: The fields of `LabelOptions` and, for a source model, of `GraphOptions`.

    Returns:
        The run.

    Raises:
        Incomplete: A frame was unreadable, a video cut short or a camera lost. The frames before that are
            saved as a run, and the message says where.
        KeyboardInterrupt: Ctrl-C or SIGTERM came before the end; the same is saved.
        EdgecalError: A mistake in the input.
    """
    check_keywords("collect", options, CollectKeywords)
    label_options, graph_options = pick_options(LabelOptions, options), pick_options(GraphOptions, options)
    if not 1 <= shard[0] <= shard[1]:
        raise EdgecalError(f"Expected a shard I/N with I from 1 to N; got {shard[0]}/{shard[1]}.")
    outputs = Outputs([model, dataset, label_options.class_map], overwrite)
    run_file = None if output is None else outputs.claim(output, kinds.RUN)
    if isinstance(dataset, Dataset) or os.path.exists(dataset):  # noqa: PTH110 (a pipeline is no path)
        source, data = open_frames(dataset, label_options)
    else:
        source, data = open_source(dataset, reconnect), None
        label_options.refuse("a camera or stream")
    if source.live and limit is None:
        raise EdgecalError(f"{source.name} is live and has no end. Say how many frames to take with --limit.")
    outputs.protect([*source.files, *(data.files if data else ())])

    images = source.files if isinstance(source, Frames) else []
    # Answers are about the boxes that `review` drew, and it fitted the input to the frames.
    sizes = data.image_sizes if data and data.labels.answers is not None else None
    with (
        stoppable(),
        opened_model(model, images, backend, threads, graph_options, outputs, sizes) as detector,
    ):
        outputs.protect(detector.files)
        collection = Collection(detector, source, data, label_options.class_map, run_file, shard, limit)
        try:
            run = collection.finish()
        except (EdgecalError, KeyboardInterrupt) as cause:
            kept = [run_file.for_unfinished_work()] if run_file and collection.done else []
            for place in kept:
                with uninterrupted():
                    collection.so_far().save(place)
            raise fell_short(cause, collection.done, collection.wanted, kept)  # noqa: B904 (it may be `cause`)
        if run_file is not None:
            run.save(run_file)
    collection.discard_parts()
    return run


def render_collected(collected: Collected) -> Iterator[Block]:
    run = collected.run
    if run.answers is not None:
        truth = f"with {len(run.answers)} answers"
    else:
        truth = "without labels" if run.labels is None else "with labels"
    yield f"Wrote {collected.path}: {len(run.survivors)} boxes in {len(run.image_names)} images, {truth}."
    yield from run.info.messages
    yield from crowding_notes(run)


def crowding_notes(run: Run) -> Iterator[str]:
    """Most images have more faint boxes than a model returns. It matters only if confident ones are cut."""
    if run.info.identity is None:
        return
    most = run.info.identity.budget.survivors
    confident = run.survivors.image[run.survivors.logit >= logit(defaults.THRESHOLD)]
    if crowded := np.count_nonzero(np.bincount(confident) >= most):
        yield (
            f"{crowded} images hold more objects than the {most} that this model returns. "
            "To miss none, export it with more --survivors."
        )


@contextmanager
def opened_model(
    model: PathLike | Detector,
    images: Sequence[Frame],
    backend: str | None,
    threads: int | None,
    options: GraphOptions,
    outputs: Outputs | None = None,
    frame_sizes: np.ndarray | None = None,
) -> Iterator[Detector]:
    """A `Detector` as it is, an exported model opened, or a source model exported first.

    The files that it reads become inputs of `outputs`. A source's input is fitted to `frame_sizes`, rows
    of width and height, as `calibrate` fits it.
    """
    if isinstance(model, Detector):
        refuse_with_detector(backend=backend, threads=threads)
        model.spec.refuse_changes(options.given(), "The Detector's model")
        yield model
    elif (exported := _as_exported(model, backend, threads)) is not None:
        with exported:
            exported.spec.refuse_changes(options.given(), str(model))
            yield exported
    else:
        with needs_extra("tools", f"{model} was not exported by edgecal, and exporting it"):
            from edgecal.exporters.pipeline import build_graph, temporary_export
        shape = None if frame_sizes is None else common_shape(frame_sizes)
        with (
            temporary_export(build_graph(model, options, images, outputs=outputs, frame_size=shape)) as path,
            Detector(path, backend=backend, threads=threads, monitor=False) as detector,
        ):
            yield detector


def common_shape(sizes: np.ndarray) -> tuple[int, int] | None:
    """Height and width, if every image has the first one's proportions."""
    proportions = sizes[:, 0] / sizes[:, 1]
    if not np.allclose(proportions, proportions[0], rtol=_SAME_SHAPE):
        return None
    width, height = sizes[0].tolist()
    return height, width


def _as_exported(model: PathLike, backend: str | None, threads: int | None) -> Detector | None:
    try:
        return (
            None if is_checkpoint(model) else Detector(model, backend=backend, threads=threads, monitor=False)
        )
    except NotExported:
        return None
