"""Running the deployed graph over frames, and keeping its raw detections with any labels."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import msgspec
import numpy as np

from edgecal.runtime.adaptation.statistics import frame_appearance
from edgecal.runtime.common.outputs import Output, is_stream
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.common.stopping import uninterrupted
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run, RunInfo
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.frames.prefetch import prefetch
from edgecal.runtime.frames.sources import Frames, Source, SourceFrame
from edgecal.sdk.datasets.classes import match_classes
from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.datasets.options import ClassMap
from edgecal.sdk.runs.checkpoints import Checkpoints
from edgecal.sdk.runs.joining import join_runs, select_labels

_SECONDS_PER_PART = 3.0
_ENDLESS = 10**9


class Collection:
    """One job. Its parts are kept beside `output` until `discard_parts`, so that a second try goes on."""

    def __init__(
        self,
        detector: Detector,
        source: Source,
        dataset: Dataset | None,
        class_map: ClassMap,
        output: Output | None,
        shard: tuple[int, int] = (1, 1),
        limit: int | None = None,
    ) -> None:
        self._detector, self._source, self._dataset = detector, source, dataset
        self._chosen = _share(source, shard, limit)
        self._match = match_classes(dataset.class_names, detector.class_names, class_map) if dataset else None
        names = source.names if isinstance(source, Frames) else None
        listing = ascii((source.name, names, source.count)).encode()
        has_answers = dataset is not None and dataset.labels.answers is not None
        self._info = RunInfo(
            class_names=detector.class_names,
            identity=detector.spec.identity,
            source=source.name,
            dataset=dataset.digest() if dataset else hashlib.sha256(listing).hexdigest(),
            shard=shard,
            backend=detector.backend,
            messages=(*dataset.notes, *self._match.notes) if dataset and self._match else (),
            calibrator=detector.calibrator if has_answers else None,
        )
        self._checkpoints = None
        if output is not None and source.files and not is_stream(output.path):
            spec = detector.spec
            job = (
                detector.spec.identity,
                spec.precision,
                spec.context,
                detector.backend,
                names,
                self._chosen.start,
            )
            files = source.files[self._chosen.start :] if isinstance(source, Frames) else source.files
            self._checkpoints = Checkpoints(output.path, msgspec.json.encode(ascii(job)), files)
        self._parts: list[Run] = []
        self.done = 0
        end = min(self._chosen.stop, source.count or _ENDLESS)
        self.wanted = None if end == _ENDLESS else end - self._chosen.start

    def finish(self) -> Run:
        """Collect all that is left. If that fails, `so_far` has the rest."""
        for part in self._checkpoints.finished() if self._checkpoints else ():
            if self.done + len(part.image_names) > len(self._chosen):
                break
            self._add(part)
        frames = islice(self._source, self._chosen.start + self.done, self._chosen.stop)
        left = self.wanted and self.wanted - self.done
        plain_info = msgspec.structs.replace(self._info, calibrator=None)
        for part in observe_in_parts(self._detector, frames, plain_info, left):
            with uninterrupted():
                first = self.done
                self._add(part)
                if self._checkpoints:
                    self._checkpoints.keep(part, first)
        if not self.done:
            raise EdgecalError(f"{self._source.name} gave no frames. Check the source, and any --shard.")
        return self.so_far()

    def so_far(self) -> Run:
        run = replace(join_runs(self._parts), info=self._info)
        if self._dataset is None or self._match is None:
            return run
        collected = np.zeros(len(self._dataset.image_names), bool)
        collected[self._chosen.start : self._chosen.start + self.done] = True
        return replace(run, labels=select_labels(self._match.relabel(self._dataset.labels), collected))

    def discard_parts(self) -> None:
        if self._checkpoints:
            self._checkpoints.discard()

    def _add(self, part: Run) -> None:
        self._parts.append(part)
        self.done += len(part.image_names)


def observe_in_parts(
    detector: Detector,
    frames: Iterable[SourceFrame],
    info: RunInfo,
    total: int | None,
    alter: Callable[[Letterboxed, int], Letterboxed] = lambda ready, index: ready,
) -> Iterator[Run]:
    """Unlabelled runs of a few seconds' frames each. `alter` may change a frame on its way in."""

    def prepared() -> Iterator[tuple[str, Letterboxed, tuple[np.ndarray, np.ndarray]]]:
        for item in frames:
            ready = alter(detector.prepare(item.frame), item.index)
            yield item.name, ready, frame_appearance(ready)

    pending: list[Run] = []
    since = time.monotonic()
    try:
        for name, ready, (appearance, thumbnail) in with_progress(prefetch(prepared()), "Collecting", total):
            seen = detector.observe(ready)
            one_frame = Run(
                info=info,
                image_names=np.array([name]),
                image_sizes=np.array([ready.size], np.int32),
                survivors=seen.survivors,
                logits=seen.logits,
                logit_counts=np.array([len(seen.logits)], np.int32),
                appearance=appearance[None],
                thumbnails=thumbnail[None].astype(np.float16),
            )
            pending.append(one_frame)
            if time.monotonic() - since > _SECONDS_PER_PART:
                part, pending, since = join_runs(pending), [], time.monotonic()
                yield part
    except (EdgecalError, KeyboardInterrupt):
        if pending:
            yield join_runs(pending)
        raise
    if pending:
        yield join_runs(pending)


def _share(source: Source, shard: tuple[int, int], limit: int | None) -> range:
    """This shard's frames: a stretch of them, so that the shards end to end equal one whole run."""
    number, shards = shard
    count = min(source.count or _ENDLESS, limit or _ENDLESS)
    if shards > 1 and (source.count is None or count < shards):
        raise EdgecalError(
            f"{source.name} has {source.count or 'an unknown number of'} frames, so it cannot be cut into "
            f"{shards} shards. Leave out --shard."
        )
    # A video's stated length is an estimate, so the last shard reads on to its end.
    stop = (limit or _ENDLESS) if number == shards else count * number // shards
    return range(count * (number - 1) // shards, stop)
