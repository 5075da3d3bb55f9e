"""Running the deployed graph over images, and keeping its raw detections with any labels."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.runtime.adaptation.statistics import frame_appearance
from edgecal.runtime.backends.ort import NotExported
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError, needs_extra
from edgecal.runtime.formats.run import Run, RunInfo
from edgecal.runtime.frames.images import Frame
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.frames.prefetch import prefetch
from edgecal.runtime.frames.sources import Frames, Source, SourceFrame
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.classes import match_classes
from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.runs.checkpoints import Checkpoints
from edgecal.sdk.runs.joining import join_runs, select_labels

_SECONDS_PER_PART = 3.0


class CollectKeywords(LabelKeywords, GraphKeywords):
    pass


def collect(
    model: PathLike | Detector,
    dataset: PathLike | Dataset,
    output: PathLike | None = None,
    *,
    shard: tuple[int, int] = (1, 1),
    limit: int | None = None,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Unpack[CollectKeywords],
) -> Run:
    """Collect a run from a data set, or without labels from a folder, video or camera.

    With `output` the run is saved, and a killed job goes on where it stopped. A source model is
    exported first, by `graph_options`; an exported model or an engine is used as it is.
    """
    check_keywords("collect", options, CollectKeywords)
    label_options = pick_options(LabelOptions, options)
    graph_options = pick_options(GraphOptions, options).given()
    if not 1 <= shard[0] <= shard[1]:
        raise EdgecalError(f"Expected a shard I/N with I from 1 to N; got {shard[0]}/{shard[1]}.")
    if output is not None:
        output = Outputs([model, dataset], overwrite).claim(output, kinds.RUN)
    source, data = open_frames(dataset, label_options)
    if source.live and limit is None:
        raise EdgecalError(f"{source.name} is live and has no end. Say how many frames to take with --limit.")
    files = [Path(str(path)) for path in source.frames] if isinstance(source, Frames) else []
    chosen = _share(source, shard, limit)
    with _opened(model, files, backend, threads, graph_options) as detector:
        match = (
            match_classes(data.class_names, detector.class_names, label_options.class_map) if data else None
        )
        listing = ascii((source.name, getattr(source, "names", None), source.count)).encode()
        info = RunInfo(
            class_names=detector.class_names,
            identity=detector.spec.identity,
            source=source.name,
            dataset=data.digest() if data else hashlib.sha256(listing).hexdigest(),
            shard=shard,
            notes={
                "messages": [*data.notes, *match.notes] if data and match else [],
                "backend": detector.backend,
            },
        )
        checkpoints = None
        if output is not None and not source.live:
            watched = files[chosen.start : chosen.stop] or [Path(str(dataset))]
            checkpoints = Checkpoints(Path(output), info, f"{chosen} {detector.spec.precision}", watched)
        parts = checkpoints.finished() if checkpoints else []
        done = sum(len(part.image_names) for part in parts)
        frames = islice(source, chosen.start + done, chosen.stop)
        total = min(chosen.stop, source.count or chosen.stop) - chosen.start - done
        for part in observe_in_parts(detector, frames, info, total):
            if checkpoints:
                checkpoints.keep(part, done)
            parts.append(part)
            done += len(part.image_names)
    run = replace(join_runs(parts), info=info)
    if data and match:
        mask = np.zeros(len(data.image_names), bool)
        mask[chosen.start : chosen.stop] = True
        run = replace(run, labels=select_labels(match.relabel(data.labels), mask))
    if output is not None:
        run.save(output)
    if checkpoints:
        checkpoints.discard()
    return run


def observe_in_parts(
    detector: Detector,
    frames: Iterable[SourceFrame],
    info: RunInfo,
    total: int | None,
    alter: Callable[[Letterboxed, int], Letterboxed] = lambda ready, index: ready,
) -> Iterator[Run]:
    """Unlabelled runs of a few seconds' frames each. `alter` may change a frame on its way in."""

    def prepared() -> Iterator[tuple[str, Letterboxed, np.ndarray, np.ndarray]]:
        for item in frames:
            ready = alter(detector.prepare(item.frame), item.index)
            yield item.name, ready, *frame_appearance(ready)

    pending: list[Run] = []
    since = time.monotonic()
    for name, ready, appearance, thumbnail in with_progress(prefetch(prepared()), "Collecting", total):
        seen, at = detector.observe(ready), ready.placement
        size, count = (
            np.array([[at.frame_width, at.frame_height]], np.int32),
            np.array([len(seen.logits)], np.int32),
        )
        pending.append(
            Run(
                info,
                np.array([name]),
                size,
                seen.survivors,
                None,
                seen.logits,
                count,
                appearance[None],
                thumbnail[None].astype(np.float16),
            )
        )
        if time.monotonic() - since > _SECONDS_PER_PART:
            yield join_runs(pending)
            pending, since = [], time.monotonic()
    if pending:
        yield join_runs(pending)


def _share(source: Source, shard: tuple[int, int], limit: int | None) -> range:
    """This shard's frames: a stretch of them, so that the shards end to end equal one whole run."""
    endless = 10**9
    count = min(source.count or endless, limit or endless)
    if shard[1] > 1 and (source.count is None or count < shard[1]):
        raise EdgecalError(
            f"{source.name} has {source.count or 'an unknown number of'} frames: too few to shard."
        )
    # A video's stated length is an estimate, so the last shard reads on to its end.
    stop = (limit or endless) if shard[0] == shard[1] else count * shard[0] // shard[1]
    return range(count * (shard[0] - 1) // shard[1], stop)


@contextmanager
def _opened(
    model: PathLike | Detector,
    images: Sequence[Frame],
    backend: str | None,
    threads: int | None,
    options: dict[str, Any],
) -> Iterator[Detector]:
    if isinstance(model, Detector):
        yield model
        return
    options = {name: value for name, value in options.items() if value is not None}
    try:
        if Path(model).suffix == ".pt":
            raise NotExported
        detector = Detector(model, backend=backend, threads=threads, monitor=False)
    except NotExported:
        with needs_extra("tools", f"{model} was not exported by edgecal, and exporting it"):
            from edgecal.exporters.pipeline import build_graph, temporary_export
        with temporary_export(build_graph(model, GraphOptions(**options), images)) as path:
            detector = Detector(path, backend=backend, threads=threads, monitor=False)
        options = {}
    with detector:
        detector.spec.refuse_changes(options, str(model))
        yield detector
